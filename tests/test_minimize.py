import itertools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import linprog

import jaxgap as jg


def absolute_error(theta, data):
    features, targets = data
    return jnp.abs(features @ theta - targets).mean()


def squared_error(theta, data):
    features, targets = data
    return ((features @ theta - targets) ** 2).mean()


def regression(seed, spread=0):
    rng = np.random.default_rng(seed)
    units = np.logspace(0, spread, 12)
    features = rng.normal(size=(120, 12))
    return features * units, features @ rng.normal(size=12) + rng.normal(size=120)


def least_absolute_error(features, targets, bounds=(None, None), total=None):
    count, size = features.shape
    rows, right = np.hstack([features, np.eye(count), -np.eye(count)]), targets
    if total is not None:
        rows, right = np.vstack([rows, np.arange(rows.shape[1]) < size]), np.append(right, total)
    costs = np.r_[np.zeros(size), np.full(2 * count, 1 / count)]
    return linprog(
        costs, A_eq=rows, b_eq=right, bounds=[bounds] * size + [(0, None)] * 2 * count
    ).fun


def test_reaches_the_linear_programmes_minimum_in_any_units(dtype):
    for seed, spread in enumerate([0, 0, 2, 4, -4]):
        data = regression(seed, spread)
        found = jg.minimize(absolute_error, np.zeros(12), data)
        np.testing.assert_allclose(found.loss, least_absolute_error(*data), rtol=3e-5)
        np.testing.assert_allclose(absolute_error(found.params, data), found.loss, rtol=1e-5)
        assert found.history.shape == (int(found.steps),)


@pytest.mark.parametrize(
    ("project", "constraint"),
    [
        (optax.projections.projection_non_negative, {"bounds": (0, None)}),
        (optax.projections.projection_simplex, {"bounds": (0, None), "total": 1}),
    ],
)
def test_reaches_the_constrained_minimum_from_outside(project, constraint):
    for seed in range(4):
        data = regression(seed)
        found = jg.minimize(absolute_error, -np.arange(12), data, project=project)
        np.testing.assert_allclose(found.loss, least_absolute_error(*data, **constraint), rtol=1e-4)
        assert found.params.min() >= 0


def test_any_start_and_scale_of_loss():
    def loss(x, scale):
        return scale * (jnp.abs(x - 3).sum() + 1)

    far = [(start, 1) for start in np.geomspace(1e4, 1e8, 40)]
    for start, scale in [(0, 1), (1e-9, 1), (3, 1), (1, 1e-12), (1, 1e12), *far]:
        found = jg.minimize(loss, [start, start], float(scale))
        np.testing.assert_allclose(found.params, 3, rtol=1e-4)


def test_rosenbrock_in_a_dictionary():
    def loss(p):
        return 100 * (p["y"] - p["x"] ** 2) ** 2 + (1 - p["x"]) ** 2

    found = jg.minimize(loss, {"x": -1.2, "y": 1})
    np.testing.assert_allclose([found.params["x"], found.params["y"]], 1, atol=1e-4)


def test_backs_away_from_where_the_loss_is_undefined():
    found = jg.minimize(lambda x: 1000 * x - jnp.log(x), 5.0)
    np.testing.assert_allclose(found.params, 1e-3, rtol=1e-3)


def test_a_norm_may_be_minimised_to_zero():
    found = jg.minimize(lambda x: jnp.abs(x).sum(), [1.0, -2.0])
    np.testing.assert_allclose(found.params, 0, atol=1e-6)


@pytest.mark.parametrize(
    "options", [{"optimizer": optax.adam(0.1)}, {"optimizer": optax.lbfgs()}, {"batch_size": 32}]
)
def test_optax_and_minibatches_stop_at_the_least_squares_answer(options):
    data = regression(0)
    found = jg.minimize(squared_error, np.full(12, 30), data, **options)
    np.testing.assert_allclose(found.params, np.linalg.lstsq(*data)[0], atol=0.02)


def test_steps_too_short_to_matter_are_not_convergence():
    for rate in (1e-6, 1e-12):
        options = {"optimizer": optax.sgd(rate), "max_steps": 2000, "throw": False}
        found = jg.minimize(squared_error, np.ones(12), regression(0), **options)
        assert found.status == jg.Status.NOT_CONVERGED and np.isnan(found.loss)


def test_key_and_state_reach_the_loss_and_a_module_keeps_its_other_leaves():
    def loss(model, key, state):
        x = jax.random.normal(key, (16, 1))
        return jnp.mean((jax.vmap(model)(x) - 2 * x - 1) ** 2), state + 1

    model = eqx.nn.MLP(1, 1, 0, 0, key=jax.random.key(0))
    found = jg.minimize(loss, model, key=jax.random.key(1), state=0)
    np.testing.assert_allclose(found.params(jnp.ones(1)), 3, atol=0.01)
    assert found.state == found.steps


def test_each_problem_of_a_batch_has_its_own_status_and_nothing_retraces():
    @jax.jit
    @jax.vmap
    @chex.assert_max_traces(1)
    def solve(slope):
        return jg.minimize(lambda x: jnp.abs(x - 1) + slope * x, 5.0, max_steps=300, throw=False)

    solve(jnp.zeros(3))
    found = solve(jnp.array([0.5, 2.0, np.nan]))
    assert found.status.tolist() == [jg.Status.OK, jg.Status.UNBOUNDED, jg.Status.INVALID_INPUT]
    np.testing.assert_allclose(found.loss, [0.5, np.nan, np.nan], rtol=1e-5)


def test_failures_name_their_cause():
    data = regression(0)
    with pytest.raises(jg.SolveError, match="not converged after 3 steps"):
        jg.minimize(squared_error, np.ones(12), data, max_steps=3)
    with pytest.raises(jg.SolveError, match="step size"):
        jg.minimize(squared_error, np.ones(12), data, optimizer=optax.sgd(100.0))
    with pytest.raises(ValueError, match="scalar"):
        jg.minimize(lambda x: x, [1.0, 2.0])
    with pytest.raises(ValueError, match="one leading axis"):
        jg.minimize(squared_error, np.ones(12), (data[0], data[1][:5]), batch_size=2)
    with pytest.raises(TypeError, match="must be like"):
        jg.minimize(squared_error, np.ones(12), data, optimizer=optax.adam)


def test_optax_reaches_the_minimum_on_a_simplex():
    data, project = regression(1), optax.projections.projection_simplex
    found = jg.minimize(
        absolute_error, np.ones(12), data, project=project, optimizer=optax.adam(0.03)
    )
    np.testing.assert_allclose(found.loss, least_absolute_error(*data, (0, None), 1), rtol=1e-3)


def test_only_a_long_run_shows_a_bar(capsys, monkeypatch):
    jg.minimize(absolute_error, np.zeros(12), regression(0))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("tqdm.std.time", itertools.count(step=10).__next__)
    jg.minimize(absolute_error, np.zeros(12), regression(0))
    assert "loss=" in capsys.readouterr().err


def test_what_a_loop_finds_refuses_derivatives():
    def least(centre):
        return jg.minimize(lambda x: (x - centre) ** 2, 0.0).params

    def fitted(weight):
        return jg.fit(jg.DiagonalCost([1]), jg.Pairs([0, weight], [0, 1])).loss

    def traced(weight):
        ends = jg.DiagonalCost([weight]), jg.DiagonalCost([1])
        return jg.gap_curve(*ends, jg.Pairs([0, 1], [0, 1])).error

    for function in (least, fitted, traced):
        for derivative in (jax.grad, jax.jacfwd):
            with pytest.raises(RuntimeError, match="no derivative"):
                jax.eval_shape(derivative(function), 1.0)
