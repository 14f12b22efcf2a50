"""The exact transport gap along the line between two cost models."""

from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int32

from jaxgap._analysis.trace import Point, trace_convex
from jaxgap._core.broadcast import over_axes
from jaxgap._core.inputs import as_floats, is_traced
from jaxgap._core.labels import Labels
from jaxgap._core.numerics import divide, finite, log_mass
from jaxgap._core.precision import in_enough_precision
from jaxgap._core.status import Check, Status, nan_unless_ok, raise_on_failure
from jaxgap._core.trees import refuse_derivatives
from jaxgap._costs.base import AbstractCost, CostLike, pair_cost
from jaxgap._costs.wrapped import as_cost
from jaxgap._data.observation import AbstractObservation, check_observation
from jaxgap._losses.exact_gap import exact_gaps
from jaxgap._losses.transport_gap import as_weights, pooled_status, pooling_shares

_SAMPLED_ROWS = 256
# About the mean of squared distances over their geometric mean, which no sentinel sways much.
_SKEW = 2
# An ordinary cloud's typical cost is within this factor of its near ones.
_SPREAD = 16

_BAD_TOLERANCE = "`tolerance` is {tolerance:g}, but must be zero or more."
_TOO_MANY = "The curve needs more than `max_points` points: raise that, or the `tolerance`."


class GapCurve(eqx.Module):
    """A piecewise-linear trace of the gap. Read between its points with `np.interp(s, t, gap)`.

    Attributes:
        t: Increasing points from 0 to 1. Under `jit` and `vmap`, NaN pads them to `max_points`.
        gap: The exact gap at each.
        error: A bound on how far the trace is from the gap anywhere, rounding included.
        zero_interval: The least and the greatest `t` at which the gap is zero, found whatever the
            tolerance. NaN if the gap is positive throughout.
        status: A `Status` code.

    Examples:
        >>> pairs = jg.Pairs([[0, 0], [1, 1]], [[1, 0], [0, 1]])
        >>> curve = jg.gap_curve(jg.DiagonalCost([0, 1]), jg.DiagonalCost([4, 1]), pairs)
        >>> curve.t.tolist(), curve.gap.tolist()
        ([0.0, 0.25, 1.0], [0.0, 0.0, 1.5])
    """

    t: Float[Array, " points"]
    gap: Float[Array, " points"]
    error: Float[Array, ""]
    zero_interval: Float[Array, " 2"]
    status: Int32[Array, ""]


def gap_curve(
    start: CostLike,
    stop: CostLike,
    observed: AbstractObservation,
    tolerance: Any = 1e-3,
    *,
    weights: Any = None,
    max_points: int = 16_384,
    throw: bool = True,
) -> GapCurve:
    """The gap under the cost `(1 - t) * start + t * stop`, for every `t` in [0, 1].

    That gap is convex and piecewise linear. Each solve gives a point of it and a tangent, so it
    lies between the chords and the tangents; points are added where those are too far apart. For a
    model that is linear in its parameters, the line between the costs is that between the
    parameters.

    Args:
        start: The cost model at `t = 0`.
        stop: The cost model at `t = 1`.
        observed: `Pairs`, `Coupling` or `Flows`. Many observations are pooled.
        tolerance: The largest absolute error, unless rounding is larger. With 0 the points include
            every breakpoint that the precision can resolve.
        weights: The weight of each observation. The default is its mass.
        max_points: The most solves, and the length of the result under `jit`.
        throw: Raise on failure. Otherwise the result holds NaN and a `status`.

    Raises:
        SolveError: If the data or a cost hold NaN, or `max_points` are too few.

    Examples:
        >>> pairs = jg.Pairs([[0, 0], [1, 1]], [[1, 0], [0, 1]])
        >>> curve = jg.gap_curve(jg.DiagonalCost([0, 1]), jg.DiagonalCost([4, 1]), pairs)
        >>> curve.zero_interval.tolist()
        [0.0, 0.25]
    """
    check_observation(observed)
    ends = as_cost("start", start), as_cost("stop", stop)
    tolerance, weights = as_floats("tolerance", tolerance), as_weights(weights, observed)
    if tolerance.ndim:
        raise ValueError(f"`tolerance` must be one number, but has shape {tolerance.shape}.")
    if not isinstance(max_points, int | np.integer) or max_points < 2:
        raise ValueError(f"`max_points` must be an integer of 2 or more, not {max_points!r}.")
    message = "A gap curve has no derivative. Differentiate `transport_gap` at the cost you need."
    ends, observed, tolerance, weights = refuse_derivatives(
        (ends, observed, tolerance, weights), message
    )
    curve, checks = in_enough_precision(
        _curve, *ends, observed.unlabelled(), tolerance, weights, int(max_points)
    )
    curve = raise_on_failure(curve, checks) if throw else curve
    if is_traced(curve):
        return curve
    # Cut on the host, where each new length does not compile a new slice.
    t, gap = np.asarray(curve.t), np.asarray(curve.gap)
    t, gap = jax.device_put((t[~np.isnan(t)], gap[~np.isnan(t)]))
    return GapCurve(t, gap, curve.error, curve.zero_interval, curve.status)


class _Blend(AbstractCost):
    start: AbstractCost
    stop: AbstractCost
    t: Float[Array, ""]

    def __call__(self, x: Array, y: Array) -> Array:
        return (1 - self.t) * pair_cost(self.start, x, y) + self.t * pair_cost(self.stop, x, y)

    def factors(self, x: Array, y: Array) -> tuple[Array, Array] | None:
        first, last = self.start.factors(x, y), self.stop.factors(x, y)
        if first is None or last is None:
            return None
        return jnp.hstack([(1 - self.t) * first[0], self.t * last[0]]), jnp.hstack(
            [first[1], last[1]]
        )

    def origins(self, x: Array, y: Array, separately: ArrayLike) -> tuple[Array, Array]:
        first, last = self.start.origins(x, y, separately), self.stop.origins(x, y, separately)
        agree = (first[0] == last[0]).all() & (first[1] == last[1]).all()
        return jnp.where(agree, first[0], 0), jnp.where(agree, first[1], 0)

    def labels(self, axis: Literal["features", "x", "y"]) -> Labels | None:
        first, last = self.start.labels(axis), self.stop.labels(axis)
        if first and last and first != last:
            raise ValueError(
                f"`start` has the names {first}, but `stop` {last}: give them one order."
            )
        return first or last

    def unmatched_price(self) -> Float[Array, ""] | None:
        first, last = self.start.unmatched_price(), self.stop.unmatched_price()
        return None if first is None or last is None else (1 - self.t) * first + self.t * last

    def feature_weights(self) -> Float[Array, " p"] | None:
        first, last = self.start.feature_weights(), self.stop.feature_weights()
        if first is None or last is None:
            return None
        _check_shapes(first, last)
        return (1 - self.t) * first + self.t * last


def _between(start: AbstractCost, stop: AbstractCost, t: Array) -> AbstractCost:
    """A model of the ends' own kind where there is one, since that is priced faster."""
    leaves, structure = jax.tree.flatten(start)
    if not start.is_linear or len(leaves) > 1 or structure != jax.tree.structure(stop):
        return _Blend(start, stop, t)
    _check_shapes(*leaves, *jax.tree.leaves(stop))
    return jax.tree.map(lambda a, b: (1 - t) * a + t * b, start, stop)


def _check_shapes(first: Array, last: Array) -> None:
    if first.shape != last.shape:
        raise ValueError(
            f"`start` has parameters of shape {first.shape}, but `stop` of {last.shape}."
        )


def _size_of_costs(cost: AbstractCost, observed: AbstractObservation) -> Float[Array, ""]:
    """The scale of one observation's rounding errors."""
    sample = observed.sample(_SAMPLED_ROWS)
    costs = jnp.where(sample.open_cells(), finite(jnp.abs(sample.costs(cost))), 0)
    # A solver's duals, and a matrix product, round at the size of a typical cost.
    typical = _SKEW * jnp.exp(jnp.mean(log_mass(costs), where=costs > 0))
    # In far clusters they round at the size of the near costs, which this power mean finds.
    near = _SPREAD * jnp.mean(costs**-0.5, where=costs > 0) ** -2
    seen = divide(jnp.sum(sample.amounts() * costs), sample.mass())
    return seen + finite(jnp.minimum(typical, near))


@eqx.filter_jit
def _curve(
    start: AbstractCost,
    stop: AbstractCost,
    observed: AbstractObservation,
    tolerance: Array,
    weights: Array | None,
    most: int,
) -> tuple[GapCurve, list[Check]]:
    axes = len(observed.batch_shape)
    shares, checks = pooling_shares(observed, weights)
    sizes = over_axes(lambda one: sum(_size_of_costs(end, one) for end in (start, stop)), axes)
    size = jnp.sum(shares * sizes(observed))
    rounding = jnp.finfo(size.dtype).eps * size

    def evaluate(t: Array, duals: Array) -> tuple[Point, list[Check]]:
        def pooled(t: Array) -> tuple[Array, Any]:
            gaps = exact_gaps(_between(start, stop, t), observed, duals)
            return jnp.sum(shares * gaps.values), gaps

        (gap, gaps), slope = jax.value_and_grad(pooled, has_aux=True)(t)
        return Point(t, gap.astype(t.dtype), slope, gaps.duals.astype(t.dtype)), gaps.checks

    zero = jnp.zeros_like(size)
    cold = jnp.zeros_like(over_axes(lambda one: one.cold_start(), axes)(observed), size.dtype)
    # Jitted, so that finding its shapes does not trace the solver a second time.
    evaluate = jax.jit(evaluate)
    shapes = jax.eval_shape(evaluate, zero, cold)
    trace, complete, failures = trace_convex(
        evaluate,
        lambda report: pooled_status(report) != Status.OK,
        jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes),
        jnp.fmax(tolerance.astype(size.dtype) - 2 * rounding, rounding / 4),
        most,
    )
    checks = [
        Check(~(tolerance >= 0), Status.INVALID_INPUT, _BAD_TOLERANCE, {"tolerance": tolerance}),
        *failures,
        *checks,
        Check(~complete, Status.NOT_CONVERGED, _TOO_MANY),
    ]
    zeros = jnp.where(trace.values == 0, trace.t, jnp.nan)
    zero_interval = jnp.stack([jnp.nanmin(zeros), jnp.nanmax(zeros)])
    error = trace.error + 2 * rounding
    status = pooled_status(checks)
    t, gap, error, zero_interval = (
        nan_unless_ok(part, status) for part in (trace.t, trace.values, error, zero_interval)
    )
    return GapCurve(t, gap, error, zero_interval, status), checks
