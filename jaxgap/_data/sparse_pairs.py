"""`Pairs` whose `allowed` is sparse, in memory linear in its entries."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.trees import replace
from jaxgap._costs.base import AbstractCost, AbstractLinearCost
from jaxgap._data.observation import AbstractObservation, Effect
from jaxgap._data.open_pairs import entries_of, entry_costs, taken
from jaxgap._data.pairs import Pairs
from jaxgap._data.swaps import ListedSwaps
from jaxgap._solvers.assignment.passes import inverse
from jaxgap._solvers.assignment.sparse.match import EntriesMatched, match_entries
from jaxgap._solvers.transport.cells import Entries


class SparsePairs(Pairs):
    """Its cells are the entries of `allowed`, which is a `Pattern`."""

    def _cells(self) -> Entries:
        return entries_of(self.allowed)

    def _listed(self, real: Array | None) -> Bool[Array, " entries"]:
        return self.allowed.among(real, real)

    def open_cells(self) -> Bool[Array, " entries"]:
        return self._listed(self.mask)

    def effects(self) -> tuple[Effect, ...]:
        return self._cells().effects()

    def amounts(self) -> Float[Array, " entries"]:
        cells = self._cells()
        return (self.open_cells() & (cells.rows == cells.columns)).astype(self.mass().dtype)

    def costs(self, cost: AbstractCost) -> Float[Array, " entries"]:
        x, y, _ = self.clouds(cost)
        return entry_costs(cost, x, y, self._cells(), self.open_cells())

    def slopes(self, cost: AbstractLinearCost) -> Float[Array, "... entries"]:
        return AbstractObservation.slopes(self, cost)

    def _is_allowed(self) -> Bool[Array, " n"]:
        return self._cells().total(0, self.amounts()) > 0

    def _matched(self, cost: AbstractCost, init: Array | None) -> EntriesMatched:
        return self._least(self.costs(cost))

    def _least(self, costs: Array) -> EntriesMatched:
        """Padding keeps its own place, so that the problem stays square."""
        cells, own = self._cells(), jnp.arange(len(self.x), dtype="int32")
        costs = jnp.where(self.open_cells(), costs, np.inf)
        pattern = self.allowed
        if self.mask is not None:
            rows, columns = (jnp.concatenate([part, own]) for part in (cells.rows, cells.columns))
            pattern = replace(pattern, rows=rows, columns=columns)
            costs = jnp.concatenate([costs, jnp.where(self.mask, np.inf, 0).astype(costs.dtype)])
        return match_entries(pattern, DoubleWord(costs))

    def solve(self, costs: Float[Array, " entries"]) -> Float[Array, " entries"]:
        return taken(self._cells(), self._least(costs).entries).astype(self.mass().dtype)

    def swap_cells(self) -> ListedSwaps:
        return ListedSwaps.of(self._cells(), self._listed(None))

    def rival_sums(self, values: Float[Array, "n k"]) -> Float[Array, "n k"]:
        cells, is_open = self._cells(), self.open_cells()[:, None]
        return sum(
            (cells.total(side, is_open * cells.spread(1 - side, values)) for side in (0, 1)),
            start=jnp.zeros_like(values),
        )

    def _allowed_among(self, kept: Array) -> Bool[Array, "kept kept"]:
        cells, size = self._cells(), len(kept)
        places = inverse(kept, len(self.x), fill=size)
        rows = jnp.where(self.open_cells(), cells.spread(0, places), size)
        return (
            jnp.zeros((size, size), bool).at[rows, cells.spread(1, places)].set(True, mode="drop")
        )

    def batch_size(self) -> int:
        return 1

    def count_cells(self) -> int:
        return self.allowed.rows.shape[-1]
