"""The plain-XLA back end, for TPUs and for whatever the GPU kernel cannot take.

There a loop's steps cost far more than their width, so every step works on the whole matrix. A wave
finds shortest paths from all the unplaced rows at once (Bellman-Ford) and flips one path from each
of their trees. It keeps the invariant of `search.py`, and the attempts of `solve.py` run it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxgap._core.loops import fold_range, while_loop
from jaxgap._core.numerics import finite
from jaxgap._solvers.assignment import simd
from jaxgap._solvers.assignment.problem import INT, NONE, Problem, Problems, Solutions, describe
from jaxgap._solvers.assignment.search import Search
from jaxgap._solvers.assignment.solve import Method, solve
from jaxgap._solvers.assignment.starts import Duals, log_size

# A GPU asks its host after each check of a loop's condition.
STEPS_PER_CHECK = 2
ANNEALING_STEPS = 48


def solve_in_waves(problems: Problems) -> Solutions:
    return jax.vmap(_solve_one)(problems)


def _solve_one(problem: Problems) -> Solutions:
    cost, queue, column_mask, init = problem
    n, m = cost.shape
    total = partial(jnp.sum, promote_integers=False)
    lanes = simd.lanes(m, cost.dtype)._replace(min_ordered=jnp.min, total=total)
    masks = None if queue is None or column_mask is None else (queue, column_mask)
    described = describe(
        lanes, (n, m), partial(simd.get, cost), simd.entry, masks, init, cost.dtype
    )
    return solve(described, Method(_column_minima, _annealed, _annealed, _waves, _matched_costs))


def _queued_rows(problem: Problem) -> Float[Array, "places columns"]:
    """The real rows, then as many dummy rows as a start can need."""
    n, m = problem.shape
    places = lax.iota(INT, min(m, n + (n >> 1)))
    return jax.vmap(lambda place: problem.load_row(problem.queued(place)))(places)


def _first_rows(problem: Problem, count: Any) -> Float[Array, "places columns"]:
    rows = _queued_rows(problem)
    return jnp.where(lax.iota(INT, len(rows))[:, None] < count, rows, np.inf)


def _column_minima(problem: Problem, rows: Array) -> Duals:
    return finite(_first_rows(problem, rows).min(0))


def _matched_costs(problem: Problem, owner: Array) -> Float[Array, " columns"]:
    rows = jax.vmap(problem.load_row)(lax.iota(INT, problem.shape[0]))
    return jnp.take_along_axis(rows, owner[None], 0, mode="clip")[0]


def _annealed(problem: Problem, duals: Duals | None = None) -> Duals:
    """Sinkhorn's iteration at a falling temperature: an auction in which all rows bid at once."""
    costs = _first_rows(problem, problem.columns)
    duals = _column_minima(problem, problem.rows) if duals is None else duals
    slack = costs - duals[None]
    logs, counts = log_size(slack - slack.min(1, keepdims=True))
    hottest = jnp.exp(logs.sum() / jnp.maximum(counts.sum(), 1))
    cooling = (problem.real(problem.columns) * 2) ** (-1 / ANNEALING_STEPS)

    def iterate(step: Array, duals: Duals) -> Duals:
        heat = hottest * cooling ** problem.real(step)

        def soft_min(x: Array, axis: int) -> Array:
            return finite(-heat * jax.nn.logsumexp(-x / heat, axis))

        return soft_min(costs - soft_min(costs - duals[None], 1)[:, None], 0)

    return fold_range(ANNEALING_STEPS, iterate, duals)


def _until(keep_going: Callable, step: Callable, start: Any, most: int) -> Any:
    """A loop whose step changes nothing once it is done, and so may run a few times a check."""

    def steps(counted: tuple) -> tuple:
        taken, state = counted
        for _ in range(STEPS_PER_CHECK):
            state = step(state)
        return taken + STEPS_PER_CHECK, state

    return while_loop(lambda s: (s[0] <= most) & keep_going(s[1]), steps, (INT(0), start))[1]


class _Forest(NamedTuple):
    distance: Float[Array, " columns"]
    via: Int32[Array, " columns"]  # the row before the column on its path
    root: Int32[Array, " columns"]
    changed: Any


def _shortest_paths(slack: Array, unplaced: Array, column_of: Array) -> _Forest:
    places, m = slack.shape
    place, column = lax.iota(INT, places), lax.iota(INT, m)
    # Each column breaks ties from a different row on, or one tree would take every tied column.
    priority = (place[:, None] - column[None]) % places

    def relax(now: _Forest) -> _Forest:
        reached = jnp.where(column_of < 0, np.inf, now.distance[column_of])
        offers = jnp.where(unplaced, 0, reached)[:, None] + slack
        best = offers.min(0)
        nearest = (jnp.where(offers == best[None], priority, places).min(0) + column) % places
        closer = best < now.distance
        via = jnp.where(closer, nearest, now.via)
        root = jnp.where(via < 0, NONE, jnp.where(unplaced, place, now.root[column_of])[via])
        changed = (closer | (root != now.root)).any()
        return _Forest(jnp.where(closer, best, now.distance), via, root, changed)

    # No slack is negative, so a path is final after as many steps as it has columns.
    nobody = jnp.full(m, NONE)
    start = _Forest(jnp.full(m, np.inf, slack.dtype), nobody, nobody, np.True_)
    return _until(lambda now: now.changed, relax, start, 2 * m)


def _waves(problem: Problem, duals: Duals, count: Array, impatient: Array) -> Search:
    """As `search.shortest_paths`. Inside, rows go by their place in the queue."""
    costs = _queued_rows(problem)
    places, m = costs.shape
    place, column = lax.iota(INT, places), lax.iota(INT, m)

    def wave(state: tuple) -> tuple:
        (placed, owner, duals, _, _), _ = state
        owns = owner[None] == place[:, None]
        column_of = jnp.where(owns, column[None], NONE).max(1)
        unplaced = (column_of < 0) & (place < count)
        slack = costs - duals[None]
        floor = jnp.where(owns | unplaced[:, None], slack, np.inf).min(1, keepdims=True)
        # Selects, since `maximum` may turn the NaN of a row with no way out into zero.
        slack = slack - floor
        slack = jnp.where(slack == slack, jnp.where(slack > 0, slack, 0), np.inf)
        distance, via, root, _ = _shortest_paths(slack, unplaced, column_of)
        # Each tree's nearest free column ends a path. While some columns will stay free, their
        # duals must not fall, so no path may be longer than the way to one that is passed over.
        free = jnp.where(owner < 0, distance, np.inf)
        by_tree = jnp.where(root[None] == place[:, None], free[None], np.inf)
        ends = (by_tree.argmin(1)[root] == column) & (free < np.inf)
        passed_over = jnp.where(ends | (count == problem.columns), np.inf, free).min()
        ends &= free <= passed_over
        reach = jnp.where(ends, free, 0).max()

        def flip(state: tuple) -> tuple:
            owner, tips = state
            before = jnp.where(tips, column_of[via], NONE)
            return jnp.where(tips, via, owner), (before[None] == column[:, None]).any(1)

        owner, _ = _until(lambda state: state[1].any(), flip, (owner, ends), m)
        found = ends.sum(dtype=INT)
        duals = jnp.where(distance < reach, duals - (reach - distance), duals)
        # A wave that places few of many waiting rows foretells a long tail.
        slow = found * 8 < count - placed - 8
        return Search(
            placed + found, owner, duals, jnp.where(found > 0, reach, np.inf), found
        ), slow

    def unfinished(state: tuple) -> Array:
        search, slow = state
        return (search.placed < count) & search.is_sound() & ~(impatient & slow)

    valid = (jnp.where(place[:, None] < count, costs, 0) > -np.inf).all()
    reach = jnp.where(valid, problem.real(0), problem.real(-np.inf))
    start = Search(INT(0), problem.full(NONE), duals, reach, INT(0))
    search, _ = while_loop(unfinished, wave, (start, np.False_))
    rows = jax.vmap(problem.queued)(jnp.maximum(search.owner, 0))
    return search._replace(owner=jnp.where(search.owner < 0, NONE, rows))
