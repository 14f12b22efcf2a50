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
from jaxgap._core.envelope import Motion
from jaxgap._core.numerics import log_mass
from jaxgap._core.slopes import slope_only
from jaxgap._core.status import Status
from jaxgap._solvers.assignment.match import match
from jaxgap._solvers.transport.entropic import entropic_plan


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


class ReadyMade(NamedTuple):
    """A sum of elementwise `terms` on the simplex (one axis) or the assignment polytope (two)."""

    terms: Callable[[Array], Array]
    argmax: Callable[[Array], Array]
    axes: int
    smooth: bool
    # The best regularised score in closed form, for scores whose highest is zero.
    conjugate: Callable[[Array], Array] | None = None


def _negative_entropy(z: Array) -> Array:
    return z * log_mass(z)


def _best_class(scores: Float[Array, " k"]) -> Float[Array, " k"]:
    return jax.nn.one_hot(scores.argmax(), len(scores), dtype=scores.dtype)


def _top_score(scores: Float[Array, " k"]) -> Float[Array, ""]:
    return slope_only(scores.max())


def _log_sum_exp(scores: Float[Array, " k"]) -> Float[Array, ""]:
    # Fused into the sum, the exponential is four times slower on a CPU.
    return jnp.log(lax.optimization_barrier(jnp.exp(scores)).sum())


def _sparsemax(scores: Float[Array, " k"]) -> Float[Array, " k"]:
    # The top score is zero here. Any below -1 gets no mass, and -inf would spoil the projection.
    return optax.projections.projection_simplex(jnp.maximum(scores, -2))  # pyright: ignore[reportReturnType]


def _best_assignment(scores: Float[Array, "n n"]) -> Float[Array, "n n"]:
    found = match(DoubleWord(-scores))
    permutation = jax.nn.one_hot(found.columns, len(scores), dtype=scores.dtype)
    return jnp.where(found.status == Status.OK, permutation, jnp.nan)


def _soft_assignment(scores: Float[Array, "n n"]) -> Float[Array, "n n"]:
    uniform = jnp.full(len(scores), 1 / len(scores), scores.dtype)
    found = entropic_plan(DoubleWord(-scores), uniform, uniform, jnp.ones((), scores.dtype))
    return jnp.where(found.converged, len(scores) * found.plan(uniform, uniform), jnp.nan)


READY_MADE = {
    "perceptron": ReadyMade(
        jnp.zeros_like, _best_class, axes=1, smooth=False, conjugate=_top_score
    ),
    "logistic": ReadyMade(
        _negative_entropy, jax.nn.softmax, axes=1, smooth=True, conjugate=_log_sum_exp
    ),
    "sparsemax": ReadyMade(lambda z: z * z / 2, _sparsemax, axes=1, smooth=True),
    "assignment": ReadyMade(jnp.zeros_like, _best_assignment, axes=2, smooth=False),
    "entropic_assignment": ReadyMade(_negative_entropy, _soft_assignment, axes=2, smooth=True),
}
