"""`transport`, exact and entropic, against HiGHS, a plain Sinkhorn and finite differences."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from scipy.optimize import linprog
from scipy.special import logsumexp, xlogy

import jaxgap as jg

B = np.array([[4.0, 1, 3], [2, 0, 5], [3, 2, 2]])
THIRDS = np.full(3, 1 / 3)


def least_cost(cost, a, b):
    n, m = cost.shape
    margins = np.vstack([np.repeat(np.eye(n), m, axis=1), np.tile(np.eye(m), n)])
    bounds = [(0, None if np.isfinite(entry) else 0) for entry in cost.ravel()]
    prices = np.where(np.isfinite(cost), cost, 0).ravel()
    tight = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    sums = np.r_[a, b * a.sum() / b.sum()]
    return linprog(prices, A_eq=margins[1:], b_eq=sums[1:], bounds=bounds, options=tight).fun


def sinkhorn(cost, a, b, epsilon):
    v = np.zeros(len(b))
    for _ in range(500):
        u = -logsumexp(v - cost / epsilon, b=b, axis=1)
        v = -logsumexp(u[:, None] - cost / epsilon, b=a[:, None], axis=0)
    density = np.exp(u[:, None] + v - cost / epsilon)
    plan = np.outer(a, b) * density
    return np.sum(plan * np.where(plan > 0, cost, 0) + epsilon * xlogy(plan, density)), plan


def problems(dtype, shape=(7, 9), repeats=6):
    """Plain, very uneven, degenerate, tied, partly forbidden and partly empty problems."""
    rng, found = np.random.default_rng(0), []
    for kind in ["plain", "uneven", "degenerate", "tied", "forbidden", "empty"] * repeats:
        cost, plan = rng.normal(size=shape), rng.random(shape)
        if kind == "uneven":
            plan = np.outer(*(10 ** rng.uniform(-6, 0, size) for size in shape))
        if kind in ("degenerate", "tied"):
            plan = rng.multinomial(8, np.full(plan.size, 1 / plan.size)).reshape(shape)
        if kind == "tied":
            cost = rng.integers(0, 2, shape)
        if kind == "forbidden":
            cost = np.where(rng.random(shape) < 0.4, np.inf, cost)
            plan = plan * np.isfinite(cost)
        if kind == "empty":
            plan[:2], plan[:, -3:] = 0, 0
        found.append((cost, plan.sum(axis=1) / plan.sum(), plan.sum(axis=0) / plan.sum()))
    return [np.array(part, dtype) for part in zip(*found, strict=True)]


def test_exact_matches_highs_and_its_duals_prove_it(dtype):
    cost, a, b = problems(dtype)
    result = jax.tree.map(np.asarray, jg.transport(cost, a, b))
    tolerance = 1e-5 if dtype == np.float32 else 1e-9
    expected = [least_cost(*(x.astype(float) for x in p)) for p in zip(cost, a, b, strict=True)]
    np.testing.assert_allclose(result.value, expected, atol=tolerance)
    assert result.plan.min() >= 0
    np.testing.assert_allclose(result.plan.sum(axis=2), a, atol=tolerance)
    np.testing.assert_allclose(result.plan.sum(axis=1), b, atol=tolerance)
    u, v = result.row_duals, result.column_duals
    assert (cost - u[:, :, None] - v[:, None]).min() >= -tolerance
    np.testing.assert_allclose((a * u).sum(axis=1) + (b * v).sum(axis=1), expected, atol=tolerance)


def test_exact_hard_cases():
    huge = np.where(np.arange(9).reshape(3, 3) == 0, 1e30, B)
    for cost, value in [(B - 10, -25 / 3), (huge, 5 / 3), (B.astype(int).tolist(), 5 / 3)]:
        assert jg.transport(cost, THIRDS, THIRDS).value == pytest.approx(value)
    result = jg.transport(B, [0.5, 0, 0.5], [0.5, 0.5, 0])
    assert result.value == pytest.approx(2)
    assert np.all(result.row_duals[:, None] + result.column_duals <= B + 1e-6)


def test_weights_of_mixed_precision(x64):
    assert jg.transport(B.astype(int), THIRDS.astype("float32"), THIRDS).value == pytest.approx(
        5 / 3
    )


@pytest.mark.parametrize("epsilon", [0.0, 0.5])
def test_bad_problems_fail_alone(epsilon):
    stranded = np.array([[1, np.inf, np.inf], [2, np.inf, np.inf], [3, 4, 5]])
    cases = [
        (B, THIRDS, 2 * THIRDS, "`a` sums to 1 and `b` to 2"),
        (B, [-1, 1, 1], THIRDS, "`a` must hold"),
        (B, THIRDS, [np.nan, 0, 1], "`b` must hold"),
        (B * [1, np.nan, 1], THIRDS, THIRDS, "`cost` holds NaN"),
        (stranded, THIRDS, THIRDS, "leave no plan"),
    ]
    for *problem, message in cases:
        with pytest.raises(jg.SolveError, match=message):
            jg.transport(*([part] * 6 for part in problem), epsilon)
    cost, a, b, _ = zip(*cases, (B, THIRDS, THIRDS, ""), strict=True)
    batch = jg.transport(cost, a, b, epsilon, throw=False)
    assert batch.status.tolist() == [1, 1, 1, 1, jg.Status.INFEASIBLE, 0]
    assert np.isnan(batch.value[:-1]).all() and np.isnan(batch.plan[:-1]).all()
    alone = sinkhorn(B, THIRDS, THIRDS, epsilon)[0] if epsilon else 5 / 3
    assert batch.value[-1] == pytest.approx(alone, abs=1e-5)


def test_bad_shapes_and_epsilon():
    with pytest.raises(ValueError, match=r"`a` has shape \(2,\) and `cost` has shape \(3, 3\)"):
        jg.transport(B, [1, 1], THIRDS)
    with pytest.raises(jg.SolveError, match="`epsilon` is -1"):
        jg.transport([B] * 6, [THIRDS] * 6, [THIRDS] * 6, -1.0)


def test_exact_gradients_and_refusal():
    def value(cost, a, b):
        return jg.transport(cost, a, b).value

    a, b, move = np.array([0.2, 0.35, 0.45]), np.array([0.3, 0.6, 0.1]), np.array([1, -3, 2]) / 1e3
    of_cost, of_a, of_b = jax.jit(jax.grad(value, (0, 1, 2)))(B, a, b)
    np.testing.assert_allclose(of_cost, jg.transport(B, a, b).plan, atol=1e-6)
    base = least_cost(B, a, b)
    assert of_a @ move == pytest.approx(least_cost(B, a + move, b) - base, abs=1e-6)
    assert of_b @ move == pytest.approx(least_cost(B, a, b + move) - base, abs=1e-6)
    with pytest.raises(TypeError, match="how the optimum moves"):
        jax.grad(lambda a: jg.transport(B, a, b).plan[0, 1])(a)


def test_entropic_matches_sinkhorn_and_tends_to_exact(dtype):
    cost, a, b = problems(dtype)
    tolerance = 1e-5 if dtype == np.float32 else 1e-10
    result = jg.transport(cost, a, b, 1.0)
    for k in range(6):
        value, plan = sinkhorn(*(part[k].astype(float) for part in (cost, a, b)), 1.0)
        assert result.value[k] == pytest.approx(value, abs=tolerance)
        np.testing.assert_allclose(result.plan[k], plan, atol=tolerance)
    duals = (a * result.row_duals).sum(axis=1) + (b * result.column_duals).sum(axis=1)
    np.testing.assert_allclose(duals, result.value, atol=tolerance)
    cold = jg.transport(cost, a, b, 1e-4)
    np.testing.assert_allclose(cold.plan.sum(axis=1), b, rtol=2 * tolerance)
    np.testing.assert_allclose(cold.value, jg.transport(cost, a, b).value, atol=3e-4)


def test_entropic_large_enough_to_iterate():
    rng = np.random.default_rng(1)
    cost = np.square(rng.normal(size=(200, 1, 2)) - rng.normal(size=(230, 2))).sum(axis=2)
    result = jg.transport(cost, epsilon=np.array([1.0, 0.003]))
    np.testing.assert_allclose(result.plan.sum(axis=1), 1 / 230, rtol=2e-5)
    np.testing.assert_allclose(result.plan.sum(axis=2), 1 / 200, rtol=2e-5)
    slack = result.row_duals[1][:, None] + result.column_duals[1] - cost
    np.testing.assert_allclose(np.exp(slack / 0.003) / 230, 200 * result.plan[1], atol=2e-3)


def test_entropic_hard_cases():
    @jax.jit
    def solve(cost, a):
        def value(cost, a):
            result = jg.transport(cost, a, [0.5, 0.5], 1.0)
            return result.value, result.plan

        return jax.value_and_grad(value, (0, 1), has_aux=True)(cost, a)

    halves = np.array([0.5, 0.5])
    (_, plan), _ = solve(1000 + np.array([[0.0, 1], [1, 0]]), halves)
    np.testing.assert_allclose(np.diag(plan), 0.36553, atol=1e-5)
    (value, plan), gradients = solve(np.array([[1, np.inf], [2, 3]]), halves)
    np.testing.assert_allclose(plan, np.eye(2) / 2, atol=1e-4)
    assert value == pytest.approx(2 + np.log(2), abs=1e-3)
    chex.assert_tree_all_finite(gradients)
    (value, _), gradients = solve(np.array([[1, 2], [np.nan, np.inf]]), np.array([1.0, 0.0]))
    assert value == pytest.approx(1.5)
    chex.assert_tree_all_finite(gradients)
    with pytest.raises(Exception, match="`cost` holds NaN"):
        jax.block_until_ready(solve(np.full((2, 2), np.nan), halves))


def test_entropic_failure_is_a_status():
    # Mass must cross a cell whose cost float32 cannot hold beside the others.
    problem = 1e30 * (1 - np.eye(3)), [0.5, 0.25, 0.25], THIRDS
    result = jg.transport(*([part] * 6 for part in problem), 0.5, throw=False)
    assert (result.status == jg.Status.NOT_CONVERGED).all() and np.isnan(result.plan).all()


def test_entropic_derivatives_match_finite_differences(x64):
    forbidden = np.where(B == 5, np.inf, 0)

    def value(z):
        a, b = z[9:12], z[12:15]
        return jg.transport(z[:9].reshape(3, 3) + forbidden, a, b * a.sum() / b.sum(), z[15]).value

    both, hessian = jax.jit(jax.vmap(jax.value_and_grad(value))), jax.jit(jax.hessian(value))
    # One-sided differences, since the second point has a zero weight on each side.
    for weights in ([1, 2, 3, 2, 2, 1], [1, 0, 3, 2, 2, 0]):
        z = np.r_[B.ravel(), weights, 0.7]
        values, gradients = both(np.vstack([z, z + 1e-6 * np.eye(16)]))
        np.testing.assert_allclose(gradients[0], (values[1:] - values[0]) / 1e-6, atol=1e-4)
        np.testing.assert_allclose(hessian(z), (gradients[1:] - gradients[0]) / 1e-6, atol=1e-3)


def test_entropic_inside_shard_map_and_without_retracing():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def solve(costs, epsilon):
        mesh, split = jax.make_mesh((2,), ("batch",)), PartitionSpec("batch")
        costs = jax.reshard(costs, jax.NamedSharding(mesh, split))
        gradient = jax.grad(lambda cost: jg.transport(cost, THIRDS, THIRDS, epsilon).value.sum())
        return jax.shard_map(gradient, mesh=mesh, in_specs=split, out_specs=split)(costs)

    with jax.set_mesh(jax.make_mesh((2,), ("batch",))):
        for epsilon in (0.5, 2.0):
            plans = np.asarray(solve(jnp.stack([B, B.T]), epsilon))
            np.testing.assert_allclose(
                plans[1], sinkhorn(B.T, THIRDS, THIRDS, epsilon)[1], atol=1e-5
            )


def test_a_huge_epsilon_keeps_the_value_s_digits():
    cost, epsilon = np.random.default_rng(0).random((3, 4)), 10.0 ** np.arange(3, 13)
    interaction = cost - cost.mean(0) - cost.mean(1, keepdims=True) + cost.mean()
    expected = cost.mean() - (interaction**2).mean() / (2 * epsilon)
    np.testing.assert_allclose(jg.transport(cost, epsilon=epsilon).value, expected, atol=1e-6)
