"""Seeded tables and pairs that the tests of the smooth fit share, and a Poisson oracle."""

import numpy as np
import statsmodels.api as sm
from scipy.linalg import null_space
from scipy.optimize import linprog

import jaxgap as jg

THETA = np.array([0.8, -0.5, 0.3, 0.0])
SHAPE = (2, 7, 8)


def counted_moves(seed=0):
    """Features, counts with zeros and an empty row, and the allowed cells, for two markets."""
    rng = np.random.default_rng(seed)
    features, allowed = rng.normal(size=(*SHAPE, 4)), rng.random(SHAPE) > 0.1
    sizes = rng.normal(size=(2, 7, 1)) + rng.normal(size=(2, 1, 8)) + [[[1.0]], [[2.5]]]
    counts = rng.poisson(np.exp(sizes - features @ THETA)).astype(float)
    counts[0, 3] = 0
    return features, counts, allowed


def fit_counts(features, counts, allowed, **options):
    flows = jg.Flows(features, counts, allowed, kind="counts")
    return jg.fit(jg.LinearCost(np.ones(4)), flows, **{"epsilon": 1.0, **options})


def poisson(features, counts, allowed, offset=None, **covariance):
    """statsmodels' regression with a dummy for each margin. Its coefficients are minus theta."""
    counts = counts * allowed
    live = allowed & (counts.sum(axis=2, keepdims=True) > 0) & (counts.sum(1, keepdims=True) > 0)
    market, row, column = np.nonzero(live)
    dummies = [np.eye(100)[10 * market + index] for index in (row, column)]
    basis, sizes, _ = np.linalg.svd(np.hstack(dummies), full_matrices=False)
    design = np.hstack([features[live], basis[:, sizes > 1e-8]])
    if "groups" in covariance:
        groups = covariance.pop("groups")[live]
        covariance["cov_kwds"] = {"groups": groups, "use_correction": False}
    offset = None if offset is None else offset[live]
    model = sm.GLM(counts[live], design, sm.families.Poisson(), offset)
    result, p = model.fit(tol=1e-13, **covariance), features.shape[-1]
    return -result.params[:p], result.bse[:p]


def separation(features, dummies, amounts):
    """By HiGHS, the rows that no direction drains; and the parameters that they leave open."""
    design, zero = np.hstack([features, dummies]), amounts == 0
    width, count = design.shape[1], zero.sum()
    falls = linprog(
        np.r_[np.zeros(width), -np.ones(count)],
        np.hstack([design[zero], np.eye(count)]),
        np.zeros(count),
        np.hstack([design[~zero], np.zeros((len(zero) - count, count))]),
        np.zeros(len(zero) - count),
        [(None, None)] * width + [(0, 1)] * count,
    ).x[width:]
    kept = ~zero
    kept[zero] = falls < 0.5
    return kept, np.linalg.norm(null_space(design[kept])[: features.shape[1]], axis=1) > 1e-7


def noisy_pairs(rng, shape, matrix):
    """Gaussian pairs, whose cost at epsilon = 1 is `BilinearCost(matrix)`."""
    x = rng.normal(size=(*shape, len(matrix)))
    return jg.Pairs(x, x @ matrix + rng.normal(size=(*shape, matrix.shape[1])))
