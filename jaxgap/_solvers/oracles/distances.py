"""Distances on one graph under many whole-numbered costs, one problem in each lane.

A CPU relaxes one arc at a time in all lanes, following a `schedule`. An accelerator relaxes all
arcs at once, as Bellman and Ford do. Whole numbers add alike in any order, so the two agree.
"""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, Int32

from jaxgap._core.loops import fold_range, repeat, while_loop
from jaxgap._core.platforms import by_platform
from jaxgap._solvers.assignment.simd import as_one_function, get, put
from jaxgap._solvers.oracles.graph import Graph
from jaxgap._solvers.oracles.schedule import schedule_of

Lengths = Int[Array, "arcs lanes"]
Distances = Int[Array, "nodes lanes"]

# The steps that an accelerator takes between checks.
BURST = 16


def far(dtype: Any) -> int:
    """What stands for infinity. Twice it does not overflow, and a float holds it exactly."""
    top = 1 << 8 * np.dtype(dtype).itemsize - 2
    return top - (top >> 24)


def settled(graph: Graph, lengths: Lengths, source: Int32[Array, " lanes"]) -> Distances:
    """From `source`, and at most `far`. Among cycles, no length may be negative."""
    rows = lax.broadcasted_iota("int32", (graph.nodes, len(source)), 0)
    start = (rows != source[None]).astype(lengths.dtype) * far(lengths.dtype)
    return by_platform(partial(_in_order, graph), partial(_all_at_once, graph), lengths, start)


def _in_order(graph: Graph, lengths: Array, start: Distances) -> Distances:
    plan = schedule_of(graph)
    if plan.triangles.size:
        more = (0, plan.links - graph.arcs, 0), (0, 0, 0)
        lengths = lax.pad(lengths, lengths.dtype.type(far(lengths.dtype)), more)
        lengths = as_one_function(_shortcuts, tuple(plan.triangles), lengths.at[graph.arcs].set(0))
    if not plan.steps.size:
        return start
    stages, down = jnp.asarray(plan.stages), len(plan.stages) - 2

    def run_stage(stage: Any, distances: Distances) -> Distances:
        span = stages[stage], stages[stage + 1]
        return as_one_function(_relax, tuple(plan.steps), span, lengths, distances)

    def advance(state: tuple) -> tuple:
        stage, before, distances = state
        distances = run_stage(stage, distances)
        after = distances[plan.core]
        # Distances only fall, so the sweeps end: each settles another arc of every path.
        again = (stage == 0) | (after != before).any()
        following = jnp.where(again, stage % (down - 1) + 1, down)
        return jnp.where(stage == down, -1, following), after, distances

    if not graph.has_cycles:
        return run_stage(0, start)
    return while_loop(lambda state: state[0] >= 0, advance, (np.int32(0), start[plan.core], start))[
        2
    ]


def _shortcuts(triangles: tuple, lengths: Array) -> Array:
    def lower(step: Array, lengths: Array) -> Array:
        link, first, second = (get(column, step) for column in triangles)
        offer = get(lengths, first) + get(lengths, second)
        return put(lengths, link, lax.min(offer, get(lengths, link)))

    return fold_range(len(triangles[0]), lower, lengths)


def _relax(steps: tuple, span: tuple, lengths: Array, distances: Distances) -> Distances:
    def lower(state: tuple) -> tuple:
        step, distances = state
        link, tail, head = (get(column, step) for column in steps)
        offer = get(distances, tail) + get(lengths, link)
        return step + 1, put(distances, head, lax.min(offer, get(distances, head)))

    return while_loop(lambda state: state[0] < span[1], lower, (span[0], distances))[1]


def _all_at_once(graph: Graph, lengths: Array, start: Distances) -> Distances:
    def relax(_: Array, distances: Distances) -> Distances:
        return distances.at[graph.heads].min(distances[graph.tails] + lengths)

    def burst(state: tuple) -> tuple:
        distances = repeat(BURST, relax, state[1])
        return (distances != state[1]).any(), distances

    return while_loop(lambda state: state[0], burst, (np.True_, start))[1]
