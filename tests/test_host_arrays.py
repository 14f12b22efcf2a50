"""NumPy input of many shapes, which shares a few programs and every core."""

import gc

import jax
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import jaxgap as jg
from jaxgap._core import programs
from jaxgap._solvers.assignment import host
from tests.partial_oracles import best_partial


def frames(count, largest=32):
    rng = np.random.default_rng(0)
    return [rng.normal(size=rng.integers(largest + 1, size=2)) for _ in range(count)]


def best(cost, maximize=False):
    return cost[linear_sum_assignment(cost, maximize)].sum()


@pytest.mark.parametrize("maximize", [False, True])
def test_a_ragged_list_agrees_with_scipy(maximize):
    costs = frames(300)
    found = jg.linear_sum_assignment(costs, maximize)
    for cost, rows, columns in zip(costs, *found, strict=True):
        assert len(set(columns)) == len(rows) == min(cost.shape) and (np.diff(rows) > 0).all()
        assert cost[rows, columns].sum() == pytest.approx(best(cost, maximize), abs=1e-12)


def test_new_shapes_compile_nothing_and_keep_their_duals():
    jg.assign(np.ones((2, 2)))
    compiled = host._compiled.cache_info().misses
    for cost, s in [(cost, jg.assign(cost)) for cost in frames(60)]:
        u, v = np.asarray(s.row_duals), np.asarray(s.column_duals)
        assert (cost - u[:, None] - v).min(initial=0) > -1e-5
        assert [u.sum() + v.sum(), s.value] == pytest.approx([best(cost)] * 2, abs=1e-4)
    assert host._compiled.cache_info().misses == compiled


def test_priced_frames_share_one_program(caplog):
    jg.assign(np.ones((2, 2)), unmatched=0.25)
    gated = jg.GatedCost(jg.DiagonalCost([2]), 0.5)
    jg.predict(gated, [0.0], [0.0])
    with jax.log_compiles():
        for cost in frames(40):
            columns, value = best_partial(cost, 0.25, 0.25)[:2]
            found = jg.assign(cost, unmatched=0.25)
            assert found.columns.tolist() == list(columns)
            assert float(found.value) == pytest.approx(value, abs=1e-4)
            x, y = cost.sum(1), cost.sum(0)
            columns = best_partial((x[:, None] - y) ** 2, 0.25, 0.25)[0]
            assert jg.predict(gated, x, y).tolist() == list(columns)
    assert "Compiling" not in caplog.text


@pytest.mark.thorough
@pytest.mark.skipif(not programs.count_maps(), reason="only Linux limits memory maps")
def test_programs_do_not_pile_up(monkeypatch):
    def maps_after(size):
        assert jg.transport(jax.device_put(np.ones((2, size)))).value == pytest.approx(1)
        return programs.count_maps()

    jax.clear_caches()
    gc.collect()
    first = maps_after(2)
    each = maps_after(3) - first
    monkeypatch.setattr(programs, "MOST_MAPS", first + each + each // 2)
    monkeypatch.setattr(programs, "_kept_maps", 0)
    assert maps_after(4) < first + each // 2


def test_a_failure_in_a_list_is_named_and_spares_the_rest():
    costs = [np.eye(2), np.full((3, 1), np.inf), -np.eye(3)]
    with pytest.raises(jg.SolveError, match=r"infeasible.*the first is \[1\]"):
        jg.linear_sum_assignment(costs)
    with pytest.raises(jg.SolveError, match="infeasible"):
        jax.jit(lambda: jg.linear_sum_assignment(costs))()
    assert jg.linear_sum_assignment(np.eye(2, dtype=bool), True)[1].tolist() == [0, 1]
    columns = jg.linear_sum_assignment(costs, throw=False)[1]
    assert [own.tolist() for own in columns] == [[1, 0], [-1], [0, 1, 2]]


@pytest.mark.thorough
def test_a_strided_batch_with_forced_sentinels_is_split_and_refined():
    cost = np.random.default_rng(0).random((2, 150, 18, 12))[:, :, ::2].mT
    plain = np.array([[best(one[:, 1:]) for one in half] for half in cost])
    cost[:, ::7, :, 0] = 1e18
    rows, columns = jg.linear_sum_assignment(cost)
    for i, j in np.ndindex(2, 150):
        paid = cost[i, j][rows[i, j], columns[i, j]]
        expected = best(cost[i, j]) if j % 7 else plain[i, j]
        assert paid[paid < 2].sum() == pytest.approx(expected, abs=1e-9)
