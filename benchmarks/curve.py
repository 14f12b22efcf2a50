"""`gap_curve` beside the same trace on SciPy's solver, the explorer's response, and named losses.

python -m benchmarks.curve
"""

import math

import jax
import numpy as np
import optax
from scipy.optimize import linear_sum_assignment

import jaxgap as jg
from benchmarks.harness import hardware, peer, print_table, time_best, time_once


def scipy_trace(first, last, tolerance):
    """Split at the tangents' crossing until every chord is within the tolerance."""

    def solve(t):
        matched = linear_sum_assignment((1 - t) * first + t * last)
        at_0, at_1 = (np.diag(cost).mean() - cost[matched].mean() for cost in (first, last))
        return t, (1 - t) * at_0 + t * at_1, at_1 - at_0

    def refine(left, right):
        (a, gap_a, slope_a), (b, gap_b, slope_b) = left, right
        chord = (gap_b - gap_a) / (b - a)
        step = (b - a) * (slope_b - chord) / max(slope_b - slope_a, 1e-300)
        if step * (chord - slope_a) <= tolerance:
            return [right]
        middle = solve(a + step)
        return refine(left, middle) + refine(middle, right)

    start = solve(0)
    return np.array([start, *refine(start, solve(1))])[:, :2].T


def curve_rows(tolerance=1e-3):
    ends = [jg.DiagonalCost([theta, 1]) for theta in (0.2, 2.6)]
    for n, seed in ((100, 0), (400, 0), (400, 1), (400, 2)):
        x, y = map(np.asarray, jg.datasets.gaussian_mixtures(jax.random.key(seed), n))
        squares = (x[:, None].astype(float) - y) ** 2 / 2
        order = linear_sum_assignment(squares.sum(axis=2))[1]
        pairs, matrices = jg.Pairs(x, y[order]), [squares[:, order] @ [t, 1] for t in (0.2, 2.6)]

        def run(pairs=pairs):
            return jg.gap_curve(*ends, pairs, tolerance)

        first, _ = time_once(run)
        ours, curve = time_best(run)
        theirs, (t, gap) = time_once(lambda matrices=matrices: scipy_trace(*matrices, tolerance))
        assert np.abs(np.interp(t, curve.t, curve.gap) - gap).max() <= curve.error <= tolerance
        yield n, seed, first, 1e3 * ours, len(curve.t), 1e3 * theirs, len(t), theirs / ours


def explorer_rows(matplotlib):
    matplotlib.use("agg")
    from jaxgap.explorer import Explorer, Sample

    view = Explorer(n=400)
    moves = [time_once(lambda t=t: view.theta.set_val(t))[0] for t in np.linspace(0.2, 2.6, 20)]
    curves = [time_once(lambda seed=seed: Sample(seed).curve(400))[0] for seed in range(1, 8)]
    sizes = [time_once(lambda n=n: view.size.set_val(math.log(n)))[0] for n in range(393, 400)]
    for action, seconds in [
        ("A move of theta, drawn", moves),
        ("A new sample and its curve, computed", curves),
        ("A move of n, computed and drawn", sizes),
    ]:
        yield action, 1e3 * float(np.median(seconds)), 1e3 * max(seconds)


def loss_rows():
    peers = {
        "perceptron": optax.losses.multiclass_perceptron_loss,
        "logistic": optax.losses.softmax_cross_entropy_with_integer_labels,
        "sparsemax": optax.losses.multiclass_sparsemax_loss,
    }
    rng = np.random.default_rng(0)
    scores, labels = jax.device_put((rng.normal(size=(1024, 100)), rng.integers(0, 100, 1024)))

    def time_loss(loss):
        run = jax.jit(jax.value_and_grad(lambda scores, labels: loss(scores, labels).mean()))
        run(scores, labels)
        return time_best(lambda: run(scores, labels), 0.1)

    for name, loss in peers.items():
        ours, found = time_loss(lambda *data, name=name: jg.fenchel_young_loss(*data, name))
        theirs, expected = time_loss(loss)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)
        yield name, 1e3 * ours, 1e3 * theirs, theirs / ours


def main():
    print(hardware())
    header = ["n", "Seed", "First call s", "jaxgap ms", "Solves", "SciPy ms", "Solves", "Speed-up"]
    print_table(header, curve_rows())
    if matplotlib := peer("matplotlib"):
        print_table(["Explorer at n = 400", "Median ms", "Worst ms"], explorer_rows(matplotlib))
    header = ["Fenchel-Young, 1024 x 100, with gradient", "jaxgap ms", "optax ms", "Speed-up"]
    print_table(header, loss_rows())


if __name__ == "__main__":
    main()
