"""Families of cost matrices, shared by the benchmarks and the tests."""

import numpy as np


def _distances(x, y):
    return 0.5 * ((x**2).sum(1)[:, None] + (y**2).sum(1)) - x @ y.T


def mixtures(rng, n, m):
    def cloud(size, centre, offset):
        return centre + rng.choice([-1, 1], (size, 1)) * offset + 0.7 * rng.normal(size=(size, 2))

    return _distances(cloud(n, (-5, 0), (2.1, 1.2)), cloud(m, (5, 0), (1.2, -2.1)))


def uniform(rng, n, m):
    return rng.random((n, m))


def distances_10d(rng, n, m):
    return _distances(rng.normal(size=(n, 10)), rng.normal(size=(m, 10)))


def products(rng, n, m):
    return np.outer(np.arange(n), np.arange(m)).astype(float)


def ties(rng, n, m):
    return rng.integers(0, 10, (n, m)).astype(float)


def same_square(rng, n, m):
    return _distances(rng.random((n, 2)), rng.random((m, 2)))


def line(rng, n, m):
    return np.abs(rng.normal(size=(n, 1)) - rng.normal(size=m))


def all_equal(rng, n, m):
    return np.full((n, m), 3.0)


def zero_one(rng, n, m):
    return (rng.random((n, m)) < 0.9).astype(float)


def two_values(rng, n, m):
    return np.where(rng.random((n, m)) < 0.1, 100.0, 1e8)


def magnitudes(rng, n, m):
    return 10 ** rng.uniform(-20, 20, (n, m))


def low_rank(rng, n, m):
    return rng.normal(size=(n, 2)) @ rng.normal(size=(2, m))


def duplicated(rng, n, m):
    return mixtures(rng, 5, 7)[rng.integers(0, 5, n)][:, rng.integers(0, 7, m)]


def mostly_forbidden(rng, n, m):
    allowed = np.eye(n, m, dtype=bool)[:, rng.permutation(m)] | (rng.random((n, m)) < 0.1)
    return np.where(allowed, mixtures(rng, n, m), np.inf)


def big_m(rng, n, m):
    return np.where(np.eye(n, m) + rng.random((n, m)) < 0.03, 1e30, mixtures(rng, n, m))


def far_row(rng, n, m):
    return uniform(rng, n, m) - 1e8 * (np.arange(n) == n // 2)[:, None]


def outlier(rng, n, m):
    return _distances(rng.standard_cauchy((n, 2)), 3 + rng.normal(size=(m, 2)))


def heavy_tails(rng, n, m):
    return _distances(*(rng.standard_t(5, (size, 3)) * np.sqrt([3, 1, 0.3]) for size in (n, m)))


FAMILIES = {
    family.__name__: family
    for family in (
        *(mixtures, uniform, distances_10d, products, ties, same_square, line, all_equal, zero_one),
        *(two_values, magnitudes, low_rank, duplicated, mostly_forbidden, big_m, far_row, outlier),
        heavy_tails,
    )
}


def sample(family, batch, n, m=None, seed=0):
    """A batch in float64 whose entries float32 holds exactly, so all solvers get one problem."""
    rng = np.random.default_rng(seed)
    costs = np.stack([FAMILIES[family](rng, n, m or n) for _ in range(batch)])
    return costs.astype(np.float32).astype(np.float64)
