"""Assignment as SciPy's users call it: NumPy float64 in and out, with no mesh, flag or padding.

python -m benchmarks.as_called [frames] [detections] [dense]
"""

import sys

import jax
import numpy as np
from scipy.optimize import linear_sum_assignment

import jaxgap as jg
from benchmarks.assignment import assert_agree, cpu_peers, totals
from benchmarks.families import sample
from benchmarks.harness import geometric_mean, hardware, print_table, time_best, time_once

FAMILIES = ["mixtures", "uniform", "distances_10d", "ties"]
SHAPES = [
    (1000, 20, 20),
    (200, 50, 50),
    (50, 100, 300),
    (1, 150, 150),
    (8, 500, 500),
    (1, 1500, 1500),
]


def frames():
    """Call it first, while nothing is compiled."""
    rng = np.random.default_rng(2027)
    sides = rng.integers(1, 131, (300, 2))
    costs = [np.linalg.norm(rng.random((n, 1, 2)) - rng.random((m, 2)), axis=-1) for n, m in sides]
    scipy, expected = time_best(lambda: [linear_sum_assignment(cost) for cost in costs])
    ways = {
        "300 frames, call by call": lambda: zip(*map(jg.linear_sum_assignment, costs), strict=True),
        "300 frames, as one list": lambda: jg.linear_sum_assignment(costs),
    }
    for name, way in ways.items():
        first, _ = time_once(lambda way=way: list(way()))
        seconds, found = time_best(lambda way=way: list(way()))
        for cost, rows, columns, best in zip(costs, *found, expected, strict=True):
            assert_agree(cost[rows, columns].sum(), cost[best].sum(), 1e-12)
        yield name, "SciPy", 1e3 * scipy, 1e3 * seconds, scipy / seconds, first
    small, empty = rng.random((16, 16)), jax.jit(lambda cost: cost[0, 0])
    bound, _ = time_best(lambda: np.asarray(empty(small)))
    seconds, _ = time_best(lambda: jg.linear_sum_assignment(small))
    yield "One 16 x 16", "An empty jitted call", 1e3 * bound, 1e3 * seconds, bound / seconds, None


def detections():
    """900 guesses against up to 50 objects, padded and masked, in float32 under `jit`."""
    rng = np.random.default_rng(2027)
    counts = rng.integers(1, 51, 96)
    guesses, objects = rng.random((96, 900, 1, 4)), rng.random((96, 1, 50, 4))
    costs, mask = np.float32(abs(guesses - objects).sum(-1)), np.arange(50) < counts[:, None]
    pairs = list(zip(costs, counts, strict=True))
    scipy, expected = time_best(lambda: [linear_sum_assignment(c[:, :k]) for c, k in pairs])
    solve = jax.jit(lambda costs, mask: jg.assign(costs, column_mask=mask))
    placed = jax.device_put((costs, mask))
    first, _ = time_once(lambda: solve(*placed))
    seconds, found = time_best(lambda: solve(*placed))
    assert_agree(
        found.value, [c[best].sum() for c, best in zip(costs, expected, strict=True)], 1e-5
    )
    yield "96 x 900 x up to 50, masked", "SciPy", 1e3 * scipy, 1e3 * seconds, scipy / seconds, first


def dense(ratios):
    peers = cpu_peers()
    for family in FAMILIES:
        for batch, n, m in SHAPES:
            costs = sample(family, batch, n, m, seed=2027)
            first, _ = time_once(lambda costs=costs: jg.linear_sum_assignment(costs))
            seconds, (_, columns) = time_best(lambda c=costs: jg.linear_sum_assignment(c), 0.1)
            runs = {
                name: time_best(lambda s=solve, c=costs: s(c), 0.05)
                for name, (solve, _) in peers.items()
            }
            fastest = min(runs, key=lambda name: runs[name][0])
            theirs, found = runs[fastest]
            assert_agree(totals(costs, columns), totals(costs, peers[fastest][1](found)), 1e-6)
            ratios.append(theirs / seconds)
            row = fastest, 1e3 * theirs, 1e3 * seconds, ratios[-1], first
            yield f"{family}, {batch} x {n} x {m}", *row


def main():
    print(hardware())
    header, ratios = ["Call", "Fastest peer", "Its ms", "jaxgap ms", "Ratio", "First call s"], []
    parts = sys.argv[1:] or ["frames", "detections", "dense"]
    if "frames" in parts:
        print_table(header, frames())
    if "detections" in parts:
        print_table(header, detections())
    if "dense" in parts:
        print_table(header, dense(ratios))
        print(f"Geometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
