"""Statistical estimates of a linear cost from noisy pairs, for a range of ridges.

They need no matching to be solved, and their scale means nothing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgap._core.loops import fold_range
from jaxgap._core.numerics import divide, finite, product, reciprocal
from jaxgap._core.robust import common_scale, typical_difference, typical_size
from jaxgap._core.spectra import clip_eigenvalues
from jaxgap._costs.base import AbstractLinearCost
from jaxgap._data.observation import AbstractObservation
from jaxgap._fit.folds import cut_blocks
from jaxgap._fit.task import Task

RIDGES = np.geomspace(10, 1e-5, 13)
# Beyond these numbers of embedded coordinates, or of other features, factorising takes minutes.
_MOST_COORDINATES, _MOST_FEATURES = 4096, 512
# A pair is drawn in once a coordinate is this many typical differences from the centre, which is
# over three standard deviations of a Gaussian.
_OUTLYING, _RECENTRINGS = 4.5, 4
# From this many times as far, it counts for less and less.
_WILD = 4
_SWAP_BLOCK, _MOST_SWAPPED, _NEWTON_STEPS = 8, 16_384, 2


class Path(NamedTuple):
    parameters: Float[Array, "ridges ..."]
    # The ridge to expect of the problem's size alone.
    usual: Float[Array, ""]


def _widths(task: Task) -> list[int] | None:
    one = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), task.observed)
    sides = jax.eval_shape(lambda one: one.embeddings(task.cost), one)
    return None if sides is None else [side.shape[1] for side in sides[:2]]


def has_estimates(task: Task) -> bool:
    if (widths := _widths(task)) is None:
        return task.cost.parameters.size <= _MOST_FEATURES
    return task.cost.parameters.ndim == 1 or sum(widths) <= _MOST_COORDINATES


def gains_from_all_pairs(task: Task) -> bool:
    """Under `allowed`, only a sample can be cut into small blocks that hold swaps."""
    return _widths(task) is not None or task.observed.option("allowed") is None


def estimates(task: Task, seen: Bool[Array, "..."]) -> Path:
    """For a pooled task. Parameters that are not `seen` get no weight."""
    pairs = jax.vmap(lambda one: one.mass())(task.observed)
    pairs = jnp.where(jnp.asarray(task.weights) > 0, pairs, 0).sum()
    # The usual ridge is in proportion to the variance inverted: about one for a kernel or diagonal.
    if (widths := _widths(task)) is None:
        values, units, width = *_logistic(task, seen), task.cost.parameters.size
    else:
        values, units, width = *_gaussian(task), sum(widths)
        width = 1 if task.cost.variants or task.cost.parameters.ndim == 1 else width
    values = jax.vmap(lambda one: _into_cone(task.cost, jnp.where(seen, finite(one), 0)) * units)(
        values
    )
    return Path(values, divide(jnp.asarray(width / 4, units.dtype), pairs.astype(units.dtype)))


def _into_cone(cost: AbstractLinearCost, values: Array) -> Array:
    if cost.cone == "semidefinite":
        zero = jnp.zeros((), values.dtype)
        return clip_eigenvalues((values + values.T) / 2, zero, zero + jnp.inf)
    return values if cost.cone == "free" else jnp.maximum(values, 0)


def _gaussian(task: Task) -> tuple[Array, Array]:
    """Minus the off-diagonal block of the pairs' precision, and its units.

    Unshrunk, that is the most likely cost for Gaussian embeddings (Dupuy and Galichon, 2014).
    """
    cost, dtype = task.cost, task.cost.parameters.dtype
    x, y, shares, _ = jax.vmap(lambda one: one.embeddings(cost))(task.observed)
    points, split = jnp.concatenate([x, y], -1).astype(dtype), x.shape[-1]
    weights = (jnp.asarray(task.weights)[:, None] * shares).astype(dtype)[..., None]
    if cost.variants:
        points = _centred(task.observed, points, weights)
        scale = jnp.ones(points.shape[-1], dtype)
    else:
        points = _drawn_in(task.observed, points, weights)
        scale = common_scale(points, weights)
    rows = (jnp.sqrt(weights) * points * scale[None, None]).reshape(-1, len(scale))
    if cost.parameters.ndim == 1:
        return _by_coordinate(rows[:, :split], rows[:, split:]), scale[:split] * scale[split:]
    variances, axes = jnp.linalg.eigh(finite(product(rows.T, rows)))

    def block(ridge: Array) -> Array:
        left = -axes[:split] / (jnp.maximum(variances, 0) + ridge)[None]
        return product(left, axes[split:].T)

    values, of_x, of_y = jax.vmap(block)(jnp.asarray(RIDGES, dtype)), scale[:split], scale[split:]
    units = jnp.outer(of_x, of_y)
    if cost.cone != "semidefinite":
        return values, units
    # One change of basis for both sides keeps a metric a metric.
    root = jnp.sqrt(of_x) * jnp.sqrt(of_y)
    common = jnp.outer(root, root)
    return values * divide(units, common)[None], common


def _by_coordinate(x: Float[Array, "n d"], y: Float[Array, "n d"]) -> Float[Array, "ridges d"]:
    """The same for a diagonal cost, which takes its coordinates to be independent."""
    xx, xy, yy = (jnp.sum(a * b, 0, keepdims=True) for a, b in ((x, x), (x, y), (y, y)))
    ridges = jnp.asarray(RIDGES, x.dtype)[:, None]
    return xy / (jnp.maximum(xx * yy - xy**2, 0) + ridges * (xx + yy + ridges))


def _centred(observed: AbstractObservation, points: Array, weights: Array) -> Array:
    """Less the weighted mean of the pairs that each could have been swapped with."""
    if observed.option("allowed") is None:
        return points - divide((weights * points).sum(1), weights.sum(1))[:, None]
    terms = jnp.concatenate([weights * points, weights], -1)
    sums = jax.vmap(lambda one, own: one.rival_sums(own))(observed, terms)
    return points - divide(sums[..., :-1], sums[..., -1:])


def _drawn_in(observed: AbstractObservation, points: Array, weights: Array) -> Array:
    """Centred, with each outlying pair shrunk as a whole, which keeps its linear relations."""
    reach = _OUTLYING * typical_difference(points, weights)

    def recentre(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        centred = _centred(observed, points, weights * state[1])
        excess = divide(jnp.abs(centred), reach).max(-1, keepdims=True)
        return centred, 1 / (jnp.maximum(excess, 1) * jnp.maximum(excess / _WILD, 1))

    centred, shrunk = fold_range(_RECENTRINGS, recentre, (points, jnp.ones_like(weights)))
    return centred * shrunk


def _logistic(task: Task, seen: Array) -> tuple[Array, Array]:
    """Logistic regression on swaps within small blocks, and its units."""
    cost, dtype = task.cost, task.cost.parameters.dtype
    size = min(_SWAP_BLOCK, task.observed.size() or 0)
    count = -(-(task.observed.size() or 0) // size)
    chosen = np.arange(len(jnp.asarray(task.weights)) * count)
    chosen = chosen[:: -(-len(chosen) * size // _MOST_SWAPPED)]
    blocks = cut_blocks(task, *np.divmod(chosen, count), count=count, size=size)
    i, j = np.triu_indices(size, 1)

    def swaps(one: AbstractObservation, weight: Array) -> tuple[Array, Array]:
        slopes, cells = one.slopes(cost).reshape(-1, size, size), one.open_cells()
        possible = cells[i, j] & cells[j, i]
        slack = (slopes[:, i, j] - slopes[:, j, j]) + (slopes[:, j, i] - slopes[:, i, i])
        slack = jnp.where(possible[:, None] & seen.reshape(1, -1), finite(slack.T), 0)
        return slack.astype(dtype), (divide(weight, one.mass()) * possible).astype(dtype)[:, None]

    slack, weights = jax.vmap(swaps)(*blocks)
    weights = divide(weights, weights.sum())
    # Products have far heavier tails than coordinates.
    excess = divide(jnp.abs(slack), _OUTLYING**3 * typical_size(jnp.abs(slack), weights))
    slack = (slack / jnp.maximum(excess.max(-1, keepdims=True), 1)).reshape(weights.size, -1)
    weights = weights.ravel()
    scale = reciprocal(product(weights, jnp.abs(slack)))
    slack, floor = slack * scale[None], 0 if cost.cone == "non_negative" else -jnp.inf

    def follow(point: Array, ridge: Array) -> tuple[Array, Array]:
        def newton(_: Array, point: Array) -> Array:
            wrong = jax.nn.sigmoid(-product(slack, point))
            slope = ridge * point - product(weights * wrong, slack)
            free = (point > floor) | (slope < 0)
            rows = slack * jnp.sqrt(weights * wrong * (1 - wrong))[:, None] * free[None]
            curvature = product(rows.T, rows) + ridge * jnp.eye(len(point), dtype=dtype)
            return jnp.maximum(point - jnp.linalg.solve(curvature, slope * free), floor)

        point = fold_range(_NEWTON_STEPS, newton, point)
        return point, point

    values = lax.scan(follow, jnp.zeros_like(scale), jnp.asarray(RIDGES, dtype))[1] * scale[None]
    return values.reshape(-1, *cost.parameters.shape), jnp.ones_like(cost.parameters)
