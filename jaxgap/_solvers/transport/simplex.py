"""The network simplex method for one transport problem.

The basis is a tree over the columns, the rows and an artificial root, kept strongly feasible so
that ties cannot cycle (Ahuja, Magnanti and Orlin, 1993, chapter 11). Mass starts on artificial arcs
to the root. Their price rises only while mass is left on them, so the duals stay as small as the
answer allows, and a huge cost that no plan needs never enters them.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxgap._core.loops import fold_range, while_loop
from jaxgap._core.status import Status
from jaxgap._solvers.assignment import simd
from jaxgap._solvers.assignment.problem import INT, Index
from jaxgap._solvers.assignment.simd import get, put

PRICE_GROWTH = 4
MAX_PIVOTS_PER_NODE = 2000
# A round that takes longer than this is going in circles on rounding errors.
USUAL_PIVOTS_PER_NODE = 100


class Tree(NamedTuple):
    """The nodes are the columns, the rows, the root and a spare. An arc goes by its lower node."""

    parent: Int32[Array, " nodes"]
    after: Int32[Array, " nodes"]  # the next node in preorder, which wraps round to the root
    before: Int32[Array, " nodes"]
    depth: Int32[Array, " nodes"]
    flow: Float[Array, " nodes"]
    cost: Float[Array, " nodes"]
    dual: Float[Array, " nodes"]  # a node's and its parent's sum to the arc's cost


class _Cycle(NamedTuple):
    """The climb from both ends of an entering arc. Each pair holds the row's side first."""

    nodes: tuple
    lengths: tuple
    room: tuple  # the least flow on an arc that would shrink
    blocking: tuple  # how far up that arc is
    trail: Int32[Array, " both_sides"]


def _both(on_second: Array, new: Any, pair: tuple) -> tuple:
    return jnp.where(on_second, pair[0], new), jnp.where(on_second, new, pair[1])


def _hang(tree: Tree, node: Array) -> Tree:
    """Duals are recomputed from the parent's rather than shifted, so rounding does not build up."""
    parent = get(tree.parent, node)
    return tree._replace(
        depth=put(tree.depth, node, get(tree.depth, parent) + 1),
        dual=put(tree.dual, node, get(tree.cost, node) - get(tree.dual, parent)),
    )


def _link(tree: Tree, first: Index, second: Index) -> Tree:
    return tree._replace(
        after=put(tree.after, first, second), before=put(tree.before, second, first)
    )


def _pivot(tree: Tree, trail: Array, width: int, row: Array, column: Array, cost: Array) -> tuple:
    """Bring in the arc between two nodes. `trail` is scratch space, twice the tree's size."""
    size = INT(len(tree.parent))

    def shrinks(node: Array, on_column_side: Array) -> Array:
        return (node < width) == on_column_side

    def climb(cycle: _Cycle) -> _Cycle:
        side = get(tree.depth, cycle.nodes[1]) > get(tree.depth, cycle.nodes[0])
        node, length, room, blocking = (jnp.where(side, pair[1], pair[0]) for pair in cycle[:4])
        flow = get(tree.flow, node)
        blocks = shrinks(node, side) & ((flow < room) | (side & (flow == room)))
        return _Cycle(
            _both(side, get(tree.parent, node), cycle.nodes),
            _both(side, length + 1, cycle.lengths),
            _both(side, jnp.where(blocks, flow, room), cycle.room),
            _both(side, jnp.where(blocks, length, blocking), cycle.blocking),
            put(cycle.trail, side * size + length, node),
        )

    none, unlimited = (INT(0), INT(0)), (jnp.full_like(cost, np.inf),) * 2
    cycle = _Cycle((row, column), none, unlimited, none, trail)
    _, lengths, room, blocking, trail = while_loop(lambda c: c.nodes[0] != c.nodes[1], climb, cycle)
    amount = jnp.minimum(*room)

    def push(step: Array, flow: Array) -> Array:
        side = step >= lengths[0]
        node = get(trail, step + side * (size - lengths[0]))
        return put(flow, node, get(flow, node) + jnp.where(shrinks(node, side), -amount, amount))

    flow = fold_range(lengths[0] + lengths[1], push, tree.flow)

    # The stem runs from the entering arc up to the leaving one, and is turned upside down.
    side = room[1] <= room[0]
    foot, anchor = side * size, jnp.where(side, row, column)
    top = foot + jnp.where(side, blocking[1], blocking[0])

    def turn(step: Array, arcs: tuple) -> tuple:
        node, lower = get(trail, top - step), get(trail, jnp.maximum(top - step - 1, foot))
        last = lower == node
        parent, flow, costs = arcs
        return (
            put(parent, node, jnp.where(last, anchor, lower)),
            put(flow, node, jnp.where(last, amount, get(flow, lower))),
            put(costs, node, jnp.where(last, cost, get(costs, lower))),
        )

    parent, flow, costs = fold_range(top - foot + 1, turn, (tree.parent, flow, tree.cost))
    return _rethread(tree._replace(parent=parent, flow=flow, cost=costs), trail, foot, top), trail


def _rethread(tree: Tree, trail: Array, foot: Array, top: Array) -> Tree:
    """Give the moved subtree its new order, depths and duals.

    Each stem node in turn brings its old subtree, less that of the stem node below it.
    """
    first = get(trail, foot)
    anchor, spare = get(tree.parent, first), INT(len(tree.parent) - 1)
    # A spare node holds the subtree's old place, and the pieces are chained behind it.
    tree = _link(tree, get(tree.before, get(trail, top)), spare)

    def move_piece(step: Array, state: tuple) -> tuple:
        tree, tail, resume = state
        head = get(trail, foot + step)
        below, level = get(tree.parent, head), get(tree.depth, head)
        below = jnp.where(step > 0, below, -1)

        def is_inside(state: tuple) -> Array:
            depth, _, _, following = state
            return (following != below) & (get(depth, following) > level)

        def visit(state: tuple) -> tuple:
            depth, dual, _, node = state
            hung = _hang(tree._replace(depth=depth, dual=dual), node)
            return hung.depth, hung.dual, node, get(tree.after, node)

        def run(tree: Tree, tail: Array, start: Array) -> tuple:
            state = (tree.depth, tree.dual, tail, start)
            depth, dual, tail, following = while_loop(is_inside, visit, state)
            return tree._replace(depth=depth, dual=dual), tail, following

        tree = _hang(_link(tree, tail, head), head)
        tree, tail, following = run(tree, head, get(tree.after, head))
        following = jnp.where(following == below, resume, following)
        tree = _link(tree, tail, following)
        return run(tree, tail, following)

    tree, tail, right = fold_range(top - foot + 1, move_piece, (tree, spare, spare))
    tree = _link(tree, get(tree.before, spare), right)
    return _link(_link(tree, tail, get(tree.after, anchor)), anchor, first)


class _Round(NamedTuple):
    tree: Tree
    trail: Int32[Array, " both_sides"]
    price: Float[Array, ""]
    pivots_left: Index
    stranded: Any  # whether mass is left on artificial arcs, beyond rounding
    finished: Any


def solve(
    cost: Float[Array, "rows width"],
    mass: Float[Array, " nodes"],
    duals: Float[Array, " nodes"],
    price: Float[Array, ""],
    ceiling: Float[Array, ""],
) -> tuple[Tree, Array]:
    """The optimal tree and its status, for masses that sum to one on each side.

    Artificial arcs first cost `price` more than the feasible `duals`. If mass is left on them at
    a price of `ceiling`, no plan exists.
    """
    rows, width = cost.shape
    root, real = INT(width + rows), cost.dtype.type
    eps, index = np.finfo(real).eps, lax.iota(INT, len(mass))

    def improving_arc(tree: Tree, last_row: Array, least: Array) -> tuple:
        """Scan rows in turn until one has an arc that pays over `least`, for one round at most."""

        def scan(state: tuple) -> tuple:
            scanned, row, *_ = state
            row = jnp.where(row + 1 < rows, row + 1, INT(0))
            u, costs = get(tree.dual, width + row), get(cost, row)
            column = simd.most_negative((costs - tree.dual[:width]) - u)
            v, entry = get(tree.dual, column), get(costs, column)
            depth = (get(tree.depth, width + row) + get(tree.depth, column)).astype(real)
            noise = eps * (abs(u) + abs(v)) * (1 + jnp.sqrt(depth) / 2)
            return scanned + 1, row, column, entry, u - (entry - v) > noise + least

        state: tuple = (INT(0), last_row, INT(0), real(0), np.False_)
        return while_loop(lambda state: (state[0] < rows) & ~state[-1], scan, state)[1:]

    def descend(pivots_before: Index, rounding: Array, state: tuple) -> tuple:
        tree, trail, last_row, pivots_left, _ = state
        # A small dual below a large one in the tree has the large one's error.
        overdue = (pivots_before - pivots_left).astype(real) / (USUAL_PIVOTS_PER_NODE * len(mass))
        least = rounding * jnp.maximum(overdue**4 - 1, 0)
        row, column, entry, pays = improving_arc(tree, last_row, least)

        def enter(_: Array, state: tuple) -> tuple:
            return _pivot(state[0], state[1], width, width + row, column, entry)

        tree, trail = fold_range(pays.astype(INT), enter, (tree, trail))
        return tree, trail, row, pivots_left - 1, pays

    def at_price(now: _Round) -> _Round:
        # The last price lifts one side's duals and sinks the other's, which costs digits. So once
        # all mass has moved, a final round starts from the same duals with that offset taken out.
        side = jnp.where(index < width, real(1), real(-1))
        level = now.tree.dual - side * simd.total(side * mass * now.tree.dual) / 2
        tolls = jnp.where(now.stranded, duals + now.price, level)
        tree = now.tree._replace(cost=jnp.where(now.tree.parent == root, tolls, now.tree.cost))

        def rehang(state: tuple) -> tuple:
            return _hang(*state), get(tree.after, state[1])

        hung, _ = while_loop(lambda s: s[1] != root, rehang, (tree, get(tree.after, root)))
        descent: tuple = (hung, now.trail, INT(0), now.pivots_left, np.True_)
        step = partial(descend, now.pivots_left, eps * simd.total(mass * abs(hung.dual)))
        tree, trail, _, pivots_left, _ = while_loop(lambda s: s[4] & (s[3] > 0), step, descent)
        left = jnp.where(tree.parent == root, tree.flow, 0)
        stranded = jnp.minimum(simd.total(left[:width]), simd.total(left[width:])) > 8 * eps
        finished = ~now.stranded | (stranded & ~(now.price < ceiling)) | (pivots_left <= 0)
        return _Round(tree, trail, now.price * PRICE_GROWTH, pivots_left, stranded, finished)

    after, before = (index + 1) % (root + 1), (index + root) % (root + 1)
    zeros = jnp.zeros_like(mass)
    tree = Tree(
        jnp.full_like(index, root), after, before, jnp.zeros_like(index), mass, zeros, zeros
    )
    budget = INT(min(MAX_PIVOTS_PER_NODE * len(mass), 2**31 - 1))
    start = _Round(tree, jnp.zeros(2 * len(mass), INT), price, budget, np.True_, np.False_)
    end = while_loop(lambda now: ~now.finished, at_price, start)
    status = jnp.where(end.stranded, INT(Status.INFEASIBLE), INT(Status.OK))
    return end.tree, jnp.where(end.pivots_left > 0, status, INT(Status.NOT_CONVERGED))
