"""jaxgap's back ends and their peers on whatever device JAX finds, with every answer checked.

python -m benchmarks.device [--quick] [--out FOLDER]

It writes device.json and device.png, and needs no network. Costs start on the device, so the CPU
peer's time includes fetching them and sending its answer back.
"""

import argparse
import json
import os
from functools import partial
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too.

import jax
import jax.numpy as jnp
import numpy as np
from optax.assignment import hungarian_algorithm

import jaxgap as jg
from benchmarks import fit as fitting
from benchmarks import gap as gaps
from benchmarks.assignment import assert_agree, by_row, cpu_peers, totals
from benchmarks.families import sample
from benchmarks.harness import hardware, peer, print_table, time_best, time_once
from jaxgap._solvers.assignment import dispatch
from jaxgap._solvers.assignment.problem import Problems

SIZES = [(208, 300), (4096, 32), (256, 128), (16, 1000)]
QUICK_SIZES = [(512, 32), (16, 128)]


def compiled(function, costs):
    return partial(jax.jit(function).lower(costs).compile(), costs)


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


def assignments(sizes):
    torch_peer, peers = peer("torch_linear_assignment"), cpu_peers()
    for batch, n in sizes:
        for family in ("uniform", "mixtures"):
            exact = sample(family, batch, n, seed=2027)
            costs, case = jnp.float32(exact), f"{family}, {batch} x {n}"
            name, seconds, best, columns = best_cpu_peer(costs, peers)
            runs = {name: (seconds, columns)}
            for name, solve, columns_of in on_device(costs, torch_peer):
                # Compiled already, except that Triton compiles in its first call.
                if name.startswith("torch"):
                    solve()
                seconds, found = time_best(solve)
                runs[name] = seconds, columns_of(found)
            ours = next(run[0] for name, run in runs.items() if name.startswith("jaxgap"))
            for name, (seconds, columns) in runs.items():
                tolerance = 1e-6 if name.startswith("jaxgap") else 1e-4
                assert_agree(totals(exact, columns), totals(exact, best), tolerance)
                yield case, name, 1e3 * seconds, seconds / ours


def worst_case(n):
    """Checked by duality: the multiplier's bound must meet the value."""
    rng = np.random.default_rng(0)
    points, loss, radius = rng.normal(size=n), rng.normal(size=n), 0.01
    cost = np.abs(points[:, None] - points)
    solve = partial(jg.WassersteinAmbiguitySet(None, cost, radius).worst_case, jnp.float32(loss))
    first, _ = time_once(solve)
    seconds, found = time_best(solve)
    price = float(found.multiplier)
    bound = price * radius + (loss - price * cost).max(1).mean()
    np.testing.assert_allclose(found.value, bound, rtol=1e-4)
    return f"Wasserstein worst case, n = {n}", first, 1e3 * seconds


def fit(groups, pairs):
    x, y = fitting.observations(1, groups, pairs, 0.0)
    solve = partial(fitting.fit, jg.Pairs(x, y))
    first, _ = time_once(solve)
    seconds, found = time_best(solve, 1)
    gap, _ = fitting.relative_gap(np.asarray(found.cost.matrix, float), x, y)
    assert abs(gap - found.loss) < 1e-6, "SciPy disagrees on the fitted gap"
    return f"fit, {groups} x {pairs}", first, 1e3 * seconds


def jobs(quick):
    size, first, milliseconds, *_ = gaps.batch(*((16, 64) if quick else (256, 128)))
    yield f"gap and gradient, {size}", first, milliseconds
    yield fit(*((16, 50) if quick else (64, 200)))
    yield worst_case(500 if quick else 4000)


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
    parser.add_argument("--quick", action="store_true", help="small sizes, in a few minutes")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the two files")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    print(hardware())
    report = {"hardware": hardware()}
    tables = {
        "assignment": (
            ["case", "solver", "ms", "times jaxgap's"],
            assignments(QUICK_SIZES if options.quick else SIZES),
        ),
        "jobs": (["job", "first call, s", "ms"], jobs(options.quick)),
    }
    for name, (header, rows) in tables.items():
        rows = print_table(header, rows)
        report[name] = [dict(zip(header, row, strict=True)) for row in rows]
        (options.out / "device.json").write_text(json.dumps(report, indent=1))
        if name == "assignment" and peer("matplotlib"):
            draw(options.out / "device.png", report["hardware"], rows)


if __name__ == "__main__":
    main()
