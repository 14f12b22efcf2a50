"""The interface of oracles."""

import abc
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgap._core.cores import may_share
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.inputs import as_costs, as_numbers
from jaxgap._core.labels import Aligner, labels_of
from jaxgap._core.programs import releasing_programs
from jaxgap._core.status import Check, Status, nan_unless_ok, raise_on_failure, status_of
from jaxgap._core.trees import refuse_derivatives
from jaxgap._solvers.oracles.threads import in_threads

Shape = tuple[int, ...]
Decision = Float[Array, "*batch cells"]

# Observed decisions may be averages, normalised in float32.
SLACK = 1e-4
# A float within so many roundings of a whole number, and within the second figure, stands for it.
_ROUNDINGS, _NEARLY_WHOLE = 4, 0.01

_INVALID = "`{}` holds NaN or -inf. To forbid a choice, give it the cost +inf."
_NO_DERIVATIVE = (
    "Nothing is differentiable in the arrays of an oracle, which move its feasible set. "
    "`stop_gradient` them; for the weights of a plan, differentiate `transport`."
)
_NEGATIVE = (
    "A cost is negative ({least:.3g}), which this oracle cannot take: on a graph with cycles it "
    "could close a negative cycle. Clip predicted costs with `jnp.maximum(costs, 0)`, as the "
    "losses do."
)


class AbstractOracle(eqx.Module):
    """Finds the decision of least cost. Leading axes of its arrays hold separate problems."""

    # How many trailing axes the costs of one problem have.
    ndim: ClassVar[int] = 1

    @releasing_programs
    def __call__(self, costs: Any, *, throw: bool = True) -> Decision:
        """The decision of least cost, as floats in the shape of `costs`. Its derivative is zero.

        Args:
            costs: Leading axes are a batch, and broadcast with those of the oracle's own arrays.
                `+inf` forbids a choice.
            throw: Raise on bad values. Otherwise a failed problem's decision is all NaN.

        Raises:
            SolveError: If a cost is NaN or of a sign that is not allowed, or nothing is feasible.
        """
        costs = as_numbers("costs", costs)
        if (size := self.block_size()) and may_share((self, costs)):
            shape = self.shape_for(costs=costs)
            batch = shape[: -self.ndim]
            problems = self.spread(batch), np.broadcast_to(costs, shape)
            decision, checks = in_threads(_read_and_decide, *problems, batch, size)
        else:
            decision, checks = _read_and_decide(self, costs)
        return raise_on_failure(decision, checks) if throw else decision

    @abc.abstractmethod
    def minimise(self, costs: DoubleWord) -> tuple[Decision, list[Check]]:
        """For costs whose leading axes the oracle's arrays have too. It ends on bad ones too."""

    @abc.abstractmethod
    def ranks(self) -> tuple[int, ...]:
        """How many axes each of its arrays has in one problem."""

    def sizes(self) -> tuple[int | None, ...]:
        """Those of one problem's costs, or None where any will do."""
        return (None,) * self.ndim

    def block_size(self) -> int:
        """How many problems an eager call hands a thread at a time. Zero uses no threads."""
        return 0

    def needs_non_negative(self) -> bool:
        return False

    def check_feasible(self, observed: Decision) -> list[Check]:
        """Fail where a decision with the oracle's leading axes is known not to be feasible."""
        return []

    @property
    def cell_axes(self) -> tuple[int, ...]:
        return tuple(range(-self.ndim, 0))

    @property
    def batch_shape(self) -> Shape:
        pairs = zip(jax.tree.leaves(self), self.ranks(), strict=True)
        return np.broadcast_shapes(*(x.shape[: x.ndim - rank] for x, rank in pairs))

    def spread(self, batch: Shape) -> Self:
        """With these leading axes on every array."""
        leaves, structure = jax.tree.flatten(self)
        return structure.unflatten(
            jnp.broadcast_to(x, batch + x.shape[x.ndim - rank :])
            for x, rank in zip(leaves, self.ranks(), strict=True)
        )

    def shape_for(self, **arrays: Any) -> Shape:
        """The shape to which arrays of costs or decisions broadcast, once it has been checked."""
        sizes, owner = self.sizes(), f"this `{type(self).__name__}`"
        leading = {f"{owner} has leading axes {self.batch_shape}": self.batch_shape}
        for name, array in arrays.items():
            described, cells = f"`{name}` has shape {array.shape}", array.shape[-self.ndim :]
            pairs = zip(sizes, cells, strict=False)
            if array.ndim < self.ndim or any(size not in (None, own) for size, own in pairs):
                needed = ", ".join("any" if size is None else str(size) for size in sizes)
                raise ValueError(f"{described}, but {owner} needs (..., {needed}).")
            sizes, owner = cells, f"`{name}`" if None in sizes else owner
            leading[described] = array.shape[: -self.ndim]
        try:
            return (*np.broadcast_shapes(*leading.values()), *sizes)  # pyright: ignore[reportReturnType]
        except ValueError:
            raise ValueError(f"{' and '.join(leading)}: they do not broadcast.") from None

    def check_costs(self, name: str, costs: Array) -> Check:
        return Check(self._least(costs) == -jnp.inf, Status.INVALID_INPUT, _INVALID.format(name))

    def _least(self, costs: Array) -> Float[Array, "*batch"]:
        """Each problem's least cost, with NaN as -inf."""
        has_nan = jnp.isnan(costs).any(self.cell_axes)  # `min` may pass over it.
        return jnp.where(has_nan, -jnp.inf, costs.min(self.cell_axes, initial=jnp.inf))

    def solve(self, costs: DoubleWord) -> tuple[Decision, list[Check]]:
        """`minimise` for any costs whose shape fits. A failed problem's decision means nothing."""
        shape = self.shape_for(costs=costs.high)
        batch, costs = shape[: -self.ndim], lax.stop_gradient(spread_to(shape, costs))
        if 0 in batch:
            return jnp.zeros(shape, costs.high.dtype), []
        least = self._least(costs.high)
        checks = [Check(least == -jnp.inf, Status.INVALID_INPUT, _INVALID.format("costs"))]
        if self.needs_non_negative():
            checks.append(Check(least < 0, Status.INVALID_INPUT, _NEGATIVE, {"least": least}))
        decision, failures = self.spread(batch).minimise(costs)
        return decision.astype(costs.high.dtype), checks + failures

    def clipped(self, costs: DoubleWord) -> DoubleWord:
        """With zero for negative costs, if it cannot take them."""
        return costs.where(~(costs.high < 0), 0) if self.needs_non_negative() else costs

    def with_negatives(self, costs: DoubleWord, found: Decision) -> Decision:
        """What was `found` under `clipped` costs, and every choice that was clipped besides.

        That is the exact optimum among all sets that contain a decision. So a gap to it is convex,
        and its gradient lifts a negative cost, which clipping alone would leave where it is.
        """
        return jnp.where(costs.high < 0, 1, found) if self.needs_non_negative() else found

    def held_still(self) -> Self:
        """Itself, raising if it is differentiated: the envelope rule needs a fixed feasible set."""
        return refuse_derivatives(self, _NO_DERIVATIVE)


@jax.jit
def _decide(oracle: AbstractOracle, costs: DoubleWord) -> tuple[Decision, list[Check]]:
    decision, checks = oracle.held_still().solve(costs)
    return lax.stop_gradient(nan_unless_ok(decision, status_of(checks))), checks


def _read_and_decide(oracle: AbstractOracle, costs: Any) -> tuple[Decision, list[Check]]:
    return _decide(oracle, as_costs("costs", costs))


def aligned(align: Aligner, name: str, values: Any) -> Any:
    """A series lies along the cells, and a data frame has a row for each problem."""
    return align(name, values, "cells" if len(labels_of(values)) == 1 else "problems cells")


def spread_to(shape: Shape, words: DoubleWord) -> DoubleWord:
    return jax.tree.map(lambda part: jnp.broadcast_to(part, shape), words)


def within_unit(observed: Decision) -> Bool[Array, "*batch"]:
    return ((observed >= -SLACK) & (observed <= 1 + SLACK)).all(-1)


def snapped(values: Array | np.ndarray) -> Array | np.ndarray:
    """With a whole number for one that rounding has just missed, as in `0.29 * 100`."""
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return values
    xp: Any = jnp if isinstance(values, jax.core.Tracer) else np
    values = xp.asarray(values)
    whole, eps = xp.rint(values), float(jnp.finfo(values.dtype).eps)
    slack = xp.minimum(_ROUNDINGS * eps * abs(whole), _NEARLY_WHOLE)
    return xp.where((values >= whole - slack) & (values <= whole + slack), whole, values)


def as_integers(name: str, values: Any, cure: str = "") -> Array | np.ndarray:
    """As int32, on the host unless they are traced. Larger ones become the largest."""
    values, most = as_numbers(name, values), np.iinfo("int32").max
    if isinstance(values, jax.core.Tracer):
        if jnp.issubdtype(values.dtype, jnp.floating):
            raise TypeError(f"Under a transform, `{name}` needs an integer dtype.{cure}")
        return (values.clip(max=most) if values.dtype.itemsize > 4 else values).astype("int32")
    values = np.asarray(snapped(values), float)
    if not (values == np.floor(values)).all():
        raise ValueError(f"`{name}` must hold whole numbers.{cure}")
    return values.clip(-most, most).astype("int32")
