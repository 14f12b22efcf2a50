from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from scipy.optimize import linear_sum_assignment

import jaxgap as jg
from tests.matchings import gap_of, least_gap, metric_costs, metric_pairs, random_metric

WEIGHTS = np.array([2.0, 1.0, 0.5, 1.0, 1.5])
DIAGONAL, FULL = jg.DiagonalCost(np.ones(5)), jg.MahalanobisCost(np.eye(5))
# Most tests share the first shape, and so a compilation. The second suits a linear programme.
X, Y = metric_pairs(0, np.diag(WEIGHTS))
NOISY = metric_pairs(0, np.diag(WEIGHTS), noise=0.3)[1]
SMALL = metric_pairs(1, np.diag(WEIGHTS), groups=8, pairs=12, noise=0.4)
POSITIVE = (0, np.inf)
bare_fit = partial(jg.fit, shrinkage=0)


def half_squares(x, y):
    return (x - y) ** 2 / 2


def tables(x, y):
    return list(half_squares(x[:, :, None], y[:, None]))


def matrix_of(cost):
    return np.array(cost.matrix if hasattr(cost, "matrix") else np.diag(cost.weights), float)


@pytest.mark.parametrize(("start", "allowance"), [(DIAGONAL, 0.03), (FULL, 0.08)])
@pytest.mark.thorough
def test_recovers_a_metric_in_any_units(start, allowance):
    units = np.array([1000, 1, 1, 1e-3, 1])
    for seed in range(6):
        truth = random_metric(np.random.default_rng(100 + seed), 5, full=start is FULL)
        x, y = metric_pairs(seed, truth)
        found = jg.fit(start, jg.Pairs(x, y))
        matrix = matrix_of(found.cost)
        assert found.loss == 0 and found.history.shape == (int(found.steps),)
        error = matrix * np.trace(truth) / np.trace(matrix) - truth
        assert np.linalg.norm(error) < allowance * np.linalg.norm(truth)
        costs = metric_costs(matrix, x, y)
        np.testing.assert_allclose(costs.mean() - np.einsum("gii->", costs) / 800, 1, rtol=1e-4)
        converted = matrix_of(jg.fit(start, jg.Pairs(x * units, y * units)).cost)
        np.testing.assert_allclose(converted * np.outer(units, units), matrix, atol=0.1 * allowance)


@pytest.mark.parametrize("start", [DIAGONAL, FULL])
@pytest.mark.thorough
def test_the_three_ways_that_normalising_fails_are_named(start):
    with pytest.raises(jg.SolveError, match=r"opposites attract.*BilinearCost"):
        bare_fit(start, jg.Pairs(X, -Y))
    rng = np.random.default_rng(5)
    for classes in (2, 10):
        x, y = X.copy(), NOISY.copy()
        x[..., 3] = y[..., 3] = rng.integers(classes, size=X.shape[:2])
        with pytest.raises(jg.SolveError, match=r"went to \w+\[3.*`allowed`"):
            bare_fit(start, jg.Pairs(x, y))
    failed = bare_fit(start, jg.Pairs(x, y), throw=False)
    assert failed.status == jg.Status.DEGENERATE and np.isnan(failed.loss)
    assert failed.steps < 1000
    loose = bare_fit(start, jg.Pairs(X, 0.4 * X + rng.normal(size=X.shape)))
    assert "epsilon > 0" in str(loose) and "epsilon" not in str(bare_fit(start, jg.Pairs(X, NOISY)))


@pytest.mark.parametrize("start", [DIAGONAL, FULL])
def test_awkward_but_valid_data(start):
    plain = bare_fit(start, jg.Pairs(X, NOISY))
    np.testing.assert_allclose(
        bare_fit(start, jg.Pairs(X + 1e3, NOISY - 3e3)).loss, plain.loss, rtol=1e-3
    )
    # One coordinate alone decides these matches, without ties.
    alone = matrix_of(bare_fit(start, jg.Pairs(*metric_pairs(0, np.diag([1.0, 0, 0, 0, 0])))).cost)
    assert alone[0, 0] > 0.99 * np.trace(alone)
    repelled = matrix_of(bare_fit(start, jg.Pairs(X, NOISY * [1, 1, 1, 1, -1])).cost)
    assert abs(np.linalg.eigvalsh(repelled)[0]) < 1e-4
    assert bare_fit(start, jg.Pairs(X, X)).loss == 0
    x, y = X[..., [0, 1, 2, 2, 4]] * [1, 1, 1, 1, 0], NOISY[..., [0, 1, 2, 2, 4]]
    blind = bare_fit(start, jg.Pairs(x, y))
    marked = blind.unidentified if start is DIAGONAL else np.diag(blind.unidentified)
    assert marked.tolist() == [False, False, True, True, True] and "Not identified" in str(blind)


def test_bad_data_and_options_are_named():
    for pairs, message in [(jg.Pairs(X * np.nan, Y), "NaN"), (jg.Pairs(0 * X, Y), "cannot see")]:
        with pytest.raises(jg.SolveError, match=message):
            bare_fit(DIAGONAL, pairs)
    for options, message in [
        ({"normalization": 5}, "index of one entry"),
        ({"bounds": (np.zeros(2), None)}, "`bounds` has shape"),
        ({"weights": [1, 2]}, "`weights` has shape"),
        ({"ambiguity": 0.1}, "ambiguity set"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            bare_fit(DIAGONAL, jg.Pairs(X, Y), **options)
    with pytest.raises(ValueError, match="nothing to fit"):
        bare_fit(jnp.dot, jg.Pairs(X, Y))


@pytest.mark.thorough
def test_ragged_groups_with_forbidden_pairs_reach_the_linear_programmes_minimum(x64):
    rng, sizes = np.random.default_rng(2), [12, 3, 1, 12, 7, 12, 2, 9]
    allowed = [(rng.random((n, n)) < 0.6) | np.eye(n, dtype=bool) for n in sizes]
    groups = [
        jg.Pairs(x[:n], y[:n], allowed=a) for x, y, n, a in zip(*SMALL, sizes, allowed, strict=True)
    ]
    found = bare_fit(jg.LinearCost(np.zeros(5), half_squares), jg.Pairs.stack(groups))
    features = [table[:n, :n] for table, n in zip(tables(*SMALL), sizes, strict=True)]
    np.testing.assert_allclose(found.loss, least_gap(features, allowed=allowed), rtol=2e-3)
    assert found.cost.theta.dtype == "float64"


@pytest.mark.thorough
def test_a_base_sets_the_scale_unless_the_features_cancel_it():
    def first_four(x, y):
        return half_squares(x, y)[:4]

    def fitted(base):
        return bare_fit(
            jg.LinearCost(np.zeros(4), first_four, jg.DiagonalCost(base)), jg.Pairs(*SMALL)
        )

    anchored = least_gap(tables(*SMALL), fixed=np.eye(5)[4])
    for size in (1e-3, 1e3):
        np.testing.assert_allclose(fitted([0, 0, 0, 0, size]).loss, size * anchored, rtol=5e-4)
    free = least_gap([table[..., :4] for table in tables(*SMALL)])
    np.testing.assert_allclose(fitted([3, 1, 0, 0, 0]).loss, free, rtol=5e-4)


@pytest.mark.accelerator
@pytest.mark.thorough
def test_a_fixed_entry_and_bounds_under_jit_and_vmap():
    @jax.jit
    @jax.vmap
    def fitted(lower):
        options = {"normalization": 1, "bounds": (lower, 1.4), "max_steps": 300, "throw": False}
        return jg.fit(DIAGONAL, jg.Pairs(*SMALL), **options)

    found = fitted(np.array([0, 0.9, 1.2]))
    assert found.status.tolist() == [jg.Status.OK, jg.Status.OK, jg.Status.INFEASIBLE]
    for index, lower in enumerate([0, 0.9]):
        weights = found.cost.weights[index]
        assert weights[1] == 1 and weights.min() >= np.float32(lower) and weights.max() <= 1.4
        expected = least_gap(tables(*SMALL), (lower, 1.4), fixed=np.eye(5)[1])
        np.testing.assert_allclose(found.loss[index], expected, rtol=5e-4)


@pytest.mark.thorough
def test_minibatches_with_optax_keep_the_trace_and_stop_at_the_minimum():
    options = {"normalization": "trace", "optimizer": optax.adam(0.03), "batch_size": 3}
    found = bare_fit(DIAGONAL, jg.Pairs(*SMALL), **options)
    np.testing.assert_allclose(found.cost.weights.sum(), 5, rtol=1e-5)
    expected = least_gap(tables(*SMALL), POSITIVE, fixed=np.full(5, 0.2))
    np.testing.assert_allclose(found.loss, expected, rtol=5e-3)


@pytest.mark.thorough
def test_ambiguity_minimises_the_gap_of_the_worst_groups():
    def gaps(tail):
        found = jg.fit(DIAGONAL, jg.Pairs(*SMALL), ambiguity=jg.CVaRAmbiguitySet(None, tail))
        return found.loss, [gap_of(costs) for costs in metric_costs(matrix_of(found.cost), *SMALL)]

    (mean, plain), (worst, robust) = gaps(1.0), gaps(1 / 8)
    np.testing.assert_allclose(mean, least_gap(tables(*SMALL), POSITIVE), rtol=5e-4)
    np.testing.assert_allclose(worst, max(robust), rtol=1e-4)
    assert max(robust) < 0.95 * max(plain) and np.mean(robust) > np.mean(plain)
    with pytest.raises(jg.SolveError, match="tail"):
        gaps(-1.0)


@pytest.mark.thorough
@pytest.mark.accelerator
def test_a_sharded_fit_agrees_with_one_device():
    mesh = jax.make_mesh((2,), ("groups",))
    pairs = jax.device_put(jg.Pairs(X, NOISY), NamedSharding(mesh, PartitionSpec("groups")))
    expected = jg.fit(DIAGONAL, jg.Pairs(X, NOISY))
    np.testing.assert_allclose(jg.fit(DIAGONAL, pairs).loss, expected.loss, rtol=2e-4)


@pytest.mark.accelerator
@pytest.mark.thorough
def test_a_table_of_optimal_flows_gives_back_its_cost():
    rng, theta = np.random.default_rng(0), np.array([1.0, -2.0, 0.5])
    features, plans, units = rng.normal(size=(10, 8, 9, 3)), np.zeros((10, 8, 9)), []
    for table, plan in zip(features, plans, strict=True):
        rows, columns = rng.integers(8, size=60), rng.integers(9, size=60)
        columns = columns[linear_sum_assignment((table @ theta)[rows][:, columns])[1]]
        np.add.at(plan, (rows, columns), 1)
        units.append(table[rows][:, columns])
    found = jg.fit(jg.LinearCost(np.zeros(3)), jg.Flows(features, plans))
    assert found.loss == 0 and max(map(gap_of, units @ np.asarray(found.cost.theta))) < 1e-9
    np.testing.assert_allclose(found.cost.theta / found.cost.theta[0], theta, rtol=0.1)


class Network(eqx.Module):
    layers: eqx.nn.MLP

    def __call__(self, x, y):
        return self.layers(jnp.concatenate([x, y]))


def test_a_network_is_fitted_from_a_random_start():
    x, y = metric_pairs(3, np.diag([3.0, 1.0]), groups=24, pairs=12)
    for seed in range(3):
        start = Network(eqx.nn.MLP(4, 1, 12, 1, jnp.tanh, key=jax.random.key(seed)))
        found = jg.fit(start, jg.Pairs(x[:12], y[:12]))
        assert found.loss < 2e-3
        assert (jg.predict(found.cost, x[12:], y[12:]) == np.arange(12)[None]).mean() > 0.7
    x[..., 1] = y[..., 1] = np.random.default_rng(0).integers(2, size=(24, 12))
    with pytest.raises(jg.SolveError, match="indifferent to many swaps"):
        jg.fit(
            start,
            jg.Pairs(x[:12], y[:12] + [1, 0] * np.random.default_rng(1).normal(size=(12, 12, 2))),
        )
    with pytest.raises(jg.SolveError, match="not all zero"):
        jg.fit(
            jax.tree.map(lambda a: 0 * a if eqx.is_array(a) else a, start), jg.Pairs(x[:12], y[:12])
        )


@pytest.mark.thorough
def test_a_bilinear_cost_joins_the_halves_of_unseen_digits():
    images = pytest.importorskip("sklearn.datasets").load_digits().data
    for seed in range(3):
        groups = np.random.default_rng(seed).permutation(images)[:1792].reshape(-1, 16, 64)
        tops, bottoms = groups[..., :32], groups[..., 32:]
        cost = jg.fit(jg.BilinearCost(np.eye(32)), jg.Pairs(tops[:80], bottoms[:80])).cost
        scores = tops[80:] @ np.asarray(cost.matrix) @ bottoms[80:].mT
        assert np.mean([linear_sum_assignment(-s)[1] == np.arange(16) for s in scores]) > 0.82


@pytest.mark.thorough
def test_stability_gives_the_linear_programmes_ranges():
    x, y = SMALL
    found = bare_fit(DIAGONAL, jg.Pairs(x, y))
    report = jg.stability(found.cost, jg.Pairs(x, y), tolerance=2e-3)
    for sign, ends in [(1, report.lower), (-1, report.upper)]:
        options = {"bounds": POSITIVE, "gap": float(found.loss) + 2e-3}
        expected = [sign * least_gap(tables(x, y), heading=sign * e, **options) for e in np.eye(5)]
        np.testing.assert_allclose(ends, expected, atol=1e-3)
    assert not report.flat.any() and not report.every_metric_fits

    free = jg.stability(DIAGONAL, jg.Pairs(x, x))
    assert free.flat.tolist() == [True] * 4 and np.abs(free.lower).max() < 1e-3
    assert "Every diagonal metric fits" in str(free)

    # Two coordinates are copies, so only their sum is held; another is constant.
    x, y = x[..., [0, 1, 2, 2, 4]] * [1, 1, 1, 1, 0], y[..., [0, 1, 2, 2, 4]]
    partly = jg.stability(bare_fit(DIAGONAL, jg.Pairs(x, y)).cost, jg.Pairs(x, y))
    assert partly.flat.tolist() == [True, False, False] and partly.upper[4] == np.inf
    direction = partly.directions[0] / partly.directions[0, 2]
    np.testing.assert_allclose(direction, [0, 0, 1, -1, 0], atol=0.01)


def test_stability_ends_where_rounding_hides_the_last_progress():
    for seed in (2, 5, 6, 10):
        pairs = jg.Pairs(*metric_pairs(seed, np.diag(WEIGHTS), groups=8, pairs=12, noise=0.4))
        cost = bare_fit(DIAGONAL, pairs).cost
        report = jg.stability(cost, pairs, tolerance=2e-3)
        assert (report.lower <= cost.weights).all() and (cost.weights < report.upper).all()
