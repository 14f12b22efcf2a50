"""Observed tables whose features are given cell by cell."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgap._core.double_word import DoubleWord, kept_apart
from jaxgap._core.inputs import as_numbers, batch_shape, broadcast_batch
from jaxgap._core.labels import Aligner, Labels
from jaxgap._core.numerics import finite, product
from jaxgap._core.precision import CONSTANT, Remainder, as_table, restored
from jaxgap._core.status import Check
from jaxgap._core.trees import replace
from jaxgap._costs.base import AbstractCost, AbstractLinearCost
from jaxgap._data.long_table import pivot
from jaxgap._data.observation import Kind, check_cells
from jaxgap._data.tables import CELLS, UNOBSERVED, AbstractTable, read_cells
from jaxgap._solvers.refinement import Shift


class Flows(AbstractTable):
    """Tables whose features are given cell by cell, for a `LinearCost(theta)`.

    Attributes:
        features: Of shape `(..., n, m, p)`. Pass a dictionary of `(..., n, m)` tables to name them.
        plan: Counts or amounts in any unit, of shape `(..., n, m)`. A zero is an observation.
        allowed: False for cells that lie outside the model. They may hold anything, even NaN.
        kind: How the table arose, which decides its standard errors: `"counts"` of independent
            individuals, or `"amounts"` such as money or tonnes.
        clusters: A label for each cell. Cells that share one may have correlated errors.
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
    clusters: Int[Array, "*batch n m"] | None
    remainder: Remainder | None = eqx.field(repr=False)
    kind: Kind | None = eqx.field(static=True)
    names: tuple[str, ...] = eqx.field(static=True)
    origins: Labels | None = eqx.field(static=True)
    destinations: Labels | None = eqx.field(static=True)
    markets: Labels | None = eqx.field(static=True, default=None)

    def __init__(
        self,
        features: Any,
        plan: Any,
        allowed: Any = None,
        *,
        kind: Kind | None = None,
        clusters: Any = None,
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

    @classmethod
    def from_table(
        cls,
        origin: Any,
        destination: Any,
        amount: Any,
        features: Any,
        *,
        market: Any = None,
        absent: Literal["zero", "forbidden"] | None = None,
        allowed: Any = None,
        kind: Kind | None = None,
        clusters: Any = None,
    ) -> "Flows":
        """Build the tables from columns that hold one pair a row, in any order.

        The axes are market (if given), origin and destination, each with its labels sorted.

        Each feature, `allowed` and `clusters` is a column, or a function of the label arrays
        `(origin, destination)`, or of `(origin, destination, market)` if there are markets. Only a
        function can speak for a pair that has no row.

        Args:
            origin: The label of each row's origin.
            destination: The label of each row's destination.
            amount: What moved.
            features: A dictionary from names to features, or a data frame of them. A categorical
                column becomes a dummy for each category but the first.
            market: A label, such as the year, that splits the rows into separate tables.
            absent: What an allowed pair with no row means: `"zero"`, that nothing moved, or
                `"forbidden"`, that it lies outside the model. Needed if there is such a pair.
            allowed: False for pairs that lie outside the model.
            kind: As for `Flows`.
            clusters: As for `Flows`.

        Raises:
            ValueError: For a missing label or value, two rows for one pair, or a pair with no row
                that `absent` does not explain.

        Examples:
            >>> rows = ["a", "b", "a"], ["x", "y", "y"], [5, 4, 1]
            >>> flows = jg.Flows.from_table(*rows, {"km": [1, 2, 9]}, absent="forbidden")
            >>> flows.plan.tolist(), flows.allowed.tolist()
            ([[5.0, 1.0], [0.0, 4.0]], [[True, True], [False, True]])
        """
        found = pivot(origin, destination, market, amount, features, allowed, clusters, absent)
        flows = cls(found.features, found.plan, found.allowed, kind=kind, clusters=found.clusters)
        labels = {axis: getattr(found, axis) for axis in ("origins", "destinations", "markets")}
        return replace(flows, **labels)

    def aligner(self) -> Aligner:
        align = super().aligner()
        if self.markets is not None and self.batch_shape == (len(self.markets),):
            align("the table", self.markets, "markets")
        return align

    def unlabelled(self) -> Self:
        return replace(super().unlabelled(), markets=None)

    def labels(self) -> dict[str, Labels]:
        return {} if self.names == _numbered(len(self.names)) else {"features": Labels(self.names)}

    def costs(self, cost: AbstractCost) -> Float[Array, "n m"]:
        return self._costs(cost, self.open_cells())

    def priced(
        self,
        cost: AbstractCost,
        rows: Bool[Array, " n"],
        columns: Bool[Array, " m"],
        allowed: Array | None,
        in_full: bool,
    ) -> tuple[Float[Array, "n m"], list[Check]]:
        cells = rows[:, None] & columns[None] & (True if allowed is None else allowed)
        if not in_full and self.remainder is not None:
            whole = restored(self.features, jnp.zeros((), self.features.dtype), self.remainder)
            return replace(self, features=whole, remainder=None).priced(
                cost, rows, columns, allowed, True
            )
        return self._costs(cost, cells), [self._check_features(cells)]

    def slopes(self, cost: AbstractLinearCost) -> Float[Array, "p n m"]:
        table = jnp.moveaxis(self._usable(self.open_cells()), -1, 0)
        order = self._order(cost)
        return table if order is None else table[order]

    def checks(self, cost: AbstractCost) -> list[Check]:
        return [*self.check_amounts(), self._check_features(self.open_cells())]

    def _costs(self, cost: AbstractCost, cells: Bool[Array, "n m"]) -> Float[Array, "n m"]:
        order, theta = self._order(cost), cost.feature_weights()
        assert theta is not None
        return product(self._usable(cells), theta if order is None else theta[np.argsort(order)])

    def _usable(self, cells: Bool[Array, "n m"]) -> Float[Array, "n m p"]:
        """The features, less u(x) + v(y) if they need its digits, and zero off these cells."""
        chex.assert_shape(self.features, (*cells.shape, len(self.names)))
        features = self.features
        if self.remainder is not None:
            features = _levelled(features, self.remainder, cells)
        return jnp.where(cells[:, :, None] & jnp.isfinite(features), features, 0)

    def _order(self, cost: AbstractCost) -> np.ndarray | None:
        """Which feature each entry of `theta` goes with, or None if that is its own position."""
        if (theta := cost.feature_weights()) is None:
            raise ValueError(
                "A table of features holds no points, so its cost is a plain `LinearCost(theta)`. "
                "For a fixed base, make it one more feature and fix its entry of `theta` at 1."
            )
        if theta.shape != (len(self.names),):
            raise ValueError(
                f"`theta` has shape {theta.shape}, but the features need {(len(self.names),)}."
            )
        expected, given = cost.labels("features"), self.labels().get("features")
        if expected is None or given is None:
            return None
        if set(expected.values) != set(given.values):
            raise ValueError(f"The cost has the features {expected.values}, but got {self.names}.")
        return expected.places_in(given, "The cost and the table")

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
        return as_table("features", table), _numbered(table.shape[-1] if table.ndim else 0)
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


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(f"theta[{k}]" for k in range(count))
