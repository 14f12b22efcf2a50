"""`Matching` and `GatedCost`: gaps against SciPy, and the hinge fit against a linear programme."""

import io

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linprog

import jaxgap as jg
from tests.partial_oracles import best_partial

THETA, GATE = np.array([1.0, 2.0, 0.7]), 2.0
SIZES = [(0, 0), (0, 3), (2, 0), *[(4, 5), (5, 3), (3, 3)] * 6]


def features(x, y):
    """The last is a term of `x` alone."""
    return jnp.array([(x[0] - y[0]) ** 2, abs(x[1] - y[1]), x[0]])


def table_of(x, y):
    apart = x[:, None] - y
    return np.stack([apart[..., 0] ** 2, abs(apart[..., 1]), x[:, :1] + 0 * apart[..., 0]], -1)


def groups(noise, price=lambda x, y: table_of(x, y) @ THETA):
    rng, found = np.random.default_rng(0), []
    for n, m in SIZES:
        x, y = rng.normal(size=(n, 2)), rng.normal(size=(m, 2))
        costs = price(x, y) + noise * rng.normal(size=(n, m))
        found.append((x, y, best_partial(costs, GATE / 2, GATE / 2)[0]))
    return found


def stacked(found):
    return jg.Matching.stack(jg.Matching(*group) for group in found)


def model(theta=THETA, gate=GATE):
    return jg.GatedCost(jg.LinearCost(theta, features), gate)


def predicted(cost, seen):
    return jg.predict(cost, seen.x, seen.y, x_mask=seen.x_mask, y_mask=seen.y_mask)


def test_gap_and_its_slopes_agree_with_scipy(x64):
    def total(cost):
        gaps = jg.transport_gap(cost, stacked(groups(1.0)))
        return gaps.sum(), gaps

    (slopes, gaps), expected = eqx.filter_grad(total, has_aux=True)(model()), []
    for x, y, partners in groups(1.0):
        table = np.dstack([table_of(x, y), -np.ones((len(x), len(y)))])
        best = best_partial(table[..., :3] @ THETA, GATE / 2, GATE / 2)[0]
        seen, top = (table[each >= 0, each[each >= 0]].sum(0) for each in (partners, best))
        expected.append((seen - top) / max(1, len(x) + len(y)))
    np.testing.assert_allclose(gaps, np.array(expected) @ [*THETA, GATE], atol=1e-6)
    np.testing.assert_allclose(slopes.parameters, np.sum(expected, 0), atol=1e-5)


def least_hinge(found):
    """With each inner matching replaced by its dual: u[i] + v[j] >= what the pair saves."""
    count = sum(len(x) + len(y) for x, y, _ in found)
    objective, rows, limits, start, constant = np.zeros(4 + count), [], [], 4, 0
    objective[4:] = 1
    for x, y, partners in found:
        for (i, j), _ in np.ndenumerate(np.zeros((len(x), len(y)))):
            slope, is_seen = [*table_of(x, y)[i, j], -1], partners[i] == j
            objective[:4] += is_seen * np.array(slope)
            row = np.r_[slope, np.zeros(count)]
            row[[start + i, start + len(x) + j]] = 1
            rows, limits, constant = [*rows, -row], [*limits, 2 * is_seen - 1], constant + is_seen
        start += len(x) + len(y)
    bounds = [(None, None)] * 4 + [(0, None)] * count
    return (linprog(objective, rows, limits, bounds=bounds).fun + constant) / count


def test_default_fit_minimises_the_hinge_and_sees_a_term_of_one_side():
    noisy, clean = (jg.fit(model(np.zeros(3), 0), stacked(groups(noise))) for noise in (0.5, 0))
    kept = []
    for (x, y, partners), dropped in zip(groups(0.5), np.asarray(noisy.dropped_pairs), strict=True):
        rows = ~dropped[: len(x)]
        gone, left = partners[~rows], partners[rows]
        kept.append((x[rows], np.delete(y, gone, 0), left - (left[:, None] > gone).sum(1)))
    assert noisy.dropped_pairs.sum() <= 1
    assert noisy.loss == pytest.approx(least_hinge(kept), rel=2e-3)
    assert "hinge" in repr(noisy) and "gate" in repr(noisy) and not noisy.unidentified.any()
    assert clean.loss < 1e-5 and clean.relative_gap == 0
    np.testing.assert_allclose(clean.cost.cost.theta * GATE / clean.cost.gate, THETA, rtol=0.25)
    seen = stacked(groups(0))
    np.testing.assert_array_equal(predicted(clean.cost, seen), seen.partners)


@pytest.mark.thorough
def test_wrong_labels_are_left_out_and_noise_is_reported():
    rng, partners = np.random.default_rng(0), np.tile([0, 1, 2, 3, -1], (60, 1))
    x, noise = rng.normal(size=(2, 60, 5, 2)).astype("float32")
    y = x + np.float32([0.03, 0.1]) * noise
    y[:, 4] = noise[:, 4]

    def fitted(y, partners):
        return jg.fit(jg.GatedCost(jg.DiagonalCost([1, 1]), 1), jg.Matching(x, y, partners))

    clean, wrong, moved = fitted(y, partners), partners.copy(), y.copy()
    assert clean.held_out.accuracy > 0.95 and clean.held_out.beats_chance
    assert clean.held_out.chance == pytest.approx(0.2) and not clean.dropped_pairs.any()
    wrong[:12, :2], moved[-1, 2] = (1, 0), 40
    found = fitted(moved, wrong)
    assert (jg.predict(found.cost, x, y) == partners).mean() > 0.97
    marked = (wrong != partners) | (moved != y).any(-1)
    assert (found.dropped_pairs != marked).sum() <= 2 and found.dropped_pairs[-1, 2]
    moved = y.copy()
    moved[0, 4, 0] = 1e3
    assert (jg.predict(fitted(moved, partners).cost, x, y) == partners).mean() > 0.97
    # Movers are not outliers, though most objects stand still.
    parked = np.where(np.arange(5)[:, None] < 3, x + 1e-3 * noise, y)
    assert fitted(parked, partners).dropped_pairs.sum() <= 3
    with pytest.raises(jg.SolveError, match="No point has a partner"):
        fitted(y, 0 * partners - 1)
    unrelated = jg.Matching(x, noise, partners)
    found = jg.fit(jg.GatedCost(jg.DiagonalCost([1, 1]), 1), unrelated, throw=False)
    assert not found.held_out.beats_chance


@pytest.mark.thorough
def test_the_hinge_fit_is_the_same_under_jit():
    seen = stacked(groups(0.5))
    eager = jg.fit(model(np.zeros(3), 0), seen)
    traced = jax.jit(lambda seen: jg.fit(model(np.zeros(3), 0), seen))(seen)
    assert traced.loss == pytest.approx(float(eager.loss), rel=5e-3)
    np.testing.assert_array_equal(traced.dropped_pairs, eager.dropped_pairs)


@pytest.mark.thorough
def test_a_metric_is_learned_in_any_units():
    matrix, units = np.array([[2, 1], [1, 1.0]]), np.array([1e3, 1e-2])

    def price(x, y):
        return np.einsum("ijk,kl,ijl->ij", x[:, None] - y, matrix / 2, x[:, None] - y)

    seen = stacked((x * units, y * units, partners) for x, y, partners in groups(0, price))
    found = jg.fit(jg.GatedCost(jg.MahalanobisCost(np.eye(2)), 1), seen)
    np.testing.assert_array_equal(predicted(found.cost, seen), seen.partners)
    assert not found.unidentified.any()


@pytest.mark.thorough
def test_the_entropic_fit_predicts_the_observed_number_of_pairs():
    seen = stacked(groups(1.0))
    found = jg.fit(jg.GatedCost(jg.MahalanobisCost(np.eye(2)), 1), seen, 1.0)
    plans = jg.predict(found.cost, seen.x, seen.y, a=seen.x_mask, b=seen.y_mask, epsilon=1.0)
    assert float(plans.sum()) == pytest.approx(int((seen.partners >= 0).sum()), rel=1e-3)


@pytest.mark.parametrize(
    ("partners", "options", "message"),
    [
        ([1, 1], {}, r"partners\[0\]` is 1, and so is a later"),
        ([0, 3], {}, r"partners\[1\]` is 3, but must be a real row"),
        ([-2, 0], {}, "is -2, but must"),
        ([0, 2**32 + 1], {}, "must be a real row"),
        ([0, 1], {"y_mask": [1, 0, 1]}, "must be a real row"),
        ([0, 1], {"allowed": 1 - np.eye(2, 3)}, "`allowed` is False"),
        ([0], {}, "disagree on the rows"),
        ([0, np.nan], {}, "must hold integers"),
    ],
)
def test_bad_partners_are_refused(partners, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jg.Matching([0, 1], [0, 1, 2], partners, **options)


@pytest.mark.thorough
def test_traced_partners_get_a_status_and_forbidden_pairs_may_cost_anything():
    def gap(gate, partners):
        seen = jg.Matching([0, 4], [0, 1, 5], partners, allowed=1 - np.eye(2, 3))
        cost = jg.GatedCost(lambda x, y: gate * jnp.log(abs(x - y).sum()), gate)
        return jg.transport_gap(cost, seen, throw=False)

    partners = jnp.array([[1, -1], [2, 2]])
    gaps, slopes = jax.jit(jax.vmap(jax.value_and_grad(gap), (None, 0)))(1.0, partners)
    assert (gaps[0], slopes[0]) == pytest.approx((0.2, 0.2)) and np.isnan(gaps[1])


def test_bad_models_and_groups_are_refused():
    seen = jg.Matching([0, 1], [0], [0, -1])
    for call, message in [
        (lambda: jg.fit(jg.DiagonalCost([1]), seen), "wrap the model as `GatedCost"),
        (lambda: model(gate=[1, 2]), "must be one number"),
        (lambda: model(gate=np.inf), "`gate` is inf"),
        (lambda: jg.GatedCost(model(), 1), "has a gate already"),
        (lambda: jg.Matching.stack([]), "one or more"),
        (lambda: jg.Matching.stack([seen, jg.Matching(np.eye(2), [], [-1, -1])]), "dimensions"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_the_gate_is_stored_with_any_cost():
    for cost, given in [
        (jg.MahalanobisCost(np.eye(2)), {}),
        (jg.LinearCost(THETA, features, names="abc"), {"features": features}),
        (jnp.vdot, {"like": jnp.vdot}),
    ]:
        jg.save(file := io.BytesIO(), gated := jg.GatedCost(cost, 2.5))
        loaded = jg.load(io.BytesIO(file.getvalue()), **given)
        assert eqx.tree_equal(loaded, gated) and loaded.gate == 2.5
