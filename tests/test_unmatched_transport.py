"""`transport` and `predict` with `unmatched`, against HiGHS, SciPy and optimality conditions."""

import jax
import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.special import xlogy

import jaxgap as jg
from tests.partial_oracles import best_partial

inf = np.inf
COUNT, N, M = 40, 4, 6


def problems(dtype):
    rng = np.random.default_rng(0)
    cost = rng.normal(size=(COUNT, N, M)) + 1
    cost[rng.random(cost.shape) < rng.random((COUNT, 1, 1))] = inf
    a, b = (rng.random((COUNT, size)) * (rng.random((COUNT, size)) < 0.8) for size in (N, M))
    a[0], b[1], a[2], b[2] = 0, 0, 0, 0
    rows, columns = (rng.normal(size=(COUNT, size)) + 1 for size in (N, M))
    return [part.astype(dtype) for part in (cost, a, b, rows, columns)]


def by_highs(cost, a, b, rows, columns):
    saving = np.where(cost < inf, cost - rows[:, None] - columns, 1).ravel()
    sums = np.vstack([np.kron(np.eye(N), np.ones(M)), np.kron(np.ones(N), np.eye(M))])
    return linprog(saving, sums, np.r_[a, b]).fun + a @ rows + b @ columns


def solved(cost, a, b, rows, columns, epsilon=0.0):
    def total(*arguments):
        found = jg.transport(*arguments[:3], epsilon, unmatched=arguments[3:])
        return found.value.sum(), found

    slopes = jax.grad(total, range(5), has_aux=True)
    return jax.device_get(slopes(cost, a, b, rows, columns))


def assert_slopes(slopes, found, a, b, tolerance):
    left = a - found.plan.sum(2), b - found.plan.sum(1)
    for slope, expected in zip(
        slopes, (found.plan, found.row_duals, found.column_duals, *left), strict=True
    ):
        np.testing.assert_allclose(slope[3:], expected[3:], atol=tolerance)


def test_exact_value_duals_and_gradients(x64):
    cost, a, b, rows, columns = problem = problems("float64")
    (slopes, found), tolerance = solved(*problem), 1e-9
    best = [by_highs(*(part.astype(float) for part in one)) for one in zip(*problem, strict=True)]
    u, v = found.row_duals, found.column_duals
    np.testing.assert_allclose(found.value, best, atol=tolerance)
    np.testing.assert_allclose((a * u).sum(1) + (b * v).sum(1), best, atol=tolerance)
    assert (u[:, :, None] + v[:, None] <= cost + tolerance).all()
    assert (u <= rows + tolerance).all() and (v <= columns + tolerance).all()
    assert_slopes(slopes, found, a, b, tolerance)


@pytest.mark.thorough
def test_entropic_plan_is_stationary_for_its_stated_objective():
    cost, a, b, rows, columns = problem = problems("float32")
    (slopes, found), tolerance = solved(*problem, 0.5), 2e-4
    plan, u, v = found.plan, found.row_duals, found.column_duals
    left = a * np.exp((u - rows) / 0.5), b * np.exp((v - columns) / 0.5)
    moved, both = plan.sum((1, 2), keepdims=True), a[:, :, None] * b[:, None]
    kernel = np.exp((u[:, :, None] + v[:, None] - cost) / 0.5)
    np.testing.assert_allclose(plan * moved, both * kernel, atol=tolerance)
    np.testing.assert_allclose(plan.sum(2) + left[0], a, atol=tolerance)
    np.testing.assert_allclose(plan.sum(1) + left[1], b, atol=tolerance)
    pairs = plan * np.where(plan > 0, cost, 0) + (xlogy(plan, plan * moved) - xlogy(plan, both)) / 2
    value = pairs.sum((1, 2))
    for rest, mass, price in zip(left, (a, b), (rows, columns), strict=True):
        value += (rest * price + (xlogy(rest, rest) - xlogy(rest, mass)) / 2).sum(1)
    np.testing.assert_allclose(found.value, value, atol=tolerance)
    assert_slopes(slopes, found, a, b, tolerance)


@pytest.mark.thorough
@pytest.mark.parametrize("epsilon", [0.0, 0.1])
def test_huge_prices_move_all_that_can_be_moved(epsilon):
    cost = np.random.default_rng(1).random((N, M), "float32")
    a, prices = np.full(N, 3, "float32"), np.float32([[30], [1e4], [1e9], [1e30], [inf]])
    b = np.full((2, 1, M), 2, "float32")
    b[1, 0, 0] = 5
    found = jg.transport(cost, a, b, epsilon, unmatched=(prices, prices), throw=False)
    np.testing.assert_allclose(found.value[0], jg.transport(cost, a, b[0], epsilon).value[0], 1e-4)
    # The entropic solver cannot cross a cost of 1e31 times epsilon, and says so.
    last = jg.Status.NOT_CONVERGED if epsilon else jg.Status.OK
    assert found.status[1].tolist() == [0, 0, 0, last, jg.Status.INFEASIBLE]
    for plan in found.plan[1][found.status[1] == 0]:
        np.testing.assert_allclose(plan, found.plan[1, 0], atol=1e-3)


@pytest.mark.thorough
def test_bad_input_names_its_cause():
    cost, one = np.eye(2, dtype="float32"), np.ones(2, "float32")
    for arguments, unmatched, message in [
        ((cost, one, 2 * one), None, "sums to 2 and `b` to 4.*`unmatched`"),
        ((cost + np.float32([[inf], [0]]), one, one), None, "no plan.*`unmatched`"),
        ((cost, one, one), np.nan, "`unmatched` holds NaN"),
        ((cost, one, one), "fewest", "is for matchings"),
        ((cost, one, one), ([1, 2, 3], 1), "disagree on the rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            jg.transport(*arguments, unmatched=unmatched)


@pytest.mark.thorough
def test_an_empty_side_leaves_all_of_the_other():
    assert jg.transport(np.zeros((0, 2)), [], [1, 2], unmatched=2).value == 6
    assert jg.predict(jg.DiagonalCost([1]), [0, 1], [], unmatched=2).tolist() == [-1, -1]


def test_predict_keeps_the_terms_of_one_side_and_survives_a_gated_out_row():
    rng = np.random.default_rng(2)
    x, y = rng.normal(size=(2, COUNT, 5, 2)) + np.array([1, 2])[:, None, None, None]
    allowed, real = rng.random((COUNT, 5, 5)) < 0.7, rng.random((COUNT, 5)) < 0.8
    allowed[:, 0], matrix, prices = False, np.array([[1, 0.5], [-1, 0.2]]), rng.normal(size=5)
    model, costs = jg.BilinearCost(matrix), np.where(allowed, -x @ matrix @ y.mT, inf)
    padded = np.where(real[..., None], y, np.nan)
    found = jg.predict(model, x, padded, y_mask=real, allowed=allowed, unmatched=(prices, 0.3))
    plans = jg.predict(
        model, x, padded, a=np.ones(5), b=real, epsilon=0, allowed=allowed, unmatched=(prices, 0.3)
    )
    best = [best_partial(table, prices, 0.3)[0] for table in np.where(real[:, None], costs, inf)]
    np.testing.assert_array_equal(found, best)
    np.testing.assert_array_equal(plans, np.array(best)[..., None] == np.arange(5))


@pytest.mark.thorough
def test_predict_keeps_the_level_of_far_points_and_features():
    x, y = 1.7e9 + np.array([[0, 10, 20], [21, 1, 50]], float)
    assert jg.predict(jg.DiagonalCost([1]), x, y, unmatched=1).tolist() == [1, -1, 0]
    features, one = 1e9 + np.array([[0.0, 8], [8, 3]]), np.ones(2)
    plan = jg.predict(jg.LinearCost([1]), features, a=one, b=one, epsilon=0, unmatched=(1e9, 2))
    assert plan.tolist() == [[1, 0], [0, 0]]
