"""One problem from start to finish: which duals to start from, and whether to trust them.

The search is exact from any duals on a square problem. The attempts, up to the first success:

1. quick: the caller's duals or the column minima, given up if the problem proves hard;
2. thorough: an auction's duals, or for a small problem centred minima;
3. centred: for a large problem, the last attempt's duals less their mean, since one long path
   lowers nearly all of them alike;
4. safe: zero duals, which never cost digits.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgap._core.loops import fold_range, while_loop
from jaxgap._core.status import Status
from jaxgap._solvers.assignment.problem import INT, NONE, Problem, Solutions, is_squarish
from jaxgap._solvers.assignment.search import matched_costs, shortest_paths
from jaxgap._solvers.assignment.starts import Duals, auction, centred_minima, column_minima

QUICK, THOROUGH, CENTRED, SAFE, DONE = (INT(stage) for stage in range(5))

# Duals this many times the matched costs would round away the digits that decide the matching.
DUAL_LIMIT = 32
# Below the first size a quick attempt saves nothing; below the second an auction does not pay.
QUICK_ROWS, AUCTION_ROWS = 32, 100


class Method(NamedTuple):
    """The parts of a solve. Each takes the problem first."""

    column_minima: Callable = column_minima
    auction: Callable = auction
    centred_minima: Callable = centred_minima
    search: Callable = shortest_paths
    matched_costs: Callable = matched_costs
    # In place of `auction`: duals with owners for most columns, which `search` then takes too.
    seating: Callable | None = None


ROW_BY_ROW = Method()


def dual_limit(rows: int) -> int:
    """`DUAL_LIMIT`, raised for a large matching.

    Between large, similar clouds even the best duals dwarf the matched costs, and a second solve
    from zero would take ten times as long to reach the same ones.
    """
    return max(DUAL_LIMIT, rows // 64)


def solve(problem: Problem, method: Method = ROW_BY_ROW) -> Solutions:
    total = problem.lanes.total
    rows, columns, is_real = problem.rows, problem.columns, problem.is_real
    zeros, nobody = problem.full(0), problem.full(NONE)
    square, squarish = rows == columns, is_squarish(rows, columns)
    limit = problem.real(dual_limit(problem.shape[0]))
    auctions = problem.shape[0] >= AUCTION_ROWS
    improvable = squarish if auctions else square

    def centred(duals: Duals) -> Duals:
        mean = total(jnp.where(is_real, duals, zeros)) / problem.real(columns)
        # Rounded to the spacing of the costs, whose level the mean carries, to keep slacks exact.
        level = 2 * jnp.abs(mean)
        return jnp.where(is_real, ((duals - mean) + level) - level, zeros)

    def improve(_: Array, duals: Duals) -> Duals:
        if auctions:
            return method.auction(problem, duals)
        return centred(method.centred_minima(problem))

    given, warm = zeros, False
    if problem.init is not None and squarish is not False:
        given = centred(problem.init)
        warm = squarish & (total(jnp.abs(given)) < np.inf)

    def attempt(state: tuple) -> tuple:
        stage, _, last_duals, *_ = state
        quick, thorough = stage == QUICK, stage == THOROUGH
        shifted = thorough | (stage == CENTRED)
        from_minima = square & ((quick & (warm == 0)) | (thorough & auctions))
        duals = method.column_minima(problem, jnp.where(from_minima, INT(0) + rows, INT(0)))
        duals = problem.choose(quick & warm, given, duals)
        seats = []
        if method.seating is not None:
            seat = partial(method.seating, problem)
            duals, *seats = fold_range(
                thorough.astype(INT), lambda _, x: seat(x[0]), (duals, nobody)
            )
        elif improvable is not False:
            # A loop of one turn or none, since every back end takes loops.
            duals = fold_range(thorough.astype(INT), improve, duals)
        if improvable is not False and auctions:
            duals = problem.choose(stage == CENTRED, last_duals, duals)
            duals = fold_range(shifted.astype(INT), lambda _, duals: centred(duals), duals)
        count = jnp.where((quick & warm) | shifted, INT(0) + columns, INT(0) + rows)
        # Under `vmap` a finished problem steps on beside the others, and must not hold them up.
        count = jnp.where(stage == DONE, INT(0), count)
        impatient = quick & improvable & (rows >= QUICK_ROWS)
        search = method.search(problem, duals, count, impatient, *seats)
        owner = jnp.where(search.owner < problem.shape[0], search.owner, nobody)
        matched = jnp.where(owner >= 0, method.matched_costs(problem, owner), zeros)
        size = jnp.maximum(jnp.abs(duals), jnp.abs(search.duals)) / limit
        oversize = total(size - jnp.abs(matched))
        sound, complete = search.is_sound(), search.placed >= count
        from_zero = (stage == SAFE) | (quick & (warm == 0) & (square == 0))
        done = (complete & sound & (oversize <= 0)) | (from_zero & (complete | ~sound))
        retry = jnp.where((stage < CENTRED) & sound & complete & auctions, CENTRED, SAFE)
        retry = jnp.where(impatient & sound & (warm | ~complete), THOROUGH, retry)
        overflowed = sound & ~(oversize < np.inf)
        reach = jnp.where(overflowed, problem.real(-np.inf), search.reach)
        return jnp.where(done, DONE, retry), owner, search.duals, matched, reach

    first = jnp.where(improvable & (rows < QUICK_ROWS) & (warm == 0), THOROUGH, QUICK)
    start = (first, nobody, zeros, zeros, problem.real(0))
    _, owner, duals, matched, reach = while_loop(lambda state: state[0] < DONE, attempt, start)
    if square is not True:  # Unmatched columns share the greatest dual, which must be zero.
        top = -problem.lanes.min(jnp.where(is_real, -duals, problem.full(np.inf)))
        duals = jnp.where(owner < 0, zeros, duals - jnp.where(square, problem.real(0), top))
    status = jnp.where(reach < np.inf, INT(Status.OK), INT(Status.INFEASIBLE))
    status = jnp.where(reach == -np.inf, INT(Status.INVALID_INPUT), status)
    return Solutions(owner, duals, matched, status)
