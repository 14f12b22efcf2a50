"""Points that float32 strains: far clusters, timestamps, outliers and sentinels."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import jaxgap as jg
from tests.matchings import gap_of, metric_costs, metric_pairs
from tests.test_transport import sinkhorn

pytestmark = pytest.mark.thorough

MATRIX = np.array([[1.0, 0.5], [-0.25, 2]])
MODELS = {
    "metric": (
        jg.MahalanobisCost(MATRIX),
        lambda x, y: metric_costs((MATRIX + MATRIX.T) / 2, x, y),
    ),
    "bilinear": (jg.BilinearCost(MATRIX), lambda x, y: -x @ MATRIX @ y.T),
}


def clustered(costs_of, distance, seed, shifted):
    """Three clusters a side, of which each is matched within itself. Float32 holds them exactly."""
    rng = np.random.default_rng(seed)
    x, y = rng.integers(-64, 64, (2, 24, 2)) / 32
    centres = rng.permutation([[0, 0], [2, 0], [1, 2]])
    others = centres + shifted * rng.integers(-1, 2, (3, 2)) / 2
    others = others[linear_sum_assignment(costs_of(centres, others))[1]]
    return x + distance * centres.repeat(8, 0), y + distance * others.repeat(8, 0)


@pytest.mark.parametrize("model", MODELS)
def test_far_clusters_under_jit_are_as_accurate_as_near_ones(model):
    cost, costs_of = MODELS[model]

    @jax.jit
    def answers(x, y):
        gap = jax.value_and_grad(jg.transport_gap)
        table = jg.transport_gap(cost, jg.Coupling(x, y, np.eye(24)))
        return (
            gap(cost, jg.Pairs(x, y)),
            table,
            gap(cost, jg.Pairs(x, y), 1.0),
            jg.predict(cost, x, y),
        )

    for seed in range(8):
        x, y = clustered(costs_of, 8192, seed, shifted=seed % 2)
        (exact, slope), table, (smooth, smooth_slope), columns = answers(x, y)
        costs, near = costs_of(x, y), answers(*clustered(costs_of, 128, seed, shifted=seed % 2))
        np.testing.assert_allclose([exact, table], gap_of(costs), rtol=3e-4)
        assert gap_of(costs[:, columns]) < 1e-5
        np.testing.assert_allclose(smooth, near[2][0], rtol=1e-4)
        np.testing.assert_allclose(smooth_slope.matrix, near[2][1].matrix, atol=1e-2)
        np.testing.assert_allclose(jnp.vdot(slope.matrix, cost.matrix), exact, rtol=1e-5)


def distance(x, y):
    return jnp.abs(x - y).sum()


@pytest.mark.parametrize("kind", [float, int])
def test_timestamps_just_work(kind):
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 600, (2, 20)).astype(kind)
    start, square, loss = kind(1.7e9), jg.DiagonalCost([2]), rng.random(20)
    costs, plain = (x[:, None] - y) ** 2.0, abs(x[:, None] - y)
    x, y = x + start, y + start
    assert gap_of(costs[:, jg.predict(square, x, y)]) == 0
    assert gap_of(plain[:, jg.predict(distance, x, y)]) == 0
    plan = jg.predict(square, x, y, epsilon=1e4)
    np.testing.assert_allclose(plan, sinkhorn(costs, *np.full((2, 20), 0.05), 1e4)[1], atol=1e-6)
    assert plan.dtype == np.float32
    value, slope = jax.value_and_grad(jg.transport_gap)(square, jg.Pairs(x, y))
    np.testing.assert_allclose([value, 2 * slope.weights[0]], gap_of(costs), rtol=1e-5)
    pairs = jg.Pairs(x, y)  # As a constant, whose parts the compiler must not add up.
    assert jax.jit(lambda cost: jg.transport_gap(cost, pairs))(square) == pytest.approx(value)
    assert jg.transport_gap(distance, jg.Pairs(x, y)) == pytest.approx(gap_of(plain), rel=1e-6)
    for cost, table in ((distance, abs(x[:, None] - x)), (square, (x[:, None] - x) ** 2.0)):
        ball = jg.WassersteinAmbiguitySet.from_points(None, x, cost, 9.0)
        expected = jg.WassersteinAmbiguitySet(None, table, 9.0).worst_case_expectation(loss)
        np.testing.assert_allclose(ball.worst_case_expectation(loss), expected, rtol=1e-5)
    np.testing.assert_allclose(jax.jit(ball.worst_case_expectation)(loss), expected, rtol=1e-5)


def test_under_a_transform_integers_keep_their_digits_and_a_blurred_function_is_refused():
    x, y = np.random.default_rng(0).integers(0, 600, (2, 20)) + 1_700_000_000
    columns = jax.jit(jg.predict)(jg.DiagonalCost([1]), x, y)
    assert gap_of(((x[:, None] - y) ** 2.0)[:, columns]) == 0
    with pytest.raises(Exception, match="cannot be centred"):
        jax.grad(lambda w: jg.transport_gap(lambda a, b: w * distance(a, b), jg.Pairs(x, y)))(1.0)


def test_fits_on_map_coordinates_and_offset_features():
    x, y = metric_pairs(0, np.diag([2.0, 1.0]), groups=4, pairs=30)
    found = jg.fit(
        jg.DiagonalCost([1, 1]), jg.Pairs(x + np.array([5e5, 5e6]), y + np.array([5e5, 5e6]))
    )
    assert found.cost.weights.dtype == np.float32
    assert max(map(gap_of, metric_costs(np.diag(found.cost.weights), x, y))) < 1e-7
    moves = jg.Flows({"time": 1.7e9 + 1 - np.eye(2)}, [[40, 10], [10, 40]])
    gap = jax.jit(jg.transport_gap, static_argnums=2)(jg.LinearCost([np.log(4)]), moves, 1.0)
    assert gap == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("outlier", [9999.0, 1e7])
def test_one_outlying_pair_does_not_take_over_a_fit(outlier):
    x, y = np.random.default_rng(0).normal(size=(2, 6, 20, 5))
    x[0, 0, 0] = y[0, 0, 0] = outlier
    costs = metric_costs(np.diag([1.0, 2, 3, 1, 2]), x, y)
    y = np.stack([side[linear_sum_assignment(c)[1]] for side, c in zip(y, costs, strict=True)])
    cost = jg.fit(jg.DiagonalCost(np.ones(5)), jg.Pairs(jnp.float32(x), jnp.float32(y))).cost
    fitted = metric_costs(np.diag(np.float64(cost.weights)), x, y)
    assert all((linear_sum_assignment(c)[1] == np.arange(20)).all() for c in fitted)
    assert fitted.mean() - np.einsum("gii->", fitted) / 120 == pytest.approx(1, rel=1e-3)


def test_a_gate_that_the_observation_must_cross():
    x, y = np.float32(np.random.default_rng(3).uniform(0, 30, (2, 30, 12)))

    def gated(sentinel):
        return lambda a, b: jnp.where(distance(a, b) > 2, sentinel, distance(a, b) ** 2)

    costs = np.float64(
        jax.vmap(jg.AbstractCost.pairwise, (None, 0, 0))(gated(1e3), x[..., None], y[..., None])
    )
    columns = jg.predict(gated(1e9), x[..., None], y[..., None])
    assert max(gap_of(c[:, own]) for c, own in zip(costs, columns, strict=True)) < 1e-5
    # Observed: as few gated pairs as can be, and otherwise any.
    fewest = np.array([linear_sum_assignment(c > 10)[1] for c in costs])
    y, costs = np.take_along_axis(y, fewest, 1), np.take_along_axis(costs, fewest[:, None], 2)
    gaps = jg.transport_gap(gated(1e9), jg.Pairs(x[..., None], y[..., None]))
    np.testing.assert_allclose(gaps, [*map(gap_of, costs)], atol=1e-5)
    assert gaps.max() > 0.1


def test_assignment_losses_with_forced_sentinels():
    rng = np.random.default_rng(0)
    small, shut = np.float32(rng.random((20, 8, 8))), rng.random((20, 8, 8)) < 0.8
    observed = np.array([linear_sum_assignment(table)[1] for table in shut])
    modest = np.take_along_axis(np.where(shut, 1e3, np.float64(small)), observed[:, None], 2)
    scores = -np.where(shut, np.float32(1e9), small)
    smooth = (
        jg.fenchel_young_loss(own, observed, "entropic_assignment")
        for own in (scores, -np.where(shut, np.float32(1e3), small))
    )
    np.testing.assert_allclose(*smooth, atol=2e-3)
    losses = jg.fenchel_young_loss(scores, observed, "assignment")
    np.testing.assert_allclose(losses, [8 * gap_of(table) for table in modest], atol=1e-5)


class LogDistance(eqx.Module):
    weight: jax.Array

    def __call__(self, x, y):
        return self.weight * jnp.log(jnp.sum((x - y) ** 2))


def test_any_cost_may_be_infinite_on_a_forbidden_cell():
    rng = np.random.default_rng(0)
    towns, apart = rng.random((6, 2)), ~np.eye(6, dtype=bool)
    moves, cost = (
        jg.Coupling(towns, towns, rng.random((6, 6)) * apart, apart),
        LogDistance(jnp.ones(())),
    )
    value, slope = jax.value_and_grad(jg.transport_gap)(cost, moves)
    assert slope.weight == pytest.approx(float(value), rel=1e-5)  # The gap is linear in the weight.
    curve = jg.gap_curve(LogDistance(-jnp.ones(())), cost, moves)
    assert curve.error < 2e-3 and curve.gap[-1] == pytest.approx(float(value), rel=1e-5)


def test_curves_and_stability_on_far_clusters():
    x, y = clustered(MODELS["metric"][1], 8192, 0, shifted=False)
    y = y[linear_sum_assignment(metric_costs(np.eye(2), x, y))[1]]
    pairs = jg.Pairs(jnp.float32(x), jnp.float32(y))
    curve = jg.gap_curve(jg.DiagonalCost([0.1, 1]), jg.DiagonalCost([4, 1]), pairs)
    t = np.linspace(0, 1, 40)
    expected = [gap_of(metric_costs(np.diag([0.1 + 3.9 * s, 1]), x, y)) for s in t]
    np.testing.assert_allclose(np.interp(t, curve.t, curve.gap), expected, atol=1.1e-3)
    assert curve.error < 2e-3
    report = jg.stability(jg.DiagonalCost([1, 1]), pairs, tolerance=1e-11, normalization=1)
    for end, outward in ((report.lower[0], 0.9), (report.upper[0], 1.1)):
        assert gap_of(metric_costs(np.diag([end, 1]), x, y)) < 2e-3
        assert gap_of(metric_costs(np.diag([end * outward, 1]), x, y)) > 1e-3


@pytest.mark.parametrize(("level", "step"), [(17 * 10**14, 1), (17 * 10**17, 1000)])
def test_timestamps_in_microseconds_and_nanoseconds(level, step):
    times, cost = level + step * np.arange(4), jg.DiagonalCost([1])
    assert jg.predict(cost, times, times[::-1]).tolist() == [3, 2, 1, 0]
    pairs = jg.Pairs.stack([jg.Pairs(times, times[::-1])])
    np.testing.assert_allclose(jg.transport_gap(cost, pairs), 2.5 * step**2, rtol=1e-6)
    with pytest.raises(Exception, match="blur"):
        jax.jit(jg.transport_gap)(cost, pairs).block_until_ready()
    with pytest.raises(TypeError, match="holds times"):
        jg.assign(np.ones((2, 2), "timedelta64[s]"))


def test_a_feature_with_huge_offsets_by_row_and_column():
    rng = np.random.default_rng(0)
    delay, counts = 600 * rng.random((6, 6)), rng.poisson(50, (6, 6))
    offsets = 1.7e9 + 3e7 * np.arange(6)[:, None] + 1e9 * np.arange(6)
    near, far = (jg.Flows({"delay": table}, counts) for table in (delay, delay + offsets))
    cost = jg.LinearCost([1])
    for gap in (jg.transport_gap, jax.jit(jg.transport_gap)):
        np.testing.assert_allclose(gap(cost, far), jg.transport_gap(cost, near), rtol=1e-5)


@pytest.mark.parametrize("name", ["perceptron", "logistic", "sparsemax", "assignment"])
def test_fenchel_young_scores_keep_their_digits(name):
    scores = np.array([[0, 1, 4], [2, 0, 1], [3, 7, 0]])
    offsets = 10**9 * np.arange(1, 4)[:, None] + 10**8 * np.arange(3) * (name == "assignment")
    expected = jg.fenchel_young_loss(np.float32(scores), [0, 1, 2], name)
    for shifted in (scores + offsets, scores + offsets + 0.5):
        np.testing.assert_allclose(jg.fenchel_young_loss(shifted, [0, 1, 2], name), expected, 1e-6)
