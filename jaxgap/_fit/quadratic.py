"""The minimum of a quadratic model under penalties and constraints: where a Newton step aims."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgap._core.loops import while_loop
from jaxgap._core.numerics import product, symmetric
from jaxgap._costs.costs import MahalanobisCost
from jaxgap._optimize.constraints import project_metric

_MAX_STEPS = 10_000

Vector = Float[Array, " p"]


class Restraints(eqx.Module):
    """What holds the parameters back. A fixed parameter has equal bounds."""

    lower: Vector
    upper: Vector
    l1: Vector
    ridge: Vector
    # If given, the parameters times these are the upper triangle of a positive semidefinite matrix.
    metric_units: Vector | None

    def penalty(self, point: Vector) -> Float[Array, ""]:
        return jnp.sum(self.l1 * jnp.abs(point) + self.ridge * point**2 / 2)

    def free(self) -> Bool[Array, " p"]:
        return self.lower < self.upper

    def nearest(self, point: Vector, lengths: Vector) -> Vector:
        """The proximal step of the L1 penalty and the constraints, with these step lengths."""
        shrunk = point - jnp.clip(point, -self.l1 * lengths, self.l1 * lengths)
        if self.metric_units is None:
            return jnp.clip(shrunk, self.lower, self.upper)
        return self._nearest_metric(point, lengths)

    def _nearest_metric(self, point: Vector, lengths: Vector) -> Vector:
        rows, columns = np.triu_indices(len(symmetric(point)))
        factors = 1 / jnp.sqrt(lengths * np.where(rows == columns, 1, 2).astype(point.dtype))
        matrix = symmetric(point * factors)
        repair = project_metric(MahalanobisCost(matrix)).matrix - matrix
        return point + repair[rows, columns] / factors

    def scales(self, curvatures: Vector) -> Vector:
        """Near the roots of the curvatures, but such that `nearest` keeps a metric's cone."""
        scales = jnp.sqrt(jnp.where(curvatures > 0, curvatures, 1))
        if self.metric_units is None:
            return scales
        sides = jnp.sqrt(jnp.diagonal(symmetric(scales / self.metric_units)))
        rows, columns = np.triu_indices(len(sides))
        twice = np.where(rows == columns, 1, np.sqrt(2)).astype(scales.dtype)
        return sides[rows] * sides[columns] * twice * self.metric_units


def minimise_quadratic(
    point: Vector, gradient: Vector, hessian: Float[Array, "p p"], restraints: Restraints
) -> Vector:
    """The best point by the loss's derivatives at the feasible `point`, with exact zeros."""
    eps, free = jnp.finfo(point.dtype).eps, restraints.free()
    gradient = jnp.where(free, gradient + restraints.ridge * point, 0)
    hessian = jnp.where(free[:, None] & free[None], hessian + jnp.diag(restraints.ridge), 0)
    scales = restraints.scales(jnp.diagonal(hessian))
    values, vectors = jnp.linalg.eigh(hessian / scales[:, None] / scales[None])
    largest = jnp.maximum(values[-1], 1)
    along = product(gradient / scales, vectors) / jnp.maximum(values, 4 * eps * largest)
    newton = point - jnp.where(free, product(vectors, along) / scales, 0)
    lengths = 1 / (largest * scales**2)

    def accelerated_step(state: tuple) -> tuple:
        last, ahead, momentum, _, count = state
        slope = gradient + product(hessian, ahead - point)
        following = restraints.nearest(ahead - lengths * slope, lengths)
        pull, moved = (following - ahead) * scales, (following - last) * scales
        # Momentum starts again whenever it points uphill.
        momentum = jnp.where(jnp.sum(pull * moved) < 0, 0, momentum + 1)
        ahead = following + momentum / (momentum + 3) * (following - last)
        travelled, size = (jnp.abs(part * scales).max() for part in (following - point, following))
        done = ~(jnp.abs(pull).max() > 1e-6 * travelled + eps * size)
        return following, ahead, momentum, done, count + 1

    def iterate() -> Vector:
        start = point, point, jnp.zeros((), point.dtype), False, 0
        return while_loop(lambda s: ~s[3] & (s[4] < _MAX_STEPS), accelerated_step, start)[0]

    unrestrained = jnp.all((restraints.nearest(newton, lengths) == newton) & (restraints.l1 == 0))
    return lax.cond(unrestrained, lambda: newton, iterate)
