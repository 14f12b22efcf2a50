"""`fit` with `epsilon > 0` on tables, and its standard errors, against Poisson regression."""

import jax
import numpy as np
import pytest

import jaxgap as jg
from examples import trade
from tests.tables import SHAPE, counted_moves, fit_counts, poisson


def test_counts_match_poisson_regression(dtype):
    tolerance = 2e-5 if dtype == np.float32 else 1e-8
    for seed in range(5):
        features, counts, allowed = counted_moves(seed)
        theta, errors = poisson(features, counts, allowed)
        features[~allowed], counts[~allowed] = np.nan, np.nan
        found = fit_counts(features, counts, allowed, epsilon=2.0)
        np.testing.assert_allclose(found.cost.theta / 2, theta, atol=tolerance)
        np.testing.assert_allclose(found.standard_errors.theta / 2, errors, atol=tolerance)
        assert found.steps < 12 and len(found.history) == found.steps


def test_units_and_additive_terms_change_nothing():
    features, counts, allowed = counted_moves()
    theta, _ = poisson(features, counts, allowed)
    units = np.array([1e24, 1e-12, 1, 1])
    features[..., 2] += 1000 * np.arange(7)[:, None] - 500 * np.arange(8)
    found = fit_counts(features * units, counts, allowed)
    np.testing.assert_allclose(found.cost.theta * units, theta, atol=2e-4)


def test_unidentified_features_are_named(dtype):
    features, counts, allowed = counted_moves()
    sizes = np.log(np.outer(np.arange(1, 8) * 1e9, np.arange(2, 10))).astype("float32")
    for third, culprits in [
        (sizes, r"theta\[2\]\. On the allowed cells"),
        (~allowed, r"theta\[2\]\. On the allowed cells"),
        (features[..., 0] / 3 - features[..., 3] + sizes, r"theta\[0\], theta\[2\], theta\[3\]\."),
    ]:
        features[..., 2] = third
        with pytest.raises(jg.SolveError, match=f"Not identified: {culprits}"):
            fit_counts(features, counts, allowed)
        found = fit_counts(features, counts, allowed, throw=False)
        assert found.status == jg.Status.NOT_IDENTIFIED and np.isnan(found.cost.theta).all()


def test_separation_is_handled_and_a_near_miss_is_fitted(dtype):
    features, counts, allowed = counted_moves()
    allowed[1, :2, :2], counts[1, 0, 0], counts[1, 1, 1] = True, 0, 0
    features[..., 1] = 0
    features[1, [0, 1], [0, 1], 1] = 1
    kept = allowed & (features[..., 1] == 0)
    expected = np.insert(poisson(features[..., [0, 2, 3]], counts, kept), 1, np.nan, axis=1)
    for mixed in (0, 1):
        table = features + mixed * features[..., :1] * np.array([0, 1, 0, 0])
        found = fit_counts(table, counts, allowed)
        expected[:, :mixed] = np.nan
        np.testing.assert_allclose([found.cost.theta, found.standard_errors.theta], expected, 1e-3)
    counts[1, 0, 0] = 0.01
    found = fit_counts(features, counts, allowed)
    np.testing.assert_allclose(found.cost.theta, poisson(features, counts, allowed)[0], 1e-4)
    assert "No standard errors" in str(found)  # The counts are not whole numbers.


def test_bad_values_are_named():
    for spoil, message in [(0, r"Cell \[2, 1\].*theta\[3\]"), (1, r"`plan\[2, 1\]` is negative")]:
        features, counts, allowed = counted_moves()
        allowed[1, 2, 1] = True
        (features[..., 3], counts)[spoil][1, 2, 1] = -np.inf
        with pytest.raises(jg.SolveError, match=message):
            fit_counts(features, counts, allowed)
    with pytest.raises(jg.SolveError, match="`epsilon` is -1"):
        fit_counts(*counted_moves(), epsilon=-1.0)
    with pytest.raises(ValueError, match="need `epsilon > 0`"):
        fit_counts(*counted_moves(), epsilon=0, loss="swap")


def test_weights_bounds_and_a_fixed_entry():
    features, counts, allowed = counted_moves()
    masses = (counts * allowed).sum(axis=(1, 2), keepdims=True)
    # The last entry would be near zero, so its bound holds it.
    bounds = ([-np.inf] * 3 + [0.5], None)
    found = fit_counts(features, counts, allowed, weights=[1, 1], normalization=0, bounds=bounds)
    offset = -features[..., 0] - 0.5 * features[..., 3]
    theta, _ = poisson(features[..., 1:3], counts / masses, allowed, offset)
    np.testing.assert_allclose(found.cost.theta, [1, *theta, 0.5], atol=2e-5)
    assert found.cost.theta[0] == 1 and found.cost.theta[3] == 0.5


@pytest.mark.thorough
def test_penalties_meet_their_optimality_conditions():
    features, counts, allowed = counted_moves()
    features[..., 3] = features[..., 0]
    flows = jg.Flows(features, counts, allowed, kind="counts")
    shares = counts * allowed / counts[allowed].sum()

    def gradient(theta):
        plan = jg.predict(jg.LinearCost(theta), flows, epsilon=1.0) / counts[allowed].sum()
        return np.einsum("gij,gijk->k", shares - plan, features)

    l1, ridge = np.array([0.05, 0.01, 0.5, 0.05]), 0.1
    found = fit_counts(features, counts, allowed, l1=l1, ridge=ridge)
    theta = np.asarray(found.cost.theta)
    pull = gradient(theta) + ridge * theta
    assert theta[2] == 0 and abs(pull[2]) < l1[2]
    np.testing.assert_allclose(np.delete(pull + l1 * np.sign(theta), 2), 0, atol=1e-5)
    assert "Not identified by the data: theta[0], theta[3]" in str(found)
    # Without the ridge, the twins could share their weight in any way.
    with pytest.raises(jg.SolveError, match=r"Not identified: theta\[0\], theta\[3\]"):
        fit_counts(features, counts, allowed, l1=l1, ridge=0.0)


@pytest.mark.thorough
def test_a_failed_fit_on_a_path_leaves_the_others_alone():
    stayers = jg.Flows(1 - np.eye(2), [[50, 0], [0, 50]])
    path = jg.fit_path(jg.LinearCost([0]), stayers, l1=[0.1, 0.0, 0.1], throw=False)
    assert path.status.tolist() == [0, jg.Status.UNBOUNDED, 0]
    # The penalty is the share that the fit lets move.
    np.testing.assert_allclose(path.cost.theta[::2], np.log(9), rtol=1e-5)


@pytest.mark.thorough
def test_sandwiches_match_statsmodels():
    features, counts, allowed = counted_moves()
    cost = fit_counts(features, counts, allowed).cost
    flows = jg.Flows(features, counts * 1e-3, allowed, kind="amounts", variance="sandwich")
    expected = poisson(features, counts, allowed, cov_type="HC0")[1]
    np.testing.assert_allclose(jg.standard_errors(cost, flows).theta, expected, rtol=1e-4)
    groups = np.random.default_rng(0).integers(0, 12, SHAPE)
    expected = poisson(features, counts, allowed, cov_type="cluster", groups=groups)[1]
    errors = jg.standard_errors(cost, flows, clusters=np.char.mod("pair %d", groups))
    np.testing.assert_allclose(errors.theta, expected * np.sqrt(12 / 11), rtol=1e-4)
    with pytest.raises(jg.SolveError, match="3 clusters are too few"):
        jg.standard_errors(cost, flows, clusters=groups % 3)
    with pytest.raises(jg.SolveError, match="not the free minimum"):
        jg.standard_errors(cost, flows, epsilon=0.5)
    with pytest.raises(ValueError, match="Say how the table arose"):
        jg.standard_errors(cost, jg.Flows(features, counts, allowed))
    corner = allowed & (np.arange(7) < 4)[:, None] & (np.arange(8) < 3)
    with pytest.raises(jg.SolveError, match="too few to estimate the noise"):
        jg.standard_errors(cost, jg.Flows(features, counts, corner, kind="amounts"))


def test_intervals_cover_on_a_small_table_of_counts():
    features = np.abs(np.arange(3.0)[:, None] - np.arange(3.0))
    cells = np.exp(-0.7 * features) * [1, 2, 1]
    tables = np.random.default_rng(0).multinomial(300, cells.ravel() / cells.sum(), 400)
    tables[0] = np.eye(3).ravel()

    @jax.jit
    @jax.vmap
    def fit(table):
        flows = jg.Flows(features, table, kind="counts")
        return jg.fit(jg.LinearCost([0]), flows, epsilon=1.0, throw=False)

    found = fit(tables.reshape(-1, 3, 3))
    assert found.status[0] == jg.Status.UNBOUNDED and not found.status[1:].any()
    covered = np.abs(found.cost.theta - 0.7) < 1.96 * found.standard_errors.theta
    assert 0.92 < covered[1:].mean() < 0.98


@pytest.mark.thorough
def test_the_published_trade_table(data_dir, dtype):
    rows = trade.read_rows(data_dir / "trade" / "trade.csv")
    flows = trade.as_flows(rows.sample(frac=1, random_state=0))
    found = jg.fit(jg.LinearCost(np.zeros(4)), flows, epsilon=1.0)
    np.testing.assert_allclose(-found.cost.theta, [-0.841, 0.437, 0.247, -0.222], atol=1e-3)
    np.testing.assert_allclose(found.standard_errors.theta, [0.032, 0.083, 0.077, 0.116], atol=1e-3)
    assert "log distance 0.8409 0.03166" in " ".join(str(found).split())


@pytest.mark.thorough
def test_the_worst_of_two_markets_is_fitted_under_ambiguity():
    features, counts, allowed = counted_moves()
    flows = jg.Flows(features, counts, allowed, kind="counts")
    plain = fit_counts(features, counts, allowed)
    robust = fit_counts(features, counts, allowed, ambiguity=jg.CVaRAmbiguitySet(None, 0.01))
    gaps = [jg.transport_gap(found.cost, flows, 1.0).max() for found in (robust, plain)]
    assert robust.loss == pytest.approx(float(gaps[0]), rel=1e-4) and gaps[0] < 0.95 * gaps[1]


def test_the_trade_example_reads_other_separators_and_headers(tmp_path):
    text = ",".join(trade.COLUMNS) + "\n2000,NA,ZA,5.5,900,1,1,0\n2000,ZA,NA,7,900,1,1,0\n"
    tables = []
    for own in text, text.replace(",", ";").upper(), "\ufeff" + text.replace(",", "\t"):
        (tmp_path / "trade.csv").write_text(own, "utf-8")
        tables.append(trade.read_rows(tmp_path / "trade.csv"))
    assert tables[0].equals(tables[1]) and tables[0].equals(tables[2])


def test_the_trade_example_keeps_namibia_and_refuses_a_misspelt_country(tmp_path):
    path, text = tmp_path / "trade.csv", ",".join(trade.COLUMNS) + "\n"
    text += "2000, NA, ZA, 5, 900, 1, 1, 0\n2000,ZA,NA,7,900,1,1,0\n,,,,,,,\n"
    path.write_text(text)
    assert trade.read_rows(path).exporter.tolist() == ["NA", "ZA"]
    path.write_text(text + "2000,za,ZA,90,200,0,0,0\n")
    with pytest.raises(ValueError, match=r"only as exporter or only as importer: \{'za'\}"):
        trade.read_rows(path)
