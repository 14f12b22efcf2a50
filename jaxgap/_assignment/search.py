"""The shortest-augmenting-path search, written once over a few primitives.

Each column j has a dual v_j and an owner. The invariant is that every owner's column has the least
slack c_ij - v_j in its row. A new row runs Dijkstra's search over the columns to the nearest free
one, the duals of the columns passed fall so that the path is tight, and the path is flipped
(Jonker and Volgenant, 1987).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._loops import while_loop

INT = np.int32
NONE = INT(-1)


class Lanes(NamedTuple):
    """How a back end works on a vector with one lane a column."""

    index: Int32[Array, " columns"]
    get: Callable  # (vector, lane) -> scalar
    put: Callable  # (vector, lane, scalar) -> vector
    min: Callable  # of floats; NaN counts as -inf
    min_non_negative: Callable  # of keys or integers, passing over the negative ones
    key: Callable  # a float as something that keeps its sign, and its order when non-negative
    unkey: Callable
    relabel: Callable = jnp.where  # (mask, integer, vector), all at least -1


class Frontier(NamedTuple):
    """Dijkstra's search, about to leave `column`, which lies at distance `least`."""

    distance: Array  # keys; a settled column's is negated, so that no offer replaces it
    via: Int32[Array, " columns"]
    least: Float[Array, ""]
    column: Int32[Array, ""]


def first_tied(lanes: Lanes, tied: Bool[Array, " columns"], free: Array) -> Int32[Array, ""]:
    """Among tied columns a free one, since it ends the search at once."""
    width = INT(1 << (len(lanes.index) - 1).bit_length())
    rank = jnp.where(free, lanes.index, lanes.index + width)
    return lanes.min_non_negative(jnp.where(tied, rank, NONE)) & (width - INT(1))


def _settled(lanes: Lanes, distance: Array, column: Array, least: Array) -> Array:
    return lanes.put(distance, column, lanes.key(-jnp.maximum(least, jnp.finfo(least.dtype).tiny)))


def set_out(lanes: Lanes, slack: Array, floor: Array, column: Array) -> Frontier:
    """The frontier of a new row, whose least slack, `floor`, is at `column`."""
    least = jnp.abs(floor - floor)  # zero, or NaN if the row has no valid column
    distance = _settled(lanes, lanes.key(jnp.abs(slack - floor)), column, least)
    return Frontier(distance, jnp.full(lanes.index.shape, NONE), least, column)


def relax(lanes: Lanes, frontier: Frontier, costs: Array, duals: Array, label: Array) -> Frontier:
    """Offer paths through a row that holds the frontier's column, and mark them with `label`."""
    distance, via, least, column = frontier
    shift = least - (lanes.get(costs, column) - lanes.get(duals, column))
    offer = jnp.maximum(lanes.key((costs - duals) + shift), lanes.key(least))
    via = lanes.relabel(offer < distance, label, via)
    return Frontier(jnp.minimum(offer, distance), via, least, column)


def advance(lanes: Lanes, frontier: Frontier, free: Bool[Array, " columns"]) -> Frontier:
    """Settle the nearest open column."""
    nearest = lanes.min_non_negative(frontier.distance)
    column, least = first_tied(lanes, frontier.distance == nearest, free), lanes.unkey(nearest)
    return Frontier(_settled(lanes, frontier.distance, column, least), frontier.via, least, column)


def tightened(lanes: Lanes, frontier: Frontier, duals: Array) -> Array:
    """The duals under which the paths to all settled columns have no slack."""
    shortfall = lanes.unkey(frontier.distance) + frontier.least
    return jnp.where((frontier.distance < 0) & (shortfall > 0), duals - shortfall, duals)


class Search(NamedTuple):
    """The matching so far."""

    placed: Int32[Array, ""]  # how many rows of the queue have a column
    owner: Int32[Array, " columns"]
    duals: Float[Array, " columns"]
    reach: Float[Array, ""]  # the last path's length: inf if there is none, -inf if invalid
    scans: Int32[Array, ""]


def shortest_paths(
    lanes: Lanes, load_row: Callable, queued: Callable, count: Any, start: Search, give_up: Callable
) -> Search:
    """Place rows `queued(start.placed)` to `queued(count - 1)`, unless one fails or `give_up`."""
    get, put = lanes.get, lanes.put
    inf = start.duals.dtype.type(np.inf)

    def place_rows(search: Search) -> Search:
        duals = search.duals

        def best_column(placed: Array, owner: Array) -> tuple[Array, ...]:
            slack = load_row(queued(placed)) - duals
            floor = lanes.min(slack)
            return placed, owner, slack, floor, first_tied(lanes, slack == floor, owner < 0)

        def is_free(state: tuple) -> Array:
            placed, owner, _, floor, column = state
            return (get(owner, column) < 0) & (jnp.abs(floor) < inf) & (placed < count - INT(1))

        def take(state: tuple) -> tuple:
            placed, owner, _, _, column = state
            return best_column(placed + INT(1), put(owner, column, queued(placed)))

        # Most rows of an easy problem find their best column free, and need no search.
        state = while_loop(is_free, take, best_column(search.placed, search.owner))
        placed, owner, slack, floor, column = state

        def is_owned(state: tuple[Frontier, Array]) -> Array:
            return (get(owner, state[0].column) >= 0) & (state[0].least < inf)

        def settle(state: tuple[Frontier, Array]) -> tuple[Frontier, Array]:
            frontier, scans = state
            costs = load_row(get(owner, frontier.column))
            frontier = relax(lanes, frontier, costs, duals, frontier.column)
            return advance(lanes, frontier, owner < 0), scans + INT(1)

        state = (set_out(lanes, slack, floor, column), search.scans)
        frontier, scans = while_loop(is_owned, settle, state)

        def flip(state: tuple) -> tuple:
            column, owner = state
            before = get(frontier.via, column)
            holder = jnp.where(before < 0, queued(placed), get(owner, jnp.maximum(before, INT(0))))
            return before, put(owner, column, holder)

        # Both loops are bounded by the width: a column settles once, and `via` points back in time.
        _, owner = while_loop(lambda state: state[0] >= 0, flip, (frontier.column, owner))
        reach = jnp.where(jnp.abs(floor) < inf, frontier.least, floor)
        return Search(placed + INT(1), owner, tightened(lanes, frontier, duals), reach, scans)

    def unfinished(search: Search) -> Array:
        return (search.placed < count) & (jnp.abs(search.reach) < inf) & ~give_up(search)

    return while_loop(unfinished, place_rows, start)
