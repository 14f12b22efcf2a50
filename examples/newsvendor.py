"""A newsvendor who trains before a real shift in demand, and is judged after it.

    python examples/newsvendor.py

Demand is the Nile's yearly flow at Aswan, which statsmodels ships. Its mean fell from 1098 to 850
after 1898. The order minimises the worst expected cost over a Wasserstein ball around the early
years. The ball does not know which way demand will move, so both kinds of vendor are shown.
"""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import nile

import jaxgap as jg

GRID = np.arange(400, 1801, 20)
# A ball with this type-2 Wasserstein radius has its square as the budget.
RADII = np.arange(0, 301, 25)
# The cost of a unit left over, and of a unit short.
VENDORS = {"leftovers cost 3, shortages 1": (3, 1), "leftovers cost 1, shortages 3": (1, 3)}


def cost_of(order, demand, prices):
    return jnp.maximum(prices[0] * (order - demand), prices[1] * (demand - order))


def ball_around(counts, radius):
    return jg.WassersteinAmbiguitySet(counts, (GRID[:, None] - GRID) ** 2, radius**2)


def robust_order(counts, radius, prices):
    ball = ball_around(counts, radius)
    start = counts @ GRID / counts.sum()
    return jg.minimize(
        lambda order: ball.worst_case_expectation(cost_of(order, GRID, prices)), start
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--save", default="newsvendor.png", help="where the picture goes")
    options = parser.parse_args()

    flows = nile.load_pandas().data
    early, late = (
        flows.volume[years].to_numpy() for years in (flows.year <= 1898, flows.year > 1898)
    )
    counts = np.bincount(np.abs(early[:, None] - GRID).argmin(axis=1), minlength=len(GRID))
    sweep = jax.jit(jax.vmap(robust_order, (None, 0, None)))

    _, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    for (name, prices), color in zip(VENDORS.items(), ("tab:green", "tab:purple"), strict=True):
        found = sweep(counts, RADII, np.array(prices))
        before, after = (
            cost_of(found.params[:, None], d, prices).mean(axis=1) for d in (early, late)
        )
        print(f"\n{name}\n radius   order  worst case  to 1898  after 1898")
        for row in np.column_stack([RADII, found.params, found.loss, before, after])[::2]:
            print("{:7.0f} {:7.0f} {:11.0f} {:8.0f} {:11.0f}".format(*row))
        print(f"Best after the shift: radius {RADII[after.argmin()]}.")
        left.plot(RADII, after, "o-", color=color, label=name)
        left.plot(RADII, before, ":", color=color)
    left.set(xlabel="radius", ylabel="mean cost", title="After the shift (dotted: training years)")
    left.legend()

    radius, prices = 100, (3, 1)
    order = sweep(counts, RADII, np.array(prices)).params[RADII.tolist().index(radius)]
    worst = ball_around(counts, radius).worst_case(cost_of(order, GRID, prices))
    jg.plot.worst_case(counts, worst, GRID, ax=right)
    right.axvline(order, color="black", linestyle="--", linewidth=1)
    right.set(xlabel="demand (dashed: the order)", title=f"Radius {radius}, leftovers cost 3")
    plt.savefig(options.save, dpi=110)
    print(f"Saved {options.save}")


if __name__ == "__main__":
    main()
