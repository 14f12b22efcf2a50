import jax
import numpy as np
import pytest
from jax.tree_util import Partial

from benchmarks.families import sample
from jaxgap._core.batching import map_problems
from jaxgap._solvers.assignment.rows import match_rows
from tests.assignment_checks import assert_optimal


@pytest.mark.accelerator
@pytest.mark.parametrize("size", [7, 130])
def test_rows_on_demand_match_scipy(size):
    names = ("mixtures", "uniform", "products", "mostly_forbidden")
    cost = np.float32([sample(name, 1, size)[0] for name in names])
    mask = np.random.default_rng(0).random((4, size)) < [[0.9], [0.5], [1], [1]]

    def solve(cost, mask, init):
        return match_rows(Partial(lambda cost: cost.__getitem__, cost), mask, init)

    solve_all = jax.jit(lambda *arrays: map_problems(solve, arrays, 1))
    init = np.full((4, size), np.nan, "float32")
    for _ in range(2):
        result = solve_all(cost, mask, init)
        assert_optimal(cost, result, mask, mask)
        init = result.column_duals
