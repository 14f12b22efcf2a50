"""Fenchel-Young losses against optax, SciPy and the gap."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.special import logsumexp, xlogy

import jaxgap as jg

RNG = np.random.default_rng(0)
SCORES, LABELS = np.round(64 * RNG.normal(size=(6, 5))) / 32, RNG.integers(0, 5, 6)
SOFT = RNG.dirichlet(np.ones(5), 6)


def with_gradient(loss, scores, *args):
    def run(scores):
        values, pullback = jax.vjp(lambda scores: loss(scores, *args), scores)
        return values, *pullback(jnp.ones_like(values))

    return jax.jit(run)(scores)


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("perceptron", optax.losses.multiclass_perceptron_loss),
        ("logistic", optax.losses.softmax_cross_entropy_with_integer_labels),
        ("sparsemax", optax.losses.multiclass_sparsemax_loss),
    ],
)
def test_agrees_with_optax_wherever_the_scores_lie(dtype, name, theirs):
    scores = SCORES.astype(dtype)
    ours = with_gradient(jg.fenchel_young_loss, scores + 2**17, LABELS, name)
    for found, expected in zip(ours, with_gradient(theirs, scores, LABELS), strict=True):
        np.testing.assert_allclose(found, expected, atol=32 * np.finfo(dtype).eps)


def test_includes_the_regulariser_of_the_observation():
    expected = optax.losses.softmax_cross_entropy(SCORES, SOFT) + xlogy(SOFT, SOFT).sum(axis=1)
    np.testing.assert_allclose(jg.fenchel_young_loss(SCORES, SOFT, "logistic"), expected, atol=1e-5)
    confident = jax.nn.softmax(8 * SCORES)
    for scores, observed, name in [
        (np.log(SOFT), SOFT, "logistic"),
        (8 * SCORES, confident, "logistic"),
        (SOFT + 1, SOFT, "sparsemax"),
    ]:
        losses = jg.fenchel_young_loss(scores, observed, name)
        assert (losses >= 0).all() and losses.max() < 3e-7


@pytest.mark.parametrize("name", ["perceptron", "logistic", "sparsemax"])
def test_minus_infinity_rules_a_class_out(name):
    scores = np.c_[SCORES[:, :4], np.full(6, -np.inf)]
    values, gradient = with_gradient(jg.fenchel_young_loss, scores, LABELS % 4, name)
    expected = jg.fenchel_young_loss(np.maximum(scores, -99), LABELS % 4, name)
    np.testing.assert_allclose(values, expected, atol=1e-6)
    assert np.isfinite(gradient).all() and not gradient[:, 4].any()


def test_assignment_loss_is_the_gap_of_the_negated_scores():
    x, y = RNG.normal(size=(2, 6, 2))
    cost = ((x[:, None] - y) ** 2).sum(axis=2) / 2
    value, gradient = with_gradient(jg.fenchel_young_loss, -cost, np.arange(6), "assignment")
    best = np.eye(6)[linear_sum_assignment(cost)[1]]
    np.testing.assert_allclose(value, np.trace(cost) - (best * cost).sum(), rtol=1e-5)
    np.testing.assert_array_equal(gradient, best - np.eye(6))
    gap = jg.transport_gap(jg.DiagonalCost([1, 1]), jg.Pairs(x, y))
    np.testing.assert_allclose(value / 6, gap, rtol=1e-5)


def test_entropic_assignment_is_a_divergence_with_a_right_hessian(x64):
    def loss(scores):
        return jg.fenchel_young_loss(scores, [1, 0, 2, 4, 3], "entropic_assignment")

    @jax.jit
    def derivatives(scores):
        return jax.jvp(jax.value_and_grad(loss), (scores,), (SOFT[:5],))

    def plan(scores):
        for axis in (0, 1) * 2000:
            scores = scores - np.log(np.exp(scores).sum(axis, keepdims=True))
        return np.exp(scores)

    scores, observed, step = SCORES[:5], np.eye(5)[[1, 0, 2, 4, 3]], 1e-5 * SOFT[:5]
    (value, gradient), (_, curvature) = derivatives(scores)
    np.testing.assert_allclose(value, -(observed * np.log(plan(scores))).sum(), rtol=1e-9)
    np.testing.assert_allclose(gradient, plan(scores) - observed, atol=1e-9)
    np.testing.assert_allclose(
        curvature, (plan(scores + step) - plan(scores - step)) / 2e-5, atol=1e-7
    )


def test_curvature_survives_a_perfect_fit():
    hessian = jax.hessian(lambda scores: jg.fenchel_young_loss(scores, SOFT[0], "logistic"))
    expected = np.diag(SOFT[0]) - np.outer(SOFT[0], SOFT[0])
    np.testing.assert_allclose(jax.jit(hessian)(np.log(SOFT[0])), expected, atol=1e-6)


def test_gap_is_the_loss_of_the_negated_parameters():
    """The forward problem is F0(z) + theta . z over a finite set, and then with features of z."""
    choices, theta = jnp.array(SCORES), jnp.array(SOFT[0] - 0.3)

    def base(z):
        return jnp.sin(z).sum()

    for features in (lambda z: z, jnp.square):

        def objective(theta, z, features=features):
            return base(z) + theta @ features(z)

        def argmin(theta, objective=objective):
            return choices[jax.vmap(objective, (None, 0))(theta, choices).argmin()]

        energy = (lambda scores, z: scores @ z**2) if features is jnp.square else None
        regularizer = jg.Regularizer(base, lambda scores, argmin=argmin: argmin(-scores), energy)
        losses = jax.vmap(jg.fenchel_young_loss, (None, 0, None))(-theta, choices, regularizer)
        costs = np.array([objective(theta, z) for z in choices])
        np.testing.assert_allclose(losses, costs - costs.min(), atol=1e-5)
        gap = jg.make_gap_loss(objective, argmin)(theta, choices[0])
        np.testing.assert_allclose(losses[0], gap, atol=1e-6)


def test_a_regulariser_s_own_parameters_get_gradients():
    def loss(heat):
        entropy = jg.Regularizer(
            lambda z: heat * z @ jnp.log(z), lambda s: jax.nn.softmax(s / heat)
        )
        return jg.fenchel_young_loss(SCORES[0], SOFT[0], entropy)

    def expected(heat):
        return heat * (logsumexp(SCORES[0] / heat) + SOFT[0] @ np.log(SOFT[0]))

    slope = (expected(2 + 1e-6) - expected(2 - 1e-6)) / 2e-6
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(2.0), slope, atol=1e-5)


@pytest.mark.parametrize(
    ("scores", "observed", "name", "message"),
    [
        ([1, 2], [0.5, 0.6], "logistic", "shares that sum to 1"),
        ([1, 2], [1.5, -0.5], "logistic", "shares that sum to 1"),
        ([1, 2], 2, "logistic", "class in range"),
        ([1, 2], 2**32, "logistic", "class in range"),
        ([1, 2], -1, "logistic", "class in range"),
        ([1, np.nan], 0, "logistic", "`scores` holds NaN"),
        ([1, -np.inf], 1, "logistic", "-inf where `observed` has mass"),
        (
            [1, 2],
            [1, 0, 0],
            "logistic",
            r"`observed` has shape \(3,\) and `scores` has shape \(2,\)",
        ),
        ([[1, 2]], [1.0], "logistic", "or integers of shape"),
        (np.eye(2), [0, 0], "assignment", "must be a permutation"),
        (np.ones(3), [0, 1], "assignment", r"needs \(..., n, m\)"),
        ([1, 2], 0, "softmax", "or one of"),
    ],
)
def test_bad_input_names_its_cause(scores, observed, name, message):
    with pytest.raises(ValueError, match=message):
        jg.fenchel_young_loss(scores, observed, name)


def test_a_failed_problem_spares_its_neighbours():
    loss = eqx.Partial(jg.fenchel_young_loss, throw=False)
    scores = np.array([[0, 0], [np.nan, 0]])
    values, gradient = with_gradient(loss, scores, np.array([0, 0]), "logistic")
    np.testing.assert_allclose(values, [np.log(2), np.nan], rtol=1e-6)
    np.testing.assert_allclose(gradient, [[-0.5, 0.5], [0, 0]])


def test_one_nan_among_many_scores_is_noticed():
    scores = np.zeros((200, 100))
    scores[7, 3] = np.nan
    losses = jg.fenchel_young_loss(scores, np.zeros(200, int), "perceptron", throw=False)
    assert np.flatnonzero(losses).tolist() == [7] and np.isnan(losses[7])


@pytest.mark.parametrize("name", ["perceptron", "logistic"])
def test_a_class_and_its_indicator_give_the_same_derivatives(name):
    def derivatives(observed):
        def total(scores):
            return jg.fenchel_young_loss(scores, observed, name).sum()

        return jax.jit(lambda: jax.jvp(jax.value_and_grad(total), (scores,), (SOFT,)))()

    # The first problem's class ties for the highest score.
    scores = SCORES.copy()
    scores[0, LABELS[0]] = scores[0, LABELS[0] - 1] = 9
    both = (jax.tree.leaves(derivatives(observed)) for observed in (LABELS, np.eye(5)[LABELS]))
    for found, expected in zip(*both, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
