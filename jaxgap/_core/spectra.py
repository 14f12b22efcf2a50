"""Functions of the eigenvalues of a symmetric matrix."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgap._core.numerics import divide, product

# An eigenvalue under this many roundings of the largest is zero.
ROUNDINGS = 32


def spectrum(matrix: Float[Array, "p p"]) -> tuple[Float[Array, " p"], Float[Array, "p p"]]:
    """Eigenvalues, with zero for those that are only rounding, and eigenvectors."""
    values, vectors = jnp.linalg.eigh(matrix)
    rounding = ROUNDINGS * jnp.finfo(values.dtype).eps * values[-1]
    return jnp.where(values > rounding, values, 0), vectors


@jax.custom_jvp
def clip_eigenvalues(matrix: Array, lower: Array, upper: Array) -> Array:
    """The nearest symmetric matrix whose eigenvalues lie within the bounds."""
    return _with_tangent((matrix, lower, upper), (matrix, lower, upper))[0]


@clip_eigenvalues.defjvp
def _with_tangent(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Divided differences, since the derivative of `eigh` is NaN at repeated eigenvalues."""
    matrix, lower, upper = primals
    values, vectors = jnp.linalg.eigh(matrix)
    clipped = jnp.clip(values, lower, upper)
    apart = values[:, None] - values[None]
    inside = (clipped == values)[None]
    rates = jnp.where(apart == 0, inside, divide(clipped[:, None] - clipped[None], apart))
    turned = rates * product(product(vectors.T, tangents[0]), vectors)
    # Adding only the change leaves a matrix that is within the bounds exactly as it is.
    change = product(vectors * (clipped - values)[None], vectors.T)
    return matrix + (change + change.T) / 2, product(product(vectors, turned), vectors.T)
