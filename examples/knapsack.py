"""Learn what a shopper values from baskets chosen under a budget.

The shopper is simulated. The forward problem is not convex, its features are not linear in the
basket, and each visit has its own goods and budget; the gap is convex all the same. A margin sets
the scale: each observed basket must beat every other by the number of goods in which they differ.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jaxgap as jg

GOODS, VISITS = 8, 300
TASTES = {"flavour": 3.0, "freshness": 1.0, "packaging": -1.0, "variety": 2.0}
BASKETS = jnp.array(list(itertools.product([0.0, 1.0], repeat=GOODS)))


def displeasure(tastes, basket, shop):
    totals = basket @ shop["qualities"]
    # Each further good from one aisle adds less.
    variety = jnp.sqrt(basket @ shop["aisles"]).sum()
    return -tastes @ jnp.append(totals, variety)


def difference(basket, observed, shop):
    return jnp.abs(basket - observed).sum()


def best_basket(score, shop):
    """The affordable basket of least score, by trying them all."""
    affordable = BASKETS @ shop["prices"] <= shop["budget"]
    return BASKETS[jnp.argmin(jnp.where(affordable, jax.vmap(score)(BASKETS), jnp.inf))]


def strongest_rival(tastes, observed, shop):
    return best_basket(lambda z: displeasure(tastes, z, shop) - difference(z, observed, shop), shop)


@jax.jit
def choices(tastes, shops):
    return jax.vmap(lambda shop: best_basket(lambda z: displeasure(tastes, z, shop), shop))(shops)


def draw_shops(rng):
    return {
        "qualities": rng.uniform(size=(VISITS, GOODS, 3)),
        "aisles": np.eye(3)[rng.integers(3, size=(VISITS, GOODS))],
        "prices": rng.uniform(1, 5, (VISITS, GOODS)),
        "budget": rng.uniform(6, 14, VISITS),
    }


rng = np.random.default_rng(0)
shops, new_shops, truth = draw_shops(rng), draw_shops(rng), np.array(list(TASTES.values()))

gap = jg.make_gap_loss(displeasure, strongest_rival, margin=difference)
found = jg.minimize(
    lambda tastes, data: jax.vmap(gap, (None, 0, 0))(tastes, *data).mean(),
    np.zeros(4),
    (choices(truth, shops), shops),
)

print(f"Gap {found.loss:g} after {found.steps} steps. Tastes, scaled to the same flavour:")
for name, taste in zip(TASTES, found.params * truth[0] / found.params[0], strict=True):
    print(f"  {name:<10} learned {taste:5.2f}, true {TASTES[name]:5.2f}")
right = (choices(found.params, new_shops) == choices(truth, new_shops)).all(axis=1)
print(f"New baskets predicted exactly: {right.mean():.0%}")
