"""What the phi-divergence balls share: their Lagrangian, its extremes, and how its saddle moves.

At the optimum the ratio `w = q / p` has `phi'(w) = score`, with a score that is affine in the loss
(Ben-Tal, den Hertog, De Waegenaere, Melenberg and Rennen, 2013).
"""

import abc
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxgap._ambiguity.base import AmbiguitySet, Measurement
from jaxgap._ambiguity.duality import (
    held,
    infinite_slope,
    meets_radius,
    radius_term,
    with_slopes_of,
)
from jaxgap._ambiguity.extent import Extent, extent
from jaxgap._ambiguity.results import Failure, SaddlePoint
from jaxgap._ambiguity.tolerances import rounding
from jaxgap._core.inputs import USE_FLOAT64
from jaxgap._core.slopes import slope_only
from jaxgap._core.status import Status

# A step of Newton's method changes the logarithm of the steepness by at most this.
_LONGEST_STEP = 8
# A variance under this share of the mean square is too rough even for a first guess.
_LEAST_VARIANCE = 2.0**-12

_FAINT = (
    "The answer depends on points whose share of `nominal` is under {least:.2g}, the least float. "
    "Give them a weight of zero to leave them out, or " + USE_FLOAT64
)


class Tilt(NamedTuple):
    """`score = steepness * (loss - pivot) + offset`. The multiplier is `1 / steepness`."""

    steepness: Float[Array, ""]
    pivot: Float[Array, ""]
    offset: Float[Array, ""]


class Optimum(NamedTuple):
    """The ratios, and the duals of the radius and of the total mass."""

    ratio: Float[Array, " n"]
    multiplier: Float[Array, ""]
    level: Float[Array, ""]


class Audit(NamedTuple):
    """An answer's divergence, the size of its value, and the part of that owed to faint weights.

    A weight is faint if it is the least float, and so may stand for any smaller one.
    """

    divergence: Float[Array, ""]
    size: Float[Array, ""]
    faint_worth: Float[Array, ""]


class SmoothSet(AmbiguitySet):
    """The distributions on the nominal's support with `sum(p * phi(q / p)) <= radius`."""

    motion: ClassVar = "differentiable"

    @abc.abstractmethod
    def _terms(self, p: Array, ratio: Array) -> Array:
        """`p * phi(ratio)`, for a phi whose value and slope at 1 are zero."""

    @abc.abstractmethod
    def _search(self, p: Array, loss: Array, whole: Extent, known: Array) -> tuple[Tilt, PyTree]:
        """The optimal scores, and what else `_optimum` needs. It may stop at once if `known`."""

    @abc.abstractmethod
    def _optimum(self, p: Array, loss: Array, tilt: Tilt, found: PyTree, known: Array) -> Optimum:
        """The search's answer, with its derivatives. It stays finite where `p` is zero."""

    @abc.abstractmethod
    def _audit(self, p: Array, loss: Array, best: Optimum, whole: Extent, found: PyTree) -> Audit:
        """What it takes to check an answer."""

    def _reaches(self, top_mass: Array, other_mass: Array) -> Bool[Array, ""]:
        """Whether the set holds the distribution that has all its mass on the highest loss."""
        ratios = jnp.stack([1 + other_mass / top_mass, jnp.zeros_like(top_mass)])
        spent = self._terms(jnp.stack([top_mass, other_mass]), ratios)
        return self.radius >= spent[0] + spent[1]

    def _is_pinned(self) -> Bool[Array, ""]:
        """Whether the set holds the nominal alone, and its slope in the radius is infinite."""
        return self.radius == 0

    def _sensitivity(self, p: Array, ratio: Array) -> Float[Array, ""]:
        """About the most that `sum(abs(q * phi'(ratio)))` is in the set."""
        return 4 * self.radius + jnp.sqrt(self.radius) + rounding(p.dtype)

    def reachable(self, p: Array) -> Bool[Array, " n"]:
        return p > 0

    def maximize(self, p: Array, loss: Array) -> SaddlePoint:
        whole = extent(*lax.stop_gradient((p, loss)), massless_too=False)
        saturated = (whole.other_mass == 0) | held(self)._reaches(whole.top_mass, whole.other_mass)
        known = saturated | self._is_pinned()
        tilt, found = held(held(self)._search(*lax.stop_gradient((p, loss)), whole, known))
        tilt = optax.tree.where(known, Tilt(*jnp.zeros(3, p.dtype)), tilt)
        extreme = Optimum(
            jnp.where(saturated, (loss == whole.top).astype(p.dtype) / whole.top_mass, 1),
            jnp.where(saturated, 0, whole.top + jnp.inf),
            jnp.where(saturated, whole.top, whole.mean),
        )
        arguments = p, loss, self.radius, whole, saturated, known & ~saturated
        extreme = with_slopes_of(_extreme_motion, arguments, extreme)
        best = optax.tree.where(known, extreme, self._optimum(p, loss, tilt, found, known))

        ball, *fixed = held((self, p, loss, best))
        audit, info = ball._audit(*fixed, whole, found), jnp.finfo(p.dtype)
        scale = ball._sensitivity(fixed[0], fixed[2].ratio)
        spent = meets_radius(audit.divergence - ball.radius, scale, best.multiplier, audit.size)
        leapt = saturated & (whole.other_mass > 0) & (whole.top_mass <= info.tiny)
        faint = jnp.where(
            known,
            leapt & (ball.radius < info.max),
            audit.faint_worth > rounding(p.dtype) * audit.size,
        )
        q, failures = p * best.ratio, [_faint_failure(faint, p.dtype)]
        return SaddlePoint(q, best.multiplier, best.level, best.ratio, known | spent, failures)

    def lagrangian(self, p: Array, loss: Array, saddle: SaddlePoint) -> Array:
        ratio, level, multiplier = saddle.extra, saddle.level, saddle.multiplier
        assert level is not None and multiplier is not None
        # The slope in a weight of zero may be huge, but if it overflowed it would spoil the others.
        most = jnp.finfo(p.dtype).max / massless_ceiling(p.dtype) ** 2
        gain = jnp.where(p > 0, loss - level, jnp.clip(loss - level, -most, most))
        gain = lax.stop_gradient(gain) + slope_only(loss - level)
        spent = self._terms(p, jnp.where(multiplier > 0, ratio, 1)).sum()
        return level + jnp.sum(p * ratio * gain) + radius_term(multiplier, self.radius, spent)

    def measure(self, p: Array, q: Array) -> Measurement:
        info, ratio = jnp.finfo(p.dtype), ratio_of(p, q)
        # One pass finds both mass out of reach, which counts as infinite, and mass on faint points.
        stray = jnp.where((p == 0) & (q > 0), jnp.inf, jnp.where(p == info.tiny, q, 0)).sum()
        failure = _faint_failure((stray > info.eps) & (stray < jnp.inf), p.dtype)
        total = jnp.where(stray < jnp.inf, self._terms(p, ratio).sum(), jnp.inf)
        return total, self._sensitivity(p, ratio), [failure]


def _extreme_motion(
    p: Array, loss: Array, radius: Array, whole: Extent, saturated: Array, pinned: Array
) -> Optimum:
    """Has the slopes of the optimum when all the mass is on the top, or none may move."""
    at_top = saturated & (loss == whole.top)
    weights = jnp.where(at_top, p, 0)
    top_mass = whole.top_mass + slope_only(weights.sum())
    level = jnp.sum(lax.stop_gradient(weights / top_mass) * loss)
    # At a radius of zero the ratios move as its square root, and so at an infinite rate.
    lead = jnp.where(pinned, loss - whole.mean, 0) / jnp.where(pinned, whole.top - whole.lowest, 1)
    ratio = at_top.astype(p.dtype) / top_mass + infinite_slope(pinned, lead * radius)
    spread = jnp.sum(p * lead**2) - lax.stop_gradient(jnp.sum(p * lead**2)) * p.sum()
    return Optimum(ratio, spread - jnp.where(pinned, radius, 0), level)


def _faint_failure(failed: Array, dtype: jnp.dtype) -> Failure:
    return failed, Status.INVALID_INPUT, _FAINT.format(least=jnp.finfo(dtype).tiny), {}


def scores(loss: Array, tilt: Tilt, stretch: Array, shift: Array) -> Array:
    """The scores of a changed tilt. They are kept finite, since they multiply zero slopes."""
    most = jnp.finfo(loss.dtype).max / 4
    rise = jnp.clip((loss - tilt.pivot) * tilt.steepness, -most, most)
    return rise * (1 + stretch) + (tilt.offset + shift)


def ratio_of(p: Array, q: Array) -> Array:
    return jnp.where(p > 0, q, 1) / jnp.where(p > 0, p, 1)


def massless_ceiling(dtype: jnp.dtype) -> float:
    """The most that the ratio may be at a point without mass, where only its slope counts."""
    return float(jnp.finfo(dtype).max) ** 0.25


def rough_deviation(whole: Extent) -> Float[Array, ""]:
    """The standard deviation, or the range if its square is lost to rounding or overflow."""
    variance = whole.mean_square - whole.mean**2
    usable = variance > _LEAST_VARIANCE * whole.mean_square
    return jnp.where(usable, jnp.sqrt(variance), whole.top - whole.lowest)


def newton_in_logs(steepness: Array, divergence: Array, slope: Array, radius: Array) -> Array:
    """The next steepness, from the divergence's `slope` in its logarithm. Exact for a power law."""
    step = jnp.log(radius / divergence) * divergence / slope
    return steepness * jnp.exp(jnp.clip(step, -_LONGEST_STEP, _LONGEST_STEP))
