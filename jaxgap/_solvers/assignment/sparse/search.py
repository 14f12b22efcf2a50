"""Shortest augmenting paths by Dijkstra's search with a heap."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._core.loops import fold_range, while_loop
from jaxgap._core.sweep import stored
from jaxgap._solvers.assignment.problem import INT, Index
from jaxgap._solvers.assignment.simd import get, put
from jaxgap._solvers.assignment.sparse import heap
from jaxgap._solvers.assignment.sparse.graph import Graph, Market, two_least, when


class Frontier(NamedTuple):
    """Between searches every distance is infinite, and the rest is scratch space."""

    distance: Float[Array, " size"]
    via: Int32[Array, " size"]  # the entry by which each column was reached
    touched: Int32[Array, " size+1"]
    reached: Index  # how many were touched
    pending: heap.Heap
    nearest: Index  # of the free columns
    bound: Float[Array, ""]  # its distance

    @staticmethod
    def blank(graph: Graph) -> "Frontier":
        size, dtype = len(graph.starts) - 1, graph.costs.dtype
        # Each entry is offered at most once in a search, which bounds the heap.
        pending = heap.empty(len(graph.costs), dtype)
        far, labels = jnp.full(size, np.inf, dtype), jnp.zeros(size + 1, INT)
        return Frontier(far, labels[1:], labels, INT(0), pending, INT(0), dtype.type(0))


def place_rows(
    graph: Graph, market: Market, frontier: Frontier, waiting: Index, most_scans: Array
) -> tuple[Market, Array, Bool[Array, ""]]:
    """The market, how many rows still wait, and whether one of them can never be placed."""
    real = market.duals.dtype.type

    @graph.as_step
    def place(state: tuple) -> tuple:
        owner, entries, duals, frontier, placed, scans, _ = state
        row = get(market.queue, placed)
        frontier, scanned = _search(graph, owner, entries, duals, frontier, row)
        is_stuck = ~(frontier.bound < np.inf)

        def settle(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            column = get(frontier.touched, step)
            gain = stored(jnp.maximum(frontier.bound - get(state[1], column), 0))
            return put(state[0], column, get(state[0], column) - gain), put(
                state[1], column, np.inf
            )

        count = jnp.where(is_stuck, 0, frontier.reached)
        duals, distance = fold_range(count, settle, (duals, frontier.distance))
        owner, entries = _flipped(graph, owner, entries, frontier, row, is_stuck)
        frontier = frontier._replace(distance=distance)
        return owner, entries, duals, frontier, placed + ~is_stuck, scans + scanned, is_stuck

    def goes_on(state: tuple) -> Array:
        *_, placed, scans, is_stuck = state
        return (placed < waiting) & (scans < most_scans) & ~is_stuck

    start = *market[:3], frontier, INT(0), real(0), np.False_
    owner, entries, duals, _, placed, _, is_stuck = while_loop(goes_on, place, start)
    return market._replace(owner=owner, entry=entries, duals=duals), waiting - placed, is_stuck


def _search(
    graph: Graph, owner: Array, entries: Array, duals: Array, scratch: Frontier, row: Array
) -> tuple[Frontier, Array]:
    """From `row` to the nearest free column; and the number of rows scanned."""
    real = duals.dtype.type
    chosen, floor, _ = two_least(graph, duals, *graph.span(row))
    column = get(graph.columns, chosen)
    bound = jnp.where(get(owner, column) < 0, real(0), real(np.inf))
    start = scratch._replace(
        via=put(scratch.via, column, chosen),
        reached=INT(0),
        pending=scratch.pending._replace(size=INT(0)),
        nearest=column,
        bound=bound,
    )

    @graph.as_step
    def visit(state: tuple) -> tuple:
        """Offer the entries of a row at distance `level`, and take the nearest column left."""
        now, (first, end), level, held, scans = state

        def offer_at(entry: Array) -> Array:
            offer = (graph.slack(duals, entry) - held) + level
            return jnp.where(offer > level, offer, level)

        def relax(state: tuple[Frontier, Array]) -> tuple[Frontier, Array]:
            now, entry = state

            def is_idle(entry: Array) -> Array:
                offer, known = offer_at(entry), get(now.distance, get(graph.columns, entry))
                return (entry < end) & ~((offer < now.bound) & (offer < known))

            entry = while_loop(is_idle, lambda entry: entry + 1, entry)

            def reach(now: Frontier) -> Frontier:
                return _reached(now, graph, owner, entry, offer_at(entry))

            return when(entry < end, graph.as_step(reach), now), entry + 1

        now, _ = while_loop(lambda state: state[1] < end, relax, (now, first))
        pending, level, column = heap.pop(now.pending)
        row = get(owner, column)
        first, end = graph.span(row)
        # A column that was reached again by a shorter path has had its turn.
        end = jnp.where(level == get(now.distance, column), end, first)
        held = graph.slack(duals, get(entries, row))
        return now._replace(pending=pending), (first, end), level, held, scans + 1

    state = start, graph.span(row), real(0), floor, real(0)
    end, *_, scans = while_loop(lambda state: state[2] < state[0].bound, visit, state)
    return end, scans


def _reached(now: Frontier, graph: Graph, owner: Array, entry: Array, offer: Array) -> Frontier:
    column = get(graph.columns, entry)
    offer, is_new = stored((offer, get(now.distance, column) == np.inf))
    is_free = get(owner, column) < 0
    return Frontier(
        distance=put(now.distance, column, offer),
        via=put(now.via, column, entry),
        touched=put(now.touched, now.reached, column),
        reached=now.reached + is_new,
        pending=heap.push(now.pending, offer, column),
        nearest=jnp.where(is_free, column, now.nearest),
        bound=jnp.where(is_free, offer, now.bound),
    )


def _flipped(
    graph: Graph, owner: Array, entries: Array, path: Frontier, new_row: Array, is_stuck: Array
) -> tuple[Array, Array]:
    """Each row on the path moves to the column that it reached."""

    def flip(state: tuple) -> tuple:
        owner, entries, column, _ = state
        entry = get(path.via, column)
        row = get(graph.rows, entry)
        _, left = stored((path.bound, get(graph.columns, get(entries, row))))
        return put(owner, column, row), put(entries, row, entry), left, row == new_row

    return while_loop(lambda state: ~state[3], flip, (owner, entries, path.nearest, is_stuck))[:2]
