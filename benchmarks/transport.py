"""Exact weighted transport beside POT's `emd`, with every value checked.

python -m benchmarks.transport
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxgap as jg
from benchmarks.families import sample
from benchmarks.harness import geometric_mean, hardware, peer, print_table, time_best, time_once

SIZES = [(256, 32), (4, 400), (1, 2000)]


def compare(ot, ratios):
    rng = np.random.default_rng(2027)
    for batch, n in SIZES:
        for family in ("mixtures", "uniform"):
            cost = sample(family, batch, n, seed=2027)
            a, b = rng.dirichlet(np.ones(n), (2, batch))
            problems = list(zip(a, b, cost, strict=True))
            theirs, plans = time_best(
                lambda problems=problems: [ot.emd(*p, numItermax=10**9) for p in problems]
            )
            best, times = (cost * plans).sum((1, 2)), []
            for dtype, tolerance in (("float32", 2e-6), ("float64", 1e-12)):
                with jax.enable_x64(dtype == "float64"):
                    arrays = [jnp.asarray(x, dtype) for x in (cost, a, b)]
                    first, _ = time_once(lambda arrays=arrays: jg.transport(*arrays))
                    seconds, found = time_best(lambda arrays=arrays: jg.transport(*arrays))
                np.testing.assert_allclose(found.value, best, rtol=tolerance)
                times.append((seconds, first))
            (single, first), (double, _) = times
            ratios.append(theirs / single)
            row = 1e3 * theirs, 1e3 * single, theirs / single, theirs / double, first
            yield family, f"{batch} x {n}", *row


def main():
    print(hardware())
    if ot := peer("ot"):
        header = [
            "Costs",
            "Batch x n",
            "POT ms",
            "jaxgap ms",
            "Ratio",
            "In float64",
            "First call s",
        ]
        ratios = []
        print_table(header, compare(ot, ratios))
        print(f"Geometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
