"""The chi-square ball."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from jaxgap._ambiguity.base import as_nominal
from jaxgap._ambiguity.extent import Extent
from jaxgap._ambiguity.smooth import ConjugateSet, Tilt, massless_ceiling, recentre
from jaxgap._ambiguity.tolerances import rounding
from jaxgap._core.inputs import as_floats
from jaxgap._core.search import Bracket, End, float_below, search
from jaxgap._core.sweep import sweep

# A variance under this share of the mean square has lost too many digits to the pivot.
_LEAST_VARIANCE = 1 / 4
# A range under this share of the one that set the unit may have lost its squares to underflow.
_LEAST_RANGE = 2.0**-8


class _Kept(NamedTuple):
    """The points with mass above a threshold. Masses are shares of the whole.

    Their mean loss is `pivot + remainder`, which keeps its digits however small the deviation.
    """

    mass: Float[Array, ""]
    dropped: Float[Array, ""]
    lowest: Float[Array, ""]
    highest_dropped: Float[Array, ""]
    pivot: Float[Array, ""]
    remainder: Float[Array, ""]
    deviation: Float[Array, ""]


class _Trial(NamedTuple):
    """The closed form on some points, and the loss at which its ratio reaches zero."""

    kept: _Kept
    tilt: Tilt
    guess: Float[Array, ""]
    settled: Bool[Array, ""]


class ChiSquareAmbiguitySet(ConjugateSet):
    r"""The distributions with $\sum_i (q_i - p_i)^2 / p_i \le \text{radius}$.

    While no point loses all its mass, the worst case is the mean loss plus
    $\sqrt{\text{radius}}$ standard deviations (Duchi and Namkoong, 2019).

    Attributes:
        nominal: Weights or counts $p$, of shape `(..., n)`. None is uniform.
        radius: The largest divergence.

    Examples:
        >>> float(jg.ChiSquareAmbiguitySet([1, 1], radius=0.25).worst_case_expectation([0, 2]))
        1.5
    """

    nominal: Float[Array, "*batch n"] | None
    radius: Float[Array, "*batch"]

    def __init__(self, nominal: ArrayLike | None, radius: ArrayLike) -> None:
        self.nominal, self._labels = as_nominal(nominal)
        self.radius = as_floats("radius", radius)

    def _terms(self, p: Array, ratio: Array) -> Array:
        return p * (ratio - 1) * (ratio - 1)

    def _ratio(self, score: Array, p: Array, loss: Array, highest_dropped: Array) -> Array:
        score = jnp.where(p > 0, score, jnp.minimum(score, massless_ceiling(p.dtype)))
        return jnp.where((score > -2) & (loss > highest_dropped), 1 + score / 2, 0)

    def _search(self, p: Array, loss: Array, whole: Extent, known: Array) -> tuple[Tilt, Array]:
        """Find the loss at which the ratio reaches zero.

        On the points above a trial threshold the problem has a closed form. Its own threshold never
        passes the true one, so following it drops points until none is left to drop.
        """

        def probe(threshold: Array, bracket: Bracket) -> tuple[End, Array]:
            kept = _above(p, loss, threshold, whole.top, bracket.low.found.kept)
            slope = jnp.sqrt(self.radius * kept.mass - kept.dropped) / kept.deviation
            offset = 2 * (kept.dropped - slope * kept.remainder) / kept.mass
            depth = kept.remainder - 1 / slope
            # Rounded down, so that it drops no loss that lies less than an ulp above it.
            guess = kept.pivot + depth
            guess = jnp.where(guess - kept.pivot > depth, float_below(guess), guess)
            tilt = Tilt(2 * slope / kept.mass, kept.pivot, offset)
            # The last point dropped may have a ratio of zero, rounded to either side.
            fits = kept.highest_dropped - kept.pivot <= depth + rounding(p.dtype) / slope
            trial = _Trial(kept, tilt, guess, guess < kept.lowest)
            return End(threshold, trial), fits & (slope > 0) & (slope < jnp.inf)

        def propose(bracket: Bracket) -> tuple[Array, Array]:
            return bracket.low.found.guess, bracket.low.found.settled

        zero = jnp.zeros_like(whole.top)
        everything = _Kept(zero + 1, zero, whole.lowest, zero - jnp.inf, whole.mean, zero, zero)
        # Far enough down that no denormal number, which a CPU reads as zero, is in the way.
        under = float_below(whole.lowest - jnp.finfo(p.dtype).tiny)
        start = _Trial(everything, Tilt(zero, zero, zero), under, known)
        ends = Bracket(End(zero - jnp.inf, start), End(whole.top, start))
        found = search(probe, propose, ends).low.found
        return found.tilt, jnp.where(known, -jnp.inf, found.kept.highest_dropped)


def _above(p: Array, loss: Array, threshold: Array, top: Array, wider: _Kept) -> _Kept:
    """One pass, if the mean and the range of the `wider` points are near enough to measure from."""
    info = jnp.finfo(p.dtype)

    def attempt(last: _Kept) -> tuple[_Kept, Bool[Array, ""]]:
        pivot, width = jnp.clip(last.pivot + last.remainder, last.lowest, top), top - last.lowest
        # In this unit no square overflows, and not even that of the lightest point underflows.
        unit = jnp.maximum(width * 2.0 ** (info.minexp // 3), info.tiny)

        def terms(p: Array, loss: Array) -> tuple[Array, ...]:
            kept, dropped = (p > 0) & (loss > threshold), (p > 0) & (loss <= threshold)
            step = jnp.where(kept, loss - pivot, 0) * (1 / unit)
            masses = jnp.where(kept, p, 0), jnp.where(kept, 0, p)
            ends = jnp.where(kept, loss, jnp.inf), jnp.where(dropped, loss, -jnp.inf)
            return *masses, *ends, p * step, p * step * step

        mass, *rest, first, second = sweep("sum sum min max sum sum", terms, p, loss)
        variance = second / mass - (first / mass) ** 2
        deviation = unit * jnp.sqrt(variance)
        kept = _Kept(mass, *rest, pivot, unit * (first / mass), deviation)
        poor = ~(variance >= _LEAST_VARIANCE * second / mass)
        poor |= top - kept.lowest < _LEAST_RANGE * width
        alike = kept.lowest == top
        return kept._replace(deviation=jnp.where(alike, 0, deviation)), poor & ~alike

    return recentre(attempt, wider)
