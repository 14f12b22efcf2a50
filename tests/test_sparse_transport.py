"""`transport` on sparse, lopsided and mostly empty problems, against HiGHS and the dense solver."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO

import jaxgap as jg
from benchmarks.families import FAMILIES, sample
from jaxgap._solvers.transport.exact import ExactPlan
from jaxgap._solvers.transport.transport import solve_transport
from tests.test_exact_plan import assert_certified, exact_plan, highs, weights
from tests.test_sparse_assign import as_scipy, problems


def margins_of_a_plan(dense, seed=0):
    counts = np.random.default_rng(seed).integers(0, 4, dense.shape) * np.isfinite(dense)
    return counts.sum(-1), counts.sum(-2)


def as_table(cost, plan):
    table = np.zeros((*plan.shape[:-1], cost.width + 1))
    np.add.at(table, (*np.indices(plan.shape)[:-1], np.asarray(cost.columns)), np.asarray(plan))
    assert not table[..., -1].any()
    return table[..., :-1]


def assert_all_certified(cost, a, b, found, plans):
    found = jax.device_get(found)
    for k, plan in enumerate(plans):
        one = plan, found.row_duals[k], found.column_duals[k], found.status[k]
        assert_certified(cost[k], a[k], b[k], ExactPlan(*one))


def test_candidates_of_every_family(dtype):
    cost, dense = problems((20, 26), dtype, copies=1)
    a, b = margins_of_a_plan(dense)
    found = jg.transport(cost, a.astype(dtype), b.astype(dtype))
    assert_all_certified(dense, a, b, found, as_table(cost, found.plan).astype(dtype))
    b[0] = np.eye(26)[0] * a[0].sum()
    assert np.isnan(highs(dense[0], a[0], b[0]))
    with pytest.raises(jg.SolveError, match="absent"):
        jg.transport(cost, a.astype(dtype), b.astype(dtype))


@pytest.mark.thorough
@pytest.mark.parametrize("epsilon", [0, 0.02, 3])
@pytest.mark.parametrize("unmatched", [None, 0.3])
def test_sparse_agrees_with_dense_in_value_plan_and_slopes(epsilon, unmatched, x64):
    dense = problems((9, 12), "float64")[1][2]
    a, b = (side.astype(float) for side in margins_of_a_plan(dense, 3))
    matrix = as_scipy(dense)
    expected = jg.transport(dense, a, b, epsilon, unmatched=unmatched)
    found = jg.transport(matrix.tocoo(), a, b, epsilon, unmatched=unmatched)
    assert isinstance(found.plan, scipy.sparse.coo_array)
    assert found.value == pytest.approx(float(expected.value), rel=1e-9)
    assert a @ found.row_duals + b @ found.column_duals == pytest.approx(
        float(found.value), rel=1e-7
    )
    np.testing.assert_allclose(found.plan.toarray(), expected.plan, atol=1e-7)

    def value(costs, scale):
        cost = BCOO((costs, np.argwhere(np.isfinite(dense))), shape=dense.shape)
        return jg.transport(cost, scale * a, scale * b, epsilon, unmatched=unmatched).value

    of_costs, of_scale = jax.jit(jax.grad(value, (0, 1)))(jnp.asarray(matrix.data), 1.0)
    np.testing.assert_allclose(of_costs, found.plan.data, atol=1e-7)
    assert of_scale == pytest.approx(float(found.value), rel=1e-7)


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(90, 5), (3, 70)])
def test_lopsided_problems_of_every_family(shape, dtype):
    names = [name for name in FAMILIES if name != "mostly_forbidden"]
    cost, rng = np.concatenate([sample(x, 2, *shape) for x in names]), np.random.default_rng(0)
    a, b = (weights("counts", rng, len(cost), size) for size in shape)
    found = jg.transport(*(x.astype(dtype) for x in (cost, a, b)))
    assert_all_certified(cost, a, b, found, np.asarray(found.plan))


def test_numpy_problems_share_a_program_and_lose_their_empty_lines():
    rng, programs = np.random.default_rng(0), []
    for n, m, empty in [(30, 31, 0), (7, 20, 0.2), (60, 55, 0.7), (300, 9, 0.93)]:
        cost = rng.normal(size=(n, m))
        a, b = rng.random(n) * (rng.random(n) >= empty), rng.random(m) * (np.arange(m) % 2)
        cost[:, 0], a[0], b = np.nan, 1, b / b.sum()
        found = exact_plan(cost, a / a.sum(), b)
        assert_certified(np.nan_to_num(cost, nan=np.inf), a / a.sum(), b, found)
        programs.append(solve_transport._cache_size())
    assert len(set(programs)) == 1
    assert np.isnan(jg.transport(cost, -a, b, throw=False).plan).all()
    with jax.enable_x64(True):
        assert jg.transport(np.eye(3, dtype="float32")).plan.dtype == "float32"


@pytest.mark.thorough
def test_a_batch_shared_between_cores_keeps_its_order_and_statuses():
    cost = np.float32(sample("uniform", 71, 32))
    cost[69, 0, 0], a = np.nan, np.random.default_rng(0).dirichlet(np.ones(32)).astype("float32")
    found = jg.transport(cost, a, throw=False)
    expected = jax.jit(lambda cost: jg.transport(cost, a, throw=False))(cost)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), found, expected)
    with pytest.raises(jg.SolveError, match=r"1 of 71 problems; the first is \[69\]"):
        jg.transport(cost, a)
