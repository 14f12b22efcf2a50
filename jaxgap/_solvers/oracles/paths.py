"""Shortest paths under real costs, by Gabow's scaling (1985).

Costs are rounded down to whole units, which add exactly. Where that may have chosen the path, the
next pass takes reduced costs, which rank the paths alike and allow a far smaller unit.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._core.batching import in_pieces
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.loops import cond, in_bursts, repeat, while_loop
from jaxgap._core.numerics import finite
from jaxgap._core.platforms import by_platform
from jaxgap._solvers.oracles.digits import quantum
from jaxgap._solvers.oracles.distances import BURST, Distances, far, settled
from jaxgap._solvers.oracles.graph import Graph

# A CPU takes so many problems side by side, unless their costs would be more than the second.
_LANES, _MOST_COSTS = 96, 2**26
# A solve names about this many arrays as large as its costs.
_COPIES = 6
# The first pass looks for paths that cost as much as this many average arcs for each hop across.
_DETOUR = 8
# A rival within so many units is a near tie. One in so many hops is more than chance.
_MARGIN, _HOPS_A_TIE = 64, 32
# Passes find paths and reduce the costs in turn.
_MOST_PASSES = 9


class Trips(NamedTuple):
    costs: DoubleWord
    source: Int32[Array, " count"]
    target: Int32[Array, " count"]


class Paths(NamedTuple):
    used: Bool[Array, "count arcs"]
    arrived: Bool[Array, " count"]


def shortest_paths(graph: Graph, trips: Trips) -> Paths:
    """For a batch along one axis, whose ends are rows of the graph."""
    return by_platform(partial(_in_blocks, graph), partial(_together, graph), trips)


def _in_blocks(graph: Graph, trips: Trips) -> Paths:
    count, solve = len(trips.source), partial(_solve, graph, 1)
    # Narrower blocks are no quicker, since they are not vectorised.
    blocks = max(count // _LANES, -(-count * graph.arcs // _MOST_COSTS), 1)
    if blocks == 1:
        return solve(trips)
    size = -(-count // blocks)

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
    # By arc and then by lane.
    costs: DoubleWord
    unit: Float[Array, " lanes"]
    paths: Paths
    again: Bool[Array, " lanes"]


def _solve(graph: Graph, burst: int, trips: Trips) -> Paths:
    def run(last: _Pass) -> _Pass:
        costs, unit, finds_paths = last.costs, last.unit, last.number % 2 == 0
        # With each arc a unit longer, the way back cannot go round a cycle that costs nothing.
        lengths = _in_units(graph, costs, unit[None])[0]
        distances = settled(graph, lengths + finds_paths.astype(lengths.dtype), trips.source)

        def walk() -> tuple[Paths, Array]:
            paths, again = _walk_back(graph, burst, trips._replace(costs=costs), unit, distances)
            # Among cycles the first unit was a guess, and may be too small to reach the target.
            return paths, again | (~paths.arrived & (last.number == 0) & graph.has_cycles)

        paths, again = cond(finds_paths, walk, lambda: (last.paths, last.again))
        # A loop that runs at most once, since a branch would copy the costs.
        return while_loop(
            lambda state: state[0],
            lambda state: (jnp.array(False), _refined(graph, state[1], distances)),
            (~finds_paths, _Pass(last.number + 1, costs, unit, paths, again)),
        )[1]

    lanes, costs = len(trips.source), jax.tree.map(jnp.transpose, trips.costs)
    sampled = min(_DETOUR * graph.hops_across, graph.arcs) if graph.has_cycles else graph.arcs
    unit = _unit(graph, costs.high[:: graph.arcs // sampled])
    blank = Paths(jnp.zeros((lanes, graph.arcs), bool), jnp.zeros(lanes, bool))
    start = _Pass(jnp.int32(0), costs, unit, blank, jnp.ones(lanes, bool))
    return while_loop(lambda now: now.again.any() & (now.number < _MOST_PASSES), run, start).paths


def _unit(graph: Graph, costs: Float[Array, "arcs lanes"]) -> Float[Array, " lanes"]:
    """The smallest in which all the finite ones among these costs add up to well under `far`."""
    # Negative lengths need more room, since they may be subtracted from `far`.
    digits = 8 * costs.dtype.itemsize - (3 if graph.has_cycles else 4)
    sizes = jnp.abs(finite(costs))
    total, scaled = sizes.sum(0), (sizes * 2.0**-digits).sum(0)
    return jnp.where(total < jnp.inf, quantum(total, digits), quantum(scaled, 0))


def _in_units(graph: Graph, costs: DoubleWord, unit: Array) -> tuple[Array, Array]:
    """Each cost as a whole number of units, at most `far`, and what is left of it."""
    kind = jnp.dtype(f"int{8 * unit.dtype.itemsize}")
    most, scale = far(kind), 1 / unit
    units = jnp.trunc(costs.high * scale)
    # Costs that are refused anyway must not keep the sweeps going.
    units = jnp.where(units < most, jnp.maximum(units, 0 if graph.has_cycles else -most), most)
    whole, rest = units.astype(kind), costs.high - units * unit
    if costs.low is None:
        return whole, rest
    more = (jnp.floor if graph.has_cycles else jnp.trunc)((rest + costs.low) * scale)
    more = jnp.where((units < most) & (costs.high > (0 if graph.has_cycles else -jnp.inf)), more, 0)
    return whole + more.astype(kind), (rest - more * unit) + costs.low


def _refined(graph: Graph, last: _Pass, potentials: Distances) -> _Pass:
    """The next pass's costs and unit. A lane that needs none keeps its own."""
    unit, (used, arrived) = last.unit[None], last.paths
    whole, rest = _in_units(graph, last.costs, unit)
    # Paths then differ by more than their extra units can add up to, so the ties were true.
    step = 1 << graph.nodes.bit_length()
    is_round = ((rest == 0) & (whole & (step - 1) == 0)) | (last.costs.high == jnp.inf)
    blurred = last.again & arrived & ~is_round.all(0)
    slack = whole + (potentials[graph.tails] - potentials[graph.heads])
    reduced = slack.astype(unit.dtype) * unit + rest
    finer = _unit(graph, jnp.where(used.T | (reduced < 0), reduced, 0))
    costs = last.costs.where(~blurred[None], 0)
    return last._replace(
        costs=costs._replace(high=jnp.where(blurred[None], reduced, costs.high)),
        unit=jnp.where(blurred, finer, jnp.where(arrived, last.unit, _unit(graph, costs.high))),
        again=blurred | (last.again & ~arrived),
    )


class _Walk(NamedTuple):
    here: Int32[Array, " lanes"]
    going: Bool[Array, " lanes"]
    used: Bool[Array, "lanes arcs"]
    hops: Int32[Array, " lanes"]
    near_ties: Int32[Array, " lanes"]


def _walk_back(
    graph: Graph, burst: int, trips: Trips, unit: Array, distances: Distances
) -> tuple[Paths, Bool[Array, " lanes"]]:
    """The paths, and whether each met so many near ties that rounding may have chosen it."""
    (costs, source, target), most = trips, far(distances.dtype)
    lanes, slots = lax.iota("int32", len(source)), lax.iota("int32", graph.most_incoming)[:, None]
    first, incoming, tails = map(jnp.asarray, (graph.first, graph.incoming, graph.tails))

    def read(table: Array, *place: Array) -> Array:
        return table.at[place].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def hop(walk: _Walk) -> _Walk:
        start, end = read(first, walk.here)[None], read(first, walk.here + 1)[None]
        arcs = read(incoming, jnp.minimum(start + slots, end - 1).clip(0))
        before = read(distances, read(tails, arcs), lanes[None])
        cost = jax.tree.map(lambda part: read(part, arcs, lanes[None]), costs)
        length = jnp.where(start + slots < end, _in_units(graph, cost, unit[None])[0], most) + 1
        reach = read(distances, walk.here, lanes)[None]
        slack = before + length - reach
        arc = jnp.where(slack == 0, arcs, graph.arcs - 1).min(0)
        # An arc that is all rounding is as doubtful as a tie. One that costs nothing has none.
        is_close = jnp.where(arcs == arc[None], jnp.abs(length), slack) <= _MARGIN
        is_close &= (start + slots < end) & (cost.high != 0)
        here, hops = (
            jnp.where(walk.going, read(tails, arc), walk.here),
            walk.hops + jnp.int32(walk.going),
        )
        return _Walk(
            here,
            walk.going & (here != source) & (hops < graph.nodes),
            walk.used.at[lanes, jnp.where(walk.going, arc, graph.arcs)].set(True, mode="drop"),
            hops,
            walk.near_ties + jnp.int32(walk.going & is_close.any(0)),
        )

    reached = read(distances, target, lanes) < (most if graph.has_cycles else most // 2)
    used, zeros = jnp.zeros((len(lanes), graph.arcs), bool), jnp.zeros_like(lanes)
    start = _Walk(target, reached & (target != source), used, zeros, zeros)
    loop = while_loop if burst == 1 else partial(in_bursts, burst=burst)
    walk = loop(lambda walk: walk.going.any(), hop, start)
    blurred = (walk.near_ties > 0) & (walk.near_ties * _HOPS_A_TIE >= walk.hops)
    return Paths(walk.used, reached & (walk.here == source)), blurred
