"""What the phi-divergence balls share: their Lagrangian, its extremes, and how its saddle moves.

At the optimum the ratio `w = q / p` has `phi'(w) = score`, with a score that is affine in the loss.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgap._ambiguity.base import ROUNDINGS, AmbiguitySet, Distance, Losses, Solution, held
from jaxgap._core.envelope import envelope
from jaxgap._core.slopes import slope_only
from jaxgap._core.sweep import sweep


class Tilt(NamedTuple):
    """`score = steepness * (loss - pivot) + offset`. The multiplier is `1 / steepness`."""

    steepness: Float[Array, ""]
    pivot: Float[Array, ""]
    offset: Float[Array, ""]


class Summary(NamedTuple):
    """The losses of the points that have mass and lie above a threshold. Masses are of the whole.

    Their mean is `mean + remainder`, which keeps its digits however small the deviation.
    """

    mass: Float[Array, ""]
    dropped: Float[Array, ""]
    lowest: Float[Array, ""]
    top: Float[Array, ""]
    top_mass: Float[Array, ""]
    other_mass: Float[Array, ""]
    mean: Float[Array, ""]
    remainder: Float[Array, ""]
    deviation: Float[Array, ""]


class Problem(NamedTuple):
    """What a search works on. It may stop at once where the answer is `known` to be an extreme."""

    p: Float[Array, " n"]
    loss: Float[Array, " n"]
    radius: Float[Array, ""]
    whole: Summary
    known: Bool[Array, ""]


class _Saddle(NamedTuple):
    """The ratios, and the multipliers of the total mass and of the radius."""

    ratio: Float[Array, " n"]
    level: Float[Array, ""]
    multiplier: Float[Array, ""]


class SmoothSet(AmbiguitySet):
    """The distributions on the nominal's support with `sum(p * phi(q / p)) <= radius`."""

    radius: eqx.AbstractVar[Float[Array, "*batch"]]

    @abc.abstractmethod
    def _phi(self, ratio: Array) -> Array:
        """phi, with a value and a slope of zero at 1, and no NaN at 0."""

    @abc.abstractmethod
    def _search(self, problem: Problem) -> tuple[Tilt, Any]:
        """The optimal scores, and anything that `_ratio` needs besides."""

    @abc.abstractmethod
    def _ratio(self, score: Array, p: Array, found: Any) -> Array:
        """The ratios for the optimal scores, differentiably. They stay finite where `p` is zero."""

    def _maximise(self, p: Array, losses: Losses) -> Solution:
        def lagrangian(saddle: _Saddle) -> Array:
            q = p * saddle.ratio
            infinite = saddle.multiplier == jnp.inf
            unspent = self.radius - jnp.sum(p * self._phi(saddle.ratio))
            # Two huge factors make an infinite slope that a zero cotangent does not turn to NaN.
            huge = jnp.where(infinite, jnp.finfo(p.dtype).max, 0)
            return jnp.sum(q * losses.values) + slope_only(
                saddle.level * (1 - q.sum())
                + jnp.where(infinite, 0, saddle.multiplier) * unspent
                + huge * jnp.where(infinite, huge * self.radius, 0)
            )

        value, saddle = envelope(
            lagrangian, lambda: self._saddle(p, losses.values), "differentiable"
        )
        return Solution(value, p * saddle.ratio, saddle.multiplier)

    def _saddle(self, p: Array, loss: Array) -> _Saddle:
        whole = summarise(*lax.stop_gradient((p, loss)))
        top, other_mass, at_top = whole.top, whole.other_mass, loss == whole.top
        top_mass = whole.top_mass + slope_only(jnp.where(at_top, p, 0).sum())
        # The divergence of the distribution that has all its mass on the highest loss.
        phi = self._phi(jnp.stack([1 + other_mass / top_mass, jnp.zeros_like(top)]))
        saturated = (other_mass == 0) | (self.radius >= top_mass * phi[0] + other_mass * phi[1])
        known = saturated | (self.radius == 0)

        tilt, found = held(held(self)._search(held(Problem(p, loss, self.radius, whole, known))))
        tilt = optax.tree.where(known, Tilt(*jnp.zeros(3, p.dtype)), tilt)
        extreme = _Saddle(
            jnp.where(saturated, at_top.astype(p.dtype) / top_mass, 1),
            top,
            jnp.where(saturated, 0, top + jnp.inf),
        )
        return optax.tree.where(known, extreme, self._follow(p, loss, tilt, found, known))

    def _follow(self, p: Array, loss: Array, tilt: Tilt, found: Any, known: Array) -> _Saddle:
        """The search's answer, with the derivatives of the root of the two constraints."""

        def ratio(stretch: Array, shift: Array) -> Array:
            score = (loss - tilt.pivot) * (tilt.steepness * (1 + stretch)) + (tilt.offset + shift)
            return self._ratio(score, p, found)

        def excess(change: tuple[Array, Array]) -> tuple[Array, Array]:
            w = ratio(*change)
            return optax.tree.where(
                known, change, (jnp.sum(p * self._phi(w)) - self.radius, jnp.sum(p * w) - 1)
            )

        zero = jnp.zeros_like(tilt.offset)
        stretch, shift = lax.custom_root(excess, (zero, zero), lambda _, root: root, _solve_pair)
        multiplier = 1 / jnp.where(known, 1, tilt.steepness * (1 + stretch))
        level = tilt.pivot - multiplier * (tilt.offset + shift)
        return _Saddle(ratio(stretch, shift), level, multiplier)

    def _measure(self, p: Array, q: Array) -> Distance:
        total = jnp.sum(p * self._phi(jnp.where(p > 0, q, 1) / jnp.where(p > 0, p, 1)))
        rounding = ROUNDINGS * jnp.finfo(p.dtype).eps
        limit = self.radius + rounding * (self.radius + jnp.sqrt(self.radius) + rounding)
        return Distance(jnp.where(jnp.any((p == 0) & (q > 0)), jnp.inf, total), limit)


def summarise(p: Array, loss: Array, threshold: Array | float = -jnp.inf) -> Summary:
    def extent(p: Array, loss: Array) -> tuple[Array, ...]:
        kept = (p > 0) & (loss > threshold)
        ends = jnp.where(kept, loss, jnp.inf), jnp.where(kept, loss, -jnp.inf)
        return jnp.where(kept, p, 0), jnp.where(kept, 0, p), jnp.where(kept, p * loss, 0), *ends

    mass, dropped, total, lowest, top = sweep("sum sum sum min max", extent, p, loss)
    mean, info = total / mass, jnp.finfo(p.dtype)
    # In this unit no square overflows or underflows, whatever the scale of the losses.
    unit = jnp.maximum(top - mean, jnp.maximum(info.eps * jnp.abs(mean), info.tiny))

    def spread(p: Array, loss: Array) -> tuple[Array, ...]:
        step = jnp.where((p > 0) & (loss > threshold), loss - mean, 0) * (1 / unit)
        return p * step, p * step * step, jnp.where(loss == top, p, 0), jnp.where(loss == top, 0, p)

    first, second, top_mass, other_mass = sweep("sum sum sum sum", spread, p, loss)
    deviation = unit * jnp.sqrt(second / mass - (first / mass) ** 2)
    remainder = unit * first / mass
    return Summary(mass, dropped, lowest, top, top_mass, other_mass, mean, remainder, deviation)


def newton_in_logs(steepness: Array, divergence: Array, slope: Array, radius: Array) -> Array:
    """The next steepness, from the divergence's `slope` in its logarithm. Exact for a power law."""
    return steepness * jnp.exp(jnp.clip(jnp.log(radius / divergence) * divergence / slope, -8, 8))


def _solve_pair(linear: Callable, target: tuple[Array, Array]) -> tuple[Array, Array]:
    one, zero = jax.tree.map(lambda fill: jnp.full_like(target[0], fill), (1, 0))
    (a, c), (b, d) = linear((one, zero)), linear((zero, one))
    determinant = a * d - b * c
    return (d * target[0] - b * target[1]) / determinant, (
        a * target[1] - c * target[0]
    ) / determinant
