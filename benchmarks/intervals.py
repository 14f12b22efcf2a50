"""The bias of smooth fits and the coverage of their 95% intervals, on simulated data.

python -m benchmarks.intervals [--samples 1000] [--countries 20 40 70]
"""

import argparse
from functools import partial

import jax
import numpy as np

import jaxgap as jg
from benchmarks.harness import print_table

MATRIX = np.array([[1.0, 0.3], [-0.2, 0.6]])
THETA = np.array([0.7, 0.4])
# The logarithm of how much more a country sells at home.
HOME = 3
WORLDS = [
    ("Poisson counts", (), 1),
    ("Poisson amounts", (), 1),
    ("log-normal amounts", (), 1),
    ("log-normal amounts", ("pair",), 1),
    ("Poisson counts", ("origin",), 1),
    ("overdispersed counts", ("origin",), 1),
    ("Poisson counts", ("origin", "destination"), 1),
    ("log-normal amounts", ("origin", "destination"), 1),
    ("log-normal amounts", ("pair",), 4),
    ("log-normal amounts", ("origin", "destination"), 4),
]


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


def world(rng, size, noise, ways=(), years=1):
    """Trade among countries of unequal size. Over several years, each pair has an effect.

    Such panels include home trade. The noise is correlated within the clusters that `ways` names.
    """
    year, i, j = np.indices((years, size, size))
    pair, places = np.minimum(i, j) * size + np.maximum(i, j), rng.random((size, 2))
    km = np.log(np.linalg.norm(places[i] - places[j], axis=-1) + 0.05)
    if years > 1:
        km = rng.normal(size=(years, size**2))[year, pair] / 2 - km * year / years
    barrier = 1.0 * (rng.random(size**2)[pair] < 0.2 + 0.4 * year / years)
    homes, shops = rng.normal(size=(2, size))
    mean = 20 * np.exp(homes[i] + shops[j] - THETA[0] * km - THETA[1] * barrier + HOME * (i == j))
    shocks = [rng.normal(size=mean.shape)]
    if "pair" in ways:
        shocks.append(rng.normal(size=size**2)[pair])
    # A shock to a whole row is absorbed, so each country's falls on two halves of its partners.
    if "origin" in ways:
        shocks.append(rng.normal(size=(size, 2))[i, 1 * (km > np.median(km))])
    if "destination" in ways:
        shocks.append(rng.normal(size=(size, 2))[j, 1 * (km > np.median(km))])
    spread = np.exp(0.7 * sum(shocks) / len(shocks) ** 0.5 - 0.7**2 / 2)
    amount = {
        "Poisson counts": lambda: rng.poisson(mean),
        "Poisson amounts": lambda: rng.poisson(mean) / 2,
        "overdispersed counts": lambda: rng.poisson(mean * spread),
        "log-normal amounts": lambda: mean * spread,
    }[noise]()
    columns = {"pair": pair.ravel(), "origin": i.ravel(), "destination": j.ravel()}
    return partial(
        jg.Flows.from_table,
        *(own.ravel() for own in (i, j, amount)),
        {"km": km.ravel(), "barrier": barrier.ravel()},
        market=year.ravel(),
        allowed=(i != j).ravel() | (years > 1),
        effects=[columns["pair"]] * (years > 1),
        clusters=[columns[way] for way in ways],
        kind=noise.split()[1],
    )


def coverage(design, size, samples):
    rng, covered = np.random.default_rng(0), []
    for _ in range(samples):
        table = jg.fit(jg.LinearCost(THETA), world(rng, size, *design)(), epsilon=1.0).table()
        covered.append((table.lower < THETA) & (table.upper > THETA))
    return f"{np.mean(covered):.1%}"


def worlds(sizes, samples):
    for noise, ways, years in WORLDS:
        name = noise + f", {years} years, pair effects" * (years > 1)
        figures = [coverage((noise, ways, years), size, samples) for size in sizes]
        yield name, " and ".join(ways), *figures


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
    parser.add_argument("--countries", type=int, nargs="+", default=[20, 40, 70])
    options = parser.parse_args()
    samples, sizes = options.samples, options.countries
    bilinear, linear = jg.BilinearCost(MATRIX), jg.LinearCost(THETA)
    designs = [
        (f"{groups} x {size} pairs", partial(pairs, shape=(groups, size)), bilinear, loss)
        for groups, size in [(1, 200), (50, 16), (100, 4), (2000, 4)]
        for loss in [None, "entropic"][: 2 if 1 < groups < 1000 else 1]
    ]
    designs.append(("3 x 3 table of 500 counts", counts, linear, None))
    header = ["data", "loss", "mean estimate over truth", "intervals that cover"]
    print_table(header, (simulate(*design, samples) for design in designs))
    print_table(["data", "clusters", *(f"{n} countries" for n in sizes)], worlds(sizes, samples))


if __name__ == "__main__":
    main()
