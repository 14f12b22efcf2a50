"""`fit` with `epsilon > 0` on points: small groups, sparsity, metrics and models of one's own."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize

import jaxgap as jg
from jaxgap._fit import features
from jaxgap._fit.likelihood import Poisson, Swap
from tests.tables import noisy_pairs

pytestmark = pytest.mark.thorough

MATRIX = np.array([[1.0, 0.4], [0.4, 0.6]])


def test_small_groups_are_unbiased_and_their_intervals_cover():
    rng, upper = np.random.default_rng(0), np.triu_indices(2)
    fits = [
        jg.fit(jg.MahalanobisCost(np.eye(2)), noisy_pairs(rng, (200, 4), MATRIX), epsilon=1.0)
        for _ in range(150)
    ]
    estimates = np.array([found.cost.matrix for found in fits])
    errors = np.array([found.standard_errors.matrix for found in fits])
    np.testing.assert_allclose(estimates.mean(axis=0), MATRIX, rtol=0.06)
    assert 0.92 < (np.abs(estimates - MATRIX) < 1.96 * errors)[:, *upper].mean() < 0.98
    assert "the swap loss" in str(fits[0]) and "std. error" in str(fits[0])


def swap_objective(matrix, x, y):
    costs = -np.einsum("gid,de,gje->gij", x, matrix, y)
    excess = costs - np.einsum("gii->gi", costs)[..., None]
    return np.logaddexp(0, -excess - excess.mT)[:, *np.triu_indices(4, 1)].mean()


def test_a_metric_stays_positive_semidefinite():
    pairs = noisy_pairs(np.random.default_rng(1), (200, 4), np.array([[1.0, 0.5], [0.5, -0.7]]))
    units = np.array([1000.0, 1.0])
    x, y = np.asarray(pairs.x, float), np.asarray(pairs.y, float)
    best = minimize(lambda root: swap_objective(np.outer(root, root), x, y), [1, 0], tol=1e-9)
    found = jg.fit(jg.MahalanobisCost(np.eye(2)), jg.Pairs(x * units, y * units), epsilon=1.0)
    matrix = found.cost.matrix * np.outer(units, units)
    np.testing.assert_allclose(matrix, np.outer(best.x, best.x), atol=1e-3)
    assert found.loss == pytest.approx(best.fun, abs=1e-5)
    with pytest.raises(jg.SolveError, match="runs to infinity"):
        jg.fit(jg.MahalanobisCost(np.eye(2)), jg.Pairs(x, x), epsilon=1.0)


def test_sharded_groups_give_the_same_fit_and_a_derivative_is_refused():
    pairs, start = (
        noisy_pairs(np.random.default_rng(0), (200, 4), MATRIX),
        jg.MahalanobisCost(MATRIX),
    )
    split = jax.NamedSharding(jax.make_mesh((2,), ("groups",)), jax.P("groups"))
    found, sharded = jg.fit(start, pairs, epsilon=1.0), jax.device_put(pairs, split)
    errors = jg.standard_errors(found.cost, sharded)
    np.testing.assert_allclose(errors.matrix, found.standard_errors.matrix, rtol=1e-4)
    with pytest.raises(RuntimeError, match="no derivative"):
        jax.jacfwd(lambda epsilon: jg.fit(start, pairs, epsilon).loss)(1.0)


def test_the_l1_path_finds_the_support_of_a_sparse_bilinear_cost():
    rng = np.random.default_rng(0)
    matrix = np.eye(10)[rng.permutation(10)] * rng.choice([-0.6, 0.6], 10)
    pairs, start = noisy_pairs(rng, (500,), matrix), jg.BilinearCost(np.zeros((10, 10)))
    path = jg.fit_path(start, pairs, l1=[1.0, 0.3, 0.2, 0.0])
    assert not path.cost.matrix[0].any() and path.cost.matrix[3].all()
    np.testing.assert_array_equal(np.sign(path.cost.matrix[2]), np.sign(matrix))
    np.testing.assert_allclose(path.cost.matrix[3], matrix, atol=0.3)


def test_a_feature_that_every_match_respects_runs_to_infinity():
    rng = np.random.default_rng(0)
    sex, x, y = rng.random((200, 1)) < 0.3, rng.normal(size=(200, 1)), rng.normal(size=(200, 1))
    start = jg.BilinearCost(np.zeros((2, 2)))
    for pairs in jg.Pairs(np.c_[sex, x], np.c_[sex, x + y]), jg.Pairs(np.c_[x, y], np.c_[x, y]):
        with pytest.raises(jg.SolveError, match=r"matrix\[0, 0\].* runs to infinity"):
            jg.fit(start, pairs, epsilon=1.0)


@pytest.mark.parametrize("loss", [Poisson, Swap])
def test_every_form_of_the_features_gives_the_same_sums(monkeypatch, loss):
    rng = np.random.default_rng(0)
    pairs, cost = noisy_pairs(rng, (2, 7), MATRIX), jg.MahalanobisCost(np.eye(2))
    likelihood = loss.of(
        pairs, jnp.asarray(rng.random((2, 7, 7)) > 0.2) | np.eye(7, dtype=bool)[None]
    )
    weights = jnp.asarray(rng.random((2, 7, 7))) * likelihood.cells

    def measure():
        found = features.features_of(cost, pairs, likelihood)
        found = eqx.tree_at(lambda f: f.scale, found, jnp.ones(3)).absorbed(weights)
        sums = found.gram(weights**2), found.sums(weights**2), found.total(weights**2)
        return *sums, found.dot(jnp.arange(3.0))

    stored = jax.jit(lambda: measure())()
    for limit in ("MOST_STORED", "MOST_STORED_IF_EMBEDDED"):
        monkeypatch.setattr(features, limit, 0)
        form = jax.jit(lambda: measure())()
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), form, stored)


class Attraction(eqx.Module):
    log_strength: jax.Array

    def __call__(self, x, y):
        return -jnp.exp(self.log_strength) * x @ y


def test_a_model_of_ones_own_gets_the_swap_loss_too():
    pairs = noisy_pairs(np.random.default_rng(2), (500, 4), np.eye(1))
    found = jg.fit(Attraction(jnp.zeros(())), pairs, epsilon=1.0)
    x, y = np.asarray(pairs.x, float), np.asarray(pairs.y, float)
    best = minimize(lambda value: swap_objective(value[:, None], x, y), [1], tol=1e-9)
    assert np.exp(found.cost.log_strength) == pytest.approx(best.x[0], rel=2e-3)
    assert found.loss_name == "swap"


def test_a_far_cluster_is_not_mistaken_for_separation():
    x = np.random.default_rng(0).normal(size=(100, 2))
    y = x * [1, 0.5] + np.random.default_rng(1).normal(size=x.shape)

    def estimate(distance, **options):
        shift = distance * (np.arange(100) < 50)[:, None]
        pairs = jg.Pairs(x + shift, y + shift)
        return jg.fit(jg.DiagonalCost([1, 1]), pairs, 1.0, **options).cost.weights

    # From 20 apart, no mass passes between the clusters.
    np.testing.assert_allclose(estimate(400, loss="swap"), estimate(20, loss="swap"), rtol=1e-3)
    near = estimate(20, ridge=0)
    for distance, ridge in ((400, 0), (1e4, 1e-6)):
        np.testing.assert_allclose(estimate(distance, ridge=ridge), near, rtol=2e-3)
