"""Oracles for problems that may leave rows and columns out."""

from fractions import Fraction
from functools import cache

import numpy as np
from scipy.optimize import linear_sum_assignment


def best_partial(cost, rows, columns):
    """Each row's column and the least total, by SciPy on a matrix with a stand-in for each."""
    n, m = cost.shape
    large = np.full((n + m, n + m), np.inf)
    large[:n, :m], large[n:, m:] = cost, 0
    large[np.arange(n), m + np.arange(n)], large[n + np.arange(m), np.arange(m)] = rows, columns
    chosen = linear_sum_assignment(large)
    return np.where(chosen[1][:n] < m, chosen[1][:n], -1), large[chosen].sum()


def exact_total(cost, rows, columns, chosen=None):
    """Without rounding: the total of `chosen`, or else the least of all matchings."""
    n, m = cost.shape
    rows, columns = np.broadcast_to(rows, n), np.broadcast_to(columns, m)

    @cache
    def rest(i, taken):
        if i == n:
            return sum(Fraction(columns[j].item()) for j in range(m) if j not in taken)
        options = range(-1, m) if chosen is None else [int(chosen[i])]
        return min(
            Fraction((rows[i] if j < 0 else cost[i, j]).item()) + rest(i + 1, taken | {j} - {-1})
            for j in options
            if j < 0 or (j not in taken and cost[i, j] < np.inf)
        )

    return rest(0, frozenset())
