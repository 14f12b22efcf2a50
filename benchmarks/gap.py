"""The gaps: 20,000 pairs without a matrix, batches beside SciPy, and the generic wrapper's cost."""

import resource
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import linear_sum_assignment

import jaxgap as jg
from benchmarks.harness import hardware, print_table, time_best, time_once

WEIGHTS = np.array([2.0, 1.0])
gap_and_gradient = jax.jit(
    jax.value_and_grad(lambda cost, pairs: jg.transport_gap(cost, pairs).mean())
)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )


def large(name, clouds):
    x, y = clouds
    cost, observed = jg.DiagonalCost(WEIGHTS), jg.Pairs(x, y)
    seconds, (gap, _) = time_once(partial(gap_and_gradient, cost, observed))
    megabytes = peak_megabytes()
    # Any column duals bound the least cost from below, so the solver's own certify its answer.
    _, info = jg.transport_gap(cost, observed, return_info=True)
    x, y = (side - side.mean(0) for side in np.array([x, y], float) * np.sqrt(WEIGHTS / 2))
    duals = np.asarray(info.duals) + (y**2).sum(1)
    reduced = (y**2).sum(1) - duals
    least = np.mean([point @ point + (reduced - 2 * y @ point).min() for point in x]) + duals.mean()
    assert abs(((x - y) ** 2).sum(1).mean() - least - gap) < 1e-4 * gap, "the duals disagree"
    return name, seconds, megabytes


def scipy_gap_and_gradient(x, y):
    gradient = np.zeros(2)
    for own_x, own_y in zip(
        x - x.mean(1, keepdims=True), y - y.mean(1, keepdims=True), strict=True
    ):
        left = own_x * WEIGHTS
        costs = (left * own_x).sum(1)[:, None] / 2 + own_y**2 @ WEIGHTS / 2 - left @ own_y.T
        gradient += (own_x * (own_y[linear_sum_assignment(costs)[1]] - own_y)).mean(0) / len(x)
    return gradient @ WEIGHTS, gradient


def batch(groups, pairs):
    x, y = jg.datasets.gaussian_mixtures(jax.random.key(1), (groups, pairs))
    ours = partial(gap_and_gradient, jg.DiagonalCost(WEIGHTS), jg.Pairs(x, y))
    first, _ = time_once(ours)
    seconds, (gap, gradient) = time_best(ours)
    peer, expected = time_best(partial(scipy_gap_and_gradient, *np.array([x, y], float)))
    np.testing.assert_allclose([gap, *gradient.weights], np.hstack(expected), rtol=1e-3)
    return f"{groups} x {pairs}", first, seconds * 1e3, peer * 1e3, peer / seconds


def wrapper(name, objective, argmin, params, observed):
    """The wrapped gap's value and gradient, beside the same written out by hand."""

    def by_hand(params, observed):
        best = argmin(jax.lax.stop_gradient(params))
        return objective(params, observed) - objective(params, best)

    timings = []
    for gap in (jg.make_gap_loss(objective, argmin), by_hand):
        timings.append(partial(jax.jit(jax.value_and_grad(gap)), params, observed))
        timings[-1]()
    solver = partial(jax.jit(argmin), params)
    solver()
    (wrapped, found), (direct, expected), (alone, _) = map(time_best, [*timings, solver])
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
    return name, wrapped * 1e3, direct * 1e3, alone * 1e3, wrapped / direct, wrapped / alone


def wrapped_problems():
    rng = np.random.default_rng(0)
    for size in (64, 400):
        rows = jnp.arange(size)
        x, y = jg.datasets.gaussian_mixtures(jax.random.key(2), size)
        yield wrapper(
            f"assignment, n = {size}",
            lambda weights, z, x=x, y=y: jnp.sum((x - y[z]) ** 2 @ weights),
            lambda weights, x=x, y=y: (
                jg.assign((x[:, None] - y) ** 2 @ weights, throw=False).columns
            ),
            jnp.asarray(WEIGHTS),
            rows,
        )
    yield wrapper(
        "the 100 cheapest of 10,000",
        lambda prices, chosen: prices[chosen].sum(),
        lambda prices: jnp.argsort(prices)[:100],
        jnp.asarray(rng.normal(size=10_000)),
        jnp.arange(100),
    )


def main():
    print(hardware())
    print("\nGap and gradient of 20,000 pairs in one group. The first row includes compilation.")
    clouds = {
        "mixtures": jg.datasets.gaussian_mixtures(jax.random.key(0), 20_000),
        "one Gaussian": np.random.default_rng(0).normal(size=(2, 20_000, 2)).astype("float32"),
    }
    print_table(
        ["clouds", "seconds", "the process's peak memory, MB"],
        (large(*case) for case in clouds.items()),
    )
    print("\nGap and gradient on mixtures, on one device.")
    sizes = [(1024, 16), (64, 64), (4, 400)]
    header = ["groups x pairs", "first call, s", "jaxgap, ms", "SciPy, ms", "speed-up"]
    print_table(header, (batch(*size) for size in sizes))
    print("\n`make_gap_loss` around a JAX solver: value and gradient.")
    header = ["problem", "wrapped, ms", "by hand, ms", "solver alone, ms"]
    print_table([*header, "over by hand", "over solver alone"], wrapped_problems())


if __name__ == "__main__":
    main()
