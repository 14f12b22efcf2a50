"""The public `ShortestPath`."""

from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._core.batching import over_batch
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.inputs import batch_shape
from jaxgap._core.loops import is_traced
from jaxgap._core.status import Check, Status
from jaxgap._solvers.oracles.base import SLACK, AbstractOracle, Decision, as_integers, within_unit
from jaxgap._solvers.oracles.graph import Graph, graph_of
from jaxgap._solvers.oracles.paths import Paths, Trips, shortest_paths

# From so many arcs, a block of so many problems takes far longer than handing it to a thread.
_MANY_ARCS, _BLOCK = 2000, 48

_NO_NODE = "`source` is {source} and `target` is {target}, but the nodes run from 0 to {last}."
_UNREACHABLE = (
    "The target{} is unreachable from the source{}: no path of finite cost leads there. Arcs are "
    "one-way, so give a two-way road as two arcs."
)
_NOT_A_ROUTE = (
    "`observed` must mark with ones the arcs of a path from `source` to `target`. For paths that "
    "are lists of nodes, pass `oracle.arcs_of(paths)`."
)


class ShortestPath(AbstractOracle):
    """Marks the arcs of a cheapest path, given a cost for each arc of a directed graph.

    Costs may have any sign if the graph has no cycle, and otherwise must not be negative. The path
    never visits a node twice, and is empty if its two ends are one.

    Args:
        tails: The node that each arc leaves: whole numbers from zero, or any labels. A two-way road
            is two arcs, and arcs may be parallel. The graph is static, so a new one compiles anew.
        heads: The node that each arc enters.
        source: Where the path starts: a node, or one for each problem. It may be traced if the
            nodes are numbered from zero.
        target: Where it ends, likewise.

    Raises:
        ValueError: If `source` or `target` is no node of the graph.

    Examples:
        >>> route = jg.ShortestPath(tails=[0, 0, 1], heads=[1, 2, 2], source=0, target=2)
        >>> route([[1, 3, 1], [1, 3, 5]]).tolist()
        [[1.0, 0.0, 1.0], [0.0, 1.0, 0.0]]
    """

    graph: Graph = eqx.field(static=True)
    source: Int32[Array, "*batch"]
    target: Int32[Array, "*batch"]

    def __init__(self, tails: Any, heads: Any, source: Any, target: Any) -> None:
        if is_traced((tails, heads)):
            raise TypeError(
                "`tails` and `heads` cannot be traced. Close over them, or build the "
                "`ShortestPath` outside the transform and pass it in."
            )
        self.graph = graph_of(tails, heads)
        ends = _as_nodes("source", source, self.graph), _as_nodes("target", target, self.graph)
        batch = batch_shape(source=(ends[0], ""), target=(ends[1], ""))
        self.source, self.target = (jnp.broadcast_to(end, batch) for end in ends)

    def arcs_of(self, paths: Iterable[Any]) -> Float[np.ndarray, "paths arcs"]:
        """Paths that are each a list of nodes, as decisions.

        Raises:
            ValueError: If no arc, or more than one, joins two successive nodes.

        Examples:
            >>> jg.ShortestPath(list("aab"), list("bcc"), "a", "c").arcs_of([["a", "b", "c"]])
            array([[1., 0., 1.]], dtype=float32)
        """
        paths = list(paths)
        decisions = np.zeros((len(paths), self.graph.arcs), "float32")
        for decision, path in zip(decisions, paths, strict=True):
            np.add.at(decision, self.graph.arcs_along(path), 1)
        return decisions

    def ranks(self) -> tuple[int, ...]:
        return (0, 0)

    def sizes(self) -> tuple[int | None, ...]:
        return (self.graph.arcs,)

    def block_size(self) -> int:
        return _BLOCK if self.graph.arcs >= _MANY_ARCS else 0

    def needs_non_negative(self) -> bool:
        return self.graph.has_cycles

    def minimise(self, costs: DoubleWord) -> tuple[Decision, list[Check]]:
        graph, ends = self.graph, {"source": self.source, "target": self.target}
        paths = over_batch(_paths, None, (costs, self), self.source.ndim)
        outside = (jnp.minimum(*ends.values()) < 0) | (jnp.maximum(*ends.values()) >= graph.nodes)
        # The numbers of labelled nodes would mean nothing to the user.
        message = _UNREACHABLE.format(*(("", "") if graph.names else (" {target}", " {source}")))
        last = {"last": jnp.int32(graph.nodes - 1)}
        return paths.used, [
            Check(outside, Status.INVALID_INPUT, _NO_NODE, ends | last),
            Check(~paths.arrived, Status.INFEASIBLE, message, ends),
        ]

    def check_feasible(self, observed: Decision) -> list[Check]:
        is_kept = over_batch(_keeps_flow, None, (observed, self), self.source.ndim)
        # A driver may go round a block, but not along one arc twice.
        return [Check(~(is_kept & within_unit(observed)), Status.INFEASIBLE, _NOT_A_ROUTE)]


def _rows(route: ShortestPath) -> list[Array]:
    rows = jnp.asarray(route.graph.rows)
    return [jnp.take(rows, end, mode="clip") for end in (route.source, route.target)]


def _paths(_: None, batch: tuple[DoubleWord, ShortestPath]) -> Paths:
    costs, route = batch
    return shortest_paths(route.graph, Trips(costs, *_rows(route)))


def _keeps_flow(_: None, batch: tuple[Decision, ShortestPath]) -> Bool[Array, " count"]:
    flows, route = batch[0].T, batch[1]
    source, target = (
        jax.nn.one_hot(end, route.graph.nodes, dtype=flows.dtype, axis=0) for end in _rows(route)
    )
    left = (source - target).at[route.graph.heads].add(flows).at[route.graph.tails].add(-flows)
    return (jnp.abs(left) <= SLACK).all(0)


def _as_nodes(name: str, nodes: Any, graph: Graph) -> Array | np.ndarray:
    if not is_traced(nodes):
        return graph.numbers(name, nodes)
    if graph.names:
        raise TypeError(
            f"`{name}` can be traced only if the nodes are numbered from zero, with few gaps. "
            "Build the `ShortestPath` outside the transform and pass it in."
        )
    return as_integers(name, nodes)
