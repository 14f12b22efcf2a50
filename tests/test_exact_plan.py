import jax
import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import linear_sum_assignment, linprog

from benchmarks.families import FAMILIES, sample
from jaxgap import Status, transport
from jaxgap._solvers.transport.exact import ExactPlan


def exact_plan(cost, a, b):
    found = transport(cost, a, b, throw=False)
    return ExactPlan(found.plan, found.row_duals, found.column_duals, found.status)


def highs(cost, a, b):
    """The least cost, or NaN if there is no plan. Stand-ins for infinity count as forbidden."""
    rows, columns = np.nonzero(cost < 1e29)
    ones, cells = np.ones(len(rows)), np.arange(len(rows))
    sides = ((rows, len(a)), (columns, len(b)))
    margins = sparse.vstack(
        [sparse.coo_array((ones, (i, cells)), (n, len(cells))) for i, n in sides]
    )
    found = linprog(cost[rows, columns], A_eq=margins, b_eq=np.append(a, b))
    return found.fun if found.success else np.nan


def assert_certified(cost, a, b, found):
    """A plan with the right margins, and feasible duals of the same value."""
    tolerance = 4e-6 if found.plan.dtype == np.float32 else 1e-13
    plan, u, v = (np.float64(x) for x in found[:3])
    assert plan.min() >= 0 and not plan[cost == np.inf].any()
    assert np.abs(plan.sum(1) - a).sum() + np.abs(plan.sum(0) - b).sum() <= tolerance * a.sum()
    scale = np.abs(u)[:, None] + np.abs(v)
    assert (cost - u[:, None] - v >= -tolerance * (scale + scale.mean())).all()
    value = plan[plan > 0] @ cost[plan > 0]
    size = a @ np.abs(u) + b @ np.abs(v) + a.sum() * scale.mean()
    assert abs(value - a @ u - b @ v) <= tolerance * size
    return value


def weights(kind, rng, batch, size):
    drawn = {
        "equal": np.ones((batch, size)),
        "counts": rng.integers(0, 4, (batch, size)) + np.eye(1, size),
        "smooth": rng.random((batch, size)),
        "uneven": 10 ** rng.uniform(-12, 0, (batch, size)),
    }[kind]
    return drawn / drawn.sum(1, keepdims=True)


@pytest.mark.parametrize("shape", [(12, 12), (7, 40)])
@pytest.mark.parametrize("kind", ["equal", "counts", "smooth", "uneven"])
def test_families_against_highs(dtype, shape, kind):
    names = [name for name in FAMILIES if name != "mostly_forbidden"]
    cost = np.concatenate([sample(name, 1, *shape) for name in names])
    rng = np.random.default_rng(3)
    a, b = (weights(kind, rng, len(cost), size) for size in shape)
    found = exact_plan(*(x.astype(dtype) for x in (cost, a, b)))
    assert not found.status.any()
    for k, name in enumerate(names):
        value = assert_certified(cost[k], a[k], b[k], type(found)(*(x[k] for x in found)))
        # HiGHS's own tolerances cannot resolve the other cases; the certificate covers them.
        if kind != "uneven" and name not in ("magnitudes", "far_row", "two_values"):
            np.testing.assert_allclose(value, highs(cost[k], a[k], b[k]), 2e-6, 1e-7, err_msg=name)


def test_forbidden_cells_against_highs():
    rng = np.random.default_rng(4)
    cost = np.where(rng.random((16, 12, 12)) < 0.6, np.inf, sample("mixtures", 16, 12))
    a, b = (weights("counts", rng, 16, 12) for _ in range(2))
    found = exact_plan(*map(np.float32, (cost, a, b)))
    best = np.array([highs(*problem) for problem in zip(cost, a, b, strict=True)])
    feasible = ~np.isnan(best)
    assert 2 < feasible.sum() < 14
    np.testing.assert_array_equal(found.status, np.where(feasible, Status.OK, Status.INFEASIBLE))
    value = (found.plan * np.where(cost < np.inf, cost, 0)).sum((1, 2))
    np.testing.assert_allclose(value[feasible], best[feasible], rtol=2e-6)


def test_blocks_parted_by_a_huge_cost_keep_their_digits():
    rng = np.random.default_rng(5)
    block = np.arange(12) // 4
    cost = np.where(block[:, None] == block, sample("uniform", 16, 12), 1e30)
    a, b = rng.dirichlet(np.ones(4), (2, 16, 3)).reshape(2, 16, 12)
    found = exact_plan(*map(np.float32, (cost, a, b)))
    best = [highs(*problem) for problem in zip(cost, a, b, strict=True)]
    np.testing.assert_allclose((np.float64(found.plan) * cost).sum((1, 2)), best, rtol=2e-6)


def test_large_problems_with_equal_and_unequal_weights():
    cost = sample("same_square", 2, 260)
    a, b = np.random.default_rng(6).dirichlet(np.ones(260), (2, 2))
    a[0] = b[0] = 1 / 260
    found = exact_plan(*map(np.float32, (cost, a, b)))
    values = [
        assert_certified(cost[k], a[k], b[k], type(found)(*(x[k] for x in found))) for k in (0, 1)
    ]
    np.testing.assert_allclose(values[0], cost[0][linear_sum_assignment(cost[0])].mean(), 2e-6)


@pytest.mark.parametrize("family", ["ties", "two_values", "far_row"])
def test_rounding_does_not_send_the_search_in_circles(family):
    cost = sample(family, 1000, 12)
    a, b = (weights("counts", np.random.default_rng(seed), 1000, 12) for seed in (5, 6))
    found = jax.device_get(exact_plan(*map(np.float32, (cost, a, b))))
    assert not found.status.any()
    for k in range(len(cost)):
        assert_certified(cost[k], a[k], b[k], type(found)(*(x[k] for x in found)))
