"""Flows as a list of cells, under any number of effects."""

import math
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._core.batching import map_problems
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.inputs import as_floats
from jaxgap._core.labels import Aligner, Labels
from jaxgap._core.numerics import finite
from jaxgap._core.precision import CONSTANT, Remainder, restored, with_remainder
from jaxgap._core.trees import replace
from jaxgap._costs.base import AbstractCost, AbstractLinearCost
from jaxgap._data.codes import Coded, crossed, unique
from jaxgap._data.featured import AbstractFeatured
from jaxgap._data.long_table import MOST_ENTRIES, Rows
from jaxgap._data.observation import Effect, Kind, Records, Variance, check_sampling, layout_of
from jaxgap._data.tables import label_array
from jaxgap._solvers.transport.exact import exact_plan


class FlowList(AbstractFeatured):
    """What `Flows.from_table` gives for a table that is sparse, or more than rows and columns.

    It holds the allowed rows in their own order, in memory linear in their number. All its markets
    make up one observation.

    Attributes:
        features: Of shape `(rows, p)`.
        amount: What moved in each row.
        names: The name of each feature.
        shape: That of the dense tables: market (if given), origin and destination.
        origins: The sorted labels, as are `destinations` and `markets`.

    Examples:
        >>> rows = ["a", "b", "a"], ["x", "y", "y"], [5, 4, 1], {"km": [1, 2, 9]}
        >>> flows = jg.Flows.from_table(*rows, absent="forbidden", sparse=True)
        >>> flows.amount.tolist(), flows.plan.tolist()
        ([5.0, 4.0, 1.0], [[5.0, 1.0], [0.0, 4.0]])
    """

    features: Float[Array, "rows p"]
    amount: Float[Array, " rows"]
    # Each row's index in the dense tables, and its label in each effect.
    places: tuple[Int32[Array, " rows"], ...] = eqx.field(repr=False)
    groups: tuple[Int32[Array, " rows"], ...] = eqx.field(repr=False)
    offset: Float[Array, " rows"] | None
    weights: Float[Array, " rows"] | None
    clusters: tuple[Int32[Array, " rows"], ...] | None
    remainder: Remainder | None = eqx.field(repr=False)
    kind: Kind | None = eqx.field(static=True)
    variance: Variance | None = eqx.field(static=True)
    names: tuple[str, ...] = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)
    counts: tuple[int, ...] = eqx.field(static=True, repr=False)
    # Whether dense tables could hold it, if they were small enough.
    is_plain: bool = eqx.field(static=True, repr=False)
    origins: Labels | None = eqx.field(static=True)
    destinations: Labels | None = eqx.field(static=True)
    markets: Labels | None = eqx.field(static=True)
    index: Labels | None = eqx.field(static=True, repr=False)
    further: tuple[tuple[str, Labels], ...] = eqx.field(static=True)

    is_table: ClassVar = True

    def __init__(
        self,
        rows: Rows,
        amount: np.ndarray,
        features: dict[Any, np.ndarray],
        effects: dict[str, Coded],
        clusters: list[np.ndarray],
        *,
        offset: np.ndarray | None,
        weights: np.ndarray | None,
        kind: Kind | None,
        variance: Variance | None,
        is_plain: bool,
    ) -> None:
        check_sampling(kind, variance)
        if taken := {"market", "origin", "destination"} & set(effects):
            raise ValueError(f"`effects` are further ones, and need other names than {taken}.")
        kept = slice(None) if rows.allowed.all() else rows.allowed
        sides = [unique(side[kept])[1] for side in rows.sides()]
        groups = [*sides, *(codes for _, codes in effects.values())]
        if effects and all(_is_absorbed(codes, sides) for codes in groups[2:]):
            raise ValueError(
                "The origins' and destinations' own effects already hold all of `effects`. For "
                "one of each pair, pass effects=[(origin, destination)]."
            )
        table = np.stack([column[kept] for column in features.values()], axis=-1, dtype=float)
        self.features, self.remainder = with_remainder(
            "features", table, 1, lambda columns: _resolution(columns[:, 0], sides)
        )
        self.amount = as_floats("amount", amount[kept])
        self.offset = None if offset is None else as_floats("offset", offset[kept])
        self.weights = None if weights is None else as_floats("weights", weights[kept])
        self.places = tuple(jnp.asarray(place[kept], "int32") for place in rows.places)
        self.groups = tuple(map(jnp.asarray, groups))
        self.counts = tuple(int(codes.max()) + 1 for codes in groups)
        self.clusters = tuple(map(jnp.asarray, clusters)) or None
        self.kind, self.variance, self.is_plain = kind, variance, is_plain
        self.names, self.shape = tuple(map(str, features)), rows.shape
        self.markets, self.origins, self.destinations = rows.axes().values()
        self.index = rows.index()
        self.further = tuple((name, Labels(own.tolist())) for name, (own, _) in effects.items())

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.amount.shape[:-1]

    @property
    def plan(self) -> Float[Array, "*markets n m"]:
        """The amounts as dense tables."""
        return self.table(self.amount)

    @property
    def allowed(self) -> Bool[Array, "*markets n m"]:
        """The pairs that have a row, as dense tables."""
        return self.table(jnp.ones_like(self.amount)) > 0

    def table(self, values: Float[Array, " rows"]) -> Float[Array, "*markets n m"]:
        if math.prod(self.shape) * (2 + len(self.names)) > MOST_ENTRIES:
            raise ValueError(
                f"Dense tables of shape {self.shape} are too large. Fit with `epsilon > 0`, and "
                "get predictions row by row from the fit's own `predict`."
            )
        return jnp.zeros(self.shape, values.dtype).at[self.places].add(values)

    def option(self, name: Any) -> Any:
        return None if name == "allowed" else super().option(name)

    def amounts(self) -> Float[Array, " rows"]:
        return self.amount if self.weights is None else self.weights * self.amount

    def records(self) -> Records:
        if self.weights is None:
            return Records(self.offset)
        return Records(
            jnp.log(self.weights) + (0 if self.offset is None else self.offset), self.weights
        )

    def effects(self) -> tuple[Effect, ...]:
        return tuple(zip(self.groups, self.counts, strict=True))

    def open_cells(self) -> Bool[Array, " rows"]:
        """Also those of a label without mass, since a feature may be lost along with them."""
        return jnp.ones(self.amount.shape, bool)

    def aligner(self) -> Aligner:
        align = Aligner()
        for axis in ("origins", "destinations", "markets", "index"):
            align("the table", getattr(self, axis), axis)
        return align

    def unlabelled(self) -> Self:
        return replace(self, origins=None, destinations=None, markets=None, index=None, further=())

    def rows(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """As for dense tables, with a column for each further effect."""
        axes = (
            ("market", self.markets),
            ("origin", self.origins),
            ("destination", self.destinations),
        )
        named = [*axes[-len(self.shape) :], *self.further]
        columns = zip(named, (*self.places, *self.groups[2:]), strict=True)
        labels = {name: label_array(own, 0)[np.asarray(codes)] for (name, own), codes in columns}
        return np.arange(len(self.amount)), labels

    def costs(self, cost: AbstractCost) -> Float[Array, " rows"]:
        return self._costs(cost, self._levelled())

    def slopes(self, cost: AbstractLinearCost) -> Float[Array, "p rows"]:
        return self.ordered(cost, self._levelled())

    def _levelled(self) -> Float[Array, "rows p"]:
        """The features, less u(x) + v(y) if they need its digits."""
        if self.remainder is None:
            return self.features
        layout = layout_of(self)

        def less_peaks(values: Array, effect: int, remainder: Remainder | None) -> Array:
            peaks = layout.spread(effect, layout.reduce("max", effect, values))
            return restored(values, peaks, remainder)

        def level(feature: Array, remainder: Remainder) -> Array:
            left = less_peaks(less_peaks(feature, 0, remainder), 1, None)
            left = jnp.where(jnp.abs(left) <= CONSTANT * jnp.abs(feature), 0, left)
            return jnp.where((remainder.values != 0).any(), left, feature)

        return jax.vmap(level, 1, 1)(self.features, self.remainder)

    def solve(self, costs: Float[Array, " rows"]) -> Float[Array, " rows"]:
        if not self.is_plain:
            raise ValueError(
                "A table with `effects`, an `offset`, `weights` or repeated pairs has no exact "
                "gap. Pass `epsilon=1.0` for the Poisson model."
            )

        def best(costs: Array, amounts: Array) -> Array:
            a, b = (DoubleWord(table).total() for table in (amounts, amounts.T))
            return finite(exact_plan(DoubleWord(costs), a, b).plan)

        tables = jnp.where(self.allowed, self.table(costs), jnp.inf), self.plan
        return map_problems(best, tables, len(self.shape) - 2)[self.places]


def _is_absorbed(codes: np.ndarray, sides: list[np.ndarray]) -> bool:
    return any(crossed(side, codes).max() == side.max() for side in sides)


def _resolution(columns: np.ndarray, sides: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's size, and a tenth of how far it lies from the means of its two labels."""
    sizes, spreads = np.abs(columns).max(axis=1), []
    counts = [np.bincount(side) for side in sides]
    for left, size in zip(columns, sizes, strict=True):
        # What float32 can hold may be nothing but its rounding.
        is_wide = (left != left.astype(np.float32)).any()
        for side, count in zip(sides if is_wide else (), counts, strict=False):
            left = left - (np.bincount(side, left) / count)[side]
        spread = np.sqrt(left @ left / len(left))
        spreads.append(spread / 10 if is_wide and spread > CONSTANT * size else np.inf)
    return sizes, np.array(spreads)
