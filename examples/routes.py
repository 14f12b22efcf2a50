"""Learn what a kilometre of each kind of road costs, from the routes that drivers chose.

The town and its trips are simulated. Its roads are two-way, and each driver misjudges each of them
by about a fifth, so no cost explains every route.
"""

import numpy as np

import jaxgap as jg

SIDE, TRIPS = 10, 200
PRICES = {"main road": 1, "side street": 1.5, "cobbles": 2.5, "track": 4}

rng = np.random.default_rng(0)
junctions = np.arange(SIDE * SIDE).reshape(SIDE, SIDE)
starts = np.r_[junctions[:, :-1].ravel(), junctions[:-1].ravel()]
ends = np.r_[junctions[:, 1:].ravel(), junctions[1:].ravel()]
# Each road's length, in the column of its kind. A two-way road is two arcs.
roads = np.eye(4)[rng.integers(4, size=len(starts))] * rng.uniform(0.3, 2, (len(starts), 1))
tails, heads, kilometres = np.r_[starts, ends], np.r_[ends, starts], np.r_[roads, roads]

trips, new_trips = (
    jg.ShortestPath(tails, heads, *rng.integers(SIDE * SIDE, size=(2, TRIPS))) for _ in range(2)
)
true_costs = kilometres @ list(PRICES.values())
observed = trips(true_costs * rng.lognormal(0, 0.2, (TRIPS, len(tails))))

seen = jg.Decisions(trips, dict(zip(PRICES, kilometres.T, strict=True)), observed)
found = jg.fit(jg.LinearCost(np.ones(4)), seen, normalization=0)

print(found)
print(f"True prices: {PRICES}")
for name, prices in {"plain distance": np.ones(4), "the learned prices": found.cost.theta}.items():
    right = (new_trips(kilometres @ prices) == new_trips(true_costs)).all(axis=1)
    print(f"New trips given their truly cheapest route by {name}: {right.mean():.0%}")
