"""The costs between two clouds under any cost model: a matrix, a row, or matched pairs."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from equinox.internal import unvmap_any
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxgap._core.numerics import divide, least_precise, product
from jaxgap._core.status import Check, Status
from jaxgap._costs.costs import (
    BilinearCost,
    CostModel,
    LinearCost,
    Metric,
    Quadratic,
    check_same_space,
    pair_cost,
)

# A general model is priced this many pairs at a time, which bounds its features and activations.
_BLOCK_PAIRS = 2**16
_SAMPLED_ROWS = 8


def paired_costs(
    cost: CostModel, x: Float[Array, "n d"], y: Float[Array, "n e"]
) -> Float[Array, " n"]:
    """`cost(x[i], y[i])` for every i."""
    return jax.vmap(partial(pair_cost, cost))(x, y)


def cost_row(cost: CostModel, x: Float[Array, " d"], y: Float[Array, "m e"]) -> Float[Array, " m"]:
    """The costs from one point, by the model's own formula, so a point is at 0 from itself."""
    return jax.vmap(partial(pair_cost, cost, x))(y)


def cost_matrix(
    cost: CostModel, x: Float[Array, "n d"], y: Float[Array, "m e"]
) -> Float[Array, "n m"]:
    """`cost(x[i], y[j])` for every i and j. Pass a slice of `x` for a block of rows."""
    if isinstance(cost, Metric) and x.size and y.size:
        return _metric_matrix(cost, x, y)
    if isinstance(cost, Quadratic):
        left, right = cost_factors(cost, x, y)
        return product(left, right.T)
    return _map_rows(lambda point: cost_row(cost, point, y), x, len(y))


def _metric_matrix(metric: Metric, x: Array, y: Array) -> Array:
    """One matrix product, unless that rounds rival pairs together, as in clusters far apart."""

    def from_differences() -> Array:
        part = jax.checkpoint(half_product)  # pyright: ignore[reportPrivateImportUsage]
        weighed_x, weighed_y = metric.weigh(x), metric.weigh(y)
        sides = x.T[:, :, None], y.T[:, None], weighed_x.T[:, :, None], weighed_y.T[:, None]
        first, rest = [side[0] for side in sides], [side[1:] for side in sides]
        return lax.scan(lambda total, one: (total + part(*one), None), part(*first), rest)[0]

    left, right = cost_factors(metric, x, y)
    sample = lax.stop_gradient(jnp.abs(product(_some_points(left), right.T)))
    blurred = sample < 1e4 * jnp.finfo(sample.dtype).eps * sample.max()
    crowded = unvmap_any(blurred.sum() > len(sample))
    return lax.cond(crowded, from_differences, lambda: product(left, right.T))


def half_product(x: Array, y: Array, weighed_x: Array, weighed_y: Array) -> Array:
    """One coordinate's part of a metric's cost."""
    return (x - y) * (weighed_x - weighed_y) / 2


def _some_points(x: Array) -> Array:
    return x[:: -(-len(x) // _SAMPLED_ROWS)]


def guarded_cost_matrix(
    cost: CostModel, x: Float[Array, "n d"], y: Float[Array, "m e"], cells: Bool[Array, "n m"]
) -> Float[Array, "n m"]:
    """`cost_matrix` on these cells, with a finite gradient whatever the features are on others.

    A log distance, say, is infinite on a forbidden diagonal.
    """
    if not isinstance(cost, LinearCost):
        return cost_matrix(cost, x, y)
    safe_row, safe_column = jnp.divmod(jnp.argmax(cells), len(y))

    def row(index: Array) -> Array:
        wanted = cells[index][:, None]
        xs = jnp.where(wanted, x[index][None], x[safe_row][None])
        return paired_costs(cost, xs, jnp.where(wanted, y, y[safe_column][None]))

    return _map_rows(row, jnp.arange(len(x)), len(y))


def mean_costs(
    cost: CostModel, x: Float[Array, "n d"], y: Float[Array, "m e"], shares: Float[Array, " m"]
) -> Float[Array, " n"]:
    """`cost_matrix(cost, x, y) @ shares`, without the matrix."""
    if isinstance(cost, Quadratic):
        left, right = cost_factors(cost, x, y)
        return product(left, product(shares, right))
    return _map_rows(lambda point: jnp.sum(cost_row(cost, point, y) * shares), x, len(y))


def column_means(
    cost: CostModel, x: Float[Array, "n d"], y: Float[Array, "m e"]
) -> Float[Array, " m"]:
    """The mean of each column of `cost_matrix`: over a sample of rows, for a general model."""
    if isinstance(cost, Quadratic):
        left, right = cost_factors(cost, x, y)
        return product(right, left.mean(axis=0))
    return cost_matrix(cost, _some_points(x), y).mean(axis=0)


def _map_rows(row: Callable[[Array], Array], x: Array, width: int) -> Array:
    rows = max(1, _BLOCK_PAIRS // max(1, width))
    if len(x) <= rows:
        return jax.vmap(row)(x)
    return lax.map(jax.checkpoint(row), x, batch_size=rows)  # pyright: ignore[reportPrivateImportUsage]


def cost_factors(
    cost: Quadratic, x: Float[Array, "n d"], y: Float[Array, "m e"]
) -> tuple[Float[Array, "n k"], Float[Array, "m k"]]:
    """Two thin matrices with `left @ right.T` the cost matrix."""
    if isinstance(cost, BilinearCost):
        return cost.factors(x, y)
    check_same_space(cost, x, y)
    # Expanding the square cancels digits, and the fewest near the origin.
    origin = lax.stop_gradient(jnp.sum(y, axis=0, keepdims=True)) / max(1, len(y))
    x, y = x - origin, y - origin
    weighed_x = cost.weigh(x)
    x_norms = jnp.sum(weighed_x * x, axis=1, keepdims=True) / 2
    y_norms = jnp.sum(cost.weigh(y) * y, axis=1, keepdims=True) / 2
    left = jnp.hstack([-weighed_x, x_norms, jnp.ones_like(x_norms)])
    return left, jnp.hstack([y, jnp.ones_like(y_norms), y_norms])


def tidy_cloud(
    cost: CostModel, points: Float[Array, "n d"], mass: Array, centre: ArrayLike = True
) -> Float[Array, "n d"]:
    """Points that are safe to price, and whose costs differ from the true ones by u(x) + v(y).

    Points without mass may hold anything, and become copies of one that has mass. Under a quadratic
    model, `centre` moves the cloud to its own mean, which keeps float32 right far from the origin.
    """
    # What is not finite fails a check elsewhere, and must not reach other observations' gradients.
    points = jnp.where(jnp.isfinite(points) & (mass > 0).any(), points, 1)
    anchor = lax.stop_gradient(points[jnp.argmax(mass)])[None]
    points = jnp.where(mass[:, None] > 0, points, anchor)
    if not isinstance(cost, Quadratic):
        return points
    # Measured from one of the points, a constant coordinate becomes exactly zero.
    points = points - jnp.where(centre, anchor, 0)
    shares = divide(mass, mass.sum()).astype(points.dtype)
    mean = lax.stop_gradient(jnp.sum(shares[:, None] * points, axis=0, keepdims=True))
    return points - jnp.where(centre, mean, 0)


def check_scale(x: Float[Array, "n d"], a: Array, y: Float[Array, "m e"], b: Array) -> Check:
    """Fail if the points that have mass lie so close that every pairing would seem to tie."""

    def width(points: Array, mass: Array) -> Array:
        apart = jnp.abs(points - points[jnp.argmax(mass)][None])
        return jnp.where(mass[:, None] > 0, apart, 0).max(initial=0)

    size = lax.stop_gradient(jnp.sqrt(width(x, a)) * jnp.sqrt(width(y, b)))
    message = (
        "The points differ by only {size:.2g}, so their products underflow. Give them in a "
        "smaller unit."
    )
    lost = (size > 0) & (size < least_precise(size.dtype) ** 0.5)
    return Check(lost, Status.INVALID_INPUT, message, {"size": size})
