"""Every public function through each interface, at a usual size and at ten times that.

python -m benchmarks.interfaces [NAME ...]

Inputs come from heavy-tailed 3-d clouds, to which nothing was tuned. One device, float32.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from scipy import optimize, special

import jaxgap as jg
from benchmarks import ambiguity as plain
from benchmarks.harness import hardware, peer, print_table, time_best, time_once

ot = peer("ot")
WEIGHTS = np.array([3.0, 1.0, 0.3])
COPIES = 4  # under vmap


class Case(NamedTuple):
    call: Callable  # of one float array
    argument: Any
    baseline: str
    run_baseline: Callable | None
    agree: bool = True  # whether the baseline computes the same thing
    ways: tuple = ("jit", "vmap", "grad")


def clouds(*shape):
    return np.random.default_rng(7).standard_t(5, (2, *shape, 3))


def distances(x, y, weights=WEIGHTS):
    return (x[:, None] - y) ** 2 @ weights / 2


def best_columns(cost):
    return optimize.linear_sum_assignment(cost)[1]


def least(cost):
    return cost[optimize.linear_sum_assignment(cost)].sum()


def matched(n, noise=0.0, groups=4):
    x, y = clouds(groups, n)
    y = np.stack([b[best_columns(distances(a, b))] for a, b in zip(x, y, strict=True)])
    y += noise * np.random.default_rng(8).normal(size=y.shape)
    costs = [distances(a, b, np.ones(3)) for a, b in zip(x, y, strict=True)]
    return jg.Pairs(x, y), lambda: np.array([(c.trace() - least(c)) / n for c in costs])


def assignments(n):
    x, y = clouds(n)
    cost = distances(x, y)
    columns = partial(best_columns, cost)
    yield "assign", Case(lambda c: jg.assign(c).value, cost, "SciPy", partial(least, cost))
    pairs_of = lambda c: jg.linear_sum_assignment(c)[1]  # noqa: E731
    yield "linear_sum_assignment", Case(pairs_of, cost, "SciPy", columns, False, ("jit", "vmap"))
    predict = partial(jg.predict, jg.DiagonalCost(WEIGHTS), y=jnp.float32(y))
    yield "predict", Case(predict, x, "SciPy", columns, False, ("jit", "vmap"))
    rows = jnp.arange(n)
    forward = (lambda c, z: c[rows, z].sum()), (lambda c: jg.assign(c).columns)
    optimal, gap = jg.make_optimal_value(*forward), jg.make_gap_loss(*forward)
    yield "make_optimal_value", Case(optimal, cost, "SciPy", partial(least, cost))
    missed = lambda: cost.trace() - least(cost)  # noqa: E731
    yield "make_gap_loss", Case(lambda c: gap(c, rows), cost, "SciPy", missed)
    on_host = jg.host_solver(best_columns, like=rows)
    yield "host_solver", Case(on_host, cost, "SciPy", columns, False, ("jit", "vmap"))
    a, b = np.random.default_rng(9).dirichlet(np.ones(n), 2)
    moved = partial(jg.transport, a=jnp.float32(a), b=jnp.float32(b))
    emd = ot and partial(ot.emd2, a, b, cost, numItermax=10**9)
    yield "transport", Case(lambda c: moved(c).value, cost, "POT", emd)
    sinkhorn = ot and partial(ot.sinkhorn, a, b, cost, 1.0, stopThr=1e-6)
    smooth = lambda c: moved(c, epsilon=1.0).value  # noqa: E731
    yield "transport, entropic", Case(smooth, cost, "POT", sinkhorn, False)


def learning(n):
    (pairs, gaps), (noisy, _) = matched(n), matched(n, noise=1.0)
    ones, solve_once, truth = np.ones(3), "one SciPy solve a group", jg.DiagonalCost(WEIGHTS)

    def of_weights(function, baseline=solve_once, agree=False, **options):
        return Case(lambda w: function(jg.DiagonalCost(w)), ones, baseline, gaps, agree, **options)

    no_grad = {"ways": ("jit", "vmap")}
    yield "transport_gap", of_weights(lambda c: jg.transport_gap(c, pairs), "SciPy", True)
    yield "transport_gap, entropic", of_weights(lambda c: jg.transport_gap(c, noisy, 1.0))
    yield "relative_gap", of_weights(lambda c: jg.relative_gap(c, pairs))
    fit = partial(jg.fit, progress=False)
    yield "fit", of_weights(lambda c: fit(c, pairs).loss, **no_grad)
    yield "fit, smooth", of_weights(lambda c: fit(c, noisy, 1.0).loss, **no_grad)
    path = partial(jg.fit_path, observed=noisy, l1=[0.1, 0.03, 0.01])
    yield "fit_path, 3 strengths", of_weights(lambda c: path(c).loss, **no_grad)
    errors = lambda w: jg.standard_errors(jg.DiagonalCost(w), noisy).weights  # noqa: E731
    if wanted("standard_errors"):
        estimate = fit(truth, noisy, 1.0).cost.weights
        yield "standard_errors", Case(errors, estimate, solve_once, gaps, False, ("jit", "vmap"))
    yield "gap_curve", of_weights(lambda c: jg.gap_curve(c, truth, pairs).error, **no_grad)
    report = lambda w: jg.stability(jg.DiagonalCost(w), pairs).lower  # noqa: E731
    yield "stability", Case(report, WEIGHTS, solve_once, gaps, False, ())


def worst_cases(n):
    rng = np.random.default_rng(10)
    p, loss = rng.dirichlet(np.ones(n)), rng.standard_t(5, n)
    sets = {
        "KL": (jg.KLAmbiguitySet, plain.numpy_kl),
        "chi-square": (jg.ChiSquareAmbiguitySet, plain.numpy_chi_square),
        "total variation": (jg.TotalVariationAmbiguitySet, plain.numpy_total_variation),
        "CVaR": (jg.CVaRAmbiguitySet, plain.numpy_cvar),
        "phi": (partial(jg.PhiAmbiguitySet, phi=lambda t: (t - 1) ** 2), plain.numpy_chi_square),
    }
    for name, (make, solve) in sets.items():
        value = lambda solve=solve: solve(p, loss, 0.2) @ loss  # noqa: E731
        yield f"worst case, {name}", Case(make(p, 0.2).worst_case_expectation, loss, "NumPy", value)
    spectrum = np.arange(n) / (n * (n - 1) / 2)
    by_sort = lambda: np.sort(loss) @ spectrum  # noqa: E731
    ball = jg.SpectralAmbiguitySet(spectrum)
    yield "worst case, spectral", Case(ball.worst_case_expectation, loss, "NumPy", by_sort)

    def extremile():
        order = np.argsort(loss)
        return np.diff(np.r_[0, p[order].cumsum()] ** 2) @ loss[order]

    ball = jg.SpectralAmbiguitySet.extremile(2, p)
    yield "worst case, extremile", Case(ball.worst_case_expectation, loss, "NumPy", extremile)
    groups, state, ball = rng.integers(10, size=n), jg.GroupLosses(10), jg.KLAmbiguitySet(None, 0.2)

    sizes = np.abs(loss)

    def of_means():
        means = np.bincount(groups, sizes) / np.bincount(groups)
        return plain.numpy_kl(np.full(10, 0.1), means, 0.2) @ means

    step = partial(jg.worst_case_groups, ball, groups=jnp.asarray(groups), state=state)
    yield "worst_case_groups, 10 groups", Case(lambda x: step(x)[0], sizes, "NumPy", of_means)
    quantile = lambda: special.chdtri(1, 0.05) / (2 * n)  # noqa: E731
    radius = partial(jg.KLAmbiguitySet.confidence_radius, n)
    yield "confidence_radius", Case(radius, 0.95, "SciPy", quantile)
    ball, q = jg.KLAmbiguitySet(p, 0.2), rng.dirichlet(np.ones(n))
    divergence = lambda: special.rel_entr(q, p).sum()  # noqa: E731
    yield "divergence, KL", Case(ball.divergence, q, "SciPy", divergence)
    inside = lambda: divergence() <= 0.2  # noqa: E731
    yield "contains, KL", Case(ball.contains, q, "SciPy", inside, ways=("jit", "vmap"))
    prices, losses = np.c_[np.zeros(n), rng.random((n, 7))], rng.standard_t(5, (n, 8))
    ball = jg.WassersteinAmbiguitySet.from_candidates(p, prices, 0.1)
    one_pass = "one NumPy pass of the dual", lambda: (losses - prices).max(1), False
    yield "worst case, 8 candidates", Case(ball.worst_case_expectation, losses, *one_pass)
    scores, labels = jnp.float32(loss.reshape(-1, 100)), jnp.arange(n // 100) % 100
    theirs = jax.jit(optax.losses.softmax_cross_entropy_with_integer_labels)
    ours = partial(jg.fenchel_young_loss, observed=labels, regularizer="logistic")
    yield "fenchel_young_loss", Case(ours, scores, "optax", partial(theirs, scores, labels))


def others(n):
    x, y = clouds(n)
    cost, loss = distances(x, x), y[:, 0]
    one_pass = "one NumPy pass of the dual", lambda: (loss - cost).max(1), False
    ball = jg.WassersteinAmbiguitySet(None, cost, 0.1)
    yield "worst case, Wasserstein", Case(ball.worst_case_expectation, loss, *one_pass)
    ball = jg.WassersteinAmbiguitySet.from_points(None, x, jg.DiagonalCost(WEIGHTS), 0.1)
    yield "worst case, from points", Case(ball.worst_case_expectation, loss, *one_pass)

    def sinkhorn_dual(price):
        return price * (1 + 0.1 * special.logsumexp((loss / price - cost) / 0.1, 1, 1 / n).mean())

    def by_brent():
        return optimize.minimize_scalar(
            sinkhorn_dual, bounds=(0.01, 100), options={"xatol": 1e-3}
        ).fun

    ball = jg.SinkhornAmbiguitySet(None, cost, 1.0, 0.1)
    yield "worst case, Sinkhorn", Case(ball.worst_case_expectation, loss, "SciPy", by_brent)

    def squared(slopes, x, target):
        return (x @ slopes - target) ** 2

    def nearby(slopes, data=(jnp.float32(x), jnp.float32(loss))):  # noqa: B008
        return jg.worst_case_nearby(jax.tree_util.Partial(squared, slopes), *data, radius=0.1).value

    exact = lambda: (squared(WEIGHTS, x, loss).mean() ** 0.5 + (WEIGHTS @ WEIGHTS / 10) ** 0.5) ** 2  # noqa: E731
    yield "worst_case_nearby", Case(nearby, WEIGHTS, "the closed form", exact)

    def bound(radius, losses):
        return jg.KLAmbiguitySet(None, radius).worst_case_expectation(losses)

    def missed(bound, losses):
        return jnp.maximum(bound - losses, 3 * (losses - bound))

    def sweep():
        return [plain.numpy_kl(np.full(n, 1 / n), loss, radius) for radius in [*radii] * 5]

    radii = np.geomspace(0.01, 1, 8)
    chosen = lambda losses: jg.choose_radius(bound, missed, radii, losses).params  # noqa: E731
    yield "choose_radius, 8 radii", Case(chosen, loss, "40 NumPy solves", sweep, False)

    def regression(numpy, slopes):
        return numpy.logaddexp(0, x @ slopes * numpy.sign(loss)).mean()

    def by_scipy():
        return optimize.minimize(partial(regression, np), np.ones(3)).fun

    objective = partial(regression, jnp)
    found = lambda start: jg.minimize(objective, start, progress=False).loss  # noqa: E731
    yield "minimize", Case(found, np.ones(3), "SciPy", by_scipy, ways=("jit", "vmap"))
    square = (cost - cost.mean())[: n // 10, : n // 10]
    project = lambda matrix: jg.project_metric(jg.MahalanobisCost(matrix)).matrix  # noqa: E731
    eigh = partial(np.linalg.eigh, square)
    yield "project_metric, n / 10", Case(project, square, "NumPy's eigh", eigh, False)
    project = jg.reference_projection(jnp.dot, loss, x.T[:1], x.T[1:2])
    normal = x[:, 1] - x[:, 0]
    onto_plane = lambda: loss + normal * (1 - normal @ loss) / (normal @ normal)  # noqa: E731
    yield "reference_projection's result", Case(project, loss, "NumPy", onto_plane)


def helpers(n):
    """What runs on the host, or takes no float array: their argument is ignored."""
    rng, key = np.random.default_rng(11), jax.random.key(0)

    def eager(call, baseline="", run_baseline=None):
        return Case(lambda _: call(), 0.0, baseline, run_baseline, False, ())

    sample = partial(jg.datasets.gaussian_mixtures, key, n)
    yield "gaussian_mixtures", eager(sample, "NumPy's normals", partial(rng.normal, size=(n, 6)))
    groups = [jg.Pairs(*clouds(5 + k % 7)) for k in range(n // 10)]
    yield "Pairs.stack, n / 10 groups", eager(partial(jg.Pairs.stack, groups))
    rows = pd.DataFrame({"origin": np.arange(10 * n) // 50, "destination": np.arange(10 * n) % 50})
    rows["amount"] = rng.random(len(rows))
    table = partial(
        jg.Flows.from_table, rows.origin, rows.destination, rows.amount, rows[["amount"]]
    )
    pivot = partial(rows.pivot, index="origin", columns="destination")
    yield "Flows.from_table, 10 n rows", eager(table, "pandas's pivot", pivot)

    def drawn(plot, *args):
        def draw():
            figure = Figure()
            plot(*args, ax=figure.add_subplot())
            FigureCanvasAgg(figure).draw()

        return draw

    x, y = clouds(n)[..., :2]
    pairs, start = matched(n // 10, groups=1)[0], jg.DiagonalCost(np.ones(3))
    pictures = {
        "pairing": (x, y),
        "gap_curve": (jg.gap_curve(start, jg.DiagonalCost(WEIGHTS), pairs),),
        "history": (jg.fit(start, pairs, progress=False),),
        "metric": (jg.MahalanobisCost(np.eye(n // 100)),),
        "worst_case": (None, jg.KLAmbiguitySet(None, 0.1).worst_case(x[:, 0])),
    }
    for name, args in pictures.items():
        picture, empty = drawn(getattr(jg.plot, name), *args), drawn(lambda ax: None)
        yield f"plot.{name}, drawn", eager(picture, "empty axes", empty)


def wanted(name):
    return not sys.argv[1:] or any(part in name for part in sys.argv[1:])


def milliseconds(function, *args):
    return 1e3 * time_best(partial(function, *args), 0.1)[0]


def measure(case, every_way):
    argument = jnp.asarray(case.argument, "float32")
    first, found = time_once(partial(case.call, argument))
    eager, baseline = milliseconds(case.call, argument), None
    if case.run_baseline:
        seconds, expected = time_best(case.run_baseline, 0.1)
        baseline = 1e3 * seconds
        if case.agree:
            np.testing.assert_allclose(found, expected, rtol=2e-4, atol=1e-6)
    ways = {
        "jit": (case.call, argument, 1),
        "vmap": (jax.vmap(case.call), jnp.stack([argument] * COPIES), COPIES),
        "grad": (jax.grad(lambda argument: case.call(argument).sum()), argument, 1),
    }
    times = dict.fromkeys(ways)
    for way in case.ways if every_way else ():
        function, given, count = ways[way]
        times[way] = milliseconds(jax.jit(function).lower(given).compile(), given) / count
    return first, eager, *times.values(), baseline


def rows():
    sizes = {assignments: 150, learning: 60, worst_cases: 20_000, others: 300, helpers: 300}
    for group, n in sizes.items():
        for (name, small), (_, large) in zip(group(n), group(10 * n), strict=True):
            if wanted(name):
                *times, baseline = measure(small, every_way=True)
                _, eager, *_, large_baseline = measure(large, every_way=False)
                yield name, n, *times, eager, small.baseline, baseline, large_baseline


if __name__ == "__main__":
    print(hardware())
    header = ["Function", "n", "First call s", "Eager ms", "jit", "vmap, each", "grad"]
    print_table([*header, "Eager at 10 n", "Baseline", "Its ms", "At 10 n"], rows())
