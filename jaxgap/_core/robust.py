"""The sizes of coordinates, which lie along the last axis, in data with outliers and dummies."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxgap._core.numerics import divide, log_mass, reciprocal

# A coordinate is damped by its root mean square over its mean size, to this power.
_SPARSITY_POWER = 1.5


def typical_size(sizes: Float[Array, "... k"], weights: Float[Array, "... 1"]) -> Array:
    """A geometric mean that keeps the axes. Outliers hardly move it, and zeros do not count."""
    axes = tuple(range(sizes.ndim - 1))
    total = jnp.sum(weights * (sizes > 0), axes, keepdims=True)
    logs = divide(jnp.sum(weights * log_mass(sizes), axes, keepdims=True), total)
    return jnp.where(total > 0, jnp.exp(logs), 0)


def typical_difference(points: Float[Array, "... n k"], weights: Float[Array, "... n 1"]) -> Array:
    """The `typical_size` of the difference of two points of a group, however it is sorted."""
    order = np.random.default_rng(0).permutation(points.shape[-2])
    points, weights = points[..., order, :], weights[..., order, :]
    apart = jnp.abs(points - jnp.roll(points, 1, -2))
    return typical_size(apart, jnp.minimum(weights, jnp.roll(weights, 1, -2)))


def common_scale(centred: Float[Array, "... k"], weights: Float[Array, "... 1"]) -> Array:
    """What standardises each coordinate, and damps one that is seldom far from its mean."""
    axes = tuple(range(centred.ndim - 1))
    # Dividing first keeps the squares in range.
    mean = jnp.sum(weights * jnp.abs(centred), axes, keepdims=True)
    ratio = jnp.sqrt(jnp.sum(weights * divide(centred, mean) ** 2, axes))
    return reciprocal(mean.ravel() * ratio ** (1 + _SPARSITY_POWER))
