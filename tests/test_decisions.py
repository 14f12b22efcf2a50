"""The losses on oracles against their definitions, and `fit` on observed decisions."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy.stats import norm

import jaxgap as jg
from benchmarks.oracles import grid, roads
from jaxgap._fit import decision_fit
from tests.test_oracles import simple_paths

thorough = pytest.mark.thorough
KEY = jax.random.key(0)
SUBSETS = np.array([*itertools.product([0.0, 1.0], repeat=6)])
PAIRS = SUBSETS[SUBSETS.sum(1) == 2]
TRIANGLE = np.array([[0, 1, 0, 2, 1, 2], [1, 0, 2, 0, 2, 1]])
ROUTES = np.array([np.isin(range(6), path) for path in simple_paths(*TRIANGLE, 0, 2)], float)


def two_cheapest(costs):
    return np.isin(range(6), np.argsort(np.asarray(costs))[:2])


# Each oracle, its decisions, and the decisions that its losses compare with.
CASES = {
    "two-way": lambda: (
        jg.ShortestPath(*TRIANGLE, 0, 2),
        ROUTES,
        SUBSETS[(SUBSETS[:, None] >= ROUTES).all(2).any(1)],
    ),
    "top k": lambda: (jg.TopK(2), PAIRS, PAIRS),
    "knapsack": lambda: (jg.Knapsack(range(6), 7), *[SUBSETS[SUBSETS @ range(6) <= 7]] * 2),
    "NumPy": lambda: (two_cheapest, PAIRS, PAIRS),
    "JAX": lambda: (lambda costs: jnp.asarray(PAIRS)[jnp.argmin(costs @ PAIRS.T)], PAIRS, PAIRS),
}


def with_slopes(loss, oracle, predicted, *args):
    values, pullback = jax.vjp(lambda own: loss(oracle, own, *args), predicted)
    return values, pullback(jnp.ones_like(values))[0]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[thorough] * (name != "top k")) for name in CASES]
)
def test_losses_match_their_definitions(name, dtype):
    (oracle, decisions, rivals), rng = CASES[name](), np.random.default_rng(0)
    predicted, costs = rng.normal(size=(2, 20, 6)).astype(dtype)
    costs = np.abs(costs) if name == "two-way" else costs
    best = decisions[np.argmin(costs @ decisions.T, 1)]

    def assert_hinge(found, scores, slope):
        """`scores` are how much each rival gains, and `slope` that of the costs."""
        np.testing.assert_allclose(found[0], scores.max(1), atol=1e-5)
        np.testing.assert_allclose(found[1], slope * (best - rivals[scores.argmax(1)]), atol=1e-6)

    saved = best[:, None] - rivals
    spo = with_slopes(jg.spo_plus_loss, oracle, predicted, costs)
    assert_hinge(spo, np.einsum("brc,bc->br", saved, 2 * predicted - costs), 2)
    margin = with_slopes(jg.margin_loss, oracle, predicted, best)
    assert_hinge(margin, np.einsum("brc,bc->br", saved, predicted) + np.abs(saved).sum(2), 1)
    # Clipped costs tie, and a regret then depends on how the oracle breaks ties.
    predicted = np.abs(predicted) if name == "two-way" else predicted
    made = decisions[np.argmin(predicted @ decisions.T, 1)]
    regrets = jg.regret(oracle, predicted, costs)
    np.testing.assert_allclose(regrets, ((made - best) * costs).sum(1), atol=1e-5)
    assert not np.any(with_slopes(jg.spo_plus_loss, oracle, costs, costs)[1])


def test_the_perturbed_loss_of_two_choices_is_probit(dtype):
    lead, spread = np.linspace(-2, 2, 5), 0.5 * 2**0.5
    predicted = np.c_[lead, 0 * lead].astype(dtype)

    def loss(oracle, predicted):
        return jg.perturbed_loss(oracle, predicted, [1, 0], KEY, sigma=0.5, samples=20_000)

    values, slopes = with_slopes(loss, jg.TopK(1), predicted)
    wrong = norm.cdf(lead / spread)
    np.testing.assert_allclose(values, lead * wrong + spread * norm.pdf(lead / spread), atol=0.01)
    np.testing.assert_allclose(slopes, np.c_[wrong, -wrong], atol=0.01)


@thorough
def test_hard_costs():
    pair, small = jg.TopK(2), np.array([3.0, 1, 2, 5])
    for offset in np.float32(2**23), 2.0**40:
        costs = small.astype(type(offset)) + offset
        assert jg.regret(pair, costs[::-1], costs) == 0 and jg.regret(pair, -costs, costs) == 5
        assert jg.regret(pair, costs[[1, 2, 0, 3]], costs) == 1
    assert jg.spo_plus_loss(pair, 2.0**40 + np.zeros(4), 2.0**40 + small) == 5
    assert jg.regret(pair, [0, 1, 2, 3], [np.inf, 5, 1, 2]) == 3
    assert jg.spo_plus_loss(pair, [0, 0, 0, 0], [np.inf, 5, 1, 2]) == 4
    tied = jax.value_and_grad(lambda p: jg.margin_loss(pair, p, [0, 0, 1, 1], margin=0))
    assert not any(map(np.any, tied(jnp.array([0.1, 0.1, 0.1, 0.1]))))
    assert jg.perturbed_loss(pair, np.zeros((0, 4)), [1, 1, 0, 0], KEY).shape == (0,)
    frames = (
        pd.DataFrame([[0, 1, 2]], columns=[*"abc"]),
        pd.DataFrame([[5, 9, 1]], columns=[*"cba"]),
    )
    assert jg.regret(jg.TopK(1), *frames) == 0


@thorough
def test_margins_are_matched_by_label():
    predicted, seen, margin = (pd.Series(x, [*"abc"]) for x in ([0, 0, 0], [1, 0, 0], [1, 2, 30]))
    assert jg.margin_loss(jg.TopK(1), predicted, seen, margin=margin[[*"bca"]]) == 31


def test_decisions_search_no_constant_mask():
    """XLA would do it while compiling, which on a large graph takes minutes."""
    seen, cost = jg.Decisions(jg.TopK(1), np.ones((3, 1)), [1, 0, 0]), jg.LinearCost([1])
    assert str(jax.make_jaxpr(lambda one: one.checks(cost))(seen)).count("argmax") == 2


@thorough
def test_bad_input_is_named():
    route, costs = jg.ShortestPath(*TRIANGLE, 0, 2), np.ones(6, "float32")
    for call, words in [
        (lambda: jg.spo_plus_loss(route, costs * np.nan, costs), "`predicted` holds NaN"),
        (lambda: jg.spo_plus_loss(route, costs, costs * np.nan), "`costs` holds NaN"),
        (lambda: jg.spo_plus_loss(route, costs, -costs), "negative cycle"),
        (lambda: jg.margin_loss(route, costs, [1, 0, 0, 0, 0, 0]), "arcs of a path"),
        (lambda: jg.margin_loss(route, costs, ROUTES[0], margin=-1), "`margin` must be"),
        (lambda: jg.margin_loss(jg.TopK(2), costs, costs), "must mark 2"),
        (lambda: jg.margin_loss(jg.Knapsack(range(6), 7), costs, costs), "weighs 15"),
        (lambda: jg.margin_loss(lambda c: c > 0, costs, 0 * costs, margin=0), "negate the values"),
        (lambda: jg.regret(jnp.argmin, costs, costs), "not indices"),
        (lambda: jg.regret(jg.TopK(1), costs, costs[:5]), r"`predicted` needs \(..., 6\)"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    mixed = np.stack([costs * np.nan, 0 * costs])
    losses, slopes = with_slopes(lambda *a: jg.spo_plus_loss(*a, throw=False), route, mixed, costs)
    assert np.isnan(losses[0]) and losses[1] == 5 and np.isfinite(slopes).all()


@thorough
@pytest.mark.accelerator
def test_losses_compose():
    rng = np.random.default_rng(0)
    (predicted, costs), targets = np.float32(rng.random((2, 4, 6))), np.array([1, 2])

    def loss(target, predicted, costs):
        return jg.spo_plus_loss(jg.ShortestPath(*TRIANGLE, 0, target), predicted, costs)

    whole = loss(targets[:, None], predicted, costs)
    nested = jax.vmap(jax.vmap(loss, (None, 0, 0)), (0, None, None))
    np.testing.assert_allclose(jax.jit(nested)(targets, predicted, costs), whole)
    slope = jax.grad(loss, 1)(2, -predicted[0], costs[0])
    hessian = jax.hessian(lambda own: loss(2, own, costs[0]) ** 2)(-predicted[0])
    np.testing.assert_allclose(hessian, 2 * np.outer(slope, slope))
    mesh = jax.make_mesh((2,), ("batch",))
    sharded = jax.device_put((predicted, costs), jax.NamedSharding(mesh, jax.P("batch")))
    np.testing.assert_allclose(loss(2, *sharded), whole[1])


@thorough
def test_losses_on_matrices():
    costs, predicted = np.random.default_rng(0).normal(size=(2, 3, 3))
    plans = np.eye(3)[[*itertools.permutations(range(3))]]
    paid, believed = ((plans * own).sum((1, 2)) for own in (costs, predicted))
    mistakes = np.abs(plans - plans[0]).sum((1, 2))
    for oracle in jg.AssignmentOracle(), jg.TransportOracle([1, 1, 1]):
        expected = paid[believed.argmin()] - paid.min()
        assert jg.regret(oracle, predicted, costs) == pytest.approx(expected, abs=1e-6)
        expected = np.max(believed[0] - believed + mistakes)
        assert jg.margin_loss(oracle, predicted, plans[0]) == pytest.approx(expected)


@thorough
@pytest.mark.parametrize("name", ["SPO+", "perturbed", "margin"])
def test_a_linear_model_trains_from_zero_on_two_way_roads(name):
    (tails, heads, _), rng = grid(4, two_way=True), np.random.default_rng(0)
    x = np.float32(np.c_[rng.normal(size=(600, 3)), np.ones(600)])
    costs = np.float32(np.exp(x[:, :3] @ rng.normal(0, 0.4, (3, 48))))
    route = jg.ShortestPath(tails, heads, 0, 15)
    seen = route(costs)
    loss = {
        "SPO+": lambda p, key: jg.spo_plus_loss(route, p, costs[:400]),
        "perturbed": lambda p, key: jg.perturbed_loss(route, p, seen[:400], key, samples=2),
        "margin": lambda p, key: jg.margin_loss(route, p, seen[:400]),
    }[name]
    zero = np.zeros((4, 48), "float32")
    options = {"key": KEY, "optimizer": optax.adam(0.05), "max_steps": 200, "throw": False}
    found = jg.minimize(lambda w, key: loss(x[:400] @ w, key).mean(), zero, **options)
    before, after = jg.regret(route, x[400:] @ np.stack([zero, found.params]), costs[400:]).mean(1)
    assert after < 0.1 * before


@thorough
def test_fit_finds_the_cost_of_two_way_roads(monkeypatch):
    monkeypatch.setattr(decision_fit, "_SOLVES", 400)  # Unoptimised code is slow.
    rng = np.random.default_rng(0)
    tails, heads, lengths = roads(60, rng)
    is_fast, lights = rng.random((2, len(tails))) < 0.3
    table = pd.DataFrame(
        {"metres": 1000 * lengths, "fast": is_fast * lengths, "lights": 1.0 * lights}
    )
    trips, truth = (
        jg.ShortestPath(tails, heads, *rng.integers(60, size=(2, 200))),
        [0.001, -0.6, 0.5],
    )
    costs = table.to_numpy() @ truth

    def fitted(noise, table=table, **options):
        seen = trips(np.float32(costs * rng.lognormal(0, noise, (200, len(tails)))))
        return jg.fit(jg.LinearCost([0, 0, 0]), jg.Decisions(trips, table, seen), **options)

    for noise, error, exact in (0, 0.1, 0.97), (0.2, 0.2, 0.6):
        found = fitted(noise)
        theta = np.asarray(found.cost.theta)
        np.testing.assert_allclose(theta * truth[0] / theta[0], truth, rtol=error)
        assert found.held_out.exact > exact and found.held_out.beats_chance
    assert found.cost.names == tuple(table) and "predicted exactly" in repr(found)
    # These drivers go out of their way for noise alone, which would make some costs negative.
    assert (table.to_numpy() @ fitted(3).cost.theta >= 0).all()
    with pytest.raises(jg.SolveError, match="never negative"):
        fitted(0, table - table.mean())
    with pytest.raises(jg.SolveError, match="NaN or infinite"):
        fitted(0, table.mask(table > 1500))


@thorough
@pytest.mark.accelerator
def test_fit_on_choices_reports_what_it_cannot_learn():
    rng, truth = np.random.default_rng(0), np.array([1, -2, 0.5, 0])
    features, allowed = rng.normal(size=(150, 8, 4)), np.arange(8) < rng.integers(4, 9, (150, 1))
    features[..., 3] = rng.normal(size=(150, 1))  # Every choice pays it alike.

    def fitted(costs):
        seen = jg.TopK(3)(np.where(allowed, costs, np.inf))
        padded = np.where(allowed[..., None], features, np.nan)
        return jg.fit(jg.LinearCost(np.zeros(4)), jg.Decisions(jg.TopK(3), padded, seen, allowed))

    found = fitted(features @ truth + rng.normal(size=(150, 8)))
    # The noise is the fit's own, so even the scale is right.
    np.testing.assert_allclose(found.cost.theta, truth, atol=0.3)
    assert found.unidentified.tolist() == [False, False, False, True]
    assert 0.5 < found.held_out.chance < 0.6 and 0.8 < found.held_out.accuracy < 0.95
    assert "NO BETTER THAN CHANCE" in repr(fitted(rng.normal(size=(150, 8))))


@thorough
def test_fit_on_baskets_with_a_penalty_and_bounds():
    rng = np.random.default_rng(0)
    shop, features = jg.Knapsack(rng.integers(1, 9, (100, 6)), 12), rng.normal(size=(100, 6, 3))
    seen = jg.Decisions(shop, features, shop(features @ [2, -1, 0]))
    assert not seen.observed.any(1).all()  # An empty basket counts too.
    found = jg.fit(jg.LinearCost([2, 0, 0]), seen, l1=0.03, bounds=(-9, None), normalization=0)
    np.testing.assert_allclose(found.cost.theta, [2, -1, 0], rtol=0.1)
    assert jg.relative_gap(jg.LinearCost([2, -1, 0]), seen) == 0
    with pytest.raises(ValueError, match="epsilon=0"):
        jg.fit(jg.LinearCost([0, 0, 0]), seen, epsilon=1.0)
