"""Duals for a large square problem, from sparse problems on each row's best columns.

Each pass lists every row's best columns, and solves on those and the last pass's. That needs duals
that are nearly right already, which half of the problem gives (as in Mérigot, 2011).
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.loops import fold_range, while_loop
from jaxgap._core.numerics import divide, finite
from jaxgap._core.sparse import Pattern
from jaxgap._solvers.assignment import simd
from jaxgap._solvers.assignment.passes import inverse
from jaxgap._solvers.assignment.problem import INT, Index, Problem
from jaxgap._solvers.assignment.search import Search, matched_costs, shortest_paths
from jaxgap._solvers.assignment.solve import Method
from jaxgap._solvers.assignment.sparse.match import match_entries
from jaxgap._solvers.assignment.starts import Duals, auction, column_minima

# The smallest sample has at most so many rows, and each next one twice as many.
_FEWEST = 256
# A sample ends once one row in so many would leave its column, or after so many passes.
_SAMPLE_PATIENCE, _PATIENCE, _MOST_SAMPLE_PASSES, _MOST_PASSES = 5, 64, 6, 12
# For each row. A search that needs more is slower than these passes.
_COLD_SCANS, _WARM_SCANS = 0.5, 8


class _Pass(NamedTuple):
    duals: Duals
    own: Int32[Array, " rows"]
    listed: Int32[Array, "rows lanes"]
    # The sample is the problem halved so many times; -1 at the end.
    halvings: Index
    # Whether each row's own column was its best when last listed.
    is_content: Bool[Array, " rows"]
    number: Index


def _seating(problem: Problem, duals: Duals) -> tuple[Duals, Int32[Array, " columns"]]:
    size, count = len(duals), jnp.asarray(problem.rows, INT)
    places, rng = jnp.arange(size, dtype=INT), np.random.default_rng(0)
    # Real rows and columns are drawn in one random order, in which observed pairs stay together.
    shuffled = jnp.asarray(rng.permutation(size), INT)
    order = inverse(_firsts(shuffled < count), size)
    order = shuffled[order]
    columns = inverse(_firsts(problem.is_real), size)[order]
    ranks = inverse(columns, size)
    drawn = problem._replace(queued=lambda place: problem.queued(simd.get(order, place)))

    def grown(_: Array, now: _Pass) -> _Pass:
        """The new columns get the highest duals that the rows solved allow."""
        solved = count >> now.halvings
        against = jnp.where(ranks < solved, now.duals, -np.inf)
        duals = _whole(column_minima, drawn, solved, against)
        return now._replace(duals=duals, halvings=now.halvings - 1, number=INT(0))

    def solve(_: Array, now: _Pass, lists: Array, slack: Array, is_close: Array) -> _Pass:
        # A row's own column keeps the problem feasible, and is trusted to be dear only by degrees.
        trust = divide(finite(slack[:, 1:]).sum(), (slack[:, 1:] < np.inf).sum(dtype=slack.dtype))
        trust = jnp.where(trust > 0, trust * 2 ** (now.number + 1).astype(trust.dtype), 1)
        slack = slack.at[:, 0].set(jnp.fmin(slack[:, 0], trust))
        pattern = Pattern(places.repeat(lists.shape[1]), lists.ravel(), (size, size))
        found = match_entries(
            pattern, DoubleWord(slack.ravel()), init=jnp.where(is_close, 0 * now.duals, np.nan)
        )
        own = jnp.where(found.columns < 0, now.own, found.columns)
        duals = now.duals + finite(found.column_duals)
        fresh, stale = jnp.split(slack[:, 1:] - finite(found.column_duals)[lists[:, 1:]], 2, 1)
        kept = jnp.where(stale < fresh, *jnp.split(lists[:, 1:], 2, 1)[::-1])
        return _Pass(duals, own, kept, now.halvings, now.is_content, now.number + 1)

    def step(now: _Pass) -> _Pass:
        rows = count >> now.halvings
        lists, slack = _lists(drawn, rows, jnp.where(ranks < rows, now.duals, -np.inf), now)
        rounding = 4 * np.finfo(slack.dtype).eps * abs(now.duals[now.own])
        leaving = (slack[:, 0] > rounding).sum(dtype=INT)
        patience = jnp.where(now.halvings > 0, _SAMPLE_PATIENCE, _PATIENCE)
        is_close = leaving <= rows // _SAMPLE_PATIENCE
        is_late = now.number >= jnp.where(now.halvings > 0, _MOST_SAMPLE_PASSES, _MOST_PASSES)
        ends = (leaving <= rows // patience) | is_late
        now = fold_range(
            (~ends).astype(INT),
            partial(solve, lists=lists, slack=slack, is_close=is_close),
            now,
        )
        last = ends & ((now.halvings == 0) | ~is_close)
        now = fold_range((ends & ~last).astype(INT), grown, now)
        return now._replace(
            halvings=jnp.where(last, -1, now.halvings),
            is_content=(slack[:, 0] == 0) & (places < rows),
        )

    halvings = ((size - 1) // _FEWEST).bit_length()
    listed = jnp.full((size, simd.LANES), -1, INT)
    start = _Pass(duals, columns, listed, INT(halvings), places < 0, INT(0))
    end = while_loop(lambda now: now.halvings >= 0, step, start)
    # On a line, say, a sample is too far from the whole for the lists to settle.
    has_settled = (count - end.is_content.sum(dtype=INT)) <= count // _SAMPLE_PATIENCE
    duals = fold_range(
        (~has_settled).astype(INT),
        lambda _, x: _whole(auction, problem, x),
        jnp.where(has_settled, end.duals, duals),
    )
    seated = inverse(jnp.where(end.is_content & has_settled, end.own, -1), size)
    return duals, jnp.where(seated < 0, -1, jax.vmap(drawn.queued)(seated.clip(0)))


def _search(problem: Problem, duals: Duals, count: Array, impatient: Array, owner: Array) -> Search:
    """With the rows that own a column moved to the front of the queue."""
    size = len(owner)
    rows = jax.vmap(problem.queued)(jnp.arange(size, dtype=INT))
    is_seated = inverse(owner, size + 1)[rows] >= 0
    queue = rows[inverse(_firsts(is_seated), size)]
    problem = problem._replace(queued=partial(simd.get, queue))
    is_warm = False if problem.init is None else abs(problem.init).sum() < np.inf
    most_scans = problem.real(jnp.where(is_warm, _WARM_SCANS, _COLD_SCANS))
    search = partial(shortest_paths, problem, most_scans=most_scans)
    return simd.as_one_function(search, duals, count, impatient, (is_seated.sum(dtype=INT), owner))


def _whole(part: Callable, problem: Problem, *arguments: Array) -> Array:
    return simd.as_one_function(partial(part, problem), *arguments)


def _firsts(marks: Array) -> Array:
    """Each entry's place, if those marked come first."""
    before = jnp.cumsum(marks, dtype=INT)
    return jnp.where(marks, before - 1, before[-1] + jnp.arange(len(marks), dtype=INT) - before)


def _lists(
    problem: Problem, rows: Array, duals: Duals, last: _Pass
) -> tuple[Int32[Array, "rows listed"], Float[Array, "rows listed"]]:
    """Each row's own column, its best and its last best, with their slack over its least."""

    @partial(simd.as_one_step, len(duals))
    def add(place: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        slack = problem.load_row(problem.queued(place)) - duals
        slack -= problem.lanes.min(slack)
        best, before = simd.least_by_lane(slack, place), simd.get(last.listed, place)
        listed = jnp.concatenate([simd.get(last.own, place)[None], best, before])
        return simd.put(state[0], place, listed), simd.put(state[1], place, slack[listed])

    lists = jnp.hstack([last.own[:, None], jnp.full((len(duals), 2 * simd.LANES), -1, INT)])
    start = lists, jnp.zeros(lists.shape, duals.dtype)
    lists, slack = simd.as_one_function(
        lambda rows, start: fold_range(rows, add, start), rows, start
    )
    # A column that is listed twice would tie with itself.
    own, best, before = jnp.split(lists, [1, 1 + simd.LANES], 1)
    kept = jnp.hstack([own >= 0, best != own, (before != own) & (before != best)]) & (lists >= 0)
    return lists, jnp.where(kept & (slack >= 0), slack, np.inf)


# For a CPU, and outside `as_one_function`. There are as many real rows as columns.
BY_SHORTLISTS = Method(
    column_minima=partial(_whole, column_minima),
    search=_search,
    matched_costs=partial(_whole, matched_costs),
    seating=_seating,
)
