"""The order in which a CPU relaxes a graph's arcs, which is the same whatever they cost.

Without cycles, one sweep in topological order is enough. With them, nodes of few neighbours are
first bypassed by shortcuts, as in customisable contraction hierarchies (Dibbelt, Strasser and
Wagner, 2016). What is left is swept to and fro until nothing moves (Yen, 1970).
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Int32

from jaxgap._solvers.oracles.graph import Graph, ranks

# Nodes are bypassed in rounds, each of which allows this many shortcuts for one node.
_ROUNDS = (4, 9, 9, 16, 25, 36)
# On a smaller graph, shortcuts would take longer to compile than they save.
_FEWEST_NODES = 256


class Schedule(NamedTuple):
    """A link is an arc or a shortcut. The arcs come first, and then a link that costs nothing."""

    links: int
    # In order: a link, and two others whose sum it must not exceed.
    triangles: Int32[np.ndarray, "3 t"]
    # In order: a link, and the rows of its tail and its head.
    steps: Int32[np.ndarray, "3 k"]
    # Where the stages of `steps` begin: up to the core, each sweep of it, and down again.
    stages: Int32[np.ndarray, " s"]
    core: Int32[np.ndarray, " c"]


@lru_cache(maxsize=8)
def schedule_of(graph: Graph) -> Schedule:
    arcs = np.stack([np.arange(graph.arcs), graph.tails, graph.heads]).astype("int32")
    if not graph.has_cycles:
        steps = _rising(arcs, np.arange(graph.nodes))
        return Schedule(graph.arcs, steps[:, :0], steps, np.int32([0, graph.arcs]), steps[0, :0])  # pyright: ignore[reportArgumentType]
    bypass = _Bypass(graph)
    for most in _ROUNDS if graph.nodes >= _FEWEST_NODES else ():
        for node in range(graph.nodes):
            if len(bypass.into[node]) * len(bypass.out_of[node]) <= most:
                bypass.remove(node)
    left = _table(
        [(link, tail, head) for tail, own in enumerate(bypass.out_of) for head, link in own.items()]
    )
    sweeps = [
        np.hstack([_rising(left, way * ranks(bearing)) for way in (1, -1)])
        for bearing in graph.bearings
    ]
    stages = [_table(bypass.up), *sweeps, _table(bypass.down[::-1])]
    starts = np.cumsum([0, *(stage.shape[1] for stage in stages)], dtype="int32")
    triangles = _table(bypass.triangles)
    links = bypass.links if triangles.size else graph.arcs
    return Schedule(links, triangles, np.hstack(stages), starts, np.unique(left[2]))


class _Bypass:
    """The links that are left, by their ends, and a record of what has been removed."""

    def __init__(self, graph: Graph) -> None:
        self.into: list[dict[int, int]] = [{} for _ in range(graph.nodes)]
        self.out_of: list[dict[int, int]] = [{} for _ in range(graph.nodes)]
        self.links, self.triangles, self.up, self.down = graph.arcs + 1, [], [], []
        ends = zip(graph.tails.tolist(), graph.heads.tolist(), strict=True)
        for arc, (tail, head) in enumerate(ends):
            if head in self.out_of[tail]:  # The first of parallel arcs stands for them all.
                self.triangles.append((self.out_of[tail][head], arc, graph.arcs))
            elif tail != head:
                self.out_of[tail][head] = self.into[head][tail] = arc

    def remove(self, node: int) -> None:
        entering, leaving = self.into[node], self.out_of[node]
        self.into[node], self.out_of[node] = {}, {}
        for head, link in leaving.items():
            self.up.append((link, node, head))
            del self.into[head][node]
        for tail, first in entering.items():
            self.down.append((first, tail, node))
            own = self.out_of[tail]
            del own[node]
            for head, second in leaving.items():
                if head != tail:
                    if head not in own:
                        own[head] = self.into[head][tail] = self.links
                        self.links += 1
                    self.triangles.append((own[head], first, second))


def _table(rows: list[tuple[int, int, int]]) -> Int32[np.ndarray, "3 k"]:
    return np.ascontiguousarray(np.array(rows, "int32").reshape(-1, 3).T)


def _rising(steps: np.ndarray, rank: np.ndarray) -> Int32[np.ndarray, "3 k"]:
    """Those that lead to a higher rank, by their tails. They settle any path that only rises."""
    steps = steps[:, rank[steps[1]] < rank[steps[2]]]
    return steps[:, np.argsort(rank[steps[1]], kind="stable")]
