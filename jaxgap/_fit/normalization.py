"""Set the scale of a linear cost, whose bare gap would be least at zero."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from jaxgap._core.numerics import divide, product
from jaxgap._core.status import Check, Status
from jaxgap._costs.costs import BilinearCost, MahalanobisCost, Metric
from jaxgap._data.observation import Observation
from jaxgap._fit.chart import Chart, Linear, parameters_of, pool, survey, with_parameters
from jaxgap._fit.identification import within_allowed
from jaxgap._losses.exact_gap import chance_saving
from jaxgap._optimize.constraints import Region, as_bounds, check_bounds, plane

Normalization = str | int | tuple[int, ...]

_BLIND = (
    "The data cannot see any parameter: within each group, every feature is u(x) + v(y) on the "
    "allowed pairs, to within rounding. A group needs two distinct pairs that could be swapped, "
    "and features with a huge constant part need centred points or float64."
)
_NOT_FINITE = (
    "The cost's features or base are NaN or infinite on some allowed pair, or their squares "
    "overflow. Forbid pairs with `allowed`, and rescale huge values."
)
_NO_SCALE = (
    "`normalization` fixes a quantity that is zero in `cost`, or that the data cannot see, so "
    "nothing stops the cost collapsing. Fix a non-zero entry of a feature that varies."
)
_OUT_OF_BOUNDS = (
    "No parameters within the bounds keep the entry or trace that `normalization` fixes."
)


def no_better_than_chance(cost: Any, failed: Array, bounded: bool = False) -> Check:
    kind = "metric" if isinstance(cost, Metric) else "cost of this form"
    message = f"No {kind} makes the observed pairing cheaper than pairing at random"
    if bounded:
        message += " by 1 within `bounds`. Widen them, or fix an entry with `normalization`."
    elif isinstance(cost, Metric):
        message += ", as when opposites attract. Fit a `BilinearCost` instead."
    else:
        message += ". Check that x[i] was matched with y[i], or choose other features."
    return Check(failed, Status.INFEASIBLE, message)


class Frame(eqx.Module):
    """A linear model's fit as a problem of unit size: a point of `region` stands for a cost."""

    template: Linear
    chart: Chart
    region: Region
    # The size of the costs at a point of length one.
    unit: Float[Array, ""]
    # The pooled saving on chance is `saving_at_zero + sum(saving_slope * point)`.
    saving_at_zero: Float[Array, ""]
    saving_slope: Array
    spread: Array
    unidentified: Bool[Array, "..."]
    anchored: Bool[Array, ""]
    # The bounds on the parameters themselves, with a fixed entry's at its value.
    lower: Array
    upper: Array

    def cost(self, point: Array) -> Any:
        return with_parameters(self.template, self.chart(point))

    def final_cost(self, point: Array) -> Any:
        """`cost`, without the rounding that would break a bound or a symmetry."""
        values = self.chart(point)
        values = (values + values.T) / 2 if self.region.spectral else values
        return with_parameters(self.template, jnp.clip(values, self.lower, self.upper))

    def saving(self, point: Array) -> Float[Array, ""]:
        return self.saving_at_zero + jnp.sum(self.saving_slope * point)


def fixed_combination(cost: Linear, normalization: Normalization) -> np.ndarray | None:
    """The weights of the sum of parameters that keeps its value, or None for the default."""
    shape = parameters_of(cost).shape
    if normalization == "chance":
        return None
    if normalization == "trace":
        return np.ones(shape) if len(shape) == 1 else np.eye(shape[0], shape[1])
    index = np.atleast_1d(normalization)
    if (
        index.dtype.kind != "i"
        or index.shape != (len(shape),)
        or not ((-np.array(shape) <= index) & (index < shape)).all()
    ):
        raise ValueError(
            f"`normalization` must be 'chance', 'trace' or the index of one entry of the "
            f"parameters, whose shape is {shape}; not {normalization!r}."
        )
    entry = np.zeros(shape)
    entry[tuple(index)] = 1
    return (entry + entry.T) / 2 if isinstance(cost, MahalanobisCost) else entry


def build_frame(
    cost: Linear,
    observed: Observation,
    shares: Float[Array, " g"],
    normalization: Normalization,
    bounds: Any,
) -> tuple[Frame, Array, list[Check]]:
    """The frame, a start within it, and what rules a fit out. The batch has one leading axis."""
    values, spectral = parameters_of(cost), isinstance(cost, MahalanobisCost)
    seen = survey(cost, observed, shares, boxed=bounds is not None)
    seen = within_allowed(seen, cost, observed, shares)
    floor = 0 if isinstance(cost, Metric) else -jnp.inf
    lower, upper = as_bounds(bounds, values[0, 0] if spectral else values, floor)
    at_zero, slope = _pooled_saving(cost, observed, shares)
    # A base that only parameters outside the bounds would cancel still sets the scale.
    reachable = ((lower <= seen.cancelling) & (seen.cancelling <= upper)).all()
    base_size = jnp.maximum(seen.base_left, jnp.linalg.norm(seen.cancelling * seen.spread))
    anchored = seen.anchored | (~reachable & (base_size > 0))

    fixed = fixed_combination(cost, normalization)
    if fixed is None:
        normal, level = jnp.where(anchored, 0, slope), 1 - at_zero
        size = jnp.where(anchored, base_size, plane(seen.chart.pull(slope), 1)[1])
    else:
        normal = jnp.asarray(fixed, values.dtype)
        level = jnp.sum(normal * values)
        size = jnp.where(anchored, base_size, _size_when_fixed(seen.chart, slope, normal, level))
    chart = seen.chart.stretched(size)
    region = _region(chart, lower, upper, normal, level, spectral, bounds is not None)
    start = region(jnp.where(anchored, 0, _first_guess(cost, seen.chart, slope)))

    checks = [
        check_bounds(lower, upper),
        Check(
            ~jnp.isfinite(seen.spread + slope + at_zero).all(), Status.INVALID_INPUT, _NOT_FINITE
        ),
        Check((seen.spread == 0).all(), Status.NOT_IDENTIFIED, _BLIND),
    ]
    empty, planeless = ~region.meets_plane(start), ~anchored & (region.normal == 0).all()
    if fixed is None:
        checks.append(no_better_than_chance(cost, empty | planeless, bounds is not None))
    else:
        checks.append(Check(planeless | ~(size > 0), Status.INVALID_INPUT, _NO_SCALE))
        checks.append(Check(empty, Status.INFEASIBLE, _OUT_OF_BOUNDS))

    if spectral:  # Its bounds are not on the entries.
        lower, upper = as_bounds(None, values)
    if fixed is not None and normalization != "trace":
        lower, upper = (jnp.where(normal != 0, level, end) for end in (lower, upper))
    frame = Frame(
        template=cost,
        chart=chart,
        region=region,
        unit=size,
        saving_at_zero=at_zero,
        saving_slope=chart.pull(slope),
        spread=seen.spread,
        unidentified=seen.unidentified,
        anchored=anchored,
        lower=lower,
        upper=upper,
    )
    return frame, start, checks


def _region(
    chart: Chart,
    lower: Array,
    upper: Array,
    normal: Array,
    level: Array,
    spectral: bool,
    boxed: bool,
) -> Region:
    """The constraints on the parameters, in the chart's coordinates. Any chart keeps a sign."""
    scale = chart.scale if boxed else jnp.ones_like(lower)
    lower, upper = (jnp.where(scale > 0, end / scale, 0) for end in (lower, upper))
    normal, level = plane(chart.pull(normal), level)
    return Region(lower, upper, normal, level, spectral)


def _pooled_saving(cost: Linear, observed: Observation, shares: Array) -> tuple[Array, Array]:
    """The saving on chance where the parameters are zero, and its gradient in them."""

    def saving(cost: Linear, one: Observation) -> tuple[Array, Array]:
        zero = jnp.zeros_like(parameters_of(cost))
        return jax.value_and_grad(lambda at: chance_saving(with_parameters(cost, at), one))(zero)

    return pool(Partial(saving, cost), observed, shares)


def _first_guess(cost: Linear, chart: Chart, slope: Array) -> Array:
    """A point of length about one that best tells the observations from chance."""
    guess = chart.pull(slope)
    if not isinstance(cost, BilinearCost) or chart.left is None:
        return plane(guess, 0)[0]
    # If the pairs were Gaussian this would be the most likely cost. With many parameters, the fit
    # that starts nearest to it generalises best.
    left, correlations, right = jnp.linalg.svd(guess, full_matrices=False)
    gains = correlations / (1 - jnp.minimum(correlations, 0.99) ** 2)
    sharpened = product(left * gains[None], right)
    return sharpened * divide(jnp.linalg.norm(guess), jnp.sum(sharpened * guess))


def _size_when_fixed(chart: Chart, slope: Array, normal: Array, level: Array) -> Array:
    """The size at which the starting direction meets the plane, unless it runs nearly along it."""
    (direction, _), (normal, level) = plane(chart.pull(slope), 0), plane(chart.pull(normal), level)
    return jnp.abs(level) / jnp.maximum(jnp.abs(jnp.sum(direction * normal)), 0.1 / slope.size**0.5)
