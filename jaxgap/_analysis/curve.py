"""The exact transport gap along the line between two cost models."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from jaxgap._analysis.trace import Point, trace_convex
from jaxgap._core.broadcast import over_axes
from jaxgap._core.inputs import as_floats, is_traced
from jaxgap._core.numerics import divide, finite
from jaxgap._core.status import Check, Status, nan_unless_ok, raise_on_failure
from jaxgap._core.trees import refuse_derivatives
from jaxgap._costs.costs import CostModel, LinearCost, Quadratic, as_callable, pair_cost
from jaxgap._data.observation import Observation, check_observation
from jaxgap._losses.exact_gap import exact_gaps
from jaxgap._losses.transport_gap import as_weights, pooled_status, pooling_shares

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
    start: CostModel,
    stop: CostModel,
    observed: Observation,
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

    Examples:
        >>> pairs = jg.Pairs([[0, 0], [1, 1]], [[1, 0], [0, 1]])
        >>> curve = jg.gap_curve(jg.DiagonalCost([0, 1]), jg.DiagonalCost([4, 1]), pairs)
        >>> curve.zero_interval.tolist()
        [0.0, 0.25]
    """
    check_observation(observed)
    ends = as_callable("start", start), as_callable("stop", stop)
    tolerance, weights = as_floats("tolerance", tolerance), as_weights(weights, observed)
    if tolerance.ndim:
        raise ValueError(f"`tolerance` must be one number, but has shape {tolerance.shape}.")
    if not isinstance(max_points, int | np.integer) or max_points < 2:
        raise ValueError(f"`max_points` must be an integer of 2 or more, not {max_points!r}.")
    message = "A gap curve has no derivative. Differentiate `transport_gap` at the cost you need."
    ends, observed, tolerance, weights = refuse_derivatives(
        (ends, observed, tolerance, weights), message
    )
    curve, checks = _curve(ends[0], ends[1], observed, tolerance, weights, int(max_points))
    curve = raise_on_failure(curve, checks) if throw else curve
    if is_traced(curve):
        return curve
    # Cut on the host, where each new length does not compile a new slice.
    t, gap = np.asarray(curve.t), np.asarray(curve.gap)
    t, gap = jax.device_put((t[~np.isnan(t)], gap[~np.isnan(t)]))
    return GapCurve(t, gap, curve.error, curve.zero_interval, curve.status)


class _Blend(eqx.Module):
    start: CostModel
    stop: CostModel
    t: Float[Array, ""]

    def __call__(self, x: Array, y: Array) -> Array:
        return (1 - self.t) * pair_cost(self.start, x, y) + self.t * pair_cost(self.stop, x, y)


def _between(start: CostModel, stop: CostModel, t: Array) -> CostModel:
    """A model of the ends' own kind where there is one, since that is priced faster."""
    ends = start, stop
    tabled = all(isinstance(end, LinearCost) and end.features is None for end in ends)
    if not (tabled or (isinstance(start, Quadratic) and type(start) is type(stop))):
        return _Blend(start, stop, t)
    shapes = [[leaf.shape for leaf in jax.tree.leaves(end)] for end in ends]
    if shapes[0] != shapes[1]:
        raise ValueError(f"`start` has parameters of shape {shapes[0]}, but `stop` of {shapes[1]}.")
    return jax.tree.map(lambda a, b: (1 - t) * a + t * b, start, stop)


def _size_of_costs(cost: CostModel, observed: Observation) -> Float[Array, ""]:
    """The scale of one observation's rounding errors."""
    sample = observed.thinned(256)
    costs = finite(jnp.abs(sample.costs(cost)))
    size = divide(jnp.sum(sample.amounts() * costs), sample.mass())
    if not isinstance(cost, Quadratic):
        return size
    # A matrix product rounds at the size of its terms, however near the matched points are.
    return size + finite(jnp.mean(costs, where=sample.open_cells()))


@eqx.filter_jit
def _curve(
    start: CostModel,
    stop: CostModel,
    observed: Observation,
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
    cold = jnp.zeros_like(over_axes(lambda one: one.margins()[1], axes)(observed), size.dtype)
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
