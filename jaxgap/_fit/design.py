"""A linear cost model seen as a vector of parameters, and the features that go with them."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from jaxgap._core.numerics import divide, finite, power_of_two, symmetric
from jaxgap._costs.costs import (
    BilinearCost,
    DiagonalCost,
    MahalanobisCost,
    Quadratic,
    pair_cost,
)
from jaxgap._data.observation import Observation
from jaxgap._data.tables import Flows, clusters_of
from jaxgap._fit.chart import Linear, parameters_of, with_parameters
from jaxgap._fit.features import BLOCK_ENTRIES, Blockwise, Features, Products, contract
from jaxgap._fit.result import parameter_names


def vector_entries(cost: Linear) -> np.ndarray:
    """Which of the flattened parameters make up the vector: of a symmetric matrix, a triangle."""
    entries = np.ones(parameters_of(cost).shape, bool)
    return np.flatnonzero(np.triu(entries) if isinstance(cost, MahalanobisCost) else entries)


def to_vector(cost: Linear, values: Array | None = None) -> Float[Array, " p"]:
    """The parameters of `cost`, or other values of their shape, as a vector."""
    return (parameters_of(cost) if values is None else values).ravel()[vector_entries(cost)]


def from_vector(cost: Linear, vector: Array) -> Any:
    """A model like `cost` that holds this vector."""
    if isinstance(cost, MahalanobisCost):
        return with_parameters(cost, symmetric(vector))
    return with_parameters(cost, vector.reshape(parameters_of(cost).shape))


def vector_names(cost: Linear, observed: Observation) -> tuple[str, ...]:
    names = parameter_names(cost, observed)
    return tuple(names[entry] for entry in vector_entries(cost))


def cost_features(cost: Linear, observed: Observation, cells: Bool[Array, "g n m"]) -> Features:
    """The features of g observations, in the form that is quickest to sum."""
    vector = to_vector(cost)
    if isinstance(observed, Flows):
        table = jnp.moveaxis(observed.features, -1, 0).astype(vector.dtype)
        return _from_source(Partial(_rows_of, table), cells, vector)
    x, y = _clouds(cost, observed, vector.dtype)
    # Products are far quicker, but lose digits that a small table can afford to keep.
    large = cells.size * vector.size > BLOCK_ENTRIES
    # Clusters also need the features cell by cell.
    if large and clusters_of(observed) is None and isinstance(cost, BilinearCost | MahalanobisCost):
        # Up to u(x) + v(y), both models are -x' matrix y.
        basis = jax.jacfwd(lambda vector: -from_vector(cost, vector).matrix)(vector)
        x_size, y_size = (power_of_two(jnp.abs(side).max(axis=(0, 1))) for side in (x, y))
        basis = basis * jnp.outer(x_size, y_size)[:, :, None]
        x, y = x / x_size[None, None], y / y_size[None, None]
        return Products(cells, x, y, basis, *_no_offsets(cells, vector))
    return _from_source(Partial(_cell_features, cost, x, y), cells, vector)


def swap_features(cost: Linear, pairs: Observation, cells: Bool[Array, "g n n"]) -> Features:
    """The features of the cost of exchanging the partners of pairs i and j."""
    vector = to_vector(cost)
    clouds = _clouds(cost, pairs, vector.dtype)
    if isinstance(cost, Quadratic):
        return _from_source(Partial(_swapped_products, _factors(cost, *clouds)), cells, vector)
    return _from_source(Partial(_swap_features, cost, *clouds), cells, vector)


def gaussian_estimate(
    cost: BilinearCost, observed: Observation, shares: Float[Array, " g"]
) -> Float[Array, "d e"]:
    """The matrix of the entropic fit at epsilon = 1 if the pairs were Gaussian: a good start.

    It is minus the off-diagonal block of the inverse covariance of (x, y).
    """
    x, y = _clouds(cost, observed, shares.dtype)
    plan = jax.vmap(lambda one: divide(one.amounts(), one.mass()))(observed).astype(shares.dtype)
    plan = shares[:, None, None] * plan
    of_x, of_y = (
        contract("gnd,gne->de", side * plan.sum(axis)[..., None], side)
        for side, axis in ((x, 2), (y, 1))
    )
    cross = contract("gnd,gne->de", x, contract("gnm,gme->gne", plan, y))
    covariance = jnp.block([[of_x, cross], [cross.T, of_y]])
    sizes = jnp.sqrt(jnp.diagonal(covariance))
    sizes = jnp.outer(sizes, sizes)
    # The ridge keeps the start moderate when the pairs have no noise.
    correlation = divide(covariance, sizes) + jnp.eye(len(sizes), dtype=sizes.dtype) / 200
    return -finite(jnp.linalg.inv(correlation) / sizes)[: len(of_x), len(of_x) :]


def _clouds(cost: Linear, observed: Observation, dtype: Any) -> tuple[Array, Array]:
    x, y = jax.vmap(lambda one: one.clouds(cost))(observed)
    return x.astype(dtype), y.astype(dtype)


def _from_source(source: Partial, cells: Array, vector: Array) -> Features:
    if cells.size * vector.size <= BLOCK_ENTRIES:
        source = Partial(_rows_of, source(slice(None)))
    return Blockwise(cells, source, jnp.ones_like(vector), *_no_offsets(cells, vector))


def _rows_of(table: Float[Array, "p g n m"], rows: Any) -> Float[Array, "p g b m"]:
    return table[:, :, rows]


def _no_offsets(cells: Array, vector: Array) -> tuple[Array, Array]:
    groups, n, m = cells.shape
    u, v = (jnp.zeros((groups, size, len(vector)), vector.dtype) for size in (n, m))
    return u, v


def _pair_features(cost: Linear, x: Array, y: Array) -> Float[Array, " p"]:
    return jax.grad(lambda vector: pair_cost(from_vector(cost, vector), x, y))(to_vector(cost))


def _over_cells(features: Callable) -> Callable:
    """From a function of one row's and one column's data to one that gives a block."""
    return jax.vmap(jax.vmap(jax.vmap(features, (None, 0), 1), (0, None), 1), 0, 1)


def _cell_features(cost: Linear, x: Array, y: Array, rows: Any) -> Float[Array, "p g b m"]:
    return _over_cells(partial(_pair_features, cost))(x[:, rows], y)


def _swap_features(cost: Linear, x: Array, y: Array, rows: Any) -> Float[Array, "p g b n"]:
    features = partial(_pair_features, cost)

    def swap(one: tuple[Array, Array], other: tuple[Array, Array]) -> Array:
        (x, y), (other_x, other_y) = one, other
        return (features(x, other_y) - features(*one)) + (features(other_x, y) - features(*other))

    return _over_cells(swap)((x[:, rows], y[:, rows]), (x, y))


def _factors(cost: Quadratic, x: Array, y: Array) -> list[tuple[Array, Array]]:
    """Pairs of shape (p, g, n) whose products add up to minus the features, up to u(x) + v(y)."""
    x, y, entries = jnp.moveaxis(x, -1, 0), jnp.moveaxis(y, -1, 0), vector_entries(cost)
    if isinstance(cost, DiagonalCost):
        return [(x, y)]
    rows, columns = np.divmod(entries, len(y))
    if isinstance(cost, BilinearCost):
        return [(x[rows], y[columns])]
    mirrored = jnp.where((rows != columns)[:, None, None], x[columns], 0)
    return [(x[rows], y[columns]), (mirrored, y[rows])]


def _swapped_products(factors: list[tuple[Array, Array]], rows: Any) -> Float[Array, "p g b n"]:
    """`_swap_features` in closed form, which is several times quicker."""

    def apart(side: Array) -> Array:
        return side[:, :, rows, None] - side[:, :, None]

    return reduce(jnp.add, (apart(of_x) * apart(of_y) for of_x, of_y in factors))
