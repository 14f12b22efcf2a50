"""Phi-divergence balls whose ratios are a known function of their scores."""

import abc
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, PyTree

from jaxgap._ambiguity.duality import with_slopes_of
from jaxgap._ambiguity.extent import Extent
from jaxgap._ambiguity.smooth import Audit, Optimum, SmoothSet, Tilt, scores


class ConjugateSet(SmoothSet):
    """Its search finds a pair: the divergence at the final tilt, and what `_ratio` needs."""

    @abc.abstractmethod
    def _ratio(self, score: Array, p: Array, loss: Array, found: PyTree) -> Array:
        """The slope of phi's conjugate."""

    def _optimum(self, p: Array, loss: Array, tilt: Tilt, found: tuple, known: Array) -> Optimum:
        arguments = self, p, loss, tilt, found[1], known
        zero = jnp.zeros_like(tilt.offset)
        return with_slopes_of(_follow, arguments, _changed(*arguments, (zero, zero)))

    def _audit(self, p: Array, loss: Array, best: Optimum, whole: Extent, found: tuple) -> Audit:
        # Each faint point is worth at most what the one with the highest loss is.
        lead, tiny = whole.faint_top - best.level, jnp.full((), jnp.finfo(p.dtype).tiny, p.dtype)
        mass = tiny * self._ratio(lead / best.multiplier, tiny, whole.faint_top, found[1])
        size = jnp.abs(best.level) + best.multiplier * (self.radius + jnp.sqrt(self.radius))
        return Audit(found[0], size, jnp.where(lead > 0, mass * lead, 0) * len(p))


def _changed(
    ball: ConjugateSet,
    p: Array,
    loss: Array,
    tilt: Tilt,
    found: PyTree,
    known: Array,
    change: tuple,
) -> Optimum:
    stretch, shift = change
    multiplier = 1 / jnp.where(known, 1, tilt.steepness * (1 + stretch))
    ratio = ball._ratio(scores(loss, tilt, stretch, shift), p, loss, found)
    return Optimum(ratio, multiplier, tilt.pivot - multiplier * (tilt.offset + shift))


def _follow(
    ball: ConjugateSet, p: Array, loss: Array, tilt: Tilt, found: PyTree, known: Array
) -> Optimum:
    """The optimum as the root of the two constraints, by the implicit function theorem."""

    def excess(change: tuple[Array, Array]) -> tuple[Array, Array]:
        score = scores(loss, tilt, *change)
        ratio = ball._ratio(score, p, loss, found)
        # Each phi is taken per unit of its own mass, since it may overflow at a light point.
        fixed_p, fixed_ratio = lax.stop_gradient((jnp.where(p > 0, p, 1), ratio))
        spent = _sloped(ball._terms(fixed_p, fixed_ratio), fixed_p * ratio, score)
        misses = jnp.sum(p / fixed_p * spent) - ball.radius, jnp.sum(p * ratio) - 1
        return optax.tree.where(known, change, misses)

    zero = jnp.zeros_like(tilt.offset)
    change = lax.custom_root(excess, (zero, zero), lambda _, root: root, _solve_pair)
    return _changed(ball, p, loss, tilt, found, known, change)


@jax.custom_jvp
def _sloped(spent: Array, mass: Array, score: Array) -> Array:
    """`spent`, whose slope in the mass is read from the score: a ratio near 1 rounds it away."""
    return spent


@_sloped.defjvp
def _slope_is_score(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _sloped(*primals), primals[2] * tangents[1]


def _solve_pair(linear: Callable, target: tuple[Array, Array]) -> tuple[Array, Array]:
    one, zero = jax.tree.map(lambda fill: jnp.full_like(target[0], fill), (1, 0))
    (a, c), (b, d) = linear((one, zero)), linear((zero, one))
    determinant = a * d - b * c
    first, second = d * target[0] - b * target[1], a * target[1] - c * target[0]
    return first / determinant, second / determinant
