"""One square problem from start to finish, in rounds.

Each round takes the duals so far off the costs, in double words, and goes on from the matching so
far. So neither an auction's high prices nor a huge cost can blur the last search. The rounds:

1. quick: a search for some rows, given up if it proves long;
2. an auction, whose epsilon grows until a phase ends and shrinks from then on;
3. a search with no costs, after a first phase that did not end: it decides whether any could;
4. an exact search, repeated while its own duals are too large;
5. the same from the start, if the auction's duals are too large even for double words.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.loops import while_loop
from jaxgap._core.numerics import finite
from jaxgap._core.status import Status
from jaxgap._solvers.assignment import simd
from jaxgap._solvers.assignment.problem import INT, NONE
from jaxgap._solvers.assignment.solve import DUAL_LIMIT
from jaxgap._solvers.assignment.sparse.auction import bid_until_matched
from jaxgap._solvers.assignment.sparse.graph import Graph, Market, reduced_costs, release
from jaxgap._solvers.assignment.sparse.levelling import levelled
from jaxgap._solvers.assignment.sparse.search import Frontier, place_rows
from jaxgap._solvers.refinement import MOST_PASSES, PROGRESS, Shift, measure_blur

QUICK, OPENING, FEASIBILITY, REOPENING, REFINING, DONE = (INT(stage) for stage in range(6))

# Epsilon's factors, and the most phases that one float's digits allow in a round.
_SHRINK, _GROWTH, _PHASES = 5, 16, 7
# For each row: the scans of a quick round, and the bids of an opening phase and of a later one.
_QUICK_SCANS, _OPENING_BIDS, _MOST_BIDS = 12, 24, 200
_MOST_AUCTIONS, _SAMPLED_ROWS = 48, 63
# The last epsilon is a typical slack over the number of rows, or over this.
_LEAST_FINENESS = 300
# With so few rows for each that an auction leaves undecided, many matchings tie.
_ROWS_A_TIE = 256


class Start(NamedTuple):
    """Column duals, and the range of rows that a quick round may place from them."""

    duals: DoubleWord
    rows: tuple[Any, Any]


class Solved(NamedTuple):
    """After a quick round only its own rows have entries, and only those have duals."""

    entry: Int32[Array, " size"]
    duals: Shift
    was_quick: Bool[Array, ""]
    status: Int32[Array, ""]


class _Round(NamedTuple):
    owner: Int32[Array, " size"]
    entry: Int32[Array, " size"]
    duals: Shift
    stage: Any
    epsilon: Float[Array, ""]  # NaN until it is chosen
    size: Float[Array, ""]  # of the last exact search's duals
    number: Any
    was_quick: Any
    is_stuck: Any
    has_ties: Any
    was_restarted: Any


def solve(graph: Graph, cost: DoubleWord, start: Start, detail: Array) -> Solved:
    """`graph.costs` are not read. `detail` is as in `refine`."""
    size, real = len(graph.starts) - 1, cost.high.dtype.type
    zeros = jnp.zeros(size, real)
    is_stuck = (graph.starts[1:] == graph.starts[:-1]).any()
    first = _Round(
        owner=jnp.full(size, NONE),
        entry=graph.starts[:-1],
        duals=Shift(DoubleWord(zeros, zeros), start.duals),
        stage=jnp.where(is_stuck, DONE, jnp.where(start.rows[1] > start.rows[0], QUICK, OPENING)),
        epsilon=real(np.nan),
        size=real(np.inf),
        number=INT(0),
        was_quick=np.False_,
        is_stuck=is_stuck,
        has_ties=np.False_,
        was_restarted=np.False_,
    )
    sizes = abs(jnp.where(jnp.arange(len(cost.high)) < graph.starts[-1], cost.high, 0))
    # No epsilon need pass the range of the costs, nor be finer than their own rounding.
    rounding = np.finfo(real).eps * _median(sizes[graph.starts[_sampled_rows(graph)]], 0) / 8
    limits = rounding, 2 * sizes.max()

    def play(now: _Round) -> _Round:
        now, is_lost = _play(graph, cost, start.rows, detail, limits, now)
        again = first._replace(stage=REFINING, epsilon=real(0), was_restarted=np.True_)
        return jax.tree.map(partial(jnp.where, is_lost), again, now)

    end = while_loop(lambda now: now.stage < DONE, play, first)
    status = jnp.where(end.is_stuck, INT(Status.INFEASIBLE), INT(Status.OK))
    return Solved(end.entry, end.duals, end.was_quick, status)


def _play(
    graph: Graph, cost: DoubleWord, quick_rows: tuple, detail: Array, limits: tuple, now: _Round
) -> tuple[_Round, Array]:
    """The next round, and whether to start again. `limits` are those of epsilon."""
    size, stage = len(now.owner), now.stage
    is_quick, opens = stage == QUICK, (stage == OPENING) | (stage == REOPENING)
    reduced = reduced_costs(graph, cost, now.duals)
    graph = graph._replace(costs=jnp.where(stage == FEASIBILITY, 0, reduced))
    scale = _typical_slack(graph)
    epsilon = jnp.where(jnp.isnan(now.epsilon), scale / 3, now.epsilon)
    coarseness = epsilon / jnp.maximum(scale / max(size, _LEAST_FINENESS), limits[0])
    opens_for_good = (stage == REOPENING) & (epsilon >= limits[1])
    phases = jnp.ceil(jnp.log(coarseness) / np.log(_SHRINK)).clip(0, _PHASES).astype(INT)
    bids = (opens | (stage == REFINING)) & (now.number < _MOST_AUCTIONS)
    plan = _Plan(
        rows=(jnp.where(is_quick, quick_rows[0], 0), jnp.where(is_quick, quick_rows[1], size)),
        phases=jnp.where(bids, jnp.maximum(phases, opens), 0),
        epsilon=epsilon,
        scale=scale,
        opens=opens & ~opens_for_good,
        tolerance=jnp.where(now.has_ties, np.finfo(scale.dtype).eps * scale, 0),
        most_scans=jnp.where(is_quick, _QUICK_SCANS * (size + 512), np.inf).astype(scale.dtype),
    )
    zeros = jnp.zeros(size, reduced.dtype)
    market = Market(now.owner, now.entry, zeros, zeros + np.inf, jnp.zeros(size + 1, INT))
    market, is_complete, is_stuck = simd.as_one_function(
        _run, graph, market, Frontier.blank(graph), plan
    )

    columns = graph.columns[market.entry]
    is_matched = market.owner[columns] == jnp.arange(size, dtype=INT)
    paid, prices = (
        jnp.where(is_matched, x, 0) for x in (graph.costs[market.entry], market.duals[columns])
    )
    used = jnp.where(is_matched, cost.high[market.entry], np.nan)
    rounded = jnp.maximum(jnp.maximum(abs(paid), abs(prices)), now.has_ties * scale)
    blurred, extent, _ = measure_blur(used, rounded, detail)
    blurred |= ~now.has_ties & (abs(prices).sum() > DUAL_LIMIT * abs(finite(used)).sum())
    is_exact = (plan.phases == 0) & ~is_quick & (stage != FEASIBILITY)
    improves = (extent < now.size / PROGRESS) & (now.number < _MOST_AUCTIONS + MOST_PASSES)
    is_done = is_stuck | (is_quick & is_complete & ~blurred) | (is_exact & ~(blurred & improves))
    overran = plan.opens & ~is_complete
    following = jnp.select(
        [is_done, is_quick, overran & (stage == OPENING), overran | (stage == FEASIBILITY)],
        [DONE, OPENING, FEASIBILITY, REOPENING],
        REFINING,
    )
    epsilon *= jnp.where(
        overran, _GROWTH, scale.dtype.type(_SHRINK) ** -plan.phases.astype(scale.dtype)
    )
    duals = now.duals.moved(paid - prices, market.duals)
    words = DUAL_LIMIT * np.finfo(scale.dtype).eps * abs(duals.columns.high[columns])
    is_lost = is_done & is_exact & ~is_stuck & measure_blur(used, words, detail).blurred
    return _Round(
        market.owner,
        market.entry,
        duals,
        following,
        jnp.select(
            [is_quick, is_exact],
            [now.epsilon, 0 * scale],
            jnp.minimum(epsilon, jnp.maximum(limits[1], scale)),
        ),
        jnp.where(is_exact, extent, now.size),
        now.number + 1,
        is_quick,
        is_stuck,
        (plan.phases > 0) & (_ROWS_A_TIE * (market.excess > 0).sum() > size),
        now.was_restarted,
    ), is_lost & ~now.was_restarted


def _sampled_rows(graph: Graph) -> np.ndarray:
    return np.linspace(0, len(graph.starts) - 2, _SAMPLED_ROWS).astype(INT)


def _median(sizes: Array, otherwise: float) -> Float[Array, ""]:
    """Of a few positive ones. Counting compiles faster than a sort."""
    sizes = jnp.where(sizes > 0, sizes, np.inf)
    below = (sizes[:, None] > sizes[None]).sum(1)
    median = jnp.where(2 * below <= (sizes < np.inf).sum() - 1, sizes, 0).max()
    return jnp.where(median > 0, median, otherwise)


def _typical_slack(graph: Graph) -> Float[Array, ""]:
    """The median difference between two entries of a row, where they differ."""
    first, end = (graph.starts[_sampled_rows(graph) + step] for step in (0, 1))
    return _median(abs(graph.costs[first] - graph.costs[(first + end) // 2]), 1)


class _Plan(NamedTuple):
    """What one round does: so many phases of an auction, or with none a search."""

    rows: tuple[Array, Array]
    phases: Array
    epsilon: Array
    scale: Array
    opens: Array
    # A search after ties first levels the duals to within this.
    tolerance: Array
    most_scans: Array


def _run(
    graph: Graph, market: Market, frontier: Frontier, plan: _Plan
) -> tuple[Market, Array, Array]:
    """The market; whether a search or opening phase placed its rows; whether one got stuck."""
    size, bids = len(market.owner), plan.phases > 0
    budgets = [INT(min(each * (size + 64), 2**31 - 1)) for each in (_OPENING_BIDS, _MOST_BIDS)]

    @graph.as_step
    def phase(state: tuple) -> tuple:
        market, number, epsilon, _ = state
        market, waiting = release(graph, market, plan.rows, epsilon)
        is_opening = plan.opens & (number == 0)
        limits = 2 * jnp.maximum(plan.scale, epsilon), jnp.where(is_opening, *budgets) * bids
        market, waiting = bid_until_matched(graph, market, waiting, epsilon, *limits)
        number = jnp.where(is_opening & (waiting > 0), _PHASES + 1, number + 1)
        return market, number, epsilon / _SHRINK, waiting

    market = levelled(graph, market, ~bids & (plan.tolerance > 0), plan.tolerance)
    start = market, INT(0), jnp.where(bids, plan.epsilon, 2 * plan.tolerance), INT(0)
    market, number, _, waiting = while_loop(
        lambda state: state[1] < jnp.maximum(plan.phases, 1), phase, start
    )
    market, left, is_stuck = place_rows(
        graph, market, frontier, jnp.where(bids, 0, waiting), plan.most_scans
    )
    return market, jnp.where(bids, number <= _PHASES, left == 0), is_stuck
