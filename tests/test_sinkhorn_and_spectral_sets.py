"""The Sinkhorn ball against its dual in wide floats, and spectral sets against a sort."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp

import jaxgap as jg
from tests.worst_case_oracles import hard_costs, hard_problems

Spectral = jg.SpectralAmbiguitySet
P, LOSS = np.array([0.5, 0.3, 0.2]), np.array([0.0, 1, 2, 5])
COST = np.abs(np.array([[0.0], [1], [2]]) - [0, 1, 2, 4])


def least_radius(p, cost, epsilon, reference):
    return -epsilon * p @ logsumexp(-cost / epsilon, 1, reference)


def sinkhorn_dual(p, cost, radius, epsilon, reference, loss):
    def dual(log_price):
        price = np.exp(log_price)
        rows = logsumexp((loss / price - cost) / epsilon, 1, reference)
        return price * (radius + epsilon * p @ rows)

    grid = np.linspace(-40, 40, 161)
    best = grid[np.argmin([dual(point) for point in grid])]
    return minimize_scalar(dual, bounds=(best - 0.5, best + 0.5), options={"xatol": 1e-11}).fun


def test_sinkhorn_ball_has_its_known_answer_and_least_radius():
    ball = jg.SinkhornAmbiguitySet([5, 3, 2], COST.astype(int), [1, 0.275, 0.276, np.inf], 0.2)
    worst = ball.worst_case(LOSS, throw=False)
    np.testing.assert_allclose(worst.value[::3], [1.868545, 5], rtol=1e-6)
    np.testing.assert_allclose(worst.distribution[0], [0.3482, 0.2539, 0.125, 0.2729], atol=5e-5)
    assert worst.status.tolist() == [0, jg.Status.INFEASIBLE, 0, 0] and worst.multiplier[3] == 0
    with pytest.raises(jg.SolveError, match=r"0\.27550"):
        ball.worst_case(LOSS)


@pytest.mark.thorough
def test_sinkhorn_ball_meets_its_dual_on_hard_problems(dtype):
    rng, problems = np.random.default_rng(0), []
    for _ in range(200):
        p, reference = (rng.dirichlet(np.full(size, rng.choice([0.2, 5]))) for size in (5, 40))
        p, cost = p * [1, 1, 1, 1, rng.integers(2)], hard_costs(rng, 5, 40).astype(dtype)
        loss = rng.standard_t(2, 40).round(rng.choice([0, 6])) * 10.0 ** rng.integers(-6, 6)
        epsilon, p = 10 ** rng.uniform(-7, 3), p / p.sum()
        least = least_radius(p, np.float64(cost), epsilon, reference)
        problems.append(
            (p, cost, least * 1.01 + 10 ** rng.uniform(-4, 2), epsilon, reference, loss)
        )
    *fields, losses = (np.array(part, dtype) for part in zip(*problems, strict=True))
    worst = jg.SinkhornAmbiguitySet(*fields).worst_case(losses, throw=False)
    expected = [sinkhorn_dual(p, np.float64(cost), *rest) for p, cost, *rest in problems]
    assert not worst.status.any()
    errors = np.abs(worst.value - np.array(expected)) / np.abs(losses).max(axis=1)
    assert errors.max() < (2e-5 if dtype == "float32" else 1e-8)


@pytest.mark.thorough
def test_sinkhorn_ball_contains_its_worst_case_and_refuses_bad_fields():
    radii = np.array([0.28, 0.5, 1, 2])
    ball = jg.SinkhornAmbiguitySet(P, COST, radii, 0.2, [1, 1, 1, 1])
    q = ball.worst_case(LOSS + 2.0**40).distribution
    np.testing.assert_allclose(ball.divergence(q), radii, rtol=1e-4)
    assert ball.contains(q).all() and ball.contains(q[::-1]).tolist() == [0, 0, 1, 1]
    for fields, words in [
        ((COST, radii, 0, [1] * 4), "`epsilon` is 0"),
        ((COST, radii, 0.2, [1, -1, 1, 1]), "`reference` must"),
        ((COST * [1, np.nan, 1, 1], radii, 0.2, [1] * 4), "`cost` holds NaN"),
        ((COST + np.array([[0], [np.inf], [0]]), radii, 0.2, [1] * 4), "every move forbidden"),
    ]:
        with pytest.raises(jg.SolveError, match=words):
            jg.SinkhornAmbiguitySet(P, *fields).worst_case(LOSS)
    padded = jg.SinkhornAmbiguitySet(P, COST, radii, 0.2, [1, 1, 1, 0])
    expected = sinkhorn_dual(P, COST[:, :3], 0.5, 0.2, np.ones(3) / 3, LOSS[:3])
    assert padded.worst_case([0, 1, 2, np.nan]).value[1] == pytest.approx(expected)
    assert not padded.contains(q).any()


def assert_derivatives_match_differences(value, point):
    step = 1e-5 * np.eye(len(point))
    both = jax.jit(lambda x: (*jax.value_and_grad(value)(x), jax.hessian(value)(x)))
    _, gradient, hessian = both(point)
    above, below = ([both(point + sign * row) for row in step] for sign in (1, -1))
    for order, found in enumerate([gradient, hessian]):
        differences = [(a[order] - b[order]) / 2e-5 for a, b in zip(above, below, strict=True)]
        np.testing.assert_allclose(found, differences, atol=2e-6)


@pytest.mark.thorough
def test_sinkhorn_derivatives_in_every_field(x64):
    def value(x):
        ball = jg.SinkhornAmbiguitySet(x[:3], x[3:15].reshape(3, 4), x[15], x[16], x[17:21])
        return ball.worst_case_expectation(x[21:], throw=False)

    assert_derivatives_match_differences(value, np.r_[P, COST.ravel(), 1, 0.3, 1, 2, 3, 4, LOSS])


@pytest.mark.thorough
def test_sinkhorn_slopes_at_the_edges(x64):
    def value(x):
        ball = jg.SinkhornAmbiguitySet(x[:3], cost, x[3], x[4], x[5:9])
        return ball.worst_case_expectation(x[9:])

    cost, both = np.where(COST == 4, np.inf, COST), jax.jit(jax.value_and_grad(value))
    # No mass on a row and on a column; a saturated ball; and nearly a Wasserstein ball.
    for fields in [1, 1, 0, 0.6, 0.3, 1, 1, 0, 1], [*P, 99, 0.3, *P, 1], [*P, 0.3, 1e-5, *P, 1]:
        point = np.r_[fields, 0, 1.1, 2, 5]
        found, slopes = both(point)
        differences = [(both(point + 1e-8 * row)[0] - found) / 1e-8 for row in np.eye(len(point))]
        np.testing.assert_allclose(slopes, differences, atol=2e-5)


def by_distortion(p, loss, distortion):
    order = np.argsort(-loss)
    mass = np.cumsum(np.r_[0, p[order]].astype(np.longdouble))
    return np.diff(distortion(mass / mass[-1])) @ loss[order]


STEPS = np.arange(40.0) // 7
SPECTRA = {
    "given": (
        lambda p: Spectral(STEPS, p),
        lambda u: np.interp(
            np.float64(u), np.linspace(0, 1, 41), np.r_[0, STEPS[::-1].cumsum() / STEPS.sum()]
        ),
    ),
    "cvar": (lambda p: Spectral.cvar(0.3, 0.75, p), lambda u: 2.5 * np.minimum(u, 0.3) + u / 4),
    "extremile": (
        lambda p: Spectral.extremile(2.5, p),
        lambda u: -np.expm1(2.5 * np.log1p(-np.minimum(u, 1 - 1e-15))),
    ),
    "exponential": (
        lambda p: Spectral.exponential(3, p),
        lambda u: np.expm1(-3 * u) / np.expm1(-3),
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", SPECTRA)
def test_spectra_on_hard_problems(name, dtype):
    make, distortion = SPECTRA[name]
    weights, losses, _ = hard_problems(0, 200, 40, dtype)
    worst, ball = make(weights).worst_case(losses), make(weights)
    expected = [by_distortion(p, x, distortion) for p, x in zip(weights, losses, strict=True)]
    sizes = np.where(weights > 0, np.abs(losses), 0).max(axis=1)
    assert np.all(np.abs(worst.value - np.float64(expected)) <= 50 * np.finfo(dtype).eps * sizes)
    assert ball.contains(worst.distribution).all() and ball.contains(weights).all()


def test_a_spectrum_weighs_the_sorted_losses_and_shares_ties():
    spectra = [[0, 1, 1, 2], [0, 1, 1, 2], [2, 1, 1, 0], [-1, 0, 1, 1], [0, 1, 1, 2]]
    losses = [[5, 0, 2, 1], [3, 3, 0, 0], [1] * 4, [1] * 4, [0, 1, 2, np.nan]]
    worst = Spectral(spectra).worst_case(np.array(losses) + 2.0**40, throw=False)
    np.testing.assert_allclose(worst.distribution[:2] * 8, [[4, 0, 2, 2], [3, 3, 1, 1]])
    assert worst.status.tolist() == [0, 0, 1, 1, 1]
    with pytest.raises(jg.SolveError, match="reverse it"):
        Spectral(spectra[2:3] * 5).worst_case(np.array(losses))
    with pytest.raises(ValueError, match="disagree"):
        Spectral([1, 2]).worst_case([1, 2, 3])


@pytest.mark.thorough
def test_spectral_membership_names_and_many_points():
    q = [[2, 0, 1, 1], [1, 1, 1, 1], [2.01, 0, 1, 0.99], [2, 0, 1.5, 0.5]]
    assert Spectral([0, 1, 1, 2]).contains(q).tolist() == [True, True, False, False]
    ball = Spectral.cvar(0.5, nominal=pd.Series({"a": 3, "b": 1}))
    assert ball.worst_case_expectation(pd.Series({"b": 4.0, "a": 0.0})) == 2
    worst = Spectral.extremile([1, 2, 1e9, 0.5]).worst_case(LOSS, throw=False)
    np.testing.assert_allclose(worst.value, [2, 3, 5, np.nan], rtol=1e-6)
    values = Spectral.exponential([0, 1e-7, 1e9, -1]).worst_case_expectation(LOSS, throw=False)
    np.testing.assert_allclose(values, [2, 2, 5, np.nan], rtol=1e-6)
    steep = Spectral.exponential(np.geomspace(1, 3000, 40)).worst_case(np.arange(3000))
    np.testing.assert_allclose(steep.distribution.sum(axis=1), 1, atol=1e-5)
    n = 300_000
    q = Spectral.extremile(2).worst_case(np.arange(n, dtype="float32")).distribution
    np.testing.assert_allclose(q * n, (2 * np.arange(n) + 1) / n, atol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("name", SPECTRA)
def test_spectral_derivatives_in_every_field(name, x64):
    def value(x):
        ball = {
            "given": lambda: Spectral(x[:4], x[4:8]),
            "cvar": lambda: Spectral.cvar(x[0], x[1], x[4:8]),
            "extremile": lambda: Spectral.extremile(x[3], x[4:8]),
            "exponential": lambda: Spectral.exponential(x[3], x[4:8]),
        }[name]()
        return ball.worst_case_expectation(x[8:], throw=False)

    assert_derivatives_match_differences(value, np.r_[0.35, 0.6, 1, 2.5, 1, 2, 3, 4, 2, 0, 5, 1])


@pytest.mark.thorough
def test_fit_takes_both_sets():
    """With no costs a Sinkhorn ball is a KL ball, and a spectrum with one step is CVaR's."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, 12, 2))
    noise = np.array([[0.2, 1]] * 3 + [[1, 0.2]])[:, None]
    observed = jg.Pairs(x, x + noise * rng.normal(size=x.shape))

    def fitted(ball):
        return jg.fit(jg.DiagonalCost([1, 1]), observed, 0.5, ambiguity=ball).cost.weights

    for ball, twin in [
        (jg.SinkhornAmbiguitySet(None, np.zeros((4, 4)), 0.1, 0.5), jg.KLAmbiguitySet(None, 0.2)),
        (Spectral([0, 0, 1, 1]), jg.CVaRAmbiguitySet(None, 0.5)),
    ]:
        np.testing.assert_allclose(fitted(ball), fitted(twin), rtol=0.01)


@pytest.mark.thorough
@pytest.mark.parametrize("count", [2**16, 2**16 + 1])
def test_long_losses_are_ranked_by_every_bit(count):
    rng, spectrum = np.random.default_rng(0), np.arange(1.0, count + 1)
    # Of both signs, and neighbours in their last bit.
    half = 1 + np.arange(count) // 2 * 2.0**-23
    loss = rng.permutation(half * (-1) ** np.arange(count)).astype("float32")
    q = jg.SpectralAmbiguitySet(spectrum).worst_case(loss).distribution
    np.testing.assert_allclose(q[np.argsort(loss)] * spectrum.sum(), spectrum, atol=2)
