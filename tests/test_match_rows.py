import jax
import numpy as np
import pytest
from jax.tree_util import Partial

from benchmarks.families import sample
from jaxgap._core.batching import map_problems
from jaxgap._solvers.assignment import rows
from tests.assignment_checks import assert_optimal


@pytest.mark.accelerator
@pytest.mark.parametrize("size", [7, 130, pytest.param(600, marks=pytest.mark.thorough)])
def test_rows_on_demand_match_scipy(size, monkeypatch):
    monkeypatch.setattr(rows, "SHORTLISTED", 600)
    names = ("mixtures", "uniform", "products", "mostly_forbidden", "ties", "line", "big_m")
    cost = np.float32([sample(name, 1, size)[0] for name in names])
    mask = np.random.default_rng(0).random((7, size)) < np.c_[[0.9, 0.5, 1, 1, 1, 1, 0.01]]

    def solve(cost, mask, init):
        return rows.match_rows(Partial(lambda cost: cost.__getitem__, cost), mask, init)

    solve_all = jax.jit(lambda *arrays: map_problems(solve, arrays, 1))
    init = np.full((7, size), np.nan, "float32")
    for _ in range(2):
        result = solve_all(cost, mask, init)
        assert_optimal(cost, result, mask, mask)
        init = result.column_duals
