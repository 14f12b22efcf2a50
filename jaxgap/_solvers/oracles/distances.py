"""Distances by Bellman and Ford's method, for many problems on one graph, one in each lane.

A CPU relaxes one arc at a time in all lanes, in orders that settle long stretches of a path in one
sweep (Yen, 1970). An accelerator relaxes all arcs at once.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxgap._core.loops import fold_range, repeat, while_loop
from jaxgap._core.numerics import bits
from jaxgap._core.platforms import by_platform
from jaxgap._solvers.assignment.simd import as_one_function, get, put
from jaxgap._solvers.oracles.graph import Graph

Costs = Float[Array, "arcs lanes"]
Distances = Float[Array, "nodes lanes"]
Nodes = Int32[Array, " lanes"]

# The steps that an accelerator takes between checks.
BURST = 16


def keys(graph: Graph, distances: Array) -> Array:
    """What is compared. Non-negative floats are ordered as their bits, which is far quicker."""
    return bits(distances) if graph.has_cycles else distances


def extended(graph: Graph, distances: Array, costs: Array, least_rise: int = 1) -> Array:
    """The `keys` of the distances one arc further on.

    Among cycles each arc adds at least one in the last place. So the way back from the target
    descends strictly, and cannot go round a cycle that costs nothing.
    """
    further = keys(graph, distances + costs)
    return jnp.maximum(further, bits(distances) + least_rise) if graph.has_cycles else further


def at_nodes(distances: Distances, nodes: Nodes) -> Float[Array, " lanes"]:
    return jnp.take_along_axis(distances, nodes[None], 0, "promise_in_bounds")[0]


def settled(
    graph: Graph, costs: Costs, source: Nodes, target: Nodes, least_rise: int = 1
) -> Distances:
    """The distances from `source`. Among cycles, those beyond the target's may be too large."""
    rows = lax.broadcasted_iota("int32", (graph.nodes, len(source)), 0)
    start = jnp.where(rows == source[None], 0, jnp.inf).astype(costs.dtype)
    methods = (partial(method, graph, least_rise) for method in (_by_sweeps, _all_at_once))
    return by_platform(*methods, costs, start, target)


def _by_sweeps(
    graph: Graph, least_rise: int, costs: Costs, start: Distances, target: Nodes
) -> Distances:
    def relax(order: tuple, costs: Costs, step: Array, distances: Distances) -> Distances:
        arc, tail, head = (get(column, step) for column in order)
        offer = extended(graph, get(distances, tail), get(costs, arc), least_rise)
        least = jnp.minimum(offer, keys(graph, get(distances, head)))
        return put(distances, head, bits(least, "float"))

    def sweep(order: tuple, costs: Costs, distances: Distances) -> Distances:
        return fold_range(len(order[0]), partial(relax, order, costs), distances)

    if not graph.sweep.arcs.size:
        return start
    advance = partial(as_one_function, sweep, tuple(graph.sweep), costs)
    return _until_still(graph, advance, start, target) if graph.has_cycles else advance(start)


def _all_at_once(
    graph: Graph, least_rise: int, costs: Costs, start: Distances, target: Nodes
) -> Distances:
    def relax(_: Array, distances: Distances) -> Distances:
        offers = extended(graph, distances[graph.tails], costs, least_rise)
        return bits(keys(graph, distances).at[graph.heads].min(offers), "float")

    return _until_still(graph, partial(repeat, BURST, relax), start, target)


def _until_still(graph: Graph, advance: Any, start: Distances, target: Nodes) -> Distances:
    def step(state: tuple) -> tuple:
        rounds, _, old = state
        new = advance(old)
        moved = keys(graph, new) < keys(graph, old)
        if graph.has_cycles:  # With no negative cost, what lies beyond the target is no way to it.
            moved &= bits(new) <= bits(at_nodes(new, target))[None]
        return rounds + 1, moved.any(), new

    # Each round settles at least one more arc of every path.
    going = lambda state: state[1] & (state[0] < graph.nodes)  # noqa: E731
    return while_loop(going, step, (np.int32(0), np.True_, start))[2]
