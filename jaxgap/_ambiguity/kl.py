"""The Kullback-Leibler ball."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from jaxgap._ambiguity.base import as_nominal
from jaxgap._ambiguity.confidence import divergence_radius
from jaxgap._ambiguity.conjugate import ConjugateSet
from jaxgap._ambiguity.extent import Extent
from jaxgap._ambiguity.smooth import Tilt, massless_ceiling, newton_in_logs, rough_deviation
from jaxgap._core.inputs import as_floats
from jaxgap._core.numerics import log_mass
from jaxgap._core.search import Bracket, End, search
from jaxgap._core.sweep import sweep

# Below this score no float has any mass left.
_LEAST_SCORE = -1000
# Room under the largest float for the square of a score, by which a mass is multiplied.
_HEADROOM = 2.0**-22
# A mean score this many times its size at the answer shows that the pivot is far from the mass.
_OFF_CENTRE = 4
# A divergence within this many of its roundings from the radius may lie on either side of it.
_UNSURE = 16


class _Trial(NamedTuple):
    """The tilt at one steepness, and where to look next."""

    pivot: Float[Array, ""]
    offset: Float[Array, ""]
    divergence: Float[Array, ""]
    centre: Float[Array, ""]
    guess: Float[Array, ""]
    close: Bool[Array, ""]


class KLAmbiguitySet(ConjugateSet):
    r"""The distributions with $\sum_i q_i \log(q_i / p_i) \le \text{radius}$.

    The worst case tilts the nominal: $q_i \propto p_i e^{\ell_i / \lambda}$, with $\lambda$ the
    multiplier (Donsker and Varadhan, 1975).

    Attributes:
        nominal: Weights or counts $p$, of shape `(..., n)`. None is uniform.
        radius: The largest divergence, in nats.

    Examples:
        >>> ball = jg.KLAmbiguitySet([1, 1, 1, 1], radius=0.1)
        >>> round(float(ball.worst_case_expectation([0, 1, 2, 5])), 4)
        2.8682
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
        r"""The radius at which the best and worst cases are a confidence interval for a mean.

        It is $\chi^2_{\text{degrees}, \text{level}} / (2 n)$, and holds as the number $n$ of
        independent samples grows (Duchi, Glynn and Namkoong, 2021). Arguments broadcast.

        Args:
            samples: How many observations the nominal was counted from.
            level: The chance that the interval holds the true mean.
            degrees: How many means are to be covered at once. With `k - 1`, a set over `k` points
                holds the true distribution.

        Raises:
            SolveError: If an argument is out of its range.

        Examples:
            >>> round(float(jg.KLAmbiguitySet.confidence_radius(100)), 6)
            0.019207
        """
        return divergence_radius(1.0, samples, level, degrees)

    def _terms(self, p: Array, ratio: Array) -> Array:
        return p * ratio * log_mass(ratio) - p * (ratio - 1)

    def _ratio(self, score: Array, p: Array, loss: Array, found: None) -> Array:
        ceiling = math.log(massless_ceiling(p.dtype))
        return jnp.exp(jnp.where(p > 0, score, jnp.minimum(score, ceiling)))

    def _search(self, p: Array, loss: Array, whole: Extent, known: Array) -> tuple[Tilt, tuple]:
        def probe(steepness: Array, bracket: Bracket) -> tuple[End, Array]:
            centre = bracket.latest.found.centre
            trial, off_centre = _tilted(p, loss, whole, self.radius, steepness, centre)
            point = jnp.where(off_centre, bracket.low.point, steepness)
            return End(point, trial), off_centre | (trial.divergence < self.radius)

        def propose(bracket: Bracket) -> tuple[Array, Array]:
            trial = bracket.latest.found
            return trial.guess, trial.close

        zero, guess = jnp.zeros_like(whole.top), jnp.sqrt(2 * self.radius) / rough_deviation(whole)
        start = _Trial(whole.mean, zero, zero, whole.mean, guess, known)
        ends = Bracket(End(zero, start), End(zero + jnp.finfo(p.dtype).max, start))
        steepness, trial = search(probe, propose, ends).latest
        return Tilt(steepness, trial.pivot, trial.offset), (trial.divergence, None)


def _tilted(
    p: Array, loss: Array, whole: Extent, radius: Array, steepness: Array, centre: Array
) -> tuple[_Trial, Bool[Array, ""]]:
    """Scores round least when measured from the `centre` of the tilted mass. Was it too far off?"""
    info = jnp.finfo(p.dtype)
    ceiling, centre = math.log(info.max / 2), jnp.clip(centre, whole.lowest, whole.top)
    pivot = jnp.where(steepness * (whole.top - centre) < ceiling, centre, whole.top)
    rise = steepness * (whole.top - pivot)
    # Measured from near a very light top, all the mass could underflow. Two bounds show if it can.
    depth = jnp.minimum(-jnp.log(whole.top_mass) - rise, steepness * (pivot - whole.mean))
    lift = jnp.maximum(depth - ceiling / 2, 0)
    shrink = jnp.where(rise > ceiling / 2, _HEADROOM, 1).astype(p.dtype)

    def terms(p: Array, loss: Array) -> tuple[Array, ...]:
        score = jnp.clip(steepness * (loss - pivot) + lift, _LEAST_SCORE, ceiling)
        mass = p * (jnp.exp(score) * shrink)
        moment = mass * score
        return mass, p * jnp.expm1(score), moment, moment * score, jnp.abs(moment)

    total, surplus, *moments = sweep("sum sum sum sum sum", terms, p, loss)
    first, second, size = (moment / total for moment in moments)
    # A small divergence is the difference of two sums that only `expm1` keeps accurate.
    log_total = jnp.where(total > shrink / 2, jnp.log1p(surplus), jnp.log(total / shrink))
    divergence = first - log_total
    guess = newton_in_logs(steepness, divergence, second - first**2, radius)
    miss, noise = jnp.abs(divergence - radius), 4 * info.eps * (radius + size)
    # A probe far past the root says nothing of where the mass will lie.
    near = divergence < 2 * radius + _UNSURE * noise
    moved = jnp.where(near, pivot + (first - lift) / steepness, centre)
    off_centre = (jnp.abs(first) > _OFF_CENTRE * (radius + jnp.sqrt(radius))) & (moved != centre)
    off_centre &= miss <= _UNSURE * noise
    guess, close = jnp.where(off_centre, steepness, guess), (miss <= noise) & ~off_centre
    return _Trial(pivot, lift - log_total, divergence, moved, guess, close), off_centre
