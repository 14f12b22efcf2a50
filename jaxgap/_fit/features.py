"""A linear cost's features less their effects, as a linear map from parameters to cells.

A feature is the derivative of a cell's cost in one entry of the parameters' vector.
"""

import abc
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from jaxgap._core.batching import map_problems
from jaxgap._core.numerics import contract, power_of_two, symmetric
from jaxgap._core.sweep import sweep
from jaxgap._core.trees import replace
from jaxgap._costs.base import AbstractLinearCost
from jaxgap._data.observation import AbstractObservation, Embedded
from jaxgap._fit.likelihood import AbstractLikelihood, Cells
from jaxgap._fit.vectors import entries, from_vector, slopes_to_vector
from jaxgap._optimize.proximal import Vector
from jaxgap._solvers.layouts.base import AbstractLayout, Effects

# The most numbers to store; and the most for which that is worth the digits that products lose.
MOST_STORED, MOST_STORED_IF_EMBEDDED = 2**26, 2**21
# For so few features, a matrix product is several times slower than one pass over the cells.
_MOST_SWEPT = 4
# The roundings that a Gram matrix loses when it is expanded into products.
_CANCELLED = 30


class AbstractFeatures(eqx.Module):
    """`scale` times the features, less `effects`, and zero outside `cells`, as weights must be.

    The features themselves never change: once a large effect had been subtracted from them, their
    small entries would be lost for good.
    """

    layout: AbstractLayout
    cells: Bool[Array, "g *cells"]
    scale: Vector
    effects: Effects

    # How many regressions it takes to remove large effects: a second removes the first's rounding.
    passes: ClassVar[int] = 2

    @abc.abstractmethod
    def _combined(self, direction: Vector) -> Cells:
        """The features as given, with these coefficients."""

    def _less(self, values: Cells, effects: Effects) -> Cells:
        return jnp.where(
            self.cells, jax.vmap(type(self.layout).less)(self.layout, values, effects), 0
        )

    def label_sums(self, values: Cells) -> Effects:
        return jax.vmap(type(self.layout).sums)(self.layout, values)

    def dot(self, direction: Vector) -> Cells:
        effects = tuple(contract("glp,p->gl", part, direction) for part in self.effects)
        return self._less(self._combined(self.scale * direction), effects)

    def total(self, weights: Cells) -> Vector:
        """The weighted sum over all cells."""
        return jax.vjp(self.dot, jnp.zeros_like(self.scale))[1](weights)[0]

    def each(self, measure: Callable[[Cells], Any]) -> Any:
        """`measure` of each feature, along a last axis."""
        size, dtype = len(self.scale), self.scale.dtype
        found = lax.map(
            lambda k: measure(self.dot(jax.nn.one_hot(k, size, dtype=dtype))), jnp.arange(size)
        )
        return jax.tree.map(lambda part: jnp.moveaxis(part, 0, -1), found)

    def sums(self, weights: Cells) -> Effects:
        """The weighted sums under each label."""
        return self.each(lambda feature: self.label_sums(weights * feature))

    def gram(self, weights: Cells) -> Float[Array, "p p"]:
        """The weighted sum of the outer products."""
        gram = self.each(lambda feature: self.total(weights * feature))
        return (gram + gram.T) / 2

    def quadratic(self, matrix: Float[Array, "p p"]) -> Cells:
        """Each cell's features on both sides of the matrix."""

        def add(k: Array, total: Cells) -> Cells:
            unit = jax.nn.one_hot(k, len(matrix), dtype=matrix.dtype)
            return total + self.dot(unit) * self.dot(matrix[k])

        return lax.fori_loop(0, len(matrix), add, jnp.zeros(self.cells.shape, matrix.dtype))

    def squares(self, weights: Cells) -> Vector:
        """The diagonal of `gram`, if there were no effects."""
        return self.as_given().each(lambda feature: jnp.sum(weights * feature**2))

    def rounding(self, weights: Cells) -> Vector:
        """How much cancellation may have changed the diagonal of `gram`."""
        return jnp.zeros_like(self.scale)

    def peaks(self) -> Vector:
        return self.each(lambda feature: jnp.abs(feature).max())

    def as_given(self) -> Self:
        return replace(self, effects=tuple(map(jnp.zeros_like, self.effects)))

    def absorbed(self, weights: Cells, tolerance: float = 0.0) -> Self:
        """The residuals of a weighted regression on the effects (Frisch and Waugh, 1933)."""
        if not self.effects:
            return self
        regress = partial(type(self.layout).regress, tolerance=tolerance)
        more = map_problems(regress, (self.layout, weights, self.sums(weights)), 1)
        return replace(self, effects=tuple(map(jnp.add, self.effects, more)))

    def residual(self, values: Cells, weights: Cells, tolerance: float) -> Cells:
        """The same, of any one table."""
        absorb = partial(type(self.layout).absorb, tolerance=tolerance)
        return jnp.where(self.cells, map_problems(absorb, (self.layout, values, weights), 1), 0)


class Implicit(AbstractFeatures):
    """Computed afresh for each use, in memory that does not grow with their number."""

    source: Callable[[Vector], Cells]

    def _combined(self, direction: Vector) -> Cells:
        return self.source(direction)


class Stored(AbstractFeatures):
    """Their own axis leads, so that sums run along rows."""

    table: Float[Array, "p g *cells"]

    def _combined(self, direction: Vector) -> Cells:
        return contract("p,p...->...", direction, self.table)

    def _rest(self) -> Float[Array, "p g *cells"]:
        scaled = self.table * jnp.expand_dims(self.scale, range(1, self.table.ndim))
        return jax.vmap(self._less, (0, -1))(scaled, self.effects)

    def dot(self, direction: Vector) -> Cells:
        return contract("p,p...->...", direction, self._rest())

    def total(self, weights: Cells) -> Vector:
        return self.each(lambda feature: jnp.sum(weights * feature, axis=-1).sum())

    def each(self, measure: Callable[[Cells], Any]) -> Any:
        return jax.vmap(measure, out_axes=-1)(self._rest())

    def quadratic(self, matrix: Float[Array, "p p"]) -> Cells:
        return jnp.sum(self._rest() * contract("pq,q...->p...", matrix, self._rest()), axis=0)

    def gram(self, weights: Cells) -> Float[Array, "p p"]:
        # Fused with the reshape, the table would be made by a division for every entry.
        flat = lax.optimization_barrier(self._rest()).reshape(len(self.table), -1)
        if len(flat) > _MOST_SWEPT:
            return contract("pc,qc->pq", weights.reshape(1, -1) * flat, flat)
        pairs = list(zip(*np.triu_indices(len(flat)), strict=True))

        def terms(weights: Array, *rows: Array) -> list[Array]:
            return [weights * rows[i] * rows[j] for i, j in pairs]

        return symmetric(jnp.stack(sweep("sum " * len(pairs), terms, weights.ravel(), *flat)))


class Products(AbstractFeatures):
    """The features of a matrix between embeddings, whose sums are all matrix products."""

    cost: AbstractLinearCost
    x: Float[Array, "g n d"]
    y: Float[Array, "g m e"]

    # The embeddings are centred.
    passes: ClassVar = 1

    def _combined(self, direction: Vector) -> Cells:
        return _embedded_costs(self.cost, self.x, self.y, direction)

    def _pull(self, by_entry: Float[Array, "d e ..."]) -> Float[Array, "... p"]:
        pulled = jnp.moveaxis(slopes_to_vector(self.cost, by_entry), 0, -1)
        return pulled * jnp.expand_dims(self.scale, range(pulled.ndim - 1))

    def peaks(self) -> Vector:
        x, y = (jnp.abs(side).max(axis=(0, 1)) for side in (self.x, self.y))
        return self._pull(jnp.outer(x, y))

    def squares(self, weights: Cells) -> Vector:
        squares = contract("gnd,gne->de", self.x**2, contract("gnm,gme->gne", weights, self.y**2))
        return self._pull(squares) * self.scale

    def rounding(self, weights: Cells) -> Vector:
        return _CANCELLED * jnp.finfo(self.scale.dtype).eps * self.squares(weights)

    def _given_sums(self, weights: Cells) -> tuple[Array, Array]:
        rows = jnp.einsum("gnd,gne->degn", self.x, contract("gnm,gme->gne", weights, self.y))
        columns = jnp.einsum("gmd,gme->degm", contract("gnm,gnd->gmd", weights, self.x), self.y)
        return -self._pull(rows), -self._pull(columns)

    def sums(self, weights: Cells) -> Effects:
        (rows, columns), (u, v) = self._given_sums(weights), self.effects
        rows -= weights.sum(axis=2)[..., None] * u + contract("gnm,gmp->gnp", weights, v)
        columns -= weights.sum(axis=1)[..., None] * v + contract("gnm,gnp->gmp", weights, u)
        return rows, columns

    def gram(self, weights: Cells) -> Float[Array, "p p"]:
        xx, yy = (side[..., None] * side[..., None, :] for side in (self.x, self.y))
        fourth = contract("gnac,gnbd->abcd", xx, contract("gnm,gmbd->gnbd", weights, yy))
        (rows, columns), (u, v) = self._given_sums(weights), self.effects
        rows -= weights.sum(axis=2)[..., None] * u / 2 + contract("gnm,gmp->gnp", weights, v)
        columns -= weights.sum(axis=1)[..., None] * v / 2
        cross = contract("gnp,gnq->pq", u, rows) + contract("gmp,gmq->pq", v, columns)
        return self._pull(self._pull(fourth)) - cross - cross.T


def features_of(
    cost: AbstractLinearCost, observed: AbstractObservation, likelihood: AbstractLikelihood
) -> AbstractFeatures:
    """Those of the likelihood's logits, each scaled to a size near 1, in the quickest form."""
    size, dtype, cells = len(entries(cost)), cost.parameters.dtype, likelihood.cells
    effects = tuple(
        jnp.zeros((len(cells), count, size), dtype) for count in likelihood.layout.counts
    )
    common = likelihood.layout, cells, jnp.ones(size, dtype), effects
    sides: Embedded | None = jax.vmap(lambda one: one.embeddings(cost))(observed)
    sides = sides if cells.ndim == 3 else None  # They give whole tables.
    is_matrix = sides is not None and cost.parameters.ndim == 2
    if is_matrix and cells.size * size > MOST_STORED_IF_EMBEDDED and not likelihood.is_pairwise:
        assert sides is not None
        features = Products(*common, cost, sides.x.astype(dtype), sides.y.astype(dtype))
    elif cells.size * size > MOST_STORED:
        features = Implicit(*common, Partial(_slope, likelihood, cost, observed, sides))
    elif sides is not None and likelihood.is_pairwise:
        features = Stored(*common, _swapped_products(cost, sides).astype(dtype))
    else:
        slopes = jax.vmap(lambda one: one.slopes(cost), out_axes=cost.parameters.ndim)(observed)
        features = Stored(*common, likelihood.link(slopes_to_vector(cost, slopes)).astype(dtype))
    return replace(features, scale=1 / power_of_two(features.peaks()))


def _embedded_costs(cost: AbstractLinearCost, x: Array, y: Array, direction: Vector) -> Cells:
    return -contract("gne,gme->gnm", cost.with_parameters(from_vector(cost, direction)).weigh(x), y)


def _slope(
    likelihood: AbstractLikelihood,
    cost: AbstractLinearCost,
    observed: AbstractObservation,
    sides: Embedded | None,
    direction: Vector,
) -> Cells:
    def costs(values: Array) -> Cells:
        return jax.vmap(lambda one: one.costs(cost.with_parameters(values)))(observed)

    if sides is not None:
        return likelihood.link(_embedded_costs(cost, sides.x, sides.y, direction))
    return likelihood.link(jax.jvp(costs, (cost.parameters,), (from_vector(cost, direction),))[1])


def _swapped_products(cost: AbstractLinearCost, sides: Embedded) -> Float[Array, "p g n n"]:
    """From differences, which keep their digits in clusters far apart."""
    x, y = (jnp.moveaxis(side[:, :, None] - side[:, None], -1, 0) for side in sides[:2])
    return x * y if cost.parameters.ndim == 1 else slopes_to_vector(cost, x[:, None] * y[None])
