"""KL, chi-square, total variation, CVaR and phi balls, against independent solves."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linprog, minimize_scalar
from scipy.special import logsumexp

import jaxgap as jg

KL, CHI, TV, CVAR = (
    jg.KLAmbiguitySet,
    jg.ChiSquareAmbiguitySet,
    jg.TotalVariationAmbiguitySet,
    jg.CVaRAmbiguitySet,
)
LOSS = np.array([0.0, 1, 2, 5])


def kl_dual(p, loss, radius):
    def dual(log_price):
        return np.exp(log_price) * (radius + logsumexp(loss / np.exp(log_price), b=p))

    return minimize_scalar(dual, bounds=(-35, 12), options={"xatol": 1e-11}).fun


def chi_square_dual(p, loss, radius):
    def dual(depth):
        threshold = loss.max() - np.exp(depth)
        return threshold + np.sqrt((1 + radius) * p @ np.maximum(loss - threshold, 0) ** 2)

    return minimize_scalar(dual, bounds=(-35, 12), options={"xatol": 1e-11}).fun


def total_variation_program(p, loss, radius):
    n = len(p)
    budget, balance = [np.r_[np.ones(n), np.zeros(n)]], [np.r_[np.ones(n), -np.ones(n)]]
    bounds = [(0, None)] * n + [(0, mass) for mass in p]
    return p @ loss - linprog(np.r_[-loss, loss], budget, [radius], balance, [0], bounds).fun


def cvar_program(p, loss, tail):
    return -linprog(-loss, A_eq=[np.ones(len(p))], b_eq=[1], bounds=[(0, m / tail) for m in p]).fun


def random_problems(count, n, dtype):
    """Counts with zeros or uneven weights; plain, tied or heavy-tailed losses; any radius."""
    rng = np.random.default_rng(0)
    kind = np.arange(count)[:, None]
    weights = np.where(kind % 2, rng.integers(0, 4, (count, n)), rng.random((count, n)) ** 4 + 1e-4)
    weights[:, 0] += 1
    normal = rng.normal(size=(count, n))
    loss = np.choose(kind % 3, [normal, np.round(normal), np.exp(2 * normal)])
    return (
        weights.astype(dtype),
        loss.astype(dtype),
        (10 ** rng.uniform(-5, 1, count)).astype(dtype),
    )


@pytest.mark.parametrize(
    ("make", "oracle"),
    [(KL, kl_dual), (CHI, chi_square_dual), (TV, total_variation_program), (CVAR, cvar_program)],
)
def test_agrees_with_an_independent_solve_at_any_scale(dtype, make, oracle):
    weights, loss, radius = random_problems(60, 25, dtype)
    ball = make(weights, np.minimum(radius, 1) if make is CVAR else radius)
    scales = np.array([1, 2.0**-90, 2.0**90], dtype)
    worst = ball.worst_case(scales[:, None, None] * loss)
    size = np.asarray(ball.tail if make is CVAR else radius, float)
    p, loss = weights.astype(float), loss.astype(float)
    p /= p.sum(axis=1, keepdims=True)
    seen = [l if make is TV else np.where(m > 0, l, l[0]) for m, l in zip(p, loss, strict=True)]  # noqa: E741
    expected = np.array(list(map(oracle, p, seen, size)))
    q = np.asarray(worst.distribution, float)
    tolerance = (2e-6 if dtype == "float32" else 1e-9) * (1 + (q * abs(loss)).sum(axis=-1))
    np.testing.assert_array_less(abs(worst.value / scales[:, None] - expected), tolerance)
    np.testing.assert_array_less(abs((q * loss).sum(axis=-1) - expected), tolerance)
    np.testing.assert_allclose(q.sum(axis=-1), 1, atol=16 * np.finfo(dtype).eps)
    assert worst.value.dtype == dtype and (q >= 0).all()
    assert ball.contains(worst.distribution).all()


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (KL, [2.868224, 286.8224, 2.0265, 2, 5, 0.719795]),
        (CHI, [2.591608, 259.1608, 2.018708, 2, 5, 0.658114]),
    ],
)
def test_known_answers(make, expected):
    nominal = [[1, 1, 1, 1]] * 5 + [[1, 1, 0, 0]] + [[1, 1, 1, 1]] * 2
    loss = [LOSS, 100 * LOSS, LOSS, LOSS, LOSS, [0, 1, 100, 100], LOSS + 1e6, [7] * 4]
    radius = [0.1, 0.1, 1e-4, 0, np.inf, 0.1, 0.1, 0.1]

    def total(*arrays):
        worst = make(*arrays[:2]).worst_case(arrays[2])
        return worst.value.sum(), worst

    arrays = [jnp.array(np.array(x, float)) for x in (nominal, radius, loss)]
    slopes, worst = jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))(*arrays)
    np.testing.assert_allclose(worst.value[:6], expected, rtol=1e-6)
    np.testing.assert_allclose(worst.distribution[6], worst.distribution[0], atol=1e-7)
    np.testing.assert_allclose(worst.distribution[7], 0.25)
    np.testing.assert_allclose(slopes[0][6], slopes[0][0], atol=1e-6)
    np.testing.assert_allclose(slopes[2], worst.distribution, atol=1e-7)
    np.testing.assert_allclose(slopes[1], worst.multiplier, rtol=1e-6)
    # At radius 0 only the slope in the radius is infinite.
    assert slopes[1][3] == np.inf and slopes[1][4] == 0 and np.isfinite(slopes[0]).all()
    np.testing.assert_allclose(slopes[0][3], (LOSS - 2) / 4, atol=1e-6)


def test_an_infinite_slope_stays_out_of_other_problems():
    jacobian = jax.jit(jax.jacrev(lambda r: KL(None, r).worst_case_expectation(LOSS)))
    slopes = jacobian(jnp.array([0.0, 0.1]))
    assert slopes[0, 0] == np.inf and slopes[1, 0] == slopes[0, 1] == 0


@pytest.mark.parametrize("make", [KL, CHI, TV, CVAR])
def test_float32_is_exact_on_many_points_and_outliers(make):
    rng = np.random.default_rng(1)
    loss = np.exp(2 * rng.normal(size=(7, 4096))).astype("float32")
    # The last problem's highest loss is all but impossible.
    p = np.ones_like(loss)
    p[6, 0], loss[6, 0] = 1e-15, 1e12
    loss[4, 0], loss[5] = -1e30, 10 ** rng.uniform(-20, 20, 4096)
    size = np.array([1e-10, 1e-3, 0.3, 1, 0.5, 0.5, 1e-6], "float32")
    single = make(p, size).worst_case_expectation(loss)
    with jax.enable_x64(True):
        double = np.asarray(make(p, size).worst_case_expectation(loss.astype(float)))
    np.testing.assert_allclose(single, double, rtol=1e-5)
    assert double[4] > 0


def hellinger(t):
    return (jnp.sqrt(t) - 1) ** 2


def power(t, exponent):
    return (t**exponent - 1) / (exponent * (exponent - 1))


@pytest.mark.parametrize(
    "make",
    [KL, CHI, TV, CVAR, lambda p, r: jg.PhiAmbiguitySet(p, r, lambda t: power(t, 1 + r))],
    ids=["kl", "chi", "tv", "cvar", "phi closing over the radius"],
)
@pytest.mark.thorough
def test_gradient_and_hessian_match_finite_differences(x64, make):
    def value(x):
        # The square makes the Hessian depend on the value's own tangent too.
        return make(x[:5], x[5]).worst_case_expectation(x[6:]) ** 2

    @jax.jit
    def derivatives(x):
        gradient, tangent = jax.linearize(jax.value_and_grad(value), x)
        return *gradient, jax.vmap(tangent)(jnp.eye(11))[1]

    x = np.array([1, 2, 3, 1.5, 2.5, 0.42, -9, 1, 2, 5, 0.5])
    _, gradient, hessian = derivatives(x)
    for i, step in enumerate(1e-5 * np.eye(11)):
        up, down = derivatives(x + step), derivatives(x - step)
        np.testing.assert_allclose(gradient[i], (up[0] - down[0]) / 2e-5, atol=1e-7, rtol=1e-7)
        np.testing.assert_allclose(hessian[i], (up[1] - down[1]) / 2e-5, atol=1e-6, rtol=1e-6)
    # Once all the mass is on the highest loss, the nominal no longer matters.
    if make in (KL, CHI):
        assert abs(derivatives(x + 9 * np.eye(11)[5])[2][:5]).max() < 1e-9
    # A point without mass has a one-sided slope.
    x[3] = 0
    (here, gradient, _), there = derivatives(x), derivatives(x + 1e-8 * np.eye(11)[3])[0]
    np.testing.assert_allclose(gradient[3], (there - here) / 1e-8, rtol=1e-4)


@pytest.mark.thorough
def test_a_kinked_or_straight_phi_has_a_right_second_derivative(x64):
    @jax.jit
    def moves(radius, bend):
        def q(radius):
            ball = jg.PhiAmbiguitySet(None, radius, lambda t: abs(t - 1) + bend * (t - 1) ** 2)
            return jax.grad(ball.worst_case_expectation)(LOSS)

        return jax.jvp(q, (radius,), (1.0,))

    difference = (moves(0.1 + 1e-6, 1.0)[0] - moves(0.1 - 1e-6, 1.0)[0]) / 2e-6
    assert np.abs(difference[2]) < 1e-6 < difference[3]
    np.testing.assert_allclose(moves(0.1, 1.0)[1], difference, atol=1e-6)
    np.testing.assert_allclose(moves(0.1, 0.0)[1], [-0.5, 0, 0, 0.5], atol=1e-9)


def chosen_phi(kind, t):
    """One function for them all, so that they share a compilation."""
    choices = [
        lambda t: t * jnp.log(t),
        lambda t: (t - 1) ** 2,
        lambda t: jnp.abs(t - 1) / 2,
        lambda t: jnp.where(t <= 4, 0.0, jnp.inf).astype(t.dtype),
        lambda t: -jnp.log(t),
        lambda t: (t - 1) ** 2 / t,
        hellinger,
        lambda t: jnp.maximum(jnp.abs(t - 1) / 2, t - 2),
        lambda t: t**2,
        lambda t: jnp.log(t),
    ]
    return jax.lax.switch(kind, choices, t)


def two_kinks_program(p, loss, radius):
    """Over q and each point's part of the divergence, which lies above the three pieces of phi."""
    one, zeros = np.eye(len(p)), np.zeros(len(p))
    pieces = [np.c_[slope * one, -one] for slope in (-0.5, 0.5, 1)] + [np.r_[zeros, zeros + 1]]
    limits = np.r_[-p / 2, p / 2, 2 * p, radius]
    return -linprog(
        np.r_[-loss, zeros], np.vstack(pieces), limits, [np.r_[zeros + 1, zeros]], 1
    ).fun


@pytest.mark.thorough
def test_any_phi():
    rng = np.random.default_rng(2)
    p, loss = rng.dirichlet(np.full(6, 3), 4), rng.normal(size=(4, 6))
    radius = np.array([1e-3, 0.1, 0.5, 2])

    def solve(kind):
        ball = jg.PhiAmbiguitySet(p, radius, jax.tree_util.Partial(chosen_phi, jnp.int32(kind)))
        return ball, ball.worst_case(loss)

    def dual(discount):
        """A power divergence's dual is a level, less a power mean of its lead over the losses."""

        def solve(p, loss, radius):
            def bound(log_lead):
                level = loss.max() + np.exp(log_lead)
                return level - discount(p, level - loss, radius)

            return minimize_scalar(bound, bounds=(-25, 12), options={"xatol": 1e-11}).fun

        return solve

    oracles = [
        kl_dual,
        chi_square_dual,
        total_variation_program,
        lambda p, loss, _: cvar_program(p, loss, 0.25),
        dual(lambda p, lead, radius: np.exp(p @ np.log(lead) - radius)),
        dual(lambda p, lead, radius: (p @ np.sqrt(lead)) ** 2 / (1 + radius)),
        dual(lambda p, lead, radius: (1 - radius / 2) ** 2 / (p @ (1 / lead))),
        two_kinks_program,
    ]
    for kind, oracle in enumerate(oracles):
        ball, worst = solve(kind)
        expected = list(map(oracle, p, loss, radius))
        np.testing.assert_allclose(worst.value, expected, atol=5e-6, err_msg=f"phi {kind}")
        assert ball.contains(worst.distribution).all(), kind
    for kind, message in ((8, r"`phi\(1\)` is 1"), (9, "must be convex")):
        with pytest.raises(jg.SolveError, match=message):
            solve(kind)


@pytest.mark.parametrize(
    ("make", "near", "outside_support"),
    [(KL, 0.130812, np.inf), (CHI, 0.25, np.inf), (TV, 0.25, 0.5), (CVAR, 1.5, np.inf)],
)
def test_divergence_and_contains(make, near, outside_support):
    bounds = np.array([[1.01], [0.99]]) * near
    ball, q = make([1, 1, 0], 1 / bounds if make is CVAR else bounds), [[1, 3, 0], [1, 1, 2]]
    np.testing.assert_allclose(ball.divergence(q)[0], [near, outside_support], rtol=1e-5)
    assert ball.contains(q).tolist() == [[True, False], [False, False]]
    with pytest.raises(jg.SolveError, match="`q` must hold"):
        ball.contains([[1, -1, 1], [1, 1, 1]])


@pytest.mark.parametrize(
    ("nominal", "radius", "loss", "message"),
    [
        ([1, 1, 1, 1], -0.1, LOSS, "`radius` is -0.1"),
        ([1, 1, 1, 1], np.nan, LOSS, "`radius` is nan"),
        ([1, -1, 1, 1], 0.1, LOSS, "`nominal` must hold"),
        ([1, np.nan, 1, 1], 0.1, LOSS, "`nominal` must hold"),
        ([0, 0, 0, 0], 0.1, LOSS, "`nominal` must hold"),
        ([1, 1, 1, 1], 0.1, [0, np.nan, 1, 2], "`loss` must be finite"),
        ([1, 1, 1, 1], 0.1, [0, -np.inf, 1, 2], "`loss` must be finite"),
        ([1, 1, 1], 0.1, LOSS, r"`loss` has shape \(4,\) and `nominal` has shape \(3,\)"),
        ([[1, 1, 1, 1]] * 2, [1, 2, 3], LOSS, "batch axes do not broadcast"),
        (None, 0.1, [], "at least one point"),
    ],
)
def test_bad_input_names_its_cause(nominal, radius, loss, message):
    with pytest.raises(ValueError, match=message):
        KL(nominal, radius).worst_case(loss)


@pytest.mark.parametrize("tail", [0, 1.5])
def test_tail_is_a_share(tail):
    with pytest.raises(jg.SolveError, match="`tail` is"):
        CVAR(None, tail).worst_case(LOSS)


def test_failure_raises_under_grad_or_spares_its_neighbours():
    def total(nominal, throw):
        worst = CHI(nominal, jnp.array([0.1, 0.1, -1])).worst_case(losses, throw=throw)
        return jnp.nansum(worst.value), worst

    losses, nominal = jnp.array([LOSS, LOSS * np.nan, LOSS]), jnp.ones(4)
    gradient = eqx.filter_jit(jax.grad(total, has_aux=True))
    slope, worst = gradient(nominal, False)
    assert worst.status.tolist() == [0, 1, 1] and np.isnan(worst.value[1:]).all()
    assert np.isfinite(slope).all() and worst.value[0] == pytest.approx(2.591608)
    with pytest.raises(Exception, match="`radius` is -1"):
        gradient(nominal, True)[0].block_until_ready()


def test_a_method_can_be_jitted_as_it_is():
    for radius, value in [(0.25, 1.5), (0.5, 2.0)]:
        ball = jg.TotalVariationAmbiguitySet([1, 1], radius)
        assert jax.jit(ball.worst_case_expectation)(np.array([0.0, 2.0])) == value


@pytest.mark.thorough
def test_a_phi_with_walls_a_flat_part_or_an_overflow():
    def walled(bend, t):
        return jnp.where((t >= 0.5) & (t <= 2 + 9 * bend), bend * (t - 1) ** 2, jnp.inf)

    for bend, radius, expected in ((1, 2, 3.2), (0, 2, 2.6), (0, 0, 2.6), (1, 0, 1.4)):
        ball = jg.PhiAmbiguitySet(None, radius, jax.tree_util.Partial(walled, jnp.float32(bend)))
        assert ball.worst_case_expectation([0, 1, 2, 5, -1]) == pytest.approx(expected, 1e-5)
    with pytest.raises(jg.SolveError, match="If it overflows"):
        jg.PhiAmbiguitySet([999, 1], 0.5, lambda t: jnp.log(jnp.cosh(t - 1))).worst_case([0, 1])
