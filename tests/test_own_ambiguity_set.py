"""Ambiguity sets defined outside the library, with public names only."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgap as jg

LOSS = jnp.array([0.0, 1, 2, 5])


class Ellipsoid(jg.AbstractAmbiguitySet):
    """`sum((q - p)**2 / width) <= radius**2`, for radii that leave every mass positive."""

    nominal: jax.Array | None
    radius: jax.Array
    width: jax.Array

    core_axes: ClassVar = {"nominal": "support", "radius": "", "width": "support"}

    def maximize(self, p, loss):
        lead = loss - self.width @ loss / self.width.sum()
        norm = jnp.sqrt(self.width @ lead**2)
        return jg.SaddlePoint(p + self.radius * self.width * lead / (norm + 1e-30), norm)

    def measure(self, p, q):
        return jnp.sqrt(jnp.sum((q - p) ** 2 / self.width))


class SmoothEllipsoid(Ellipsoid):
    motion: ClassVar = "differentiable"


class Contamination(jg.AmbiguitySet):
    """`(1 - radius) * p + radius * anything`. `measure` has a kink at the worst case."""

    nominal: jax.Array | None
    radius: jax.Array
    priced: bool = False

    def maximize(self, p, loss):
        q = ((1 - self.radius) * p).at[loss.argmax()].add(self.radius)
        return jg.SaddlePoint(q, loss.max() - p @ loss if self.priced else None)

    def measure(self, p, q):
        return 1 - (q / p).min()


def closed_form(nominal, radius, width, loss):
    lead = loss - width @ loss / width.sum()
    return nominal @ loss / nominal.sum() + radius * jnp.sqrt(width @ lead**2)


def test_batches_statuses_and_contains_come_for_free():
    ball = Ellipsoid([1, 2, 3, 4], [0.05, -1, 10], [1, 1, 2, 2])
    worst = ball.worst_case(1e9 + np.array(LOSS, float), throw=False)
    # At a radius of 10 the formula gives negative masses.
    assert [jg.Status(int(code)).name for code in worst.status] == [
        "OK",
        "INVALID_INPUT",
        "NOT_CONVERGED",
    ]
    expected = closed_form(ball.nominal, 0.05, ball.width, LOSS)
    np.testing.assert_allclose(worst.distribution[0] @ LOSS, expected, rtol=1e-6)
    around = Ellipsoid(ball.nominal, [0.05, 0.0499], ball.width)
    assert around.contains(worst.distribution[0]).tolist() == [True, False]
    with pytest.raises(ValueError, match="disagree on the support axis"):
        Ellipsoid([1, 1], 0.1, [1, 1, 1])


@pytest.mark.parametrize("scale", [0.9, 1.1])
def test_a_distribution_that_misses_the_radius_is_not_ok(scale):
    class Sloppy(Ellipsoid):
        def maximize(self, p, loss):
            q, multiplier, *_ = super().maximize(p, loss)
            return jg.SaddlePoint(p + scale * (q - p), multiplier)

    with pytest.raises(jg.SolveError, match="failed its own check"):
        Sloppy(None, 0.05, np.ones(4)).worst_case(LOSS)


def test_a_multiplier_gives_every_gradient_and_motion_the_hessian():
    def value(make, x):
        return make(x[:4], x[4], x[5:9]).worst_case_expectation(x[9:])

    def expected(x):
        return closed_form(x[:4], x[4], x[5:9], x[9:])

    x = jnp.r_[1, 2, 3, 4, 0.05, 1, 1, 2, 2, LOSS]
    for derivative, make in ((jax.grad, Ellipsoid), (jax.hessian, SmoothEllipsoid)):
        found = jax.jit(derivative(value, 1), static_argnums=0)(make, x)
        np.testing.assert_allclose(found, jax.jit(derivative(expected))(x), atol=1e-5)
    with pytest.raises(TypeError, match="how the optimum moves"):
        jax.eval_shape(jax.hessian(lambda x: value(Ellipsoid, x)), x)


@pytest.mark.thorough
def test_gradients_that_the_set_cannot_know_are_refused():
    def slope(argument, priced):
        def value(nominal, radius, loss):
            return Contamination(nominal, radius, priced).worst_case_expectation(loss)

        return jax.jit(jax.grad(value, argument))(jnp.arange(1.0, 5), 0.5, LOSS)

    np.testing.assert_allclose(slope(2, False), [0.05, 0.1, 0.15, 0.7], rtol=1e-6)
    with pytest.raises(TypeError, match="gives no multiplier"):
        slope(1, False)
    np.testing.assert_allclose(slope(1, True), 2.2, rtol=1e-6)
    with pytest.raises(Exception, match="`measure` has a kink"):
        slope(0, True).block_until_ready()


@pytest.mark.thorough
def test_a_fit_takes_it():
    x, y = np.random.default_rng(0).normal(size=(2, 4, 6, 2))
    pairs, ball = jg.Pairs(x, x + y), Contamination(None, 0.5)
    found = jg.fit(jg.DiagonalCost([1, 1]), pairs, ambiguity=ball, progress=False)
    gaps = jg.transport_gap(found.cost, pairs)
    np.testing.assert_allclose(found.loss, (gaps.mean() + gaps.max()) / 2, rtol=1e-4)


def test_an_answer_that_fails_its_check_is_solved_again_in_float64():
    class Rough(jg.AmbiguitySet):
        nominal: jax.Array | None
        radius: jax.Array

        def maximize(self, p, loss):
            kept = (1 - self.radius) * p * (1 + 1e4 * jnp.finfo(p.dtype).eps)
            return jg.SaddlePoint(kept.at[loss.argmax()].add(self.radius))

        def measure(self, p, q):
            return 1 - (q / p).min()

    value = Rough([1, 1], 0.5).worst_case_expectation([0, 4])
    assert value == 3 and value.dtype == "float32"
