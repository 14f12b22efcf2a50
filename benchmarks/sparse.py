"""Sparse assignment on a SciPy matrix of float64, beside SciPy and lapx's `lapmod`.

python -m benchmarks.sparse [--sizes 1000 10000]

Each answer is checked by its duals, and against the peers where those are run.
"""

import argparse
import importlib
import multiprocessing
from functools import partial

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from scipy.spatial import KDTree

import jaxgap as jg
from benchmarks.harness import geometric_mean, hardware, peer, print_table, time_best, time_once

CANDIDATES = 16
# Seconds. A peer that takes longer is stopped, and not run at larger sizes.
PATIENCE = 20


def random(rng, n):
    columns = rng.integers(0, n, (n, CANDIDATES))
    columns[:, 0] = rng.permutation(n)
    return columns, 1 + rng.random(columns.shape)


def ties(rng, n):
    return random(rng, n)[0], 1.0 + rng.integers(0, 10, (n, CANDIDATES))


def neighbours(rng, n):
    """Points in the plane and noisy copies, with each one's own copy among its candidates."""
    x, order = rng.random((n, 2)) * np.sqrt(n), rng.permutation(n)
    y = (x + rng.normal(size=(n, 2)))[order]
    columns = KDTree(y).query(x, CANDIDATES)[1]
    columns[:, -1] = np.argsort(order)
    return columns, 1 + ((x[:, None] - y[columns]) ** 2).sum(-1)


def matrix_of(columns, costs):
    n = len(columns)
    cells, first = np.unique(np.arange(n)[:, None] * n + columns, return_index=True)
    return csr_array((costs.ravel()[first], np.int32(np.divmod(cells, n))), (n, n))


def by_scipy(cost):
    return min_weight_full_bipartite_matching(cost)[1]


def by_lapmod(cost):
    return importlib.import_module("lap").lapmod(
        cost.shape[0], cost.data, cost.indptr, cost.indices
    )[1]


def time_peer(solve, cost):
    """Its time and columns, or None. It has a process of its own, so that it can be stopped."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(solve, (matrix_of(np.zeros((1, 1), int), np.ones((1, 1))),))
        try:
            return pool.apply_async(time_best, (partial(solve, cost), 0.05)).get(PATIENCE)
        except multiprocessing.TimeoutError:
            return None


def checked_total(cost, found):
    n, entries = cost.shape[0], cost.tocoo()
    u, v = (np.asarray(duals, float) for duals in (found.row_duals, found.column_duals))
    total = cost[np.arange(n), np.asarray(found.columns)].sum()
    assert len(np.unique(found.columns)) == n and abs(u.sum() + v.sum() - total) < 1e-6 * total
    assert (entries.data - u[entries.row] - v[entries.col]).min() > -1e-6 * (1 + abs(v).max())
    return total


def compare(sizes, ratios):
    for family in (random, ties, neighbours):
        rivals = {"SciPy": by_scipy} | ({"lapmod": by_lapmod} if peer("lap") else {})
        for n in sizes:
            cost = matrix_of(*family(np.random.default_rng(2027), n))
            first, _ = time_once(lambda cost=cost: jg.assign(cost))
            seconds, found = time_best(lambda cost=cost: jg.assign(cost), 0.2)
            total, times = checked_total(cost, found), {}
            for name, solve in list(rivals.items()):
                if (run := time_peer(solve, cost)) is None:
                    del rivals[name]
                    continue
                times[name], columns = run[0], np.array(run[1])
                np.testing.assert_allclose(cost[np.arange(n), columns].sum(), total, rtol=1e-12)
                # Their time grows at least twentyfold with each size.
                if 20 * times[name] > PATIENCE:
                    del rivals[name]
            best = min(times, key=times.get, default=None)
            ratios += [times[best] / seconds] if best else []
            theirs = (best, 1e3 * times[best], ratios[-1]) if best else (None,) * 3
            yield family.__name__, n, *theirs[:2], 1e3 * seconds, theirs[2], first


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10**k for k in range(3, 7)])
    ratios = []
    print(hardware())
    header = ["Costs", "n", "Faster peer", "Its ms", "jaxgap ms", "Ratio", "First call s"]
    print_table(header, compare(parser.parse_args().sizes, ratios))
    print(f"Geometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
