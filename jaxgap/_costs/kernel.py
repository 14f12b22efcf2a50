"""A non-linear affinity, which stays a product of two feature maps."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
from jax.scipy.linalg import block_diag
from jaxtyping import Array, ArrayLike, Float

from jaxgap._core.inputs import as_floats
from jaxgap._core.numerics import divide, product, reciprocal
from jaxgap._core.robust import common_scale, typical_difference
from jaxgap._core.spectra import spectrum
from jaxgap._core.trees import replace
from jaxgap._costs.base import AbstractLinearCost
from jaxgap._costs.distance import central

_LANDMARKS, _RANK = 400, 64
# The kernel's widths, in mean squared distances between two points.
_WIDTHS = (0.5, 1.5, 6.0)
# Coordinates are clipped at this many typical differences from the centre.
_REACH = 8
# The weight of the coordinates themselves, beside a kernel whose peak is one.
_LINEAR = 0.5


class FeatureMap(eqx.Module):
    """Mixtures of the coordinates and of Gaussian bumps around some landmarks."""

    origin: Float[Array, " d"]
    reach: Float[Array, " d"]
    scale: Float[Array, " d"]
    # Measured from the origin, and scaled.
    landmarks: Float[Array, "k d"]
    mixing: Float[Array, "k+d r"]

    def __init__(self, *fields: Any) -> None:
        arrays = (as_floats("KernelCost", field) for field in fields)
        self.origin, self.reach, self.scale, self.landmarks, self.mixing = arrays

    def __call__(self, points: Float[Array, "n d"]) -> Float[Array, "n r"]:
        if points.shape[1:] != self.origin.shape:
            raise ValueError(
                f"`KernelCost` was fitted to points of shape {self.origin.shape}, not "
                f"{points.shape[1:]}."
            )
        reach = self.reach[None]
        points = jnp.clip(points - self.origin[None], -reach, reach) * self.scale[None]
        return product(jnp.hstack([_bumps(points, self.landmarks), points]), self.mixing)

    @staticmethod
    def nystrom(points: Float[Array, "n d"], shares: Float[Array, " n"], width: Array) -> Any:
        """Features whose products approximate the kernel (Williams and Seeger, 2001)."""
        count, total = min(_LANDMARKS, len(points)), jnp.cumsum(shares)
        marks = (jnp.arange(count, dtype=total.dtype) + 0.5) / count * total[-1]
        chosen = points[jnp.searchsorted(total, marks).clip(max=len(points) - 1)]
        # One that float32 can hold, since a fit that ran in float64 is rounded at its end.
        origin = chosen[central(chosen)].astype("float32").astype(points.dtype)
        reach = _REACH * typical_difference(points, shares[:, None])[0]
        chosen = jnp.clip(chosen - origin[None], -reach[None], reach[None])
        centred = chosen - chosen.mean(0, keepdims=True)
        scale = common_scale(centred, jnp.full((count, 1), 1 / count, points.dtype))
        scale *= reciprocal(jnp.sqrt(2 * width * jnp.sum((centred * scale[None]) ** 2) / count))
        landmarks = chosen * scale[None]
        values, vectors = spectrum(_bumps(landmarks, landmarks))
        bumps = vectors * reciprocal(jnp.sqrt(values))[None]
        linear = _LINEAR * jnp.sqrt(2 * width) * jnp.eye(len(scale), dtype=points.dtype)
        return FeatureMap(origin, reach, scale, landmarks, block_diag(bumps, linear))

    def spreads(self) -> Float[Array, " r"]:
        """How much each feature varies over the landmarks."""
        basis = jnp.hstack([_bumps(self.landmarks, self.landmarks), self.landmarks])
        return product(basis, self.mixing).std(0)


def _bumps(points: Array, landmarks: Array) -> Float[Array, "n k"]:
    norms = jnp.sum(points**2, 1)[:, None] + jnp.sum(landmarks**2, 1)[None]
    return jnp.exp(jnp.minimum(2 * product(points, landmarks.T) - norms, 0))


class KernelCost(AbstractLinearCost):
    r"""Minus a non-linear affinity, $-\phi(x)^\top A \psi(y)$, all of which `fit` chooses.

    The features come from a Gaussian kernel plus a linear one. Call it with no arguments.

    Attributes:
        matrix: $A$, of at most 64 rows and columns.
        of_x: $\phi$, or None before a fit.
        of_y: $\psi$.

    Examples:
        >>> x = np.random.default_rng(0).uniform(-1, 1, (8, 12, 1))
        >>> cost = jg.fit(jg.KernelCost(), jg.Pairs(x, x**2)).cost
        >>> jg.predict(cost, [-0.9, 0.1, 0.5], [0.25, 0.81, 0.01]).tolist()
        [1, 2, 0]
    """

    matrix: Float[Array, "r s"]
    of_x: FeatureMap | None
    of_y: FeatureMap | None

    parameter: ClassVar = "matrix"
    variants: ClassVar = len(_WIDTHS)

    def __init__(self, matrix: Any = ((),), of_x: Any = None, of_y: Any = None) -> None:
        self.matrix, self.of_x, self.of_y = as_floats("matrix", matrix), of_x, of_y

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, ""]:
        return self.pairwise(as_floats("x", x)[None], as_floats("y", y)[None])[0, 0]

    def pairwise(self, x: Float[Array, "n d"], y: Float[Array, "m e"]) -> Float[Array, "n m"]:
        x, y = self.embeddings(x, y)
        return -product(self.weigh(x), y.T)

    def embeddings(self, x: Array, y: Array) -> tuple[Array, Array]:
        if self.of_x is None or self.of_y is None:
            raise ValueError("`KernelCost()` has no features yet. First `fit` it alone to `Pairs`.")
        return self.of_x(x), self.of_y(y)

    def parameter_names(self) -> tuple[str, ...]:
        return ()

    def adapted(self, x: Array, y: Array, shares: Array, variant: Array) -> Self:
        width = jnp.array(_WIDTHS, x.dtype)[variant]
        of_x, of_y = (FeatureMap.nystrom(side, shares, width) for side in (x, y))
        matrix = jnp.zeros((len(of_x.mixing), len(of_y.mixing)), x.dtype)
        return replace(self, matrix=matrix, of_x=of_x, of_y=of_y)

    def compacted(self) -> Self:
        assert self.of_x is not None and self.of_y is not None
        a, b = self.of_x.spreads()[:, None], self.of_y.spreads()[:, None]
        left, sizes, right = jnp.linalg.svd(a * self.matrix * b.T, full_matrices=False)
        of_x, of_y = (
            replace(side, mixing=product(side.mixing, divide(axes[:, :_RANK], spreads)))
            for side, axes, spreads in ((self.of_x, left, a), (self.of_y, right.T, b))
        )
        return replace(self, matrix=jnp.diag(sizes[:_RANK]), of_x=of_x, of_y=of_y)
