"""Learn what a kilometre of each kind of road costs, from the routes that drivers chose.

The town and its trips are simulated. SciPy's Dijkstra is the forward solver, and routes that are
shortest in plain distance are the reference decisions that set the scale.
"""

import jax
import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

import jaxgap as jg

SIDE, TRIPS = 10, 200
KINDS, TRUE_PRICES = ("main road", "side street", "cobbles", "track"), np.array([1, 1.5, 2.5, 4])

rng = np.random.default_rng(0)
junctions = np.arange(SIDE * SIDE).reshape(SIDE, SIDE)
starts = np.r_[junctions[:, :-1].ravel(), junctions[:-1].ravel()]
ends = np.r_[junctions[:, 1:].ravel(), junctions[1:].ravel()]
# Each road's length, in the column of its kind.
kilometres = np.eye(4)[rng.integers(4, size=len(starts))] * rng.uniform(0.3, 2, (len(starts), 1))


def cheapest_route(prices, trip):
    """Which roads the cheapest route takes, as zeros and ones."""
    graph = csr_array((kilometres @ prices, (starts, ends)), shape=(SIDE * SIDE,) * 2)
    _, before = dijkstra(graph, directed=False, indices=trip[0], return_predecessors=True)
    route, here = np.zeros(len(starts)), trip[1]
    while here != trip[0]:
        route[(starts == min(here, before[here])) & (ends == max(here, before[here]))] = 1
        here = before[here]
    return route


def route_cost(prices, route, trip):
    return route @ kilometres @ prices


def routes_at(prices, trips):
    return np.stack([cheapest_route(np.asarray(prices), trip) for trip in trips])


trips, new_trips = rng.integers(SIDE * SIDE, size=(2, TRIPS, 2))
observed, start = routes_at(TRUE_PRICES, trips), np.ones(4)

gap = jg.make_gap_loss(route_cost, jg.host_solver(cheapest_route, like=observed[0]))
# Dijkstra needs positive prices.
project = jg.reference_projection(
    route_cost, start, observed, routes_at(start, trips), trips, bounds=(1e-3, None)
)
found = jg.minimize(
    lambda prices, data: jax.vmap(gap, (None, 0, 0))(prices, *data).mean(),
    start,
    (observed, trips),
    project=project,
)

print(f"Gap {found.loss:g} after {found.steps} steps. Prices relative to a main road:")
for kind, price, truth in zip(KINDS, found.params / found.params[0], TRUE_PRICES, strict=True):
    print(f"  {kind:<12} learned {price:.2f}, true {truth:.2f}")
for name, prices in {"plain distance": start, "the learned prices": found.params}.items():
    right = (routes_at(prices, new_trips) == routes_at(TRUE_PRICES, new_trips)).all(axis=1)
    print(f"New trips routed correctly by {name}: {right.mean():.0%}")
