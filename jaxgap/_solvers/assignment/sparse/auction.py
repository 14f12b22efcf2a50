"""One phase of an auction (Bertsekas, 1988). It only gives the search a good start."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxgap._core.loops import while_loop
from jaxgap._core.sweep import stored
from jaxgap._solvers.assignment.problem import INT, Index
from jaxgap._solvers.assignment.simd import get, put
from jaxgap._solvers.assignment.sparse.graph import Graph, Market, two_least

# A bid takes nearly all of its lead, and no epsilon on top. Most rows then hold their best column
# whatever the rounding, and never bid again.
_SHARE = 255 / 256


def bid_until_matched(
    graph: Graph, market: Market, waiting: Index, epsilon: Array, cap: Array, most_bids: Index
) -> tuple[Market, Index]:
    """The market, and how many rows still wait. A bid lowers a dual by `epsilon` to `cap`."""
    ring = INT(len(market.queue))

    def wrapped(place: Array) -> Array:
        return jnp.where(place < ring, place, place - ring)

    @graph.as_step
    def bid(state: tuple) -> tuple:
        (owner, entries, duals, excess, queue), head, waiting, bids = state
        row = get(queue, head)
        entry, best, second = two_least(graph, duals, *graph.span(row))
        column, lead = get(graph.columns, entry), second - best
        step = jnp.clip(_SHARE * lead, epsilon, cap)
        _, row, evicted = stored((step, row, get(owner, column)))
        market = Market(
            put(owner, column, row),
            put(entries, row, entry),
            put(duals, column, get(duals, column) - step),
            put(excess, row, step - lead),
            put(queue, wrapped(head + waiting), evicted),
        )
        return market, wrapped(head + 1), waiting - (evicted < 0), bids + 1

    start = market, INT(0), waiting, INT(0)
    market, _, waiting, _ = while_loop(lambda now: (now[2] > 0) & (now[3] < most_bids), bid, start)
    return market, waiting
