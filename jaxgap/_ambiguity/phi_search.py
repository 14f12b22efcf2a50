"""The worst case for any phi.

Three searches nest: each ratio for its score, the offset that makes the mass one, and the steepness
that spends the radius. Where phi has a straight piece the last two meet a jump, and mix its sides.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxgap._ambiguity.extent import Extent
from jaxgap._ambiguity.given_phi import GivenPhi
from jaxgap._ambiguity.inverse_slope import invert_slope
from jaxgap._ambiguity.smooth import (
    Tilt,
    massless_ceiling,
    newton_in_logs,
    rough_deviation,
)
from jaxgap._core.loops import while_loop
from jaxgap._core.search import Bracket, End, search
from jaxgap._core.sweep import sweep

# An offset of this many of phi's units shows that the pivot is far from where the ratio is 1.
_OFF_CENTRE = 16
# A step that moves the top ratio by less than this share is taken as straight.
_SMALL_STEP = 2.0**-10


class _Trial(NamedTuple):
    """Ratios, by how much they break a constraint, and the next point to try."""

    ratio: Float[Array, " n"]
    tilt: Tilt
    excess: Float[Array, ""]
    guess: Float[Array, ""]
    close: Bool[Array, ""]


def search_ratios(
    phi: GivenPhi, p: Array, loss: Array, radius: Array, whole: Extent, known: Array
) -> tuple[Tilt, Float[Array, " n"], Bool[Array, ""]]:
    """The optimal tilt and ratios, and whether the radius binds."""
    info, walled = jnp.finfo(p.dtype), phi.has_wall(1 / whole.top_mass)

    def probe(steepness: Array, bracket: Bracket) -> tuple[End, Array]:
        ratio, tilt, *_ = _recentred(phi, p, loss, whole, steepness, bracket.latest.found)
        give = p * _give(phi, p, ratio, ~jax.vmap(phi.is_at_wall)(ratio))
        score = jnp.where(give > 0, steepness * (loss - tilt.pivot) + tilt.offset, 0)
        # A ratio very near 1 has rounded away the digits that its score still has.
        near = (give > 0) & (jnp.abs(ratio - 1) < info.eps**0.5) & ~phi.kinked
        spent = jnp.where(near, give * score**2 / 2, _spent(phi, p, ratio))
        over, scale = spent.sum() - radius, jnp.where(near, spent, abs(p * ratio * score)).sum()
        slope = jnp.sum(give * (score - jnp.sum(give * score) / give.sum()) ** 2)
        guess = newton_in_logs(steepness, over + radius, slope, radius)
        # Held by walls, the divergence may never reach the radius. The far end tells at once.
        stuck = walled & (over < 0) & ~(slope > info.eps * radius)
        guess = jnp.where(stuck & (bracket.high.point == info.max), info.max, guess)
        noise = jnp.fmin(4 * info.eps * (radius + scale), radius / 2)
        # A divergence that stays level at the radius is followed to the jump that ends it.
        close = (jnp.abs(over) <= noise) & (slope > 0)
        return End(steepness, _Trial(ratio, tilt, over, guess, close)), over <= 0

    zero, at_top = jnp.zeros_like(radius), (loss == whole.top).astype(p.dtype) / whole.top_mass
    first = jnp.sqrt(radius * phi.unit) / rough_deviation(whole)
    start = _Trial(jnp.ones_like(p), Tilt(zero, whole.mean, zero), -radius, first, known)
    farthest = start._replace(ratio=at_top, excess=_spent(phi, p, at_top).sum() - radius)
    trial, ends = _solve(probe, End(zero, start), End(zero + info.max, farthest))
    return trial.tilt, trial.ratio, trial.close | (ends.high.point < info.max)


def _spent(phi: GivenPhi, p: Array, ratio: Array) -> Array:
    return jnp.where(p > 0, p * jax.vmap(phi.accurate)(ratio), 0)


def _recentred(
    phi: GivenPhi, p: Array, loss: Array, whole: Extent, steepness: Array, start: _Trial
) -> _Trial:
    """`_normalise`, repeated until its pivot lies where the ratio is 1. It is NaN if it never does.

    Losses measured from a distant pivot lose their differences. Each round gains a float's digits.
    """
    info = jnp.finfo(p.dtype)
    most_rounds = 4 * info.maxexp // info.nmant + 4
    safe = jnp.minimum(steepness, info.max / 4 / (whole.top - whole.lowest))

    def overflowed(tilt: Tilt) -> Array:
        return jnp.abs(tilt.offset) > info.max / 2

    def level(tilt: Tilt) -> Array:
        level = jnp.where(tilt.offset == 0, tilt.pivot, tilt.pivot - tilt.offset / tilt.steepness)
        return jnp.clip(level, whole.lowest, whole.top)

    def step(state: tuple[_Trial, Array, Array]) -> tuple[_Trial, Array, Array]:
        last, _, rounds = state
        # If the scores overflow, a gentler tilt finds a better pivot.
        used = jnp.where(overflowed(last.tilt), safe, steepness)
        found = _normalise(phi, p, loss, whole, used, level(last.tilt))
        moved = level(found.tilt)
        usual = jnp.where(phi.unit > 0, phi.unit, used * jnp.abs(moved))
        far = (jnp.abs(found.tilt.offset) > _OFF_CENTRE * usual) & (moved != found.tilt.pivot)
        return found, far | overflowed(found.tilt) | (used < steepness), rounds + 1

    state = start, jnp.bool(True), jnp.int32(0)
    found, far, _ = while_loop(lambda state: state[1] & (state[2] < most_rounds), step, state)
    return found._replace(ratio=jnp.where(far, jnp.nan, found.ratio))


def _normalise(
    phi: GivenPhi, p: Array, loss: Array, whole: Extent, steepness: Array, pivot: Array
) -> _Trial:
    """The ratios at one steepness, with the offset that makes their mass one.

    The mass may have a pole in the offset, but is nearly straight in the ratio of the highest loss,
    so that is where Newton's steps are taken.
    """
    info, score = jnp.finfo(p.dtype), steepness * (loss - pivot)
    at_top, ceiling = (loss == whole.top) & (p > 0), ratio_ceiling(p)

    def probe(offset: Array, _: Bracket) -> tuple[End, Array]:
        ratio, solved = invert_slope(phi, score + offset, ceiling)
        # Summed as changes, so that points which stay put add no rounding.
        change, give = p * (ratio - 1), p * _give(phi, p, ratio, solved)
        terms = change, jnp.where(give > 0, p * ratio, jnp.abs(change)), give
        over, size, give, top = sweep(
            "sum sum sum max", lambda *terms: terms, *terms, jnp.where(at_top, ratio, 0)
        )
        curvature, straight = phi.curvature(top), -over / give
        moved = jnp.clip(top + straight / curvature, 1, 1 / whole.top_mass)
        curved = (curvature > 0) & (jnp.abs(moved - top) > _SMALL_STEP * top)
        guess = jnp.where(curved, phi.slope(moved) - top_score, offset + straight)
        close = jnp.abs(over) <= 4 * info.eps * size
        return End(
            offset, _Trial(ratio, Tilt(steepness, pivot, offset), over, guess, close)
        ), over < 0

    def end(offset: Array, ratio: Array, over: Array) -> End:
        tilt = Tilt(steepness, pivot, offset)
        return End(offset, _Trial(ratio, tilt, over, first, jnp.bool(False)))

    top_score, far = steepness * (whole.top - pivot), jnp.full_like(pivot, info.max)
    first = jnp.fmin(0, phi.slope(1 / whole.top_mass) - top_score)
    low = end(-far, jnp.zeros_like(p), -jnp.ones_like(far))
    return _solve(probe, low, end(far, ceiling, jnp.sum(p * ceiling) - 1))[0]


def ratio_ceiling(p: Array) -> Array:
    """A ratio that no distribution comes near."""
    return jnp.where(p > 0, 3 / jnp.where(p > 0, p, 1), massless_ceiling(p.dtype))


def is_inside(p: Array, ratio: Array) -> Array:
    return (ratio > 0) & (ratio < ratio_ceiling(p) / 2)


def _give(phi: GivenPhi, p: Array, ratio: Array, free: Array) -> Array:
    """The slope of each `free` ratio in its score: zero at a bound, or at a kink at 1."""
    inside = free & is_inside(p, ratio) & ((ratio != 1) | ~phi.kinked)
    curvature = jax.vmap(phi.curvature)(jnp.where(inside, ratio, 1))
    return jnp.where(inside & (curvature > 0), 1 / curvature, 0)


def _solve(probe: Callable, low: End, high: End) -> tuple[_Trial, Bracket]:
    """The root, whose ratios mix those of the two ends if no trial came close."""
    ends = search(probe, lambda ends: ends.latest.found[-2:], Bracket(low, high))
    under, over, trial = ends.low.found, ends.high.found, ends.latest.found
    # Each share from its own quotient, since one less the other may round to nothing.
    up, down = (end.excess / (end.excess - to.excess) for end, to in ((under, over), (over, under)))
    apart = jnp.where(up > 0, over.ratio - under.ratio, 0)
    mixed = jnp.where(down < up, over.ratio - down * apart, under.ratio + jnp.fmax(up, 0) * apart)
    return trial._replace(ratio=jnp.where(trial.close, trial.ratio, mixed)), ends
