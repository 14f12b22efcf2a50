"""Learn what a shopper values from baskets chosen under a budget.

The shopper is simulated, and each visit has its own goods, prices and budget. A margin sets the
scale: each observed basket must beat every other by the number of goods in which they differ.
"""

import numpy as np

import jaxgap as jg

GOODS, VISITS = 20, 300
TASTES = {"flavour": 3.0, "freshness": 1.0, "packaging": -1.0, "size": 2.0}


def draw_visits(rng):
    prices, budgets = rng.integers(10, 50, (VISITS, GOODS)), rng.integers(60, 200, VISITS)
    return jg.Knapsack(prices, budgets), rng.uniform(size=(VISITS, GOODS, len(TASTES)))


def loss(tastes, data):
    shop, qualities, baskets = data
    return jg.margin_loss(shop, -qualities @ tastes, baskets).mean()  # Values are negative costs.


rng, truth = np.random.default_rng(0), np.array(list(TASTES.values()))
(shop, qualities), (new_shop, new_qualities) = draw_visits(rng), draw_visits(rng)
found = jg.minimize(loss, np.zeros(4), (shop, qualities, shop(-qualities @ truth)))

print(f"Loss {found.loss:g} after {found.steps} steps. Tastes, scaled to the same flavour:")
for name, taste in zip(TASTES, found.params * truth[0] / found.params[0], strict=True):
    print(f"  {name:<10} learned {taste:5.2f}, true {TASTES[name]:5.2f}")
right = (new_shop(-new_qualities @ found.params) == new_shop(-new_qualities @ truth)).all(axis=1)
print(f"New baskets predicted exactly: {right.mean():.0%}")
