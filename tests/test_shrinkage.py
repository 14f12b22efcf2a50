"""The default exact fit: shrunk by validation, central, and honest about held-out pairs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import jaxgap as jg
from benchmarks.fit import observations
from tests.matchings import gap_of, least_gap, matched, metric_costs, metric_pairs

pytestmark = pytest.mark.thorough

BILINEAR = jg.BilinearCost(np.eye(6))
MIXING = np.random.default_rng(0).normal(size=(6, 6))


def views(seed, noise, groups=6, pairs=16):
    x, error = np.random.default_rng(seed).normal(size=(2, groups, pairs, 6))
    return x, x @ MIXING + noise * error


def accuracy(matrix, x, y):
    scores = x @ np.asarray(matrix, float) @ y.mT
    return np.mean([linear_sum_assignment(-s)[1] == np.arange(len(s)) for s in scores])


def test_noisy_matches_are_shrunk_to_near_the_best_cost_in_any_units():
    test, units, scores = views(99, 3, 100), 10.0 ** np.arange(-3, 3), []
    for seed in range(6):
        x, y = views(seed, 3)
        found, bare = (jg.fit(BILINEAR, jg.Pairs(x, y), shrinkage=s) for s in (None, 0))
        matrix = np.asarray(found.cost.matrix, float)
        assert found.shrinkage > 0 and found.held_out.beats_chance and bare.held_out is None
        gaps = [gap_of(costs) for costs in -x @ matrix @ y.mT]
        np.testing.assert_allclose([found.loss, found.relative_gap], np.mean(gaps), 1e-3, 1e-6)
        converted = jg.fit(BILINEAR, jg.Pairs(x * units + 50, y / units)).cost.matrix
        np.testing.assert_allclose(converted * np.outer(units, 1 / units), matrix, atol=0.02)
        fits = accuracy(matrix, *test), accuracy(bare.cost.matrix, *test)
        scores.append([*fits, found.held_out.accuracy])
    shrunk, bare, foreseen = np.mean(scores, 0)
    assert shrunk > bare + 0.01 and shrunk > 0.8 * accuracy(MIXING, *test)
    assert foreseen == pytest.approx(shrunk, abs=0.08) and np.isclose(found.held_out.chance, 1 / 16)


def test_outliers_and_nearly_exact_relations():
    x, y = views(0, 3)
    spoilt, test = x.copy(), views(99, 3, 100)
    spoilt[:2, 0, :2] *= 1000
    clean, robust = (jg.fit(BILINEAR, jg.Pairs(side, y)).cost.matrix for side in (x, spoilt))
    assert accuracy(robust, *test) > accuracy(clean, *test) - 0.03
    # Only a faint direction of each side is shared.
    faint, noise = np.random.default_rng(1).normal(size=(2, 2, 106, 16, 6))
    x, y = noise[..., :1] + 0.02 * faint[0] + 0.002 * noise
    assert accuracy(jg.fit(BILINEAR, jg.Pairs(x[:6], y[:6])).cost.matrix, x[6:], y[6:]) > 0.95


def test_noise_is_called_no_better_than_chance():
    fits = [jg.fit(BILINEAR, jg.Pairs(*views(seed, 1e6))) for seed in range(20)]
    assert sum(bool(found.held_out.beats_chance) for found in fits) <= 1
    assert np.mean([found.held_out.accuracy for found in fits]) == pytest.approx(1 / 16, abs=0.02)
    assert "NO BETTER THAN CHANCE" in str(fits[0]) and "(chance 6." in str(fits[0])


def test_optimal_matches_keep_a_gap_of_zero():
    for seed in range(4):
        x, y = np.random.default_rng(seed).normal(size=(2, 30, 16, 6)) ** 3
        found = jg.fit(BILINEAR, jg.Pairs(x, matched(-x @ MIXING @ y.mT, y)))
        assert found.shrinkage == 0 and found.loss == 0 == found.suboptimality


def test_optimal_matches_under_an_uneven_metric_keep_a_gap_of_zero():
    """Near ties, which such a metric has many of, must not count against it."""
    for seed in range(1, 7):
        pairs = jg.Pairs(*observations(seed, 16, 200, 0.0))
        assert jg.fit(jg.MahalanobisCost(np.eye(5)), pairs).loss == 0, seed


def test_of_many_costs_with_gap_zero_a_central_one_is_returned():
    places = []
    for seed in range(12):
        x, y = metric_pairs(seed, np.diag([2.0, 1.0]), groups=3, pairs=6)
        found = jg.fit(jg.DiagonalCost([1, 1]), jg.Pairs(x, y))
        tables = list((x[:, :, None] - y[:, None]) ** 2 / 2)
        options = {"bounds": (0, np.inf), "gap": 1e-9}
        low, high = (s * least_gap(tables, heading=[s, 0], **options) for s in (1, -1))
        assert found.loss == 0
        places.append((found.cost.weights[0] - low) / (high - low))
    off_centre = np.abs(np.subtract(places, 0.5))
    assert off_centre.mean() < 0.15 and off_centre.max() < 0.45, places


def test_one_group_with_features_of_its_own_under_jit_and_vmap(dtype):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 60, 4))
    y = x + rng.laplace(size=x.shape) * [0.1, 0.3, 3, 3]

    def fitted(x, y):
        cost = jg.LinearCost(np.zeros(4), lambda x, y: jnp.abs(x - y))
        return jg.fit(cost, jg.Pairs(x, y), max_steps=500)

    found = jax.jit(jax.vmap(fitted))(x, y)
    theta = np.asarray(found.cost.theta)
    assert theta.dtype == dtype and found.held_out.beats_chance.all()
    assert (theta[:, 0] > theta[:, 1]).all() and (theta[:, 1] > abs(theta[:, 2:]).max(1)).all()
    for index in range(3):
        gap = gap_of(abs(x[index, :, None] - y[index]) @ theta[index])
        np.testing.assert_allclose(found.loss[index], gap, 1e-3, 1e-6)


def test_a_respected_label_is_no_failure_and_forbidden_pairs_hide_it():
    x, y = metric_pairs(0, np.diag([2.0, 1, 1]), groups=4, pairs=40, noise=0.3)
    x[..., 2] = y[..., 2] = np.random.default_rng(0).integers(2, size=(4, 40))
    for allowed in (None, x[..., :, None, 2] == y[..., None, :, 2]):
        found = jg.fit(jg.DiagonalCost(np.ones(3)), jg.Pairs(x, y, allowed=allowed))
        weights = np.asarray(found.cost.weights)
        assert weights[:2].min() > 0 and (weights[2] == 0) == (allowed is not None)
        costs = metric_costs(np.diag(weights), x, y)
        costs = costs if allowed is None else np.where(allowed, costs, np.inf)
        np.testing.assert_allclose(found.loss, np.mean([*map(gap_of, costs)]), rtol=1e-3)


def test_neither_sorting_nor_an_outlier_spoils_one_small_group():
    noise, scores = np.array([0.1, 0.2, 0.4, 0.6, 1, 2]), []
    for seed in range(6):
        x, error = np.random.default_rng(seed).normal(size=(2, 21, 40, 6))
        y, order, spoilt = x + noise * error, np.argsort(x[0, :, 0]), x[0].copy()
        spoilt[3, 0] = 1e4
        groups = (x[0], y[0]), (x[0, order], y[0, order]), (spoilt, y[0])
        fits = [jg.fit(jg.DiagonalCost(np.ones(6)), jg.Pairs(*group)) for group in groups]
        weights = [noise**-2, *(found.cost.weights for found in fits)]
        scores.append([accuracy(np.diag(own), x[1:], y[1:]) for own in weights])
    best, *found = np.mean(scores, 0)
    assert found[1] == pytest.approx(found[0], abs=0.02) and min(found) > 0.9 * best, (best, found)


def test_shrinkage_is_refused_where_it_has_no_meaning():
    pairs = jg.Pairs(*views(0, 1.0))
    for options in ({"shrinkage": 2}, {"shrinkage": 1, "epsilon": 1}, {"shrinkage": 1, "l1": 1}):
        with pytest.raises(ValueError, match="`shrinkage`"):
            jg.fit(BILINEAR, pairs, **options)
    assert jg.fit(BILINEAR, pairs, shrinkage=0.3).shrinkage == np.float32(0.3)
