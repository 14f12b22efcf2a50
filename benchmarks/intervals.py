"""The bias of smooth fits and the coverage of their 95% intervals, on simulated data.

python -m benchmarks.intervals [--samples 1000]
"""

import argparse
from functools import partial

import jax
import numpy as np

import jaxgap as jg
from benchmarks.harness import print_table

MATRIX = np.array([[1.0, 0.3], [-0.2, 0.6]])
THETA = np.array([0.7, 0.4])


def pairs(rng, shape):
    """With standard Gaussian noise, the true cost at epsilon = 1 is `BilinearCost(MATRIX)`."""
    x = rng.normal(size=(*shape, 2))
    return jg.Pairs(x, x @ MATRIX + rng.normal(size=(*shape, 2)))


def features(size):
    apart = np.abs(np.arange(size)[:, None] - np.arange(size))
    return np.stack([np.log1p(apart), apart % 2], axis=-1)


def counts(rng):
    cells = np.exp(-features(3) @ THETA) * [1, 2, 1]
    table = rng.multinomial(500, cells.ravel() / cells.sum()).reshape(3, 3)
    return jg.Flows(features(3), table, kind="counts")


def amounts(rng):
    mean = np.exp(rng.normal(size=(30, 1)) / 2 + rng.normal(size=30) / 2 - features(30) @ THETA)
    return jg.Flows(features(30), mean * rng.gamma(2, size=(30, 30)), kind="amounts")


def simulate(name, draw, truth, loss, samples):
    rng, (true,) = np.random.default_rng(0), jax.tree.leaves(truth)
    estimates, errors = [], []
    for _ in range(samples):
        found = jg.fit(truth, draw(rng), epsilon=1.0, loss=loss)
        estimates.append(np.ravel(jax.tree.leaves(found.cost)))
        errors.append(np.ravel(jax.tree.leaves(found.standard_errors)))
    estimates, true = np.array(estimates), np.ravel(true)
    size = float(estimates.mean(axis=0) @ true / (true @ true))
    covered = float(np.mean(np.abs(estimates - true) < 1.96 * np.array(errors)))
    return name, found.loss_name + " (default)" * (loss is None), f"{size:.3f}", f"{covered:.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=1000, help="data sets for each row")
    samples = parser.parse_args().samples
    bilinear, linear = jg.BilinearCost(MATRIX), jg.LinearCost(THETA)
    designs = [
        (f"{groups} x {size} pairs", partial(pairs, shape=(groups, size)), bilinear, loss)
        for groups, size in [(1, 200), (50, 16), (100, 4), (2000, 4)]
        for loss in [None, "entropic"][: 2 if 1 < groups < 1000 else 1]
    ]
    designs.append(("3 x 3 table of 500 counts", counts, linear, None))
    designs.append(("30 x 30 table of amounts", amounts, linear, None))
    header = ["data", "loss", "mean estimate over truth", "intervals that cover"]
    print_table(header, (simulate(*design, samples) for design in designs))


if __name__ == "__main__":
    main()
