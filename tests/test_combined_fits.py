"""Losses, penalties, bounds and ambiguity sets together, and tables that are hard to fit."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy.optimize import minimize

import jaxgap as jg
from tests.matchings import gap_of, metric_costs, metric_pairs
from tests.tables import counted_moves, fit_counts, noisy_pairs, poisson, separation
from tests.test_noisy_pairs import MATRIX, swap_objective

pytestmark = pytest.mark.thorough

X, Y = metric_pairs(1, np.diag([2.0, 1, 0]), groups=8, pairs=12, noise=0.4)
DIAGONAL = jg.DiagonalCost(np.ones(3))


def gaps(weights):
    return np.array([gap_of(costs) for costs in metric_costs(np.diag(weights), X, Y)])


def least(objective):
    """Over the weights whose first is 1."""
    options = {"xatol": 1e-5, "fatol": 1e-8}
    return minimize(
        lambda w: objective(np.r_[1, abs(w)]), [0.5, 0.1], method="Nelder-Mead", options=options
    )


def test_the_exact_gap_takes_penalties_and_l1_gives_exact_zeros():
    found = jg.fit(DIAGONAL, jg.Pairs(X, Y), normalization=0, l1=[0, 0.01, 0.2], ridge=0.02)
    best = least(lambda w: gaps(w).mean() + w @ [0, 0.01, 0.2] + 0.01 * w @ w)
    assert found.loss == pytest.approx(best.fun, rel=3e-4)
    assert abs(best.x[1]) < 1e-4 and found.cost.weights[2] == 0 < found.cost.weights[1]


SETS = {
    "KL": lambda p: jg.KLAmbiguitySet(p, 0.3),
    "chi-square": lambda p: jg.ChiSquareAmbiguitySet(p, 0.5),
    "total variation": lambda p: jg.TotalVariationAmbiguitySet(p, 0.3),
    "CVaR": lambda p: jg.CVaRAmbiguitySet(p, 0.3),
    "phi": lambda p: jg.PhiAmbiguitySet(p, 0.1, lambda t: (jnp.sqrt(t) - 1) ** 2),
    "Wasserstein": lambda p: jg.WassersteinAmbiguitySet(p, 1 - np.eye(8), 0.3),
    "from points": lambda p: jg.WassersteinAmbiguitySet.from_points(
        p, np.arange(8), jg.DiagonalCost([1]), 1
    ),
}


@pytest.mark.parametrize("name", SETS)
def test_every_ambiguity_set_with_weights_for_its_nominal(name):
    weights, ball = np.arange(1.0, 9), SETS[name](None)
    found = jg.fit(DIAGONAL, jg.Pairs(X, Y), normalization=0, ambiguity=ball, weights=weights)
    ball = SETS[name](weights)
    best = least(lambda w: float(ball.worst_case_expectation(np.float32(gaps(w)))))
    assert found.loss == pytest.approx(best.fun, rel=1e-3)


def from_eigenvalues(values):
    turn = np.array(
        [[np.cos(values[2]), -np.sin(values[2])], [np.sin(values[2]), np.cos(values[2])]]
    )
    return turn * values[:2] @ turn.T


@pytest.mark.parametrize("epsilon", [0.0, 1.0])
def test_bounds_on_eigenvalues(epsilon):
    pairs = noisy_pairs(np.random.default_rng(0), (60, 4), MATRIX)
    x, y = np.float64(pairs.x), np.float64(pairs.y)
    options = {"bounds": (0.7, 1.0), "normalization": "chance" if epsilon else "trace"}
    found = jg.fit(jg.MahalanobisCost(0.8 * np.eye(2)), pairs, epsilon, **options)
    values = np.linalg.eigvalsh(found.cost.matrix)
    assert values[0] > 0.7 - 1e-5 and values[1] < 1 + 1e-5

    def loss(point):
        if epsilon:
            return swap_objective(from_eigenvalues(point), x, y)
        matrix = from_eigenvalues([min(point[0], 0.9), 1.6 - min(point[0], 0.9), point[2]])
        return np.mean([*map(gap_of, metric_costs(matrix, x, y))])

    best = minimize(
        loss, [0.85, 0.75, 0.5], method="Nelder-Mead", bounds=[(0.7, 1)] * 2 + [(-4, 4)]
    )
    assert found.loss == pytest.approx(best.fun, rel=1e-3)


def test_a_smooth_fit_takes_l1_on_a_metric_and_an_optimiser():
    pairs = noisy_pairs(np.random.default_rng(0), (60, 4), np.array([[1.0, 0.05], [0.05, 0.6]]))
    x, y, start = np.float64(pairs.x), np.float64(pairs.y), jg.MahalanobisCost(np.eye(2))
    found = jg.fit(start, pairs, 1.0, l1=0.1 * (1 - np.eye(2)))
    best = minimize(lambda w: swap_objective(np.diag(w), x, y), [1, 1], tol=1e-9)
    assert found.cost.matrix[0, 1] == 0 and found.loss == pytest.approx(best.fun, rel=1e-4)
    by_adam = jg.fit(start, pairs, 1.0, optimizer=optax.adam(0.05), batch_size=20)
    assert by_adam.loss == pytest.approx(float(jg.fit(start, pairs, 1.0).loss), rel=1e-3)


def test_a_path_of_exact_fits():
    path = jg.fit_path(DIAGONAL, jg.Pairs(X, Y), 0, ridge=[10.0, 0.1, 0.0])
    sizes = np.linalg.norm(path.cost.weights, axis=1)
    assert sizes[0] < sizes[1] < sizes[2] and (np.diff(path.relative_gap) < 0).all()


def test_thousands_of_parameters_need_no_hessian():
    rng = np.random.default_rng(0)
    pairs, start = noisy_pairs(rng, (80,), 0.2 * np.eye(30)), jg.BilinearCost(np.zeros((30, 30)))
    found = jg.fit(start, pairs, 1.0, ridge=0.5)
    slope = jax.grad(jg.transport_gap)(found.cost, pairs, 1.0).matrix
    np.testing.assert_allclose(slope, -0.5 * found.cost.matrix, atol=1e-5)
    assert found.steps < 15


def test_the_errors_of_one_market_of_several():
    features, counts, allowed = counted_moves()
    clusters = np.arange(112).reshape(2, 7, 8) // 2
    second = jax.tree.map(lambda x: x[1], jg.Flows(features, counts, allowed, clusters=clusters))
    alone = jg.Flows(features[1], counts[1], allowed[1], clusters=clusters[1])
    errors = (
        jg.fit(jg.LinearCost(np.ones(4)), own, 1.0).standard_errors for own in (second, alone)
    )
    np.testing.assert_allclose(*(own.theta for own in errors), rtol=1e-5)


def test_a_feature_that_only_cells_emptied_by_the_margins_can_see_has_no_estimate():
    features, counts, allowed = counted_moves()
    # Row 0 is all that column 0 may take from, and gives it all that it has.
    allowed[:, 0], allowed[:, 1:, 0], counts[:, 0] = True, False, 5 * np.eye(8)[0]
    features[..., 3] = np.outer(np.eye(7)[0], np.arange(8) - 3.0)
    found = fit_counts(features, counts, allowed)
    assert np.isnan(found.cost.theta).tolist() == found.separated.tolist() == [0, 0, 0, 1]


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
def test_the_cells_and_parameters_that_go_are_those_that_a_linear_programme_finds():
    verdicts = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        features, counts, allowed = counted_moves(seed)
        counts *= allowed & (rng.random(counts.shape) < rng.uniform(0.25, 0.6))
        features[..., 2:] = abs(features[..., 2:]) * (rng.random((2, 7, 8, 2)) < 0.05)
        found = fit_counts(features, counts, allowed, throw=False)
        market, row, column = np.nonzero(allowed)
        dummies = np.hstack([np.eye(14)[7 * market + row], np.eye(16)[8 * market + column]])
        kept, lost = separation(features[allowed], dummies, counts[allowed])
        if found.status != jg.Status.OK:
            assert lost.all() or (lost.any() and found.status == jg.Status.NOT_IDENTIFIED), seed
            continue
        verdicts.append(lost.any())
        assert found.separated.tolist() == lost.tolist(), seed
        assert found.sample.used[allowed].tolist() == kept.tolist(), seed
        theta, _ = poisson(features, counts, np.array(found.sample.used))
        np.testing.assert_allclose(found.cost.theta[~lost], theta[~lost], 2e-3, 1e-4, err_msg=seed)
    assert sum(verdicts) > 10 and len(verdicts) - sum(verdicts) > 10


@pytest.fixture
def trade(data_dir):
    rows = pd.read_csv(data_dir / "trade/trade.csv").merge(
        pd.read_csv(data_dir / "trade/agreements.csv")
    )
    return rows.assign(log_dist=np.log(rows.dist))


def test_a_home_dummy_for_each_country(trade):
    rows = trade.query("year == 2006")
    home = pd.get_dummies(rows.exporter.where(rows.exporter == rows.importer))
    features = pd.concat([rows[["log_dist", "cntg", "lang", "clny"]], home], axis=1)
    flows = jg.Flows.from_table(rows.exporter, rows.importer, rows.trade, features)
    found = jg.fit(jg.LinearCost(np.zeros(73)), flows, 1.0)
    assert found.cost.theta[0] == pytest.approx(0.8675, abs=1e-4) and found.steps <= 20


def test_positive_flows_are_never_separated(trade):
    kept = sorted(set(trade.exporter))[:15]
    rows = trade[trade.exporter.isin(kept) & trade.importer.isin(kept) & (trade.trade > 0)]
    pair = pd.Series(map("".join, np.sort(rows[["exporter", "importer"]])), rows.index)
    features = pd.concat([rows.rta, pd.get_dummies(pair[rows.exporter != rows.importer])], axis=1)
    columns = rows.exporter, rows.importer, rows.trade, features.fillna(0).astype(float)
    flows = jg.Flows.from_table(*columns, market=rows.year, absent="forbidden")
    found = jg.fit(jg.LinearCost(np.zeros(len(flows.names))), flows, 1.0)
    assert found.cost.theta[0] == pytest.approx(-0.8423, abs=1e-4) and found.steps <= 20
