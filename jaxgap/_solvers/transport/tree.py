"""The basis of the network simplex method, and its pivot.

The basis is a tree over the columns, the rows and an artificial root, kept strongly feasible so
that ties cannot cycle (Ahuja, Magnanti and Orlin, 1993, chapter 11).
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.loops import fold_range, while_loop
from jaxgap._core.sweep import stored
from jaxgap._solvers.assignment.problem import INT, NONE, Index
from jaxgap._solvers.assignment.simd import as_one_step, get, put


class Tree(NamedTuple):
    """The nodes are the columns, the rows, the root and a spare. An arc goes by its lower node."""

    parent: Int32[Array, " nodes"]
    after: Int32[Array, " nodes"]  # the next node in preorder, which wraps round to the root
    before: Int32[Array, " nodes"]
    depth: Int32[Array, " nodes"]
    # In single floats, a depot's flow would lose digits to each of its many small shipments.
    flow: DoubleWord
    cost: Float[Array, " nodes"]
    dual: Float[Array, " nodes"]  # a node's and its parent's sum to the arc's cost
    # The most that a node's arc to the root may carry. An arc that fills up is closed for good.
    capacity: Float[Array, " nodes"]

    @property
    def root(self) -> np.int32:
        return INT(len(self.parent) - 2)


class Arc(NamedTuple):
    """An arc that is to enter the tree. Either end may be the root."""

    row: Index
    column: Index
    cost: Float[Array, ""]


class _Block(NamedTuple):
    """The arc that limits how much can go round a cycle."""

    room: DoubleWord
    place: Index  # on the trail; -1 for the entering arc itself


class _Cycle(NamedTuple):
    """The climb from both ends of an entering arc. Each pair holds the row's side first."""

    nodes: tuple
    lengths: tuple
    block: _Block
    trail: Int32[Array, " both_sides"]


def flow_at(flow: DoubleWord, node: Index) -> DoubleWord:
    return jax.tree.map(lambda part: get(part, node), flow)


def add_flow(flow: DoubleWord, node: Index, change: DoubleWord) -> DoubleWord:
    return _with_flow(flow, node, stored(flow_at(flow, node)).plus(change))


def _with_flow(flow: DoubleWord, node: Index, value: DoubleWord) -> DoubleWord:
    return jax.tree.map(lambda part, new: put(part, node, new), flow, value)


def _select(condition: Bool[Array, ""], chosen: Any, otherwise: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def _both(on_second: Array, new: Any, pair: tuple) -> tuple:
    return _select(on_second, pair[0], new), _select(on_second, new, pair[1])


def _precedes(first: DoubleWord, second: DoubleWord, on_a_tie: Any) -> Bool[Array, ""]:
    lower = (first.remainder < second.remainder) | (on_a_tie & (first.low == second.low))
    return (first.high < second.high) | ((first.high == second.high) & lower)


def hang(tree: Tree, node: Array) -> Tree:
    """Duals are recomputed from the parent's rather than shifted, so rounding does not build up."""
    parent = get(tree.parent, node)
    return tree._replace(
        depth=put(tree.depth, node, get(tree.depth, parent) + 1),
        dual=put(tree.dual, node, get(tree.cost, node) - get(tree.dual, parent)),
    )


def _read_first(tree: Tree, *places: Array) -> tuple[Array, ...]:
    """Before any write at one of them, or XLA would copy the array that another came from."""
    return stored((tree.capacity[0], *places))[1:]


def _link(tree: Tree, first: Index, second: Index) -> Tree:
    return tree._replace(
        after=put(tree.after, first, second), before=put(tree.before, second, first)
    )


def pivot(tree: Tree, trail: Array, width: int, arc: Arc, is_capped: Array) -> tuple[Tree, Array]:
    """Send as much as can go along `arc`. `trail` is scratch space, twice the tree's size."""
    size = len(tree.parent)

    def shrinks(node: Array, on_column_side: Any) -> Array:
        return (node < width) == on_column_side

    @partial(as_one_step, size)
    def climb(cycle: _Cycle) -> _Cycle:
        side = get(tree.depth, cycle.nodes[1]) > get(tree.depth, cycle.nodes[0])
        node, length = (jnp.where(side, pair[1], pair[0]) for pair in cycle[:2])
        here = _Block(flow_at(tree.flow, node), side * INT(size) + length)
        blocks = shrinks(node, side) & _precedes(here.room, cycle.block.room, on_a_tie=side)
        return _Cycle(
            _both(side, get(tree.parent, node), cycle.nodes),
            _both(side, length + 1, cycle.lengths),
            _select(blocks, here, cycle.block),
            put(cycle.trail, here.place, node),
        )

    zero = jnp.zeros_like(arc.cost)
    cycle = _Cycle(arc[:2], (INT(0), INT(0)), _Block(DoubleWord(zero + np.inf, zero), NONE), trail)
    apexes, lengths, block, trail = while_loop(lambda c: c.nodes[0] != c.nodes[1], climb, cycle)

    @partial(as_one_step, size)
    def fill(side: Array, state: tuple[_Block, Index]) -> tuple[_Block, Index]:
        """An arc to the root may fill up first: one that grows atop this side, or the new one."""
        length = jnp.where(side, lengths[1], lengths[0])
        place = jnp.where(length > 0, side * size + length - 1, NONE)
        node = jnp.where(length > 0, get(trail, place), jnp.where(side, arc.row, arc.column))
        left = get(tree.capacity, node) - jnp.where(length > 0, get(tree.flow.high, node), 0)
        fills = ((length == 0) | ~shrinks(node, side > 0)) & (left < state[0].room.high)
        return _select(fills, (_Block(DoubleWord(jnp.maximum(left, 0), zero), place), node), state)

    sides = jnp.where(is_capped & (apexes[0] == tree.root), INT(2), INT(0))
    (amount, top), full = fold_range(sides, fill, (block, INT(size - 1)))

    @partial(as_one_step, size)
    def push(step: Array, flow: DoubleWord) -> DoubleWord:
        side = step >= lengths[0]
        node = get(trail, step + side * (size - lengths[0]))
        return add_flow(flow, node, _select(shrinks(node, side), amount.negated(), amount))

    flow = fold_range(lengths[0] + lengths[1], push, tree.flow)
    tree = tree._replace(flow=flow, capacity=put(tree.capacity, full, 0))

    @partial(as_one_step, size)
    def exchange(_: Array, tree: Tree) -> Tree:
        foot, anchor = (top >= size) * INT(size), jnp.where(top >= size, arc.row, arc.column)
        return _rethread(
            _turn(tree, trail, foot, top, (anchor, amount, arc.cost)), trail, foot, top
        )

    return fold_range((top >= 0).astype(INT), exchange, tree), trail


def _turn(tree: Tree, trail: Array, foot: Index, top: Index, entering: tuple) -> Tree:
    """The stem runs from the entering arc up to the leaving one, and is turned upside down."""

    @partial(as_one_step, len(tree.parent))
    def turn(step: Array, arcs: tuple) -> tuple:
        node, lower = get(trail, top - step), get(trail, jnp.maximum(top - step - 1, foot))
        parent, flow, cost = arcs
        own = _select(lower == node, entering, (lower, flow_at(flow, lower), get(cost, lower)))
        return put(parent, node, own[0]), _with_flow(flow, node, own[1]), put(cost, node, own[2])

    parent, flow, cost = fold_range(top - foot + 1, turn, (tree.parent, tree.flow, tree.cost))
    return tree._replace(parent=parent, flow=flow, cost=cost)


def _rethread(tree: Tree, trail: Array, foot: Index, top: Index) -> Tree:
    """Give the moved subtree its new order, depths and duals.

    Each stem node in turn brings its old subtree, less that of the stem node below it.
    """
    first = get(trail, foot)
    anchor, spare = get(tree.parent, first), INT(len(tree.parent) - 1)
    # A spare node holds the subtree's old place, and the pieces are chained behind it.
    tree = _link(tree, get(tree.before, get(trail, top)), spare)

    @partial(as_one_step, len(tree.parent))
    def move_piece(step: Array, state: tuple) -> tuple:
        tree, tail, resume = state
        head = get(trail, foot + step)
        below, level = get(tree.parent, head), get(tree.depth, head)
        head, level = _read_first(tree, head, level)
        below = jnp.where(step > 0, below, -1)

        def is_inside(state: tuple) -> Array:
            depth, _, _, following = state
            return (following != below) & (get(depth, following) > level)

        def visit(state: tuple) -> tuple:
            depth, dual, _, node = state
            hung = hang(tree._replace(depth=depth, dual=dual), node)
            return hung.depth, hung.dual, node, get(tree.after, node)

        def run(tree: Tree, tail: Array, start: Array) -> tuple:
            state = (tree.depth, tree.dual, tail, start)
            depth, dual, tail, following = while_loop(is_inside, visit, state)
            return tree._replace(depth=depth, dual=dual), tail, following

        tree = hang(_link(tree, tail, head), head)
        tree, tail, following = run(tree, head, get(tree.after, head))
        following = jnp.where(following == below, resume, following)
        tree = _link(tree, tail, following)
        return run(tree, tail, following)

    tree, tail, right = fold_range(top - foot + 1, move_piece, (tree, spare, spare))
    tree = _link(tree, *_read_first(tree, get(tree.before, spare), right))
    return _link(_link(tree, tail, get(tree.after, anchor)), anchor, first)
