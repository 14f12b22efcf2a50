"""Groups across minibatches, and the choice of a radius."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import jaxgap as jg
from benchmarks.coverage import coverage

BALL, WORST = jg.KLAmbiguitySet(None, 0.2), jg.CVaRAmbiguitySet(None, 1 / 3)
GROUPS = np.array([0, 1, 2, 0, 1, 0])
LOSSES = np.array([1.0, 4, 2, 3, 6, 2], "float32")


def test_absent_groups_keep_their_means_and_bad_steps_change_nothing():
    def step(losses, groups, state, weights=(1,) * 6, **options):
        return jg.worst_case_groups(WORST, losses, groups, state, weights=weights, **options)

    value, state = step(LOSSES, [0, 1, 0, 0, 1, 0], jg.GroupLosses(3, memory=2))
    assert value == 5 and state.means.tolist() == [2, 5, 3.5]
    value, state = step(
        pl.Series([5, 9, None, 5, 0, 0]), [0, 2, -1, 0, 7, 0], state, [1, 1, 0, 1, 0, 0]
    )
    assert value == 9 and state.means.tolist() == [3.5, 5, 9]
    assert state.distribution.tolist() == [0, 0, 1]
    assert step(LOSSES, GROUPS, state, [0] * 6)[0] == 9
    _, late = step(np.float64(LOSSES) + 2**40, GROUPS, jg.GroupLosses(3, memory=1))
    assert late.distribution.tolist() == [0, 1, 0]
    assert step(LOSSES, GROUPS, late)[1].means.tolist() == [2, 5, 2]
    for losses, groups, weights, words in [
        (LOSSES, GROUPS + 1, [1] * 6, "from 0 to 2"),
        (LOSSES, GROUPS - 1, [1] * 6, "from 0 to 2"),
        (LOSSES, GROUPS + 2**32, [1] * 6, "from 0 to 2"),
        (LOSSES, GROUPS / 2, [1] * 6, "whole numbers"),
        (LOSSES * [1, 1, np.nan, 1, 1, 1], GROUPS, [1] * 6, "`losses` must be finite"),
        (LOSSES, GROUPS, [-1] * 6, "`weights` must"),
    ]:
        with pytest.raises(jg.SolveError, match=words):
            step(losses, groups, state, weights)
        value, after = step(losses, groups, state, weights, throw=False)
        assert np.isnan(value) and after.status == 1 and (after.means == state.means).all()
    with pytest.raises(ValueError, match="one entry for each sample"):
        step(LOSSES[:, None], GROUPS, state)
    with pytest.raises(ValueError, match="state's 3 groups"):
        jg.worst_case_groups(jg.KLAmbiguitySet([1, 1], 0.1), LOSSES, GROUPS, state)
    with pytest.raises(ValueError, match="vmap"):
        jg.worst_case_groups(jg.KLAmbiguitySet(None, [0.1, 1]), LOSSES, GROUPS, state)
    with pytest.raises(ValueError, match="`weights`"):
        step(LOSSES, GROUPS, state, [1e-60] * 6)


def test_groups_are_codes_and_names_are_never_matched_to_them_by_guess():
    names, state = pd.Series(list("cbccba")), jg.GroupLosses(jnp.max(GROUPS) + 1)
    codes = names.astype("category").cat.codes
    for groups in names, list(names), names.astype("category"):
        with pytest.raises((TypeError, ValueError), match="codes from 0"):
            jg.worst_case_groups(BALL, LOSSES, groups, state)

    def value(counts):
        return jg.worst_case_groups(jg.CVaRAmbiguitySet(counts, 1), LOSSES, codes, state)[0]

    for counts in names.value_counts(), (codes + 1).value_counts():
        with pytest.raises(ValueError, match="which has which code"):
            value(counts)
        assert value(counts.sort_index()) == pytest.approx(LOSSES.mean())


@pytest.mark.thorough
def test_one_whole_batch_is_the_set_on_the_means_to_second_order(x64):
    members = np.eye(3)[GROUPS]

    def direct(x):
        means = (x[:6] * x[6:12]) @ members / (x[6:12] @ members)
        return jg.KLAmbiguitySet(None, x[12]).worst_case_expectation(means)

    def running(x):
        ball, state = jg.KLAmbiguitySet(None, x[12]), jg.GroupLosses(3, memory=1)
        return jg.worst_case_groups(ball, x[:6], GROUPS, state, weights=x[6:12])[0]

    point = np.r_[np.float64(LOSSES), 1, 2, 3, 1, 1, 2, 0.2]
    found, expected = (jax.jit(jax.hessian(each))(point) for each in (running, direct))
    np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.mark.thorough
def test_gradients_weigh_each_group_by_the_set_however_rarely_it_is_drawn():
    groups = np.random.default_rng(0).choice(3, (6000, 8), p=[0.9, 0.09, 0.01])
    means = jnp.array([0.0, 1.0, 1.5])

    def step(state, groups):
        def risk(means):
            return jg.worst_case_groups(BALL, means[groups] + 2.0**20, groups, state)

        slopes, state = jax.grad(risk, has_aux=True)(means)
        return state, slopes

    state, slopes = jax.lax.scan(step, jg.GroupLosses(3), groups)
    expected = BALL.worst_case(means).distribution
    np.testing.assert_allclose(state.distribution, expected, atol=1e-3)
    np.testing.assert_allclose(slopes[1000:].mean(axis=0), expected, rtol=0.05)


@pytest.mark.thorough
def test_many_groups_and_a_nominal_from_value_counts():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"group": rng.integers(100, size=2000), "loss": rng.normal(size=2000)})
    ball = jg.ChiSquareAmbiguitySet(table.group.value_counts(), 0.5)
    value, state = jg.worst_case_groups(ball, table.loss, table.group, jg.GroupLosses(100))
    means = table.groupby("group").loss.mean()
    plain = jg.ChiSquareAmbiguitySet(np.bincount(table.group), 0.5).worst_case(means.to_numpy())
    assert value == pytest.approx(float(plain.value), rel=1e-5)
    np.testing.assert_allclose(state.distribution, plain.distribution, atol=1e-6)


@pytest.mark.thorough
def test_minimize_carries_the_state_to_the_minimax_point():
    rng = np.random.default_rng(0)
    groups = rng.choice(3, 2000, p=[0.9, 0.08, 0.02])
    x = np.array([0.0, 1, 4])[groups]

    def risk(centre, batch, state):
        return jg.worst_case_groups(
            jg.KLAmbiguitySet(None, 9), (batch[0] - centre) ** 2, batch[1], state
        )

    found = jg.minimize(risk, 0.0, (x, groups), state=jg.GroupLosses(3), batch_size=32)
    assert found.params == pytest.approx(2, abs=0.1)


def test_confidence_radii():
    kl = jg.KLAmbiguitySet.confidence_radius
    levels, degrees = np.array([0.5, 0.95, 1 - 1e-9]), np.array([[1], [4], [999]])
    expected = stats.chi2.ppf(levels, degrees) / 200
    np.testing.assert_allclose(kl(100, levels, degrees=degrees), expected, rtol=1e-4)
    assert jg.ChiSquareAmbiguitySet.confidence_radius(100) == pytest.approx(2 * 0.019207, rel=1e-4)
    hellinger = jg.PhiAmbiguitySet.confidence_radius(100, phi=lambda t: (jnp.sqrt(t) - 1) ** 2)
    assert hellinger == pytest.approx(0.019207 / 2, rel=1e-4)
    band = jg.TotalVariationAmbiguitySet.confidence_radius(100)
    assert band == pytest.approx(stats.kstwobign.ppf(0.95) / 10, rel=1e-4)
    for arguments, words in [((100, 95), "`level` is 95"), ((0,), "`samples` is 0")]:
        with pytest.raises(jg.SolveError, match=words):
            kl(*arguments)
    with pytest.raises(jg.SolveError, match="flat or kinked"):
        jg.PhiAmbiguitySet.confidence_radius(100, phi=lambda t: jnp.abs(t - 1))


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [jg.KLAmbiguitySet, jg.ChiSquareAmbiguitySet])
def test_confidence_radii_cover_the_truth(kind):
    rng = np.random.default_rng(0)
    assert coverage(kind, rng.random((4000, 200)), 0.5, 0.9) == pytest.approx(90, abs=1.5)
    truth = np.array([0.1, 0.2, 0.3, 0.4])
    ball = kind(rng.multinomial(500, truth, 4000), kind.confidence_radius(500, 0.9, degrees=3))
    assert ball.contains(truth).mean() == pytest.approx(0.9, abs=0.015)


def shrunk(radius, data):
    return jnp.where(radius < 0, jnp.nan, data["x"].mean() / (1 + radius))


def error(centre, data):
    return (data["x"] - centre) ** 2


def test_choose_radius_is_cross_validation():
    x, radii = np.random.default_rng(1).normal(0.4, 1, 14), np.array([-1, 0, 0.5, 1, 9])
    found = jg.choose_radius(shrunk, error, radii, {"x": pd.Series(x)}, folds=3, shuffle=False)
    each = np.array(
        [
            ((x[out, None] - np.delete(x, out).mean() / (1 + radii[1:])) ** 2).mean(axis=0)
            for out in np.arange(12).reshape(3, 4)
        ]
    )
    best = each.mean(axis=0).argmin()
    np.testing.assert_allclose(found.losses, [np.nan, *each.mean(axis=0)], rtol=1e-5)
    np.testing.assert_allclose(found.errors[1:], stats.sem(each - each[:, [best]]), atol=1e-6)
    assert found.radius == radii[1 + best]
    assert found.params == pytest.approx(x.mean() / (1 + found.radius))
    with pytest.raises(jg.SolveError, match="No radius"):
        jg.choose_radius(shrunk, error, radii * 0 - 1, {"x": x}, folds=3)
    with pytest.raises(ValueError, match="`folds` must"):
        jg.choose_radius(shrunk, error, radii, {"x": x}, folds=15)


def test_choose_radius_matches_frames_by_label_and_keeps_the_digits_of_timestamps():
    def train(radius, data):
        return jnp.mean(data[0][:, 0] - data[1]) + radius

    def loss(lag, data):
        return (data[0][:, 0] - data[1] - lag) ** 2

    for origin in 0, 1.7e9:
        x = pd.DataFrame({"end": origin + LOSSES.astype(float), "other": 0.0}, list("abcdef"))
        start = x.end[::-1] - 1
        later = x[["other", "end"]], start - 2
        found = jg.choose_radius(train, loss, [0, 2, 3], (x, start), held_out=later)
        assert found.losses.tolist() == [4, 0, 1] and found.params == 3
