"""The point that a general minimiser moves, and the cost that it stands for.

A linear model's bare gap would be least at zero, so its coordinates also set its scale.
"""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from jaxgap._core.numerics import divide
from jaxgap._core.status import Check, Status
from jaxgap._costs.base import AbstractCost, AbstractLinearCost
from jaxgap._fit.design import Design, chance_slope, design_of, gaussian_estimate, is_two_sided
from jaxgap._fit.task import Penalty, Task
from jaxgap._fit.vectors import to_vector
from jaxgap._fit.whitening import Whitening
from jaxgap._optimize.constraints import Region, as_bounds, check_bounds, plane

# A start that runs nearly along the plane is taken to meet it at this cosine, in one dimension.
_LEAST_COSINE = 0.1

_BLIND = (
    "The data cannot see any parameter: within each group, every feature is u(x) + v(y) on the "
    "allowed pairs, to within rounding. A group needs two distinct pairs that could be swapped."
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


class AbstractCoordinates(eqx.Module):
    # The size of the costs at a point of length one.
    unit: Float[Array, ""]

    @abc.abstractmethod
    def parameters(self, point: PyTree) -> PyTree:
        """The arrays that are learned."""

    @abc.abstractmethod
    def model(self, parameters: PyTree) -> AbstractCost: ...

    @abc.abstractmethod
    def projection(self) -> Callable[[PyTree], PyTree] | None: ...

    def cost_at(self, point: PyTree) -> AbstractCost:
        return self.model(self.parameters(point))

    def final(self, point: PyTree) -> PyTree:
        """`parameters`, without the rounding that would break a bound or a symmetry."""
        return self.parameters(point)

    def influence(self, parameters: PyTree) -> PyTree:
        """How much each parameter adds to the cost."""
        return jax.tree.map(jnp.abs, parameters)

    @abc.abstractmethod
    def may_be_zero(self, values: Array) -> Bool[Array, "..."]:
        """Which entries of one of those arrays the bounds would allow at zero."""

    def description(self) -> dict[str, Any]:
        """What a `Fit` says of the parameters."""
        return {}

    def identification_checks(self, penalty: Penalty) -> list[Check]:
        """Fail if neither the data nor the penalty settle some parameter."""
        return []


class FreeCoordinates(AbstractCoordinates):
    """All the float arrays of any model, as they are."""

    rest: PyTree
    bounds: tuple[Array, Array] | None

    def parameters(self, point: PyTree) -> PyTree:
        return point

    def model(self, parameters: PyTree) -> AbstractCost:
        return eqx.combine(parameters, self.rest)

    def projection(self) -> Callable[[PyTree], PyTree] | None:
        return None if self.bounds is None else jax.tree_util.Partial(_clip_all, *self.bounds)

    def may_be_zero(self, values: Array) -> Bool[Array, "..."]:
        return jnp.array(True) if self.bounds is None else jnp.clip(0, *self.bounds) == 0


def _clip_all(lower: Array, upper: Array, point: PyTree) -> PyTree:
    return jax.tree.map(Region(lower, upper, 0 * lower, 0 * lower).clip, point)


class LinearCoordinates(AbstractCoordinates):
    """A linear model's fit as a problem of unit size, within `region`."""

    template: AbstractLinearCost
    design: Design
    whitening: Whitening
    region: Region
    # Whether a base, a margin or epsilon sets the scale.
    anchored: Bool[Array, ""]
    # The bounds on the parameters themselves, with a fixed entry's at its value.
    lower: Array
    upper: Array

    def parameters(self, point: Array) -> Array:
        return self.whitening(point)

    def model(self, parameters: Array) -> AbstractLinearCost:
        return self.template.with_parameters(parameters)

    def is_homogeneous(self) -> Bool[Array, ""]:
        """Whether only the direction of the parameters matters, as it does without a base."""
        return ~self.anchored & (self.design.cancelling == 0).all()

    def point_along(self, parameters: Array, otherwise: Array) -> Array:
        """The feasible point in the direction of these parameters, if there is one."""
        point = self.whitening.point_of(parameters)
        point = divide(point, jnp.abs(point).max())
        factor = divide(self.region.level, jnp.sum(self.region.normal * point))
        exists = self.is_homogeneous() & (factor > 0) & jnp.isfinite(otherwise).all()
        return jnp.where(exists, factor * point, otherwise)

    def projection(self) -> Region:
        return self.region

    def final(self, point: Array) -> Array:
        values = self.whitening(point)
        values = (values + values.T) / 2 if self.region.spectral else values
        return jnp.clip(values, self.lower, self.upper)

    def influence(self, parameters: Array) -> Array:
        return jnp.abs(parameters) * self.design.spread

    def may_be_zero(self, values: Array) -> Bool[Array, "..."]:
        return (self.lower <= 0) & (self.upper >= 0)

    def description(self) -> dict[str, Any]:
        return {"unidentified": self.design.unidentified, "names": self.template.parameter_names()}

    def identification_checks(self, penalty: Penalty) -> list[Check]:
        l1, ridge = penalty.like(self.template.parameters)
        among = to_vector(self.template, (l1 + ridge == 0) & (self.lower < self.upper))
        return self.design.identification_checks(self.template, among)


def coordinates_of(task: Task) -> tuple[AbstractCoordinates, PyTree, list[Check]]:
    """For a pooled task: its coordinates, a feasible start, and what rules a fit out."""
    if task.is_linear:
        return _linear_coordinates(task)
    start, rest = eqx.partition(task.cost, eqx.is_inexact_array)
    unit = jnp.ones((), jnp.asarray(task.weights).dtype) if task.epsilon is None else task.epsilon
    if task.bounds is None:
        return FreeCoordinates(unit, rest, None), start, []
    bounds = as_bounds(task.bounds, jax.tree.leaves(start)[0].ravel()[0])
    return FreeCoordinates(unit, rest, bounds), _clip_all(*bounds, start), [check_bounds(*bounds)]


def no_better_than_chance(cost: AbstractCost, failed: Array, bounded: bool = False) -> Check:
    is_metric = getattr(cost, "cone", "free") != "free"
    kind = "metric" if is_metric else "cost of this form"
    message = f"No {kind} makes the observed pairing cheaper than pairing at random"
    if bounded:
        message += " by 1 within `bounds`. Widen them, or fix an entry with `normalization`."
    elif is_metric:
        message += ", as when opposites attract. Fit a `BilinearCost` instead."
    else:
        message += ". Check that x[i] was matched with y[i], or choose other features."
    return Check(failed, Status.INFEASIBLE, message)


def _linear_coordinates(task: Task) -> tuple[LinearCoordinates, Array, list[Check]]:
    cost, values, boxed = task.cost, task.cost.parameters, task.bounds is not None
    (design, _), (lower, upper), fixed = design_of(task), task.limits(), task.fixed_combination()
    if task.loss == "exact":
        at_zero, slope = chance_slope(
            task, jax.vmap(lambda one: one.without_outliers())(task.observed)
        )
        # A base that only parameters outside the bounds would cancel still sets the scale.
        reachable = ((lower <= design.cancelling) & (design.cancelling <= upper)).all()
        given = jnp.maximum(design.base_left, jnp.linalg.norm(design.cancelling * design.spread))
        anchored = (design.base_left > 0) | (~reachable & (given > 0))
    else:
        given = jnp.ones((), values.dtype) if task.epsilon is None else task.epsilon
        at_zero, slope, anchored = 0, jnp.zeros_like(values), jnp.array(True)
    heading = design.whitening.pull(slope)
    if fixed is None:
        normal, level = jnp.where(anchored, 0, slope), 1 - at_zero
        unit = jnp.where(anchored, given, plane(heading, 1)[1])
    else:
        normal = jnp.asarray(fixed, values.dtype)
        level = jnp.sum(normal * values)
        unit = jnp.where(
            anchored, given, _size_on_plane(heading, design.whitening.pull(normal), level)
        )
    whitening, spectral = design.whitening.stretched(unit), cost.cone == "semidefinite"
    # Any whitening keeps a sign, and only a boxed one has other bounds to keep.
    scale = whitening.scale if boxed else jnp.ones_like(lower)
    low, high = (jnp.where(scale > 0, end / scale, 0) for end in (lower, upper))
    region = Region(low, high, *plane(whitening.pull(normal), level), spectral=spectral)
    guess = plane(heading, 0)[0]
    if is_two_sided(cost, design):
        # With many parameters, the fit that starts nearest to this generalises best.
        sharpened = gaussian_estimate(heading)
        guess = sharpened * divide(jnp.linalg.norm(heading), jnp.sum(sharpened * heading))
    start = region(jnp.where(anchored, 0, guess))

    finite = jnp.isfinite(design.spread + slope + at_zero).all()
    checks = [
        check_bounds(lower, upper),
        Check(~finite, Status.INVALID_INPUT, _NOT_FINITE),
        Check((design.spread == 0).all(), Status.NOT_IDENTIFIED, _BLIND),
    ]
    empty, planeless = ~region.meets_plane(start), ~anchored & (region.normal == 0).all()
    if fixed is None:
        checks.append(no_better_than_chance(cost, empty | planeless, boxed))
    else:
        checks.append(Check(planeless | ~(unit > 0), Status.INVALID_INPUT, _NO_SCALE))
        checks.append(Check(empty, Status.INFEASIBLE, _OUT_OF_BOUNDS))
    if spectral:  # Its bounds are not on the entries.
        lower, upper = as_bounds(None, values)
    if fixed is not None and task.normalization != "trace":
        lower, upper = (jnp.where(normal != 0, values, end) for end in (lower, upper))
    found = LinearCoordinates(unit, cost, design, whitening, region, anchored, lower, upper)
    return found, start, checks


def _size_on_plane(heading: Array, normal: Array, level: Array) -> Array:
    """The size at which the starting direction meets the plane, unless it runs nearly along it."""
    (direction, _), (normal, level) = plane(heading, 0), plane(normal, level)
    least = _LEAST_COSINE / heading.size**0.5
    return jnp.abs(level) / jnp.maximum(jnp.abs(jnp.sum(direction * normal)), least)
