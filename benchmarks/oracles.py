"""Batches of shortest paths, knapsacks and host solves, beside loops of SciPy.

Run `python -m benchmarks.oracles`. Every problem has its own costs and its own two ends.
"""

import operator
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import Bounds, LinearConstraint, linprog, milp
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra, minimum_spanning_tree
from scipy.spatial import Delaunay, KDTree

import jaxgap as jg
from benchmarks.harness import hardware, print_table, time_best, time_once

# SciPy's loop is timed on at most so many problems of a batch.
LOOPED = 32


def grid(side, two_way=False):
    """Tails, heads and lengths. The arcs lead right and down, in PyEPO's order."""
    arcs = []
    for row in np.arange(side * side).reshape(side, side):
        arcs += [(node, node + 1) for node in row[:-1]]
        arcs += [(node, node + side) for node in row if node + side < side * side]
    arcs = np.array(arcs)
    tails, heads = (np.r_[arcs, arcs[:, ::-1]] if two_way else arcs).T
    return tails, heads, np.ones(len(tails))


def roads(nodes, rng):
    """Random junctions, joined by a spanning tree and by 45% of their other Gabriel edges.

    That is planar and two-way, with 2.9 roads a junction, dead ends and winding ways.
    """
    places = rng.random((nodes, 2))
    corners = Delaunay(places).simplices
    edges = np.unique(np.sort(np.r_[corners[:, :2], corners[:, 1:], corners[:, ::2]]), axis=0)
    lengths = np.linalg.norm(places[edges[:, 0]] - places[edges[:, 1]], axis=1)
    is_gabriel = KDTree(places).query(places[edges].mean(1))[0] >= 0.499999 * lengths
    tree = minimum_spanning_tree(csr_array((lengths, edges.T), (nodes, nodes)))
    kept = (tree[*edges.T] > 0) | (is_gabriel & (rng.random(len(edges)) < 0.45))
    tails, heads = np.r_[edges[kept], edges[kept, ::-1]].T
    return tails, heads, np.tile(lengths[kept], 2) * nodes**0.5


def scipy_paths(tails, heads):
    """A loop at its quickest: one matrix whose entries are overwritten, and a table of arcs."""
    nodes = max(tails.max(), heads.max()) + 1
    matrix = csr_array((np.arange(1.0, len(tails) + 1), (tails, heads)), (nodes, nodes))
    matrix.indices, matrix.indptr = np.int32(matrix.indices), np.int32(matrix.indptr)
    order = matrix.data.astype(int) - 1
    arc = {ends: k for k, ends in enumerate(zip(tails.tolist(), heads.tolist(), strict=True))}

    def solve(costs, sources, targets):
        used = np.zeros(costs.shape, "float32")
        for own, source, here, marks in zip(costs, sources, targets.tolist(), used, strict=True):
            matrix.data[:] = own[order]
            before = dijkstra(matrix, indices=source, return_predecessors=True)[1]
            while (tail := before.item(here)) >= 0:
                marks[arc[tail, here]], here = 1, tail
        return used

    return solve


def paths(rng):
    town, city = roads(10_000, rng), roads(100_000, rng)
    jitted = jax.jit(lambda route, costs: route(costs))
    cases = [
        ("5 x 5 grid, one-way", grid(5), (32, 1024)),
        ("12 x 12 grid, two-way", grid(12, True), (32, 1024)),
        ("Roads, 10,000 nodes", town, (1, 32, 128, 1024)),
        ("The same under `jit`", town, (1024,)),
        ("100 x 100 grid, two-way", grid(100, True), (192,)),
        ("Roads, 100,000 nodes", city, (96,)),
    ]
    for name, (tails, heads, lengths), counts in cases:
        loop, last = scipy_paths(tails, heads), heads.max()
        for count in counts:
            costs = np.float32(lengths * rng.uniform(0.5, 1.5, (count, len(tails))))
            ends = rng.integers(last + 1, size=(2, count))
            ends = np.array([[0], [last]]).repeat(count, 1) if "one-way" in name else ends
            first, route = time_once(partial(jg.ShortestPath, tails, heads, *ends))
            call = partial(jitted if "jit" in name else operator.call, route, costs)
            first += time_once(call)[0]
            ours, found = time_best(call)
            some = costs[:LOOPED], *ends[:, :LOOPED]
            theirs, expected = time_best(partial(loop, *some))
            paid = [(np.float64(z[:LOOPED]) * some[0]).sum(1) for z in (found, expected)]
            np.testing.assert_allclose(*paid, rtol=1e-6)
            ours, theirs = ours / count, theirs / len(expected)
            yield name, count, 1e6 * ours, 1e6 * theirs, theirs / ours, first


def knapsacks(rng):
    for items, capacity, count in (16, 50, 1024), (32, 2000, 1024), (320, 20_000, 32):
        weights = rng.integers(1, 8 * capacity // items, items)
        costs = np.float32(-weights * rng.uniform(0.5, 1.5, (count, items)))
        call = partial(jg.Knapsack(weights, capacity), costs)
        first, (ours, found) = time_once(call)[0], time_best(call)
        options = {
            "integrality": np.ones(items),
            "bounds": Bounds(0, 1),
            "constraints": LinearConstraint(weights, ub=capacity),
            "options": {"mip_rel_gap": 0},
        }
        theirs, least = time_once(lambda: [milp(c, **options).fun for c in costs[:8]])  # noqa: B023
        np.testing.assert_allclose((found * costs).sum(1)[:8], least, rtol=1e-5)
        ours, theirs = ours / count, theirs / 8
        name = f"{items} items, capacity {capacity:,}"
        yield name, count, 1e6 * ours, 1e6 * theirs, theirs / ours, first


def callbacks(rng):
    rows = rng.random((60, 120))

    def highs(costs):
        return linprog(-costs, rows, np.ones(len(rows)), bounds=(0, 1)).x

    def one_by_one(solve):
        like = jax.ShapeDtypeStruct((120,), "float32")
        return lambda costs: jax.pure_callback(
            lambda x: np.float32(solve(np.float64(x))), like, costs, vmap_method="sequential"
        )

    for name, solve, count, options in [
        ("`np.sort`", np.sort, 1024, {}),
        ("`np.sort`, `batched=True`", np.sort, 1024, {"batched": True}),
        ("HiGHS", highs, 32, {}),
        ("HiGHS, `threads=2`", highs, 32, {"threads": 2}),
    ]:
        costs = jnp.asarray(rng.random((count, 120)), "float32")
        both = jg.host_solver(solve, np.zeros(120), **options), one_by_one(solve)
        calls = [jax.jit(jax.vmap(one)) for one in both]
        (ours, found), (theirs, expected) = (time_best(partial(f, costs)) for f in calls)
        np.testing.assert_array_equal(found, expected)
        yield name, count, 1e6 * ours / count, 1e6 * theirs / count, theirs / ours


def main():
    print(hardware())
    timed = ["Batch", "jaxgap, µs a problem", "SciPy, µs", "Ratio", "First call, s"]
    tables = {
        paths: ["Graph", *timed],
        knapsacks: ["Knapsack", *timed],
        callbacks: ["Solver", "Batch", "`host_solver`, µs a problem", "A callback each", "Ratio"],
    }
    for rows, header in tables.items():
        if rows.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print_table(header, rows(np.random.default_rng(17)))


if __name__ == "__main__":
    main()
