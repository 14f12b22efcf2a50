"""Worst cases on seeded hard input: light points, outliers, near ties, sentinels and offsets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgap as jg
from tests import worst_case_oracles as oracles
from tests.worst_case_oracles import WIDE

pytestmark = pytest.mark.thorough

Ball, KL = jg.WassersteinAmbiguitySet, jg.KLAmbiguitySet
SETS = {
    "kl": (KL, oracles.kl),
    "chi": (jg.ChiSquareAmbiguitySet, oracles.chi_square),
    "tv": (jg.TotalVariationAmbiguitySet, oracles.total_variation),
    "cvar": (jg.CVaRAmbiguitySet, oracles.cvar),
}
TOLERANCE = {"float32": 2e-5, "float64": 1e-11}
COUNT, SIZE = 150, 5
LOSS = np.array([0.0, 1, 2, 5])


def assert_right(worst, oracle, weights, losses, radii, reach=None):
    worst, tolerance = jax.tree.map(np.asarray, worst), TOLERANCE[losses.dtype.name]
    assert not worst.status.any() and (worst.distribution >= 0).all()
    np.testing.assert_allclose(worst.distribution.sum(1, dtype=float), 1, atol=tolerance / 4)
    problems = zip(weights, losses, radii, worst.value, worst.distribution, strict=True)
    errors = [oracles.value_error(oracle, *problem, tolerance, reach) for problem in problems]
    assert max(errors) <= 1, np.argmax(errors)


@pytest.mark.parametrize("name", SETS)
def test_named_sets(dtype, name):
    make, oracle = SETS[name]
    weights, losses, radii = oracles.hard_problems(0, COUNT, SIZE, dtype)
    # The first losses are a few ulps apart, beside one far away.
    weights[0], losses[0], radii[0] = 1, 1 - 2.0**-24 * np.array([0, 4, 6, 6, 2**24]), 2
    if name == "cvar":
        radii = np.where((radii > 0) & (radii <= 1), radii, 1 / (1 + radii.clip(0, 1e9)))
    ball, reach = make(weights, radii), np.ones(SIZE, bool) if name == "tv" else None
    padded = losses if name == "tv" else np.where(weights > 0, losses, np.nan)
    worst = ball.worst_case(padded)
    assert_right(worst, oracle, weights, losses, radii, reach)
    assert ball.contains(worst.distribution).all()


def test_any_phi():
    def phi(kind, t):
        choices = [t * jnp.log(t), (t - 1) ** 2, abs(t - 1) / 2, jnp.where(t <= 3, 0, jnp.inf)]
        return jax.lax.select_n(kind, *choices)

    weights, losses, radii = oracles.hard_problems(1, COUNT // 2, SIZE, "float32")
    weights = np.where(weights > 0, weights.clip(1e-15), 0)
    # A light outlier, from which the other losses cannot be measured.
    weights[0], losses[0], radii[0] = [1e-20, 1, 2, 3, 4], [1e8, 0.1, 0.9, 0.5, 0.2], 1
    peers = oracles.kl, oracles.chi_square, oracles.on_support(oracles.total_variation)
    peers += (lambda p, loss, _: oracles.cvar(p, loss, WIDE(1) / 3),)
    for kind, oracle in enumerate(peers):
        ball = jg.PhiAmbiguitySet(weights, radii, jax.tree_util.Partial(phi, jnp.int32(kind)))
        assert_right(ball.worst_case(losses), oracle, weights, losses, radii)


def test_wasserstein_values_duals_and_slopes():
    weights, losses, radii = oracles.hard_problems(2, COUNT, SIZE, "float32")
    rng, radii = np.random.default_rng(2), radii.clip(0, 1e9)
    costs = np.float32([oracles.hard_costs(rng, SIZE, SIZE) for _ in range(COUNT)])

    def total(weights):
        worst = Ball(weights, costs, radii).worst_case(losses)
        return worst.value.sum(), worst

    slopes, worst = jax.tree.map(np.asarray, jax.jit(jax.grad(total, has_aux=True))(weights))
    for k, cost in enumerate(costs.astype(WIDE)):

        def oracle(p, loss, radius, cost=cost):
            return oracles.wasserstein(p, cost, loss, radius).sum(0)

        reach = (cost[weights[k] > 0] < np.inf).any(0)
        problem = weights[k], losses[k], radii[k], worst.value[k], worst.distribution[k]
        assert oracles.value_error(oracle, *problem, TOLERANCE["float32"], reach) <= 1, k
        if worst.multiplier[k] > 0:  # Each row's slope is its dual, however light it is.
            duals = (losses[k] - WIDE(worst.multiplier[k]) * cost).max(1)
            expected = (duals - weights[k] @ duals / weights[k].sum()) / weights[k].sum()
            scale = abs(losses[k]).max() / weights[k].sum()
            np.testing.assert_allclose(slopes[k], expected, rtol=1e-3, atol=1e-4 * scale)


def test_many_equal_rows_arrive_with_all_their_mass():
    ball = Ball(None, np.tile(np.float32([0, 1]), (300_000, 1)), 0.3)
    value, slopes = jax.value_and_grad(ball.worst_case_expectation)(jnp.array([0.0, 1]))
    np.testing.assert_allclose([value, *slopes], [0.3, 0.7, 0.3], rtol=2e-6)


def test_losses_keep_their_digits():
    ball, expected = KL([1, 1, 1, 1, 0], 0.1), [0.144862, 0.181435, 0.227241, 0.446461, 0]
    steps = np.int64([0, 1, 2, 5, -(2**30)])
    for loss in (
        np.r_[1.7e9 + LOSS / 1024, np.nan],
        np.r_[-1.7e9 + LOSS, 0],
        np.r_[1e-36 * LOSS, 1],
        np.r_[6e37 * LOSS, 1e300],
        1_700_000_000 * 10**9 + steps,
        jnp.int32(2**31 - 6 + steps),
    ):
        np.testing.assert_allclose(ball.worst_case(loss).distribution, expected, atol=1e-6)
    with pytest.raises(ValueError, match="Give them in a smaller unit"):
        ball.worst_case(np.r_[1e-50 * LOSS, 0])


def test_weights_that_underflow_are_refused_only_if_they_matter():
    for scale in (1e-200, 1e200):
        value = KL(scale * np.array([1, 1, 1, 1, 1e-60]), 0.1).worst_case_expectation([*LOSS, 9])
        np.testing.assert_allclose(value, 2.868224, rtol=1e-6)
    with pytest.raises(jg.SolveError, match="share of `nominal` is under"):
        KL([1, 1, 1, 1, 1e-60], 0.1).worst_case([*LOSS, 1e4])


def test_costs_keep_their_digits_and_columns_out_of_reach_are_padding():
    cost = np.array([[0, 1, np.inf, np.inf], [1, 0, 1, np.inf], [np.inf, 1, 0, np.inf]])
    worst = Ball([2, 1, 1], 1e9 + cost, 1e9 + 0.4).worst_case([0, 1, 3, np.nan])
    np.testing.assert_allclose(worst.distribution, [0.35, 0.15, 0.5, 0], atol=1e-6)
    for scale in (1e-50, 1e50):
        with pytest.raises(ValueError, match="Give them in a"):
            Ball([2, 1, 1], scale * cost, scale * 0.4)


def test_a_column_of_losses_is_not_a_batch_of_single_points():
    ball = jg.CVaRAmbiguitySet(None, 0.25)
    for method in (ball.worst_case, ball.contains):
        with pytest.raises(ValueError, match=r"shape \(4, 1\).*\[\.\.\., 0\]"):
            method(LOSS[:, None])
    assert ball.worst_case_expectation([3]) == 3
    assert (jg.CVaRAmbiguitySet([1], 0.25).worst_case_expectation(LOSS[:, None]) == LOSS).all()
