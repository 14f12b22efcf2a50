"""Which features are constant, or stood in for by others, once their effects are removed."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgap._core.loops import while_loop
from jaxgap._core.numerics import divide, product
from jaxgap._core.spectra import ROUNDINGS, spectrum
from jaxgap._fit.features import AbstractFeatures
from jaxgap._fit.likelihood import Cells

# Data rarely hold more than six digits, even in float64.
_RESOLUTION = 1e-6
# A feature takes part in a dependence if this much of it lies in the null space.
_INVOLVED = 1e-5
# How nearly each pass removes the effects.
_NEARLY = 1e-4


class Gram(NamedTuple):
    """A Gram matrix, and how much of its diagonal may be noise."""

    matrix: Float[Array, "p p"]
    noise: Float[Array, " p"] | float = 0.0

    def additive(self) -> Bool[Array, " p"]:
        """The features of which nothing is left."""
        return jnp.diagonal(self.matrix) <= self.noise

    def collinear(self, among: Bool[Array, " p"] | bool = True) -> Bool[Array, " p"]:
        """Those of the chosen features, additive ones apart, that others can stand in for."""
        return jnp.sum(self._null_space(among & ~self.additive()) ** 2, axis=1) > _INVOLVED

    def _null_space(self, among: Bool[Array, " p"]) -> Float[Array, "p p"]:
        """Orthonormal columns, and columns of zeros."""
        gram = self.matrix
        rounding = ROUNDINGS * jnp.finfo(gram.dtype).eps
        # In these units a combination whose square is below `rounding` is nothing but noise.
        # Without noise the matrix holds correlations.
        sizes = jnp.sqrt(self.noise / rounding + jnp.abs(jnp.diagonal(gram)))
        scaled = divide(divide(gram, sizes[:, None]), sizes[None])
        apart = jnp.eye(len(gram), dtype=gram.dtype)
        values, vectors = spectrum(jnp.where(among[:, None] & among[None], scaled, apart))
        return jnp.where(among[:, None] & (values <= rounding)[None], vectors, 0)

    def unidentified(self, among: Bool[Array, " p"] | bool = True) -> Bool[Array, " p"]:
        return (among & self.additive()) | self.collinear(among)

    def redundant(self, among: Bool[Array, " p"]) -> Bool[Array, " p"]:
        """As few of the chosen features as must be held still for the others to be identified."""

        def hold_one(state: tuple[Array, Array]) -> tuple[Array, Array]:
            held, null = state
            pivot = jnp.argmax(jnp.sum(null**2, axis=1))
            row = null[pivot] / jnp.linalg.norm(null[pivot])
            return held.at[pivot].set(True), null - jnp.outer(product(null, row), row)

        start = among & self.additive(), self._null_space(among & ~self.additive())
        # The squares sum to the dimension that is left.
        return while_loop(lambda state: jnp.sum(state[1] ** 2) > 0.5, hold_one, start)[0]


def even_weights(features: AbstractFeatures) -> Cells:
    cells = features.cells.astype(features.scale.dtype)
    return divide(cells, cells.sum())


def gram_of(features: AbstractFeatures) -> tuple[Gram, AbstractFeatures]:
    """The Gram matrix with every cell weighing the same, and the features less their effects."""
    even = even_weights(features)
    noise = features.rounding(even) + _RESOLUTION**2 * features.squares(even)

    def absorb(_: int, features: AbstractFeatures) -> AbstractFeatures:
        return features.absorbed(even, _NEARLY)

    features = lax.fori_loop(0, features.passes, absorb, features)
    return Gram(features.gram(even), noise), features
