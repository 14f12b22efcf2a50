"""What the three quadratic models share: they are bilinear in the points, up to u(x) + v(y)."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxgap._core.inputs import as_floats
from jaxgap._core.labels import Aligner, Labels, names_of
from jaxgap._core.numerics import thin_sum
from jaxgap._costs.base import AbstractLinearCost
from jaxgap._costs.distance import SquaredDistance, central


class AbstractQuadraticCost(AbstractLinearCost):
    """Its points are its embeddings."""

    def _read(self, values: Any, axes: str) -> tuple[Array, tuple[Labels | None, Labels | None]]:
        """The parameters, and the names that a series or frame of them gives to each side."""
        align = Aligner()
        values = as_floats(self.parameter, align(self.parameter, values, axes))
        first, last = (names_of(align.labels(axes.split()[end])) for end in (0, -1))
        return values, (first, last)

    def embeddings(self, x: Array, y: Array) -> tuple[Array, Array]:
        values = self.parameters
        needed = x.shape[-1:] + y.shape[-1:]
        if values.shape != needed[: 1 if self.cone == "non_negative" else 2]:
            raise ValueError(
                f"`{type(self).__name__}.{self.parameter}` has shape {values.shape}, which does "
                f"not suit points of shape {x.shape[-1:]} and {y.shape[-1:]}."
            )
        return x, y


class AbstractMetric(AbstractQuadraticCost):
    """Half a squared distance."""

    symmetric: ClassVar = True

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, ""]:
        x, y = self.embeddings(as_floats("x", x), as_floats("y", y))
        return thin_sum((self.weigh(x - y) * (x - y)).ravel()) / 2

    def pairwise(self, x: Float[Array, "n d"], y: Float[Array, "m d"]) -> Float[Array, "n m"]:
        origin = lax.stop_gradient(y[central(y)])[None]
        x, y = (side - origin for side in self.embeddings(x, y))
        return SquaredDistance(x, y, self.weigh(x), self.weigh(y)).matrix()

    def embeddings(self, x: Array, y: Array) -> tuple[Array, Array]:
        if x.shape[-1:] != y.shape[-1:]:
            raise ValueError(
                f"`{type(self).__name__}` compares like with like, but `x` has shape {x.shape} and "
                f"`y` has shape {y.shape}. `BilinearCost` takes sides of different dimensions."
            )
        return super().embeddings(x, y)

    def origins(self, x: Array, y: Array, separately: ArrayLike) -> tuple[Array, Array]:
        x, y = self.embeddings(x, y)
        return jnp.where(separately, x, y), y
