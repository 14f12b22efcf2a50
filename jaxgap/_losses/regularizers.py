"""Regularisers for Fenchel-Young losses: the caller's own, and ready-made ones."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.envelope import Motion, envelope
from jaxgap._core.numerics import finite, highest, log_mass
from jaxgap._core.slopes import slope_only
from jaxgap._core.status import Status
from jaxgap._core.ties import settle, win_ties, without_sentinels
from jaxgap._solvers.assignment.match import match
from jaxgap._solvers.assignment.partial import match_partly
from jaxgap._solvers.layouts.grid import Grid
from jaxgap._solvers.prices import Prices
from jaxgap._solvers.transport.cells import Table


class Regularizer(eqx.Module):
    r"""A regulariser $\Omega$ for `fenchel_young_loss`, given by its value and its argmax.

    Attributes:
        value: `value(z)`, the scalar $\Omega(z)$ of a feasible `z`.
        argmax: `argmax(scores)`, the feasible `z` with the greatest `energy(scores, z) - value(z)`.
        energy: `energy(scores, z)`, a scalar. The default is the inner product. With an energy the
            scores may be any pytree, and the loss is convex in them if the energy is affine.
        motion: How the argmax moves, for second derivatives, as in `make_optimal_value`.

    Examples:
        >>> squared = jg.Regularizer(lambda z: z @ z / 2, argmax=lambda scores: scores)
        >>> float(jg.fenchel_young_loss([3, 0], [1, 0], squared))
        2.0
    """

    value: Callable[[Any], Any]
    argmax: Callable[[Any], Any]
    energy: Callable[[Any, Any], Any] | None = None
    motion: Motion = eqx.field(static=True, default="unknown", kw_only=True)


class Scores(NamedTuple):
    given: Array
    # The highest in each line is zero, which changes no loss and suits float32.
    centred: Array
    # Whether the last row and column are the border, which takes what is left unmatched.
    bordered: bool = False


class ReadyMade(NamedTuple):
    """A loss on the simplex (one axis) or the assignment polytope (two). NaN is a failed solve."""

    loss: Callable[[Scores, Array], Float[Array, ""]]
    axes: int
    smooth: bool
    # The best regularised score in closed form, for scores whose highest is zero. NaN spoils it.
    conjugate: Callable[[Array], Array] | None = None


def _on_simplex(
    penalty: Callable[[Array], Array],
    argmax: Callable[[Array], Array],
    smooth: bool,
    conjugate: Callable[[Array], Array] | None = None,
) -> ReadyMade:
    """The regulariser is the sum of an elementwise `penalty`."""

    def loss(scores: Scores, observed: Array) -> Array:
        def gap(z: Array) -> Array:
            terms = finite(scores.centred) * (z - observed)
            total = jnp.sum(terms + (penalty(observed) - penalty(z)))
            return settle(total, jnp.abs(terms).sum(), smooth)

        motion = "differentiable" if smooth else "constant"
        return envelope(gap, lambda: argmax(scores.centred), motion)[0]

    return ReadyMade(loss, 1, smooth, conjugate)


def _negative_entropy(z: Array) -> Array:
    return z * log_mass(z)


def _best_class(scores: Float[Array, " k"]) -> Float[Array, " k"]:
    return jax.nn.one_hot(scores.argmax(), len(scores), dtype=scores.dtype)


def _top_score(scores: Float[Array, " k"]) -> Float[Array, ""]:
    return slope_only(scores.max()) + highest(lax.stop_gradient(scores))


def _log_sum_exp(scores: Float[Array, " k"]) -> Float[Array, ""]:
    return jnp.log(jnp.exp(scores).sum())


def _sparsemax(scores: Float[Array, " k"]) -> Float[Array, " k"]:
    # The top score is zero here. Any below -1 gets no mass, and -inf would spoil the projection.
    return optax.projections.projection_simplex(jnp.maximum(scores, -2))


def _best_matching(scores: Scores) -> Float[Array, "n m"]:
    cost = -scores.given
    if scores.bordered:
        prices = Prices(DoubleWord(cost[:-1, -1]), DoubleWord(cost[-1, :-1]))
        found = match_partly(DoubleWord(cost[:-1, :-1]), prices)
    else:
        found = match(DoubleWord(cost))
    pairs = jax.nn.one_hot(found.columns, found.column_duals.size, dtype=cost.dtype)
    best = Table(pairs.shape).with_remainders(pairs, 1, 1) if scores.bordered else pairs
    return jnp.where(found.status == Status.OK, best, jnp.nan)


def _assignment_loss(scores: Scores, observed: Float[Array, "n m"]) -> Float[Array, ""]:
    def gap(z: Array) -> Array:
        given, centred = finite(scores.given), finite(scores.centred)
        moves = jnp.maximum(jnp.stack([z - observed, observed - z]), 0)
        # Centring on a sentinel that both must cross would round the other scores away.
        earned, crossed = without_sentinels(jnp.sum(moves * lax.stop_gradient(given)[None], 2))
        terms = centred * (z - observed)
        total = jnp.where(
            crossed, jnp.sum(earned[0] - earned[1]) + slope_only(terms.sum()), terms.sum()
        )
        return settle(total, jnp.where(crossed, jnp.abs(earned).sum(), jnp.abs(terms).sum()))

    return envelope(gap, lambda: _best_matching(scores), "constant")[0]


def _entropic_assignment_loss(scores: Scores, observed: Float[Array, "n m"]) -> Float[Array, ""]:
    size = sum(observed.shape) - 2 if scores.bordered else len(observed)
    epsilon = jnp.ones((), observed.dtype)
    gap, converged = Grid(observed.shape).gap(-scores.given, observed / size, epsilon)
    return win_ties(jnp.where(converged, size * gap, jnp.nan), 0 * epsilon, smooth=True)


READY_MADE = {
    "perceptron": _on_simplex(jnp.zeros_like, _best_class, False, _top_score),
    "logistic": _on_simplex(_negative_entropy, jax.nn.softmax, True, _log_sum_exp),
    "sparsemax": _on_simplex(lambda z: z * z / 2, _sparsemax, True),
    "assignment": ReadyMade(_assignment_loss, axes=2, smooth=False),
    "entropic_assignment": ReadyMade(_entropic_assignment_loss, axes=2, smooth=True),
}
