"""`fit` against a loop of SciPy solves and Adam, and on one CPU device against two."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from scipy.optimize import linear_sum_assignment

import jaxgap as jg
from benchmarks.harness import hardware, print_table, time_best, time_once

DIMENSION = 5
STEP_SIZES = (0.03, 0.01, 0.1, 0.003)
MOST_ADAM_STEPS = 400
THREADS = ThreadPoolExecutor(2)


def best_partners(matrix, x, y):
    """Each group's `y` in its optimal order. Squared distances suit SciPy better than products."""

    def solve(x, y):
        left, right = x @ matrix, y @ matrix
        costs = (left * x).sum(1)[:, None] / 2 + (right * y).sum(1) / 2 - left @ y.T
        return y[linear_sum_assignment(costs)[1]]

    return np.stack(list(THREADS.map(solve, x, y)))


def observations(seed, groups, pairs, noise):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(DIMENSION, DIMENSION))
    x, y = rng.normal(size=(2, groups, pairs, DIMENSION))
    y = best_partners(root @ root.T / DIMENSION + 0.3 * np.eye(DIMENSION), x, y)
    y += noise * rng.normal(size=y.shape)
    return x - x.mean(1, keepdims=True), y - y.mean(1, keepdims=True)


def moment(x, y):
    product = x.reshape(-1, DIMENSION).T @ y.reshape(-1, DIMENSION)
    return (product + product.T) * DIMENSION / (2 * x.size)


def relative_gap(matrix, x, y):
    """Its value and gradient, by SciPy in float64."""
    missed, saved = moment(x, best_partners(matrix, x, y) - y), moment(x, y)
    saving = np.vdot(matrix, saved)
    value = np.vdot(matrix, missed) / saving
    return value, (missed - value * saved) / saving


def adam(x, y, rate, target, most_steps):
    """Seconds and steps until the gap is down to `target`, or None."""
    start, saved = time.perf_counter(), moment(x, y)
    matrix, mean, square = np.eye(DIMENSION), 0, 0
    for step in range(1, most_steps + 1):
        matrix = matrix / np.vdot(matrix, saved)
        value, gradient = relative_gap(matrix, x, y)
        if value <= target:
            return time.perf_counter() - start, step, rate
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        matrix = matrix - rate * mean / (1 - 0.9**step) / np.sqrt(square / (1 - 0.999**step))
        values, vectors = np.linalg.eigh(matrix)
        matrix = vectors * values.clip(0) @ vectors.T
    return None


def best_adam(x, y, target):
    best = None
    for rate in STEP_SIZES:
        best = adam(x, y, rate, target, best[1] - 1 if best else MOST_ADAM_STEPS) or best
    return best


def on_two_devices(pairs):
    mesh = jax.make_mesh((2,), ("groups",), devices=jax.devices("cpu"))
    return jax.device_put(pairs, NamedSharding(mesh, PartitionSpec("groups")))


def fit(pairs, shrinkage=None):
    cost = jg.MahalanobisCost(np.eye(DIMENSION))
    return jg.fit(cost, pairs, shrinkage=shrinkage, progress=False)


def against_adam(seed, noise, shrinkage):
    x, y = observations(seed, 16, 200, noise)
    pairs = jg.Pairs(x, y)
    one, two = (partial(fit, placed, shrinkage) for placed in (pairs, on_two_devices(pairs)))
    one(), two()
    (alone, found), (shared, _) = time_best(one, 1), time_best(two, 1)
    gap, _ = relative_gap(np.asarray(found.cost.matrix, float), x, y)
    assert abs(gap - found.loss) < 1e-6, "SciPy disagrees on the fitted gap"
    # Adam gets a little slack: it need only come close to the same gap.
    best = best_adam(x, y, gap * 1.0001 + 1e-8)
    peer = ["not reached", None, None, None] if best is None else [*best, best[0] / shared]
    chosen = "default" if shrinkage is None else shrinkage
    return seed, noise, chosen, max(gap, 0.0), alone, shared, *peer


def kernel(count):
    x, noise = np.random.default_rng(0).normal(size=(2, count, 8))
    run = partial(jg.fit, jg.KernelCost(), jg.Pairs(x, np.cos(x) + 0.2 * noise))
    (first, _), (again, found) = time_once(run), time_once(run)
    assert found.held_out.beats_chance
    return count, first, again, float(found.held_out.accuracy)


def main():
    jax.config.update("jax_num_cpu_devices", 2)
    print(hardware())
    pairs = jg.Pairs(*observations(0, 16, 200, 0.0))
    print(f"\nFirst call of fit, with compilation: {time_once(partial(fit, pairs))[0]:.2f} s")
    print("\nA full 5-d metric from 16 groups of 200 pairs. SciPy runs on two threads.")
    header = ["seed", "noise", "shrinkage", "gap", "one device, s", "two devices, s"]
    header += ["Adam, s", "Adam steps", "its best step size", "speed-up"]
    cases = [(1, 0.0, None), (2, 0.0, None), (3, 0.0, None), (1, 0.0, 0), (4, 0.3, 0)]
    print_table(header, (against_adam(*case) for case in cases))
    print("\nA `KernelCost` between two views of 8 coordinates, in one group.")
    header = ["pairs", "first call, s", "again, s", "held-out accuracy"]
    print_table(header, map(kernel, (10_000, 100_000)))


if __name__ == "__main__":
    main()
