"""How often a GPU would wait for its host, and how many steps it would take in turn.

python -m benchmarks.steps [assignment] [transport] [clouds]

It runs a GPU's program on the CPU and checks each answer. `clouds` takes about five minutes.
"""

import sys

import jax
import numpy as np
from optax.assignment import hungarian_algorithm

import jaxgap as jg
from benchmarks.families import sample
from benchmarks.harness import print_table
from benchmarks.waits import counted, traced_for

FAMILIES = ("uniform", "mixtures", "distances_10d", "products", "ties", "line")


def checked(function, cases):
    """The `Counts` for each case's arguments. The values must be those that a CPU gets."""
    expected = [function(*args) for args in cases]
    with traced_for("gpu"):
        run = counted(function)
        runs = [run(*args) for args in cases]
    for (value, _), best in zip(runs, expected, strict=True):
        np.testing.assert_allclose(value, best, rtol=2e-6, equal_nan=False)
    return [counts for _, counts in runs]


def assignment(n=256):
    cases = [(np.float32(sample(family, 1, n, seed=2027)[0]),) for family in FAMILIES]
    ours = checked(lambda cost: jg.assign(cost, throw=False).value, cases)
    peer = counted(hungarian_algorithm)
    rows = (
        (name, *own[:2], *peer(*args)[1][:2])
        for name, own, args in zip(FAMILIES, ours, cases, strict=True)
    )
    print_table([f"Costs, n = {n}", "Waits", "Steps", "optax's waits", "optax's steps"], rows)


def transport(batch=2, n=500):
    rng = np.random.default_rng(2027)
    draws = {
        "random": lambda: rng.dirichlet(np.ones(n), batch),
        "counts": lambda: rng.multinomial(2 * n, np.ones(n) / n, batch),
        "equal": lambda: np.ones((batch, n)) / n,
    }
    cases = [
        tuple(map(np.float32, (sample(family, batch, n, seed=2027), draw(), draw())))
        for family in FAMILIES
        for draw in draws.values()
    ]
    counts = np.reshape(
        checked(lambda *args: jg.transport(*args, throw=False).value, cases), (-1, 3, 3)
    )
    rows = (
        (family, *(f"{waits} / {steps}" for waits, steps, _ in own), own[:, 2].sum())
        for family, own in zip(FAMILIES, counts, strict=True)
    )
    print_table(
        [
            f"Costs, {batch} x {n} x {n}",
            *(f"{kind.capitalize()}: waits / steps" for kind in draws),
            "Trips to the host",
        ],
        rows,
    )


def clouds(pairs=20_000):
    def gap(x, y):
        return jg.transport_gap(jg.DiagonalCost([2, 1]), jg.Pairs(x, y), throw=False)

    (counts,) = checked(gap, [jg.datasets.gaussian_mixtures(jax.random.key(0), pairs)])
    print_table(["Pairs", "Waits", "Steps"], [(pairs, *counts[:2])])


if __name__ == "__main__":
    tables = {table.__name__: table for table in (assignment, transport, clouds)}
    for name in sys.argv[1:] or tables:
        tables[name]()
