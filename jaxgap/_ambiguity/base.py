"""What every ambiguity set shares: its methods, input checks and batch axes."""

import abc
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32, PyTree

from jaxgap._core.broadcast import broadcast
from jaxgap._core.inputs import as_floats, as_spread, batch_shape
from jaxgap._core.labels import Labels, check_label_order
from jaxgap._core.slopes import slope_only
from jaxgap._core.status import Check, Status, nan_unless_ok, raise_on_failure, status_of
from jaxgap._core.sweep import stored, sweep
from jaxgap._core.trees import quick_jit

# How many roundings a distribution may be outside a set and still count as on its boundary.
ROUNDINGS = 32


class Plan(NamedTuple):
    """Row `i` sends the share `weight[i]` to `columns[i, 0]`, and the rest to `columns[i, 1]`."""

    columns: Int32[Array, "*batch n 2"]
    weight: Float[Array, "*batch n"]


class WorstCase(eqx.Module):
    """The worst distribution in an ambiguity set. A failed problem holds NaN.

    Attributes:
        value: The greatest expected loss.
        distribution: A distribution that attains it, shaped like the loss.
        multiplier: The slope of the value in the radius. For CVaR it is the value at risk.
        status: A `Status` for each problem.
        plan: For a Wasserstein set, how the mass moves: row `i` sends the share `plan.weight[i]`
            of its mass to `plan.columns[i, 0]`, and the rest to `plan.columns[i, 1]`. Else None.

    Examples:
        >>> worst = jg.TotalVariationAmbiguitySet([1, 1], 0.25).worst_case([0, 2])
        >>> float(worst.value), worst.distribution.tolist(), float(worst.multiplier)
        (1.5, [0.25, 0.75], 2.0)
    """

    value: Float[Array, "*batch"]
    distribution: Float[Array, "..."]
    multiplier: Float[Array, "*batch"]
    status: Int32[Array, "*batch"]
    plan: Plan | None


class Losses(NamedTuple):
    """One problem's finite losses and their range, less a `centre` that would only cost digits."""

    values: Float[Array, "..."]
    lowest: Float[Array, ""]
    highest: Float[Array, ""]
    centre: Float[Array, ""]


class Solution(NamedTuple):
    """One problem's answer. The value is that of the centred losses."""

    value: Float[Array, ""]
    distribution: Float[Array, "..."]
    multiplier: Float[Array, ""]
    plan: Plan | None = None
    checks: tuple[Check, ...] = ()


class Distance(NamedTuple):
    """A divergence, and the most that it may be in the set once rounding is allowed for."""

    value: Float[Array, ""]
    limit: Float[Array, ""]
    checks: tuple[Check, ...] = ()


class AmbiguitySet(eqx.Module):
    """A set of distributions around a nominal one: the base class of every ambiguity set.

    A set is a pytree, so it passes through `jit`, `vmap` and `grad`. Leading axes of its arrays and
    of a method's argument broadcast as a batch.

    Examples:
        >>> ball = jg.KLAmbiguitySet([1, 1, 1, 1], radius=[0.0, 0.1, 100.0])
        >>> print(ball.worst_case_expectation([0, 1, 2, 5]).round(3))
        [2.    2.868 5.   ]
    """

    nominal: eqx.AbstractVar[Float[Array, "*batch n"] | None]

    # Those of the points, which a loss must not hold in another order.
    _labels: Labels = eqx.field(static=True, repr=False, kw_only=True)

    # The trailing axes of each field that may have batch axes, and those of a loss.
    _axes: ClassVar[dict[str, str]] = {"nominal": "support", "radius": ""}
    _loss_axes: ClassVar[str] = "support"

    def worst_case(self, loss: Any, *, throw: bool = True) -> WorstCase:
        """The distribution in the set with the greatest expected loss, and that loss.

        The value, the distribution and the multiplier are all differentiable, in the loss and in
        the arrays of the set. They have the precision of `loss`.

        Args:
            loss: A finite loss for each point, of shape `(..., n)`.
            throw: If False, a failed problem gets NaN and its own `status` instead of raising.
        """
        return _solve(self, loss, throw)

    def worst_case_expectation(self, loss: Any, *, throw: bool = True) -> Float[Array, "*batch"]:
        """The value of `worst_case`. Its gradient in the loss is the worst distribution."""
        return _solve(self, loss, throw).value

    def divergence(self, q: Any, *, throw: bool = True) -> Float[Array, "*batch"]:
        """How far the weights or counts `q` are from the nominal; `inf` if out of all reach."""
        return self._distance(q, throw).value

    def contains(self, q: Any, *, throw: bool = True) -> Bool[Array, "*batch"]:
        """Whether the weights or counts `q` are in the set, to within rounding."""
        distance = self._distance(q, throw)
        return distance.value <= distance.limit

    def __hash__(self) -> int:
        """By identity, since `jax.jit(ball.worst_case)` hashes the set and arrays have no hash."""
        return id(self)

    def __check_init__(self) -> None:
        _check_shapes(self)

    @abc.abstractmethod
    def _maximise(self, p: Float[Array, " n"], losses: Losses) -> Solution:
        """Solve one valid problem, whose nominal `p` sums to one."""

    @abc.abstractmethod
    def _measure(self, p: Float[Array, " n"], q: Float[Array, "..."]) -> Distance:
        """The divergence between two valid distributions."""

    def _checked(self) -> tuple[Self, list[Check]]:
        """One problem's set with any bad value made harmless, and the checks that report it."""
        radius = self.radius  # pyright: ignore[reportAttributeAccessIssue]
        message = "`radius` is {radius:g}, but must be zero or more."
        check = Check(~(radius >= 0), Status.INVALID_INPUT, message, {"radius": radius})
        radius = jnp.where(check.failed, 0, jnp.minimum(radius, jnp.finfo(radius.dtype).max))
        return self._replace(radius=radius), [check]

    def _counted(self, loss: Array) -> Bool[Array, "..."] | bool:
        """The entries of one problem's loss that are not padding."""
        return True

    def _size(self, loss: Array) -> int:
        """The length of one problem's nominal."""
        return len(loss)

    def _distance(self, q: Any, throw: bool, **options: Any) -> Distance:
        distance, checks = _distances(self, _as_argument(self, "q", q), options)
        return raise_on_failure(distance, checks) if throw else distance

    def _replace(self, **fields: Any) -> Self:
        return eqx.tree_at(
            lambda s: [getattr(s, name) for name in fields], self, [*fields.values()]
        )


# Not methods: equinox takes as long to bind one as a small problem takes to solve.
def _solve(ball: AmbiguitySet, loss: Any, throw: bool) -> WorstCase:
    worst, checks = worst_cases(ball, _as_argument(ball, "loss", loss))
    return raise_on_failure(worst, checks) if throw else worst


def _as_argument(ball: AmbiguitySet, name: str, values: Any) -> Array:
    axes = ball._loss_axes
    check_label_order(**{"the set": (ball._labels, axes), name: (values, axes)})
    along = tuple(range(-len(axes.split()), 0))
    values = as_spread(name, values, along) if name == "loss" else as_floats(name, values)
    _check_shapes(ball, **{name: (values, axes)})
    return values


def _check_shapes(ball: AmbiguitySet, **others: tuple[Array, str]) -> None:
    arrays = _arrays(ball) | others
    batch_shape(**arrays)
    for name, (array, axes) in arrays.items():
        if 0 in array.shape[array.ndim - len(axes.split()) :]:
            raise ValueError(f"`{name}` has shape {array.shape}: it needs at least one point.")


def _arrays(ball: AmbiguitySet) -> dict[str, tuple[Array, str]]:
    fields = {name: (getattr(ball, name), axes) for name, axes in ball._axes.items()}
    return {name: field for name, field in fields.items() if field[0] is not None}


def as_nominal(nominal: Any, *others: tuple[Any, int]) -> tuple[Array | None, Labels]:
    """The weights, and the labels of the points: those on an axis of `others`, or its own."""
    labels = Labels(*others, (nominal, -1))
    return None if nominal is None else as_floats("nominal", nominal), labels


def held(tree: PyTree) -> PyTree:
    """`stop_gradient`, for trees that also hold functions."""
    arrays, rest = eqx.partition(tree, eqx.is_array)
    return eqx.combine(lax.stop_gradient(arrays), rest)


@quick_jit
def worst_cases(ball: AmbiguitySet, loss: Array) -> tuple[WorstCase, list[Check]]:
    return _each_problem(_worst_case, ball, loss)


@quick_jit
def _distances(ball: AmbiguitySet, q: Array, options: dict) -> tuple[Distance, list[Check]]:
    return _each_problem(partial(_distance, **options), ball, q)


def _worst_case(
    ball: AmbiguitySet, p: Array, loss: Array, checks: list[Check]
) -> tuple[WorstCase, list[Check]]:
    losses, finite = _centred(loss, ball._counted(loss))
    *answer, plan, failures = ball._maximise(p, losses)
    checks = [*checks, finite, *failures]
    status = status_of(checks)
    value, distribution, multiplier = (nan_unless_ok(part, status) for part in answer)
    return WorstCase(value + losses.centre, distribution, multiplier, status, plan), checks


def _distance(
    ball: AmbiguitySet, p: Array, q: Array, checks: list[Check], **options: Any
) -> tuple[Distance, list[Check]]:
    q, valid = _normalised("q", q)
    value, limit, failures = ball._measure(p, q, **options)
    checks = [*checks, valid, *failures]
    limit = jnp.minimum(limit, jnp.finfo(limit.dtype).max)
    return Distance(nan_unless_ok(value, status_of(checks)), limit), checks


def _normalised(name: str, weights: Array) -> tuple[Array, Check]:
    total, least = sweep("sum min", lambda weights: (weights, weights), weights.ravel())
    valid = (least >= 0) & (total > 0) & (total < jnp.inf)
    message = f"`{name}` must hold finite, non-negative weights or counts that are not all zero."
    weights = jnp.where(valid, weights, 1)
    total = jnp.where(valid, total, weights.size) + slope_only(weights.sum())
    return weights / total, Check(~valid, Status.INVALID_INPUT, message)


def _centred(loss: Array, counted: Array | bool) -> tuple[Losses, Check]:
    """Move the losses towards zero, but not past it, which would round the small ones away."""
    seen = stored(lax.stop_gradient(jnp.where(jnp.isfinite(loss), loss, jnp.inf)))
    extremes = jnp.where(counted, seen, jnp.inf), jnp.where(counted, seen, -jnp.inf)
    lowest, highest = sweep("min max", lambda *terms: terms, *map(jnp.ravel, extremes))
    valid = highest - lowest < jnp.inf
    lowest, highest = (jnp.where(valid & (lowest <= highest), end, 0) for end in (lowest, highest))
    centre = jnp.clip(0, lowest, highest)
    values = jnp.where(valid & counted, seen - centre + slope_only(loss), 0)
    message = "`loss` must be finite, but holds NaN or infinity, or its range overflows."
    losses = Losses(values, lowest - centre, highest - centre, centre)
    return losses, Check(~valid, Status.INVALID_INPUT, message)


def _each_problem(function: Callable, ball: AmbiguitySet, argument: Array) -> Any:
    """`function(set, p, argument, checks)` over the batch. Shared arrays are never copied."""
    fields = _arrays(ball)

    def one_problem(argument: Array, *arrays: Array) -> Any:
        arrays = tuple(array.astype(argument.dtype) for array in arrays)
        one, checks = ball._replace(**dict(zip(fields, arrays, strict=True)))._checked()
        if one.nominal is None:
            size = one._size(argument)
            return function(one, jnp.full(size, 1 / size, argument.dtype), argument, checks)
        p, valid = _normalised("nominal", one.nominal)
        return function(one, p, argument, [valid, *checks])

    arrays, axes = zip((argument, ball._loss_axes), *fields.values(), strict=True)
    return broadcast(one_problem, [len(names.split()) for names in axes], *arrays)
