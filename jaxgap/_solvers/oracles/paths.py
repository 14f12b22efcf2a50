"""From distances to paths: walk back from the target, and solve again where rounding may decide."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxgap._core.batching import in_pieces
from jaxgap._core.double_word import DoubleWord, two_sum
from jaxgap._core.loops import cond, in_bursts, repeat, while_loop
from jaxgap._core.numerics import bits, finite
from jaxgap._core.platforms import by_platform
from jaxgap._solvers.oracles.digits import quantum
from jaxgap._solvers.oracles.distances import (
    BURST,
    Costs,
    Distances,
    Nodes,
    at_nodes,
    extended,
    settled,
)
from jaxgap._solvers.oracles.graph import Graph

# A CPU takes so many problems side by side, unless their costs would be more than the second.
_LANES, _MOST_COSTS = 128, 2**26
# A solve names about this many arrays as large as its costs.
_COPIES = 6
# A rival within so many roundings is a near tie. One in so many hops is more than chance.
_ROUNDINGS, _HOPS_A_TIE = 4, 32
# Costs that are multiples of this many roundings of the distance tie only if they truly do.
_ROUND = 256
_MOST_PASSES = 4


class Trips(NamedTuple):
    costs: DoubleWord
    source: Int32[Array, " count"]
    target: Int32[Array, " count"]


class Paths(NamedTuple):
    used: Bool[Array, "count arcs"]
    arrived: Bool[Array, " count"]


def shortest_paths(graph: Graph, _: None, trips: Trips) -> Paths:
    """For a batch along one axis, with valid costs and the rows of the two ends."""
    return by_platform(partial(_in_blocks, graph), partial(_together, graph), trips)


def _in_blocks(graph: Graph, trips: Trips) -> Paths:
    count, solve = len(trips.source), partial(_solve, graph, 1)
    size = min(count, _LANES, max(_MOST_COSTS // graph.arcs, 1))
    if size == count:
        return solve(trips)

    def fill(block: Array, found: Paths) -> Paths:
        # The last is moved back to fit, and so solves a few problems again.
        part = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, block * size, size), trips)
        put = partial(lax.dynamic_update_slice_in_dim, start_index=block * size, axis=0)
        return jax.tree.map(put, found, solve(part))

    blank = Paths(jnp.zeros((count, graph.arcs), bool), jnp.zeros(count, bool))
    return repeat(-(-count // size), fill, blank)


def _together(graph: Graph, trips: Trips) -> Paths:
    scratch = _COPIES * max(graph.arcs, graph.nodes) * trips.costs.high.dtype.itemsize
    return in_pieces(partial(_solve, graph, BURST), trips, scratch)


class _Pass(NamedTuple):
    number: Array
    costs: DoubleWord
    distances: Distances
    paths: Paths
    blurred: Bool[Array, " lanes"]


def _solve(graph: Graph, burst: int, trips: Trips) -> Paths:
    """Each further pass is on reduced costs, which rank the paths alike and have smaller sums."""
    source, target, lanes = trips.source, trips.target, len(trips.source)

    def solve_again(last: _Pass) -> _Pass:
        costs = cond(
            last.number == 0, lambda: last.costs, lambda: _reduced(graph, last, source, target)
        )
        distances = settled(graph, costs.high, source, target)
        paths, blurred = _walk_back(graph, burst, costs.high, distances, source, target)
        if graph.has_cycles:
            length = at_nodes(distances, target)
            blurred = cond(
                blurred.any(), lambda: blurred & ~_is_round(costs, length), lambda: blurred
            )
        return _Pass(last.number + 1, costs, distances, paths, blurred)

    costs = jax.tree.map(jnp.transpose, trips.costs)
    blank = Paths(jnp.zeros((lanes, graph.arcs), bool), jnp.zeros(lanes, bool))
    distances = jnp.zeros((graph.nodes, lanes), costs.high.dtype)
    start = _Pass(jnp.int32(0), costs, distances, blank, jnp.ones(lanes, bool))
    return while_loop(
        lambda last: last.blurred.any() & (last.number < _MOST_PASSES), solve_again, start
    ).paths


def _is_round(costs: DoubleWord, length: Array) -> Bool[Array, " lanes"]:
    units = finite(costs.high) / (_ROUND * quantum(length))[None]
    is_whole = (units == jnp.floor(units)) & ((units > 0) | (finite(costs.high) == 0))
    return (is_whole & (costs.remainder == 0)).all(0)


def _reduced(graph: Graph, last: _Pass, source: Nodes, target: Nodes) -> DoubleWord:
    """Each cost less the rise of a potential along its arc, in the lanes that were blurred."""
    costs, potentials = last.costs, last.distances
    if graph.has_cycles:
        # No reduced cost may be negative. Costs that are rounded down to sum exactly ensure it,
        # as in Gabow's scaling (1985).
        step = quantum(finite(at_nodes(potentials, target)))[None]
        coarse = jnp.floor(costs.high / step) * step
        coarse = jnp.where((coarse == costs.high) & (costs.remainder < 0), coarse - step, coarse)
        potentials = settled(graph, jnp.minimum(coarse, costs.high), source, target, least_rise=0)
        potentials = jnp.minimum(potentials, at_nodes(potentials, target)[None])
    potentials = jnp.where(last.blurred[None], finite(potentials), 0)
    fall = two_sum(potentials[graph.tails], -potentials[graph.heads])
    high = (costs.high + fall.high) + fall.remainder
    reduced = two_sum(high, costs.remainder).where(high < jnp.inf, jnp.inf)
    return DoubleWord(reduced.high, None if costs.low is None else reduced.low)


class _Walk(NamedTuple):
    here: Nodes
    going: Bool[Array, " lanes"]
    used: Bool[Array, "lanes arcs"]
    hops: Int32[Array, " lanes"]
    near_ties: Int32[Array, " lanes"]


def _walk_back(
    graph: Graph, burst: int, costs: Costs, distances: Distances, source: Nodes, target: Nodes
) -> tuple[Paths, Bool[Array, " lanes"]]:
    """The paths, and whether each met so many near ties that rounding may have chosen it."""
    lanes, eps = lax.iota("int32", len(source)), jnp.finfo(costs.dtype).eps
    slots = lax.iota("int32", graph.most_incoming)[:, None]
    first, incoming, tails = map(jnp.asarray, (graph.first, graph.incoming, graph.tails))

    def read(table: Array, *place: Array) -> Array:
        return table.at[place].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def hop(walk: _Walk) -> _Walk:
        start, end = read(first, walk.here)[None], read(first, walk.here + 1)[None]
        arcs = read(incoming, jnp.minimum(start + slots, graph.arcs - 1))
        before = read(distances, read(tails, arcs), lanes[None])
        cost = jnp.where(start + slots < end, read(costs, arcs, lanes[None]), jnp.inf)
        offers = extended(graph, before, cost)
        least = offers.min(0, keepdims=True)
        arc = jnp.where(offers == least, arcs, graph.arcs - 1).min(0)
        reach = bits(least, "float")
        margin = _ROUNDINGS * eps * jnp.maximum(jnp.abs(reach), finite(jnp.abs(cost)))
        # Arcs that cost nothing tie with each other, and add no rounding.
        is_close = (before + cost <= reach + margin) & (cost != 0) & (arcs != arc[None])
        here, hops = jnp.where(walk.going, read(tails, arc), walk.here), walk.hops + walk.going
        return _Walk(
            here,
            walk.going & (here != source) & (hops < graph.nodes),
            walk.used.at[lanes, jnp.where(walk.going, arc, graph.arcs)].set(True, mode="drop"),
            hops,
            walk.near_ties + (walk.going & is_close.any(0)),
        )

    reached, zeros = jnp.isfinite(at_nodes(distances, target)), jnp.zeros_like(lanes)
    used = jnp.zeros((len(lanes), graph.arcs), bool)
    start = _Walk(target, reached & (target != source), used, zeros, zeros)
    loop = while_loop if burst == 1 else partial(in_bursts, burst=burst)
    walk = loop(lambda walk: walk.going.any(), hop, start)
    blurred = (walk.near_ties > 0) & (walk.near_ties * _HOPS_A_TIE >= walk.hops)
    return Paths(walk.used, reached & (walk.here == source)), blurred
