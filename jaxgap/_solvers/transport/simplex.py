"""The network simplex method for one transport problem.

Mass starts on artificial arcs to the root, and each round is solved at one price for those:

1. Moving. The price rises only while more than rounding is left on them, so the duals stay as small
   as the answer allows, and a huge cost that no plan needs never enters them.
2. Shedding. Rounded weights seldom balance exactly, so each node may leave an allowance unmoved.
   Nodes that are left with more try to hand it to others. If they cannot, moving goes on.
3. Closing. The artificial arcs are shut and their price, which cost digits, is taken off.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.loops import fold_range, while_loop
from jaxgap._core.numerics import divide
from jaxgap._core.status import Status
from jaxgap._solvers.assignment import simd
from jaxgap._solvers.assignment.problem import INT, Index
from jaxgap._solvers.assignment.simd import get
from jaxgap._solvers.transport.cells import AbstractBlocks
from jaxgap._solvers.transport.proof import meets_margin
from jaxgap._solvers.transport.tree import Arc, Tree, add_flow, flow_at, hang, pivot

PRICE_GROWTH = 4
MAX_PIVOTS_PER_NODE = 2000
# A round that takes longer than this is going in circles on rounding errors.
USUAL_PIVOTS_PER_NODE = 100

MOVING, SHEDDING, CLOSING, DONE = (INT(stage) for stage in range(4))


class Network(NamedTuple):
    """The nodes are those of a `Tree`. The two sides' masses have the same sum, near one."""

    blocks: AbstractBlocks
    mass: DoubleWord
    allowance: Float[Array, " nodes"]
    # Feasible duals. Artificial arcs first cost `price` more than these, and if mass is left on
    # them at a price of `ceiling`, no plan exists.
    duals: Float[Array, " nodes"]
    price: Float[Array, ""]
    ceiling: Float[Array, ""]


class _Round(NamedTuple):
    tree: Tree
    trail: Int32[Array, " both_sides"]
    stage: Index
    price: Float[Array, ""]
    pivots_left: Index
    stranded: Any


def solve(network: Network) -> tuple[Tree, Int32[Array, ""]]:
    """The optimal tree, and its status. One that misses a margin has not converged."""
    index = lax.iota(INT, len(network.duals))
    root, zeros = INT(len(index) - 2), jnp.zeros_like(network.duals)
    tree = Tree(
        parent=jnp.full_like(index, root),
        after=(index + 1) % (root + 1),
        before=(index + root) % (root + 1),
        depth=jnp.zeros_like(index),
        flow=network.mass,
        cost=zeros,
        dual=zeros,
        capacity=zeros,
    )
    budget = INT(min(MAX_PIVOTS_PER_NODE * len(index), 2**31 - 1))
    trail = jnp.zeros(2 * len(index), INT)
    start = _Round(tree, trail, MOVING, network.price, budget, np.False_)
    ring = network.blocks.ring(network.mass.high)
    end = while_loop(lambda now: now.stage < DONE, partial(_play, network, ring), start)
    status = jnp.where(_meets_margins(network, end.tree), Status.OK, Status.NOT_CONVERGED)
    status = jnp.where(end.stranded, Status.INFEASIBLE, status)
    return end.tree, jnp.where(end.pivots_left > 0, status, Status.NOT_CONVERGED).astype(INT)


def _play(network: Network, ring: tuple, now: _Round) -> _Round:
    """Solve at this round's price, and choose the next round."""
    tree, width, allowance = now.tree, network.blocks.width, network.allowance
    moving, shedding = now.stage == MOVING, now.stage == SHEDDING
    artificial = tree.parent == tree.root
    unlimited = moving | (shedding & artificial & (tree.flow.high > allowance))
    capacity = jnp.where(unlimited, np.inf, jnp.where(shedding, allowance, 0))
    tolls = network.duals + jnp.where(moving, now.price, 0)
    tolls = jnp.where(shedding, tree.dual + jnp.where(unlimited, 2, 1) * now.price, tolls)

    def charge(again: Array, tree: Tree) -> Tree:
        """The second time, without the offset that lifts one side's duals and sinks the other's."""
        side = jnp.where(lax.iota(INT, len(tolls)) < width, 1, -1).astype(tolls.dtype)
        mass = network.mass.high
        level = tree.dual - side * divide(simd.total(side * mass * tree.dual), simd.total(mass))
        cost = jnp.where(artificial, jnp.where(again > 0, level, tolls), tree.cost)
        return _rehung(tree._replace(cost=cost))

    tree = fold_range(1 + (now.stage == CLOSING).astype(INT), charge, tree)
    tree, trail, pivots_left = _descend(network, ring, tree._replace(capacity=capacity), now, tolls)

    artificial = tree.parent == tree.root
    left = jnp.where(artificial, tree.flow.high, 0)
    stranded = simd.total(jnp.where(unlimited & (left > allowance), left, 0)) > 0
    unmoved = jnp.minimum(simd.total(left[:width]), simd.total(left[width:]))
    sheds = moving & (2 * unmoved <= simd.total(allowance))
    following = jnp.where(stranded, jnp.where(sheds, SHEDDING, MOVING), CLOSING)
    hopeless = (following == MOVING) & ~(now.price < network.ceiling)
    tree = tree._replace(flow=tree.flow.where(stranded | ~artificial, 0))
    return _Round(
        tree=jax.tree.map(partial(jnp.where, shedding & stranded), now.tree, tree),
        trail=trail,
        stage=jnp.where(hopeless | (now.stage == CLOSING) | (pivots_left <= 0), DONE, following),
        price=now.price * jnp.where(following == MOVING, PRICE_GROWTH, 1),
        pivots_left=pivots_left,
        stranded=stranded,
    )


def _rehung(tree: Tree) -> Tree:
    def visit(state: tuple) -> tuple:
        return hang(*state), get(tree.after, state[1])

    start = tree, get(tree.after, tree.root)
    return while_loop(lambda state: state[1] != tree.root, visit, start)[0]


def _descend(
    network: Network, ring: tuple, tree: Tree, now: _Round, tolls: Array
) -> tuple[Tree, Array, Index]:
    """Pivot until no arc pays."""
    blocks, width, (following, live) = network.blocks, network.blocks.width, ring
    as_step = partial(simd.as_one_step, len(tolls))
    real, root = tolls.dtype.type, tree.root
    eps = np.finfo(real).eps
    is_capped = now.stage != MOVING
    rounding = eps * simd.total(network.mass.high * abs(tree.dual))

    def improving_arc(tree: Tree, last_block: Array, least: Array) -> tuple:
        """Scan blocks in turn, for one round at most, until some arc pays over `least`."""

        def gain(arc: Arc) -> Float[Array, ""]:
            u, v = get(tree.dual, arc.row), get(tree.dual, arc.column)
            depth = (get(tree.depth, arc.row) + get(tree.depth, arc.column)).astype(real)
            noise = eps * (abs(u) + abs(v)) * (1 + jnp.sqrt(depth) / 2)
            return (u - (arc.cost - v)) - (noise + least)

        @as_step
        def scan(state: tuple) -> tuple:
            # With more than eight results to compute, XLA does not compile a loop whole.
            scanned, block, best, most = state
            block = get(following, block)
            cell = blocks.best_cell(block, tree.dual)
            paid = gain(blocks.arc_at(cell))
            return scanned + 1, block, jnp.where(paid > most, cell, best), jnp.fmax(paid, most)

        def goes_on(state: tuple) -> Array:
            return (state[0] < live) & ((state[0] < blocks.compared()) | (state[-1] <= 0))

        @as_step
        def to_root(turn: Array, best: tuple[Arc, Array]) -> tuple[Arc, Array]:
            # The turn is zero. What does not depend on it, XLA computes for every pivot.
            capacity, slack = tree.capacity + turn.astype(real), tolls + turn.astype(real)
            is_open = (capacity > 0) & (capacity < np.inf)
            node = simd.most_negative(jnp.where(is_open, slack - tree.dual, 1))
            ends = jnp.where(node < width, root, node), jnp.where(node < width, node, root)
            arc = Arc(*ends, get(tolls, node))
            better = get(is_open, node) & (gain(arc) > best[1])
            return jax.tree.map(partial(jnp.where, better), (arc, gain(arc)), best)

        start: tuple = (INT(0), last_block, jnp.zeros(2, INT), real(0))
        _, block, cell, most = while_loop(goes_on, scan, start)
        arc, most = fold_range(
            (now.stage == SHEDDING).astype(INT), to_root, (blocks.arc_at(cell), most)
        )
        return block, arc, most > 0

    @as_step
    def step(state: tuple) -> tuple:
        tree, trail, block, pivots_left, _ = state
        # A small dual below a large one in the tree has the large one's error.
        overdue = (now.pivots_left - pivots_left).astype(real) / (
            USUAL_PIVOTS_PER_NODE * len(tolls)
        )
        block, arc, found = improving_arc(tree, block, rounding * jnp.maximum(overdue**4 - 1, 0))
        enter = as_step(lambda _, state: pivot(state[0], state[1], width, arc, is_capped))
        tree, trail = fold_range(found.astype(INT), enter, (tree, trail))
        return tree, trail, block, pivots_left - 1, found

    start: tuple = (tree, now.trail, INT(0), now.pivots_left, np.True_)
    tree, trail, _, pivots_left, _ = while_loop(lambda s: s[4] & (s[3] > 0), step, start)
    return tree, trail, pivots_left


def _meets_margins(network: Network, tree: Tree) -> Bool[Array, ""]:
    """Whether no flow is negative, and each node's add up to its mass."""
    flow = tree.flow.where(tree.parent != tree.root, 0)

    def credit(node: Array, moved: DoubleWord) -> DoubleWord:
        return add_flow(moved, get(tree.parent, node), flow_at(flow, node))

    moved = fold_range(tree.root, credit, flow)
    met = meets_margin(moved, network.mass, network.allowance) & (flow.high >= 0)
    return simd.total((~met).astype(INT)) == 0
