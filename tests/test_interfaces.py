"""A cost and observations defined here get all that the built-in ones get."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy.optimize import linprog
from statsmodels.discrete.conditional_models import ConditionalLogit

import jaxgap as jg
from jaxgap._costs import clouds
from tests.matchings import gap_of, least_gap, metric_pairs
from tests.tables import noisy_pairs, poisson


class Manhattan(jg.AbstractLinearCost):
    weights: jax.Array

    parameter: ClassVar = "weights"
    cone: ClassVar = "non_negative"

    def __call__(self, x, y):
        return self.weights @ jnp.abs(x - y)


class SquashedAffinity(jg.AbstractLinearCost):
    matrix: jax.Array

    parameter: ClassVar = "matrix"

    def __call__(self, x, y):
        return -jnp.tanh(x) @ self.matrix @ y

    def embeddings(self, x, y):
        return jnp.tanh(x), y


def test_a_linear_cost_gets_the_convex_fit():
    x, y = metric_pairs(1, np.eye(3), groups=8, pairs=12, noise=0.4)
    found = jg.fit(Manhattan(jnp.zeros(3)), jg.Pairs(x, y), shrinkage=0)
    expected = least_gap(list(abs(x[:, :, None] - y[:, None])), (0, np.inf))
    assert found.loss == pytest.approx(expected, rel=1e-3) and "weights[2]" in str(found)


def test_a_linear_cost_on_a_coupling_gets_newton_s_method_and_standard_errors():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(7, 3)), rng.normal(size=(8, 3))
    features = abs(x[:, None] - y)
    counts = rng.poisson(200 * np.exp(-features @ [1, 0.5, 0.3]))
    found = jg.fit(Manhattan(jnp.ones(3)), jg.Coupling(x, y, counts, kind="counts"), 1.0)
    theta, errors = poisson(features[None], counts[None], np.ones((1, 7, 8), bool))
    np.testing.assert_allclose(found.cost.weights, theta, rtol=1e-4)
    np.testing.assert_allclose(found.standard_errors.weights, errors, rtol=1e-4)
    assert found.steps < 10


def test_embeddings_give_the_fast_paths(monkeypatch):
    pairs, cost = (
        noisy_pairs(np.random.default_rng(0), (90,), np.eye(2)),
        SquashedAffinity(jnp.eye(2)),
    )
    monkeypatch.setattr(clouds, "MOST_STORED_IF_THIN", 50)
    gap = eqx.filter_jit(jg.transport_gap).lower(cost, pairs)
    assert "90x90" not in gap.as_text()
    expected = gap_of(-np.tanh(pairs.x) @ np.float64(pairs.y).T)
    assert gap.compile()(cost, pairs) == pytest.approx(expected, rel=1e-5)


def test_a_subclass_s_own_formula_is_used():
    class Absolute(jg.DiagonalCost):
        def __call__(self, x, y):
            return jnp.sum(self.weights * jnp.abs(x - y))

    x, y = np.random.default_rng(0).normal(size=(2, 8, 2))
    expected = gap_of(abs(x[:, None] - y).sum(-1))
    assert jg.transport_gap(Absolute([1, 1]), jg.Pairs(x, y)) == pytest.approx(expected, rel=1e-5)


class Choices(jg.AbstractObservation):
    """Each person picks one option, and no option has a capacity."""

    people: jax.Array
    options: jax.Array
    picks: jax.Array

    kind: ClassVar = "counts"

    @property
    def batch_shape(self):
        return self.picks.shape[:-2]

    def amounts(self):
        return self.picks

    def costs(self, cost):
        return cost.pairwise(self.people, self.options)

    def solve(self, costs):
        return jax.nn.one_hot(costs.argmin(axis=1), costs.shape[1])

    def effects(self):
        return (0,)


def choices(noise):
    rng = np.random.default_rng(0)
    people, options = rng.normal(size=(300, 2)), rng.normal(size=(5, 2))
    features = abs(people[:, None] - options)
    picks = np.eye(5)[(features @ [2, 1] - noise * rng.gumbel(size=(300, 5))).argmin(1)]
    return Choices(*map(jnp.asarray, (people, options, picks))), features


def test_an_observation_keeps_its_digits_and_its_solver_is_checked():
    near, cost = choices(noise=1)[0], jg.DiagonalCost([1, 1])
    far = Choices(np.float64(near.people) + 5e6, np.float64(near.options) + 5e6, near.picks)
    np.testing.assert_allclose(jg.transport_gap(cost, far), jg.transport_gap(cost, near), 1e-5)
    with pytest.raises(jg.SolveError, match="keep the observed sums"):
        jg.transport_gap(cost, Choices(near.people, near.options, 3 * near.picks))


@pytest.mark.thorough
def test_an_observation_gets_the_exact_fit():
    observed, _ = choices(noise=0)
    found = jg.fit(Manhattan(jnp.ones(2)), observed, normalization=1)
    assert found.loss == 0 and found.cost.weights[0] == pytest.approx(2, rel=0.05)
    np.testing.assert_array_equal(jg.predict(found.cost, observed, epsilon=0), observed.picks)


def test_an_observation_with_one_effect_gets_the_conditional_logit():
    observed, features = choices(noise=1)
    found = jg.fit(Manhattan(jnp.ones(2)), observed, epsilon=1.0)
    model = ConditionalLogit(
        np.ravel(observed.picks), -features.reshape(-1, 2), groups=np.arange(1500) // 5
    )
    expected = model.fit(method="newton")
    np.testing.assert_allclose(found.cost.weights, expected.params, rtol=1e-4)
    np.testing.assert_allclose(found.standard_errors.weights, expected.bse, rtol=1e-3)
    gap, slope = jax.value_and_grad(jg.transport_gap)(Manhattan(jnp.ones(2)), observed, 1.0)
    assert gap == pytest.approx(-model.loglike(np.ones(2)) / 300, rel=1e-5)
    np.testing.assert_allclose(slope.weights, -model.score(np.ones(2)) / 300, atol=1e-5)


class ThreeWayTable(jg.AbstractObservation):
    """A list of cells, each with three labels."""

    features: jax.Array
    amount: jax.Array
    codes: jax.Array

    kind: ClassVar = "amounts"
    variance: ClassVar = "sandwich"
    batch_shape: ClassVar = ()

    def amounts(self):
        return self.amount

    def costs(self, cost):
        return self.features @ cost.theta

    def effects(self):
        return tuple((codes, 6) for codes in self.codes)

    def solve(self, costs):
        def cheapest(costs, amount, codes):
            sums = np.vstack([np.eye(6)[own].T for own in codes])
            return linprog(costs, A_eq=sums, b_eq=sums @ amount).x

        return jg.host_solver(cheapest, like=np.zeros(150))(costs, self.amount, self.codes)


@pytest.mark.thorough
def test_a_list_of_cells_with_three_effects_matches_poisson_regression(dtype):
    rng = np.random.default_rng(0)
    features, codes = rng.normal(size=(150, 2)), rng.integers(6, size=(3, 150))
    mean = np.exp(
        rng.normal(size=(3, 6))[np.arange(3)[:, None], codes].sum(0) - features @ [1, -0.5]
    )
    amount = rng.gamma(2, mean) * (rng.random(150) < 0.9)
    table = ThreeWayTable(*map(jnp.asarray, (features, amount, codes)))
    found = jg.fit(jg.LinearCost([0, 0]), table, epsilon=1.0)
    dummies = [np.eye(6)[own][:, k > 0 :] for k, own in enumerate(codes)]
    expected = sm.GLM(amount, np.hstack([-features, *dummies]), sm.families.Poisson()).fit(
        cov_type="HC0", tol=1e-12
    )
    np.testing.assert_allclose(found.cost.theta, expected.params[:2], rtol=1e-4)
    np.testing.assert_allclose(found.standard_errors.theta, expected.bse[:2], rtol=1e-3)
    assert found.steps < 10
