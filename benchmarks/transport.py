"""Exact weighted transport beside POT's `emd`: NumPy float64 in and out, with every plan checked.

python -m benchmarks.transport
"""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import jaxgap as jg
from benchmarks.families import sample
from benchmarks.harness import geometric_mean, hardware, peer, print_table, time_best, time_once

# The batch, the shape, and the share of the weights that are zero.
PROBLEMS = [
    (256, 32, 32, 0),
    (4, 400, 400, 0),
    (1, 2000, 2000, 0),
    (1, 8000, 12, 0),
    (1, 12, 8000, 0),
    (1, 2000, 2000, 0.8),
    (1, 100_000, 10, 0),
]


def compare(ot, ratios):
    rng, pool = np.random.default_rng(2027), ThreadPoolExecutor(os.cpu_count())
    for batch, n, m, empty in PROBLEMS:
        for family in ("mixtures", "uniform"):
            cost = sample(family, batch, n, m, seed=2027)
            a, b = (rng.exponential(size=(batch, k)) * (rng.random(k) >= empty) for k in (n, m))
            a, b = (side / side.sum(1, keepdims=True) for side in (a, b))
            shares = [part for part in np.array_split(range(batch), os.cpu_count()) if len(part)]

            def by_pot(part, given=(a, b, cost)):
                return [ot.emd(*(x[k] for x in given), numItermax=10**9) for k in part]

            given = [x[0] if batch == 1 else x for x in (cost, a, b)]

            def by_jaxgap(given=given):
                return np.asarray(jg.transport(*given).plan)

            theirs, plans = time_best(lambda s=shares, f=by_pot: list(pool.map(f, s)), 0.1)
            first, _ = time_once(by_jaxgap)
            seconds, plan = time_best(by_jaxgap, 0.2)
            totals = [(cost * own).sum((1, 2)) for own in (plan, np.concatenate(plans))]
            np.testing.assert_allclose(*totals, rtol=2e-6)
            ratios.append(theirs / seconds)
            shape = f"{batch} x {n} x {m}" + f", {empty:.0%} empty" * (empty > 0)
            yield family, shape, 1e3 * theirs, 1e3 * seconds, ratios[-1], first


def main():
    print(hardware())
    if ot := peer("ot"):
        ratios, header = [], ["Costs", "Problems", "POT ms", "jaxgap ms", "Ratio", "First call s"]
        print_table(header, compare(ot, ratios))
        print(f"Geometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
