"""Every use of jaxgap beside its peers on whatever device JAX finds, with every answer checked.

python -m benchmarks.device [--quick] [--out FOLDER] [--minutes 5]

It writes device.json and device.png, and needs no network. Inputs start on the device, so a CPU
peer's time includes fetching them and sending its answer back. A case that fails is recorded, and
so is one that would begin too late to end in time.
"""

import argparse
import json
import os
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too.

import jax
import jax.numpy as jnp
import numpy as np
from optax.assignment import hungarian_algorithm

import jaxgap as jg
from benchmarks import fit as fitting
from benchmarks.assignment import assert_agree, by_row, cpu_peers, totals
from benchmarks.families import sample
from benchmarks.harness import hardware, peer, print_table, time_best
from jaxgap._solvers.assignment import dispatch
from jaxgap._solvers.assignment.problem import Problems

HEADER = ["case", "solver", "ms", "times jaxgap's"]
# Past this size optax takes most of a minute.
OPTAX_SIZE = 128
# No case begins with fewer seconds left than this.
LONGEST_CASE = 45


def compiled(function, *args):
    return partial(jax.jit(function).lower(*args).compile(), *args)


def on_every_core(solve, *arrays):
    """`solve` for each problem in float64, from the device and back."""
    # Fresh arrays each time, since JAX keeps the host copy of one that it has fetched.
    problems = [np.asarray(array + 0, np.float64) for array in arrays]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return jnp.asarray(np.array(list(pool.map(solve, *problems)), "float32"))


def on_device(costs, torch_peer):
    """Each solver as a call that leaves its answer on the device, and how to read the columns."""
    backends = ["cpu" if jax.default_backend() == "cpu" else "auto", "xla"]
    if not dispatch.kernel_obstacle(costs):
        _, certified = jax.jit(dispatch.run_kernel)(Problems(costs, None, None, None))
        assert certified.all(), "the kernel's answer would be solved a second time"
        backends[0] = "mosaic"
    for backend in dict.fromkeys(backends):
        solve = partial(jg.assign, backend=backend, throw=False)
        yield f"jaxgap {backend}", compiled(solve, costs), lambda found: found.columns
    if costs.shape[-1] <= OPTAX_SIZE:
        yield "optax", compiled(jax.vmap(hungarian_algorithm), costs), by_row
    if torch_peer:
        import torch

        tensor = torch.tensor(
            np.asarray(costs), device="cuda" if torch.cuda.is_available() else "cpu"
        )

        def solve_with_torch():
            columns = torch_peer.batch_linear_assignment(tensor)
            if tensor.is_cuda:
                torch.cuda.synchronize()
            return columns

        yield f"torch-linear-assignment ({tensor.device.type})", solve_with_torch, torch.Tensor.cpu


def best_cpu_peer(costs, peers):
    def round_trip(solve, columns_of):
        # A fresh array each time, since JAX keeps the host copy of one that it has fetched.
        return jnp.asarray(np.asarray(columns_of(solve(np.asarray(costs + 0, np.float64)))))

    runs = {name: time_best(partial(round_trip, *both), 0.1) for name, both in peers.items()}
    fastest = min(runs, key=lambda name: runs[name][0])
    return f"{fastest} on the CPU", runs[fastest][0], runs["SciPy"][1], runs[fastest][1]


def assignment(family, batch, n):
    """Like each case, it yields every solver's name and seconds, with jaxgap's first."""
    exact = sample(family, batch, n, seed=2027)
    costs = jnp.float32(exact)
    host, host_seconds, best, columns = best_cpu_peer(costs, cpu_peers())
    assert_agree(totals(exact, columns), totals(exact, best), 1e-4)
    for name, solve, columns_of in on_device(costs, peer("torch_linear_assignment")):
        if name.startswith("torch"):  # Triton compiles in its first call.
            solve()
        seconds, found = time_best(solve)
        tolerance = 1e-6 if name.startswith("jaxgap") else 1e-4
        assert_agree(totals(exact, columns_of(found)), totals(exact, best), tolerance)
        yield name, seconds
    yield host, host_seconds


def weighted(batch, n):
    a, b = np.random.default_rng(2027).dirichlet(np.ones(n), (2, batch))
    return [jnp.float32(part) for part in (sample("same_square", batch, n, seed=2027), a, b)]


def emd(cost, a, b):
    import ot

    return ot.emd(a, b * (a.sum() / b.sum()), cost, numItermax=10**9)


def exact_transport(batch, n):
    problems = weighted(batch, n)
    seconds, found = time_best(compiled(partial(jg.transport, throw=False), *problems))
    theirs, plans = time_best(partial(on_every_core, emd, *problems))
    np.testing.assert_allclose(found.value, (plans * problems[0]).sum((1, 2)), rtol=1e-5)
    return [("jaxgap", seconds), ("POT on the CPU", theirs)]


def entropic_transport(batch, n, epsilon=0.01):
    from ott.geometry.geometry import Geometry
    from ott.solvers import linear

    def sinkhorn(cost, a, b):
        return linear.solve(Geometry(cost, epsilon=epsilon), a, b, threshold=1e-4).matrix

    problems = weighted(batch, n)
    ours = partial(jg.transport, epsilon=epsilon, throw=False)
    seconds, found = time_best(compiled(ours, *problems))
    theirs, plans = time_best(compiled(jax.vmap(sinkhorn), *problems))
    assert abs(found.plan - plans).sum((1, 2)).max() < 1e-2, "the plans differ"
    return [("jaxgap", seconds), ("ott", theirs)]


def gap_gradient(batch, n):
    rng, weights = np.random.default_rng(2027), np.array([2.0, 1.0])
    x, y = jnp.float32(rng.normal(size=(2, batch, n, 2)))
    counts = jnp.float32(rng.poisson(20 * np.exp(-((x[:, :, None] - y[:, None]) ** 2).sum(-1))))

    def gap(weights, observed):
        return jg.transport_gap(jg.DiagonalCost(weights), observed, throw=False).mean()

    def by_pot(x, y, counts):
        features, seen = (x[:, None] - y) ** 2 / 2, counts / counts.sum()
        return np.tensordot(seen - emd(features @ weights, seen.sum(1), seen.sum(0)), features)

    ours = compiled(jax.grad(gap), jnp.float32(weights), jg.Coupling(x, y, counts))
    seconds, gradient = time_best(ours)
    theirs, gradients = time_best(partial(on_every_core, by_pot, x, y, counts))
    np.testing.assert_allclose(gradient, gradients.mean(0), rtol=1e-3)
    return [("jaxgap", seconds), ("POT on the CPU", theirs)]


def fit(groups, pairs):
    """The peer is jaxgap itself on the host, where that is another device."""
    x, y = fitting.observations(1, groups, pairs, 0.0)
    for device in dict.fromkeys([jax.devices()[0], jax.devices("cpu")[0]]):
        with jax.default_device(device):
            solve = partial(fitting.fit, jg.Pairs(x, y), 0)
            solve()
            seconds, found = time_best(solve)
        gap, _ = fitting.relative_gap(np.asarray(found.cost.matrix, float), x, y)
        assert abs(gap - found.loss) < 1e-6, "SciPy disagrees on the fitted gap"
        yield "jaxgap" if device == jax.devices()[0] else "jaxgap on the CPU", seconds


def worst_case(batch, n, radius=0.01):
    """The peer minimises the dual bound over its one multiplier."""
    from scipy.optimize import minimize_scalar

    rng = np.random.default_rng(0)
    points, losses = rng.normal(size=n), jnp.float32(rng.normal(size=(batch, n)))
    cost = np.abs(points[:, None] - points)

    def by_scipy(loss):
        def bound(log_price):
            return np.exp(log_price) * radius + (loss - np.exp(log_price) * cost).max(1).mean()

        return minimize_scalar(bound, bounds=(-10, 15), method="bounded").fun

    ball = jg.WassersteinAmbiguitySet(None, cost, radius)
    seconds, found = time_best(
        compiled(lambda ball, x: ball.worst_case(x, throw=False), ball, losses)
    )
    theirs, values = time_best(partial(on_every_core, by_scipy, losses))
    np.testing.assert_allclose(found.value, values, rtol=1e-4)
    return [("jaxgap", seconds), ("SciPy on the CPU", theirs)]


def cases(quick):
    """Each use once, and then more sizes."""
    uniform, mixtures = partial(assignment, "uniform"), partial(assignment, "mixtures")
    first = [
        ("assignment, uniform", uniform, (208, 300), (64, 32)),
        ("exact transport", exact_transport, (1024, 128), (16, 32)),
        ("gap's gradient on couplings", gap_gradient, (1024, 64), (16, 32)),
        ("entropic transport", entropic_transport, (256, 128), (16, 32)),
        ("Wasserstein worst case", worst_case, (16, 2000), (4, 200)),
        ("assignment, mixtures", mixtures, (208, 300), (64, 32)),
        ("fit", fit, (1024, 32), (16, 32)),
    ]
    for name, run, full, small in first:
        yield name, run, small if quick else full
    if not quick:
        for size in [(4096, 32), (256, 128), (16, 1000)]:
            yield from (
                ("assignment, uniform", uniform, size),
                ("assignment, mixtures", mixtures, size),
            )
        yield "exact transport", exact_transport, (64, 500)


def measure(cases, deadline, report, save):
    for name, run, size in cases:
        case, ours = f"{name}, {size[0]} x {size[1]}", None
        if time.monotonic() + LONGEST_CASE > deadline:
            report["skipped"].append(case)
        else:
            try:
                for solver, seconds in run(*size):
                    ours = ours or seconds
                    row = case, solver, 1e3 * seconds, seconds / ours
                    report["rows"].append(dict(zip(HEADER, row, strict=True)))
                    yield row
            except Exception:
                report["failed"][case] = traceback.format_exc()
        save()


def draw(path, title, rows):
    from matplotlib.figure import Figure

    cases, solvers = (list(dict.fromkeys(row[k] for row in rows)) for k in (0, 1))
    figure = Figure(figsize=(9, 2 + 0.4 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for solver in solvers:
        points = [(ms, cases.index(case)) for case, name, ms, _ in rows if name == solver]
        marker = "o" if solver.startswith("jaxgap") else "x"
        axes.plot(*zip(*points, strict=True), marker, label=solver)
    axes.set(xscale="log", xlabel="milliseconds for the batch", title=title)
    axes.set_yticks(range(len(cases)), cases)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes, which a CPU can run")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the two files")
    parser.add_argument("--minutes", type=float, default=5, help="the time to end within")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    print(hardware())
    report = {"hardware": hardware(), "rows": [], "failed": {}, "skipped": []}

    def save():
        (options.out / "device.json").write_text(json.dumps(report, indent=1))

    deadline = time.monotonic() + 60 * options.minutes
    rows = print_table(HEADER, measure(cases(options.quick), deadline, report, save))
    if rows and peer("matplotlib"):
        draw(options.out / "device.png", report["hardware"], rows)
    for case in report["skipped"]:
        print(f"Out of time: {case}")
    if report["failed"]:
        sys.exit("\n".join(f"{case} failed:\n{why}" for case, why in report["failed"].items()))


if __name__ == "__main__":
    main()
