"""Assignment and transport on mixtures of hard ingredients, against oracles in float64."""

import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import jaxgap as jg
from tests.test_exact_plan import highs

pytestmark = pytest.mark.thorough

SEED = int(os.environ.get("JAXGAP_SEED", 0))
SENTINELS = [1e4, 1e5, 1e9, 1e12, 1e15, 1e20]
# Large enough to be used only where it must be, and small enough to cost float64 no digits.
MODEST_SENTINEL = 1e4


def gated(rng, shape):
    """Small costs, and the cells that a gate shuts. Most gates force a sentinel on the answer."""
    small = rng.choice([-1, 1]) * rng.random(shape) * 10 ** rng.uniform(-1, 0)
    shut = rng.random(shape) > rng.uniform(0.3, 3) / max(shape)
    if rng.random() < 0.3:  # Blocks, as of classes that may not mix.
        shut = rng.integers(3, size=(shape[0], 1)) != rng.integers(3, size=shape[1])
    return np.float64(np.float32(small)), shut


@pytest.mark.parametrize("shape", [(4, 4), (40, 40), (12, 40), (40, 30), (130, 130)])
def test_forced_sentinels_give_the_least_of_the_small_costs(shape):
    rng = np.random.default_rng(SEED)
    sentinels = np.repeat(SENTINELS, 8)
    small, shut = map(np.array, zip(*(gated(rng, shape) for _ in sentinels), strict=True))
    cost = np.where(shut, sentinels[:, None, None], small).astype("float32")
    modest = np.where(shut, MODEST_SENTINEL, small)
    solve = jax.jit(jg.assign) if shape == (12, 40) else jg.assign
    for table, columns, sentinel in zip(
        modest, np.asarray(solve(cost).columns), sentinels, strict=True
    ):
        rows = np.flatnonzero(columns >= 0)
        best = table[linear_sum_assignment(table)].sum()
        assert len(set(columns[rows])) == min(shape)
        assert table[rows, columns[rows]].sum() - best < 1e-4, sentinel


def test_forced_sentinels_with_masks_maximised_in_float64(x64):
    rng = np.random.default_rng(SEED)
    small, shut = map(np.array, zip(*(gated(rng, (9, 9)) for _ in range(60)), strict=True))
    rows, columns = rng.random((2, 60, 9)) < 0.8
    found = np.asarray(jg.assign(-np.where(shut, 1e30, small), True, rows, columns).columns)
    for k, table in enumerate(np.where(shut, MODEST_SENTINEL, small)):
        real, matched = table[rows[k]][:, columns[k]], found[k] >= 0
        best = real[linear_sum_assignment(real)].sum()
        assert table[matched, found[k][matched]].sum() == pytest.approx(best, abs=1e-9)


@pytest.mark.parametrize(("kind", "shape"), [("int32", (20, 20)), ("uint32", (15, 40))])
def test_integers_under_jit_give_scipy_s_total(kind, shape):
    rng, info = np.random.default_rng(SEED), np.iinfo(kind)
    costs = []
    for of_rows, of_columns, spread, step in itertools.product(
        (1, 10**9), (1, 10**9), (10, 10**5), (0, 10**9)
    ):
        cost = rng.integers(0, spread, shape) + step * rng.integers(0, 3, shape)
        cost += rng.integers(0, of_rows, (shape[0], 1)) + rng.integers(0, of_columns, shape[1])
        costs.append(cost + info.min)
    costs = np.array([*costs, rng.integers(info.min, info.max, shape)])
    found = jax.jit(jg.assign)(costs.astype(kind))
    for cost, columns, value in zip(costs, np.asarray(found.columns), found.value, strict=True):
        best = cost[linear_sum_assignment(cost)].sum()
        assert cost[range(shape[0]), columns].sum() == best and value == np.float32(best)


def test_host_doubles_keep_their_digits_beside_a_traced_mask():
    cost = 2.0**40 + np.random.default_rng(SEED).random((20, 20))
    found = jax.jit(lambda mask: jg.assign(cost, row_mask=mask))(np.ones(20, bool))
    assert cost[range(20), found.columns].sum() - cost[linear_sum_assignment(cost)].sum() < 0.02


def test_scipy_s_habits():
    rows, columns = jg.linear_sum_assignment(cost_matrix=[[9, 9], [1, 5], [6, 2]])
    assert dict(zip(rows, columns, strict=True)) == {1: 0, 2: 1} and rows.dtype == np.intp
    assert set(jg.linear_sum_assignment(np.eye(2, dtype="float32"), True)[1]) == {0, 1}
    solve = jax.jit(lambda cost: jg.linear_sum_assignment(cost, throw=False))
    costs = jnp.array([[[4.0, 1], [2, 3]], [[np.nan, 1], [2, 3]]])
    rows, columns = jax.export.export(solve)(costs).call(costs)
    assert (rows.tolist(), columns.tolist()) == ([[0, 1], [-1, -1]], [[1, 0], [-1, -1]])


def observed_plan(rng, kind, shape):
    """A plan, whose margins are therefore feasible on its support."""
    support = rng.random(shape) < rng.uniform(1, 3) / min(shape)
    support[rng.integers(shape[0], size=shape[1]), range(shape[1])] = True
    if kind == "blocks":
        support = rng.integers(3, size=(shape[0], 1)) == rng.integers(3, size=shape[1])
    if kind == "counts":
        return support * rng.integers(0, 10 ** rng.integers(1, 6, shape))
    if kind == "equal":
        return support / support.sum(0) / shape[1]
    orders = {"uneven": 12, "tails": 25}.get(kind, 3)
    return support * 10 ** (-orders * rng.random((shape[0], 1)) - 3 * rng.random(shape))


def transport_problems(shape, repeats):
    rng = np.random.default_rng(SEED)
    kinds = ["counts", "equal", "uneven", "tails", "blocks"]
    for kind, shut, costs in itertools.product(
        kinds * repeats, [None, np.inf, 1e9, 3e38], ["plain", "ulps", "clusters", "outlier"]
    ):
        plan = observed_plan(rng, kind, shape)
        x, y = rng.normal(size=(shape[0], 1)), rng.normal(size=shape[1])
        if costs == "clusters":
            x, y = (side + 1e3 * rng.integers(2, size=side.shape) for side in (x, y))
        x[0] *= 1e3 if costs == "outlier" else 1
        cost = 1 + 2.0**-23 * rng.integers(0, 9, shape) if costs == "ulps" else (x - y) ** 2
        cost = cost if shut is None else np.where(plan > 0, cost, shut)
        yield f"{kind} {shut} {costs}", cost, plan.sum(1), plan.sum(0), plan


@pytest.mark.parametrize("shape", [(12, 12), (3, 400), (50, 35)])
def test_exact_plans_meet_each_margin_and_are_proved(dtype, shape):
    names, *parts, plans = zip(*transport_problems(shape, 2), strict=True)
    cost, a, b = (np.array(part, dtype) for part in parts)
    found = jax.device_get(jg.transport(cost, a, b, throw=False))
    eps = float(np.finfo(dtype).eps)
    for k, name in enumerate(names):
        assert found.status[k] == jg.Status.OK, name
        plan, u, v = (np.float64(x[k]) for x in (found.plan, found.row_duals, found.column_duals))
        exact = 0 if name.startswith("counts") else 40 * eps
        np.testing.assert_allclose(plan.sum(1), a[k], rtol=exact, err_msg=name)
        np.testing.assert_allclose(plan.sum(0), b[k], rtol=exact, err_msg=name)
        assert plan.min() >= 0 and not plan[cost[k] == np.inf].any(), name
        size = np.abs(u)[:, None] + np.abs(v) + (a[k] @ np.abs(u) + b[k] @ np.abs(v)) / a[k].sum()
        slack = cost[k] - u[:, None] - v
        assert (slack >= -64 * eps * size).all(), name
        assert (slack <= 64 * eps * size)[plan > 0].all(), name
        # Huge duals would prove anything. The plan that gave the margins is a bound of its own.
        seen, best = (p[p > 0] @ cost[k][p > 0] for p in (plans[k], plan))
        assert best <= seen * (1 + 200 * eps), name
        assert found.value[k] == pytest.approx(best, 20 * eps), name


def test_forced_sentinels_leave_the_small_costs_of_a_plan_optimal():
    rng = np.random.default_rng(SEED)
    sentinels = np.repeat(SENTINELS, 5)
    small, shut = map(np.array, zip(*(gated(rng, (12, 12)) for _ in sentinels), strict=True))
    counts = rng.multinomial(200, np.full(144, 1 / 144), len(sentinels)).reshape(-1, 12, 12)
    a, b = np.float32(counts.sum(2)), np.float32(counts.sum(1))
    plans = jg.transport(np.float32(np.where(shut, sentinels[:, None, None], small)), a, b).plan
    for k, table in enumerate(np.where(shut, MODEST_SENTINEL, small)):
        assert np.sum(np.float64(plans[k]) * table) - highs(table, a[k], b[k]) < 1e-3, sentinels[k]


@pytest.mark.parametrize("epsilon", [0.0, 0.1])
def test_offsets_in_doubles_and_integers_change_no_plan(epsilon):
    rng = np.random.default_rng(SEED)
    small, (a, b) = rng.integers(0, 1000, (8, 8)), rng.dirichlet(np.ones(8), 2)
    expected = jg.transport(small, a, b, 1000 * epsilon)
    offsets = rng.integers(0, 10**9, (8, 1)) + rng.integers(0, 10**9, 8)
    solve = jax.jit(lambda cost: jg.transport(cost, a, b, 1000 * epsilon))
    for found in jg.transport(small + 1.7e12, a, b, 1000 * epsilon), solve(small + offsets):
        np.testing.assert_allclose(found.plan, expected.plan, atol=1e-5)
    assert float(found.value) == pytest.approx(float(expected.value) + a @ offsets @ b, rel=1e-6)


def test_many_equal_weights_are_shipped_exactly():
    cost = np.random.default_rng(SEED).random((2, 10_000), "float32")
    plan = np.float64(jg.transport(cost, [9_999, 1], np.ones(10_000, int)).plan)
    assert plan.sum(1).tolist() == [9_999, 1] and plan[1, (cost[1] - cost[0]).argmin()] == 1
    cost[1, :3000] = np.inf
    for a, b in (([3000, 7000], np.ones(10_000, int)), ([0.3, 0.7], np.full(10_000, 1e-4))):
        plan = np.float64(jg.transport(cost, a, b).plan)
        np.testing.assert_allclose(plan.sum(0), b, rtol=2e-6)
        assert plan[0, 3000:].sum() <= 2e-6 * a[0]
    short = jg.transport(cost, [2999, 7001], np.ones(10_000, int), throw=False)
    assert short.status == jg.Status.INFEASIBLE


def test_fractional_doubles_keep_their_digits():
    cost, a = [[0, 1e6], [1e6, 0]], [50_000_000.5, 49_999_999.5]
    for b in ([5e7, 5e7], None):
        np.testing.assert_allclose(jg.transport(cost, a, b).value, 5e5, rtol=1e-6)
    assert jg.transport([[0, 1], [1, 0]], [10**12 + 1, 10**12], [10**12, 10**12 + 1]).value == 1
    for a in ([1e7 + 0.5, 1e7], [1e11 + 2e4, 1e11]):
        with pytest.raises(jg.SolveError, match="no plan"):
            jg.transport([[0, np.inf], [np.inf, 0]], a, a[::-1])
    for size, cause in [(1e-40, "smaller unit"), (1e40, "larger unit")]:
        with pytest.raises(ValueError, match=cause):
            jg.transport(cost, [size, size], [size, size])
    # Weights that only float32 made unequal still find their plan.
    a, b = np.float32([[0.1, 0.2, 0.7], [0.3, 0, 0.7]]).astype(float)
    cost = np.where([[1, 0, 0], [1, 0, 0], [0, 1, 1]], 1.0, np.inf)
    np.testing.assert_allclose(jg.transport(cost, a, b).value, 1, rtol=1e-6)


@pytest.mark.thorough
def test_a_very_tall_problem_with_empty_rows_and_columns():
    rng = np.random.default_rng(0)
    cost, a, b = rng.random((2500, 4)), rng.integers(2, size=2500), np.array([3, 0, 1, 4])
    found = jg.transport(cost, a, b * a.sum() / 8)
    np.testing.assert_allclose(found.plan.sum(1), a, atol=1e-6)
    np.testing.assert_allclose(found.value, highs(cost, a, b * a.sum() / 8), rtol=1e-6)
    assert (cost - found.row_duals[:, None] - found.column_duals).min() > -1e-6


def test_one_unit_in_a_billion_is_not_rounding():
    cost, a = [[0, np.inf], [1, 0]], [10**9, 5]
    assert jg.transport(cost, a, [10**9 + 1, 4]).plan[1].tolist() == [1, 4]
    assert jg.transport(cost, a, [10**9 - 1, 6], throw=False).status == jg.Status.INFEASIBLE


@pytest.mark.parametrize("shape", [(12, 12), (3, 400)])
def test_entropic_plans_meet_each_margin(shape):
    problems = transport_problems(shape, 1)
    names, *parts, _ = zip(*problems, strict=True)
    cost, a, b = map(np.float32, parts)
    found = jax.device_get(jg.transport(cost, a, b, 0.5, throw=False))
    for k, name in enumerate(names):
        assert found.status[k] == jg.Status.OK, name
        np.testing.assert_allclose(np.float64(found.plan[k]).sum(1), a[k], 2e-5, err_msg=name)
        np.testing.assert_allclose(np.float64(found.plan[k]).sum(0), b[k], 2e-5, err_msg=name)


def test_entropic_mass_crosses_a_sentinel_as_it_would_a_modest_cost():
    rng = np.random.default_rng(SEED)
    small, shut = map(np.array, zip(*(gated(rng, (12, 12)) for _ in range(20)), strict=True))
    plans = [
        jg.transport(np.float32(np.where(shut, m, small)), epsilon=0.3).plan for m in (200, 1e9)
    ]
    np.testing.assert_allclose(*plans, atol=1e-4)
