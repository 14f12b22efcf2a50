"""The ball of any phi-divergence, from phi alone.

Three searches nest: each ratio for its score, the offset that makes the mass one, and the steepness
that spends the radius. Where phi has a straight piece the last two meet a jump, and mix its sides.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgap._ambiguity.base import Losses, Solution, as_nominal, held
from jaxgap._ambiguity.inverse_slope import invert_slope
from jaxgap._ambiguity.smooth import Problem, SmoothSet, Tilt, newton_in_logs
from jaxgap._core.inputs import as_floats
from jaxgap._core.numerics import divide
from jaxgap._core.search import Bracket, End, search
from jaxgap._core.status import Check, Status
from jaxgap._core.sweep import sweep
from jaxgap._costs.costs import as_callable

_OVERFLOWS = (
    "`phi` or its slope stops being finite at {ratio:.4g}, where the worst case would go further. "
    "If it overflows, write it stably (`logaddexp`, say) or use float64."
)


class _Trial(NamedTuple):
    """Ratios, by how much they break a constraint, and the next point to try."""

    ratio: Float[Array, " n"]
    offset: Float[Array, ""]
    excess: Float[Array, ""]
    guess: Float[Array, ""]
    close: Bool[Array, ""]


class PhiAmbiguitySet(SmoothSet):
    r"""The distributions with $\sum_i p_i \phi(q_i / p_i) \le \text{radius}$.

    Mass stays on the nominal's support. The set needs no conjugate, and pays for that in time:
    prefer a named set where there is one.

    Attributes:
        nominal: Weights or counts $p$, of shape `(..., n)`. None is uniform.
        radius: The largest divergence.
        phi: A convex JAX function of one positive number, with $\phi(1) = 0$. It may have kinks and
            be `inf` away from 1. Second derivatives are NaN where a ratio lies on a straight piece.

    Examples:
        >>> hellinger = jg.PhiAmbiguitySet([1, 1, 1, 1], 0.1, phi=lambda t: (jnp.sqrt(t) - 1) ** 2)
        >>> round(float(hellinger.worst_case_expectation([0, 1, 2, 5])), 2)
        3.26
    """

    nominal: Float[Array, "*batch n"] | None
    radius: Float[Array, "*batch"]
    phi: Callable[[Array], Array]

    def __init__(self, nominal: Any, radius: Any, phi: Callable[[Array], Array]) -> None:
        if not callable(phi):
            raise TypeError(f"`phi` must be a function of one number, not {phi!r}.")
        self.nominal, self._labels = as_nominal(nominal)
        self.radius = as_floats("radius", radius)
        self.phi = as_callable("phi", phi)

    def _checked(self) -> tuple[Self, list[Check]]:
        ball, checks = super()._checked()
        grid = 2.0 ** jnp.arange(-6, 7, dtype=self.radius.dtype)
        values = jax.vmap(self._levelled)(grid)
        at_one = self.phi(grid[6])
        # On a doubling grid, a point lies a third of the way between its neighbours.
        chords = (2 * values[:-2] + values[2:]) / 3
        bent = jnp.isnan(values).any() | jnp.any(values[1:-1] > chords + 1e-4 * (1 + abs(chords)))
        # Where phi is flat around 1, even a radius of zero leaves room to move.
        near_one = 1 + jnp.array([-1, 1], grid.dtype) / 4096
        roomy = (ball.radius == 0) & jnp.all(jax.vmap(jax.grad(self._levelled))(near_one) == 0)
        least = jnp.where(roomy, jnp.finfo(grid.dtype).eps ** 2, 0)
        ball = ball._replace(radius=ball.radius + least)
        not_zero = "`phi(1)` is {at_one:g}, but must be 0."
        return ball, [
            *checks,
            Check(~(jnp.abs(at_one) <= 1e-6), Status.INVALID_INPUT, not_zero, {"at_one": at_one}),
            Check(bent, Status.INVALID_INPUT, "`phi` must be convex, and not NaN, above zero."),
        ]

    def _maximise(self, p: Array, losses: Losses) -> Solution:
        found = super()._maximise(p, losses)
        # An overflow stops a ratio as a wall would, but leaves no finite slope behind it.
        ratio = lax.stop_gradient(divide(found.distribution, p).max()) * (1 + 1e-5)
        value, slope = jax.value_and_grad(held(self).phi)(ratio)
        overflows = ~jnp.isfinite(value) & ~jnp.isfinite(slope)
        check = Check(overflows, Status.INVALID_INPUT, _OVERFLOWS, {"ratio": ratio})
        return found._replace(checks=(check,))

    def _levelled(self, ratio: Float[Array, ""]) -> Float[Array, ""]:
        """phi less its tangent at 1, which changes no divergence."""
        value, slope = jax.value_and_grad(self.phi)(jnp.ones_like(ratio))
        return (self.phi(ratio) - value - slope * (ratio - 1)).astype(ratio.dtype)

    def _phi(self, ratio: Array) -> Array:
        at_zero = self._levelled(jnp.asarray(4 * jnp.finfo(ratio.dtype).tiny, ratio.dtype))
        at_zero = jnp.minimum(at_zero, jnp.finfo(ratio.dtype).max)
        return jnp.where(
            ratio > 0, jax.vmap(self._levelled)(jnp.where(ratio > 0, ratio, 1)), at_zero
        )

    def _ratio(self, score: Array, p: Array, found: Array) -> Array:
        # A ratio at a bound or a kink stays put. One on a straight piece has a NaN derivative.
        inside = _inside(p, found)
        free = inside & lax.stop_gradient(jax.vmap(self._is_smooth)(jnp.where(inside, found, 1)))

        def mismatch(ratio: Array) -> Array:
            slope = jax.vmap(jax.grad(self._levelled))(jnp.where(free, ratio, 1))
            return jnp.where(free, slope - score, ratio - found)

        return lax.custom_root(
            mismatch, found, lambda _, root: root, lambda linear, y: y / linear(jnp.ones_like(y))
        )

    def _is_smooth(self, ratio: Float[Array, ""]) -> Bool[Array, ""]:
        eps, slope = jnp.finfo(ratio.dtype).eps, jax.grad(self._levelled)
        below, above = ratio * (1 - 8 * eps), ratio * (1 + 8 * eps)
        scale = jnp.abs(slope(ratio)) + ratio * jax.grad(slope)(ratio)
        defined = jnp.isfinite(self._levelled(below) + self._levelled(above))
        return defined & (slope(above) - slope(below) <= jnp.sqrt(eps) * scale)

    def _give(self, p: Array, ratio: Array) -> Array:
        """The slope of each ratio in its score: zero at a bound, or at a kink at 1."""
        inside = _inside(p, ratio) & ((ratio != 1) | self._is_smooth(jnp.ones((), p.dtype)))
        curvature = jax.vmap(jax.grad(jax.grad(self._levelled)))(jnp.where(inside, ratio, 1))
        return jnp.where(inside & (curvature > 0), 1 / curvature, 0)

    def _normalise(self, p: Array, score: Array, top_mass: Array, guess: Array) -> _Trial:
        """The ratios for `score + offset`, with the offset that makes their mass one.

        The highest score is zero. The mass may have a pole in the offset, but is nearly straight in
        the ratio of that score, so that is where Newton's steps are taken.
        """
        slope, one = jax.grad(self._levelled), jnp.ones_like(guess)
        tangent = jnp.abs(jax.grad(self.phi)(one))

        def probe(offset: Array, _: Bracket) -> tuple[End, Array]:
            ratio = invert_slope(self._levelled, score + offset, _ceiling(p), tangent)
            terms = p * ratio, p * self._give(p, ratio), jnp.where((score == 0) & (p > 0), ratio, 0)
            mass, give, top = sweep("sum sum max", lambda *terms: terms, *terms)
            curvature, straight = jax.grad(slope)(top), (1 - mass) / give
            moved = jnp.clip(top + straight / curvature, 1, 1 / top_mass)
            curved = (curvature > 0) & (jnp.abs(moved - top) > top / 1024)
            guess = jnp.where(curved, slope(moved), offset + straight)
            close = jnp.abs(mass - 1) <= 4 * jnp.finfo(p.dtype).eps
            return End(offset, _Trial(ratio, offset, mass - 1, guess, close)), mass < 1

        def end(offset: Array, ratio: Array) -> End:
            return End(
                offset, _Trial(ratio, offset, jnp.sum(p * ratio) - 1, guess, jnp.bool(False))
            )

        guess = jnp.fmin(guess, slope(1 / top_mass))
        far = jnp.full_like(guess, jnp.finfo(p.dtype).max)
        return _solve(probe, end(-far, jnp.zeros_like(p)), end(far, _ceiling(p)))[1]

    def _search(self, problem: Problem) -> tuple[Tilt, Array]:
        p, loss, radius, whole, known = problem
        top, mean, deviation = whole.top, whole.mean, whole.deviation
        info = jnp.finfo(p.dtype)

        def probe(steepness: Array, _: Bracket) -> tuple[End, Array]:
            score, offset = steepness * (loss - top), steepness * (top - mean)
            ratio, offset, *_rest = self._normalise(p, score, whole.top_mass, offset)
            divergence, give = jnp.sum(p * self._phi(ratio)), p * self._give(p, ratio)
            score = jnp.where(give > 0, score, 0)
            slope = jnp.sum(give * (score - jnp.sum(give * score) / give.sum()) ** 2)
            guess = newton_in_logs(steepness, divergence, slope, radius)
            close = jnp.abs(divergence - radius) <= 4 * info.eps * (radius + jnp.sqrt(radius))
            trial = _Trial(ratio, offset, divergence - radius, guess, close)
            return End(steepness, trial), divergence < radius

        def end(steepness: Array, ratio: Array) -> End:
            excess = jnp.sum(p * self._phi(ratio)) - radius
            return End(steepness, _Trial(ratio, zero, excess, jnp.sqrt(radius) / deviation, known))

        zero, at_top = jnp.zeros_like(top), (loss == top).astype(p.dtype)
        ends = end(zero, jnp.ones_like(p)), end(zero + info.max, at_top / jnp.sum(p * at_top))
        steepness, trial = _solve(probe, *ends)
        return Tilt(steepness, top, trial.offset), trial.ratio


def _ceiling(p: Array) -> Array:
    """A ratio that no distribution comes near."""
    return 4 / jnp.where(p > 0, p, jnp.finfo(p.dtype).tiny ** 0.25)


def _inside(p: Array, ratio: Array) -> Array:
    return (ratio > 0) & (ratio < _ceiling(p) / 2)


def _solve(probe: Callable, low: End, high: End) -> End:
    """The root, whose ratios mix those of the two ends if no trial came close."""
    bracket = search(probe, lambda ends: ends.latest.found[-2:], Bracket(low, high))
    under, over, (point, trial) = bracket.low.found, bracket.high.found, bracket.latest
    share = under.excess / (under.excess - over.excess)
    mixed = under.ratio + jnp.where(share > 0, share, 0) * (over.ratio - under.ratio)
    return End(point, trial._replace(ratio=jnp.where(trial.close, trial.ratio, mixed)))
