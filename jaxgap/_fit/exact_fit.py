"""Fit a cost by the exact gap: convex for a linear model, and by the relative gap for any other."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, PyTree

from jaxgap._core.batching import map_problems
from jaxgap._core.status import Check, Status, nan_unless_ok, status_of
from jaxgap._costs.costs import CostModel
from jaxgap._data.observation import Observation, chance_plan
from jaxgap._fit.chart import Linear, parameters_of, pool, with_parameters
from jaxgap._fit.normalization import Frame, Normalization, build_frame, no_better_than_chance
from jaxgap._fit.pooling import Controls, pool_under, pooled_loss, unless_ruled_out
from jaxgap._fit.result import Fit, parameter_names
from jaxgap._fit.ties import mostly_tied, tied_features
from jaxgap._losses.exact_gap import chance_saving, exact_gaps
from jaxgap._losses.transport_gap import as_ratio, pooled_status, unexplained
from jaxgap._optimize.descent import Descent, descend
from jaxgap._optimize.minimize import choose_solver
from jaxgap._optimize.polyak import PolyakOpening

# What counts as progress. A linear model is solved far more finely than data can pin it down. A
# network is stopped once it levels off: from there it gains only by learning the noise, and by
# inflating the saving of a few pairs.
_IF_LINEAR = {"tolerance": 1e-4, "negligible": 1e-12}
_OTHERWISE = {"tolerance": 0.03, "negligible": 1e-5, "patience": 20}
_FEW_PARAMETERS = 64
# Up to this relative gap, a cost that leaves ties would pass for an explanation.
_NEARLY_ZERO = 0.05

_RESPECTED = (
    "All the weight went to {culprits}, which the matches respect, and the gap is small only "
    "because that leaves many pairings tied. Move that feature into `allowed`, and fit the rest."
)
_TIED = (
    "The gap is small only because the fitted cost is all but indifferent to many swaps. If every "
    "match respects some feature, move it into `allowed`. If matches are noisy, use epsilon > 0."
)
_BAD_START = (
    "The cost that the fit starts from is not finite, or the same for every pairing. Start from "
    "finite parameters that are not all zero."
)


class Sample(eqx.Module):
    """The observations along one axis, with what is worked out once for each."""

    observed: Observation
    # Their mean is one, so a minibatch's weighted mean is unbiased.
    weights: Float[Array, " g"]
    chance: Float[Array, "g n m"] | None


class Objective(eqx.Module):
    """The loss of a `Problem`. Its parameters are a point of `frame`, or else the cost's arrays."""

    frame: Frame | None
    rest: PyTree
    ambiguity: Any

    def cost(self, params: PyTree) -> CostModel:
        return eqx.combine(params, self.rest) if self.frame is None else self.frame.cost(params)

    def __call__(self, params: PyTree, sample: Sample, _: Any, duals: Any) -> tuple[Array, Any]:
        cost = self.cost(params)
        gaps = exact_gaps(cost, sample.observed, duals)
        values = nan_unless_ok(gaps.values, status_of(gaps.checks))
        gap = pooled_loss(values, sample.weights, self.ambiguity)
        duals = None if duals is None else gaps.duals.astype(duals.dtype)
        if self.frame is not None:
            return gap / self.frame.unit, duals
        savings = jax.vmap(partial(chance_saving, cost))(sample.observed, sample.chance)
        return unexplained(gap, jnp.mean(sample.weights * savings)), duals


class Prepared(NamedTuple):
    """A fit before its first step, and what rules it out."""

    objective: Objective
    sample: Sample
    start: PyTree
    duals: Array
    checks: list[Check]


def exact_fit(prepared: Prepared, controls: Controls) -> tuple[Fit, list[Check]]:
    """`fit` with `epsilon=0`. Never raises on values."""
    objective, sample, start, duals, checks = prepared
    frame, optimizer = objective.frame, controls.optimizer
    problem = controls.problem(objective, sample, None if frame is None else frame.region)
    whole = problem.batch_size is None
    stopping: dict[str, Any] = _OTHERWISE if frame is None else _IF_LINEAR
    solver = choose_solver(problem, start, optimizer, non_negative=True, **stopping)
    if frame is not None and whole and optimizer is None and start.size > _FEW_PARAMETERS:
        solver = PolyakOpening(solver)
    duals = duals if whole else None
    run, stops = descend(problem, solver, start, duals, controls.max_steps, controls.progress)
    # The loop's first check, of its start, gives way to one that speaks of costs.
    return _conclude(objective, sample, start, run, checks, stops[1:], whole)


@eqx.filter_jit
def prepare(
    cost: CostModel,
    observed: Observation,
    weights: Array | None,
    normalization: Normalization,
    bounds: Any,
    ambiguity: Any,
) -> Prepared:
    """The loss and its data, where to start, cold duals, and what rules a fit out."""
    ambiguity, observed, shares, checks = pool_under(ambiguity, observed, weights)
    if isinstance(cost, Linear):
        values = parameters_of(cost)
        template = with_parameters(cost, values.astype(jnp.result_type(values, shares)))
        frame, start, obstacles = build_frame(template, observed, shares, normalization, bounds)
        objective, chance, checks = Objective(frame, None, ambiguity), None, checks + obstacles
    else:
        start, rest = eqx.partition(cost, eqx.is_inexact_array)
        objective = Objective(None, rest, ambiguity)
        chance = None if observed.allowed is None else jax.vmap(chance_plan)(observed)
    # Made where the observations lie, as the duals that replace them will be.
    duals = map_problems(lambda one: one.margins()[1] * jnp.nan, (observed,), 1)
    sample = Sample(observed, shares * len(shares), chance)
    return Prepared(objective, sample, unless_ruled_out(start, checks), duals, checks)


@eqx.filter_jit
def _conclude(
    objective: Objective,
    sample: Sample,
    start: PyTree,
    run: Descent,
    checks: list[Check],
    stops: list[Check],
    whole: bool,
) -> tuple[Fit, list[Check]]:
    frame, observed, shares = objective.frame, sample.observed, sample.weights / len(sample.weights)
    cost: Any = objective.cost(run.params) if frame is None else frame.final_cost(run.params)
    checks = [*checks, Check(jnp.isnan(run.value), Status.INVALID_INPUT, _BAD_START)]
    if frame is None:
        value, saving = run.value, 1 - run.value
    else:
        value, saving = run.value * frame.unit, frame.saving(run.params)
    gap = value
    if not whole or objective.ambiguity is not None:
        gap, saving = pool(Partial(_gap_and_saving, cost), observed, shares)
    relative = as_ratio(unexplained(gap, saving))
    extras = {}
    if frame is None:
        loss, history = as_ratio(value) if whole else relative, as_ratio(run.history)
        tied = mostly_tied(cost, objective.cost(start), observed, shares)
        degenerate = Check(tied & (relative <= _NEARLY_ZERO), Status.DEGENERATE, _TIED)
    else:
        loss, history = value if whole else gap, run.history * frame.unit
        names = parameter_names(frame.template, observed)
        tied, heavy = tied_features(cost, frame.spread, observed, shares, gap)
        tied &= (relative <= _NEARLY_ZERO) & ~frame.anchored
        degenerate = Check(tied, Status.DEGENERATE, _RESPECTED, {}, names, heavy.ravel())
        extras = {"unidentified": frame.unidentified, "names": names}
    checks += [degenerate, *stops, no_better_than_chance(cost, ~(saving > 1e-4 * gap))]
    status = pooled_status(checks)
    loss = nan_unless_ok(loss, status)
    return Fit(cost, loss, status, history, run.steps, relative, **extras), checks


def _gap_and_saving(cost: CostModel, observed: Observation) -> tuple[Array, Array]:
    return exact_gaps(cost, observed).values, chance_saving(cost, observed)
