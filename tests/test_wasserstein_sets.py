"""The three forms of Wasserstein ball, against HiGHS and worked answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linprog

import jaxgap as jg

Ball = jg.WassersteinAmbiguitySet
INF = np.inf


def line(*points):
    return np.abs(np.subtract.outer(points, points))


def program(p, cost, loss, radius):
    """`loss` has a row for each source, or one for all."""
    (n, m), allowed = cost.shape, np.isfinite(cost).ravel()
    gains, rows = np.broadcast_to(loss, (n, m)).ravel(), np.kron(np.eye(n), np.ones(m))
    found = linprog(
        -gains[allowed], [cost.ravel()[allowed]], [radius], rows[:, allowed], p / p.sum()
    )
    return -found.fun


def dual(p, cost, loss, radius, price):
    """An upper bound for any price, and so a certificate."""
    return price * radius + p @ (loss - price * cost).max(axis=1) / p.sum()


@pytest.mark.parametrize(
    ("p", "cost", "loss", "radius", "value", "q"),
    [
        ([2, 1, 1], [[0, 1, INF], [1, 0, 1], [INF, 1, 0]], [0, 1, 3], 0.4, 1.65, [0.35, 0.15, 0.5]),
        ([2, 1, 1], [[0, 1, 1e6], [1, 0, 1], [1e6, 1, 0]], [0, 1, 3], 0.1, 1.2, [0.5, 0.15, 0.35]),
        ([1, 1], line(0, 1), [1e6, 1e6 + 1], 0.25, 1e6 + 0.75, [0.25, 0.75]),
        (None, line(0, 1e-9, 1, 2), [0, 1, 2, 2.5], 0.6, 2.175, [0, 0, 0.65, 0.35]),
        ([1, 1], [[1, 2], [2, 1]], [0, 1], 1.25, 0.75, [0.25, 0.75]),
        ([1, 1], [[0, 1, 2], [1, 0, 1]], [0, 1, 3], 0.25, 1, [0.5, 0.25, 0.25]),
        ([1, 1], np.zeros((2, 2)), [0, 1], 0, 1, [0, 1]),
        ([1, 1], line(0, 1), [0, 1], INF, 1, [0, 1]),
        ([1, 3], line(0, 1), [2, 2], 1, 2, [0.25, 0.75]),
        ([1, 0], [[0, 1], [np.nan, INF]], [0, 1], 0.5, 0.5, [0.5, 0.5]),
    ],
)
def test_known_answers(p, cost, loss, radius, value, q):
    worst = Ball(p, cost, radius).worst_case(loss)
    np.testing.assert_allclose(worst.value, value, rtol=1e-6)
    np.testing.assert_allclose(worst.distribution, q, atol=1e-6)


def test_known_gradients():
    gradient = jax.jit(jax.grad(lambda ball: ball.worst_case_expectation([0, 1])))
    slopes = gradient(Ball([0.5, 0.5], line(0, 1), 0.25))
    assert slopes.radius == 1 and slopes.nominal[1] - slopes.nominal[0] == 1
    np.testing.assert_allclose(slopes.cost, [[-0.25, -0.25], [0, -0.5]])
    assert gradient(Ball([0.5, 0.5], line(0, 4), 0)).radius == 0.25


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        ([[1, 2], [2, 1]], "cheapest moves cost 1, which is the least feasible radius"),
        ([[INF, INF], [2, 0]], "every move forbidden"),
        ([[0, np.nan], [2, 0]], "`cost` holds NaN"),
        ([[0, -INF], [2, 0]], "`cost` holds NaN"),
        ([[0, 1, 2]] * 2, r"`loss` has shape \(2,\) and `cost` has shape \(2, 3\)"),
        ([[0, 1]] * 3, r"`cost` has shape \(3, 2\) and `nominal` has shape \(2,\)"),
    ],
)
def test_bad_input_names_its_cause(cost, message):
    with pytest.raises(ValueError, match=message):
        Ball([1, 1], cost, 0.5).worst_case([0, 1])


@pytest.mark.parametrize("candidates", [False, True])
def test_agrees_with_a_linear_program(dtype, candidates):
    rng, (count, n, m) = np.random.default_rng(0), (48, 7, 9)
    tied = np.arange(count)[:, None, None] % 2 == 0
    cost = np.where(tied, rng.integers(0, 4, (count, n, m)), rng.random((count, n, m)) ** 3)
    cost[:, :, 1:][rng.random((count, n, m - 1)) < 0.3] = INF
    loss = rng.normal(size=(count, n if candidates else 1, m))
    cost, loss = cost.astype(dtype), np.where(tied, np.round(2 * loss), loss).astype(dtype)
    p = rng.integers(0, 4, (count, n)) + np.eye(n)[0]
    least = (p * cost.min(axis=2)).sum(axis=1) / p.sum(axis=1)
    radius = (least + 10 ** rng.uniform(-4, 0.5, count)).astype(dtype)
    if candidates:
        ball = Ball.from_candidates(p, cost, radius)
        worst = ball.worst_case(np.where(cost == INF, np.nan, loss))
    else:
        ball = Ball(p, cost, radius)
        worst = ball.worst_case(loss[:, 0])

    expected = list(map(program, p, cost.astype(float), loss, radius))
    tolerance = 1e-5 if dtype == "float32" else 1e-9
    np.testing.assert_allclose(worst.value, expected, atol=tolerance)
    first, second = np.moveaxis(np.eye(m)[np.asarray(worst.plan.columns)], 2, 0)
    weight = np.asarray(worst.plan.weight)[..., None]
    plan = (p / p.sum(axis=1, keepdims=True))[..., None] * (weight * first + (1 - weight) * second)
    np.testing.assert_allclose(worst.distribution, plan if candidates else plan.sum(1), atol=1e-6)
    np.testing.assert_allclose((plan * loss).sum(axis=(1, 2)), expected, atol=tolerance)
    assert ((plan * np.where(plan > 0, cost, 0)).sum(axis=(1, 2)) <= radius + 1e-6).all()
    assert dtype == "float64" or ball.contains(worst.distribution).all()


@pytest.mark.parametrize("from_points", [False, True])
@pytest.mark.thorough
def test_large_problems_meet_their_dual_bound(from_points):
    rng = np.random.default_rng(1)
    x, y = (1000 + rng.normal(size=(size, 2)).astype("float32") for size in (701, 613))
    cost = ((x[:, None].astype(float) - y) ** 2).sum(axis=2) / 2
    p, loss, radii = rng.random(701), rng.normal(size=613), np.array([0.02, 0.1, 1, 100])
    if from_points:
        ball = Ball.from_points(p, x, jg.DiagonalCost([1, 1]), radii, y)
    else:
        ball = Ball(p, cost, radii)
    worst = jax.tree.map(np.asarray, ball.worst_case(loss))
    bounds = [dual(p, cost, loss, *pair) for pair in zip(radii, worst.multiplier, strict=True)]
    np.testing.assert_allclose(worst.value, bounds, atol=3e-6)
    np.testing.assert_allclose(worst.distribution @ loss, bounds, atol=3e-6)
    paid, weight = cost[np.arange(701)[:, None], worst.plan.columns], worst.plan.weight
    assert (
        (weight * paid[..., 0] + (1 - weight) * paid[..., 1]) @ p / p.sum() < radii + 1e-6
    ).all()


def test_points_never_hold_their_matrix():
    def value(metric, points, loss):
        return Ball.from_points(None, points, metric, 0.1).worst_case_expectation(loss)

    n = 50_000
    arguments = jg.MahalanobisCost(np.eye(2)), jnp.zeros((n, 2)), jnp.zeros(n)
    compiled = jax.jit(jax.grad(value, (0, 1, 2))).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1000 * n
    with pytest.raises(ValueError, match="needs their cost matrix"):
        Ball.from_points(None, arguments[1], arguments[0], 0.1).contains(jnp.ones(n))


def test_gradient_and_hessian_match_finite_differences(x64):
    def value(x):
        nominal, loss, points, metric, radius = jnp.split(x, [5, 10, 20, 22])
        ball = Ball.from_points(nominal, points.reshape(5, 2), jg.DiagonalCost(metric), radius[0])
        return ball.worst_case_expectation(loss) ** 2

    @jax.jit
    def derivatives(x):
        gradient, tangent = jax.linearize(jax.value_and_grad(value), x)
        return *gradient, jax.vmap(tangent)(jnp.eye(23))[1]

    x = np.r_[np.random.default_rng(2).random(22) + 0.1, 0.02]
    _, gradient, hessian = derivatives(x)
    assert gradient[-1] > 0
    for i, step in enumerate(1e-6 * np.eye(23)):
        up, down = derivatives(x + step), derivatives(x - step)
        np.testing.assert_allclose(gradient[i], (up[0] - down[0]) / 2e-6, atol=1e-7, rtol=1e-6)
        np.testing.assert_allclose(hessian[i], (up[1] - down[1]) / 2e-6, atol=1e-6, rtol=1e-6)
    for i in range(5):  # A point without mass has a one-sided slope.
        y = np.where(np.arange(23) == i, 0, x)
        (here, gradient, _), there = derivatives(y), derivatives(y + 1e-8 * np.eye(23)[i])[0]
        np.testing.assert_allclose(gradient[i], (there - here) / 1e-8, atol=1e-5)


def test_a_norm_has_finite_gradients_where_mass_stays_put():
    def value(points):
        ball = Ball.from_points(None, points, lambda x, y: jnp.linalg.norm(x - y), 1)
        return ball.worst_case_expectation([0, 25])

    # The value is 12.5 + 25 / distance.
    gradient = jax.jit(jax.grad(value))(jnp.array([[0.0, 0], [3, 4]]))
    np.testing.assert_allclose(gradient, [[0.6, 0.8], [-0.6, -0.8]], rtol=1e-6)


@pytest.mark.thorough
def test_contains_is_exact():
    cost = np.array([line(0, 100), line(0, 0.1), line(0, 0.1), [[0, INF], [INF, 0]]])
    ball = Ball([0.5, 0.5], cost, [1, 0.015, 0.025, INF])
    np.testing.assert_allclose(ball.divergence([0.25, 0.75]), [25, 0.025, 0.025, INF], rtol=1e-6)
    assert ball.contains([0.25, 0.75]).tolist() == [False, False, True, False]


def entropic_cost(cost, a, b, epsilon):
    kernel, v = np.exp(-cost / epsilon), np.ones(len(b))
    for _ in range(200):
        u = 1 / (kernel @ (b * v))
        v = 1 / (kernel.T @ (a * u))
    return epsilon * (a @ np.log(u) + b @ np.log(v))


def test_sinkhorn_divergence_and_its_gradient(x64):
    rng = np.random.default_rng(3)
    x, (p, q) = rng.random((5, 2)), rng.dirichlet(np.ones(5), 2)
    ball, cost = Ball.from_points(p, x, jg.DiagonalCost([2, 2]), 1), ((x[:, None] - x) ** 2).sum(2)
    ours = jax.jit(jax.value_and_grad(lambda q: ball.divergence(q, epsilon=0.5)))
    theirs = np.array([entropic_cost(cost, *sides, 0.5) for sides in ((p, q), (p, p), (q, q))])
    theirs = theirs @ [1, -0.5, -0.5]
    value, gradient = ours(q)
    np.testing.assert_allclose(value, theirs, rtol=1e-7)
    np.testing.assert_allclose(ours(p)[0], 0, atol=1e-12)
    step = 1e-6 * (p - q)
    np.testing.assert_allclose(
        ours(q + step)[0] - ours(q - step)[0], 2 * gradient @ step, rtol=1e-5
    )
