"""The Kullback-Leibler ball."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxgap._ambiguity.base import as_nominal
from jaxgap._ambiguity.smooth import Problem, SmoothSet, Tilt, newton_in_logs
from jaxgap._core.inputs import as_floats
from jaxgap._core.numerics import log_mass
from jaxgap._core.search import Bracket, End, search
from jaxgap._core.sweep import sweep


class _Trial(NamedTuple):
    pivot: Float[Array, ""]
    offset: Float[Array, ""]
    tilted_mean: Float[Array, ""]
    guess: Float[Array, ""]
    close: Bool[Array, ""]


class KLAmbiguitySet(SmoothSet):
    r"""The distributions with $\sum_i q_i \log(q_i / p_i) \le \text{radius}$.

    The worst case tilts the nominal: $q_i \propto p_i e^{\ell_i / \lambda}$, with $\lambda$ the
    multiplier.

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

    def __init__(self, nominal: Any, radius: Any) -> None:
        self.nominal, self._labels = as_nominal(nominal)
        self.radius = as_floats("radius", radius)

    def _phi(self, ratio: Array) -> Array:
        return ratio * log_mass(ratio) - (ratio - 1)

    def _ratio(self, score: Array, p: Array, found: None) -> Array:
        ceiling = math.log(jnp.finfo(p.dtype).max) / 2
        return jnp.exp(jnp.where(p > 0, score, jnp.minimum(score, ceiling)))

    def _search(self, problem: Problem) -> tuple[Tilt, None]:
        p, loss, radius, whole, known = problem
        top, mean, deviation = whole.top, whole.mean, whole.deviation
        info = jnp.finfo(p.dtype)
        ceiling = math.log(info.max) - 15

        def probe(steepness: Array, bracket: Bracket) -> tuple[End, Array]:
            # Scores round least when measured from where the tilted mass lies.
            centre = jnp.minimum(bracket.latest.found.tilted_mean, top)
            pivot = jnp.where(steepness * (top - centre) < ceiling, centre, top)

            def terms(p: Array, loss: Array) -> tuple[Array, ...]:
                score = jnp.clip(steepness * (loss - pivot), -1000, ceiling)
                mass = p * jnp.exp(score)
                moment = mass * score
                return mass, p * jnp.expm1(score), moment, moment * score, jnp.abs(moment)

            total, surplus, first, second, size = sweep("sum sum sum sum sum", terms, p, loss)
            # A small divergence is the difference of two sums that only `expm1` keeps accurate.
            log_total = jnp.where(total > 0.5, jnp.log1p(surplus), jnp.log(total))
            first, variance = first / total, second / total - (first / total) ** 2
            divergence = first - log_total
            guess = newton_in_logs(steepness, divergence, variance, radius)
            close = jnp.abs(divergence - radius) <= 4 * info.eps * (radius + size / total)
            # A probe far past the root says nothing of where the mass will lie.
            centre = jnp.where(divergence < 2 * radius, pivot + first / steepness, centre)
            trial = _Trial(pivot, -log_total, centre, guess, close)
            return End(steepness, trial), divergence < radius

        def propose(bracket: Bracket) -> tuple[Array, Array]:
            trial = bracket.latest.found
            return trial.guess, trial.close

        zero = jnp.zeros_like(top)
        start = _Trial(mean, zero, mean, jnp.sqrt(2 * radius) / deviation, known)
        ends = Bracket(End(zero, start), End(zero + info.max, start))
        steepness, trial = search(probe, propose, ends).latest
        return Tilt(steepness, trial.pivot, trial.offset), None
