"""A sparse `allowed` gives what its dense table does, and scales to tables that would not fit."""

import jax
import numpy as np
import pytest
import scipy.sparse
from scipy.spatial import KDTree

import jaxgap as jg
from tests.matchings import gap_of, metric_costs

METRIC = np.diag([3.0, 1.0])
COST = jg.DiagonalCost([3, 1])


def blocked(n, seed=0, noise=0.5, size=6):
    """Records and noisy copies, each of which may be linked only within its block."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 2))
    members = scipy.sparse.csr_array((np.ones(n), (np.arange(n), rng.permutation(n) // size)))
    return x, x + noise * rng.normal(size=(n, 2)) / np.sqrt([3, 1]), members @ members.T


def linked(n, seed=0, k=4):
    """A fifth of each side has no partner. The candidates are the nearest, and the true one."""
    rng = np.random.default_rng(seed)
    x = rng.random((n, 2)) * np.sqrt(n)
    order = rng.permutation(n)
    y = (x + 0.3 * rng.normal(size=(n, 2)) / np.sqrt([9, 1]))[order]
    partners = np.where(rng.random(n) < 0.8, np.argsort(order), -1)
    y[np.argsort(order)[partners < 0]] = rng.random(((partners < 0).sum(), 2)) * np.sqrt(n)
    return x, y, partners, np.c_[KDTree(y).query(x, k)[1], partners]


def table(columns, width):
    return (columns[..., None] == np.arange(width)).any(-2)


def test_the_gap_of_blocked_pairs_is_scipys():
    groups = [blocked(n, n, noise=2) for n in (30, 41)]
    observed = jg.Pairs.stack(jg.Pairs(x, y, allowed=allowed) for x, y, allowed in groups)
    expected = [
        gap_of(np.where(allowed.toarray(), metric_costs(METRIC, x, y), np.inf))
        for x, y, allowed in groups
    ]
    np.testing.assert_allclose(jg.transport_gap(COST, observed), expected, rtol=1e-5)


def test_candidates_give_the_gap_slopes_and_prediction_of_their_table():
    x, y, partners, near = linked(300)
    gated = jg.GatedCost(COST, 0.4)
    found, expected = (
        jax.value_and_grad(jg.transport_gap)(gated, jg.Matching(x, y, partners, allowed=allowed))
        for allowed in (jg.Candidates(near), table(near, 300))
    )
    assert expected[0] > 0
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4), found, expected)
    costs = np.where(table(near, 300), metric_costs(METRIC, x, y), np.inf)
    columns = jg.predict(gated, x, y, allowed=jg.Candidates(near))
    np.testing.assert_array_equal(columns, jg.assign(costs, unmatched=0.2).columns)


def test_bad_patterns_are_named():
    x = np.arange(3.0)
    for allowed, message in [
        (jg.Candidates([[0], [2], [1]]), r"`partners\[1\]` is 1, but `allowed`"),
        (jg.Candidates([[0], [1], [3]]), "out of range"),
        (scipy.sparse.eye_array(4), r"is \(4, 4\), but"),
        (scipy.sparse.csr_array(([0.0, 1, 2], ([0, 1, 2], [0, 1, 2]))), "stores zeros"),
    ]:
        with pytest.raises(ValueError, match=message):
            jg.Matching(x, x, [0, 1, 2], allowed=allowed)
    groups = [jg.Matching(x, x, [0, 1, 2], allowed=own) for own in (None, scipy.sparse.eye(3))]
    with pytest.raises(ValueError, match="every group"):
        jg.Matching.stack(groups)
    coupling = jg.Coupling(x, x, np.eye(3), allowed=scipy.sparse.eye(3))
    np.testing.assert_array_equal(coupling.allowed, np.eye(3))


@pytest.mark.thorough
def test_smooth_fits_of_blocked_pairs_are_those_of_the_table():
    x, y, allowed = blocked(200, noise=1.5)
    found, expected = (
        jg.fit(COST, jg.Pairs(x, y, allowed=own), 1.0) for own in (allowed, allowed.toarray())
    )
    for field in ("cost", "standard_errors"):
        ours, theirs = (getattr(fit, field).weights for fit in (found, expected))
        np.testing.assert_allclose(ours, theirs, rtol=2e-3)


@pytest.mark.thorough
def test_costs_are_learned_where_no_table_would_fit():
    x, y, allowed = blocked(30_000, noise=1)
    found = jg.fit(jg.DiagonalCost([1, 1]), jg.Pairs(x, y, allowed=allowed))
    assert found.cost.weights[0] / found.cost.weights[1] == pytest.approx(3, rel=0.15)
    assert found.held_out.beats_chance


@pytest.mark.thorough
def test_a_gate_is_learned_on_nearest_neighbours():
    x, y, partners, near = linked(3000)
    observed = jg.Matching(x, y, partners, allowed=jg.Candidates(near))
    cost = jg.fit(jg.GatedCost(jg.DiagonalCost([1, 1]), 1), observed).cost
    assert cost.cost.weights[0] / cost.cost.weights[1] == pytest.approx(9, rel=0.3)
    x, y, partners, near = linked(3000, seed=1)
    assert np.mean(jg.predict(cost, x, y, allowed=jg.Candidates(near[:, :-1])) == partners) > 0.75
