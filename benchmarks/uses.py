"""A call of each public function that solves anything, for the checks that need no accelerator.

The sizes are such that a loop over rows or pivots would wait many times more often than allowed.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxgap as jg
from benchmarks.oracles import grid

GROUPS, SIZE, COPIES = 4, 64, 16


class Use(NamedTuple):
    call: Callable  # of DATA; it returns an array
    most_waits: int


def _data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(GROUPS, SIZE, 2))
    y = x + rng.normal(size=x.shape)
    cost = ((x[:, :, None] - y[:, None]) ** 2).sum(-1)
    counts = rng.poisson(20 * np.exp(-cost))
    a, b = rng.dirichlet(np.ones(SIZE), (2, GROUPS))
    weights = rng.dirichlet(np.ones(GROUPS), COPIES)
    metrics = rng.uniform(1, 2, (COPIES, 2))
    arrays = dict(x=x, y=y, cost=cost, counts=counts, a=a, b=b, weights=weights, metrics=metrics)  # noqa: C408
    return {name: np.float32(array) for name, array in arrays.items()}


DATA, QUIET = _data(), {"throw": False}


def _metric(d):
    return jg.DiagonalCost(d["metrics"][0])


def _pairs(d):
    return jg.Pairs(d["x"], d["y"])


def _couplings(d):
    return jg.Coupling(d["x"], d["y"], d["counts"], kind="counts")


def _flows(d):
    return jg.Flows(d["cost"][0], d["counts"][0], kind="counts")


def _gradients(d, observed):
    """Over costs, each on every observation."""

    def gap(weights):
        return jg.transport_gap(jg.DiagonalCost(weights), observed, **QUIET).sum()

    return jax.vmap(jax.grad(gap))(d["metrics"])


def _fit(d, **options):
    return jg.fit(_metric(d), _pairs(d), progress=False, **QUIET, **options).cost.weights


def _worst(make):
    return lambda d: make(d).worst_case(d["cost"][0], **QUIET).value


def _cheapest(prices, choice):
    return prices[choice]


def _projected(d):
    project = jg.reference_projection(jnp.dot, d["a"][0], d["cost"][0], d["cost"][1], bounds=(0, 9))
    return project(d["b"][0])


def _centre(d):
    return jg.minimize(
        lambda c, x: abs(x - c).sum(), jnp.zeros(2), d["x"][0], progress=False, **QUIET
    )


def _groups(d):
    ball, groups = jg.KLAmbiguitySet(None, 0.1), jnp.arange(SIZE) % GROUPS
    return jg.worst_case_groups(ball, d["a"][0], groups, jg.GroupLosses(GROUPS), **QUIET)[0]


def _nearby(d):
    def error(x, y):
        return (x @ d["metrics"][0] - y) ** 2

    return jg.worst_case_nearby(error, d["x"][0], d["a"][0], radius=0.1, **QUIET).value


def _radius(d):
    def train(radius, losses):
        return jg.KLAmbiguitySet(None, radius).worst_case_expectation(losses, **QUIET)

    return jg.choose_radius(train, lambda a, b: abs(a - b), [0.1, 1], d["a"][0], **QUIET).radius


def _route():
    """Across two-way streets between 32 x 32 junctions."""
    return jg.ShortestPath(*grid(32, two_way=True)[:2], 0, 32**2 - 1)


def _arcs(d):
    return d["cost"].reshape(GROUPS, -1)[:, : 4 * 32 * 31]


def _chosen(d):
    return jg.TopK(5)(d["b"], **QUIET)


def _fit_decisions(d):
    seen = jg.Decisions(jg.TopK(5), d["x"], _chosen(d))
    return jg.fit(jg.LinearCost([0, 0]), seen, progress=False, **QUIET).cost.theta


# Each name begins with that of the public function.
USES = {
    "assign": Use(lambda d: jg.assign(d["cost"], **QUIET).value, 100),
    "assign unmatched": Use(lambda d: jg.assign(d["cost"], unmatched=0.2, **QUIET).value, 100),
    "linear_sum_assignment": Use(lambda d: jg.linear_sum_assignment(d["cost"][0], **QUIET)[1], 100),
    "transport": Use(lambda d: jg.transport(d["cost"], d["a"], d["b"], **QUIET).value, 50),
    "transport entropic": Use(
        lambda d: jg.transport(d["cost"], d["a"], d["b"], 0.5, **QUIET).value, 200
    ),
    "transport_gap over costs": Use(lambda d: _gradients(d, _pairs(d)), 200),
    "transport_gap of couplings over costs": Use(lambda d: _gradients(d, _couplings(d)), 100),
    "relative_gap over data sets": Use(
        lambda d: jax.vmap(lambda one: jg.relative_gap(_metric(d), one, **QUIET))(_pairs(d)), 100
    ),
    "predict": Use(lambda d: jg.predict(_metric(d), d["x"], d["y"], **QUIET), 100),
    "fenchel_young_loss": Use(
        lambda d: jg.fenchel_young_loss(-d["cost"][0], jnp.arange(SIZE), "assignment", **QUIET), 100
    ),
    "fit": Use(_fit, 10_000),
    "fit over bootstrap weights": Use(
        lambda d: jax.vmap(lambda w: _fit(d, weights=w, shrinkage=0))(d["weights"]), 5000
    ),
    "fit of decisions": Use(_fit_decisions, 1000),
    "spo_plus_loss": Use(
        lambda d: jg.spo_plus_loss(_route(), _arcs(d)[::-1], _arcs(d), **QUIET), 200
    ),
    "regret": Use(lambda d: jg.regret(jg.TopK(5), d["a"], d["b"], **QUIET), 0),
    "perturbed_loss": Use(
        lambda d: jg.perturbed_loss(jg.TopK(5), d["a"], _chosen(d), jax.random.key(0), **QUIET), 0
    ),
    # A knapsack takes two steps an item, and never waits.
    "margin_loss": Use(
        lambda d: jg.margin_loss(jg.Knapsack(np.ones(SIZE), 9), d["a"], _chosen(d), **QUIET), 15
    ),
    "fit_path": Use(
        lambda d: jg.fit_path(jg.LinearCost([0]), _flows(d), l1=[0.1, 0], **QUIET).cost.theta, 1000
    ),
    "standard_errors": Use(
        lambda d: jg.standard_errors(jg.LinearCost([1]), _flows(d), **QUIET).theta, 200
    ),
    "gap_curve": Use(
        lambda d: jg.gap_curve(_metric(d), jg.DiagonalCost([9, 1]), _pairs(d), **QUIET).error,
        3000,
    ),
    "minimize": Use(lambda d: _centre(d).params, 300),
    "make_gap_loss": Use(
        lambda d: jg.make_gap_loss(_cheapest, jnp.argmin, **QUIET)(d["a"][0], 0), 0
    ),
    "make_optimal_value": Use(lambda d: jg.make_optimal_value(_cheapest, jnp.argmin)(d["a"][0]), 0),
    "project_metric": Use(lambda d: jg.project_metric(jg.MahalanobisCost(d["cost"][0])).matrix, 10),
    "reference_projection": Use(_projected, 100),
    "KLAmbiguitySet": Use(_worst(lambda d: jg.KLAmbiguitySet(d["a"][0], 0.1)), 50),
    "ChiSquareAmbiguitySet": Use(_worst(lambda d: jg.ChiSquareAmbiguitySet(d["a"][0], 0.1)), 50),
    "TotalVariationAmbiguitySet": Use(
        _worst(lambda d: jg.TotalVariationAmbiguitySet(d["a"][0], 0.1)), 50
    ),
    "CVaRAmbiguitySet": Use(_worst(lambda d: jg.CVaRAmbiguitySet(d["a"][0], 0.5)), 50),
    "PhiAmbiguitySet": Use(
        _worst(lambda d: jg.PhiAmbiguitySet(d["a"][0], 0.1, lambda t: (jnp.sqrt(t) - 1) ** 2)), 500
    ),
    "WassersteinAmbiguitySet": Use(
        _worst(lambda d: jg.WassersteinAmbiguitySet(d["a"][0], d["cost"][0], 1)), 100
    ),
    "SinkhornAmbiguitySet": Use(
        _worst(lambda d: jg.SinkhornAmbiguitySet(d["a"][0], d["cost"][0], 1, 0.1)), 50
    ),
    "SpectralAmbiguitySet": Use(_worst(lambda d: jg.SpectralAmbiguitySet(np.arange(SIZE))), 10),
    "worst_case_groups": Use(_groups, 50),
    "worst_case_nearby": Use(_nearby, 200),
    "choose_radius": Use(_radius, 200),
}
