"""Oracles for assignment: SciPy's optimum and the dual certificate."""

import numpy as np
from scipy.optimize import linear_sum_assignment


def assert_optimal(cost, result, row_mask=None, column_mask=None, maximize=False):
    """Check every problem of a batch: a complete matching, SciPy's value, and proving duals."""
    tolerance = 1e-6 if result.row_duals.dtype == np.float32 else 1e-14
    sign = -1 if maximize else 1
    cost = sign * np.asarray(cost, np.float64)
    all_columns = np.asarray(result.columns)
    all_u, all_v = (sign * np.asarray(x, float) for x in (result.row_duals, result.column_duals))
    np.testing.assert_array_equal(result.status, 0)
    for at in np.ndindex(cost.shape[:-2]):
        n, m = cost[at].shape
        real_rows = np.ones(n, bool) if row_mask is None else row_mask[at]
        real_columns = np.ones(m, bool) if column_mask is None else column_mask[at]
        real = cost[at][real_rows][:, real_columns]
        rows = np.flatnonzero(all_columns[at] >= 0)
        columns = all_columns[at][rows]
        assert len(set(columns)) == len(columns) == min(real.shape), at
        assert real_rows[rows].all() and real_columns[columns].all(), at
        matched, best = cost[at][rows, columns], real[linear_sum_assignment(real)]
        allowance = tolerance * np.abs(best).sum()
        assert matched.sum() <= best.sum() + allowance, (at, matched.sum(), best.sum())
        if hasattr(result, "value"):
            assert abs(sign * float(result.value[at]) - best.sum()) <= 2 * allowance, at
        u, v = all_u[at], all_v[at]
        assert not np.delete(u, rows).any() and not np.delete(v, columns).any(), at
        rounding = tolerance * (np.abs(u).sum() + np.abs(v).sum()) + allowance
        assert abs(u.sum() + v.sum() - matched.sum()) <= rounding, at
        u, v = u[real_rows], v[real_columns]
        if real.size:
            assert (real - u[:, None] - v).min() >= -rounding, at
            if len(u) != len(v):
                assert max(u, v, key=len).max() <= rounding, at
