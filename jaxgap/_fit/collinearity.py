"""Which variables of a Gram matrix are constant, or stood in for by others, at this precision."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxgap._core.numerics import divide

# An eigenvalue under this many roundings of the largest is zero.
_ROUNDINGS = 32


class Spread(NamedTuple):
    """A Gram matrix of features less u_i + v_j, and how much of its diagonal may be noise."""

    gram: Float[Array, "p p"]
    noise: Float[Array, " p"] | float = 0.0


def spectrum(matrix: Float[Array, "p p"]) -> tuple[Float[Array, " p"], Float[Array, "p p"]]:
    """Eigenvalues, with zero for those that are only rounding, and eigenvectors."""
    values, vectors = jnp.linalg.eigh(matrix)
    rounding = _ROUNDINGS * jnp.finfo(values.dtype).eps * values[-1]
    return jnp.where(values > rounding, values, 0), vectors


def additive(spread: Spread) -> Bool[Array, " p"]:
    """The features of which nothing is left once u_i + v_j is removed."""
    return jnp.diagonal(spread.gram) <= spread.noise


def collinear(spread: Spread, among: Bool[Array, " p"] | bool = True) -> Bool[Array, " p"]:
    """Those of the chosen features, additive ones apart, that others of them can stand in for."""
    gram, among = spread.gram, among & ~additive(spread)
    rounding = _ROUNDINGS * jnp.finfo(gram.dtype).eps
    # In these units a combination whose square is below `rounding` is nothing but noise. Without
    # noise the matrix holds correlations.
    sizes = jnp.sqrt(spread.noise / rounding + jnp.abs(jnp.diagonal(gram)))
    scaled = divide(divide(gram, sizes[:, None]), sizes[None])
    apart = jnp.eye(len(gram), dtype=gram.dtype)
    values, vectors = spectrum(jnp.where(among[:, None] & among[None], scaled, apart))
    return among & (jnp.sum(vectors**2, axis=1, where=(values <= rounding)[None]) > 1e-5)


def unidentified(spread: Spread, among: Bool[Array, " p"] | bool = True) -> Bool[Array, " p"]:
    """Those of the chosen parameters that the data leave open."""
    return (among & additive(spread)) | collinear(spread, among)
