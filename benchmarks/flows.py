"""Fits with entropy: the trade table against pyfixest, and a bilinear cost against L-BFGS on ott.

python -m benchmarks.flows [trade.csv]
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy.optimize import minimize

import jaxgap as jg
from benchmarks.harness import hardware, peer, print_table, time_best, time_once

FEATURES = ["log_dist", "cntg", "lang", "clny"]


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


def trade(path, pyfixest):
    """Each side goes from one data frame to coefficients and clustered standard errors."""
    rows = pd.read_csv(path).query("exporter != importer")
    pair = np.sort(rows[["exporter", "importer"]].to_numpy(), axis=1).sum(axis=1)
    rows = rows.assign(log_dist=np.log(rows.dist), pair=pd.factorize(pair)[0])

    def ours():
        columns = rows.exporter, rows.importer, rows.trade, rows[FEATURES]
        flows = jg.Flows.from_table(
            *columns, market=rows.year, absent="forbidden", clusters=rows.pair
        )
        found = jg.fit(jg.LinearCost(np.zeros(4)), flows, epsilon=1.0)
        return -np.asarray(found.cost.theta), np.asarray(found.standard_errors.theta)

    def theirs():
        formula = f"trade ~ {' + '.join(FEATURES)} | exporter^year + importer^year"
        exact_sandwich = pyfixest.ssc(k_adj=False)
        found = pyfixest.fepois(formula, rows, vcov={"CRV1": "pair"}, ssc=exact_sandwich)
        return found.coef().to_numpy(), found.se().to_numpy()

    return race("trade, 28,152 flows", ours, {"pyfixest": theirs}, 1e-4)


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


def races(path):
    if path is None:
        print("Skipping the trade table: pass the path of its CSV.")
    elif pyfixest := peer("pyfixest"):
        yield from trade(path, pyfixest)
    if ott := peer("ott"):
        rng = np.random.default_rng(0)
        yield from bilinear("Gaussian", rng.normal(size=(1000, 10)), ott)
        yield from bilinear("skewed", rng.exponential(size=(1000, 10)), ott)
        related = rng.normal(size=(1000, 10)) + rng.normal(size=(1000, 1))
        yield from bilinear("correlated", related, ott)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", nargs="?", help="the trade table; see docs/flows.md")
    path = parser.parse_args().csv
    print(hardware())
    header = ["fit", "peer", "jaxgap, ms", "peer, ms", "ratio", "first call, s", "peer's first, s"]
    print_table([*header, "answers differ by"], list(races(path)))


if __name__ == "__main__":
    main()
