"""The swaps of partners between two observed pairs. Arrays end in a group's cells."""

import abc
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxgap._solvers.transport.cells import AbstractCells, Entries

# At most so many rivals stand side by side. They are about so many steps from each other.
RUN, _HOPS = 16, 2


class AbstractSwaps(eqx.Module):
    """The swap of pairs i and j fills two cells, (i, j) and (j, i)."""

    @abc.abstractmethod
    def possible(self, cells: Bool[Array, "g *cells"]) -> Bool[Array, "g *cells"]:
        """Those with both cells open."""

    @abc.abstractmethod
    def link(self, costs: Array) -> Array:
        """What each swap costs."""

    @abc.abstractmethod
    def by_pair(self, values: Array) -> Array:
        """The sum over each row."""


class SquareSwaps(AbstractSwaps):
    def possible(self, cells: Array) -> Array:
        return cells & cells.mT & ~jnp.eye(cells.shape[-1], dtype=bool)[None]

    def link(self, costs: Array) -> Array:
        excess = costs - jnp.diagonal(costs, axis1=-2, axis2=-1)[..., None]
        return excess + excess.mT

    def by_pair(self, values: Array) -> Array:
        return values.sum(2)


class ListedSwaps(AbstractSwaps):
    rows: Int32[Array, "g entries"]
    # For each entry (i, j): that of (j, i), or else itself; and that of (i, i).
    mirrors: Int32[Array, "g entries"]
    kept: Int32[Array, "g entries"]
    size: int = eqx.field(static=True)

    @staticmethod
    def of(cells: Entries, inside: Bool[Array, " entries"]) -> "ListedSwaps":
        """For one group. Sorted by their ends, a swap's two entries are neighbours."""
        (size, _), entry = cells.shape, jnp.arange(len(inside), dtype="int32")
        low = jnp.where(inside, jnp.minimum(cells.rows, cells.columns), size + entry)
        low, high, order = lax.sort(
            (low, jnp.maximum(cells.rows, cells.columns), entry), num_keys=2
        )
        mates = order
        for step in (1, -1):
            is_mate = (low == jnp.roll(low, step)) & (high == jnp.roll(high, step))
            mates = jnp.where(is_mate, jnp.roll(order, step), mates)
        own = jnp.where(inside & (cells.rows == cells.columns), entry, 0)
        kept = cells.spread(0, jax.ops.segment_max(own, cells.rows, size))
        return ListedSwaps(cells.rows, entry.at[order].set(mates), kept, size)

    def possible(self, cells: Array) -> Array:
        has_mirror = self.mirrors != lax.broadcasted_iota("int32", cells.shape, 1)
        return cells & _at(cells, self.mirrors) & has_mirror

    def link(self, costs: Array) -> Array:
        excess = costs - _at(costs, self.kept)
        return excess + _at(excess, self.mirrors)

    def by_pair(self, values: Array) -> Array:
        return jax.vmap(partial(jax.ops.segment_sum, num_segments=self.size))(values, self.rows)


def _at(values: Array, index: Array) -> Array:
    return jnp.take_along_axis(values, jnp.broadcast_to(index, values.shape), -1)


def in_runs_of_rivals(
    cells: AbstractCells, are_open: Array, real: Bool[Array, " n"]
) -> Int32[Array, " n"]:
    """A random order of the pairs, the real ones first, in which short runs could be swapped."""
    count, places = len(real), jnp.arange(len(real), dtype="int32")
    labels = shuffled = jnp.asarray(np.random.default_rng(0).permutation(count), "int32")
    for side in (0, 1) * _HOPS:
        offered = jnp.where(are_open, cells.spread(1 - side, labels), count)
        labels = jnp.minimum(labels, cells.least(side, offered))
    labels, _, order = lax.sort((labels, shuffled, places), num_keys=2)
    within = places - lax.cummax(jnp.where(labels != jnp.roll(labels, 1), places, 0))
    return order[jnp.argsort(jnp.where(real[order], within // RUN, count), stable=True)]
