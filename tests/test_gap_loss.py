import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import linprog

import jaxgap as jg

RNG = np.random.default_rng(0)
TRUTH = np.array([1.0, 2.0, -1.5])
# Each of 60 observations has its own 10 options, given by their features.
OPTIONS = RNG.normal(size=(60, 10, 3))
CHOSEN = np.argmin(OPTIONS @ TRUTH, axis=1)
NOISY = np.argmin(OPTIONS @ TRUTH + RNG.normal(size=(60, 10)), axis=1)


def price(theta, choice, options):
    return options[choice] @ theta


def cheapest(theta, options):
    return jnp.argmin(options @ theta)


GAP = jg.make_gap_loss(price, cheapest)


def pooled(theta, data, gap=GAP):
    return jax.vmap(gap, (None, 0, 0))(theta, *data).mean()


def test_value_and_gradients_hold_the_optimum_still(dtype):
    theta = np.array([0.3, -1.0, 2.0])
    each = jax.jit(jax.vmap(jax.value_and_grad(GAP, (0, 2)), (None, 0, 0)))
    gaps, (of_theta, of_options) = each(theta, CHOSEN, OPTIONS)
    surplus = np.eye(10)[CHOSEN] - np.eye(10)[np.argmin(OPTIONS @ theta, axis=1)]
    features = np.einsum("gk,gkp->gp", surplus, OPTIONS)
    tolerance = 20 * np.finfo(dtype).eps
    np.testing.assert_allclose(gaps, features @ theta, atol=tolerance)
    np.testing.assert_allclose(of_theta, features, atol=tolerance)
    np.testing.assert_allclose(of_options, surplus[:, :, None] * theta, atol=tolerance)
    assert not any(leaf.any() for leaf in jax.tree.leaves(each(TRUTH, CHOSEN, OPTIONS)))


def test_the_observation_wins_a_tie_that_rounding_loses():
    options = jnp.array([[0.1, 0.2, -0.3], [0.3, -0.1, -0.2]])
    for observed in (0, 1):
        value, gradient = jax.value_and_grad(GAP)(jnp.ones(3), observed, options)
        assert value == 0 and not gradient.any()


def test_second_derivatives_are_right_or_refused():
    def energy(theta, z):
        return z @ z / 2 - jnp.sin(theta) @ z

    theta, observed = jnp.array([0.3, 1.0]), np.sin([0.3, 1.0])
    with pytest.raises(TypeError, match="how the optimum moves"):
        jax.hessian(jg.make_gap_loss(energy, jnp.sin))(theta, observed)
    # The gap is |sin(theta) - observed|^2 / 2, which is curved at a perfect fit too.
    smooth = jg.make_gap_loss(energy, jnp.sin, motion="differentiable")
    np.testing.assert_allclose(
        jax.hessian(smooth)(theta, observed), np.diag(np.cos(theta) ** 2), atol=1e-6
    )
    value = jg.make_optimal_value(energy, jnp.sin, motion="differentiable")
    np.testing.assert_allclose(jax.hessian(value)(theta), -np.diag(np.cos(2 * theta)), atol=1e-6)


def test_a_negative_gap_is_reported_and_never_clipped():
    def dearest(theta, options):
        return jnp.argmax(options @ theta)

    with pytest.raises(jg.SolveError, match=r"infeasible.*inexact"):
        jg.make_gap_loss(price, dearest)(TRUTH, CHOSEN[0], OPTIONS[0])
    found = jg.make_gap_loss(price, dearest, throw=False)(TRUTH, CHOSEN[0], OPTIONS[0])
    np.testing.assert_allclose(found, -np.ptp(OPTIONS[0] @ TRUTH), rtol=1e-5)
    with pytest.raises(jg.SolveError, match="must be finite"):
        GAP(TRUTH * np.nan, 0, OPTIONS[0])
    with pytest.raises(ValueError, match="vmap"):
        GAP(TRUTH, CHOSEN, OPTIONS[0])


def test_highs_is_an_argmin_under_jit_vmap_and_grad():
    rows = RNG.uniform(size=(2, 3))

    def solve(prices, limits):
        return linprog(prices, A_ub=rows, b_ub=limits, bounds=(0, 1)).x

    argmin, limits = jg.host_solver(solve, like=np.zeros(3)), RNG.uniform(0.3, 1, (4, 2))
    value = jg.make_optimal_value(lambda prices, z, _: prices @ z, argmin)
    batched = jax.jit(jax.vmap(jax.value_and_grad(value), (None, 0)))
    values, gradients = batched(-np.abs(TRUTH), limits)
    expected = np.array([solve(-np.abs(TRUTH), own) for own in limits])
    np.testing.assert_allclose(gradients, expected, atol=1e-6)
    np.testing.assert_allclose(values, expected @ -np.abs(TRUTH), atol=1e-6)
    with pytest.raises(Exception, match="returned None"):
        jax.block_until_ready(batched(TRUTH, -limits))
    with pytest.raises(TypeError, match="host_solver"):
        jg.make_optimal_value(jnp.dot, lambda prices: np.sign(np.asarray(prices)))(TRUTH)
    assert jg.host_solver(lambda x: x * 0.9999999, like=[0, 0])([1.0, 2.0]).tolist() == [1, 2]


def test_a_collapse_to_zero_is_reported():
    with pytest.raises(jg.SolveError, match="collapsed to zero"):
        jg.minimize(pooled, np.ones(3), (NOISY, OPTIONS))
    with pytest.raises(jg.SolveError, match="collapsed to zero"):
        jg.minimize(pooled, np.zeros(3), (CHOSEN, OPTIONS))
    options = {"project": optax.projections.projection_non_negative, "throw": False}
    found = jax.jit(lambda start: jg.minimize(pooled, start, (NOISY, OPTIONS), **options))(
        jnp.ones(3)
    )
    assert found.status == jg.Status.DEGENERATE


def least_hinge(margins, **constraints):
    """The least mean over observations of the greatest `margin + theta . (chosen - option)`."""
    surplus = (OPTIONS[np.arange(60), NOISY][:, None] - OPTIONS).reshape(-1, 3)
    rows = np.hstack([surplus, -np.repeat(np.eye(60), 10, axis=0)])
    costs = np.r_[np.zeros(3), np.full(60, 1 / 60)]
    return linprog(costs, rows, -margins.ravel(), bounds=(None, None), **constraints).fun


def test_reference_decisions_set_the_scale():
    references = RNG.integers(10, size=60)
    project = jg.reference_projection(price, np.zeros(3), NOISY, references, OPTIONS)
    found = jg.minimize(pooled, np.zeros(3), (NOISY, OPTIONS), project=project)
    saving = (OPTIONS[np.arange(60), references] - OPTIONS[np.arange(60), NOISY]).mean(axis=0)
    expected = least_hinge(np.zeros(600), A_eq=[np.r_[saving, np.zeros(60)]], b_eq=[1])
    np.testing.assert_allclose([found.loss, saving @ found.params], [expected, 1], rtol=1e-4)
    with pytest.raises(jg.SolveError, match="Choose references"):
        jg.reference_projection(price, np.zeros(3), NOISY, NOISY, OPTIONS)


def test_a_margin_sets_the_scale_and_makes_the_observation_win_strictly():
    def rival(theta, observed, options):
        return jnp.argmin(options @ theta - (jnp.arange(10) != observed))

    gap = jg.make_gap_loss(price, rival, margin=lambda z, observed, _: z != observed)

    def loss(theta, data):
        return pooled(theta, data, gap)

    found = jg.minimize(loss, np.zeros(3), (NOISY, OPTIONS))
    np.testing.assert_allclose(found.loss, least_hinge(1 - np.eye(10)[NOISY]), rtol=1e-4)
    prices = OPTIONS @ np.asarray(jg.minimize(loss, np.zeros(3), (CHOSEN, OPTIONS)).params)
    assert (prices.argmin(axis=1) == CHOSEN).all() and np.diff(np.sort(prices))[:, 0].min() > 0.999
