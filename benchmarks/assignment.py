"""Exact assignment beside its CPU peers, with every answer checked.

python -m benchmarks.assignment [--sizes 16 64] [--no-optax]
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from scipy.optimize import linear_sum_assignment

import jaxgap as jg
from benchmarks.families import sample
from benchmarks.harness import geometric_mean, hardware, peer, print_table, time_best, time_once

CORES = os.cpu_count()
BATCHES = {16: 1024, 64: 256, 400: 4, 2000: 2}
FAMILIES = ["mixtures", "uniform", "distances_10d", "products", "ties"]
# A peer that is this many times behind the best at one size is not run at the largest.
HOPELESS = 5
COMPILED = jax.jit(jg.assign)


def cpu_peers():
    """Each peer as a function from a float64 batch to every row's column, on all cores."""
    pool = ThreadPoolExecutor(CORES)

    def threaded(solve):
        def solve_batch(costs):
            parts = pool.map(lambda part: [solve(c) for c in part], np.array_split(costs, CORES))
            return [columns for part in parts for columns in part]

        return solve_batch

    peers = {"SciPy": (threaded(linear_sum_assignment), lambda found: [f[1] for f in found])}
    if lap := peer("lap"):
        peers["lapx"] = (
            lambda costs: lap.lapjvh_batch(
                costs, costs.shape[1] != costs.shape[2], n_threads=CORES
            ),
            lambda found: found[2],
        )
    if fastlap := peer("fastlap"):
        peers["fastlap"] = (
            lambda costs: fastlap.solve_lap_batch(costs, "auction"),
            lambda found: [f[1] for f in found],
        )
    if ot := peer("ot"):

        def emd(cost):
            n, m = cost.shape
            if n < m:  # One free row absorbs the spare columns.
                cost = np.vstack([cost, np.zeros(m)])
            supply = np.append(np.ones(n), m - n)[: len(cost)]
            return ot.emd(supply, np.ones(m), cost, numItermax=10**9)[:n]

        peers["POT"] = (threaded(emd), lambda plans: [plan.argmax(1) for plan in plans])
    return peers


def totals(costs, columns):
    columns = np.asarray(columns)
    assert all(len(set(row)) == len(row) for row in columns), "not a matching"
    return np.take_along_axis(costs, columns[..., None], -1).sum((1, 2))


def assert_agree(found, best, tolerance):
    np.testing.assert_allclose(found, best, rtol=tolerance, atol=1e-12)


def time_jaxgap(costs, dtype, devices):
    mesh = jax.make_mesh((devices,), ("batch",), devices=jax.devices()[:devices])
    with jax.enable_x64(dtype == "float64"):
        placed = jax.device_put(costs.astype(dtype), NamedSharding(mesh, PartitionSpec("batch")))
        solve = COMPILED.lower(placed).compile()
        seconds, result = time_best(lambda: solve(placed))
    return seconds, totals(costs, result.columns)


def time_optax(costs):
    """The better of `vmap` and `lax.map`, sharded as jaxgap's batch is."""
    from optax.assignment import hungarian_algorithm

    mesh, split = jax.make_mesh((CORES,), ("batch",)), PartitionSpec("batch")
    placed = jax.device_put(np.float32(costs), NamedSharding(mesh, split))
    ways = [lambda costs: jax.lax.map(hungarian_algorithm, costs)]
    ways += [jax.vmap(hungarian_algorithm)] * (len(costs) > 2 * CORES)
    runs = []
    for way in ways:
        sharded = jax.shard_map(way, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
        solve = jax.jit(sharded).lower(placed).compile()
        runs.append(time_best(lambda solve=solve: solve(placed), 0.05))
    seconds, pairs = min(runs, key=lambda run: run[0])
    return seconds, totals(costs, by_row(pairs))


def by_row(pairs):
    rows, columns = map(np.asarray, pairs)
    return np.take_along_axis(columns, np.argsort(rows), -1)


def cells(sizes):
    for family in FAMILIES:
        yield from ((family, family, BATCHES[n], n, n) for n in sizes)
    yield from (("rectangles", "uniform", BATCHES[n], n, 3 * n) for n in sizes)
    yield "100 x 300", "uniform", 64, 100, 300


def compare(sizes, with_optax, ratios):
    peers, hopeless = cpu_peers(), set()
    for label, family, batch, n, m in cells(sizes):
        costs = sample(family, max(batch, CORES), n, m, seed=2027)
        runs = {}
        for name, (solve, columns_of) in peers.items():
            if n < max(BATCHES) or (label, name) not in hopeless:
                seconds, found = time_best(lambda solve=solve, costs=costs: solve(costs), 0.1)
                runs[name] = seconds, totals(costs, columns_of(found))
        best = np.min([found for _, found in runs.values()], 0)
        fastest = min(runs, key=lambda name: runs[name][0])
        limit = runs[fastest][0]
        hopeless = {(label, name) for name in runs if runs[name][0] > HOPELESS * limit}
        assert_agree(runs[fastest][1], best, 1e-6)
        times = []
        for dtype, devices in [("float32", CORES), ("float64", CORES), ("float32", 1)]:
            seconds, found = time_jaxgap(costs, dtype, devices)
            assert_agree(found, best, 1e-6 if dtype == "float32" else 1e-12)
            times.append(seconds)
        ratios.append([limit / seconds for seconds in times])
        versus_optax = None
        if with_optax:
            seconds, found = time_optax(costs)
            assert_agree(found, best, 1e-4)
            versus_optax = seconds / times[0]
        shape = f"{len(costs)} x {n}" + (f" x {m}" if m != n else "")
        yield label, shape, fastest, 1e3 * limit, 1e3 * times[0], *ratios[-1], versus_optax


def first_call(batch, n):
    """In a fresh process, where nothing is traced or compiled yet."""
    command = [sys.executable, "-m", "benchmarks.assignment", "--first-call", str(batch), str(n)]
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def interfaces(sizes):
    for n in sizes:
        costs = jax.numpy.float32(sample("mixtures", BATCHES[n], n, seed=2027))
        gradient = jax.jit(jax.grad(lambda costs: jg.assign(costs).value.sum()))
        ways = [jg.assign, COMPILED, jax.jit(jax.vmap(jg.assign)), gradient]
        for way in ways:
            way(costs)
        times = [1e3 * time_best(lambda way=way, costs=costs: way(costs))[0] for way in ways]
        memory = COMPILED.lower(costs).compile().memory_analysis()
        held = memory.temp_size_in_bytes + memory.output_size_in_bytes + costs.nbytes
        yield f"{len(costs)} x {n}", *times, first_call(len(costs), n), held / costs.nbytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", choices=BATCHES, default=list(BATCHES))
    parser.add_argument("--no-optax", action="store_true", help="optax takes most of the run")
    parser.add_argument("--first-call", type=int, nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    if options.first_call:
        costs = jax.device_put(np.float32(sample("mixtures", *options.first_call)))
        print(time_once(lambda: jg.assign(costs))[0])
        return
    jax.config.update("jax_num_cpu_devices", CORES)
    print(hardware())
    header = ["Costs", "Batch x n", "Fastest peer", "Its ms", "jaxgap ms", "Ratio"]
    header += ["In float64", "On one device", "Against optax"]
    ratios = []
    print_table(header, compare(options.sizes, not options.no_optax, ratios))
    for name, column in zip(header[5:8], np.transpose(ratios), strict=True):
        print(f"{name}: geometric mean {geometric_mean(column):.2f}, least {column.min():.2f}")
    header = ["Mixtures, one device", "Eager ms", "jit ms", "vmap ms", "grad ms", "First call s"]
    print_table([*header, "Memory / matrix"], interfaces(options.sizes))


if __name__ == "__main__":
    main()
