"""The chi-square ball."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgap._ambiguity.base import as_nominal
from jaxgap._ambiguity.smooth import Problem, SmoothSet, Summary, Tilt, summarise
from jaxgap._core.inputs import as_floats
from jaxgap._core.search import Bracket, End, search


class ChiSquareAmbiguitySet(SmoothSet):
    r"""The distributions with $\sum_i (q_i - p_i)^2 / p_i \le \text{radius}$.

    While no point loses all its mass, the worst case is the mean loss plus
    $\sqrt{\text{radius}}$ standard deviations.

    Attributes:
        nominal: Weights or counts $p$, of shape `(..., n)`. None is uniform.
        radius: The largest divergence.

    Examples:
        >>> float(jg.ChiSquareAmbiguitySet([1, 1], radius=0.25).worst_case_expectation([0, 2]))
        1.5
    """

    nominal: Float[Array, "*batch n"] | None
    radius: Float[Array, "*batch"]

    def __init__(self, nominal: Any, radius: Any) -> None:
        self.nominal, self._labels = as_nominal(nominal)
        self.radius = as_floats("radius", radius)

    def _phi(self, ratio: Array) -> Array:
        return (ratio - 1) ** 2

    def _ratio(self, score: Array, p: Array, found: None) -> Array:
        ceiling = jnp.sqrt(jnp.finfo(p.dtype).max) / 2
        return jnp.where(score > -2, 1 + jnp.minimum(score, ceiling) / 2, 0)

    def _search(self, problem: Problem) -> tuple[Tilt, None]:
        """Find the loss at which the ratio reaches zero.

        On the points above a trial threshold the problem has a closed form. Its own threshold never
        passes the true one, so following it drops points until none is left to drop.
        """
        p, loss, radius, whole, known = problem

        def solve(threshold: Array, kept: Summary) -> tuple[End, Array]:
            slope = jnp.sqrt(radius * kept.mass - kept.dropped) / kept.deviation
            offset = 2 * (kept.dropped - slope * kept.remainder) / kept.mass
            guess = kept.mean + (kept.remainder - 1 / slope)
            trial = Tilt(2 * slope / kept.mass, kept.mean, offset), guess, guess < kept.lowest
            # At the answer the guess repeats the threshold, and may round to either side of it.
            rounding = 16 * jnp.finfo(p.dtype).eps / slope
            return End(threshold, trial), (guess >= threshold - rounding) & (slope < jnp.inf)

        def probe(threshold: Array, _: Bracket) -> tuple[End, Array]:
            return solve(threshold, summarise(p, loss, threshold))

        def propose(bracket: Bracket) -> tuple[Array, Array]:
            _, guess, none_to_drop = bracket.low.found
            return guess, known | none_to_drop

        low, _ = solve(jnp.full_like(radius, -jnp.inf), whole)
        return search(probe, propose, Bracket(low, End(whole.top, low.found))).low.found[0], None
