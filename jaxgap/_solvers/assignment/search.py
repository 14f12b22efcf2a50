"""The shortest-augmenting-path search, written once over a few primitives.

Each column j has a dual v_j and an owner. The invariant is that every owner's column has the least
slack c_ij - v_j in its row. A new row runs Dijkstra's search over the columns to the nearest free
one, the duals of the columns passed fall so that the path is tight, and the path is flipped
(Jonker and Volgenant, 1987).
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._core.loops import fold_range, while_loop
from jaxgap._solvers.assignment.problem import INT, NONE, Index, Lanes, Problem

# For each row, in a search that may give up.
_MOST_SCANS = 50


class Search(NamedTuple):
    """The matching so far."""

    placed: Index  # how many rows have a column
    owner: Int32[Array, " columns"]
    duals: Float[Array, " columns"]
    reach: Float[Array, ""]  # the last path's length: inf if there is none, -inf if invalid
    scans: Index

    def is_sound(self) -> Bool[Array, ""]:
        return jnp.abs(self.reach) < np.inf


class _Frontier(NamedTuple):
    """Dijkstra's search, about to leave `column`, which lies at distance `least`."""

    distance: Array  # keys; a settled column's is negated, so that no offer replaces it
    via: Int32[Array, " columns"]
    least: Float[Array, ""]
    column: Index
    is_free: Bool[Array, ""]
    scans: Index


def shortest_paths(
    problem: Problem,
    duals: Array,
    count: Array,
    impatient: Array,
    seated: tuple[Index, Array] | None = None,
    most_scans: Any = _MOST_SCANS,
) -> Search:
    """Place the first `count` rows of the queue, unless one fails or the problem proves hard.

    `seated` says how many of them have a column already, and gives the owners.
    """
    lanes = problem.lanes

    def place_rows(state: tuple[Search, Array]) -> tuple[Search, Array]:
        search, rank = state
        duals = search.duals

        def take_best_column(state: tuple) -> tuple:
            placed, owner, rank, *_ = state
            row = problem.queued(placed + INT(1))
            slack = lanes.ordered(problem.load_row(row) - duals)
            least = lanes.min_ordered(slack)
            floor, (column, is_free) = lanes.unordered(least), _first(lanes, slack == least, rank)
            goes_on = is_free & (jnp.abs(floor) < np.inf) & (placed + INT(2) < count)
            owner = lanes.put(owner, column, jnp.where(is_free, row, lanes.get(owner, column)))
            return (
                placed + INT(1),
                owner,
                _taken(lanes, rank, column),
                floor,
                column,
                is_free,
                goes_on,
            )

        # Most rows of an easy problem find their best column free.
        scan: tuple = (search.placed - INT(1), search.owner, rank, search.reach, NONE, True, True)
        scan = while_loop(lambda state: state[-1], take_best_column, scan)
        placed, owner, rank, floor, column, is_free, _ = scan
        slack = problem.load_row(problem.queued(placed)) - duals
        least = jnp.abs(floor - floor)  # zero, or NaN if the row has no valid column
        distance = _settled(lanes, lanes.key(jnp.abs(slack - floor)), column, least)
        start = _Frontier(distance, problem.full(NONE), least, column, is_free, search.scans)
        end = _nearest_free(problem, start, owner, rank, duals)
        shortfall = lanes.unkey(end.distance) + end.least
        return Search(
            placed + INT(1),
            _flipped(lanes, end, owner, problem.queued(placed)),
            jnp.where((end.distance < 0) & (shortfall > 0), duals - shortfall, duals),
            jnp.where(jnp.abs(floor) < np.inf, end.least, floor),
            end.scans,
        ), _taken(lanes, rank, end.column)

    def unfinished(state: tuple[Search, Array]) -> Array:
        search, _ = state
        gives_up = impatient & _proves_hard(problem, search, most_scans)
        return (count > search.placed) & search.is_sound() & ~gives_up

    placed, owner = seated or (INT(0), problem.full(NONE))
    rank = lanes.iota + jnp.where(owner < 0, INT(0), _span(lanes)) if seated else lanes.iota
    start = Search(placed, owner, duals, problem.real(0), INT(0))
    return while_loop(unfinished, place_rows, (start, rank))[0]


def _span(lanes: Lanes) -> np.int32:
    return INT(1 << (len(lanes.iota) - 1).bit_length())


def _taken(lanes: Lanes, rank: Array, column: Index) -> Array:
    """A column's rank is its index, plus a power of two once it has an owner."""
    return lanes.put(rank, column, column + _span(lanes))


def _first(lanes: Lanes, tied: Bool[Array, " columns"], rank: Array) -> tuple[Array, Array]:
    """One of the tied columns, and whether it is free. A free one wins: it ends the search."""
    first = lanes.min_non_negative(jnp.where(tied, rank, NONE))
    return first & (_span(lanes) - INT(1)), first < _span(lanes)


def _settled(lanes: Lanes, distance: Array, column: Array, least: Array) -> Array:
    return lanes.put(distance, column, lanes.key(-jnp.maximum(least, np.finfo(least.dtype).tiny)))


def _nearest_free(
    problem: Problem, start: _Frontier, owner: Array, rank: Array, duals: Array
) -> _Frontier:
    """Each step settles another column, so the width bounds the loop."""
    lanes = problem.lanes
    lanes.publish(owner=owner, duals=duals)

    def settle(now: _Frontier) -> _Frontier:
        row = lanes.read("owner", owner, now.column)
        costs = problem.load_row(row)
        held = problem.entry(costs, row, now.column) - lanes.read("duals", duals, now.column)
        offer = jnp.maximum(lanes.key((costs - duals) + (now.least - held)), lanes.key(now.least))
        via = lanes.relabel(offer < now.distance, now.column, now.via)
        distance = jnp.minimum(offer, now.distance)
        nearest = lanes.min_non_negative(distance)
        column, is_free = _first(lanes, distance == nearest, rank)
        least = lanes.unkey(nearest)
        distance = _settled(lanes, distance, column, least)
        return _Frontier(distance, via, least, column, is_free, now.scans + INT(1))

    return while_loop(lambda now: ~now.is_free & (now.least < np.inf), settle, start)


def _flipped(lanes: Lanes, path: _Frontier, owner: Array, new_row: Array) -> Array:
    """Each column on the path takes the owner of the one before it."""
    lanes.publish(via=path.via)

    def flip(state: tuple) -> tuple:
        column, owner = state
        before = lanes.read("via", path.via, column)
        holder = lanes.read("owner", owner, jnp.maximum(before, INT(0)))
        return before, lanes.put(owner, column, jnp.where(before < 0, new_row, holder))

    return while_loop(lambda state: state[0] >= 0, flip, (path.column, owner))[1]


def _proves_hard(problem: Problem, search: Search, most_scans: Any) -> Bool[Array, ""]:
    """Whether an auction would finish sooner, judged early since the last rows cost the most.

    Random costs take about columns / (free columns) scans a row. The larger the problem, the
    smaller the excess over that which foretells a long tail.
    """
    real = problem.real
    size = real(problem.columns)
    done, spent = real(search.placed) / size, real(search.scans) / size
    patience = jnp.maximum(real(0.8), real(1400) / jnp.maximum(size, real(400)))
    behind = (spent - real(0.5)) * (real(1) - real(0.9) * done) > patience * done
    return (behind & (done < 0.92)) | (spent > most_scans)


def matched_costs(problem: Problem, owner: Array) -> Float[Array, " columns"]:
    """Each column's cost with its owner. The entries of columns with no owner mean nothing."""
    lanes = problem.lanes
    lanes.publish(owner=owner)

    def load(column: Array, matched: Array) -> Array:
        row = jnp.maximum(lanes.read("owner", owner, column), INT(0))
        return lanes.put(matched, column, problem.entry(problem.load_row(row), row, column))

    return fold_range(problem.shape[1], load, problem.full(0))
