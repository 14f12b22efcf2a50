"""A newsvendor who trains before a real shift in demand, and is judged after it.

    python examples/newsvendor.py

Demand is the Nile's yearly flow at Aswan, which statsmodels ships. Its mean fell from 1098 to 850
after 1898. The order minimises the worst expected cost when an adversary may move the early years'
demands. It does not know which way they will move, so both kinds of vendor are shown. The radius is
validated on the early years alone, and then on the first five years after the shift.
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import nile

import jaxgap as jg

# The root mean square of the adversary's moves, whose square is the budget.
RADII = np.arange(0.0, 401, 50)
# The cost of a unit left over, and of a unit short.
VENDORS = {"leftovers cost 3, shortages 1": (3.0, 1.0), "leftovers cost 1, shortages 3": (1.0, 3.0)}


def cost_of(prices, order, demand):
    return jnp.maximum(prices[0] * (order - demand), prices[1] * (demand - order))


def worst_case(prices, radius, order, demand):
    cost = partial(cost_of, prices, order)
    return jg.worst_case_nearby(cost, demand, radius=radius**2, bounds=(0, None))


def robust_order(prices, radius, demand):
    def risk(order):
        return worst_case(prices, radius, order, demand).value

    return jg.minimize(risk, demand.mean()).params


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--save", default="newsvendor.png", help="where the picture goes")
    options = parser.parse_args()

    volumes = nile.load_pandas().data.set_index("year").volume
    early, next_five, late = (
        volumes.loc[first:last].to_numpy()
        for first, last in [(0, 1898), (1899, 1903), (1904, 1970)]
    )
    order_at = jax.jit(robust_order)

    _, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    for (name, prices), color in zip(VENDORS.items(), ("tab:green", "tab:purple"), strict=True):
        prices = jnp.array(prices)
        train, loss = (jax.tree_util.Partial(each, prices) for each in (robust_order, cost_of))
        chosen = {
            "the early years": jg.choose_radius(train, loss, RADII, early, folds=4, shuffle=False),
            "the next five": jg.choose_radius(train, loss, RADII, early, held_out=next_five),
        }
        orders = np.array([order_at(prices, radius, early) for radius in RADII])
        before, after = (loss(orders[:, None], years).mean(axis=1) for years in (early, late))
        print(f"\n{name}\n radius   order  to 1898  from 1904")
        for row in np.column_stack([RADII, orders, before, after]):
            judges = " and ".join(
                years for years, found in chosen.items() if found.radius == row[0]
            )
            print(
                "{:7.0f} {:7.0f} {:8.0f} {:10.0f}".format(*row), judges and f" chosen by {judges}"
            )
        left.plot(RADII, after, "o-", color=color, label=name)
        left.plot(RADII, before, ":", color=color)
    left.set(xlabel="radius", ylabel="mean cost", title="After the shift (dotted: training years)")
    left.legend()

    radius, prices = 100.0, jnp.array([3.0, 1.0])
    order = order_at(prices, np.float64(radius), early)
    worst = jax.device_get(worst_case(prices, radius, order, early))
    right.ecdf(early, color="tab:blue", label="to 1898")
    right.ecdf(
        worst.points.ravel(), worst.distribution.ravel(), color="tab:red", label="worst case"
    )
    right.ecdf(late, color="grey", label="from 1904")
    right.axvline(order, color="black", linestyle="--", linewidth=1)
    right.set(xlabel="demand (dashed: the order)", title=f"Radius {radius:g}, leftovers cost 3")
    right.legend()
    plt.savefig(options.save, dpi=110)
    print(f"Saved {options.save}")


if __name__ == "__main__":
    main()
