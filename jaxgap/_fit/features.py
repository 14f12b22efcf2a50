"""Weighted sums of a cost's features over all cells, without holding a large table of them.

A feature is the derivative of a cell's cost in one parameter. The axes are g observations, n rows,
m columns and p features.
"""

import abc
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgap._core.batching import map_problems
from jaxgap._core.numerics import full_precision, symmetric
from jaxgap._core.sweep import sweep
from jaxgap._solvers.transport.additive import additive_part

# Features are made and summed this many numbers at a time.
BLOCK_ENTRIES = 2**21
# For so few features, a matrix product is several times slower than one pass over the cells.
_MOST_SWEPT = 4

Cells = Float[Array, "g n m"]
RowSums = Float[Array, "g n p"]
ColumnSums = Float[Array, "g m p"]


def contract(subscripts: str, *operands: Array) -> Array:
    """`einsum` at full precision."""
    # XLA's CPU back end would fuse the product with its neighbours, and run three times slower.
    operands = lax.optimization_barrier(operands)
    return lax.optimization_barrier(jnp.einsum(subscripts, *operands, precision=full_precision()))


class Features(eqx.Module):
    """Features that are zero outside `cells`. Weights must be zero there too."""

    cells: eqx.AbstractVar[Bool[Array, "g n m"]]

    @abc.abstractmethod
    def peaks(self) -> Float[Array, " p"]:
        """About the largest magnitude of each feature."""

    @abc.abstractmethod
    def scaled(self, factors: Float[Array, " p"]) -> Self:
        """Each feature times its factor."""

    @abc.abstractmethod
    def less(self, u: RowSums, v: ColumnSums) -> Self:
        """The features less `u[i] + v[j]`."""

    @abc.abstractmethod
    def dot(self, direction: Float[Array, " p"]) -> Cells:
        """The features of each cell, combined with these coefficients."""

    @abc.abstractmethod
    def sums(self, weights: Cells) -> tuple[RowSums, ColumnSums]:
        """The weighted sums over each row and over each column."""

    @abc.abstractmethod
    def gram(self, weights: Cells) -> Float[Array, "p p"]:
        """The weighted sum of the outer products."""

    @abc.abstractmethod
    def total(self, weights: Cells) -> Float[Array, " p"]:
        """The weighted sum over all cells."""

    def rounding(self, weights: Cells) -> Float[Array, " p"] | float:
        """How much cancellation may have changed the diagonal of `gram`."""
        return 0.0

    def without_margins(self, plan: Cells, tolerance: float = 0.0) -> Self:
        """The features less their best u_i + v_j, in least squares weighted with `plan`."""
        solve = partial(additive_part, tolerance=tolerance)
        return self.less(*map_problems(solve, (plan, *self.sums(plan)), 1))


class Blockwise(Features):
    """The features `factors * source(rows) - u[i] - v[j]`, made a few rows at a time.

    Their own axis leads, so that sums run along rows. The source is never changed: once a large
    u or v had been subtracted from it, its small entries would be lost for good.
    """

    cells: Bool[Array, "g n m"]
    source: Callable[[Any], Float[Array, "p g b m"]]
    factors: Float[Array, " p"]
    u: RowSums
    v: ColumnSums

    def block(self, rows: Int[Array, " b"] | slice) -> Float[Array, "p g b m"]:
        """The features of these rows."""
        u, v = jnp.moveaxis(self.u[:, rows], -1, 0), jnp.moveaxis(self.v, -1, 0)
        rest = self.source(rows) * self.factors[:, None, None, None] - u[..., None] - v[:, :, None]
        return jnp.where(self.cells[None, :, rows], rest, 0)

    def scaled(self, factors: Float[Array, " p"]) -> "Blockwise":
        u, v = self.u * factors[None, None], self.v * factors[None, None]
        return Blockwise(self.cells, self.source, self.factors * factors, u, v)

    def less(self, u: RowSums, v: ColumnSums) -> "Blockwise":
        return Blockwise(self.cells, self.source, self.factors, self.u + u, self.v + v)

    def reduce(self, visit: Callable, table: Any, combine: Callable = jnp.add) -> tuple[Any, Any]:
        """Call `visit(block, table's rows)` on all rows. It gives `(for each row, to combine)`.

        The last block repeats a row, for which the table holds zeros.
        """
        groups, n, _ = self.cells.shape
        one_row = jax.eval_shape(lambda: self.block(slice(1)))
        size = max(1, BLOCK_ENTRIES // one_row.size)
        if size >= n:
            return visit(self.block(slice(None)), table)

        def visit_rows(rows: Array) -> tuple[Any, Any]:
            part = jax.tree.map(lambda t: t.at[:, rows].get(mode="fill", fill_value=0), table)
            return visit(self.block(jnp.minimum(rows, n - 1)), part)

        def step(total: Any, rows: Array) -> tuple[Any, Any]:
            each, part = visit_rows(rows)
            return jax.tree.map(combine, total, part), each

        def join(blocks: Array) -> Array:
            return jnp.moveaxis(blocks, 0, 1).reshape(groups, -1, *blocks.shape[3:])[:, :n]

        rows = jnp.arange(-(-n // size) * size).reshape(-1, size)
        nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(visit_rows, rows[0])[1])
        total, each = lax.scan(step, nothing, rows)
        return jax.tree.map(join, each), total

    def peaks(self) -> Float[Array, " p"]:
        def visit(block: Array, _: None) -> tuple[None, Array]:
            return None, jnp.abs(block).reshape(len(block), -1).max(axis=1)

        return self.reduce(visit, None, jnp.maximum)[1]

    def dot(self, direction: Float[Array, " p"]) -> Cells:
        return self.reduce(lambda b, _: (contract("p,pgnm->gnm", direction, b), None), None)[0]

    def sums(self, weights: Cells) -> tuple[RowSums, ColumnSums]:
        def visit(block: Array, weights: Array) -> tuple[Array, Array]:
            weighted = weights[None] * block
            rows, columns = (jnp.moveaxis(weighted.sum(axis), 0, -1) for axis in (3, 2))
            return rows, columns

        return self.reduce(visit, weights)

    def gram(self, weights: Cells) -> Float[Array, "p p"]:
        def visit(block: Array, weights: Array) -> tuple[None, Array]:
            # Fused with the reshape, the block would be made by a division for every entry.
            flat = lax.optimization_barrier(block).reshape(len(block), -1)
            if len(flat) > _MOST_SWEPT:
                return None, contract("pc,qc->pq", weights.reshape(1, -1) * flat, flat)
            pairs = list(zip(*np.triu_indices(len(flat)), strict=True))

            def terms(weights: Array, *rows: Array) -> list[Array]:
                return [weights * rows[i] * rows[j] for i, j in pairs]

            triangle = sweep("sum " * len(pairs), terms, weights.ravel(), *flat)
            return None, symmetric(jnp.stack(triangle))

        return self.reduce(visit, weights)[1]

    def total(self, weights: Cells) -> Float[Array, " p"]:
        def visit(block: Array, weights: Array) -> tuple[None, Array]:
            return None, jnp.sum(weights[None] * block, axis=3).sum(axis=(1, 2))

        return self.reduce(visit, weights)[1]


class Products(Features):
    """The features `x[i] @ basis @ y[j] - u[i] - v[j]`, whose sums are all matrix products."""

    cells: Bool[Array, "g n m"]
    x: Float[Array, "g n d"]
    y: Float[Array, "g m e"]
    basis: Float[Array, "d e p"]
    u: RowSums
    v: ColumnSums

    def peaks(self) -> Float[Array, " p"]:
        x, y = (jnp.abs(side).max(axis=(0, 1)) for side in (self.x, self.y))
        return contract("d,e,dep->p", x, y, jnp.abs(self.basis))

    def scaled(self, factors: Float[Array, " p"]) -> "Products":
        basis, u, v = (part * factors[None, None] for part in (self.basis, self.u, self.v))
        return Products(self.cells, self.x, self.y, basis, u, v)

    def less(self, u: RowSums, v: ColumnSums) -> "Products":
        return Products(self.cells, self.x, self.y, self.basis, self.u + u, self.v + v)

    def dot(self, direction: Float[Array, " p"]) -> Cells:
        left = contract("gnd,de->gne", self.x, contract("dep,p->de", self.basis, direction))
        u, v = (contract("gnp,p->gn", part, direction) for part in (self.u, self.v))
        rest = contract("gne,gme->gnm", left, self.y) - u[:, :, None] - v[:, None]
        return jnp.where(self.cells, rest, 0)

    def total(self, weights: Cells) -> Float[Array, " p"]:
        cross = contract("gnd,gne->de", self.x, contract("gnm,gme->gne", weights, self.y))
        of_rows = contract("gn,gnp->p", weights.sum(axis=2), self.u)
        of_columns = contract("gm,gmp->p", weights.sum(axis=1), self.v)
        return contract("de,dep->p", cross, self.basis) - of_rows - of_columns

    def sums(self, weights: Cells) -> tuple[RowSums, ColumnSums]:
        rows, columns = self._product_sums(weights)
        rows -= weights.sum(axis=2)[..., None] * self.u + contract("gnm,gmp->gnp", weights, self.v)
        columns -= weights.sum(axis=1)[..., None] * self.v
        return rows, columns - contract("gnm,gnp->gmp", weights, self.u)

    def gram(self, weights: Cells) -> Float[Array, "p p"]:
        xx, yy = (side[..., None] * side[..., None, :] for side in (self.x, self.y))
        fourth = contract("gnac,gnbd->abcd", xx, contract("gnm,gmbd->gnbd", weights, yy))
        square = contract("abp,abcd,cdq->pq", self.basis, fourth, self.basis)
        rows, columns = self._product_sums(weights)
        rows -= weights.sum(axis=2)[..., None] * self.u / 2 + contract(
            "gnm,gmp->gnp", weights, self.v
        )
        columns -= weights.sum(axis=1)[..., None] * self.v / 2
        cross = contract("gnp,gnq->pq", self.u, rows) + contract("gmp,gmq->pq", self.v, columns)
        return square - cross - cross.T

    def rounding(self, weights: Cells) -> Float[Array, " p"]:
        squares = contract("gnd,gne->de", self.x**2, contract("gnm,gme->gne", weights, self.y**2))
        return 30 * jnp.finfo(squares.dtype).eps * contract("de,dep->p", squares, self.basis**2)

    def _product_sums(self, weights: Cells) -> tuple[RowSums, ColumnSums]:
        rows = self.x[..., None] * contract("gnm,gme->gne", weights, self.y)[..., None, :]
        columns = contract("gnm,gnd->gmd", weights, self.x)[..., None] * self.y[..., None, :]
        rows, columns = (contract("gnde,dep->gnp", side, self.basis) for side in (rows, columns))
        return rows, columns
