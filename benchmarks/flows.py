"""Fits with entropy: gravity models against pyfixest, and a bilinear cost against L-BFGS on ott.

python -m benchmarks.flows [trade.csv [agreements.csv]] [--only WORD]
python -m benchmarks.flows --growth ZONES
"""

import argparse
import resource
from functools import partial, reduce
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.spatial import KDTree

import jaxgap as jg
from benchmarks.harness import hardware, peer, print_table, time_best, time_once

FEATURES = ["log_dist", "cntg", "lang", "clny"]
COMMUTING = ["log_km", "rail"]


def race(name, ours, rivals, tolerance):
    """A row of the table for each rival. Every function returns the same numbers."""
    first, _ = time_once(ours)
    our_time, our_answer = time_best(ours, seconds=1.0)
    for rival, theirs in rivals.items():
        their_first, _ = time_once(theirs)
        their_time, their_answer = time_best(theirs, seconds=1.0)
        apart = float(np.abs(np.subtract(our_answer, their_answer)).max())
        assert apart < tolerance, f"{name}: {rival} is {apart} away"
        times = 1e3 * our_time, 1e3 * their_time, their_time / our_time, first, their_first
        yield name, rival, *times, apart


def gravity(rows, features, variance="sandwich", **options):
    """From a data frame to coefficients and standard errors."""
    columns = rows.origin, rows.destination, rows.amount, rows[features]
    flows = jg.Flows.from_table(*columns, absent="forbidden", variance=variance, **options)
    found = jg.fit(jg.LinearCost(np.zeros(len(features))), flows, epsilon=1.0, progress=False)
    return -np.asarray(found.cost.theta), np.asarray(found.standard_errors.theta)


def against_pyfixest(name, pyfixest, rows, features, absorbed, vcov, **options):
    """With the same errors on both sides; then with jaxgap's default, which the peer lacks."""

    def theirs():
        formula = f"amount ~ {' + '.join(features)} | {absorbed}"
        found = pyfixest.fepois(formula, rows, vcov=vcov, ssc=pyfixest.ssc(k_adj=False))
        return found.coef().to_numpy(), found.se().to_numpy()

    ours = partial(gravity, rows, features, **options)
    (row,) = race(name, ours, {"pyfixest": theirs}, 1e-4)
    yield row
    first, _ = time_once(partial(ours, variance=None))
    seconds, _ = time_best(partial(ours, variance=None), seconds=1.0)
    yield (
        "the same, corrected errors",
        row[1],
        1e3 * seconds,
        row[3],
        row[3] / seconds / 1e3,
        first,
        None,
        None,
    )


def trade(paths, pyfixest):
    rows = reduce(pd.merge, map(pd.read_csv, paths))
    rows = rows.rename(columns={"exporter": "origin", "importer": "destination", "trade": "amount"})
    pair = np.sort(rows[["origin", "destination"]].to_numpy(), axis=1).sum(axis=1)
    rows = rows.assign(log_dist=np.log(rows.dist), pair=pd.factorize(pair)[0])
    effects, vcov = "origin^year + destination^year", {"CRV1": "pair"}
    abroad = rows.query("origin != destination")
    options = {"market": abroad.year, "clusters": abroad.pair}
    yield from against_pyfixest(
        "trade, 28,152 flows", pyfixest, abroad, FEATURES, effects, vcov, **options
    )
    if "rta" in rows:
        options = {"market": rows.year, "clusters": rows.pair, "effects": [rows.pair]}
        name, effects = "trade with pair effects, 28,566 flows", f"{effects} + pair"
        yield from against_pyfixest(name, pyfixest, rows, ["rta"], effects, vcov, **options)


def commuters(zones, is_local, reach=84):
    """Zones scattered in a square, each with a row for the nearest few, or for any few."""
    rng = np.random.default_rng(0)
    places = rng.random((zones, 2)) * zones**0.5
    km, destination = (own.ravel() for own in KDTree(places).query(places, reach))
    if not is_local:
        destination = np.concatenate([rng.choice(zones, reach, replace=False) for _ in places])
    origin, (homes, jobs) = np.arange(zones).repeat(reach), rng.normal(size=(2, zones))
    log_km, rail = np.log(km + 0.5), rng.random(len(km)) < 0.2
    mean = np.exp(3 + homes[origin] + jobs[destination] - 1.5 * log_km + 0.3 * rail)
    amount = rng.poisson(mean * rng.gamma(4, 1 / 4, len(km)))
    columns = {"origin": origin, "destination": destination, "amount": amount}
    return pd.DataFrame(columns | {"log_km": log_km, "rail": rail.astype(float)})


def commuting(pyfixest):
    """Among near zones the peer's default solver takes minutes, so there it gets its other one."""
    model = COMMUTING, "origin + destination", "hetero"
    name, rows = "12,000 zones, 1,008,000 rows, any partners", commuters(12_000, is_local=False)
    yield from against_pyfixest(name, pyfixest, rows, *model, kind="amounts")
    fepois = partial(pyfixest.fepois, demeaner=pyfixest.LsmrDemeaner())
    by_lsmr, rows = SimpleNamespace(fepois=fepois, ssc=pyfixest.ssc), commuters(12_000, True)
    yield from against_pyfixest("the nearest partners", by_lsmr, rows, *model, kind="amounts")


def growth(zones):
    """Run it in a process of its own, whose peak memory includes Python, JAX and the frame."""
    rows = commuters(zones, is_local=False)
    first, again = (
        time_once(partial(gravity, rows, COMMUTING, None, kind="amounts"))[0] for _ in range(2)
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    header = ["zones", "rows", "seconds", "first call, s", "peak GB"]
    print_table(header, [(f"{zones:,}", f"{len(rows):,}", again, first, peak)])


def bilinear(name, x, ott):
    """Two peers: ott as it comes, and ott with each Sinkhorn started from the one before."""
    (n, d), rng = x.shape, np.random.default_rng(1)
    y = x @ rng.normal(size=(d, d)) / d**0.5 + rng.normal(size=(n, d))
    x, y = (jnp.asarray(side - side.mean(axis=0)) for side in (x, y))

    @jax.jit
    @partial(jax.value_and_grad, has_aux=True)
    def loss(matrix, potentials):
        cost = -x @ matrix @ y.T
        geometry = ott.geometry.geometry.Geometry(cost, epsilon=1.0)
        problem = ott.problems.linear.linear_problem.LinearProblem(geometry)
        solver = ott.solvers.linear.sinkhorn.Sinkhorn(inner_iterations=5 if potentials else 10)
        found = solver(problem, potentials)
        return jnp.trace(cost) / n - found.reg_ot_cost, (found.f, found.g)

    def theirs(warm):
        potentials = (jnp.zeros(n),) * 2 if warm else None

        def evaluate(flat):
            nonlocal potentials
            (value, found), gradient = loss(flat.reshape(d, d).astype(x.dtype), potentials)
            potentials = found if warm else None
            return float(value), np.asarray(gradient, float).ravel()

        found = minimize(evaluate, np.zeros(d * d), jac=True, method="L-BFGS-B", tol=1e-6)
        return found.x.reshape(d, d)

    def ours():
        return jg.fit(jg.BilinearCost(np.zeros((d, d))), jg.Pairs(x, y), epsilon=1.0).cost.matrix

    rivals = {"L-BFGS, ott": partial(theirs, False), "L-BFGS, ott, warm": partial(theirs, True)}
    return race(f"{d} x {d} bilinear, {n:,} pairs, {name}", ours, rivals, 0.02)


def races(paths, only):
    if only in (None, "trade") and not paths:
        print("Skipping the trade table: pass the path of its CSV.")
    elif only in (None, "trade") and (pyfixest := peer("pyfixest")):
        yield from trade(paths, pyfixest)
    if only in (None, "commuting") and (pyfixest := peer("pyfixest")):
        yield from commuting(pyfixest)
    if only in (None, "bilinear") and (ott := peer("ott")):
        rng = np.random.default_rng(0)
        yield from bilinear("Gaussian", rng.normal(size=(1000, 10)), ott)
        yield from bilinear("skewed", rng.exponential(size=(1000, 10)), ott)
        related = rng.normal(size=(1000, 10)) + rng.normal(size=(1000, 1))
        yield from bilinear("correlated", related, ott)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", nargs="*", help="the trade tables; see docs/flows.md")
    parser.add_argument("--only", choices=["trade", "commuting", "bilinear"])
    parser.add_argument("--growth", type=int, metavar="ZONES", help="one size of commuting table")
    options = parser.parse_args()
    print(hardware())
    if options.growth:
        return growth(options.growth)
    header = ["fit", "peer", "jaxgap, ms", "peer, ms", "ratio", "first call, s", "peer's first, s"]
    print_table([*header, "answers differ by"], races(options.csv, options.only))


if __name__ == "__main__":
    main()
