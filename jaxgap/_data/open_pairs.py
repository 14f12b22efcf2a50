"""The pairs that one group could make: priced and matched as a whole table, or as a list."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.sparse import Pattern
from jaxgap._costs.base import AbstractCost, paired_costs
from jaxgap._costs.clouds import Cloud, Clouds, whole_costs
from jaxgap._data.allowed import Allowed
from jaxgap._solvers.assignment.partial import match_partly
from jaxgap._solvers.assignment.sparse.match import match_entries
from jaxgap._solvers.transport.cells import AbstractCells, Entries, Table


def entries_of(pattern: Pattern) -> Entries:
    """Of one group. Filler stands in column zero."""
    return Entries(pattern.shape, pattern.rows, jnp.maximum(pattern.columns, 0))


def entry_costs(
    cost: AbstractCost, x: Array, y: Array, cells: Entries, wanted: Bool[Array, " entries"]
) -> Float[Array, " entries"]:
    """The others are zero, and have a finite gradient whatever the cost is on them."""
    safe = jnp.argmax(wanted)
    rows, columns = (jnp.where(wanted, own, own[safe]) for own in (cells.rows, cells.columns))
    return jnp.where(wanted, paired_costs(cost, x[rows], y[columns]), 0)


def taken(cells: Entries, entries: Array) -> Bool[Array, " entries"]:
    """From the entry of each row."""
    return cells.spread(0, entries) == jnp.arange(len(cells.rows), dtype=entries.dtype)


class AbstractPairs(eqx.Module):
    """The pairs that one group could make."""

    cells: eqx.AbstractVar[AbstractCells]
    are_open: eqx.AbstractVar[Bool[Array, "*pairs"]]

    @abc.abstractmethod
    def costs(self, cost: AbstractCost, x: Cloud, y: Cloud) -> Float[Array, "*pairs"]:
        """With u(x) + v(y) kept. Only the open ones are right."""

    @abc.abstractmethod
    def matched(self, costs: DoubleWord, prices: Any, *masks: Array | None) -> tuple[Any, Array]:
        """As `match_partly` gives it, and the pairs that it makes."""


class _AllPairs(AbstractPairs):
    cells: AbstractCells
    are_open: Bool[Array, "n m"]
    is_restricted: bool = eqx.field(static=True)

    def costs(self, cost: AbstractCost, x: Cloud, y: Cloud) -> Float[Array, "n m"]:
        return whole_costs(cost, x, y, self.are_open if self.is_restricted else None)

    def matched(self, costs: DoubleWord, prices: Any, *masks: Array | None) -> tuple[Any, Array]:
        found = match_partly(costs, prices, *masks)
        return found, jax.nn.one_hot(found.columns, self.cells.shape[1], dtype=bool)


class _ListedPairs(AbstractPairs):
    cells: Any
    are_open: Bool[Array, " entries"]
    pattern: Pattern

    def costs(self, cost: AbstractCost, x: Cloud, y: Cloud) -> Float[Array, " entries"]:
        left, right, _ = Clouds.centred(cost, x, y, None, False)
        return entry_costs(cost, left, right, self.cells, self.are_open)

    def matched(self, costs: DoubleWord, prices: Any, *masks: Array | None) -> tuple[Any, Array]:
        found = match_entries(self.pattern, costs, prices, *masks)
        return found, taken(self.cells, found.entries)


def pairs_among(
    allowed: Allowed, rows: Bool[Array, " n"], columns: Bool[Array, " m"]
) -> AbstractPairs:
    """Between the real points."""
    table = Table((len(rows), len(columns)))
    if not isinstance(allowed, Pattern):
        are_open = table.between(rows, columns) & (True if allowed is None else allowed)
        return _AllPairs(table, are_open, allowed is not None)
    if 0 in table.shape:
        return pairs_among(None, rows, columns)
    return _ListedPairs(entries_of(allowed), allowed.among(rows, columns), allowed)
