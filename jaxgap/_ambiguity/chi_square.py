"""The chi-square ball."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from jaxgap._ambiguity.base import as_nominal
from jaxgap._ambiguity.confidence import divergence_radius
from jaxgap._ambiguity.conjugate import ConjugateSet
from jaxgap._ambiguity.extent import Extent
from jaxgap._ambiguity.smooth import Tilt, massless_ceiling, rough_deviation
from jaxgap._ambiguity.tolerances import rounding
from jaxgap._core.inputs import as_floats
from jaxgap._core.numerics import finite
from jaxgap._core.search import Bracket, End, float_below, search
from jaxgap._core.sweep import sweep

# A variance under this share of the mean square has lost too many digits to the pivot.
_LEAST_VARIANCE = 1 / 4
# A range under this share of the one that set the unit may have lost its squares to underflow.
_LEAST_RANGE = 2.0**-8
# An offset of the scores beyond this, for each unit of mass kept, cancels too many of their digits.
_LARGEST_OFFSET = 8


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


class _Answer(NamedTuple):
    """The closed form on the points above `highest_dropped`."""

    tilt: Tilt
    highest_dropped: Float[Array, ""]
    divergence: Float[Array, ""]


class _Trial(NamedTuple):
    """An answer, the threshold to try next, and the mean and least loss to measure that from."""

    answer: _Answer
    guess: Float[Array, ""]
    settled: Bool[Array, ""]
    centre: Float[Array, ""]
    lowest: Float[Array, ""]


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

    @staticmethod
    def confidence_radius(
        samples: ArrayLike, level: ArrayLike = 0.95, *, degrees: ArrayLike = 1
    ) -> Float[Array, "*batch"]:
        """As `KLAmbiguitySet.confidence_radius`, and twice as large.

        Raises:
            SolveError: If an argument is out of its range.
        """
        return divergence_radius(2.0, samples, level, degrees)

    def _terms(self, p: Array, ratio: Array) -> Array:
        return p * (ratio - 1) * (ratio - 1)

    def _ratio(self, score: Array, p: Array, loss: Array, found: Array) -> Array:
        """The search has `found` the highest loss that it dropped."""
        score = jnp.where(p > 0, score, jnp.minimum(score, massless_ceiling(p.dtype)))
        return jnp.where((score > -2) & (loss > found), 1 + score / 2, 0)

    def _search(self, p: Array, loss: Array, whole: Extent, known: Array) -> tuple[Tilt, tuple]:
        """Find the loss at which the ratio reaches zero.

        On the points above a trial threshold the problem has a closed form. Its own threshold never
        passes the true one, so following it drops points until none is left to drop.
        """

        def probe(threshold: Array, bracket: Bracket) -> tuple[End, Array]:
            last = bracket.low.found
            kept, poor = _above(p, loss, threshold, last.centre, last.lowest, whole.top)
            trial, fits = _closed_form(kept, self.radius)
            # A large radius magnifies the rounding of the remainder.
            magnified = jnp.abs(trial.answer.tilt.offset) * kept.mass > _LARGEST_OFFSET
            poor |= magnified & (trial.centre != kept.pivot)
            again = trial._replace(answer=last.answer, guess=threshold, settled=jnp.bool(False))
            end = optax.tree.where(poor, End(bracket.low.point, again), End(threshold, trial))
            return end, poor | fits

        def propose(bracket: Bracket) -> tuple[Array, Array]:
            last = bracket.low.found
            return jnp.where(last.guess < bracket.high.point, last.guess, jnp.nan), last.settled

        zero, info = jnp.zeros_like(whole.top), jnp.finfo(p.dtype)
        deviation, none = rough_deviation(whole), zero - jnp.inf
        everything = _Kept(zero + 1, zero, whole.lowest, none, whole.mean, zero, deviation)
        start, _ = _closed_form(everything, self.radius)
        # The plain moments settle it only if their rounding is not magnified, or lost to underflow.
        plain = (info.tiny**0.5 < whole.mean_square) & (whole.mean_square < jnp.inf)
        plain &= (whole.mean**2 < (1 - _LEAST_VARIANCE) * whole.mean_square) & (self.radius < 1)
        # Far enough down that no denormal number, which a CPU reads as zero, is in the way.
        under = float_below(whole.lowest - info.tiny)
        settled = known | (start.settled & plain)
        start = start._replace(guess=jnp.fmax(start.guess, under), settled=settled)
        ends = Bracket(End(none, start), End(whole.top, start))
        tilt, highest_dropped, divergence = search(probe, propose, ends).low.found.answer
        return tilt, (divergence, highest_dropped)


def _closed_form(kept: _Kept, radius: Array) -> tuple[_Trial, Bool[Array, ""]]:
    """The worst case on these points alone, and whether those dropped were right to go."""
    slope = jnp.sqrt(radius * kept.mass - kept.dropped) / kept.deviation
    offset = 2 * (kept.dropped - slope * kept.remainder) / kept.mass
    divergence = (kept.dropped + (slope * kept.deviation) ** 2) / kept.mass
    tilt = Tilt(2 * slope / kept.mass, kept.pivot, offset)
    depth = kept.remainder - 1 / slope
    # Rounded down, so that it drops no loss that lies less than an ulp above it.
    guess = kept.pivot + depth
    guess = jnp.where(guess - kept.pivot > depth, float_below(guess), guess)
    # The last point dropped may have a ratio of zero, rounded to either side.
    fits = kept.highest_dropped - kept.pivot <= depth + rounding(slope.dtype) / slope
    answer, centre = (
        _Answer(tilt, kept.highest_dropped, divergence),
        kept.pivot + finite(kept.remainder),
    )
    trial = _Trial(answer, guess, guess < kept.lowest, centre, kept.lowest)
    return trial, fits & (slope > 0) & (slope < jnp.inf)


def _above(
    p: Array, loss: Array, threshold: Array, centre: Array, lowest: Array, top: Array
) -> tuple[_Kept, Bool[Array, ""]]:
    """One pass, measured from a guess at the mean and the range. Was the guess too poor?"""
    info, pivot, width = jnp.finfo(p.dtype), jnp.clip(centre, lowest, top), top - lowest
    # In this unit no square overflows, and not even that of the lightest point underflows.
    unit = jnp.maximum(width * 2.0 ** (info.minexp // 3), info.tiny)

    def terms(p: Array, loss: Array) -> tuple[Array, ...]:
        kept, dropped = (p > 0) & (loss > threshold), (p > 0) & (loss <= threshold)
        step = jnp.where(kept, loss - pivot, 0) * (1 / unit)
        masses = jnp.where(kept, p, 0), jnp.where(kept, 0, p)
        ends = jnp.where(kept, loss, jnp.inf), jnp.where(dropped, loss, -jnp.inf)
        return *masses, *ends, p * step, p * step * step

    mass, dropped, lowest, highest, first, second = sweep("sum sum min max sum sum", terms, p, loss)
    mean, square, alike = first / mass, second / mass, lowest == top
    deviation = jnp.where(alike, 0, unit * jnp.sqrt(square - mean**2))
    poor = ~(square - mean**2 >= _LEAST_VARIANCE * square) | (top - lowest < _LEAST_RANGE * width)
    return _Kept(mass, dropped, lowest, highest, pivot, unit * mean, deviation), poor & ~alike
