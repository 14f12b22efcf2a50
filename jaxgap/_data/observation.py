"""The interface of observations."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Int32

from jaxgap._core.envelope import Motion
from jaxgap._core.labels import Aligner, Labels
from jaxgap._core.numerics import divide, product
from jaxgap._core.status import Check, Status
from jaxgap._core.ties import win_ties
from jaxgap._costs.base import AbstractCost, AbstractLinearCost
from jaxgap._data.swaps import AbstractSwaps, SquareSwaps
from jaxgap._solvers.layouts.base import AbstractLayout, Cells
from jaxgap._solvers.layouts.cell_list import CellList
from jaxgap._solvers.layouts.grid import Grid
from jaxgap._solvers.transport.cells import AbstractCells

# The share of the mass by which a solver's total may differ from the observed one.
_STRAY = 1e-3

Kind = Literal["counts", "amounts"]
Variance = Literal["corrected", "sandwich"]
# An axis of the cells; or each cell's label, from zero, with the number of labels.
Effect = int | tuple[Int[Array, "*cells"], int]


class Optimum(NamedTuple):
    """The best decision for one observation, in any form that its `excess` can read."""

    decision: Any
    # What the next solve may start from.
    duals: Float[Array, " duals"]
    status: Int32[Array, ""]


class Embedded(NamedTuple):
    """The centred embeddings of a table's rows and columns, and their shares of its mass."""

    x: Float[Array, "n d"]
    y: Float[Array, "m e"]
    x_shares: Float[Array, " n"]
    y_shares: Float[Array, " m"]


class Records(NamedTuple):
    """How the amounts in the cells derive from the rows of the data."""

    # Added to the logarithm of each cell's fitted amount, whatever epsilon is.
    offsets: Cells | None = None
    # What each row's amount was multiplied by. The offsets include the logarithm.
    weights: Cells | float = 1.0
    # How many cells hold the same row.
    copies: Cells | float = 1.0


class AbstractObservation(eqx.Module):
    """A decision that was seen: an amount in each of some cells, out of a feasible set.

    A subclass must give `batch_shape`, `amounts`, `costs` and `solve`. The other methods have
    defaults. Every array field has the leading axes `batch_shape`, and the methods are called on
    one observation, without those.

    Attributes:
        allowed: False for cells that lie outside the model. None allows all.
        kind: How the amounts arose, which decides their standard errors: `"counts"` of independent
            individuals, or `"amounts"` such as money.
        clusters: An integer label for each cell, or a tuple of such arrays. Cells that share a
            label may have correlated errors.
        variance: `"sandwich"` for standard errors with no correction for leverage.
        oracle: An `Oracle` or a built-in one, where no `effects` describe the feasible set. `fit`
            then takes the perturbed loss.

    Examples:
        Each person picks the cheapest of some options, so only the rows' sums are fixed:

        >>> class Choices(jg.AbstractObservation):
        ...     people: jax.Array
        ...     options: jax.Array
        ...     picks: jax.Array
        ...     batch_shape = property(lambda self: self.picks.shape[:-2])
        ...
        ...     def amounts(self):
        ...         return self.picks
        ...
        ...     def costs(self, cost):
        ...         return cost.pairwise(self.people, self.options)
        ...
        ...     def solve(self, costs):
        ...         return jax.nn.one_hot(costs.argmin(1), costs.shape[1])
        ...
        ...     def effects(self):
        ...         return (0,)
        >>> seen = Choices(jnp.zeros((1, 1)), jnp.array([[1.0], [3.0]]), jnp.array([[0.0, 1.0]]))
        >>> float(jg.transport_gap(jg.DiagonalCost([1]), seen))
        4.0
    """

    # Whether the amounts are a one-to-one matching, along the diagonal of a square table.
    is_matching: ClassVar[bool] = False
    # Whether it can list its `rows` with their labels, and so report any that a fit drops.
    is_table: ClassVar[bool] = False
    # How the optimum moves with what is differentiated, as in `make_optimal_value`.
    motion: ClassVar[Motion] = "constant"
    # Whether the slope of `excess` in the amounts is the gap's, which takes the optimum's duals.
    has_amount_slopes: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes, which hold separate observations."""

    @abc.abstractmethod
    def amounts(self) -> Float[Array, "*cells"]:
        """What was seen in each cell, in any unit: zero on padding and on forbidden cells."""

    @abc.abstractmethod
    def costs(self, cost: AbstractCost) -> Float[Array, "*cells"]:
        """The cost of a unit in each cell, up to terms that every feasible decision pays alike."""

    @abc.abstractmethod
    def solve(self, costs: Float[Array, "*cells"]) -> Float[Array, "*cells"]:
        """The amounts of a feasible decision of least cost, with the observed sums of `effects`.

        A forbidden cell costs `inf`.
        """

    def effects(self) -> tuple[Effect, ...]:
        """The groups of cells whose sums every feasible decision keeps.

        Each effect is an axis, or `(labels, count)`. They define chance, and the model for
        `epsilon > 0`. The default is the rows and the columns of a table, which is the fast case.
        """
        return (0, 1)

    def open_cells(self) -> Bool[Array, "*cells"]:
        """The cells that a decision may use: by default, `allowed` ones whose labels have mass."""
        live, allowed = layout_of(self).has_mass(self.amounts()), self.option("allowed")
        return live if allowed is None else live & allowed

    def option(self, name: Literal["allowed", "kind", "clusters", "variance", "oracle"]) -> Any:
        """One of the attributes that a subclass may leave out."""
        return getattr(self, name, None)

    def records(self) -> Records:
        """Any offsets, weights and copies, which matter only with `epsilon > 0`."""
        return Records()

    def mass(self) -> Float[Array, ""]:
        """The total amount, by which the observation weighs in a pool. It may be zero."""
        return self.amounts().sum()

    def labels(self) -> dict[str, Labels]:
        """The names of its `"features"`, or of the coordinates of `"x"` and `"y"`."""
        return {}

    def aligner(self) -> Aligner:
        """What matches further arguments with the labels of its rows and columns."""
        return Aligner()

    def unlabelled(self) -> Self:
        """Without those labels, so that new ones compile nothing."""
        return self

    def checks(self, cost: AbstractCost) -> list[Check]:
        """What can be wrong with the values held."""
        amounts = self.amounts()
        message = "The amount at {cell} is negative, NaN or infinite: correct it, or forbid it."
        return [check_cells(~((amounts >= 0) & (amounts < jnp.inf)), message)]

    def slopes(self, cost: AbstractLinearCost) -> Float[Array, "..."]:
        """The derivative of each cell's cost in each parameter, the parameters' axes leading."""
        values = cost.parameters
        slopes = jax.jacfwd(lambda at: self.costs(cost.with_parameters(at)))(values)
        return jnp.moveaxis(slopes, range(-values.ndim, 0), range(values.ndim))

    def embeddings(self, cost: AbstractLinearCost) -> Embedded | None:
        """The cost's `embeddings` of its rows and columns, if it is a table between points."""
        return None

    def sample(self, size: int) -> "AbstractObservation":
        """About `size` rows of it, where that is a fair sample; otherwise all of it."""
        return self

    def size(self) -> int | None:
        """The number of pairs, padding included, of a matching that has a `subset`."""
        return None

    def subset(self, keeps: Callable[[Int[Array, " n"]], Bool[Array, " n"]]) -> Self:
        """In the same shape, only the pairs whose rank among the real ones this `keeps`.

        Pairs that should stay together may share a rank.
        """
        raise NotImplementedError

    def without_outliers(self) -> Self:
        """A copy whose far outliers are pulled in, from which a fit takes its units."""
        return self

    def swaps(self, cost: AbstractCost, size: int) -> tuple[Array, Array] | None:
        """The costs among about `size` observed units of a table, and which cells are open."""
        return None

    def with_margin(self) -> Self | None:
        """A copy whose `costs` favour each rival decision by the number of its mistakes.

        Its gap is the structured hinge loss (Taskar and others, 2005), which `fit` then minimises.
        """
        return None

    def swap_cells(self) -> AbstractSwaps:
        """Which cells each swap of a matching's partners fills."""
        return SquareSwaps()

    def rival_sums(self, values: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """For each pair of a matching, the sum over those that share an open cell with it."""
        cells = self.open_cells()
        return product((cells | cells.T).astype(values.dtype), values)

    def observed_pairs(self) -> tuple[AbstractCells, Bool[Array, "*pairs"]] | None:
        """If its cells have a border for the unmatched: the others, and which were observed."""
        return None

    def without_points(self, rows: Bool[Array, " n"], columns: Bool[Array, " m"]) -> Self:
        """In the same shape, without these rows and columns of its `observed_pairs`."""
        raise NotImplementedError

    def batch_size(self) -> int:
        """How many such observations a CPU should solve side by side."""
        return 1

    def count_cells(self) -> int:
        """Those of one observation, if several threads may solve at once; or else zero."""
        return 0

    def cold_start(self) -> Float[Array, " duals"]:
        """The `init` of a first solve."""
        return jnp.zeros(0, self.mass().dtype)

    def optimum(self, cost: AbstractCost, init: Float[Array, " duals"] | None) -> Optimum:
        """`solve`, for a subclass that can do without a cost for every cell, or can warm-start."""
        costs = jnp.where(self.open_cells(), self.costs(cost), jnp.inf)
        best = self.solve(costs).astype(self.mass().dtype)
        valid = (costs > -jnp.inf).all() & jnp.isfinite(best).all()
        # Any effect implies that the total is kept.
        strays = bool(self.effects()) & (jnp.abs(best.sum() - self.mass()) > _STRAY * self.mass())
        status = jnp.where(strays, Status.NOT_CONVERGED, Status.OK)
        status = jnp.where(valid, status, Status.INVALID_INPUT).astype("int32")
        return Optimum(jnp.where(valid, best, 0), self.cold_start(), status)

    def excess(self, cost: AbstractCost, optimum: Optimum) -> Float[Array, ""]:
        """By how much the observation is dearer than the `optimum`, per unit of mass."""
        amounts = self.amounts()
        surplus = divide(amounts - optimum.decision, amounts.sum())
        terms = surplus * jnp.where(surplus != 0, self.costs(cost), 0)
        gap, size = terms.sum(), jnp.abs(terms).sum()
        # An observation that clearly beats the solver's answer stays negative, and is reported.
        eps = jnp.finfo(gap.dtype).eps
        return win_ties(gap, jnp.where(gap < 0, jnp.sqrt(eps), 2 * eps) * size)

    def chance(self) -> Cells:
        """The decision of greatest entropy with the observed sums, scaled to sum to one."""
        layout, seen = layout_of(self), lax.stop_gradient(divide(self.amounts(), self.mass()))
        logits = jnp.where(self.open_cells(), layout.independent_logits(seen), -jnp.inf)
        return jnp.exp(lax.stop_gradient(layout.rescale(logits, seen).logits))

    def saving(self, cost: AbstractCost, chance: Cells | None = None) -> tuple[Array, Array]:
        """What the observation saves on `chance`, per unit of mass; and the size of its terms."""
        surplus = (self.chance() if chance is None else chance) - divide(
            self.amounts(), self.mass()
        )
        terms = surplus * jnp.where(self.open_cells(), self.costs(cost), 0)
        return jnp.sum(terms), jnp.sum(jnp.abs(terms))


def layout_of(observed: AbstractObservation) -> AbstractLayout:
    """The layout of one observation."""
    shape, effects = observed.amounts().shape, observed.effects()
    if len(shape) == 2 and [e if isinstance(e, int) else None for e in effects] == [0, 1]:
        return Grid(shape)
    # With no other effect, the total is kept.
    effects = effects or ((jnp.zeros((), "int32"), 1),)
    pairs = [
        (lax.broadcasted_iota("int32", shape, e), shape[e]) if isinstance(e, int) else e
        for e in effects
    ]
    labels = tuple(jnp.broadcast_to(jnp.asarray(own, "int32"), shape) for own, _ in pairs)
    return CellList(labels=labels, counts=tuple(int(count) for _, count in pairs))


def along_one_axis(observed: AbstractObservation) -> Any:
    """With its batch axes, if any, made one."""
    axes, count = len(observed.batch_shape), math.prod(observed.batch_shape)
    return jax.tree.map(lambda leaf: leaf.reshape(count, *leaf.shape[axes:]), observed)


def with_offsets(costs: Cells, offsets: Cells | None, epsilon: Array) -> Cells:
    return costs if offsets is None else costs - epsilon * offsets


def check_sampling(kind: Any, variance: Any) -> None:
    if kind not in (None, "counts", "amounts"):
        raise ValueError(f"`kind` must be 'counts' or 'amounts', not {kind!r}.")
    if variance not in (None, "corrected", "sandwich"):
        raise ValueError(f"`variance` must be 'corrected' or 'sandwich', not {variance!r}.")


def check_cells(bad: Bool[Array, "*cells"], message: str, **named: Any) -> Check:
    """Invalid input if any cell is bad. The message may give the first `{cell}`."""
    place = jnp.unravel_index(jnp.argmax(bad), bad.shape)
    details = {f"axis{k}": index for k, index in enumerate(place)}
    cell = f"[{', '.join(f'{{{name}}}' for name in details)}]"
    return Check(bad.any(), Status.INVALID_INPUT, message.replace("{cell}", cell), details, **named)


def check_observation(observed: Any) -> None:
    if not isinstance(observed, AbstractObservation):
        raise TypeError(
            "`observed` must be `Pairs`, `Matching`, `Coupling`, `Flows` or another "
            f"`AbstractObservation`, not {type(observed).__name__}. Join a list of groups "
            "with `Pairs.stack`."
        )
