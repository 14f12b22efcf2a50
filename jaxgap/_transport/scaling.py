"""Scale the rows and columns of a table to given margins, by Newton's method.

Sinkhorn's sweeps take thousands of steps to do this at a small epsilon, and never finish when the
margins force an allowed cell to zero. The margins `a` and `b` each sum to one here.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import logsumexp
from jaxtyping import Array, Bool, Float

from jaxgap._loops import while_loop
from jaxgap._transport.additive import additive_part, divide
from jaxgap._transport.costs import product
from jaxgap._transport.observation import Observation

_MAX_STEPS = 200
# The most that one step moves a potential: cells that have underflowed stay negligible within it.
_REACH = 25.0
_STEP_LENGTHS = 0.5 ** np.arange(8)
_COOLING = 3.0


class Scaled(NamedTuple):
    """`log_plan[i, j] = scores[i, j] + u[i] + potentials[j]`, and -inf on cells without mass."""

    log_plan: Float[Array, "n m"]
    potentials: Float[Array, " m"]
    converged: Bool[Array, ""]


def rescale(
    scores: Float[Array, "n m"],
    a: Float[Array, " n"],
    b: Float[Array, " m"],
) -> Scaled:
    """Scale `exp(scores)`, which should be near the answer, until its margins are `a` and `b`."""
    limits = jnp.finfo(scores.dtype)
    tolerance = limits.eps**0.75
    floor = limits.tiny / limits.eps**2

    def measure(log_shares: Array) -> tuple[Array, Array]:
        shares = jnp.exp(log_shares)
        return shares, jnp.max(jnp.abs(product(a, shares) - b) / (b + floor), initial=0)

    def step(state: tuple) -> tuple:
        log_shares, potentials, shares, error, count = state
        move = _newton_move(shares, a, b, error)
        # One Sinkhorn sweep corrects the columns too light for the line search to notice.
        arriving = product(divide(a, product(shares, jnp.exp(move))), shares)
        move = jnp.clip(log_mass(b) - log_mass(arriving), move - _REACH, move + _REACH)
        # Absorbing each move keeps the next one small, so the margins can reach full precision.
        log_shares = log_shares + move[None] - log_mass(product(shares, jnp.exp(move)))[:, None]
        return log_shares, potentials + move, *measure(log_shares), count + 1

    scores = jnp.where((a > 0)[:, None] & (b > 0)[None], scores, -jnp.inf)
    scores = _normalise_rows(scores)
    potentials = log_mass(b) - finite(logsumexp(scores + log_mass(a)[:, None], axis=0))
    log_shares = _normalise_rows(scores + potentials[None])
    log_shares, potentials, _, error, _ = while_loop(
        lambda state: (state[3] > tolerance) & (state[4] < _MAX_STEPS),
        step,
        (log_shares, potentials, *measure(log_shares), 0),
    )
    return Scaled(log_shares + log_mass(a)[:, None], potentials, error <= tolerance)


def _newton_move(shares: Array, a: Array, b: Array, error: Array) -> Array:
    """A damped Newton step on the column potentials, cut to the length that gains the most."""
    shortfall = (b - product(a, shares))[:, None]
    _, move = additive_part(
        a[:, None] * shares,
        jnp.zeros_like(a)[:, None],
        shortfall,
        damping=jnp.minimum(error, 1) / 1e4,
        tolerance=jnp.clip(error, 1e-3, 0.1),
    )
    moves = jnp.clip(move, -_REACH, _REACH) * _STEP_LENGTHS.astype(a.dtype)[None]
    gains = product(b, moves) - product(a, log_mass(product(shares, jnp.exp(moves))))
    # Near the answer every gain is lost in rounding, and the full step is the right one.
    return moves[:, jnp.argmax(gains >= gains.max() - 8 * jnp.finfo(a.dtype).eps)]


def anneal(
    cost: Float[Array, "n m"],
    a: Float[Array, " n"],
    b: Float[Array, " m"],
    epsilon: Float[Array, ""],
    start: Callable[[Array, Array, Array], Array] | None = None,
) -> Scaled:
    """`rescale` of `-cost / epsilon` from anywhere: flatten the scores, then sharpen in stages.

    `start(scores, a, b)` gives column potentials for the first, flattest stage.
    """
    live = (a > 0)[:, None] & (b > 0)[None] & jnp.isfinite(cost)
    cost = jnp.where(live, cost, jnp.inf)
    cost = cost - finite(cost.min(axis=1, keepdims=True))
    column_floors = finite(cost.min(axis=0))
    scores = (column_floors[None] - cost) / epsilon
    # A geometric mean, without the huge costs that stand for forbidden cells.
    counted = scores > -100 / jnp.finfo(a.dtype).eps
    sizes = jnp.log1p(jnp.where(counted, -scores, 0))
    spread = jnp.expm1(divide(sizes.sum(), counted.sum().astype(a.dtype)))
    stages = jnp.ceil(jnp.log(jnp.maximum(spread / 6, 1)) / math.log(_COOLING))
    potentials = log_mass(b) if start is None else start(scores / _COOLING**stages, a, b)

    def stage(state: tuple[Scaled, Array]) -> tuple[Scaled, Array]:
        last, remaining = state
        flattened = scores / _COOLING**remaining
        # The duals change little between stages, and the potentials are duals over a temperature.
        duals = last.potentials - log_mass(b)
        guess = (duals - product(b, duals)) * jnp.where(remaining < stages, _COOLING, 1)
        guess = guess + log_mass(b)
        # Potentials that meet in a row are close, so their differences keep the scores' digits.
        best = guess[jnp.argmax(flattened + guess[None], axis=1)]
        scaled = rescale(flattened + (guess[None] - best[:, None]), a, b)
        return scaled._replace(potentials=guess + scaled.potentials), remaining - 1

    scaled, _ = while_loop(
        lambda state: state[0].converged & (state[1] >= 0),
        stage,
        (Scaled(scores, potentials, jnp.isfinite(stages)), stages),
    )
    return scaled._replace(potentials=scaled.potentials + column_floors / epsilon)


def chance_plan(observed: Observation) -> Float[Array, "n m"]:
    """The plan of greatest entropy with the margins of one observation, summing to one."""
    a, b = (divide(margin, margin.sum()) for margin in lax.stop_gradient(observed.margins()))
    if observed.allowed is None:
        return a[:, None] * b[None]
    scores = jnp.where(observed.allowed, log_mass(a)[:, None] + log_mass(b)[None], -jnp.inf)
    return jnp.exp(rescale(scores, a, b).log_plan)


def finite(values: Array) -> Array:
    """Zero in place of infinities and NaN."""
    return jnp.where(jnp.isfinite(values), values, 0)


def log_mass(mass: Array) -> Array:
    """The logarithm, and zero where there is no mass."""
    return jnp.log(jnp.where(mass > 0, mass, 1))


def _normalise_rows(scores: Array) -> Array:
    # Two subtractions, since a large peak would swallow the digits of the logarithm.
    scores = scores - finite(scores.max(axis=1, keepdims=True))
    return scores - log_mass(jnp.exp(scores).sum(axis=1, keepdims=True))
