"""Where a proximal Newton step aims: the minimum of a quadratic under penalties and bounds.

The method is that of Lee, Sun and Saunders (2014), with FISTA (Beck and Teboulle, 2009) inside.
"""

import abc
from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxgap._core.conjugate_gradients import conjugate_gradients
from jaxgap._core.loops import cond, fold_range, while_loop
from jaxgap._core.numerics import divide, product, symmetric
from jaxgap._core.spectra import clip_eigenvalues

Vector = Float[Array, " p"]

_POWER_STEPS = 20


class ProximalTerm(eqx.Module):
    """What holds the parameters back. A fixed parameter has equal bounds."""

    lower: Vector
    upper: Vector
    l1: Vector
    ridge: Vector
    # If given, the parameters times these are the upper triangle of a positive semidefinite matrix.
    # That goes with no bounds and no `l1`.
    triangle_units: Vector | None

    def penalty(self, point: Vector) -> Float[Array, ""]:
        return jnp.sum(self.l1 * jnp.abs(point) + self.ridge * point**2 / 2)

    def free(self) -> Bool[Array, " p"]:
        return self.lower < self.upper

    def unpenalised(self) -> Bool[Array, " p"]:
        return self.free() & (self.l1 == 0) & (self.ridge == 0)

    def nearest(self, point: Vector, lengths: Vector) -> Vector:
        """The proximal step of the L1 penalty and the constraints, with these step lengths."""
        if self.triangle_units is None:
            shrunk = point - jnp.clip(point, -self.l1 * lengths, self.l1 * lengths)
            return jnp.clip(shrunk, self.lower, self.upper)
        rows, columns = np.triu_indices(len(symmetric(point)))
        factors = 1 / jnp.sqrt(lengths * np.where(rows == columns, 1, 2).astype(point.dtype))
        matrix, zero = symmetric(point * factors), jnp.zeros((), point.dtype)
        repair = clip_eigenvalues(matrix, zero, zero + jnp.inf) - matrix
        return point + repair[rows, columns] / factors

    def scales(self, curvatures: Vector) -> Vector:
        """Near the roots of the curvatures, but such that `nearest` keeps the semidefinite cone."""
        scales = jnp.sqrt(jnp.where(curvatures > 0, curvatures, 1))
        if self.triangle_units is None:
            return scales
        sides = jnp.sqrt(jnp.diagonal(symmetric(scales / self.triangle_units)))
        rows, columns = np.triu_indices(len(sides))
        twice = np.where(rows == columns, 1, np.sqrt(2)).astype(scales.dtype)
        return sides[rows] * sides[columns] * twice * self.triangle_units


class AbstractHessian(eqx.Module):
    @abc.abstractmethod
    def diagonal(self) -> Vector:
        """Near enough to scale by."""

    @abc.abstractmethod
    def times(self, vector: Vector) -> Vector: ...

    @abc.abstractmethod
    def solve(self, factors: Vector, ridge: Vector, target: Vector) -> Vector:
        """With the matrix `factors * (hessian + ridge) * factors`, whose diagonal is near one."""

    @abc.abstractmethod
    def effort(self) -> tuple[int, float]:
        """The most products to spend on an iteration, and the relative change at which to stop."""


class DenseHessian(AbstractHessian):
    matrix: Float[Array, "p p"]

    def diagonal(self) -> Vector:
        return jnp.diagonal(self.matrix)

    def times(self, vector: Vector) -> Vector:
        return product(self.matrix, vector)

    def solve(self, factors: Vector, ridge: Vector, target: Vector) -> Vector:
        scaled = (self.matrix + jnp.diag(ridge)) * factors[:, None] * factors[None]
        values, vectors = jnp.linalg.eigh(scaled)
        floor = 4 * jnp.finfo(values.dtype).eps * jnp.maximum(values[-1], 1)
        return product(vectors, product(target, vectors) / jnp.maximum(values, floor))

    def effort(self) -> tuple[int, float]:
        return 10_000, 1e-6


class ImplicitHessian(AbstractHessian):
    """Known by its products, as in a truncated Newton method (Dembo and Steihaug, 1983)."""

    multiply: Callable[[Vector], Vector]
    scale: Vector

    def diagonal(self) -> Vector:
        return self.scale

    def times(self, vector: Vector) -> Vector:
        return self.multiply(vector)

    def solve(self, factors: Vector, ridge: Vector, target: Vector) -> Vector:
        def multiply(column: Array) -> Array:
            vector = factors * column[:, 0]
            return (factors * (self.multiply(vector) + ridge * vector))[:, None]

        ones = jnp.ones_like(target)[:, None]
        return conjugate_gradients(multiply, target[:, None], ones, 0.03, self.effort()[0])[0][:, 0]

    def effort(self) -> tuple[int, float]:
        return 200, 1e-3


def minimise_quadratic(
    point: Vector, gradient: Vector, hessian: AbstractHessian, term: ProximalTerm
) -> Vector:
    """The best point by the loss's derivatives at the feasible `point`, with exact zeros."""
    eps, free = jnp.finfo(point.dtype).eps, term.free()
    gradient = jnp.where(free, gradient + term.ridge * point, 0)
    scales = term.scales(jnp.where(free, hessian.diagonal() + term.ridge, 0))
    factors = jnp.where(free, 1 / scales, 0)
    newton = point - factors * hessian.solve(factors, term.ridge, factors * gradient)

    def curve(step: Vector) -> Vector:
        return jnp.where(free, hessian.times(step) + term.ridge * step, 0)

    def iterate() -> Vector:
        largest = _largest_eigenvalue(lambda vector: factors * curve(factors * vector), point)
        lengths, (most, precision) = 1 / (jnp.maximum(largest, eps) * scales**2), hessian.effort()

        def accelerated_step(state: tuple) -> tuple:
            last, ahead, momentum, _, count = state
            following = term.nearest(ahead - lengths * (gradient + curve(ahead - point)), lengths)
            pull, moved = (following - ahead) * scales, (following - last) * scales
            # Momentum starts again whenever it points uphill.
            momentum = jnp.where(jnp.sum(pull * moved) < 0, 0, momentum + 1)
            ahead = following + momentum / (momentum + 3) * (following - last)
            travelled, size = (abs(part * scales).max() for part in (following - point, following))
            done = ~(jnp.abs(pull).max() > precision * travelled + eps * size)
            return following, ahead, momentum, done, count + 1

        start = point, point, jnp.zeros((), point.dtype), False, 0
        return while_loop(lambda s: ~s[3] & (s[4] < most), accelerated_step, start)[0]

    unrestrained = jnp.all((term.nearest(newton, 1 / scales**2) == newton) & (term.l1 == 0))
    return cond(unrestrained, lambda: newton, iterate)


def _largest_eigenvalue(multiply: Callable[[Vector], Vector], like: Vector) -> Float[Array, ""]:
    """A little more than it, by power iteration from a vector with no pattern."""

    def step(_: Array, vector: Vector) -> Vector:
        return multiply(divide(vector, jnp.linalg.norm(vector)))

    start = jnp.sin(jnp.arange(1, len(like) + 1, dtype=like.dtype) ** 2)
    return 1.25 * jnp.linalg.norm(fold_range(_POWER_STEPS, step, start))
