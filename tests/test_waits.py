"""A GPU waits for its host at each check of a loop, so no use may bring it a loop over scalars."""

import inspect
from functools import partial

import jax
import numpy as np
import pytest

import jaxgap as jg
from benchmarks.families import FAMILIES, sample
from benchmarks.uses import DATA, USES
from benchmarks.waits import counted, traced_for
from jaxgap._core import batching
from jaxgap._costs import clouds
from jaxgap._solvers.assignment import waves
from tests.test_exact_plan import assert_certified, exact_plan, highs, weights

pytestmark = pytest.mark.thorough

# These run in Python. `stability` makes its solves through `transport_gap`'s code.
ON_THE_HOST = {"save", "load", "host_solver", "stability"}


@pytest.fixture(autouse=True, scope="module")
def _on_a_tpu():
    """Which runs a GPU's plain path, and has no float64."""
    with traced_for("tpu"):
        yield


def test_every_public_function_and_set_has_a_use():
    def solves(name):
        is_set = name.endswith("AmbiguitySet") and not name.startswith(("Abstract", "Ambiguity"))
        return is_set or inspect.isfunction(inspect.unwrap(getattr(jg, name)))

    assert set(filter(solves, jg.__all__)) - ON_THE_HOST == {name.split()[0] for name in USES}


@pytest.mark.parametrize("name", USES)
def test_waits_are_bounded(name):
    found, counts = counted(USES[name].call)(DATA)
    assert np.isfinite(found).all()
    assert counts.waits <= USES[name].most_waits and counts.host_calls == 0, counts
    assert counts.steps <= 10 * USES[name].most_waits, counts


solve = counted(exact_plan)
SHAPE = 20, 26


def assert_all_certified(cost, a, b, found, chosen):
    found = jax.device_get(found)
    for k in chosen:
        assert_certified(cost[k], a[k], b[k], type(found)(*(x[k] for x in found)))


@pytest.mark.parametrize("kind", ["equal", "counts", "smooth"])
def test_ordinary_transport_is_finished_on_the_device(kind):
    names = [name for name in FAMILIES if name not in ("mostly_forbidden", "magnitudes")]
    cost, rng = (
        np.concatenate([sample(name, 1, *SHAPE) for name in names]),
        np.random.default_rng(0),
    )
    a, b = (weights(kind, rng, len(cost), size) for size in SHAPE)
    found, counts = solve(*map(np.float32, (cost, a, b)))
    assert counts.host_calls == 0 and counts.waits < 80 and not found.status.any(), counts
    assert_all_certified(cost, a, b, found, range(len(cost)))


def test_problems_with_no_plan_go_to_the_host_together():
    rng = np.random.default_rng(4)
    cost = np.where(rng.random((16, *SHAPE)) < 0.75, np.inf, sample("mixtures", 16, *SHAPE))
    a, b = (weights("counts", rng, 16, size) for size in SHAPE)
    found, counts = solve(*map(np.float32, (cost, a, b)))
    feasible = ~np.isnan([highs(*problem) for problem in zip(cost, a, b, strict=True)])
    assert 1 < feasible.sum() < 15 and counts.host_calls == 1
    np.testing.assert_array_equal(found.status, np.where(feasible, 0, jg.Status.INFEASIBLE))
    assert_all_certified(cost, a, b, found, np.flatnonzero(feasible))


def test_clouds_without_a_matrix_go_by_blocks_of_rows(monkeypatch):
    from scipy.optimize import linear_sum_assignment

    monkeypatch.setattr(clouds, "MOST_STORED_IF_THIN", 100)
    monkeypatch.setattr(waves, "BLOCK_CELLS", 300 * 32)
    x, y = np.random.default_rng(0).normal(size=(2, 300, 2)).astype("float32")
    gap = partial(jg.transport_gap, jg.DiagonalCost([2, 2]), throw=False)
    found, counts = counted(lambda x, y: gap(jg.Pairs(x, y)))(x, y)
    cost = ((np.float64(x)[:, None] - y) ** 2).sum(-1)
    assert found == pytest.approx((np.trace(cost) - cost[linear_sum_assignment(cost)].sum()) / 300)
    assert counts.waits < 150


def test_a_batch_that_would_not_fit_is_solved_in_pieces(monkeypatch):
    def solve_piece(rows):
        assert len(rows) == 4
        return {"sums": rows.sum(1)}

    monkeypatch.setattr(batching, "device_memory", lambda: 800)
    rows = np.arange(30, dtype="float32").reshape(10, 3)
    found = batching.in_pieces(solve_piece, rows, scratch=100)
    np.testing.assert_array_equal(found["sums"], rows.sum(1))


@pytest.mark.parametrize("solve", [jg.assign, jg.transport])
def test_a_sparse_batch_makes_one_trip_to_the_host(solve):
    columns, costs = np.array([[0, 1], [0, 1]]), np.float32([[[4, 1], [1, 3]], [[1, 5], [5, 1]]])
    found, counts = counted(lambda c: solve(jg.Candidates(columns, c), throw=False).value)(costs)
    assert found[0] == found[1] > 0 and counts.host_calls == 1 and counts.waits < 5, counts
