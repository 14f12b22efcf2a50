"""`Coupling` and `Flows`: building them, their gaps, their exact fit and their predictions."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import rel_entr

import jaxgap as jg
from tests.tables import THETA, counted_moves
from tests.test_transport import least_cost, sinkhorn

ROWS = pd.DataFrame(
    [("b", "y", 2, 4.0), ("a", "x", 5, 1.0), ("b", "x", 0, 3.0), ("a", "y", 1, 2.0)],
    columns=["origin", "destination", "amount", "km"],
)


def from_rows(rows, features=None, **options):
    features = rows[["km"]] if features is None else features
    return jg.Flows.from_table(rows.origin, rows.destination, rows.amount, features, **options)


def test_a_long_table_in_any_order():
    rows = pd.concat([ROWS.assign(year=2001), ROWS[ROWS.origin == "b"].assign(year=1999)])
    flows = from_rows(rows, market=rows.year, allowed=rows.km < 4)
    assert flows.names == ("km",) and flows.features[1, ..., 0].tolist() == [[1, 2], [3, 4]]
    assert flows.plan.tolist() == [[[0, 0], [0, 2]], [[5, 1], [0, 2]]]
    assert flows.allowed.tolist() == [[[0, 0], [1, 0]], [[1, 1], [1, 0]]]


def test_the_caller_says_what_an_absent_pair_means():
    rows = ROWS[ROWS.amount > 0]
    with pytest.raises(ValueError, match=r"no row for 'b' to 'x'\. Pass absent='zero'"):
        from_rows(rows)
    assert from_rows(rows, absent="forbidden").allowed.tolist() == [[1, 1], [0, 1]]
    with pytest.raises(ValueError, match=r"features\['km'\]` needs a value for 'b' to 'x'"):
        from_rows(rows, absent="zero")
    km = ROWS.set_index(["origin", "destination"]).km
    filled = from_rows(rows, {"km": lambda *pair: km[list(zip(*pair, strict=True))]}, absent="zero")
    jax.tree.map(np.testing.assert_array_equal, filled, from_rows(ROWS))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (pd.concat([ROWS, ROWS[:1]]), "several rows for 'b' to 'y', at row 0 and row 0"),
        (ROWS.assign(origin=["b", "a", "B", "a"]), "labels 'B' and 'b', which differ only in"),
        (ROWS.assign(destination=["y", "x", "x ", "y"]), "labels 'x ' and 'x', which differ"),
        (ROWS.assign(destination=["y", "A", "A", "y"]), "`destination` have the labels 'A' and"),
        (ROWS.assign(origin=[7, 1, "7", 1]), "labels '7' and 7, which differ only in type"),
        (ROWS.assign(origin=[7, "a", 7, "a"]), "labels of several types, such as 'a' and 7"),
        (ROWS.assign(origin=["b", None, "b", "a"]), "`origin` has a missing label in row 1"),
        (ROWS.assign(origin=[1, np.nan, 1, 2]), "`origin` has a missing label"),
        (ROWS.assign(amount=[2, np.nan, 0, 1]), "`amount` is NaN or infinite for 'a' to 'x'"),
        (ROWS.assign(amount=[2, -9, 0, 1]), "`amount` is negative for 'a' to 'x', at row 1"),
        (
            ROWS.assign(km=["4", "1,5", "3", "2"]),
            r"features\['km'\]` must be a number, but is '1,5' for 'a' to 'x', at row 1",
        ),
        (ROWS[:0], "no rows"),
    ],
)
def test_bad_long_tables(rows, message):
    with pytest.raises(ValueError, match=message):
        from_rows(rows)


def test_words_a_named_offset_weights_and_repeats():
    rows = pd.concat([ROWS, ROWS[:1]], ignore_index=True).assign(by=list("rsarr"), log_size=2.0)
    options = {"offset": "log_size", "weights": [1, 2, 0, 1, 1], "repeats": True}
    flows = from_rows(rows, rows[["km", "by", "log_size"]], **options)
    # A row without weight is left out, and with it the only one of its category.
    assert flows.names == ("km", "by[s]") and flows.offset.tolist() == [2] * 4
    assert flows.amounts().tolist() == [2, 10, 1, 2] and flows.plan.tolist() == [[5, 1], [0, 4]]
    with pytest.raises(ValueError, match="`weights` is negative for 'b' to 'x', at row 2"):
        from_rows(ROWS, weights=[1, 1, -1, 1])
    with pytest.raises(ValueError, match="`bloc` has a missing label for 'a' to 'y', at row 3"):
        from_rows(ROWS, effects={"bloc": ["p", "q", "p", None]})


def test_effects_and_clusters_may_be_tuples_of_columns_or_of_labels():
    both = ROWS.origin, ROWS.destination
    zipped = list(zip(*both, strict=True))
    for options in (
        {"effects": [both], "clusters": [both]},
        {"effects": [zipped], "clusters": zipped},
    ):
        flows = from_rows(ROWS, **options)
        assert flows.effects()[2][0].tolist() == flows.clusters[0].tolist() == [3, 0, 2, 1]


def test_singles_are_matched_by_label():
    flows = from_rows(ROWS, singles=({"b": 7, "a": 6}, pd.Series({"y": 9, "x": 8})))
    assert flows.plan.tolist() == [[6, 0, 5, 1], [0, 7, 0, 2], [5, 0, 8, 0], [1, 2, 0, 9]]


def test_a_missing_value_of_pandas_is_nan():
    points = pd.DataFrame({"age": pd.array([30, None], "Int64"), "height": [1.5, 2.0]})
    np.testing.assert_array_equal(jg.Coupling(points, [0], [[1], [0]]).x, [[30, 1.5], [np.nan, 2]])


def test_bad_shapes_and_models():
    with pytest.raises(ValueError, match=r"`plan` has shape \(3, 2\) and `x` has shape \(2, 1\)"):
        jg.Coupling([0, 1], [0, 1, 2], np.ones((3, 2)))
    with pytest.raises(TypeError, match="`features` must map distinct names"):
        from_rows(ROWS, ROWS.km)
    with pytest.raises(ValueError, match="`kind` must be"):
        from_rows(ROWS, kind="people")
    with pytest.raises(ValueError, match="plain `LinearCost"):
        jg.transport_gap(jg.DiagonalCost([1]), from_rows(ROWS), 1.0)
    with pytest.raises(ValueError, match=r"`theta` has shape \(2,\), but the features need \(1,\)"):
        jg.transport_gap(jg.LinearCost([1, 1]), from_rows(ROWS), 1.0)


@pytest.mark.thorough
def test_gaps_and_predictions_of_flows():
    features, counts, allowed = counted_moves()
    costs, seen = np.where(allowed, features @ THETA, np.inf), counts * allowed
    features[~allowed] = np.nan
    cost, flows = jg.LinearCost(THETA), jg.Flows(features, counts, allowed, kind="counts")
    exact, entropic = (jg.transport_gap(cost, flows, epsilon) for epsilon in (0, 2.0))
    predicted = jg.predict(cost, flows, epsilon=2.0)
    for k, table in enumerate(seen / seen.sum(axis=(1, 2), keepdims=True)):
        margins = table.sum(axis=1), table.sum(axis=0)
        own = np.sum(table * costs[k].clip(max=1e9))
        assert exact[k] == pytest.approx(own - least_cost(costs[k], *margins), abs=1e-5)
        plan = sinkhorn(costs[k], *margins, 2.0)[1]
        assert entropic[k] == pytest.approx(2 * rel_entr(table, plan).sum(), abs=1e-5)
        np.testing.assert_allclose(predicted[k] / seen[k].sum(), plan, atol=1e-6)
    with pytest.raises(ValueError, match="pass the `epsilon` of the fit"):
        jg.predict(cost, flows)
    counts[(1, *np.argwhere(np.broadcast_to(allowed, counts.shape)[1])[0])] = -1
    with pytest.raises(jg.SolveError, match=r"`plan\[.*\]` is negative"):
        jg.predict(cost, jg.Flows(features, counts, allowed, kind="counts"), epsilon=2.0)


@pytest.mark.thorough
def test_the_hessian_of_the_entropic_gap(x64):
    rng = np.random.default_rng(0)
    counts, places = rng.poisson(2, (5, 5)), rng.normal(size=(5, 2))
    counts[4], places[4] = 0, np.nan
    counts[:, 4] = 0

    def gap(z):
        # The first feature is infinite on the forbidden diagonal.
        cost = jg.LinearCost(z[:2], lambda x, y: jnp.array([jnp.log(jnp.sum((x - y) ** 2)), x @ y]))
        x = places + z[2:4] * np.arange(5)[:, None]
        return jg.transport_gap(cost, jg.Coupling(x, x, counts, ~np.eye(5, dtype=bool)), z[4])

    z, steps = np.array([0.5, -0.3, 0.1, 0.2, 0.7]), 1e-5 * np.vstack([np.eye(5), -np.eye(5)])
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(gap)))(z + steps)
    np.testing.assert_allclose(gradients.mean(0), (values[:5] - values[5:]) / 2e-5, atol=1e-6)
    expected = (gradients[:5] - gradients[5:]) / 2e-5
    np.testing.assert_allclose(jax.jit(jax.hessian(gap))(z), expected, atol=1e-6)


@pytest.mark.thorough
def test_new_margins_reach_points_that_had_no_mass():
    x, y = 1000 + np.array([0.0, 1, 3]), 1000 + np.array([0.5, 2, np.nan])
    observed, a = jg.Coupling(x, y, [[1, 2, 0], [3, 1, 0], [0, 0, 0]]), np.array([0.2, 0.3, 0.5])
    plan = jg.predict(jg.DiagonalCost([2]), observed, a=7 * a, epsilon=1.0)
    expected = sinkhorn((x[:, None] - y[:2]) ** 2, a, np.array([4, 3]) / 7, 1.0)[1]
    np.testing.assert_allclose(plan, 7 * np.pad(expected, [(0, 0), (0, 1)]), atol=1e-4)
    with pytest.raises(jg.SolveError, match="A point that the margins give mass is NaN"):
        jg.predict(jg.DiagonalCost([2]), observed, a=7 * a, b=7 * a, epsilon=1.0)


@pytest.mark.thorough
def test_the_exact_fit_recovers_a_cost_from_optimal_tables_and_names_twins():
    rng = np.random.default_rng(0)
    features, theta = rng.normal(size=(36, 7, 9, 4)), np.array([1.0, -2, 0.5, 0.5])
    features[..., 3] = features[..., 2] + np.arange(9)
    a, b = rng.dirichlet(np.ones(7), 36), rng.dirichlet(np.ones(9), 36)
    flows = jg.Flows(features, 1000 * jg.transport(features @ theta, a, b).plan)
    found = jg.fit(jg.LinearCost(np.ones(4)), flows, normalization=0)
    np.testing.assert_allclose(found.cost.theta, theta, rtol=0.05)
    assert found.relative_gap < 1e-5 and found.unidentified.tolist() == [0, 0, 1, 1]


@pytest.mark.thorough
def test_the_exact_fit_gives_no_weight_to_a_coordinate_that_allowed_fixes():
    rng = np.random.default_rng(0)
    sex = rng.random((8, 12, 1)) < 0.5
    x = np.concatenate([sex, rng.normal(size=(8, 12, 1))], axis=2)
    found = jg.fit(jg.BilinearCost(np.eye(2)), jg.Pairs(x, x, allowed=sex == sex.mT))
    assert found.unidentified.tolist() == [[True, True], [True, False]]
    assert (found.cost.matrix == 0).tolist() == found.unidentified.tolist()
