"""Tables with further effects, singles and separated cells, against Poisson regressions."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.optimize import fsolve

import jaxgap as jg
from benchmarks import intervals
from examples import trade
from jaxgap._fit import leverage
from tests.tables import separation

FEATURES, SIZE, YEARS = ["km", "deal"], 12, 3


def panel(seed=0):
    """Counts in any order, of which one pair's are all zero."""
    rng = np.random.default_rng(seed)
    year, origin, destination = np.indices((YEARS, SIZE, SIZE)).reshape(3, -1)
    pair = np.minimum(origin, destination) * SIZE + np.maximum(origin, destination)
    km, offset = rng.normal(size=(2, len(year)))
    deal, weight = 1.0 * (rng.random(len(year)) < 0.3), rng.uniform(0.5, 2, len(year))
    effects = rng.normal(size=(3, SIZE**2)) / 2
    mean = np.exp(2 + sum(effects[np.arange(3)[:, None], [origin, destination, pair]]) + offset)
    amount = rng.poisson(mean * np.exp(0.4 * deal - 0.7 * km)) * (pair != 1)
    columns = {"year": year + 2000, "origin": origin, "destination": destination, "pair": pair}
    columns |= {"amount": amount, "km": km, "deal": deal, "offset": offset, "weight": weight}
    return pd.DataFrame(columns).sample(frac=1, random_state=0)


def build(rows, **options):
    """Every table has the same form, so that one compilation serves."""
    model = {"effects": {"pair": rows.pair}, "offset": rows.offset, "weights": rows.weight}
    model |= {"clusters": [rows.origin, rows.destination], "variance": "sandwich"}
    columns = rows.origin, rows.destination, rows.amount, rows[FEATURES]
    return jg.Flows.from_table(*columns, market=rows.year, **model | options)


def fit(flows):
    return jg.fit(jg.LinearCost(np.zeros(len(flows.names))), flows, 1.0)


def dummies(rows):
    groups = rows.year * 99 + rows.origin, rows.year * 99 + rows.destination, rows.pair
    return np.hstack([pd.get_dummies(own).to_numpy(float) for own in groups])


def regression(rows, features=FEATURES):
    basis, sizes, _ = np.linalg.svd(dummies(rows), full_matrices=False)
    design = np.hstack([-rows[features], basis[:, sizes > 1e-8]])
    model = sm.GLM(rows.amount, design, sm.families.Poisson(), rows.offset, var_weights=rows.weight)
    return model.fit(tol=1e-12)


def clustered(result, labels, leaves_out=False):
    """The sandwich; or, by brute force, the sum over one Newton step without each cluster."""
    x, weights = result.model.exog, np.asarray(result.model.var_weights)
    scores, curved = result.model.score_obs(result.params), x.T * weights * result.mu
    kept = [(labels != label) | (not leaves_out) for label in np.unique(labels)]
    moves = [
        np.linalg.lstsq(curved[:, rest] @ x[rest], scores[labels == label].sum(0), 1e-10)[0][:2]
        for label, rest in zip(np.unique(labels), kept, strict=True)
    ]
    return np.transpose(moves) @ moves


@pytest.fixture(params=["float32", pytest.param("float64", marks=pytest.mark.thorough)])
def tolerance(request):
    with jax.enable_x64(request.param == "float64"):
        yield 1e-4 if request.param == "float32" else 1e-7


def test_pair_effects_an_offset_weights_and_two_way_clusters(tolerance):
    rows = panel()
    found, kept = fit(build(rows)), rows[rows.pair != 1]
    expected = regression(kept)
    np.testing.assert_allclose(found.cost.theta, expected.params[:2], rtol=tolerance)
    ways = kept.origin.to_numpy(), kept.destination.to_numpy()
    parts = [clustered(expected, own) for own in (*ways, ways[0] * SIZE + ways[1])]
    covariance = (parts[0] + parts[1] - parts[2]) * SIZE / (SIZE - 1)
    np.testing.assert_allclose(found.covariance, covariance, rtol=10 * tolerance)
    assert (found.sample.rows_used, found.sample.rows_dropped) == (len(kept), 2 * YEARS)
    assert "opposite sign" in str(found) and "426 rows used, and 6 empty" in str(found)

    table, errors = found.table(level=0.9), np.sqrt(np.diag(covariance))
    assert table.index.tolist() == FEATURES and (table.coefficient == -table.estimate).all()
    # Student's t with 11 degrees of freedom.
    np.testing.assert_allclose(table.upper - table.estimate, 1.795885 * errors, rtol=1e-3)
    assert found.table(1 - table.p_value["deal"]).upper["deal"] == pytest.approx(0, abs=1e-6)
    assert found.table(backend="polars")["feature"].to_list() == FEATURES


@pytest.mark.thorough
def test_predictions_and_effects_come_with_their_labels():
    rows = panel()
    found, flows = fit(build(rows)), build(rows)
    fitted = found.predict(flows)
    assert fitted.origin.tolist() == rows.origin.tolist()
    assert fitted.dropped.tolist() == (rows.pair == 1).tolist()
    np.testing.assert_allclose(fitted.observed, rows.amount, rtol=1e-6)
    expected = regression(rows[rows.pair != 1]).mu
    np.testing.assert_allclose(fitted.fitted[~fitted.dropped], expected, rtol=1e-4)
    logs = rows.offset.to_numpy() - rows[FEATURES].to_numpy() @ np.array(found.cost.theta)
    for effect in found.effects(flows).values():
        logs += fitted.merge(effect, "left").effect.to_numpy()
    np.testing.assert_allclose(np.exp(logs), fitted.fitted, rtol=1e-4)
    assert jg.transport_gap(found.cost, flows, 1.0) == pytest.approx(float(found.loss), rel=1e-4)
    with pytest.raises(ValueError, match="must be the table that was fitted"):
        found.predict(build(rows[1:], absent="forbidden"))
    with pytest.raises(ValueError, match="has no exact gap"):
        jg.transport_gap(found.cost, flows)


def test_a_table_is_not_taken_for_another():
    rows = panel()
    flows, changed = build(rows), build(rows.assign(deal=0.0))
    found, sides = fit(flows), (rows.origin, rows.destination)
    for call, message in [
        (lambda: found.predict(changed), "table that was fitted"),
        (lambda: jg.predict(found.cost, changed, epsilon=1.0), "further effects"),
        (lambda: found.counterfactual(flows, build(rows, weights=rows.weight**2)), "same amounts"),
        (lambda: build(rows, effects=sides), "already hold"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    ways = rows.pair, rows.pair.sort_values()
    errors = [jg.standard_errors(found.cost, flows, clusters=way).theta for way in ways]
    np.testing.assert_allclose(*errors)


def test_bare_categories_and_dates_keep_their_meaning():
    rows = panel()
    band, code = pd.Categorical(rows.pair % 3, [2, 0, 1]), (rows.pair % 2).map("{:02}".format)
    columns = rows.origin, rows.destination, rows.amount, {"band": band, "code": code}
    flows = jg.Flows.from_table(
        *columns, market=pd.to_datetime(rows.year.astype(str)).astype("datetime64[ns]")
    )
    assert flows.names == ("band[0]", "band[1]", "code[01]")
    assert [date.year for date in flows.markets] == [2000, 2001, 2002]


def test_separated_rows_are_dropped_and_the_rest_is_estimated():
    rows = panel()
    rows["deal"] = np.where(rows.pair == 1, 0, rows.amount == 0) * np.exp(2 * rows.km)
    for kept, table in [
        ((rows.deal == 0) & (rows.pair != 1), rows),
        # A feature of the pair that never trades goes with it.
        (rows.pair != 1, rows.assign(deal=rows.km * (rows.pair == 1))),
    ]:
        found, expected = fit(build(table)), regression(table[kept], ["km"])
        assert found.sample.used.tolist() == kept.tolist()
        assert found.cost.theta[0] == pytest.approx(expected.params.iloc[0], rel=1e-4)
        assert found.table().isna().all(axis=1).tolist() == found.separated.tolist() == [0, 1]
        assert "No estimate, because of separation: deal" in str(found)
    with pytest.raises(jg.SolveError, match="Not identified: deal"):
        fit(build(rows.assign(deal=rows.pair)))


@pytest.mark.thorough
def test_separation_under_three_effects_is_what_a_linear_programme_finds():
    verdicts = []
    for seed in range(30):
        rng, rows = np.random.default_rng(seed), panel(seed)
        rows["amount"] *= rng.random(len(rows)) < rng.uniform(0.2, 0.45)
        rows["deal"] = (rng.random(len(rows)) < 0.008) * rng.integers(1, 4, len(rows))
        kept, lost = separation(rows[FEATURES].to_numpy(), dummies(rows), rows.amount.to_numpy())
        found = jg.fit(jg.LinearCost([0, 0]), build(rows), 1.0, throw=False)
        verdicts.append(lost.any())
        assert np.isnan(found.cost.theta).tolist() == lost.tolist(), (seed, found.status)
        if found.status == jg.Status.OK:
            assert found.sample.used.tolist() == kept.tolist(), seed
    assert 0.2 < np.mean(verdicts) < 0.8


@pytest.mark.thorough
def test_after_separation_the_other_calls_still_work():
    rows = panel()
    rows["deal"] = 1.0 * (rows.amount == 0)
    found, flows = fit(build(rows)), build(rows)
    fitted = found.predict(flows).fitted.to_numpy()
    expected = regression(rows[rows.amount > 0], ["km"]).mu
    np.testing.assert_allclose(fitted[rows.amount > 0], expected, rtol=1e-4)
    assert not fitted[rows.amount == 0].any()
    errors = jg.standard_errors(found.cost, flows).theta
    np.testing.assert_allclose(errors, found.standard_errors.theta)
    with pytest.raises(jg.SolveError, match="changes deal, which separation has left without"):
        found.counterfactual(flows, build(rows.assign(deal=0)))


@pytest.mark.thorough
def test_leverages_give_nearly_the_jackknife_by_brute_force(monkeypatch):
    monkeypatch.setattr(leverage, "_EFFECTS_POWER", 1)
    rows = panel()
    found, kept = fit(build(rows)), rows[rows.pair != 1]
    expected, flows = regression(kept), build(rows, clusters=None, kind="amounts", variance=None)
    for clusters, labels in [
        (None, kept.index),
        (rows.pair, kept.pair),
        (rows.origin, kept.origin),
    ]:
        errors = jg.standard_errors(found.cost, flows, clusters=clusters).theta
        exact = np.sqrt(np.diag(clustered(expected, labels.to_numpy(), leaves_out=True)))
        np.testing.assert_allclose(errors, exact * 1.05, rtol=0.1)


@pytest.mark.thorough
def test_intervals_cover_among_twenty_countries_also_with_a_cell_fitted_exactly():
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        table = fit(flows := intervals.world(rng, 20, "log-normal amounts")()).table()
        covered.append((table.lower < intervals.THETA) & (table.upper > intervals.THETA))
    assert 0.92 < np.mean(covered) < 0.98
    features, allowed = np.array(flows.features), np.array(flows.allowed)
    heaviest = np.array(flows.plan * allowed == (flows.plan * allowed).max())
    features[..., 1] = heaviest
    own = fit(jg.Flows(features, flows.plan, allowed, kind="amounts")).standard_errors.theta
    without = fit(jg.Flows(features[..., :1], flows.plan, allowed & ~heaviest, kind="amounts"))
    assert np.isfinite(own[1]) and abs(own[0] / without.standard_errors.theta[0] - 1) < 0.1


@pytest.mark.thorough
@pytest.mark.parametrize("is_listed", [True, False])
def test_a_counterfactual_and_its_errors_match_differences_of_an_own_solve(is_listed):
    rows = panel().sort_index()
    plain = {} if is_listed else {"effects": None, "offset": None}
    flows, changed = (build(own, weights=None, **plain) for own in (rows, rows.assign(deal=0)))
    found = fit(flows)
    result = found.counterfactual(flows, changed, elasticity=4, reference=3)
    groups = [rows.year * 99 + rows.origin, rows.year * 99 + rows.destination, rows.pair]
    groups = [pd.factorize(own)[0] for own in groups[: 2 + is_listed]]

    def scaled(plan, groups):
        effects = [np.zeros(own.max() + 1) for own in groups]
        for _ in range(300):
            for own, effect in zip(groups, effects, strict=True):
                ratios = np.bincount(own, rows.amount) / (np.bincount(own, plan) + 1e-300)
                plan, effect[:] = plan * ratios[own], effect + np.log(ratios + 1e-300)
        return plan, effects

    def solve(theta):
        before = scaled(np.exp(is_listed * rows.offset - rows[FEATURES] @ theta), groups)[0]
        after, effects = scaled(before * np.exp(theta[1] * rows.deal), groups[:2])
        u, v = (own.reshape(YEARS, SIZE) / 4 for own in effects)
        return np.r_[after, np.log(after / before), (u + v[:, [3]]).flat, (v - v[:, [3]]).flat]

    theta = np.array(found.cost.theta, float)
    slopes = np.transpose([solve(theta + h) - solve(theta - h) for h in 1e-4 * np.eye(2)]) / 2e-4
    errors = np.sqrt(np.sum(slopes @ np.array(found.covariance) * slopes, axis=1))
    values = np.concatenate([result.flows.after, *(own.change for own in result)])
    np.testing.assert_allclose(values, solve(theta), rtol=1e-4, atol=2e-5)
    values = np.concatenate([result.flows.after_error, *(own.std_error for own in result)])
    np.testing.assert_allclose(values, errors, rtol=2e-3, atol=1e-5)
    with pytest.raises(ValueError, match="`reference` must be a destination"):
        found.counterfactual(flows, changed, reference="Atlantis")


@pytest.mark.thorough
def test_a_listed_table_gives_what_a_dense_one_does():
    rows = panel().query("pair % 5 > 0")
    # Far beyond float32, unless the origin's part is removed first.
    rows = rows.assign(km=rows.km + 1e9 * rows.origin)
    plain = {"effects": None, "offset": None, "weights": None, "clusters": None, "variance": None}
    dense, listed = (
        build(rows, **plain, absent="forbidden", kind="amounts", sparse=own) for own in (None, True)
    )
    assert isinstance(dense, jg.Flows) and (listed.plan == dense.plan).all()
    np.testing.assert_allclose(fit(listed).table(), fit(dense).table(), rtol=1e-3, atol=1e-5)
    cost, a = jg.LinearCost([0.7, -0.4]), pd.Series(np.arange(SIZE) + 10.0)
    for options in {"epsilon": 1.0}, {"epsilon": 1.0, "a": a, "b": a}:
        plans = (jg.predict(cost, own, **options) for own in (listed, dense))
        np.testing.assert_allclose(*plans, rtol=1e-3)
    gap = jg.relative_gap(cost, dense)
    assert jg.relative_gap(cost, listed) == pytest.approx(float(gap), rel=1e-3)


def test_a_large_sparse_table_is_listed():
    origin = np.arange(60_000).repeat(3)
    destination = (origin + np.tile([0, 1, 7], 60_000)) % 60_000
    columns = origin, destination, np.ones(len(origin)), {"km": destination - origin}
    flows = jg.Flows.from_table(*columns, absent="forbidden")
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(flows)) < 40 * len(origin)
    with pytest.raises(ValueError, match="too many to fill in with zeros"):
        jg.Flows.from_table(*columns, absent="zero")
    with pytest.raises(ValueError, match="row by row from the fit's own `predict`"):
        jg.predict(jg.LinearCost([1]), flows, epsilon=1.0)


@pytest.mark.thorough
def test_singles_match_the_poisson_regression_of_galichon_and_salanie(dtype):
    rng, (n, m) = np.random.default_rng(0), (9, 11)
    features = np.dstack([np.ones((n, m)), rng.normal(size=(n, m, 2))])
    men, women = rng.integers(20, 90, n), rng.integers(20, 90, m)
    couples = rng.poisson(np.sqrt(np.outer(men, women)) * np.exp(-features @ [3, 1, -0.5] / 2))
    sides = np.hstack([np.eye(n).repeat(m, 0), np.tile(np.eye(m), (n, 1))])
    design = np.block(
        [[-features.reshape(-1, 3) / 2, sides / 2], [np.zeros((n + m, 3)), np.eye(n + m)]]
    )
    seen, weights = np.r_[couples.ravel(), men, women], np.r_[np.full(n * m, 2), np.ones(n + m)]
    expected = sm.GLM(seen, design, sm.families.Poisson(), var_weights=weights).fit(tol=1e-12)
    moves = np.linalg.solve(design.T * weights * expected.mu @ design, design.T * weights)[:3]

    flows = jg.Flows(features, couples, singles=(men, women), kind="counts")
    found, tolerance = fit(flows), 1e-4 if dtype == np.float32 else 1e-7
    np.testing.assert_allclose(found.cost.theta, expected.params[:3], rtol=tolerance)
    np.testing.assert_allclose(found.covariance, moves * expected.mu @ moves.T, rtol=10 * tolerance)
    assert found.sample.rows_used == len(seen)
    if dtype == np.float64:
        return
    fitted = found.predict(flows)
    np.testing.assert_allclose(fitted.dropna().fitted, expected.mu[: n * m], rtol=1e-4)
    np.testing.assert_allclose(fitted[fitted.origin.isna()].fitted, expected.mu[-m:], rtol=1e-4)
    amounts = jg.Flows(features, couples, singles=(men, women), kind="amounts")
    errors = jg.standard_errors(found.cost, amounts, variance="sandwich").theta
    sandwich = moves**2 @ (seen - expected.mu) ** 2 * len(seen) / (len(seen) - 1)
    np.testing.assert_allclose(errors, np.sqrt(sandwich), rtol=1e-3)

    a, b = rng.uniform(50, 500, n), rng.uniform(50, 200, m)

    def matched(logs):
        return np.exp((logs[:n, None] + logs[n:] - features @ expected.params[:3]) / 2)

    def excess(logs):
        return np.exp(logs) + np.r_[matched(logs).sum(1) - a, matched(logs).sum(0) - b]

    plan = jg.predict(found.cost, flows, a=a, b=b, epsilon=1.0)
    np.testing.assert_allclose(plan, matched(fsolve(excess, np.full(n + m, 4.0))), rtol=2e-4)


@pytest.mark.thorough
def test_the_published_table_with_pair_effects(data_dir):
    rows = trade.read_rows(data_dir / "trade/trade.csv", data_dir / "trade/agreements.csv")
    ordered, both = (rows.exporter, rows.importer), [rows.exporter, rows.importer]
    lags = [0.29144, 0.41355, 0.16873, 0.11889], [0.08918, 0.06725, 0.04314, 0.03006]
    for pair, clusters, used, (coefficients, errors) in [
        (rows.pair, rows.pair, 28_482, ([0.55719], [0.10224])),
        (rows.pair, both, 28_482, ([0.55719], [0.12535])),
        (ordered, [ordered], 28_236, ([0.56711], [0.08150])),
        (rows.pair, rows.pair, 28_482, lags),
    ]:
        features = rows[["rta", "rta_lag4", "rta_lag8", "rta_lag12"][: len(errors)]]
        options = {"effects": [pair], "clusters": clusters, "variance": "sandwich"}
        found = fit(jg.Flows.from_table(*both, rows.trade, features, market=rows.year, **options))
        np.testing.assert_allclose(found.table().coefficient, coefficients, atol=1e-5)
        np.testing.assert_allclose(found.table().std_error, errors, atol=1e-5)
        assert found.sample.rows_used == used
