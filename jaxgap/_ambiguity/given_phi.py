"""A user's phi, made fit to compute with: levelled, checked, and inverted numerically."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgap._ambiguity.duality import held
from jaxgap._ambiguity.results import Failure
from jaxgap._ambiguity.tolerances import rounding
from jaxgap._core.numerics import finite
from jaxgap._core.slopes import slope_only
from jaxgap._core.status import Status

# phi is tested for convexity at the powers of two up to this one, and down to its reciprocal.
_GRID_POWER = 6
# How far phi may lie above a chord, and from zero at 1, before it is refused.
_MOST_BULGE, _MOST_AT_ONE = 1e-4, 1e-6
# A kink is sought this many roundings to either side of a ratio.
_KINK_WIDTH = 8
# phi's unit is read this far to either side of 1.
_NEAR_ONE = 2.0**-4
# Beyond this ratio or its reciprocal, an infinite phi is taken for an overflow and not a wall.
_FARTHEST_WALL = 2.0**30
GAUSS_NODES = (0.5 - 12**-0.5, 0.5 + 12**-0.5)


class GivenPhi(eqx.Module):
    """phi less its tangent at 1, which changes no divergence. Each method takes one ratio.

    Attributes:
        function: phi as it was given.
        at_one: Its value at 1.
        tangent: Its slope at 1, which every other slope is rounded by.
        unit: How fast the slope changes around 1. It is zero if phi is flat there.
        at_zero: The limit at zero, which may be infinite.
        kinked: Whether the slope jumps at 1.
    """

    function: Callable[[Array], Array]
    at_one: Float[Array, ""]
    tangent: Float[Array, ""]
    unit: Float[Array, ""]
    at_zero: Float[Array, ""]
    kinked: Bool[Array, ""]

    def __init__(self, function: Callable[[Array], Array], dtype: jnp.dtype) -> None:
        info, self.function = jnp.finfo(dtype), function
        near, nearer = _NEAR_ONE, _KINK_WIDTH * float(info.eps)
        ratios = jnp.array([1, 1 - near, 1 - nearer, 1 + near, 1 + nearer], dtype)
        values, slopes = jax.vmap(jax.value_and_grad(function))(ratios)
        self.at_one, self.tangent = values[0].astype(dtype), slopes[0]
        _, below, just_below, above, just_above = lax.stop_gradient(slopes)
        self.unit = finite(above - below) / (2 * _NEAR_ONE)
        self.kinked = ~(just_above - just_below <= info.eps**0.5 * (self.unit + abs(just_above)))
        # A formula such as `t * log(t)` is NaN at zero, but has a limit.
        barred = lax.stop_gradient(function(jnp.zeros((), dtype))) == jnp.inf
        self.at_zero = jnp.where(barred, jnp.inf, self(jnp.where(barred, ratios[0], 4 * info.tiny)))

    def __call__(self, ratio: Array) -> Array:
        return (self.function(ratio) - self.at_one - self.tangent * (ratio - 1)).astype(ratio.dtype)

    def slope(self, ratio: Array) -> Array:
        return jax.grad(self.__call__)(ratio)

    def curvature(self, ratio: Array) -> Array:
        return jax.grad(self.slope)(ratio)

    def accurate(self, ratio: Array) -> Array:
        """The value, at zero too. Near 1, quadrature of the slope gives the digits it has lost."""
        eps = jnp.finfo(ratio.dtype).eps
        value, step = self(jnp.where(ratio > 0, ratio, 1)), lax.stop_gradient(ratio - 1)
        nodes = 1 + step * jnp.array(GAUSS_NODES, ratio.dtype)
        first, second = jax.vmap(held(self).slope)(nodes)
        integral = step * (first + second) / 2
        # The rule's error grows as the fifth power of the step, unless there is a kink on the way.
        noise = 4 * eps * (jnp.abs(self.tangent) + self.unit)
        better = (jnp.abs(step) < 1.5 * eps**0.2) & (jnp.abs(integral - value) <= noise)
        value = jnp.where(better, integral + slope_only(value), value)
        return jnp.where(ratio > 0, value, self.at_zero)

    def is_smooth(self, ratio: Array) -> Bool[Array, ""]:
        """Whether the ratio is at neither a kink nor a wall."""
        eps = jnp.finfo(ratio.dtype).eps
        below, above = ratio * (1 - _KINK_WIDTH * eps), ratio * (1 + _KINK_WIDTH * eps)
        scale = jnp.abs(self.slope(ratio)) + ratio * self.curvature(ratio)
        defined = jnp.isfinite(self(below) + self(above))
        return defined & (self.slope(above) - self.slope(below) <= jnp.sqrt(eps) * scale)

    def has_wall(self, farthest: Array) -> Bool[Array, ""]:
        """Whether phi is infinite anywhere between zero and this ratio."""
        ends = [jnp.minimum(farthest, _FARTHEST_WALL), 1 / _FARTHEST_WALL]
        return ~jnp.isfinite(jax.vmap(self.function)(jnp.array(ends, farthest.dtype))).all()

    def is_at_wall(self, ratio: Array) -> Bool[Array, ""]:
        return self(ratio * (1 + jnp.sign(ratio - 1) * rounding(ratio.dtype))) == jnp.inf

    def off_the_wall(self, ratio: Array) -> Array:
        """The ratio, or one a rounding nearer to 1 if phi is infinite at it."""
        nearer = ratio * (1 + jnp.sign(1 - ratio) * rounding(ratio.dtype))
        return jnp.where(self(ratio) == jnp.inf, nearer, ratio)

    def failures(self) -> list[Failure]:
        grid = 2.0 ** jnp.arange(-_GRID_POWER, _GRID_POWER + 1, dtype=self.unit.dtype)
        values, at_one = jax.vmap(self)(grid), self.at_one
        # On a doubling grid, a point lies a third of the way between its neighbours.
        chords = (2 * values[:-2] + values[2:]) / 3
        bulges = values[1:-1] > chords + _MOST_BULGE * (1 + abs(chords))
        bent, missed = jnp.isnan(values).any() | bulges.any(), ~(jnp.abs(at_one) <= _MOST_AT_ONE)
        return [
            (missed, Status.INVALID_INPUT, "`phi(1)` is {at:g}, but must be 0.", {"at": at_one}),
            (bent, Status.INVALID_INPUT, "`phi` must be convex, and not NaN, above zero.", {}),
        ]
