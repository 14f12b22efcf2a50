"""An affinity between two different sides."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxgap._core.inputs import as_floats
from jaxgap._core.numerics import product
from jaxgap._costs.quadratic import AbstractQuadraticCost


class BilinearCost(AbstractQuadraticCost):
    r"""Minus an affinity: $-x^\top A y$. The two sides may have different coordinates.

    Attributes:
        matrix: $A$, with a row for each coordinate of `x` and a column for each of `y`.

    Examples:
        >>> float(jg.BilinearCost([[1, 0, 2]])([3], [1, 1, 1]))
        -9.0
    """

    matrix: Float[Array, "d e"]

    parameter: ClassVar = "matrix"

    def __init__(self, matrix: Any) -> None:
        self.matrix, self.coordinate_names = self._read(matrix, "rows columns")

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, ""]:
        x, y = self.embeddings(as_floats("x", x), as_floats("y", y))
        return -jnp.sum(self.weigh(x) * y)

    def pairwise(self, x: Float[Array, "n d"], y: Float[Array, "m e"]) -> Float[Array, "n m"]:
        x, y = self.embeddings(x, y)
        return -product(self.weigh(x), y.T)

    def origins(self, x: Array, y: Array, separately: ArrayLike) -> tuple[Array, Array]:
        return jnp.where(separately, x, 0), jnp.where(separately, y, 0)
