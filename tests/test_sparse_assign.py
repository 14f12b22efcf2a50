"""`assign` on sparse costs, against SciPy on the dense matrix and against its own duals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import maximum_bipartite_matching, min_weight_full_bipartite_matching
from scipy.spatial import KDTree

import jaxgap as jg
from benchmarks.families import FAMILIES, sample
from jaxgap._solvers.assignment.result import assign_checked
from tests.assignment_checks import assert_optimal
from tests.partial_oracles import best_partial

inf, K = np.inf, 5
B = np.array([[4.0, 0, inf], [2, inf, inf], [3, 2, 7]])


def problems(shape, dtype, seed=0, copies=2, feasible=True):
    """Every family on random candidates, some of them repeated or missing; and as dense costs."""
    rng, (n, m) = np.random.default_rng(seed), shape
    whole = np.concatenate([sample(name, copies, n, m, seed) for name in FAMILIES])
    columns = rng.integers(-1, m, (len(whole), n, K))
    if feasible:
        for own in columns:
            own[rng.permutation(n)[:m], 0] = rng.permutation(m)[:n]
    costs = np.take_along_axis(np.nan_to_num(whole, posinf=7), columns, -1).astype(dtype)
    dense = np.full((len(whole), n, m + 1), inf)
    np.put_along_axis(dense, columns, costs, -1)
    costs[columns < 0] = np.nan
    return jg.Candidates(jnp.asarray(columns), jnp.asarray(costs), m), dense[..., :m]


def as_scipy(dense):
    rows, columns = np.nonzero(np.isfinite(dense))
    return scipy.sparse.csr_array((dense[rows, columns], (rows, columns)), dense.shape)


def test_square_problems_of_every_family(dtype):
    cost, dense = problems((60, 60), dtype)
    assert_optimal(dense, jg.assign(cost))


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(40, 43), (70, 30)])
def test_rectangles_of_every_family(shape, dtype):
    cost, dense = problems(shape, dtype)
    turned = jg.Candidates(cost.columns, -cost.costs, cost.width)
    assert_optimal(-dense, jg.assign(turned, maximize=True), maximize=True)


@pytest.mark.parametrize("size", [1e-3, 1, 1e4, 1e12])
def test_prices_of_any_size(size):
    cost, dense = problems((30, 36), "float32", feasible=False)
    rng = np.random.default_rng(1)
    prices = [np.float32(size * rng.normal(1, 1, (len(dense), side))) for side in (30, 36)]
    prices[1][::2] = prices[1][::2, :1]
    found = jax.device_get(jg.assign(cost, unmatched=tuple(prices)))
    for k, (table, r, s) in enumerate(zip(dense, *prices, strict=True)):
        (best, value), u, v = best_partial(table, r, s), found.row_duals[k], found.column_duals[k]
        terms = abs(table[best >= 0, best[best >= 0]]).sum() + abs(r).sum() + abs(s).sum()
        assert abs(found.value[k] - value) <= 1e-6 * terms, k
        rounding = 1e-6 * (terms + abs(u).sum() + abs(v).sum())
        assert abs(u.sum() + v.sum() - value) <= rounding and (u <= r).all() and (v <= s).all()
        assert (u[:, None] + v <= table + rounding).all()


def test_infeasible_patterns_are_told_from_feasible_ones():
    cost, dense = problems((60, 60), "float32", feasible=False)
    sizes = [
        (maximum_bipartite_matching(scipy.sparse.csr_array(d < inf)) >= 0).sum() for d in dense
    ]
    found, feasible = jg.assign(cost, throw=False), np.equal(sizes, 60)
    assert 3 < feasible.sum() < len(dense) - 3
    np.testing.assert_array_equal(found.status, np.where(feasible, 0, jg.Status.INFEASIBLE))
    assert_optimal(dense[feasible], jax.tree.map(lambda x: np.asarray(x)[feasible], found))
    with pytest.raises(jg.SolveError, match="absent"):
        jg.assign(cost)


@pytest.mark.thorough
def test_fewest_and_masks(dtype):
    cost, dense = problems((50, 45), dtype, feasible=False, copies=1)
    rng = np.random.default_rng(2)
    rows, columns = rng.random((len(dense), 50)) < 0.8, rng.random((len(dense), 45)) < 0.9
    found = jg.assign(cost, row_mask=rows, column_mask=columns, unmatched="fewest")
    expected = jg.assign(dense, row_mask=rows, column_mask=columns, unmatched="fewest")
    np.testing.assert_array_equal((found.columns >= 0).sum(1), (expected.columns >= 0).sum(1))
    np.testing.assert_allclose(found.value, expected.value, rtol=1e-5)
    rows[::2, 20:], columns[1::2, 12:] = False, False
    found = jax.device_get(jg.assign(cost, row_mask=rows, column_mask=columns, throw=False))
    solved = np.asarray(jg.assign(dense, False, rows, columns, throw=False).status) == 0
    np.testing.assert_array_equal(found.status == 0, solved)
    found = jax.tree.map(lambda x: x[solved], found)
    assert_optimal(dense[solved], found, rows[solved], columns[solved])


def test_scipy_matrices_of_any_format_and_shape_share_a_program():
    for form in ("csr", "csc", "coo", "lil", "dok"):
        found = jg.assign(as_scipy(B).asformat(form))
        assert (found.columns.tolist(), found.value) == ([1, 0, 2], 9)
    repeated = scipy.sparse.coo_matrix(([1.0, 1, 1.5, 0, 0], ([0, 0, 0, 1, 1], [0, 0, 1, 0, 1])))
    rows, columns = jg.linear_sum_assignment(repeated)
    assert (rows.tolist(), columns.tolist()) == ([0, 1], [1, 0])
    programs = assign_checked._cache_size()
    for n in (1, 2, 17, 90):
        dense = problems((n, n), "float64", n)[1][0] + 1e9
        found = jg.assign(as_scipy(dense))
        total = dense[np.arange(n), found.columns].sum()
        assert total == pytest.approx(dense[linear_sum_assignment(dense)].sum(), abs=1e-4)
    assert assign_checked._cache_size() == programs


def test_bad_input_is_named():
    for cost, message in [
        (as_scipy(B) * np.nan, "NaN"),
        (jg.Candidates([[0], [2]], [[1.0], [1]]), "out of range"),
        (jg.Candidates([[0], [1]]), "no `costs`"),
        (scipy.sparse.csr_array((2, 2)), "infeasible"),
    ]:
        with pytest.raises(ValueError, match=message):
            jg.assign(cost)
    with pytest.raises(ValueError, match="disagree on the rows"):
        jg.assign(as_scipy(B), row_mask=[True])
    with pytest.raises(TypeError, match="integers"):
        jg.Candidates([[0.5]], [[1]])
    distances, near = KDTree([[0], [9]]).query([[8], [2]], 2, distance_upper_bound=3)
    assert jg.assign(jg.Candidates(near, distances)).columns.tolist() == [1, 0]
    assert jg.assign(scipy.sparse.csr_array((0, 0))).value == 0


@pytest.mark.thorough
def test_jax_matrices_compose():
    places, values = np.argwhere(np.isfinite(B)), jnp.asarray(B[np.isfinite(B)], "float32")

    def value(values, price):
        # The first entry comes in two parts, and one more is JAX's padding.
        indices = np.concatenate([places, [places[0], [3, 3]]])
        matrix = BCOO((jnp.append(values, jnp.array([-9.0, np.nan])), indices), shape=(3, 3))
        return jg.assign(matrix, unmatched=price).value

    slopes = jax.jit(jax.vmap(jax.grad(value, (0, 1)), (None, 0)))(values, jnp.array([0.5, 9]))
    np.testing.assert_array_equal(slopes[0], [[1, 0, 0, 0, 0, 0], [0, 1, 1, 0, 0, 1]])
    np.testing.assert_array_equal(slopes[1], [4, 0])
    batch = BCSR.fromdense(jnp.stack([jnp.eye(3), jnp.eye(3)[::-1] * 2]), n_batch=1)
    found = jg.assign(batch, init=jnp.ones(3))
    assert found.columns.tolist() == [[0, 1, 2], [2, 1, 0]] and found.value.tolist() == [3, 6]


@pytest.mark.thorough
def test_a_long_chain_and_a_large_infeasible_pattern():
    n, rng = 20_000, np.random.default_rng(0)
    # Every row would rather take the next one's column, and the last has no other.
    columns = np.minimum(np.arange(n)[:, None] + [0, 1, 1], n - 1)
    assert jg.assign(jg.Candidates(columns, np.tile([1.0, 0, 0], (n, 1)))).value == n - 1
    columns, costs = rng.integers(0, n, (n, 3)), rng.random((n, 3))
    columns[:, 0] = rng.permutation(n)
    matrix = scipy.sparse.csr_array((costs.ravel(), (np.arange(n).repeat(3), columns.ravel())))
    best = matrix[min_weight_full_bipartite_matching(matrix)].sum()
    assert matrix[jg.linear_sum_assignment(matrix)].sum() == pytest.approx(best, rel=1e-12)
    columns[columns == 5] = 6
    assert jg.assign(jg.Candidates(columns, costs), throw=False).status == jg.Status.INFEASIBLE


def test_no_layout_adds_or_drops_entries():
    stacked = np.array([[[1.0, 5], [5, 1]], [[0, 5], [5, 0]]])
    assert jg.assign(BCOO.fromdense(stacked)).value.tolist() == [2, 10]
    with pytest.raises(ValueError, match="zeros on its diagonals"):
        jg.assign(scipy.sparse.diags_array([[0.0, 0], [1.0], [1.0]], offsets=[0, 1, -1]))
    _, columns = jg.linear_sum_assignment([as_scipy(B), as_scipy(np.ones((1, 1)))])
    assert [own.tolist() for own in columns] == [[1, 0, 2], [0]]


@pytest.mark.thorough
def test_sentinels_beside_fewest_blur_no_small_cost():
    rng = np.random.default_rng(0)
    columns, costs = rng.integers(8, size=(600, 8, 3)), rng.integers(1, 10, (600, 8, 3)) + 0.0
    costs[rng.random(costs.shape) < 0.25] = 2.0**60
    expected = jg.assign(jg.Candidates(columns, np.minimum(costs, 1e4)), unmatched="fewest").value
    found = jg.assign(jg.Candidates(jnp.asarray(columns), jnp.float32(costs)), unmatched="fewest")
    np.testing.assert_array_equal(found.value[expected < 1e4], expected[expected < 1e4])


@pytest.mark.thorough
def test_duals_prove_problems_with_many_ties_or_a_long_band():
    n, rng = 20_000, np.random.default_rng(0)
    scattered = np.c_[rng.integers(n, size=(n, 5)), np.arange(n)]
    band, (x, y) = (
        (np.arange(n)[:, None] + np.arange(-2, 4)).clip(0, n - 1),
        np.sort(rng.random((2, n))),
    )
    for columns, costs in [
        (scattered, rng.integers(2, size=(n, 6)) + 0.0),
        (band, (x[:, None] - y[band]) ** 2),
    ]:
        found = jax.device_get(jg.assign(jg.Candidates(columns, costs)))
        u, v = np.float64(found.row_duals), np.float64(found.column_duals)
        assert u.sum() + v.sum() == pytest.approx(found.value, rel=1e-3)
        assert (costs - u[:, None] - v[columns]).min() > -1e-6 * abs(v).max()
