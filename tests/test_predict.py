import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import jaxgap as jg
from tests.matchings import metric_costs

MATRIX = np.array([[2, 0.5], [0.5, 1]])


def test_unequal_sides_masks_and_forbidden_pairs_agree_with_scipy():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(12, 7, 2)), rng.normal(size=(12, 9, 2)) + 1
    masks = {"x_mask": rng.random((12, 7)) < 0.8, "y_mask": rng.random((12, 9)) < 0.6}
    allowed = rng.random((12, 7, 9)) < 0.9
    x[~masks["x_mask"]] = np.nan
    found = np.asarray(jg.predict(jg.MahalanobisCost(MATRIX), x, y, allowed=allowed, **masks))
    costs = np.where(allowed, metric_costs(MATRIX, x, y), np.inf)
    for table, columns, *real in zip(costs, found, *masks.values(), strict=True):
        rows, partners = linear_sum_assignment(table[np.ix_(*real)])
        expected = np.full(7, -1)
        expected[np.flatnonzero(real[0])[rows]] = np.flatnonzero(real[1])[partners]
        np.testing.assert_array_equal(columns, expected)
    with pytest.raises(jg.SolveError, match="`allowed` leaves no way"):
        jg.predict(jg.MahalanobisCost(MATRIX), x, y, allowed=0 * allowed, **masks)
    with pytest.raises(jg.SolveError, match="NaN"):
        jg.predict(jg.MahalanobisCost(MATRIX), x, y * np.nan, allowed=allowed, **masks)


@pytest.mark.thorough
def test_points_whose_products_underflow_are_refused_and_small_ones_are_matched():
    x, y = np.random.default_rng(1).normal(size=(2, 8, 2)).astype("float32")
    cost, expected = jg.MahalanobisCost(MATRIX), linear_sum_assignment(metric_costs(MATRIX, x, y))
    np.testing.assert_array_equal(jg.predict(cost, 1e-15 * x, 1e-15 * y), expected[1])
    x, y = 1e-25 * x, 1e-25 * y
    for call in (
        lambda: jg.predict(cost, x, y),
        lambda: jg.predict(cost, x, y, epsilon=0),
        lambda: jg.relative_gap(cost, jg.Pairs(x, y)),
        lambda: jg.transport_gap(cost, jg.Coupling(x, y, np.eye(8))),
        lambda: jg.WassersteinAmbiguitySet.from_points(None, x, cost, 0).worst_case(np.arange(8)),
    ):
        with pytest.raises(jg.SolveError, match="products underflow"):
            call()
    with pytest.raises(ValueError, match="float32 would lose"):
        jg.transport(1e-50 * np.eye(3))
