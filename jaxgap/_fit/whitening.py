"""Coordinates for a linear cost in which the data's units are gone.

Along each coordinate the cost varies about as much, and independently of the others. A direction in
which it does not vary at all is left at zero.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxgap._core.numerics import divide, log_mass, product, reciprocal
from jaxgap._core.spectra import spectrum
from jaxgap._costs.base import AbstractLinearCost
from jaxgap._data.observation import AbstractObservation
from jaxgap._fit.gram import Gram

# A wider diagonal cost is not searched for collinear coordinates.
_MOST_CORRELATED = 512
# Whitening points fully would magnify their noisiest directions, and the fit would lean on those.
# A coordinate that is seldom far from its mean is trusted least.
_SHRINKAGE = 0.02


class Whitening(eqx.Module):
    """The parameters at a point are `scale * (left @ point @ right.T)`; None is the identity.

    Without `right`, `left` acts on the flattened point.
    """

    scale: Array
    left: Array | None = None
    right: Array | None = None

    def __call__(self, point: Array) -> Array:
        if self.left is not None and self.right is not None:
            point = product(product(self.left, point), self.right.T)
        elif self.left is not None:
            point = product(self.left, point.ravel()).reshape(point.shape)
        return self.scale * point

    def point_of(self, parameters: Array) -> Array:
        """The least point whose parameters are nearest to these."""
        sides = (None if side is None else _inverse(side) for side in (self.left, self.right))
        return Whitening(jnp.ones_like(self.scale), *sides)(divide(parameters, self.scale))

    def pull(self, gradient: Array) -> Array:
        """A gradient in the parameters, as one in the coordinates."""
        transposed = (None if side is None else side.T for side in (self.left, self.right))
        return Whitening(jnp.ones_like(self.scale), *transposed)(self.scale * gradient)

    def stretched(self, factor: Array) -> "Whitening":
        return Whitening(self.scale * factor, self.left, self.right)


class Moments(NamedTuple):
    """Of one side's embeddings. A very wide diagonal cost keeps only the variances."""

    mean_size: Array
    covariance: Array

    def sizes(self) -> Array:
        return jnp.sqrt(jnp.diag(self.covariance) if self.covariance.ndim == 2 else self.covariance)


def moments_of(
    cost: AbstractLinearCost, observed: AbstractObservation
) -> tuple[Moments, ...] | None:
    def moments(points: Array, shares: Array) -> Moments:
        weighed = points * shares[:, None]
        diagonal = cost.parameters.ndim == 1 and points.shape[1] > _MOST_CORRELATED
        second = jnp.sum(weighed * points, axis=0) if diagonal else product(weighed.T, points)
        return Moments(jnp.abs(weighed).sum(axis=0), second)

    sides = observed.embeddings(cost)
    return None if sides is None else tuple(map(moments, sides[:2], sides[2:]))


def from_moments(
    cost: AbstractLinearCost, x: Moments, y: Moments, boxed: bool
) -> tuple[Whitening, Array, Bool[Array, "..."]]:
    """The whitening, how much the cost varies with each parameter, and which are unidentified.

    A `boxed` whitening only rescales, as bounds need.
    """
    if cost.parameters.ndim == 1:
        spread = x.sizes() * y.sizes()
        if x.covariance.ndim == 1:
            return Whitening(reciprocal(spread)), spread, spread == 0
        gram = Gram(_correlation(x.covariance) * _correlation(y.covariance))
        return Whitening(reciprocal(spread)), spread, gram.unidentified()
    spread = jnp.outer(x.sizes(), y.sizes())
    if cost.cone != "semidefinite":
        shrinkages = (_SHRINKAGE * divide(side.sizes(), side.mean_size) ** 2 for side in (x, y))
        sides = map(inverse_root, (x.covariance, y.covariance), shrinkages)
        of_x, of_y = (Gram(side.covariance).unidentified() for side in (x, y))
        whitening = Whitening(reciprocal(spread), *(() if boxed or cost.cone != "free" else sides))
        return whitening, spread, of_x[:, None] | of_y[None]
    # One change of basis for both sides keeps a metric a metric.
    spread, ratios = (spread + spread.T) / 2, divide(x.sizes(), y.sizes())
    balance = jnp.exp(divide(log_mass(ratios).sum(), (ratios > 0).sum().astype(ratios.dtype)))
    both = (x.covariance + balance**2 * y.covariance) / 2
    dependent, side, sizes = Gram(both).unidentified(), inverse_root(both), jnp.sqrt(jnp.diag(both))
    whitening = Whitening(balance * reciprocal(jnp.outer(sizes, sizes)), side, side)
    left_open = (spread == 0) | dependent[:, None] | dependent[None]
    return Whitening(reciprocal(spread.max())) if boxed else whitening, spread, left_open


def metric_scale(spread: Array, boxed: bool) -> Array:
    """A scale for each row and column alike; or just one, which bounds on eigenvalues need."""
    sizes = jnp.sqrt(jnp.where(jnp.diag(spread) > 0, jnp.diag(spread), spread.max()))
    return reciprocal(spread.max() if boxed else jnp.outer(sizes, sizes))


def inverse_root(covariance: Array, shrinkage: Array | float = 0.0) -> Array:
    """The inverse square root of the correlation matrix, and zero on its null space."""
    ridge = jnp.diag(jnp.broadcast_to(shrinkage, covariance.shape[:1]))
    values, vectors = spectrum(_correlation(covariance) + ridge)
    return product(vectors * reciprocal(jnp.sqrt(values))[None], vectors.T)


def _inverse(root: Array) -> Array:
    values, vectors = spectrum(root)
    return product(vectors * reciprocal(values)[None], vectors.T)


def _correlation(covariance: Array) -> Array:
    scale = reciprocal(jnp.sqrt(jnp.diag(covariance)))
    return covariance * scale[:, None] * scale[None]
