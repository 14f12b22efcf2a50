"""The continuous adversary, against closed forms and against its dual on a fine grid."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from scipy.optimize import linprog, minimize_scalar

import jaxgap as jg

RNG = np.random.default_rng(0)
X, THETA, NOISE = RNG.normal(size=(40, 3)), np.array([1.0, -2, 0.5]), RNG.normal(size=40)
Y, SIZE = X @ THETA + NOISE, np.linalg.norm(THETA)


def squared(theta, x, y):
    return (x @ theta - y) ** 2


def hinge(theta, x, y):
    return jnp.maximum(1 - y * (x @ theta), 0)


def logistic(theta, x, y):
    return jnp.log(1 + jnp.exp(-y * (x @ theta)))  # It overflows far away.


@cache
def norm(order):
    return lambda x, y: jnp.linalg.norm(x - y, order)


def worst(loss, theta, *data, **options):
    return jg.worst_case_nearby(jax.tree_util.Partial(loss, theta), *data, **options)


def test_least_squares_has_its_closed_form_and_a_distribution_in_the_ball():
    for y, radius in (Y, 0.3), (Y, 1e-5), (Y, 1e8), (Y, 0), (X @ THETA, 0.3):
        found = worst(squared, THETA, X, y, radius=radius)
        root = np.mean(squared(THETA, X, y)) ** 0.5 + radius**0.5 * SIZE
        assert found.value == pytest.approx(root**2, rel=1e-4)
        assert found.multiplier == pytest.approx(
            radius**-0.5 * root * SIZE if radius else np.inf, 0.02
        )
        points, q = np.float64(found.points), np.float64(found.distribution)
        np.testing.assert_allclose(q.sum(axis=1), 1 / 40, rtol=1e-6)
        assert np.sum(q * squared(THETA, points, y[:, None])) == pytest.approx(
            float(found.value), 1e-5
        )
        assert np.sum(q * ((points - np.float32(X)[:, None]) ** 2).sum(-1)) <= radius * (1 + 1e-5)
    assert worst(squared, 0 * THETA, X, Y, radius=0.3).value == pytest.approx(np.mean(Y**2))
    for x, y, radius, words in [
        (X, Y, -1, "`radius` is -1"),
        (X * [1, 1, np.nan], Y, 1, "`x` must be finite"),
        (X, Y * np.inf, 1, "`loss` must be finite"),
        (X, Y, np.inf, "still growing"),
    ]:
        with pytest.raises(jg.SolveError, match=words):
            worst(squared, THETA, x, y, radius=radius)
    with pytest.raises(ValueError, match="40 samples"):
        worst(squared, THETA, X, Y[1:], radius=1)
    with pytest.raises(ValueError, match="one number a sample"):
        worst(squared, THETA, X, X, radius=1)
    with pytest.raises(ValueError, match="does not broadcast"):
        worst(squared, THETA, X, Y, radius=1, bounds=([0, 0], None))


@pytest.mark.thorough
@pytest.mark.parametrize(("loss", "order", "dual"), [(logistic, 2, 2), (hinge, np.inf, 1)])
def test_a_lipschitz_loss_gains_its_constant_times_the_radius(loss, order, dual):
    labels, radii = np.sign(Y), np.array([0, 0.01, 0.3, 5])
    # On the second set of points the hinge is flat.
    for x in X, X + 3 * labels[:, None] * THETA * (loss is hinge):
        found = worst(loss, THETA, x, labels, radius=radii, cost=norm(order))
        gain = found.value - loss(THETA, x, labels).mean()
        np.testing.assert_allclose(gain, radii * np.linalg.norm(THETA, dual), rtol=0.01, atol=1e-6)


@pytest.mark.thorough
def test_a_value_that_grows_without_end_has_not_converged():
    def power(exponent, x):
        return jnp.where(exponent > 0, jnp.abs(x) ** exponent, jnp.exp(x))

    def status(exponent):
        return worst(power, exponent, NOISE, radius=0.1, throw=False).status

    statuses = jax.vmap(status)(jnp.array([1, 2, 2.2, 3, 0]))
    assert statuses.tolist() == [0, 0, *[jg.Status.NOT_CONVERGED] * 3]


@pytest.mark.thorough
def test_a_pole_has_not_converged_and_a_steep_finite_loss_has():
    kinds = [
        lambda x: -jnp.log(x),
        lambda x: 1 / x,
        lambda x: (x - 0.3) ** -2,
        lambda x: -jnp.sqrt(x),
        lambda x: -jnp.log(jnp.maximum(x, 1e-8)),
        lambda x: 1 / ((x - 0.3) ** 2 + 1e-6),
    ]

    def loss(kind, x):
        return jax.lax.switch(kind, kinds, x)

    for x in np.random.default_rng(0).uniform(0.5, 2, (5, 40)):
        found = [worst(loss, kind, x, radius=[0.1, 3], throw=False) for kind in jnp.arange(6)]
        assert [each.status.tolist() for each in found] == [[3, 3]] * 3 + [[0, 0]] * 3
        # The greater radius carries every sample to the top.
        tops = [each.value[1] for each in found[3:]]
        np.testing.assert_allclose(tops, [0, np.log(1e8), 1e6], rtol=0.01, atol=0.01)


@pytest.mark.thorough
def test_losses_with_kinks_and_peaks_meet_the_dual_on_a_grid():
    def loss(mix, x):
        return mix @ jnp.stack([jnp.maximum(3 * x, -x), jnp.logaddexp(0, -4 * x), -((x - 1) ** 2)])

    x, grid = NOISE.round(1), np.linspace(-6, 6, 6001)
    for mix in np.eye(3):
        values = np.float64(loss(mix, grid))
        for radius in 0.003, 0.3, 3, 1e12:

            def dual(log, values=values, radius=radius):
                surplus = values - np.exp(log) * (grid - x[:, None]) ** 2
                return np.exp(log) * radius + surplus.max(axis=1).mean()

            best = minimize_scalar(dual, bounds=(-50, 5), options={"xatol": 1e-6}).fun
            found = worst(loss, mix, x, radius=radius, bounds=(-6, 6)).value
            assert abs(best - found) < 0.005 * (best - loss(mix, x).mean())
    with pytest.raises(jg.SolveError, match="within `bounds`"):
        worst(loss, mix, x, radius=1.0, bounds=(0, 6))


@pytest.mark.thorough
def test_a_box_under_the_one_norm_is_a_linear_program():
    def loss(slopes, x, own):
        return (slopes * own) @ x

    x, own, radii = RNG.random((40, 3)), RNG.normal(size=(40, 3)), np.array([0.1, 0.7, 1.2, 9])
    found = worst(loss, THETA, x, own, radius=radii, cost=norm(1), bounds=(0, 1))
    slopes = (THETA * own).ravel()
    room = np.c_[np.zeros(120), np.where(slopes > 0, 1 - x.ravel(), x.ravel())]
    gains = [-linprog(-np.abs(slopes), np.ones((1, 120)), [40 * r], bounds=room).fun for r in radii]
    np.testing.assert_allclose(40 * found.value - slopes @ x.ravel(), gains, rtol=0.01)


@pytest.mark.thorough
def test_gradients_in_every_argument_and_no_second_derivative(x64):
    def found(theta, x, y, radius, root, weights):
        cost = jg.MahalanobisCost(2 * root @ root.T)
        loss = partial(squared, theta)
        return jg.worst_case_nearby(loss, x, y, radius=radius, cost=cost, weights=weights).value

    def exact(theta, x, y, radius, root, weights):
        error = weights @ squared(theta, x, y) / weights.sum()
        return (error**0.5 + radius**0.5 * jnp.linalg.norm(jnp.linalg.solve(root, theta))) ** 2

    point = THETA, X, Y, 0.3, np.array([[3, 0, 0], [2, 0.5, 0], [1, 1, 0.1]]), 1 + RNG.random(40)
    slopes = [jax.jit(jax.grad(each, range(6)))(*point) for each in (found, exact)]
    for ours, theirs in zip(*slopes, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.02 * np.abs(theirs).max())
    with pytest.raises(TypeError, match="how the optimum moves"):
        jax.hessian(found)(*point)


@pytest.mark.thorough
def test_pytrees_padding_and_bounds_that_move():
    def loss(x, scale):
        return scale * (x["image"].sum() - 2 * x["level"])

    def value(top):
        x = {"image": [[[0, 1]], [[1, 0]], [[np.nan, 9]]], "level": pd.Series([5, 6, 7])}
        bounds = {"image": 0, "level": [5, 6, 7]}, {"image": top, "level": None}
        found = jg.worst_case_nearby(
            loss, x, [1, 1, 1], radius=99, bounds=bounds, weights=[1, 1, 0]
        )
        return found.value, found.points

    (found, points), slope = jax.value_and_grad(value, has_aux=True)(2.0)
    assert (found, slope) == (4 - 11, 2) and points["image"].shape == (3, 2, 1, 2)


@pytest.mark.thorough
def test_data_frames_go_by_name_and_timestamps_keep_their_digits():
    table = pd.DataFrame({"time": 1_700_000_000 + np.arange(40), "size": X[:, 0]})
    table.index += 100
    cost = jg.DiagonalCost(pd.Series({"size": 2.0, "time": 8.0}))
    target = (table.time + NOISE)[::-1]
    found = worst(squared, np.array([1.0, 0]), table, target, radius=0.5, cost=cost)
    assert found.value == pytest.approx((np.mean(NOISE**2) ** 0.5 + 0.5**0.5 / 2) ** 2, rel=1e-3)


@pytest.mark.thorough
@pytest.mark.accelerator
def test_nested_vmap_in_shard_map():
    def value(theta, radius):
        return worst(squared, theta, X, Y, radius=radius, throw=False).value

    mesh, radii = jax.make_mesh((2,), ("batch",), (AxisType.Auto,)), jnp.array([0.1, -1, 2])
    both = jax.vmap(lambda theta: jax.vmap(partial(value, theta))(radii))
    thetas = np.float32([THETA, 2 * THETA])
    found = jax.jit(jax.shard_map(both, mesh=mesh, in_specs=P("batch"), out_specs=P("batch")))(
        thetas
    )
    errors = np.mean(squared(thetas.T, X, Y[:, None]), axis=0)[:, None]
    expected = (errors**0.5 + np.sqrt([0.1, np.nan, 2]) * SIZE * np.array([[1], [2]])) ** 2
    np.testing.assert_allclose(found, expected, rtol=1e-3)


@pytest.mark.thorough
def test_long_samples_are_moved_one_candidate_at_a_time():
    x, theta = RNG.normal(size=(120, 1100)), RNG.normal(size=1100) / 30
    found = worst(hinge, theta, x, np.ones(120), radius=0.3, cost=norm(2))
    gain = found.value - hinge(theta, x, 1).mean()
    assert gain == pytest.approx(0.3 * np.linalg.norm(theta), rel=1e-3)
