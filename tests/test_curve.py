"""`gap_curve`'s certificate, breakpoints and zero interval, against SciPy and brute force."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment, linprog

import jaxgap as jg

START, STOP = [0.2, 1], [2.6, 1]


def costs(x, y, t):
    return (np.asarray(x, float)[:, None] - y) ** 2 @ [0.2 + 2.4 * t, 1] / 2


def scipy_gap(x, y, t):
    cost = costs(x, y, t)
    return (np.diag(cost) - cost[linear_sum_assignment(cost)]).mean()


def observed(seed, n):
    clouds = jg.datasets.gaussian_mixtures(jax.random.key(seed), n)
    x, y = (np.asarray(cloud) for cloud in clouds)
    return x, y[linear_sum_assignment(costs(x, y, 1 / 3))[1]]


def trace(observed, tolerance, **options):
    return jg.gap_curve(
        jg.DiagonalCost(START), jg.DiagonalCost(STOP), observed, tolerance, **options
    )


def test_certificate_holds_on_a_dense_grid():
    grid = np.linspace(0, 1, 301)
    for seed in range(3):
        x, y = (cloud + 1000 * (seed == 2) for cloud in observed(seed, 60))
        exact = np.array([scipy_gap(x, y, t) for t in grid])
        curves = [trace(jg.Pairs(x, y), tolerance) for tolerance in (np.inf, 1e-2, 1e-3, 0)]
        rounding = 100 * np.finfo("float32").eps
        for curve, tolerance in zip(curves, (np.inf, 1e-2, 1e-3, rounding), strict=True):
            assert curve.t[0] == 0 and curve.t[-1] == 1 and (np.diff(curve.t) > 0).all()
            assert np.abs(np.interp(grid, curve.t, curve.gap) - exact).max() <= curve.error
            assert curve.error <= tolerance
            low, high = curve.zero_interval.tolist()
            assert max(scipy_gap(x, y, t) for t in (low, high)) < rounding / 2
            assert min(scipy_gap(x, y, t) for t in (low - 1e-3, high + 1e-3)) > 1e-9
        assert len(curves[1].t) < len(curves[2].t) < len(curves[3].t)


def test_zero_tolerance_finds_every_breakpoint(x64):
    orders, positive = np.array(list(itertools.permutations(range(7)))), 0
    for seed in range(10):
        x, y = np.random.default_rng(seed).normal(size=(2, 7, 2))
        first, last = (costs(x, y, t)[np.arange(7), orders].mean(axis=1) for t in (0, 1))
        slopes, best, kinks = last - first, first.argmin(), []
        while (lower := np.flatnonzero(slopes < slopes[best])).size:
            meets = (first[lower] - first[best]) / (slopes[best] - slopes[lower])
            best, kinks = lower[meets.argmin()], [*kinks, meets.min()]
        curve = trace(jg.Pairs(x, y), 0)
        assert all(np.abs(curve.t - kink).min() < 1e-9 for kink in kinks if kink < 1)
        assert np.isnan(curve.zero_interval).all() and curve.error < 1e-13
        positive += sum(kink < 1 for kink in kinks)
    assert positive > 10


def test_pools_ragged_groups_under_any_two_models():
    groups = [observed(0, 12), observed(1, 7)]
    pairs = jg.Pairs.stack([jg.Pairs(*group) for group in groups])
    curve = jg.gap_curve(
        jg.DiagonalCost(START), lambda x, y: (x - y) ** 2 @ jnp.array(STOP) / 2, pairs
    )
    grid = np.linspace(0, 1, 101)
    exact = [sum(len(x) * scipy_gap(x, y, t) for x, y in groups) / 19 for t in grid]
    assert np.abs(np.interp(grid, curve.t, curve.gap) - exact).max() <= curve.error <= 1e-3


def test_flows_against_a_linear_program():
    rng = np.random.default_rng(0)
    features, plan = rng.normal(size=(4, 5, 2)), rng.integers(1, 9, (4, 5))
    curve = jg.gap_curve(jg.LinearCost([1, -1]), jg.LinearCost([-1, 2]), jg.Flows(features, plan))
    margins = np.r_[np.kron(np.eye(4), np.ones(5)), np.kron(np.ones(4), np.eye(5))]
    for t in np.linspace(0, 1, 21):
        cost, seen = (features @ [1 - 2 * t, 3 * t - 1]).ravel(), plan.ravel() / plan.sum()
        exact = cost @ seen - linprog(cost, A_eq=margins, b_eq=margins @ seen).fun
        assert abs(np.interp(t, curve.t, curve.gap) - exact) <= curve.error <= 1e-3


def test_under_vmap_each_curve_has_its_own_status():
    x, y = observed(0, 60)
    expected = trace(jg.Pairs(x, y), 1e-2)
    run = jax.vmap(
        lambda y, tolerance: trace(jg.Pairs(x, y), tolerance, max_points=30, throw=False)
    )
    curves = jax.jit(run)(np.stack([y, y * np.nan, y, y]), np.array([1e-2, 1e-2, 0, -1]))
    assert curves.status.tolist() == [0, 1, jg.Status.NOT_CONVERGED, 1]
    count = len(expected.t)
    np.testing.assert_allclose(curves.gap[0, :count], expected.gap, atol=1e-5)
    assert np.isnan(curves.t[0, count:]).all() and np.isnan(curves.gap[1:]).all()


def test_bad_input_names_its_cause():
    x, y = observed(0, 60)
    with pytest.raises(jg.SolveError, match="`tolerance` is -1"):
        trace(jg.Pairs(x, y), -1)
    with pytest.raises(jg.SolveError, match="Pair 0 holds NaN"):
        trace(jg.Pairs(x, y * np.nan), 1)
    with pytest.raises(jg.SolveError, match="The cost is NaN"):
        jg.gap_curve(jg.DiagonalCost(START), jg.DiagonalCost([np.nan, 1]), jg.Pairs(x, y))
    with pytest.raises(ValueError, match="`max_points` must be"):
        trace(jg.Pairs(x, y), 1, max_points=1)


@pytest.mark.thorough
def test_a_weight_counts_an_observation_that_many_times():
    rng = np.random.default_rng(5)
    x = rng.normal(size=(3, 12, 2))
    y = x + rng.normal(size=x.shape) / 2
    start, stop = jg.DiagonalCost([1, 3]), jg.DiagonalCost([3, 1])

    def answers(groups, weights):
        pairs = jg.Pairs(x[groups], y[groups])
        curve = jg.gap_curve(start, stop, pairs, 1e-5, weights=weights)
        path = jg.fit_path(start, pairs, ridge=[0.1, 0.01], weights=weights)
        ratio = jg.relative_gap(start, pairs, weights=weights)
        return np.interp([0, 0.3, 0.8], curve.t, curve.gap), path.cost.weights, ratio

    weighed, repeated = answers([0, 1, 2], [2, 1, 0]), answers([0, 0, 1], [1, 1, 1])
    for found, expected in zip(weighed, repeated, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3)
