"""Labels travel with the data, and are matched by name."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxgap as jg

TABLE = pd.DataFrame([[5.0, 1], [1, 2]], ["a", "b"], ["x", "y"])
KM, BORDER = np.random.default_rng(0).random((2, 2, 2))
ROWS = {"origin": list("baba"), "destination": list("yxxy"), "amount": [2, 5, 1, 1]}


def assert_same(found, expected):
    jax.tree.map(np.testing.assert_allclose, found, expected)


def test_arguments_in_other_orders_are_aligned():
    turned, a = TABLE.loc[["b", "a"], ["y", "x"]], TABLE.sum(axis=1)
    assert_same(jg.Flows({"km": turned}, TABLE), jg.Flows({"km": TABLE}, TABLE))
    assert_same(jg.Coupling(a[::-1], [0, 1], TABLE), jg.Coupling(a, [0, 1], TABLE))
    assert_same(jg.Pairs(TABLE, TABLE[["y", "x"]]), jg.Pairs(TABLE, TABLE))
    assert_same(jg.transport(TABLE, a[::-1]), jg.transport(TABLE, a))
    groups = [jg.Pairs(side, side) for side in (TABLE, TABLE[["y", "x"]])]
    np.testing.assert_array_equal(*jg.Pairs.stack(groups).x)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (pd.Series([1, 2], ["b", "c"]), r"only one of them has \('a', 'c'\)"),
        (pd.Series([1, 2], ["b", "b"]), r"only one of them has \('a'\)"),
    ],
)
def test_labels_that_cannot_be_matched_are_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        jg.transport(TABLE, weights)


def test_a_default_index_is_no_name():
    with pytest.raises(ValueError, match="one has only default labels"):
        jg.transport(TABLE.reset_index(drop=True), pd.Series([1, 2], [1, 0]))
    assert jg.Flows(TABLE.reset_index(drop=True), TABLE).plan.tolist() == [[5, 1], [1, 2]]


def test_features_and_margins_meet_a_fitted_cost_by_name_also_through_jit():
    cost = jg.LinearCost([0.8, -0.5], names=["km", "border"])
    flows = jg.Flows({"border": BORDER, "km": KM}, TABLE)
    predict = jax.jit(lambda x: jg.predict(cost, x, a=[6, 3], b=[6, 3], epsilon=1.0))
    expected = jg.transport(0.8 * KM - 0.5 * BORDER, [6, 3], [6, 3], 1.0).plan
    np.testing.assert_allclose(predict({"km": KM, "border": BORDER}), expected, rtol=1e-5)
    a = pd.Series({"b": 3, "a": 6})
    found = jg.predict(cost, jax.jit(lambda same: same)(flows), a=a, epsilon=1.0)
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    with pytest.raises(ValueError, match=r"has the features \('km', 'border'\), but got"):
        predict({"distance": KM, "border": BORDER})


@pytest.mark.thorough
def test_coordinates_meet_a_fitted_cost_by_name():
    rng = np.random.default_rng(0)
    x, y = (pd.DataFrame(rng.normal(size=(30, 2)), columns=["age", "height"]) for _ in range(2))
    partners = jg.predict(jg.DiagonalCost([9, 1]), x, y)
    cost = jg.fit(jg.DiagonalCost([1, 1]), jg.Pairs(x, y.iloc[np.array(partners)])).cost
    turned = x[["height", "age"]], pl.DataFrame(y.to_dict("list")).select("height", "age")
    np.testing.assert_array_equal(jg.predict(cost, *turned), partners)
    assert jg.transport_gap(cost, jg.Pairs(turned[0], turned[1][np.array(partners)])) == 0


def test_a_set_s_points_keep_their_labels_through_jit():
    p, loss = pd.Series({"a": 3.0, "b": 1.0}), pd.Series({"a": 0.0, "b": 4.0})
    cost, same = pd.DataFrame(1 - np.eye(2), p.index, p.index), jax.jit(lambda ball: ball)
    for ball in (
        jg.TotalVariationAmbiguitySet(p, 0.25),
        jg.TotalVariationAmbiguitySet(p[::-1], 0.25),
        jg.WassersteinAmbiguitySet([3, 1], cost, 0.25),
        jg.WassersteinAmbiguitySet.from_points(p[::-1], loss / 4, jg.DiagonalCost([2]), 0.25),
    ):
        assert [same(ball).worst_case_expectation(own) for own in (loss, loss[::-1])] == [2, 2]


@pytest.mark.parametrize("library", [pd, pl])
def test_pandas_and_polars_behave_alike(library):
    rows = library.DataFrame({**ROWS, "km": [4, 1, 3, 2], "near": [False, True, False, True]})
    band = ["far", "near", "mid", "near"]
    kinds = ["near", "mid", "far", "unused"]
    band = (
        pd.Series(pd.Categorical(band, kinds))
        if library is pd
        else pl.Series(band, dtype=pl.Enum(kinds))
    )
    columns = [rows[name] for name in ROWS]
    flows = jg.Flows.from_table(*columns, rows[["km", "near"]])
    assert flows.names == ("km", "near") and list(flows.origins) == ["a", "b"]
    assert flows.features.tolist() == [[[1, 1], [2, 1]], [[3, 0], [4, 0]]]
    dummies = jg.Flows.from_table(*columns, {"band": band})
    assert dummies.names == ("band[mid]", "band[far]")
    assert dummies.features.tolist() == [[[0, 0], [0, 0]], [[1, 0], [0, 1]]]
    with pytest.raises(ValueError, match="holds categories"):
        jg.Pairs(band, band)


def test_a_function_is_not_given_labels_of_two_types():
    with pytest.raises(ValueError, match="Give them one type"):
        jg.Flows.from_table([0, 1], ["1", "0"], [1, 1], {"km": [1, 2]}, allowed=np.not_equal)


@pytest.mark.thorough
def test_parameters_penalties_bounds_and_markets_go_by_name():
    rng = np.random.default_rng(0)
    year, origin, destination = np.mgrid[1990:1992, :4, :4].reshape(3, -1)
    features, amount = dict(zip("ab", rng.random((2, 32)), strict=True)), rng.random(32)
    flows = jg.Flows.from_table(origin, destination, amount, features, market=year)
    turned = pd.Series({"b": 2.0, "a": 1.0})
    assert jg.LinearCost(turned, names=["a", "b"]).theta.tolist() == [1, 2]
    gaps = [jg.transport_gap(jg.LinearCost(theta), flows, 1.0) for theta in (turned, [1, 2])]
    np.testing.assert_allclose(*gaps, rtol=1e-5)

    def fitted(l1, lower, weights):
        options = {"l1": l1, "bounds": (lower, None), "weights": weights}
        return jg.fit(jg.LinearCost([0, 0]), flows, 1.0, **options).cost.theta

    named = fitted({"b": 9.0, "a": 0.0}, turned - 5, pd.Series({1991: 3.0, 1990: 1.0}))
    assert_same(named, fitted([0.0, 9.0], [-4.0, -3.0], [1.0, 3.0]))
    margins = pd.DataFrame(rng.random((2, 4)), [1990, 1991])
    plans = [
        jg.predict(jg.LinearCost([1, 2]), flows, a=own, b=own, epsilon=1.0)
        for own in (margins[::-1], margins.to_numpy())
    ]
    assert_same(*plans)


def test_any_cost_keeps_the_names_of_its_coordinates(tmp_path):
    class Manhattan(jg.AbstractLinearCost):
        weights: jax.Array
        parameter = "weights"

        def __call__(self, x, y):
            return self.weights @ abs(x - y)

    x, noise = np.random.default_rng(0).normal(size=(2, 30, 2))
    x, y = (pd.DataFrame(side, columns=["e", "n"]) for side in (x, x + noise * [0.2, 2]))
    jg.save(tmp_path / "own", jg.fit(Manhattan([0, 0]), jg.Pairs(x, y), 1.0).cost)
    own = jg.load(tmp_path / "own", like=Manhattan(np.zeros(2)))
    for cost in (own, jg.DiagonalCost({"e": 9, "n": 1})):
        assert_same(jg.predict(cost, x[["n", "e"]], y[["n", "e"]]), jg.predict(cost, x, y))
    metric = pd.DataFrame([[0, 1], [2, 0]], ["e", "n"], ["n", "e"])
    assert jg.MahalanobisCost(metric).matrix.tolist() == [[1, 0], [0, 2]]
