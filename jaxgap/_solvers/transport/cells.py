"""The cells of a transport problem: a whole table, or a list. Values have the cells' shape."""

import abc
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int32

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.loops import fold_range
from jaxgap._core.numerics import divide, finite
from jaxgap._solvers.assignment import simd
from jaxgap._solvers.assignment.problem import INT, Index
from jaxgap._solvers.assignment.simd import get, put
from jaxgap._solvers.prices import bordered
from jaxgap._solvers.refinement import Shift
from jaxgap._solvers.transport.tree import Arc

# Up to this width, the better arc of two rows saves more in pivots than a row costs to scan.
_NARROW = 512


class AbstractBlocks(eqx.Module):
    """Costs as the simplex scans them. Its nodes are `width` columns, and then the rows."""

    @property
    @abc.abstractmethod
    def width(self) -> int: ...

    def compared(self) -> int:
        """How many blocks to scan before a pivot."""
        return 1

    @abc.abstractmethod
    def ring(self, mass: Array) -> tuple[Int32[Array, " blocks"], Index]:
        """The next block worth scanning after each, and the number of those."""

    @abc.abstractmethod
    def best_cell(self, block: Array, duals: Array) -> Int32[Array, " 2"]:
        """One whose slack is negative and nearly the block's least, if there is any."""

    @abc.abstractmethod
    def arc_at(self, cell: Int32[Array, " 2"]) -> Arc: ...


class AbstractCells(eqx.Module):
    """A side is 0 for the rows and 1 for the columns."""

    shape: tuple[int, ...] = eqx.field(static=True)

    @abc.abstractmethod
    def spread(self, side: int, values: Array) -> Array:
        """Each cell's row's value, or its column's. It broadcasts against the cells."""

    @abc.abstractmethod
    def least(self, side: int, values: Array) -> Array: ...

    @abc.abstractmethod
    def total(self, side: int, values: Array) -> Array: ...

    @abc.abstractmethod
    def blocks(self, cost: Array) -> AbstractBlocks: ...

    @abc.abstractmethod
    def locate(self, rows: Array, columns: Array, paid: Array, cost: Array) -> tuple[Array, ...]:
        """The index of the cells of a forest's arcs, each of which costs what it `paid`."""

    @abc.abstractmethod
    def with_border(self) -> Self:
        """With a last column for the rows left out, and a last row for the columns."""

    @abc.abstractmethod
    def bordered(self, values: Array, rows: Array, columns: Array, corner: ArrayLike = 0) -> Array:
        """The values of the cells `with_border`."""

    @abc.abstractmethod
    def parted(self, values: Array) -> tuple[Array, Array, Array]:
        """The arguments of `bordered`, from its result."""

    @abc.abstractmethod
    def effects(self) -> tuple:
        """Its rows and columns, as an observation gives them."""

    def with_remainders(self, plan: Array, a: Array | int, b: Array | int) -> Array:
        """A partial plan between the masses `a` and `b`, with what it leaves in its border."""
        return self.bordered(plan, a - self.total(0, plan), b - self.total(1, plan), plan.sum())

    def mean(self, side: int, values: Array) -> Array:
        return divide(self.total(side, values), self.total(side, jnp.ones_like(values)))

    def any(self, side: int, marks: Array) -> Array:
        return self.total(side, marks.astype(INT)) > 0

    def between(self, rows: Bool[Array, " n"], columns: Bool[Array, " m"]) -> Array:
        return self.spread(0, rows) & self.spread(1, columns)

    def reduced(self, cost: DoubleWord, shift: Shift) -> Array:
        u, v = (
            jax.tree.map(lambda part, side=side: self.spread(side, part), duals)
            for side, duals in enumerate(shift)
        )
        return cost.minus(u.plus(v))

    def minima(self, cost: DoubleWord) -> Shift:
        """The shift that leaves about zero as the least cost of each row and column."""
        rows = finite(self.least(0, cost.high))
        columns = finite(self.least(1, cost.minus(DoubleWord(self.spread(0, rows)))))
        return Shift(*(DoubleWord(side, jnp.zeros_like(side)) for side in (rows, columns)))


class Table(AbstractCells):
    def spread(self, side: int, values: Array) -> Array:
        return jnp.expand_dims(values, 1 - side)

    def least(self, side: int, values: Array) -> Array:
        return values.min(1 - side)

    def total(self, side: int, values: Array) -> Array:
        return values.sum(1 - side)

    def blocks(self, cost: Array) -> "_RowParts":
        missing = max(simd.LANES - self.shape[1], 0)
        return _RowParts(jnp.pad(cost, ((0, 0), (0, missing)), constant_values=np.inf))

    def locate(self, rows: Array, columns: Array, paid: Array, cost: Array) -> tuple[Array, ...]:
        return rows, columns

    def effects(self) -> tuple:
        return 0, 1

    def with_border(self) -> "Table":
        return Table((self.shape[0] + 1, self.shape[1] + 1))

    def bordered(self, values: Array, rows: Array, columns: Array, corner: ArrayLike = 0) -> Array:
        return bordered(values, rows, columns, corner)

    def parted(self, values: Array) -> tuple[Array, Array, Array]:
        return values[:-1, :-1], values[:-1, -1], values[-1, :-1]


class _RowParts(AbstractBlocks):
    cost: Float[Array, "rows width"]

    @property
    def width(self) -> int:
        return self.cost.shape[1]

    @property
    def parts(self) -> int:
        return -(-self.width // simd.UNROLLED)

    def compared(self) -> int:
        return 1 + (self.width <= _NARROW)

    def ring(self, mass: Array) -> tuple[Array, Index]:
        blocks = len(self.cost) * self.parts

        def link(step: Array, state: tuple) -> tuple:
            following, nearest, count = state
            block = (2 * blocks - 1 - step) % blocks
            has_mass = get(mass, self.width + block // self.parts) > 0
            following = put(following, block, nearest)
            return following, jnp.where(has_mass, block, nearest), count + has_mass

        # Backwards, and twice round so that the last blocks learn of the first.
        following, _, count = fold_range(2 * blocks, link, (jnp.zeros(blocks, INT), INT(0), INT(0)))
        return following, count // 2

    def best_cell(self, block: Array, duals: Array) -> Array:
        parts, length = INT(self.parts), -(-self.width // self.parts)
        row = lax.div(block, parts)
        first = jnp.minimum(lax.rem(block, parts) * length, self.width - length)
        costs = lax.dynamic_slice_in_dim(get(self.cost, row), first, length)
        slack = costs - lax.dynamic_slice_in_dim(duals, first, length)
        return jnp.stack([row, first + simd.most_negative(slack - get(duals, self.width + row))])

    def arc_at(self, cell: Array) -> Arc:
        return Arc(self.width + cell[0], cell[1], get(get(self.cost, cell[0]), cell[1]))


class Entries(AbstractCells):
    """Cells in range, in any order and perhaps repeated."""

    rows: Int32[Array, " entries"]
    columns: Int32[Array, " entries"]

    def _labels(self, side: int) -> Array:
        return self.columns if side else self.rows

    def spread(self, side: int, values: Array) -> Array:
        return values.at[self._labels(side)].get(mode="promise_in_bounds")

    def least(self, side: int, values: Array) -> Array:
        return jax.ops.segment_min(values, self._labels(side), self.shape[side])

    def total(self, side: int, values: Array) -> Array:
        return jax.ops.segment_sum(values, self._labels(side), self.shape[side])

    def blocks(self, cost: Array) -> "_Runs":
        missing, width = max(2 * simd.LANES - len(cost), 0), max(self.shape[1], simd.LANES)
        rows, columns = (jnp.pad(part, (0, missing)) for part in (self.rows, self.columns))
        cost = jnp.pad(cost, (0, missing), constant_values=np.inf)
        return _Runs(width + rows, columns, cost, width)

    def locate(self, rows: Array, columns: Array, paid: Array, cost: Array) -> tuple[Array, ...]:
        """An arc goes by its lower node, and the nodes are as in `blocks`."""
        entry, found = jnp.arange(len(cost), dtype=INT), jnp.zeros_like(rows)
        for node in (self.columns, max(self.shape[1], simd.LANES) + self.rows):
            fits = (rows[node] == self.rows) & (columns[node] == self.columns)
            found = found.at[node].max(jnp.where(fits & (paid[node] == cost), entry, 0))
        return (found,)

    def effects(self) -> tuple:
        return (self.rows, self.shape[0]), (self.columns, self.shape[1])

    def with_border(self) -> "Entries":
        n, m = self.shape
        rows = self.rows, jnp.arange(n, dtype=INT), jnp.full(m + 1, n, INT)
        columns = self.columns, jnp.full(n, m, INT), jnp.arange(m + 1, dtype=INT)
        return Entries((n + 1, m + 1), jnp.concatenate(rows), jnp.concatenate(columns))

    def bordered(self, values: Array, rows: Array, columns: Array, corner: ArrayLike = 0) -> Array:
        sides = zip((rows, columns, corner), (*self.shape, 1), strict=True)
        return jnp.concatenate([values, *(jnp.full(size, x, values.dtype) for x, size in sides)])

    def parted(self, values: Array) -> tuple[Array, Array, Array]:
        count, n = len(self.rows), self.shape[0]
        return values[:count], values[count : count + n], values[count + n : -1]


class _Runs(AbstractBlocks):
    """Blocks of consecutive entries, about as many as each is long."""

    row_nodes: Int32[Array, " entries"]
    columns: Int32[Array, " entries"]
    cost: Float[Array, " entries"]
    first_row: int = eqx.field(static=True)

    @property
    def width(self) -> int:
        return self.first_row

    @property
    def length(self) -> int:
        return int(np.clip(len(self.cost) ** 0.5, 2 * simd.LANES, 1024))

    def ring(self, mass: Array) -> tuple[Array, Index]:
        blocks = INT(-(-len(self.cost) // self.length))
        return lax.rem(lax.iota(INT, int(blocks)) + 1, blocks), blocks

    def best_cell(self, block: Array, duals: Array) -> Array:
        first = jnp.minimum(block * self.length, len(self.cost) - self.length)

        def compare(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            row, column, cost = self.arc_at(jnp.stack([first + step] * 2))
            slack = (cost - get(duals, column)) - get(duals, row)
            wins = slack < state[1]
            return jnp.where(wins, first + step, state[0]), jnp.where(wins, slack, state[1])

        entry, _ = fold_range(self.length, compare, (first, duals.dtype.type(0)))
        return jnp.stack([entry, entry])

    def arc_at(self, cell: Array) -> Arc:
        return Arc(*(get(part, cell[0]) for part in (self.row_nodes, self.columns, self.cost)))
