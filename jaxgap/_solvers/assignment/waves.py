"""The plain-XLA back end, for TPUs and for whatever the GPU kernel cannot take.

There a loop's steps cost far more than their width, so every step works on the whole matrix, or on
a block of its rows if it is large. A wave finds shortest paths from all the unplaced rows at once
(Bellman-Ford) and flips one path from each of their trees. It keeps the invariant of `search.py`,
and the attempts of `solve.py` run it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._core.loops import in_bursts, repeat, while_loop
from jaxgap._core.numerics import finite
from jaxgap._core.sweep import least_ranked
from jaxgap._solvers.annealing import annealed
from jaxgap._solvers.assignment import simd
from jaxgap._solvers.assignment.passes import inverse
from jaxgap._solvers.assignment.problem import (
    INT,
    NONE,
    Lanes,
    Problem,
    Problems,
    Solutions,
    describe,
)
from jaxgap._solvers.assignment.search import Search
from jaxgap._solvers.assignment.solve import Method, solve
from jaxgap._solvers.assignment.starts import Duals

# A step of so many cells takes about as long as it takes to launch.
BLOCK_CELLS = 2**22
STEPS_PER_CHECK, BLOCKS_PER_CHECK = 4, 16


def solve_in_waves(problems: Problems) -> Solutions:
    return jax.vmap(_solve_one)(problems)


def lanes(width: int, dtype: Any) -> Lanes:
    total = partial(jnp.sum, promote_integers=False)
    return simd.lanes(width, dtype)._replace(min_ordered=jnp.min, total=total)


def _solve_one(problem: Problems) -> Solutions:
    cost, queue, column_mask, init = problem
    n, m = cost.shape
    masks = None if queue is None or column_mask is None else (queue, column_mask)
    primitives, load_row = lanes(m, cost.dtype), partial(simd.get, cost)
    described = describe(primitives, (n, m), load_row, simd.entry, masks, init, cost.dtype)
    return solve(described, IN_WAVES)


class _Rows(NamedTuple):
    """The first `count` rows of the queue, which here go by their place in it."""

    problem: Problem
    count: Any

    @property
    def places(self) -> int:
        """The real rows, then as many dummy rows as a start can need."""
        n, m = self.problem.shape
        return min(m, n + (n >> 1))

    @property
    def block(self) -> int:
        return min(self.places, -(-BLOCK_CELLS // self.problem.shape[1]))

    def load(self, places: Int32[Array, " block"]) -> Float[Array, "block columns"]:
        costs = jax.vmap(lambda place: self.problem.load_row(self.problem.queued(place)))(places)
        return jnp.where(places[:, None] < jnp.minimum(self.count, self.places), costs, np.inf)

    def fold(self, add: Callable, start: Any) -> Any:
        """`add(total, costs, places)` for each block in turn."""

        def step(index: Any, total: Any) -> Any:
            places = index * self.block + lax.iota(INT, self.block)
            return add(total, self.load(places), places)

        blocks = -(-self.places // self.block)
        return step(0, start) if blocks == 1 else repeat(blocks, step, start)


def _column_minima(problem: Problem, rows: Array) -> Duals:
    def lower(least: Duals, costs: Array, _: Array) -> Duals:
        return jnp.minimum(least, costs.min(0))

    return finite(_Rows(problem, rows).fold(lower, problem.full(np.inf)))


def _matched_costs(problem: Problem, owner: Array) -> Float[Array, " columns"]:
    def pick(matched: Array, costs: Array, places: Array) -> Array:
        owns = jax.vmap(problem.queued)(places)[:, None] == owner[None]
        return jnp.minimum(matched, jnp.where(owns, costs, np.inf).min(0))

    return _Rows(problem, problem.rows).fold(pick, problem.full(np.inf))


def _annealed(problem: Problem, duals: Duals | None = None) -> Duals:
    duals = _column_minima(problem, problem.rows) if duals is None else duals

    def over_rows(add: Callable, start: Any) -> Any:
        def with_supply(total: Any, costs: Array, _: Array) -> Any:
            return add(total, costs - duals[None], jnp.ones(len(costs), costs.dtype))

        return _Rows(problem, problem.columns).fold(with_supply, start)

    return duals + annealed(over_rows, problem.full(1), problem.shape[1])


class _Paths(NamedTuple):
    distance: Float[Array, " columns"]
    via: Int32[Array, " columns"]  # the row before the column on its path
    waiting: Bool[Array, " places"]  # the rows that have come nearer since they were scanned


def _shortest_paths(rows: _Rows, duals: Duals, owner: Array, column_of: Array) -> _Paths:
    """As far as the furthest free column. A step scans a block of the nearest waiting rows."""
    place, column = lax.iota(INT, rows.places), lax.iota(INT, len(owner))
    unplaced, is_whole = (column_of < 0) & (place < rows.count), rows.block == rows.places

    def slack_of(places: Array) -> Float[Array, "block columns"]:
        slack = rows.load(places) - duals[None]
        own = (owner[None] == places[:, None]) | unplaced[places][:, None]
        slack = slack - jnp.where(own, slack, np.inf).min(1, keepdims=True)
        # Selects, since `maximum` may turn the NaN of a row with no way out into zero.
        return jnp.where(slack == slack, jnp.where(slack > 0, slack, 0), np.inf)

    def due(now: _Paths) -> Float[Array, " places"]:
        """The distance of each row that may still shorten a path to a free column."""
        reached = jnp.where(unplaced, 0, now.distance[column_of])
        horizon = jnp.where((owner < 0) & rows.problem.is_real, now.distance, 0).max()
        return jnp.where(now.waiting & (unplaced | (reached < horizon)), reached, np.inf)

    whole = slack_of(place) if is_whole else None

    def relax(now: _Paths) -> _Paths:
        reached = due(now)
        chosen = place if is_whole else lax.top_k(-reached, rows.block)[1]
        offers = reached[chosen][:, None] + (slack_of(chosen) if whole is None else whole)
        # Each column breaks ties in its own order, or one tree would take every tied column.
        best, rank = least_ranked(offers, chosen[:, None] ^ column[None], (0,))
        closer = best < now.distance
        waiting = now.waiting.at[chosen].set(False) | ((column_of >= 0) & closer[column_of])
        via = jnp.where(closer, rank ^ column, now.via)
        return _Paths(jnp.where(closer, best, now.distance), via, waiting)

    start = _Paths(rows.problem.full(np.inf), rows.problem.full(NONE), unplaced)
    burst = STEPS_PER_CHECK if is_whole else BLOCKS_PER_CHECK
    return in_bursts(lambda now: (due(now) < np.inf).any(), relax, start, burst)


def _climb(before: Array, marked: Array) -> tuple[Array, Array]:
    """The first column on each path, and those on the way to a `marked` one, by doubling."""

    def double(_: Array, state: tuple) -> tuple:
        before, marked = state
        return before[before], marked.at[before].max(marked)

    return repeat((len(before) - 1).bit_length(), double, (before, marked))


def _waves(problem: Problem, duals: Duals, count: Array, impatient: Array) -> Search:
    """As `search.shortest_paths`."""
    rows, m = _Rows(problem, count), problem.shape[1]
    column = lax.iota(INT, m)

    def wave(state: tuple) -> tuple:
        (placed, owner, duals, _, _), _ = state
        column_of = inverse(owner, rows.places)
        distance, via, _ = _shortest_paths(rows, duals, owner, column_of)
        before = jnp.where((via < 0) | (column_of[via] < 0), column, column_of[via])
        tree = via[_climb(before, jnp.zeros(m, INT))[0]]

        def least_in_tree(values: Array, most: Any) -> Array:
            return jnp.full(rows.places, most, values.dtype).at[tree].min(values)[tree]

        # Each tree's nearest free column ends a path. While some columns will stay free, their
        # duals must not fall, so no path may be longer than the way to one that is passed over.
        free = jnp.where(owner < 0, distance, np.inf)
        nearest = (free == least_in_tree(free, np.inf)) & (free < np.inf)
        ends = column == least_in_tree(jnp.where(nearest, column, m), m)
        passed_over = jnp.where(ends | (count == problem.columns), np.inf, free).min()
        ends &= free <= passed_over
        reach, found = jnp.where(ends, free, 0).max(), ends.sum(dtype=INT)
        owner = jnp.where(_climb(before, ends.astype(INT))[1] > 0, via, owner)
        duals = jnp.where(distance < reach, duals - (reach - distance), duals)
        # Annealing costs as much as a few waves, and spares the long tail that this foretells.
        slow = found * 2 < count - placed - 8
        reach = jnp.where(found > 0, reach, np.inf)
        return Search(placed + found, owner, duals, reach, found), slow

    def unfinished(state: tuple) -> Array:
        search, slow = state
        return (search.placed < count) & search.is_sound() & ~(impatient & slow)

    valid = rows.fold(lambda valid, costs, _: valid & (costs > -np.inf).all(), np.True_)
    reach = jnp.where(valid, problem.real(0), problem.real(-np.inf))
    start = Search(INT(0), problem.full(NONE), duals, reach, INT(0))
    search, _ = while_loop(unfinished, wave, (start, np.False_))
    owner = jax.vmap(problem.queued)(jnp.maximum(search.owner, 0))
    return search._replace(owner=jnp.where(search.owner < 0, NONE, owner))


IN_WAVES = Method(_column_minima, _annealed, _annealed, _waves, _matched_costs)
