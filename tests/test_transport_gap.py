import re

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from scipy.optimize import linear_sum_assignment

import jaxgap as jg
from jaxgap._costs import clouds
from jaxgap._solvers.assignment import waves
from tests.matchings import chance_of, gap_of, matched, metric_costs, metric_pairs

WEIGHTS = np.array([2.0, 1.0, 0.5])
COST = jg.DiagonalCost(WEIGHTS)
X, Y = metric_pairs(0, np.diag(WEIGHTS), groups=6, pairs=20)
NOISY = Y + 0.5 * np.random.default_rng(1).normal(size=Y.shape)


@jax.jit
def gaps_and_gradients(cost, pairs):
    return jax.vmap(jax.value_and_grad(jg.transport_gap, (0, 1), allow_int=True), (None, 0))(
        cost, pairs
    )


def scipy_gaps(x, y, weights=WEIGHTS):
    return np.array([gap_of(costs) for costs in metric_costs(np.diag(weights), x, y)])


@pytest.mark.accelerator
def test_gap_and_gradients_are_those_of_the_observed_less_the_optimal_pairs(dtype):
    gaps, (of_cost, of_pairs) = gaps_and_gradients(jg.DiagonalCost(WEIGHTS), jg.Pairs(X, NOISY))
    best = matched(metric_costs(np.diag(WEIGHTS), X, NOISY), NOISY)
    tolerance = {"atol": 30 * np.finfo(dtype).eps, "rtol": 0}
    assert gaps.dtype == dtype
    np.testing.assert_allclose(gaps, scipy_gaps(X, NOISY), **tolerance)
    features = ((X - NOISY) ** 2 - (X - best) ** 2).mean(axis=1) / 2
    np.testing.assert_allclose(of_cost.weights, features, **tolerance)
    np.testing.assert_allclose(of_pairs.x, WEIGHTS * (best - NOISY) / 20, **tolerance)


def test_an_optimal_observation_wins_even_when_others_tie():
    grid = np.random.default_rng(0).integers(3, size=(2, *X.shape)) * 0.1 + 7
    for x, y in [(X, Y), (grid[0], matched(metric_costs(np.diag(WEIGHTS), *grid), grid[1]))]:
        gaps, (of_cost, of_pairs) = gaps_and_gradients(COST, jg.Pairs(x, y))
        assert not gaps.any() and not of_cost.weights.any() and not of_pairs.y.any()


def test_convex_along_lines_and_never_negative():
    start, stop = np.random.default_rng(2).normal(size=(2, 3))
    line = [jg.DiagonalCost(start + t * (stop - start)) for t in np.linspace(-2, 2, 30)]
    gaps = np.array([gaps_and_gradients(cost, jg.Pairs(X, NOISY))[0] for cost in line])
    assert gaps.min() >= 0 and np.diff(gaps, 2, axis=0).min() > -1e-5


def test_float32_is_right_far_from_the_origin():
    for shift in [(1000, 1000), (1000, -3000)]:
        x, y = (X + shift[0]).astype("float32"), (NOISY + shift[1]).astype("float32")
        expected = scipy_gaps(x.astype(float), y.astype(float))
        np.testing.assert_allclose(gaps_and_gradients(COST, jg.Pairs(x, y))[0], expected, rtol=1e-4)


def test_float32_is_right_within_clusters_that_lie_far_apart():
    apart = 5000 * (np.arange(20) % 2)[:, None]
    x, y = (X + apart).astype("float32"), (NOISY + apart).astype("float32")
    expected = scipy_gaps(x.astype(float), y.astype(float))
    np.testing.assert_allclose(gaps_and_gradients(COST, jg.Pairs(x, y))[0], expected, atol=5e-4)


def test_a_plain_function_with_terms_of_one_side_and_a_closure():
    def pooled(weights):
        def cost(x, y):
            return -x * weights @ y + jnp.sin(x).sum() + y[0] ** 3

        return jg.transport_gap(cost, jg.Pairs(X, NOISY)).sum()

    value, gradient = jax.jit(jax.value_and_grad(pooled))(WEIGHTS)
    gaps, (of_cost, _) = gaps_and_gradients(COST, jg.Pairs(X, NOISY))
    np.testing.assert_allclose(value, gaps.sum(), rtol=1e-5)
    np.testing.assert_allclose(gradient, of_cost.weights.sum(axis=0), atol=1e-5)


def test_terms_of_one_side_alone_have_no_relative_gap():
    def cost(x, y):
        return jnp.exp(x[0]) + 0.3 * y[1] + 7

    for seed in range(8):
        with pytest.raises(jg.SolveError, match="every pairing costs the same"):
            jg.relative_gap(cost, jg.Pairs(*np.random.default_rng(seed).normal(size=(2, 20, 2))))


@pytest.mark.accelerator
def test_ott_euclidean_has_a_finite_gradient_where_points_coincide():
    from ott.geometry.costs import Euclidean

    def gap(x):
        return jg.transport_gap(Euclidean(), jg.Pairs(x, [[6, 8], [0, 0]]))

    value, gradient = jax.jit(jax.value_and_grad(gap))(jnp.array([[0.0, 0], [3, 4]]))
    np.testing.assert_allclose(value, 5)
    # The observed pairs' [[-.3, -.4], [.3, .4]], less the optimum's [[0, 0], [-.3, -.4]].
    np.testing.assert_allclose(gradient, [[-0.3, -0.4], [0.6, 0.8]], atol=1e-6)


@pytest.mark.accelerator
def test_ragged_groups_forbidden_pairs_and_failures_keep_to_themselves():
    sizes = np.array([20, 1, 0, 7, 12, 20])
    mask = np.arange(20) >= 20 - sizes[:, None]
    allowed = (np.random.default_rng(3).random((6, 20, 20)) < 0.5) | np.eye(20, dtype=bool)
    x = np.where(mask[:, :, None], X, np.nan)
    gaps, savings = np.zeros((2, 6))
    for g in np.flatnonzero(sizes):
        cells, costs = (
            allowed[g][mask[g]][:, mask[g]],
            metric_costs(np.diag(WEIGHTS), X[g, mask[g]], NOISY[g, mask[g]]),
        )
        gaps[g] = gap_of(np.where(cells, costs, np.inf))
        savings[g] = np.sum(chance_of(cells) * costs) - np.diag(costs).mean()
    relative = jg.relative_gap(COST, jg.Pairs(x, NOISY, mask, allowed))
    np.testing.assert_allclose(relative, gaps @ sizes / (savings @ sizes), rtol=1e-3)

    x[0, 3], allowed[5, 2, 2] = np.inf, False

    @jax.jit
    @lambda f: jax.grad(f, has_aux=True)
    def pooled(cost):
        pairs = jg.Pairs(x, NOISY, mask, allowed)
        found, info = jg.transport_gap(cost, pairs, return_info=True, throw=False)
        return jnp.nansum(found), (found, info.status)

    gradient, (found, status) = pooled(COST)
    assert status.tolist() == [1, 0, 0, 0, 0, 1]
    np.testing.assert_allclose(found, [np.nan, *gaps[1:5], np.nan], atol=1e-5)
    np.testing.assert_allclose(gradient.weights @ WEIGHTS, gaps[1:5].sum(), rtol=1e-4)


def test_bad_values_raise_under_jit_and_grad():
    with pytest.raises(Exception, match="Pair 0 holds NaN"):
        jax.block_until_ready(gaps_and_gradients(COST, jg.Pairs(X * np.nan, Y)))
    with pytest.raises(Exception, match="The cost is NaN"):
        jax.block_until_ready(gaps_and_gradients(jg.DiagonalCost([1, np.nan, 1]), jg.Pairs(X, Y)))


@pytest.mark.accelerator
def test_a_coupling_has_the_gap_of_the_pairs_that_it_counts():
    counts = np.random.default_rng(4).integers(4, size=(5, 7))
    rows, columns = np.repeat(np.argwhere(counts >= 0), counts.ravel(), axis=0).T
    x, y = X[0, rows], Y[0, columns]
    gap = jax.jit(jax.value_and_grad(jg.transport_gap))
    value, gradient = gap(COST, jg.Coupling(X[0, :5], Y[0, :7], counts))
    best = y[linear_sum_assignment(metric_costs(np.diag(WEIGHTS), x, y))[1]]
    np.testing.assert_allclose(value, scipy_gaps(x[None], y[None])[0], rtol=1e-5)
    np.testing.assert_allclose(gradient.weights, (x * (best - y)).mean(axis=0), atol=1e-5)
    optimal = np.zeros((5, 7))
    np.add.at(
        optimal, (rows, columns[linear_sum_assignment(metric_costs(np.diag(WEIGHTS), x, y))[1]]), 1
    )
    value, gradient = gap(COST, jg.Coupling(X[0, :5], Y[0, :7], optimal))
    assert value == 0 and not gradient.weights.any()


def test_own_optax_loop_with_warm_starts_recovers_the_metric_without_retracing():
    optimizer = optax.adam(0.03)

    @jax.jit
    @chex.assert_max_traces(1)
    def step(cost, state, duals):
        def loss(cost):
            return jg.relative_gap(cost, jg.Pairs(X, Y), init=duals, return_info=True)

        (value, info), gradient = jax.value_and_grad(loss, has_aux=True)(cost)
        updates, state = optimizer.update(gradient, state)
        return jg.project_metric(optax.apply_updates(cost, updates)), state, info.duals, value

    cost = jg.DiagonalCost([1, 1, 1])
    carry = cost, optimizer.init(cost), np.full((6, 20), np.nan, "float32")
    for _ in range(150):
        *carry, value = step(*carry)
    assert value < 1e-5
    np.testing.assert_allclose(carry[0].weights / carry[0].weights[1], WEIGHTS, rtol=0.15)
    # A cost that is worse than chance has a large loss, not a negative one.
    assert step(jg.DiagonalCost(-WEIGHTS), *carry[1:])[3] > 100
    with pytest.raises(Exception, match="every pairing costs the same"):
        jax.block_until_ready(step(jg.DiagonalCost([0, 0, 0]), *carry[1:]))


def test_quadratic_costs_make_no_cube_and_the_backward_pass_no_matrix():
    pairs, cost = jg.Pairs(np.zeros((57, 11)), np.zeros((57, 11))), jg.MahalanobisCost(np.eye(11))

    def gap(cost):
        return jg.transport_gap(cost, pairs, throw=False)

    program = jax.make_jaxpr(lambda cost: jax.vjp(gap, cost)[1])(cost)
    assert "57,57]" in str(program) and not re.search(r"57,57,1\d|1\d,57,57", str(program))
    assert max(residual.size for residual in program.out_avals) < 57 * 57


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.accelerator
def test_a_sharded_batch_is_not_gathered(kind):
    mesh = jax.make_mesh((2,), ("groups",), (kind,))
    pairs = jax.device_put(jg.Pairs(X, NOISY), NamedSharding(mesh, PartitionSpec("groups")))
    pooled = jax.value_and_grad(lambda c, pairs: jg.transport_gap(c, pairs, throw=False).sum())
    compiled = jax.jit(pooled).lower(COST, pairs).compile()
    assert "all-gather" not in compiled.as_text()
    value, gradient = compiled(COST, pairs)
    np.testing.assert_allclose(
        [value, gradient.weights @ WEIGHTS], scipy_gaps(X, NOISY).sum(), rtol=1e-5
    )


@pytest.mark.parametrize("cost", [COST, lambda x, y: (x - y) ** 2 @ WEIGHTS / 2])
@pytest.mark.thorough
@pytest.mark.accelerator
def test_a_large_group_is_matched_without_its_matrix(cost, monkeypatch):
    monkeypatch.setattr(waves, "BLOCK_CELLS", 32 * 120)
    monkeypatch.setattr(clouds, "MOST_STORED_IF_THIN", 100)
    monkeypatch.setattr(clouds, "MOST_STORED", 100)
    x, y = X.reshape(-1, 3), NOISY.reshape(-1, 3)
    gap = eqx.filter_jit(jg.transport_gap).lower(cost, jg.Pairs(x, y, np.arange(120) < 111))
    assert "120x120" not in gap.as_text()
    found = gap.compile()(cost, jg.Pairs(x, y, np.arange(120) < 111))
    np.testing.assert_allclose(found, scipy_gaps(x[None, :111], y[None, :111])[0], rtol=1e-5)


@pytest.mark.thorough
def test_clusters_far_apart_keep_the_digits_of_tables_and_entropic_gaps():
    rng, dimension = np.random.default_rng(2), 3
    x, y = rng.integers(-64, 64, (2, 20, dimension)) / 32
    cost, half = jg.DiagonalCost(np.ones(dimension)), (np.arange(20) < 10)[:, None]

    @jax.jit
    def answers(distance):
        sides = [side + distance * half for side in (x, y)]
        smooth, slope = jax.value_and_grad(jg.transport_gap)(cost, jg.Pairs(*sides), 1.0)
        return smooth, slope.weights, jg.transport_gap(cost, jg.Coupling(*sides, np.eye(20)))

    far, near = answers(8192.0), answers(16.0)
    np.testing.assert_allclose(
        far[2], gap_of(metric_costs(np.eye(dimension), x + 16 * half, y + 16 * half)), 1e-4
    )
    for found, expected in zip(far, near, strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-3)
