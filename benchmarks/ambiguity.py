"""Worst-case expectations, value and gradient in float32, beside optora and plain NumPy.

python -m benchmarks.ambiguity [divergences] [wasserstein] [points]
"""

import resource
import sys

import jax
import numpy as np
from scipy.optimize import brentq

import jaxgap as jg
from benchmarks.harness import hardware, peer, print_table, time_best, time_once


def numpy_kl(p, loss, radius):
    centred = loss - loss.max()

    def excess(steepness):
        weights = p * np.exp(steepness * centred)
        total = weights.sum()
        return steepness * (weights @ centred) / total - np.log(total) - radius

    high = 1 / float(loss.std())
    while excess(high) < 0:
        high *= 2
    q = p * np.exp(brentq(excess, 0, high, rtol=1e-6) * centred)
    return q / q.sum()


def numpy_chi_square(p, loss, radius):
    """The closed form on the points that keep mass, dropping points until none is negative."""
    kept = p
    while True:
        mass = kept.sum()
        deviation = loss - kept @ loss / mass
        slope = np.sqrt((mass * (1 + radius) - 1) * mass / (kept @ deviation**2))
        q = kept / mass * (1 + slope * deviation)
        if q.min() >= 0:
            return q
        kept = kept * (q > 0)


def lowest_mass(p, loss, mass):
    """The part of `p` on the lowest losses that sums to `mass`."""
    order = np.argsort(loss)
    part, ranked = np.empty_like(p), p[order]
    part[order] = np.minimum(np.maximum(mass - ranked.cumsum(dtype=float) + ranked, 0), ranked)
    return part


def numpy_total_variation(p, loss, radius):
    q = p - lowest_mass(p, loss, radius)
    q[loss.argmax()] += radius
    return q


def numpy_cvar(p, loss, tail):
    return lowest_mass(p, -loss, tail) / tail


DIVERGENCES = {
    "KL": ("KLAmbiguitySet", numpy_kl),
    "Chi-square": ("ChiSquareAmbiguitySet", numpy_chi_square),
    "Total variation": ("TotalVariationAmbiguitySet", numpy_total_variation),
    "CVaR": ("CVaRAmbiguitySet", numpy_cvar),
}


def time_ours(ball, loss):
    """Seconds and the value. The set is an argument, so nothing is prepared when compiling."""
    run = jax.jit(jax.value_and_grad(lambda loss, ball: ball.worst_case_expectation(loss)))
    on_device = jax.device_put(loss)
    run(on_device, ball)
    seconds, (value, q) = time_best(lambda: run(on_device, ball), 0.15)
    np.testing.assert_allclose(np.asarray(q, float) @ loss, value, rtol=1e-4)
    return seconds, float(value)


def time_in_loop(make, p, loss, radius, count=20):
    """Seconds a problem when one compiled call solves many in turn, as a training loop does."""

    def solve(problem):
        return jax.value_and_grad(make(problem[0], radius).worst_case_expectation)(problem[1])

    run = jax.jit(lambda problems: jax.lax.map(solve, problems))
    problems = jax.device_put([np.stack([np.roll(x, k) for k in range(count)]) for x in (p, loss)])
    run(problems)
    return time_best(lambda: run(problems), 0.1)[0] / count


def time_optora(optora, name, arrays, radius, loss, value):
    """Seconds and the relative error, or None twice where optora has no such set."""
    if not hasattr(optora, name):
        return None, None
    import torch

    # Its smooth sets need a solver. These settings are much quicker than the solver's defaults.
    smooth = name.startswith(("KL", "Chi"))
    options = {"dual_solver": optora.GradientDescent(step_size=1.0, tol=1e-3)} if smooth else {}
    arrays, loss = [*map(torch.tensor, arrays)], torch.tensor(loss, requires_grad=True)

    def run():
        # A new set each time, since an old one would start from its last answer.
        ball = getattr(optora, name)(*arrays, radius, **options)
        found = ball.worst_case_expectation(loss)
        return found.item(), torch.autograd.grad(found, loss)

    seconds, (found, _) = time_best(run, 0.1)
    return seconds, abs(found / value - 1)


def milliseconds(seconds):
    return None if seconds is None else 1e3 * seconds


def problem(n):
    rng = np.random.default_rng(n)
    p, loss = rng.random(n), rng.normal(size=n)
    return (p / p.sum()).astype("float32"), loss.astype("float32"), rng.normal(size=(n, 2))


def divergence_rows(optora, radius=0.1):
    for label, (name, plain) in DIVERGENCES.items():
        for n in (10**3, 10**5, 10**6):
            p, loss, _ = problem(n)
            ours, value = time_ours(getattr(jg, name)(p, radius), loss)

            def run_numpy(plain=plain, p=p, loss=loss):
                q = plain(p, loss, radius)
                return q @ loss, q

            numpy, (expected, _) = time_best(run_numpy, 0.15)
            np.testing.assert_allclose(value, expected, rtol=1e-3)
            theirs, error = time_optora(optora, name, [p], radius, loss, value)
            fastest = min(numpy, theirs or np.inf)
            looped = (
                fastest / time_in_loop(getattr(jg, name), p, loss, radius) if n < 10**4 else None
            )
            yield label, n, *map(milliseconds, (ours, numpy, theirs)), error, fastest / ours, looped


def wasserstein_rows(optora, radius=0.05):
    for n in (100, 1000, 4000):
        p, loss, x = problem(n)
        cost = np.linalg.norm(x[:, None] - x, axis=2).astype("float32")
        ball = jg.WassersteinAmbiguitySet(p, cost, radius)
        ours, value = time_ours(ball, loss)
        price = float(ball.worst_case(loss).multiplier)
        np.testing.assert_allclose(value, price * radius + p @ (loss - price * cost).max(1), 1e-5)
        theirs, error = time_optora(
            optora, "WassersteinAmbiguitySet", [p, cost], radius, loss, value
        )
        yield n, milliseconds(ours), milliseconds(theirs), error, theirs and theirs / ours


def points_rows(n=50_000, radius=0.001):
    p, loss, x = problem(n)

    def value(metric, loss):
        worst = jg.WassersteinAmbiguitySet.from_points(p, x, metric, radius).worst_case(loss)
        return worst.value, worst

    run = jax.jit(jax.value_and_grad(value, (0, 1), has_aux=True))
    seconds, ((_, worst), _) = time_once(lambda: run(jg.DiagonalCost([1, 1]), loss))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e6
    )
    # The plan spends the budget, and in a sample of rows no move beats its own at the final price.
    first, second = np.asarray(worst.plan.columns).T
    paid = [((x - x[column]) ** 2).sum(1) / 2 for column in (first, second)]
    weight, price = np.asarray(worst.plan.weight), float(worst.multiplier)
    np.testing.assert_allclose(p @ (weight * paid[0] + (1 - weight) * paid[1]), radius, 1e-3)
    for i in range(0, n, 500):
        best = (loss - price * ((x[i] - x) ** 2).sum(1) / 2).max()
        np.testing.assert_allclose(loss[first[i]] - price * paid[0][i], best, atol=1e-4)
    yield n, seconds, peak


def main(parts):
    print(hardware())
    if "points" in parts:  # First, since the peak memory is that of the whole process.
        print_table(
            ["Wasserstein from points, n", "Seconds with compiling", "Peak GB"], points_rows()
        )
    optora = peer("optora") if parts != ["points"] else None
    if "divergences" in parts:
        header = ["Set", "n", "jaxgap ms", "NumPy ms", "optora ms", "optora's error", "Speed-up"]
        print_table([*header, "Inside a compiled loop"], divergence_rows(optora))
    if "wasserstein" in parts:
        header = ["Wasserstein, n", "jaxgap ms", "optora ms", "optora's error", "Speed-up"]
        print_table(header, wasserstein_rows(optora))


if __name__ == "__main__":
    main(sys.argv[1:] or ["points", "divergences", "wasserstein"])
