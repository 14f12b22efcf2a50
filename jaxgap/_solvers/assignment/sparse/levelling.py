"""Duals for a matching that is optimal already, by Bellman-Ford's method.

Where many matchings tie, an auction ends on one of the best but leaves noise in the duals. Each row
that a search then placed again would cross all the ties.
"""

import jax.numpy as jnp
from jaxtyping import Array

from jaxgap._core.loops import fold_range, while_loop
from jaxgap._core.sweep import stored
from jaxgap._solvers.assignment.problem import INT
from jaxgap._solvers.assignment.simd import get, put
from jaxgap._solvers.assignment.sparse.graph import Graph, Market, when

# A matching that is not optimal has no such duals, and this many sweeps are all that it costs.
_MOST_SWEEPS = 100


def levelled(graph: Graph, market: Market, is_wanted: Array, tolerance: Array) -> Market:
    """Lower each column that a row prefers to its own. An infinite `excess` marks rows to scan."""
    owner, entries, size = market.owner, market.entry, len(market.owner)

    @graph.as_step
    def scan(row: Array, state: tuple) -> tuple:
        duals, excess, changes = state
        (first, end), own = graph.span(row), get(entries, row)
        is_due = (get(excess, row) > 0) & (get(owner, get(graph.columns, own)) == row)
        held, is_due, row = stored((graph.slack(duals, own), is_due, row))

        def lower_next(state: tuple) -> tuple:
            entry = while_loop(
                lambda at: (at < end) & ~(graph.slack(state[0], at) < held - tolerance),
                lambda at: at + 1,
                state[3],
            )

            def lower(now: tuple) -> tuple:
                column = get(graph.columns, entry)
                duals = put(now[0], column, get(graph.costs, entry) - held)
                return duals, put(now[1], jnp.maximum(get(owner, column), 0), jnp.inf), now[2] + 1

            return *when(entry < end, graph.as_step(lower), state[:3]), entry + 1

        start = duals, put(excess, row, 0), changes, jnp.where(is_due, first, end)
        return while_loop(lambda state: state[3] < end, lower_next, start)[:3]

    def sweep(state: tuple) -> tuple:
        duals, excess, _, count = state
        return *fold_range(size, scan, (duals, excess, INT(0))), count + 1

    start = market.duals, market.excess, is_wanted.astype(INT), INT(0)
    duals, excess, _, _ = while_loop(lambda s: (s[2] > 0) & (s[3] < _MOST_SWEEPS), sweep, start)
    return market._replace(duals=duals, excess=excess)
