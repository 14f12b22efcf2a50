"""The interface of an ambiguity set: what a new one gives, and the methods that it gets."""

import abc
from collections.abc import Sequence
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree
from numpy.typing import ArrayLike

from jaxgap._ambiguity.digits import as_weights, as_words
from jaxgap._ambiguity.duality import radius_term
from jaxgap._ambiguity.problems import (
    Distance,
    axis_sizes,
    batched_fields,
    distances,
    divergence_of,
    loss_axes,
    worst_cases,
)
from jaxgap._ambiguity.results import Failure, SaddlePoint, WorstCase
from jaxgap._core.envelope import Motion
from jaxgap._core.inputs import as_floats, batch_shape, is_traced
from jaxgap._core.labels import Aligner, Labels, labels_of
from jaxgap._core.precision import in_enough_precision, in_float64
from jaxgap._core.status import Status, raise_on_failure
from jaxgap._core.trees import replace

# A divergence, the most that it changes for each relative change in the masses, and any failures.
Measurement = tuple[Float[Array, ""], Float[Array, ""], Sequence[Failure]]


class AmbiguitySet(eqx.Module):
    """The distributions within `radius` of a `nominal` one: the base class of every ambiguity set.

    A set is a pytree, so it passes through `jit`, `vmap` and `grad`. Leading axes of its arrays and
    of a method's argument broadcast as a batch.

    A set of your own declares the fields `nominal` and `radius` (which may be a property), and
    defines `maximize` and `measure`. Those and the other methods after `contains` see one problem,
    and are for the base class to call. It adds batches, checks, statuses and gradients.

    Attributes:
        core_axes: For each field that is an array with batch axes, the names of its other axes.
            Axes of one name must agree. The key `"loss"` names those of a loss: `"support"` by
            default. Any other field is shared by the whole batch.
        motion: `"differentiable"` if JAX's derivative of `maximize` is right. Only then are there
            second derivatives, and derivatives of the distribution.

    Examples:
        >>> class Contamination(jg.AmbiguitySet):  # (1 - radius) p + radius * anything
        ...     nominal: jax.Array | None
        ...     radius: jax.Array
        ...
        ...     def maximize(self, p, loss):
        ...         kept = (1 - self.radius) * p
        ...         return jg.SaddlePoint(kept.at[loss.argmax()].add(self.radius))
        ...
        ...     def measure(self, p, q):
        ...         return 1 - (q / p).min()
        >>> Contamination([1, 1], radius=[0, 0.5]).worst_case_expectation([0, 4]).tolist()
        [2.0, 3.0]
    """

    nominal: eqx.AbstractVar[Float[Array, "*batch n"] | None]
    radius: eqx.AbstractVar[Float[Array, "*batch"]]

    # Those of the points, with which a loss's are matched. It is None until they have been read.
    _labels: tuple[Labels | None] = eqx.field(static=True, repr=False, kw_only=True, default=None)

    core_axes: ClassVar[dict[str, str]] = {"nominal": "support", "radius": ""}
    motion: ClassVar[Motion] = "unknown"

    def worst_case(self, loss: ArrayLike, *, throw: bool = True) -> WorstCase:
        """The distribution in the set with the greatest expected loss, and that loss.

        For the built-in sets the value, the distribution and the multiplier are all differentiable,
        in the loss and in the arrays of the set. They have the precision of `loss`.

        Args:
            loss: A loss for each point, of shape `(..., n)`. It must be finite wherever the set can
                put mass.
            throw: If False, a failed problem gets NaN and its own `status` instead of raising.

        Raises:
            ValueError: If shapes or labels disagree, or the losses underflow.
            SolveError: If a value is bad, the set is empty, or the answer fails its own check.
        """
        return _solve(self, loss, throw)

    def worst_case_expectation(
        self, loss: ArrayLike, *, throw: bool = True
    ) -> Float[Array, "*batch"]:
        """The value of `worst_case`. Its gradient in the loss is the worst distribution.

        Raises:
            ValueError: As `worst_case` does.
        """
        return _solve(self, loss, throw).value

    def divergence(
        self, q: ArrayLike, *, throw: bool = True, **options: PyTree
    ) -> Float[Array, "*batch"]:
        """How far the weights or counts `q` are from the nominal; `inf` if out of all reach.

        Any `options` go to `measure`.

        Raises:
            ValueError: If shapes or labels disagree.
            SolveError: If `q` or a field of the set holds a bad value.
        """
        return _distance(self, q, throw, options).value

    def contains(self, q: ArrayLike, *, throw: bool = True) -> Bool[Array, "*batch"]:
        """Whether the weights or counts `q` are in the set, to within rounding.

        Raises:
            ValueError: As `divergence` does.
        """
        distance = _distance(self, q, throw, {})
        return distance.value <= distance.limit

    @abc.abstractmethod
    def maximize(self, p: Float[Array, " n"], loss: Float[Array, "..."]) -> SaddlePoint:
        """Find the worst distribution around the nominal `p`, which sums to one.

        `loss` is finite, and may have been shifted and scaled. With the distribution alone the
        value has a gradient in the loss; with the multiplier, in the set's fields too.
        """

    @abc.abstractmethod
    def measure(
        self, p: Float[Array, " n"], q: Float[Array, "..."]
    ) -> Float[Array, ""] | Measurement:
        """The divergence of `q` from `p`, both of which sum to one. It is convex in `q`.

        Its gradient says how much to allow for rounding. A set may instead return the tuple
        `(divergence, sum(abs(q * gradient)), failures)`, with failures as in `validate`.
        """

    def lagrangian(
        self, p: Float[Array, " n"], loss: Float[Array, "..."], saddle: SaddlePoint
    ) -> Float[Array, ""]:
        """A function whose slopes, with `saddle` held still, are those of the worst case.

        The default is `sum(q * loss) + multiplier * (radius - measure(p, q))`. If `measure` has a
        kink at the worst distribution, that gives the slopes in the loss and the radius only, and
        asking for any other raises an error.
        """
        q, value = saddle.distribution, jnp.sum(saddle.distribution * loss)
        if saddle.multiplier is None:
            return value
        return value + radius_term(saddle.multiplier, self.radius, divergence_of(self, p, q))

    def validate(self) -> Sequence[Failure]:
        """How the fields may be bad, as tuples `(failed, status, message, details)`.

        The message is formatted with the dictionary `details`. The default checks the radius.
        """
        message = "`radius` is {radius:g}, but must be zero or more."
        radius = jnp.asarray(self.radius)
        return [(~(radius >= 0), Status.INVALID_INPUT, message, {"radius": radius})]

    def reachable(self, p: Float[Array, " n"]) -> Bool[Array, "..."] | bool:
        """Where the set can put mass: everywhere by default. Other losses may hold anything."""
        return True

    def __hash__(self) -> int:
        """By identity, since `jax.jit(ball.worst_case)` hashes the set and arrays have no hash."""
        return id(self)

    def __check_init__(self) -> None:
        # Done here since this runs after any `__init__`, be it a subclass's own or a generated one.
        if self._labels is None:
            vars(self)["nominal"], vars(self)["_labels"] = as_nominal(self.nominal)
        for name, (values, _) in batched_fields(self).items():
            vars(self)[name] = as_floats(name, values)
        _check_shapes(self)


AbstractAmbiguitySet = AmbiguitySet
"""Another name for `AmbiguitySet`, in the style of the other interfaces."""


def as_nominal(nominal: ArrayLike | None) -> tuple[Array | None, tuple[Labels | None]]:
    """The weights, and the labels of their points."""
    weights = None if nominal is None else as_weights("nominal", nominal)
    return weights, ((None, *labels_of(nominal))[-1],)


# Not methods: equinox takes as long to bind one as a small problem takes to solve.
def _solve(ball: AmbiguitySet, loss: ArrayLike, throw: bool) -> WorstCase:
    ball, loss = _aligned(ball, "loss", loss)
    words = as_words("loss", loss, len(loss_axes(ball).split()))
    _check_argument(ball, "loss", words[0])
    worst, checks = in_enough_precision(worst_cases, ball, *words)
    # One look at the status is quicker than one at each check.
    if not is_traced(worst.status) and worst.status.is_fully_addressable:
        if not (status := np.asarray(worst.status)).any():
            return worst
        if (status == Status.NOT_CONVERGED).any():
            worst, checks = in_float64(worst_cases, ball, *words)
    return raise_on_failure(worst, checks) if throw else worst


def _distance(ball: AmbiguitySet, q: ArrayLike, throw: bool, options: dict) -> Distance:
    ball, q = _aligned(ball, "q", q)
    weights = as_weights("q", q, len(loss_axes(ball).split()))
    _check_argument(ball, "q", weights)
    distance, checks = in_enough_precision(distances, ball, weights, options)
    return raise_on_failure(distance, checks) if throw else distance


def _aligned(ball: AmbiguitySet, name: str, values: ArrayLike) -> tuple[AmbiguitySet, ArrayLike]:
    """The set without its labels, so that new ones compile nothing; and the values in its order."""
    if (labels := ball._labels[0]) is None:
        return ball, values
    align = Aligner()
    align("the set", labels, loss_axes(ball))
    return replace(ball, _labels=(None,)), align(name, values, loss_axes(ball))


def _check_argument(ball: AmbiguitySet, name: str, array: Array) -> None:
    axes = loss_axes(ball)
    _check_shapes(ball, **{name: (array, axes)})
    column = array.ndim > 1 and array.shape[-1] == 1 < array.shape[-2]
    if column and axes.split()[-1] not in axis_sizes(*batched_fields(ball).values()):
        raise ValueError(
            f"`{name}` has shape {array.shape}. Points lie along the last axis, so this would be a "
            f"batch of problems with one point each. Pass `{name}[..., 0]`, or `nominal=[1]` if "
            "that batch is what you mean."
        )


def _check_shapes(ball: AmbiguitySet, **others: tuple[Array, str]) -> None:
    arrays = batched_fields(ball) | others
    batch_shape(**arrays)
    for name, (array, axes) in arrays.items():
        if 0 in array.shape[array.ndim - len(axes.split()) :]:
            raise ValueError(f"`{name}` has shape {array.shape}: it needs at least one point.")
