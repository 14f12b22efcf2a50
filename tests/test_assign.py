import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxgap as jg
from benchmarks.families import FAMILIES, sample
from tests.assignment_checks import assert_optimal

inf, nan = np.inf, np.nan
B = np.array([[4, 1, 3], [2, 0, 5], [3, 2, 2]])
BEST = [1, 0, 2]


def every_family(n, m, each=3):
    return np.concatenate([sample(name, each, n, m) for name in FAMILIES])


@pytest.mark.parametrize(
    ("cost", "maximize", "columns", "value"),
    [
        (B.tolist(), False, BEST, 5),
        (pd.DataFrame(B).astype({0: float, 1: "Int64"}), False, BEST, 5),
        ([[inf, 2, 6], [inf, 1, 9]], False, [2, 1], 7),
        ([[0, 9, inf], [inf, 0, 9], [9, inf, inf]], False, [1, 2, 0], 27),
        ([[-inf, 3], [2, 7]], True, [1, 0], 5),
        ([[9, 9], [1, 5], [6, 2]], False, [-1, 0, 1], 3),
        ([[7.0]], False, [0], 7),
        (np.float32(1 + 2.0**-23 * B), False, BEST, 3),
        (np.float32(B + 1e30 * (B == 4)), False, BEST, 5),
        (np.int32(B + 2**30), False, BEST, 3 * 2**30),
        (B + 2.0**40, False, BEST, 3 * 2**40),
        (B + 2**62, False, BEST, 3 * 2**62),
        (np.uint8(50 * B), True, [0, 2, 1], 550),
        (np.float16(8192 * B + 16384), False, BEST, 90112),
    ],
)
@pytest.mark.accelerator
def test_known_answers(cost, maximize, columns, value):
    result = jg.assign(cost, maximize)
    assert result.columns.tolist() == columns
    np.testing.assert_allclose(float(result.value), float(value), rtol=1e-6)


def test_booleans():
    assert jg.assign(B > 1).value == 2


@pytest.mark.parametrize("maximize", [False, True])
def test_traced_integers_keep_their_digits(maximize):
    cost = np.int32([B + 2**30, B - 2**31, 2**31 - 1 - B, np.where(B == 5, -(2**31), B + 2**30)])
    result = jax.jit(lambda cost: jg.assign(cost, maximize))(cost)
    dearest = [0, 2, 1]
    expected = [dearest, dearest, BEST] if maximize else [BEST, BEST, dearest]
    assert result.columns[:3].tolist() == expected
    assert_optimal(cost, result, maximize=maximize)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0), (0, 3, 3)])
def test_empty_problems(shape):
    result = jg.assign(np.zeros(shape))
    np.testing.assert_array_equal(result.columns, np.full(shape[:-1], -1), strict=False)
    np.testing.assert_array_equal(result.value, np.zeros(shape[:-2]))
    rows, columns = jg.linear_sum_assignment(np.zeros(shape))
    assert rows.shape == columns.shape == (*shape[:-2], min(shape[-2:]))


@pytest.mark.parametrize(
    ("cost", "maximize", "cause"),
    [
        (B * [[1], [nan], [1]], False, "Invalid cost"),
        (np.where(B == 5, -inf, B), False, "Invalid cost"),
        ([[inf, 3], [2, 7]], True, "Invalid cost"),
        ([[1, inf, inf], [2, inf, inf], [3, 4, 5]], False, "infeasible"),
        (B + np.array([0, inf, 0]), False, "infeasible"),
        (B + np.array([[0], [inf], [0]]), False, "infeasible"),
    ],
)
def test_bad_values_raise(cost, maximize, cause):
    with pytest.raises(jg.SolveError, match=cause):
        jg.assign(cost, maximize)


def test_bad_values_raise_under_jit_of_grad():
    with pytest.raises(Exception, match="Invalid cost"):
        jax.jit(jax.grad(lambda c: jg.assign(c).value))(B * nan).block_until_ready()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"cost": [1, 2]}, r"`cost` has shape \(2,\)"),
        ({"cost": [[1, 2], [3]]}, "rectangular"),
        ({"cost": [["a"]]}, "real numbers"),
        ({"cost": B * 1j}, "real numbers"),
        ({"cost": B, "row_mask": [True]}, r"`row_mask` has shape \(1,\) and `cost`.*\(3, 3\)"),
        ({"cost": B, "column_mask": [0, 1, 2]}, "booleans"),
        ({"cost": [B] * 3, "init": np.zeros((2, 3))}, "do not broadcast"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        jg.assign(**arguments)


@pytest.mark.accelerator
def test_a_failed_problem_spares_its_neighbours():
    result = jg.assign([B, B * nan, B + inf, B.T], throw=False)
    assert result.status.tolist() == [0, jg.Status.INVALID_INPUT, jg.Status.INFEASIBLE, 0]
    np.testing.assert_array_equal(result.value, [5, nan, nan, 5])
    assert result.columns.tolist() == [BEST, [-1] * 3, [-1] * 3, BEST]


@pytest.mark.parametrize("shape", [(13, 13), (150, 150), (70, 90), (150, 20)])
def test_families(dtype, shape):
    cost = every_family(*shape).astype(dtype)
    assert_optimal(cost, jg.assign(cost))


def test_maximised_families():
    cost = every_family(150, 150).astype("float32")
    cost[cost == inf] = -inf
    assert_optimal(cost, jg.assign(cost, maximize=True), maximize=True)


def test_one_long_path_costs_no_digits():
    """An outlier's path lowers nearly every dual, so the solver centres them and goes again."""
    x, y = np.random.default_rng(7).standard_t(5, (2, 1500, 3))
    cost = np.float32((x[:, None] - y) ** 2 @ [3, 1, 0.3] / 2)
    assert_optimal(cost, jg.assign(cost))


def test_large_problems():
    cost = np.float32([sample(name, 1, 1100)[0] for name in ("mixtures", "uniform", "products")])
    result = jg.assign(cost)
    assert_optimal(cost[1:2], jax.tree.map(lambda x: x[1:2], result))
    slack = cost[0] - np.float64(result.row_duals[0])[:, None] - np.float64(result.column_duals[0])
    assert slack.min() > -1e-4
    assert result.columns[2].tolist() == list(range(1100))[::-1]


@pytest.mark.accelerator
def test_brute_force_with_forbidden_pairs():
    rng = np.random.default_rng(0)
    cost = np.where(rng.random((400, 4, 5)) < 0.55, inf, rng.integers(-3, 4, (400, 4, 5)))
    totals = [cost[:, range(4), p].sum(1) for p in itertools.permutations(range(5), 4)]
    best = np.min(totals, 0)
    result = jg.assign(np.float32(cost), throw=False)
    np.testing.assert_array_equal(result.value, np.where(best < inf, best, nan))
    np.testing.assert_array_equal(result.status, np.where(best < inf, 0, jg.Status.INFEASIBLE))


@pytest.mark.parametrize(
    "shape",
    [(80, 80), *(pytest.param(s, marks=pytest.mark.accelerator) for s in [(9, 14), (14, 9)])],
)
def test_masks_with_warm_starts_and_nan_padding(shape):
    rng = np.random.default_rng(1)
    cost = every_family(*shape, each=6).astype("float32")
    cost[cost == inf] = 1e4
    rows, columns = (rng.random((len(cost), n)) < rng.random((len(cost), 1)) ** 0.3 for n in shape)
    rows[0], columns[1], rows[2::3], columns[2::3] = False, False, True, True
    padded = np.where(rows[:, :, None] & columns[:, None, :], cost, nan)
    init = np.full(columns.shape, nan, "float32")
    for _ in range(2):
        result = jg.assign(padded, row_mask=rows, column_mask=columns, init=init)
        assert_optimal(cost, result, rows, columns)
        init = result.column_duals


@pytest.mark.parametrize("shape", [(3, 3), (60, 60), (50, 60)])
def test_no_start_changes_the_answer(shape):
    rng = np.random.default_rng(2)
    cost = every_family(*shape).astype("float32")
    noise = rng.normal(size=(len(cost), shape[1]))
    exact = jg.assign(cost, init=np.float32(noise)).column_duals
    starts = [nan + noise, 1e20 + noise, 1e20 * noise, 1e5 * noise, inf * noise, 1e9 * (noise > 1)]
    for init in [*starts, exact, exact * (1 + 0.01 * noise), exact + 1e6]:
        assert_optimal(cost, jg.assign(cost, init=np.float32(init)))


@pytest.mark.parametrize(("n", "optimum"), [(100, 305), (200, 475), (400, 804), (800, 1552)])
def test_or_library(data_dir, n, optimum):
    numbers = np.array((data_dir / "orlib" / f"assign{n}.txt").read_text().split(), "float32")
    assert jg.assign(numbers[1:].reshape(n, n)).value == optimum


def test_linear_sum_assignment_orders_pairs_as_scipy_does():
    tall = jnp.array([[[9.0, 9], [1, 5], [6, 2]], [[5, 1], [9, 9], [2, 6]]])
    rows, columns = jax.jit(jax.vmap(jg.linear_sum_assignment))(tall)
    assert (rows.tolist(), columns.tolist()) == ([[1, 2], [0, 2]], [[0, 1], [1, 0]])


@pytest.mark.accelerator
def test_gradient_is_the_matching_and_ignores_padding():
    cost = jnp.array([[4, 1, 3, nan], [2, 0, 5, nan], [3, inf, 2, nan]])
    gradient = jax.grad(lambda c: jg.assign(c, column_mask=[1, 1, 1, 0]).value)(cost)
    np.testing.assert_array_equal(gradient, np.eye(4)[BEST])


def test_hessian_of_a_smooth_cost():
    hessian = jax.hessian(lambda t: jg.assign(t**3 * B).value)(2.0)
    assert hessian == 6 * 2 * 5


@pytest.mark.accelerator
def test_nested_vmap_in_a_scan_traces_once():
    cost = jnp.asarray(sample("mixtures", 12, 7).reshape(2, 2, 3, 7, 7))
    solve = jax.jit(
        chex.assert_max_traces(lambda c: jax.lax.map(jax.vmap(jax.vmap(jg.assign)), c), 1)
    )
    for scale in (1, -2):
        assert_optimal(scale * cost, solve(scale * cost))


@pytest.mark.accelerator
def test_host_doubles_inside_a_trace_keep_their_digits():
    assert jax.jit(lambda: jg.assign(B + 2.0**40).columns)().tolist() == BEST
