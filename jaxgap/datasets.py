"""Synthetic data for examples and benchmarks."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

# Each side is an even mixture of two Gaussians, at its centre plus and minus its offset.
_CENTRES = ((-5.0, 0.0), (5.0, 0.0))
_OFFSETS = ((2.1, 1.2), (1.2, -2.1))
_DEVIATION = 0.7


def gaussian_mixtures(
    key: PRNGKeyArray, shape: int | tuple[int, ...]
) -> tuple[Float[Array, "*shape 2"], Float[Array, "*shape 2"]]:
    """Two independent clouds in the plane, each drawn from a mixture of two Gaussians.

    The components have standard deviation 0.7. They lie at (-5, 0) ± (2.1, 1.2) for the source
    and at (5, 0) ± (1.2, -2.1) for the target, so the best pairing depends strongly on the metric.
    The first k points of a cloud are a sample of size k.

    Args:
        key: A JAX random key.
        shape: The number of points, or `(groups, points)` for many clouds.

    Returns:
        The source and the target points, not yet matched.

    Examples:
        >>> x, y = jg.datasets.gaussian_mixtures(jax.random.key(0), (4, 100))
        >>> x.shape, bool(x[..., 0].mean() < y[..., 0].mean())
        ((4, 100, 2), True)
    """
    sizes = tuple(shape) if isinstance(shape, tuple | list) else (int(shape),)
    if any(size < 0 for size in sizes):
        raise ValueError(f"`shape` must not be negative, but is {shape}.")
    return _sample(key, sizes)


@jax.jit(static_argnums=1)
def _sample(key: PRNGKeyArray, shape: tuple[int, ...]) -> tuple[Array, Array]:
    draws = jax.random.normal(key, (*shape, 2, 3))
    noise, side = draws[..., :2], jnp.where(draws[..., 2:] < 0, -1, 1)
    centres, offsets = (jnp.broadcast_to(jnp.array(at), noise.shape) for at in (_CENTRES, _OFFSETS))
    points = centres + side * offsets + _DEVIATION * noise
    return points[..., 0, :], points[..., 1, :]
