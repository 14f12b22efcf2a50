"""The Kullback-Leibler ball."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxgap._ambiguity.base import as_nominal
from jaxgap._ambiguity.search import Bracket, End, search
from jaxgap._ambiguity.smooth import Problem, SmoothSet, Tilt, newton_in_logs
from jaxgap._inputs import as_floats
from jaxgap._sweep import sweep

# Scores are measured from the mean loss while the highest stays under this, far from overflow.
_HIGHEST_SCORE = 20


class _Trial(NamedTuple):
    pivot: Float[Array, ""]
    offset: Float[Array, ""]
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
        self.nominal, self.radius = as_nominal(nominal), as_floats("radius", radius)

    def _phi(self, ratio: Array) -> Array:
        return ratio * jnp.log(jnp.where(ratio > 0, ratio, 1)) - (ratio - 1)

    def _ratio(self, score: Array, p: Array, found: None) -> Array:
        ceiling = math.log(jnp.finfo(p.dtype).max) / 2
        return jnp.exp(jnp.where(p > 0, score, jnp.minimum(score, ceiling)))

    def _search(self, problem: Problem) -> tuple[Tilt, None]:
        p, loss, radius, whole, known = problem
        top, mean, deviation = whole.top, whole.mean, whole.deviation
        info = jnp.finfo(p.dtype)

        def probe(steepness: Array, _: Bracket) -> tuple[End, Array]:
            # A small divergence is the difference of two sums that only `expm1` keeps accurate.
            gentle = steepness * (top - mean) < _HIGHEST_SCORE
            pivot = jnp.where(gentle, mean, top)

            def terms(p: Array, loss: Array) -> tuple[Array, Array, Array]:
                score = jnp.clip(steepness * (loss - pivot), -1000, _HIGHEST_SCORE)
                weighted = p * jnp.exp(score) * score
                mass = p * jnp.where(gentle, jnp.expm1(score), jnp.exp(score))
                return mass, weighted, weighted * score

            total, *moments = sweep("sum sum sum", terms, p, loss)
            log_total = jnp.where(gentle, jnp.log1p(total), jnp.log(total))
            first, second = (moment / (total + gentle) for moment in moments)
            divergence = first - log_total
            guess = newton_in_logs(steepness, divergence, second - first**2, radius)
            close = jnp.abs(divergence - radius) <= 4 * info.eps * (radius + jnp.sqrt(second))
            return End(steepness, _Trial(pivot, -log_total, guess, close)), divergence < radius

        def propose(bracket: Bracket) -> tuple[Array, Array]:
            trial = bracket.latest.found
            return trial.guess, trial.close

        zero = jnp.zeros_like(top)
        start = _Trial(mean, zero, jnp.sqrt(2 * radius) / deviation, known)
        ends = Bracket(End(zero, start), End(zero + info.max, start))
        steepness, trial = search(probe, propose, ends).latest
        return Tilt(steepness, trial.pivot, trial.offset), None
