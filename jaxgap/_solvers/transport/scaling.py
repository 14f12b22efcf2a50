"""Scale the rows and columns of a table to given margins, by Newton's method.

Sinkhorn's sweeps take thousands of steps to do this at a small epsilon, and never finish when the
margins force an allowed cell to zero. The margins `a` and `b` each sum to one here.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, DTypeLike, Float

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.loops import cond, while_loop
from jaxgap._core.numerics import divide, finite, highest, log_mass, product
from jaxgap._solvers.assignment.match import real_first
from jaxgap._solvers.refinement import Shift
from jaxgap._solvers.transport.additive import additive_part

MAX_STEPS, _MAX_SWEEPS = 200, 60
# The most that a Newton step moves a potential. It shrinks after the bold steps, since a column too
# light for the line search to notice could otherwise swing by that much for ever.
_REACH, _BOLD_STEPS, _SHRINK = 20.0, 25, 0.95
STEP_LENGTHS = 0.5 ** np.arange(8)
_COOLING = 3.0
# The typical score of the first stage.
_FIRST_DEPTH = 6
_SAMPLED_ROWS = 128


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
    tolerance = margin_tolerance(scores.dtype)

    def step(state: tuple) -> tuple:
        log_kernel, potentials, kernel, _, count = state
        # The first sweeps start from the guess. Later ones correct the columns that are too light
        # for the line search to notice.
        reach = newton_reach(count, a.dtype)
        move = cond(count == 0, lambda: guess, lambda: _newton_move(kernel, a, b, reach))
        move, error = _sweep(kernel, a, b, move, tolerance)
        # A longer move may have raised cells that the kernel had lost to underflow.
        error = jnp.where(jnp.ptp(move) > 2 * _REACH, jnp.inf, error)
        # Absorbing each move keeps the next one small, so the margins can reach full precision.
        log_kernel = log_kernel + move[None] - log_mass(product(kernel, jnp.exp(move)))[:, None]
        return log_kernel, potentials + move, jnp.exp(log_kernel), error, count + 1

    # With a peak of 1 in every row and column, no sum of the kernel underflows.
    scores = jnp.where((a > 0)[:, None] & (b > 0)[None], scores, -jnp.inf)
    scores = scores - finite(scores.max(axis=1, keepdims=True))
    peaks = finite(scores.max(axis=0))
    scores, guess = scores - peaks[None], jnp.maximum(peaks, -_REACH)
    log_shares, potentials, _, error, _ = while_loop(
        lambda state: (state[3] > tolerance) & (state[4] < MAX_STEPS),
        step,
        (scores, -peaks, jnp.exp(scores), jnp.array(jnp.inf, a.dtype), 0),
    )
    return Scaled(log_shares + log_mass(a)[:, None], potentials, error <= tolerance)


def margin_tolerance(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).eps) ** 0.75


def newton_reach(steps: Array, dtype: DTypeLike) -> Float[Array, ""]:
    return _REACH * _SHRINK ** jnp.maximum(steps - _BOLD_STEPS, 0).astype(dtype)


def margin_error(misses: Array, b: Array) -> Array:
    """The worst relative miss of a margin, leaving aside masses near underflow."""
    limits = jnp.finfo(b.dtype)
    return highest(jnp.abs(misses) / (b + limits.tiny / limits.eps**2))


def _sweep(kernel: Array, a: Array, b: Array, move: Array, tolerance: float) -> tuple[Array, Array]:
    """Sinkhorn's sweeps from a move of the potentials, while they gain more than Newton would."""

    def step(state: tuple) -> tuple:
        _, move, last_error, _, count = state
        received = product(divide(a, product(kernel, jnp.exp(move))), kernel)
        following = jnp.clip(log_mass(b) - log_mass(received), -2 * _REACH, 2 * _REACH)
        error = margin_error(received * jnp.exp(move) - b, b)
        going = (count < 2) | ((error < 0.9 * last_error) & (count < _MAX_SWEEPS))
        return move, following, error, going & (error > tolerance), count + 1

    start = move, move, jnp.array(jnp.inf, a.dtype), True, 0
    move, _, error, _, _ = while_loop(lambda state: state[3], step, start)
    return move, error


def _newton_move(shares: Array, a: Array, b: Array, reach: Array) -> Array:
    """A damped Newton step on the column potentials, cut to the length that gains the most."""
    arriving = product(a, shares)
    error = margin_error(arriving - b, b)
    _, move = additive_part(
        a[:, None] * shares,
        jnp.zeros_like(a)[:, None],
        (b - arriving)[:, None],
        damping=jnp.minimum(error, 1) / 1e4,
        tolerance=jnp.clip(error, 1e-3, 0.1),
    )
    moves = jnp.clip(move, -reach, reach) * STEP_LENGTHS.astype(a.dtype)[None]
    gains = product(b, moves) - product(a, log_mass(product(shares, jnp.exp(moves))))
    # Near the answer every gain is lost in rounding, and the full step is the right one.
    return moves[:, jnp.argmax(gains >= gains.max() - 8 * jnp.finfo(a.dtype).eps)]


class _Stage(NamedTuple):
    scaled: Scaled
    duals: Shift
    remaining: Float[Array, ""]
    may_retry: Bool[Array, ""]


def anneal(
    cost: DoubleWord,
    a: Float[Array, " n"],
    b: Float[Array, " m"],
    epsilon: Float[Array, ""],
    start: Callable[[Array, Array, Array], Array] | None = None,
) -> tuple[Scaled, Float[Array, " m"]]:
    """`rescale` of `-cost / epsilon` from anywhere, and the columns' duals.

    The scores are flattened, then sharpened in stages. `start(scores, a, b)` gives column
    potentials for the first, flattest stage.
    """
    eps = jnp.finfo(a.dtype).eps
    cost = cost.where((a > 0)[:, None] & (b > 0)[None] & jnp.isfinite(cost.high), jnp.inf)
    floors = Shift.to_minima(cost)
    depths = floors.reduced(cost) / epsilon

    def stages_for(depth: Array) -> Array:
        return jnp.ceil(jnp.log(jnp.maximum(depth / _FIRST_DEPTH, 1)) / math.log(_COOLING))

    # A geometric mean, without the huge costs that stand for forbidden cells.
    sample = jnp.abs(_some_rows(depths, a > 0))
    counted = sample < 100 / eps
    sizes = jnp.log1p(jnp.where(counted, sample, 0))
    stages = stages_for(jnp.expm1(divide(sizes.sum(), counted.sum(dtype=a.dtype))))
    duals = floors
    if start is not None:
        potentials = start(-depths / _COOLING**stages, a, b) - log_mass(b)
        duals = floors.moved(0.0, epsilon * _COOLING**stages * potentials)

    def stage(now: _Stage) -> _Stage:
        temperature = epsilon * _COOLING**now.remaining
        # The duals are kept in double words, so that huge ones cost the scores no digits.
        slack = now.duals.reduced(cost)
        least = finite(slack.min(axis=1))
        scaled = rescale((least[:, None] - slack) / temperature + log_mass(b)[None], a, b)
        change = scaled.potentials - product(b, scaled.potentials)
        duals = now.duals.moved(least, temperature * change)
        going_on = _Stage(scaled, duals, now.remaining - 1, now.may_retry)

        def start_hotter() -> _Stage:
            """Mass may have to cross a huge cost, which only a stage as hot can find."""
            needed = stages_for(jnp.where(depths < eps**-1.7, depths, 0).max())
            retries = now.may_retry & (needed > stages + 1)
            return _Stage(scaled, floors, jnp.where(retries, needed, -1), jnp.array(False))

        return cond(scaled.converged, lambda: going_on, start_hotter)

    blank = Scaled(depths, b, jnp.array(False))
    first = _Stage(blank, duals, finite(stages), jnp.array(True))
    end = while_loop(lambda now: now.remaining >= 0, stage, first)
    return end.scaled, end.duals.columns.high


def _some_rows(table: Float[Array, "n m"], live: Bool[Array, " n"]) -> Float[Array, "k m"]:
    """An even sample of the live rows."""
    if len(table) <= _SAMPLED_ROWS:
        return table
    wanted = jnp.arange(_SAMPLED_ROWS, dtype="int32") * live.sum(dtype="int32") // _SAMPLED_ROWS
    return table[real_first(live, len(live))[wanted]]
