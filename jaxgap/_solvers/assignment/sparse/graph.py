"""A square problem by rows, a matching in it, and the scans that auction and search share."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from jaxgap._core.double_word import DoubleWord, two_sum
from jaxgap._core.loops import fold_range, while_loop
from jaxgap._solvers.assignment.problem import INT, NONE, Index
from jaxgap._solvers.assignment.simd import as_one_function, as_one_step, get, put
from jaxgap._solvers.refinement import Shift

State = TypeVar("State")


class Graph(NamedTuple):
    """Row `i` has the entries from `starts[i]` up to `starts[i + 1]`, all of finite cost."""

    starts: Int32[Array, " size+1"]
    rows: Int32[Array, " entries"]
    columns: Int32[Array, " entries"]
    costs: Float[Array, " entries"]

    def as_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        return as_one_step(len(self.costs), step)

    def span(self, row: Index) -> tuple[Array, Array]:
        return get(self.starts, row), get(self.starts, row + 1)

    def slack(self, duals: Array, entry: Index) -> Float[Array, ""]:
        return get(self.costs, entry) - get(duals, get(self.columns, entry))


class Market(NamedTuple):
    """A row is matched if it owns the column of its entry."""

    owner: Int32[Array, " size"]
    entry: Int32[Array, " size"]
    duals: Float[Array, " size"]
    # At most by how much each row's entry is dearer than its best.
    excess: Float[Array, " size"]
    # The rows that wait for a column.
    queue: Int32[Array, " size+1"]


def when(condition: Array, step: Callable[[State], State], state: State) -> State:
    """A loop of one turn or none, since a `cond` would copy the state."""
    return fold_range(condition.astype(INT), lambda _, state: step(state), state)


def by_row(rows: Int32[Array, " entries"], payload: State, size: int) -> tuple[Array, State]:
    """`starts`, and the arrays of `payload` sorted by counting. Those of row `size` come last."""
    blank = jnp.zeros(size + 1, INT), jax.tree.map(jnp.zeros_like, payload)
    return as_one_function(_by_row, rows, payload, *blank)


def _by_row(rows: Array, payload: State, counts: Array, ordered: State) -> tuple[Array, State]:
    def count(entry: Array, counts: Array) -> Array:
        row = get(rows, entry)
        return put(counts, row, get(counts, row) + 1)

    def accumulate(row: Array, ends: Array) -> Array:
        return put(ends, row + 1, get(ends, row + 1) + get(ends, row))

    @partial(as_one_step, len(rows))
    def place(step: Array, state: tuple[Array, State]) -> tuple[Array, State]:
        entry = len(rows) - 1 - step
        row = get(rows, entry)
        ends = put(state[0], row, get(state[0], row) - 1)
        return ends, jax.tree.map(
            lambda ordered, given: put(ordered, get(ends, row), get(given, entry)),
            state[1],
            payload,
        )

    ends = fold_range(len(counts) - 1, accumulate, fold_range(len(rows), count, counts))
    return fold_range(len(rows), place, (ends, ordered))


def reduced_costs(graph: Graph, cost: DoubleWord, duals: Shift) -> Float[Array, " entries"]:
    """`cost` less the duals, right to its own last digits. A loop is quicker than four gathers."""
    return as_one_function(_reduce, graph, cost, duals, jnp.zeros_like(cost.high))


def _reduce(graph: Graph, cost: DoubleWord, duals: Shift, blank: Array) -> Array:
    def reduce(entry: Array, reduced: Array) -> Array:
        places = entry, get(graph.rows, entry), get(graph.columns, entry)
        c, u, v = (
            jax.tree.map(partial(get, place=place), words)
            for words, place in zip((cost, *duals), places, strict=True)
        )
        rest = two_sum(c.high, -v.high)
        lows = (rest.remainder + c.remainder) - (u.remainder + v.remainder)
        return put(reduced, entry, (rest.high - u.high) + lows)

    return fold_range(graph.starts[-1], reduce, blank)


def two_least(graph: Graph, duals: Array, first: Index, end: Index) -> tuple[Index, Array, Array]:
    """Among these entries: the one of least slack, that slack, and the next least."""

    def scan(state: tuple) -> tuple:
        entry, chosen, best, second = state
        slack = graph.slack(duals, entry)
        wins = slack < best
        loser = jnp.where(best > slack, best, slack)
        second = jnp.where(loser < second, loser, second)
        return entry + 1, jnp.where(wins, entry, chosen), jnp.where(wins, slack, best), second

    far = duals.dtype.type(np.inf)
    return while_loop(lambda state: state[0] < end, scan, (first, first, far, far))[1:]


def release(graph: Graph, market: Market, rows: tuple, tolerance: Any) -> tuple[Market, Array]:
    """Queue those of a range of `rows` that have no column within `tolerance` of their best."""
    duals, entries = market.duals, market.entry

    @graph.as_step
    def check(step: Array, state: tuple) -> tuple:
        owner, excess, queue, count = state
        row = rows[0] + step
        entry = get(entries, row)
        column = get(graph.columns, entry)

        def measure(excess: Array) -> Array:
            best = two_least(graph, duals, *graph.span(row))[1]
            return put(excess, row, graph.slack(duals, entry) - best)

        excess = when(
            (get(owner, column) == row) & (get(excess, row) > tolerance),
            graph.as_step(measure),
            excess,
        )
        is_evicted = (get(owner, column) == row) & (get(excess, row) > tolerance)
        owner = put(owner, column, jnp.where(is_evicted, NONE, get(owner, column)))
        return owner, excess, put(queue, count, row), count + (get(owner, column) != row)

    start = market.owner, market.excess, market.queue, INT(0)
    owner, excess, queue, count = fold_range(rows[1] - rows[0], check, start)
    return market._replace(owner=owner, excess=excess, queue=queue), count
