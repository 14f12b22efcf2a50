"""Observed tables whose features are given cell by cell."""

import math
from collections.abc import Mapping
from typing import Any, Self

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgap._core.double_word import DoubleWord, kept_apart
from jaxgap._core.inputs import as_numbers, batch_shape, broadcast_batch
from jaxgap._core.labels import Aligner, Labels
from jaxgap._core.numerics import finite
from jaxgap._core.precision import CONSTANT, Remainder, as_table
from jaxgap._core.status import Check
from jaxgap._core.trees import replace
from jaxgap._costs.base import AbstractCost, AbstractLinearCost
from jaxgap._data.featured import AbstractFeatured, numbered
from jaxgap._data.flow_list import FlowList
from jaxgap._data.long_table import MOST_ENTRIES, Absent, Rows, named_sources
from jaxgap._data.observation import Kind, Records, Variance, check_cells
from jaxgap._data.singles import copies, with_singles
from jaxgap._data.tables import CELLS, UNOBSERVED, AbstractTable, Clusters, label_array, read_cells
from jaxgap._solvers.refinement import Shift

# A long table becomes dense if that takes so few cells in all, or so few for each row.
_FEW_CELLS, _FEW_CELLS_A_ROW = 2**19, 8


class Flows(AbstractTable, AbstractFeatured):
    """Tables whose features are given cell by cell, for a `LinearCost(theta)`.

    Attributes:
        features: Of shape `(..., n, m, p)`. Pass a dictionary of `(..., n, m)` tables to name them.
        plan: Counts or amounts in any unit, of shape `(..., n, m)`. A zero is an observation.
        allowed: False for cells that lie outside the model. They may hold anything, even NaN.
        kind: How the table arose, which decides its standard errors: `"counts"` of independent
            individuals, or `"amounts"` such as money or tonnes.
        clusters: A label for each cell. Cells that share one may have correlated errors. For
            several ways at once, pass a dictionary of tables, or a list of ones shaped like `plan`.
        variance: For amounts or clusters: a sandwich `"corrected"` for leverage, which is the
            default, or the plain `"sandwich"` that most published tables use.
        sides: `(n, m)`, if it was given `singles=(rows, columns)`: how many of each type have no
            partner, in Choo and Siow's model. The tables are then of people and have `n + m` rows
            and columns, with the couples in `[:n, n:]` and the singles on the diagonal.
        names: The name of each feature. A cost that has names is matched with them by name.
        origins: The labels of the rows, from `from_table` or a data frame.
        destinations: Those of the columns.
        markets: Those of the leading axis, from `from_table`.

    Examples:
        >>> moves = jg.Flows({"abroad": 1 - np.eye(2)}, [[40, 10], [10, 40]], kind="counts")
        >>> print(jg.fit(jg.LinearCost([0]), moves, epsilon=1.0).cost.theta.round(2))
        [1.39]
    """

    features: Float[Array, "*batch n m p"]
    plan: Float[Array, "*batch n m"]
    allowed: Bool[Array, "*batch n m"] | None
    clusters: Clusters
    remainder: Remainder | None = eqx.field(repr=False)
    kind: Kind | None = eqx.field(static=True)
    variance: Variance | None = eqx.field(static=True)
    names: tuple[str, ...] = eqx.field(static=True)
    origins: Labels | None = eqx.field(static=True)
    destinations: Labels | None = eqx.field(static=True)
    markets: Labels | None = eqx.field(static=True, default=None)
    sides: tuple[int, int] | None = eqx.field(static=True, default=None)

    def __init__(
        self,
        features: Any,
        plan: Any,
        allowed: Any = None,
        *,
        kind: Kind | None = None,
        clusters: Any = None,
        variance: Variance | None = None,
        singles: tuple[Any, Any] | None = None,
    ) -> None:
        align = Aligner()
        cells = read_cells(align, plan, allowed, clusters)
        table, self.names = read_features(align, features)
        (self.features, self.remainder), self.plan, self.allowed, self.clusters = broadcast_batch(
            features=(table, f"{CELLS} features"), **cells
        )
        if plan is UNOBSERVED:
            self.plan = jnp.zeros(self.features.shape[:-1], self.features.dtype)
        self.kind, self.origins, self.destinations = kind, *map(align.labels, CELLS.split())
        self.variance = variance
        for name, value in with_singles(self, singles).items():
            setattr(self, name, value)

    @classmethod
    def from_table(
        cls,
        origin: Any,
        destination: Any,
        amount: Any,
        features: Any,
        *,
        market: Any = None,
        absent: Absent | None = None,
        allowed: Any = None,
        effects: Any = None,
        offset: Any = None,
        weights: Any = None,
        repeats: bool = False,
        singles: tuple[Any, Any] | None = None,
        kind: Kind | None = None,
        clusters: Any = None,
        variance: Variance | None = None,
        sparse: bool | None = None,
    ) -> "Flows | FlowList":
        """Build the tables from columns that hold one pair a row, in any order.

        The axes are market (if given), origin and destination, each with its labels sorted. A large
        table in which most pairs are forbidden becomes a `FlowList`, as does one with `effects`, an
        `offset`, `weights` or repeated pairs.

        Each feature, effect and way of clustering, `allowed`, `offset` and `weights` is a column,
        or a function of the label arrays `(origin, destination)`, or of
        `(origin, destination, market)` if there are markets. Only a function can speak for a pair
        that has no row.

        Args:
            origin: The label of each row's origin.
            destination: The label of each row's destination.
            amount: What moved.
            features: A dictionary from names to features, or a data frame of them. A column of
                categories or words becomes a dummy for each but the first.
            market: A label, such as the year. Each origin and destination has an effect in each.
            absent: What an allowed pair with no row means: `"zero"`, that nothing moved, or
                `"forbidden"`, that it lies outside the model. Needed if there is such a pair.
            allowed: False for pairs that lie outside the model.
            effects: A list or dictionary of further fixed effects, which hold across markets. A
                tuple of columns among them stands for their combinations.
            offset: Added to the logarithm of each fitted amount, as in a regression. It may also be
                the name of a feature, which then has no entry in `theta`.
            weights: What each row's term in the loss is multiplied by.
            repeats: Let a pair have several rows in a market, each an observation of its own.
            singles: As for `Flows`, matched by label.
            kind: As for `Flows`.
            clusters: Labels, or a list or dictionary of them for several ways at once.
            variance: As for `Flows`.
            sparse: True for a `FlowList`, or False for dense tables, whatever their size.

        Raises:
            ValueError: Naming the row, for a missing label or value, two rows for one pair, or a
                pair with no row that `absent` does not explain; or naming labels that differ only
                in type, case or spaces.

        Examples:
            >>> rows = ["a", "b", "a"], ["x", "y", "y"], [5, 4, 1]
            >>> flows = jg.Flows.from_table(*rows, {"km": [1, 2, 9]}, absent="forbidden")
            >>> flows.plan.tolist(), flows.allowed.tolist()
            ([[5.0, 1.0], [0.0, 4.0]], [[True, True], [False, True]])
        """
        rows, sources = Rows(origin, destination, market), named_sources(features)
        if isinstance(offset, str):
            if offset not in sources:
                raise ValueError(f"`offset` is {offset!r}, but the features are {list(sources)}.")
            offset = sources.pop(offset)
        width, cells = 2 + len(sources), math.prod(rows.shape)
        is_repeated = rows.settle(allowed, absent, repeats, width)
        if weights is not None:
            weights = rows.sizes("weights", weights)
            rows.allowed = rows.allowed & (weights > 0)
        amount, columns = rows.sizes("amount", amount, needed=False), rows.features(sources)
        offset = None if offset is None else rows.numbers("offset", offset)
        effects = rows.groupings("effects", effects)
        ways = [codes for _, codes in rows.groupings("clusters", clusters).values()]
        is_plain = not (effects or is_repeated) and offset is None and weights is None
        fits = is_plain and cells * (2 + len(columns)) <= MOST_ENTRIES
        if sparse is None and singles is None:
            sparse = not fits or cells > max(_FEW_CELLS, _FEW_CELLS_A_ROW * len(amount))
        if sparse and singles is None:
            terms = {"offset": offset, "weights": weights, "kind": kind, "variance": variance}
            return FlowList(rows, amount, columns, effects, ways, is_plain=is_plain, **terms)
        if sparse or not fits:
            raise ValueError(
                "`singles` and sparse=False need dense tables, which take no `effects`, `offset`, "
                f"`weights` or repeated pairs, and at most {MOST_ENTRIES:,} numbers. These have "
                f"shape {rows.shape}."
            )
        tables = {name: rows.table(column) for name, column in columns.items()}
        ways = [rows.table(rows.spread(codes)) for codes in ways]
        clusters = ways[0] if len(ways) == 1 else ways or None
        plan, allowed = rows.table(amount), rows.table(rows.allowed)
        flows = cls(tables, plan, allowed, kind=kind, clusters=clusters, variance=variance)
        flows = replace(flows, **rows.axes())
        return replace(flows, **with_singles(flows, singles))

    def aligner(self) -> Aligner:
        align = super().aligner()
        if self.markets is not None and self.batch_shape == (len(self.markets),):
            align("the table", self.markets, "markets")
        return align

    def unlabelled(self) -> Self:
        return replace(super().unlabelled(), markets=None)

    def records(self) -> Records:
        return Records() if self.sides is None else Records(copies=copies(self.plan))

    def rows(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        if self.sides is None:
            return super().rows()
        # A couple's second cell is left out. Someone single has None for a partner.
        (n, m), nobody = self.sides, np.full(sum(self.sides), None)
        origins = np.concatenate([label_array(self.origins, n), nobody[:m]])
        destinations = np.concatenate([nobody[:n], label_array(self.destinations, m)])
        once = np.triu(np.asarray(self.allowed))
        sides = {"origins": Labels(origins), "destinations": Labels(destinations)}
        return replace(self, allowed=once, sides=None, **sides).rows()

    def costs(self, cost: AbstractCost) -> Float[Array, "n m"]:
        return self._costs(cost, self._usable(self.open_cells()))

    def priced(
        self,
        cost: AbstractCost,
        rows: Bool[Array, " n"],
        columns: Bool[Array, " m"],
        allowed: Array | None,
        in_full: bool,
    ) -> tuple[Float[Array, "n m"], list[Check]]:
        cells = rows[:, None] & columns[None] & (True if allowed is None else allowed)
        features = (self if in_full else self.in_full())._usable(cells)
        return self._costs(cost, features), [self._check_features(cells)]

    def slopes(self, cost: AbstractLinearCost) -> Float[Array, "p n m"]:
        return self.ordered(cost, self._usable(self.open_cells()))

    def checks(self, cost: AbstractCost) -> list[Check]:
        return [*self.check_amounts(), self._check_features(self.open_cells())]

    def _usable(self, cells: Bool[Array, "n m"]) -> Float[Array, "n m p"]:
        """The features, less u(x) + v(y) if they need its digits, and zero off these cells."""
        chex.assert_shape(self.features, (*cells.shape, len(self.names)))
        features = self.features
        if self.remainder is not None:
            features = _levelled(features, self.remainder, cells)
        return jnp.where(cells[:, :, None] & jnp.isfinite(features), features, 0)

    def _check_features(self, cells: Bool[Array, "n m"]) -> Check:
        bad = cells[:, :, None] & ~jnp.isfinite(self.features)
        message = "Cell {cell} has a NaN or infinite feature ({culprits}): forbid it."
        return check_cells(bad.any(axis=2), message, labels=self.names, culprits=bad.any((0, 1)))


def _levelled(features: Array, remainder: Remainder, cells: Array) -> Float[Array, "n m p"]:
    """Less the least of each row and column, for those features that rounding has touched."""
    words = kept_apart(DoubleWord(features, jnp.asarray(remainder.values, features.dtype)))
    words = jax.tree.map(lambda part: jnp.moveaxis(part, -1, 0), words)
    words = words.where(cells[None] & jnp.isfinite(words.high), jnp.inf)
    reduced = Shift.to_minima(lax.stop_gradient(words)).reduced(words)
    reduced = jnp.where(jnp.abs(reduced) <= CONSTANT * jnp.abs(words.high), 0, reduced)
    is_rounded = (finite(words.remainder) != 0).any((1, 2), keepdims=True)
    return jnp.moveaxis(jnp.where(is_rounded, reduced, words.high), 0, -1)


def read_features(
    align: Aligner, features: Any
) -> tuple[tuple[Array, Remainder | None], tuple[str, ...]]:
    """One table with the features along its last axis, and their names."""
    if not isinstance(features, Mapping):
        table = as_numbers("features", align("features", features, CELLS))
        table = table[:, :, None] if table.ndim == 2 else table
        return as_table("features", table), numbered(table.shape[-1] if table.ndim else 0)
    if not features:
        raise ValueError("`features` is empty: give at least one.")
    tables = {}
    for key, values in features.items():
        name = f"features[{key!r}]"
        table = as_numbers(name, align(name, values, CELLS))
        batch_shape(**{name: (table, CELLS)})
        tables[name] = as_table(name, table[..., None]), f"{CELLS} one"
    parts = broadcast_batch(**tables)
    high = jnp.concatenate([high for high, _ in parts], axis=-1)
    if all(rest is None for _, rest in parts):
        return (high, None), tuple(map(str, features))
    lows = [jnp.zeros_like(high) if rest is None else rest.values for high, rest in parts]
    return (high, Remainder(jnp.concatenate(lows, axis=-1))), tuple(map(str, features))
