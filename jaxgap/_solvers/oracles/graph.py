"""A directed graph, and what can be worked out on the host before any cost is known."""

import graphlib
import hashlib
from collections.abc import Hashable
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Int32

# Nodes keep their numbers if that takes at most this many an arc, or this many in all.
_NUMBERS_AN_ARC, _FEW_NUMBERS = 4, 2**12


class Graph:
    """It is compared by content, and so can be a static field of a pytree.

    `tails` and `heads` hold rows: numbers for the nodes under which neighbours lie close.
    """

    def __init__(self, tails: np.ndarray, heads: np.ndarray, names: tuple[Hashable, ...]) -> None:
        self.names, self.arcs = names, len(tails)
        self.nodes = int(max(tails.max(), heads.max())) + 1
        self._digest = hashlib.sha256(np.stack([tails, heads]).tobytes()).digest()
        order = _topological_order(tails, heads, self.nodes)
        self.has_cycles = order is None
        bearings = _bearings(tails, heads, self.nodes) if order is None else [np.argsort(order)]
        self.rows = ranks(bearings[0])
        self.tails, self.heads = self.rows[tails], self.rows[heads]
        # Coordinates of each row. The first grows with it, and without cycles along every arc.
        self.bearings = [bearing[np.argsort(self.rows)] for bearing in bearings]
        self.hops_across = max(int(bearings[0].max()), 1)
        # The arcs into row r are `incoming[first[r] : first[r + 1]]`.
        self.incoming = np.argsort(self.heads, kind="stable").astype("int32")
        counts = np.bincount(self.heads, minlength=self.nodes)
        self.first = np.r_[0, counts.cumsum()].astype("int32")
        self.most_incoming = int(counts.max())

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        is_graph = isinstance(other, Graph)
        return self is other or (
            is_graph and (self._digest, self.names) == (other._digest, other.names)
        )

    def __repr__(self) -> str:
        return f"Graph(nodes={self.nodes}, arcs={self.arcs}, has_cycles={self.has_cycles})"

    def numbers(self, name: str, nodes: Any) -> Int32[np.ndarray, "..."]:
        """The numbers of the nodes that the user calls so."""
        known = self._numbers if self.names else range(self.nodes)
        if not self._has_tuples:
            nodes = _as_labels(nodes)
        elif isinstance(nodes, tuple) and (nodes in known or not any(x in known for x in nodes)):
            nodes = _as_sequence([nodes]).reshape(())
        else:
            nodes = _as_sequence(nodes)
        given = nodes.ravel().tolist()
        given = given if self.names else [int(x) if _is_whole(x) else x for x in given]
        for node in given:
            if node not in known:
                raise ValueError(f"`{name}` holds {node!r}, which is no node of the graph.")
        return np.array([known[node] for node in given], "int32").reshape(nodes.shape)

    def arcs_along(self, path: Any) -> list[int]:
        """The arcs between the successive nodes of a path."""
        found, nodes = [], _as_sequence(path)
        if nodes.ndim != 1:
            raise ValueError(f"Each of `paths` must be a list of nodes, not {path!r}.")
        for step, ends in enumerate(pairwise(self.rows[self.numbers("paths", nodes)])):
            entering = self.incoming[self.first[ends[1]] : self.first[ends[1] + 1]]
            arcs = entering[self.tails[entering] == ends[0]]
            if len(arcs) != 1:
                tail, head = nodes[step : step + 2].tolist()
                raise ValueError(
                    f"A path steps from {tail!r} to {head!r}, but {len(arcs)} arcs lead that way."
                    + " Mark the arcs themselves, with ones." * (len(arcs) > 1)
                )
            found.append(arcs[0])
        return found

    @cached_property
    def _numbers(self) -> dict[Hashable, int]:
        return {name: number for number, name in enumerate(self.names)}

    @cached_property
    def _has_tuples(self) -> bool:
        return any(isinstance(name, tuple) for name in self.names)


def graph_of(tails: Any, heads: Any) -> Graph:
    """Nodes are whole numbers from zero, or any other labels."""
    tails, heads = _as_sequence(tails), _as_sequence(heads)
    if tails.ndim != 1 or tails.shape != heads.shape or not tails.size:
        raise ValueError(
            f"`tails` has shape {tails.shape} and `heads` {heads.shape}, but each needs one node "
            "for each arc, and there must be an arc."
        )
    most = max(_NUMBERS_AN_ARC * len(tails), _FEW_NUMBERS)
    if tails.dtype.kind in "iuf" and heads.dtype.kind in "iuf":
        ends = np.concatenate([tails, heads])
        if ((ends >= 0) & (ends < most) & (ends == np.floor(ends))).all():
            return _analysed(ends.astype("int32").tobytes(), ())
    # One array of both would round large numbers, or turn numbers into text.
    labels = tails.tolist() + heads.tolist()
    numbers = {name: number for number, name in enumerate(dict.fromkeys(labels))}
    if any(map(_is_missing, numbers)):
        raise ValueError("`tails` or `heads` has a missing value.")
    return _analysed(np.array([numbers[x] for x in labels], "int32").tobytes(), tuple(numbers))


def _as_labels(nodes: Any) -> np.ndarray:
    """An array in which each label keeps its value."""
    array = np.asarray(nodes)
    if hasattr(nodes, "__array__") or array.dtype.kind in "iu":
        return array
    exact = np.array(nodes, object)
    return array if array.dtype.kind == "f" and (exact == array).all() else exact


def _as_sequence(nodes: Any) -> np.ndarray:
    """`_as_labels` for a list of nodes, in which a tuple is one label."""
    if isinstance(nodes, list | tuple) and any(isinstance(node, tuple) for node in nodes):
        return np.fromiter(nodes, object, len(nodes))
    return _as_labels(nodes)


def _is_missing(label: Hashable) -> bool:
    same = label == label  # pandas' NA is neither equal nor unequal to itself.
    return label is None or not isinstance(same, bool | np.bool_) or not same


@lru_cache(maxsize=8)  # A graph is usually given again with each batch of trips.
def _analysed(ends: bytes, names: tuple[Hashable, ...]) -> Graph:
    tails, heads = np.frombuffer(ends, "int32").reshape(2, -1)
    return Graph(tails, heads, names)


def _is_whole(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer()


def _topological_order(tails: np.ndarray, heads: np.ndarray, nodes: int) -> list[int] | None:
    sorter = graphlib.TopologicalSorter(dict.fromkeys(range(nodes), ()))
    for tail, head in zip(tails.tolist(), heads.tolist(), strict=True):
        sorter.add(head, tail)
    try:
        return list(sorter.static_order())
    except graphlib.CycleError:
        return None


def _bearings(tails: np.ndarray, heads: np.ndarray, nodes: int) -> list[np.ndarray]:
    """Coordinates from the hops to far corners."""
    from scipy.sparse import csgraph, csr_array  # It takes a while to load.

    links = csr_array((np.ones(len(tails)), (tails, heads)), shape=(nodes, nodes))
    parts = csgraph.connected_components(links, directed=False)[1]
    lasts = np.bincount(parts).cumsum() - 1

    def hops_from_furthest(hops: np.ndarray) -> np.ndarray:
        corners = np.lexsort((hops, parts))[lasts]
        return csgraph.dijkstra(links, False, corners, unweighted=True, min_only=True)

    hops = [hops_from_furthest(hops_from_furthest(np.zeros(nodes)))]
    for _ in range(3):
        hops.append(hops_from_furthest(np.min(hops, 0)))
    return [hops[0], hops[2], hops[0] - hops[1], hops[2] - hops[3]]


def ranks(keys: np.ndarray) -> Int32[np.ndarray, " nodes"]:
    return np.argsort(np.argsort(keys, kind="stable")).astype("int32")
