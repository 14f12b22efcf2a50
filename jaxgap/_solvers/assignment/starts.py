"""Column duals to start the exact search from. A poor start costs time, never correctness."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxgap._core.loops import fold_range, while_loop
from jaxgap._core.numerics import finite
from jaxgap._solvers.assignment.problem import INT, NONE, Index, Problem

Duals = Float[Array, " columns"]

SHRINK = 3  # of epsilon, from one phase of the auction to the next
MAX_PHASES = 15
MAX_BIDS_PER_ROW = 150


def column_minima(problem: Problem, rows: Int32[Array, ""], against: Duals | None = None) -> Duals:
    """Over the first `rows` rows, each lowered first by its least slack `against` other duals."""

    def lower(place: Array, least: Duals) -> Duals:
        costs = problem.load_row(problem.queued(place))
        if against is not None:
            costs = costs - problem.lanes.min(costs - against)
        return problem.lanes.as_vector(jnp.where(costs < least, costs, least))

    return finite(fold_range(rows, lower, problem.full(np.inf)))


def centred_minima(problem: Problem) -> Duals:
    """Column minima once row and column offsets are out, as between two distant clouds."""

    def add(place: Array, total: Duals) -> Duals:
        return problem.lanes.as_vector(total + finite(problem.load_row(problem.queued(place))))

    means = fold_range(problem.rows, add, problem.full(0)) / problem.real(problem.rows)
    return column_minima(problem, problem.rows, means)


def log_size(slack: Array) -> tuple[Array, Array]:
    """The terms of a geometric mean of slacks, which stand-ins for infinity do not swamp."""
    counts = (slack > 0) & (slack < np.inf)
    return jnp.log(jnp.where(counts, slack, slack.dtype.type(1))), counts.astype(slack.dtype)


def _survey(problem: Problem, duals: Duals) -> tuple[Float[Array, " rows"], Float[Array, ""]]:
    """Each row's least slack, and by how much an arbitrary entry typically exceeds it."""
    lanes, width = problem.lanes, INT(problem.shape[1])
    lanes.publish(duals=duals)

    def measure(place: Array, state: tuple) -> tuple:
        floors, logs, samples = state
        # Off the diagonal, which is special in observed pairs.
        row, column = problem.queued(place), lax.rem(place * INT(31) + INT(7), width)
        costs = problem.load_row(row)
        floor = lanes.min(costs - duals)
        slack = problem.entry(costs, row, column) - lanes.read("duals", duals, column)
        log, counts = log_size(slack - floor)
        return lanes.put(floors, place, floor), logs + log, samples + counts

    start = (problem.full(0), problem.real(0), problem.real(0))
    floors, logs, samples = fold_range(problem.columns, measure, start)
    return floors, jnp.exp(logs / jnp.maximum(samples, problem.real(1)))


class _Bidding(NamedTuple):
    duals: Duals
    floors: Float[Array, " rows"]  # each row's least slack when it last bid
    owner: Int32[Array, " columns"]  # rows go by their place in the queue
    bidder: Index
    waiting: Index  # the first row that has not bid in this phase
    bids_left: Index
    clear_wins: Index


def auction(problem: Problem, duals: Duals) -> Duals:
    """Improve `duals` by an epsilon-scaling auction (Bertsekas, 1988), one bid at a time."""
    get, put = problem.lanes.get, problem.lanes.put
    count, real = problem.columns, problem.real
    floors, scale = _survey(problem, duals)
    # The last few rows of a phase make most of its bids, and move the duals least.
    enough = count - jnp.minimum(count >> 6, INT(16)) - INT(1)

    def phase(state: tuple) -> tuple:
        duals, floors, epsilon, bids_left, _ = state

        def bid(now: _Bidding) -> _Bidding:
            floor = get(now.floors, now.bidder)
            slack = problem.load_row(problem.queued(now.bidder)) - now.duals
            column, best, second = problem.lanes.two_least(slack - floor)
            lead = jnp.where(second - best < scale, second - best, scale)
            evicted = get(now.owner, column)
            return _Bidding(
                put(now.duals, column, get(now.duals, column) - (lead + epsilon)),
                put(now.floors, now.bidder, floor + best),
                put(now.owner, column, now.bidder),
                jnp.where(evicted < 0, now.waiting, evicted),
                now.waiting + (evicted < 0).astype(INT),
                now.bids_left - INT(1),
                now.clear_wins + ((evicted < 0) & (lead > epsilon)).astype(INT),
            )

        start = _Bidding(duals, floors, problem.full(NONE), INT(0), INT(1), bids_left, INT(0))
        end = while_loop(lambda now: (now.waiting <= enough) & (now.bids_left > 0), bid, start)
        # Once leads often exceed epsilon, the search finishes sooner than another phase would.
        sharp = end.clear_wins > count >> 2
        return end.duals, end.floors, epsilon / real(SHRINK), end.bids_left, sharp

    def coarse(state: tuple) -> Array:
        _, _, epsilon, bids_left, sharp = state
        return ~sharp & (bids_left > 0) & (epsilon > scale * real(SHRINK**-MAX_PHASES))

    start = (duals, floors, scale / real(2), count * INT(MAX_BIDS_PER_ROW), np.False_)
    return while_loop(coarse, phase, start)[0]
