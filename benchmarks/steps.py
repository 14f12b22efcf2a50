"""Sequential loop steps of the plain-XLA back end beside optax's, which is what a TPU pays for.

python -m benchmarks.steps
"""

from unittest import mock

import jax
import numpy as np
from jax import lax
from optax.assignment import hungarian_algorithm

import jaxgap as jg
from benchmarks.families import sample
from benchmarks.harness import print_table
from jaxgap._solvers.assignment import waves


def count_steps(solve, cost):
    """How often any loop's body runs, and the answer."""
    steps = []

    def counted(body):
        def step(*args):
            jax.debug.callback(lambda: steps.append(1))
            return body(*args)

        return step

    while_loop, scan = lax.while_loop, lax.scan
    jax.clear_caches()
    with mock.patch.multiple(
        lax,
        while_loop=lambda condition, body, start: while_loop(condition, counted(body), start),
        scan=lambda body, *args: scan(counted(body), *args),
    ):
        answer = jax.block_until_ready(jax.jit(solve)(cost))
    jax.effects_barrier()
    return len(steps), answer


def plain_path(cost):
    # One problem, since a callback cannot sit in a batched loop.
    return waves._solve_one(waves.Problems(cost, None, None, None)).matched.sum()


def compare(n=256):
    for family in ("uniform", "mixtures", "distances_10d", "products", "ties"):
        cost = np.float32(sample(family, 1, n, seed=2027)[0])
        theirs, _ = count_steps(hungarian_algorithm, cost)
        checks, value = count_steps(plain_path, cost)
        with mock.patch.object(waves, "STEPS_PER_CHECK", 1):
            steps, _ = count_steps(plain_path, cost)
        np.testing.assert_allclose(value, jg.assign(cost).value, rtol=2e-6)
        yield family, theirs, steps, theirs / steps, checks, theirs / checks


if __name__ == "__main__":
    print_table(["Costs, n = 256", "optax", "Steps", "Ratio", "Loop checks", "Ratio"], compare())
