"""Fit a linear cost to the observed decisions of an oracle, by the perturbed loss.

The noise is drawn once, so the loss is convex and the same at every step, and the noise sets the
scale. Where costs must not be negative, it is bounded and in proportion to the costs of the last
round, which makes it multiplicative without giving up convexity within a round.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.loops import eager_while
from jaxgap._core.numerics import divide
from jaxgap._core.status import Check, Status, nan_unless_ok, status_of
from jaxgap._core.trees import replace
from jaxgap._costs.base import AbstractCost
from jaxgap._data.decisions import random_decisions
from jaxgap._data.observation import AbstractObservation
from jaxgap._fit.decision_design import design_for_decisions
from jaxgap._fit.descent_fit import DescentFit, with_exact_zeros
from jaxgap._fit.folds import Plan
from jaxgap._fit.held_out import HeldOut, report_decisions
from jaxgap._fit.objective import AbstractLoss, Objective, Sample
from jaxgap._fit.result import Fit
from jaxgap._fit.task import Controls, Penalty, Task
from jaxgap._losses.decision import opposite_draws, shifted_gaps
from jaxgap._losses.transport_gap import pooled_status
from jaxgap._optimize.descent import Descent

# A step draws noise for about this many solves and at most this many costs, within the third
# number for each observation.
_SOLVES, _COSTS, _MOST_DRAWS = 4096, 2**21, 32
# Noise in proportion to the costs is set in this many rounds of this many steps.
_ROUNDS, _ROUND_STEPS = 2, 40
# The share of the first guess that stays in its size, so that no cell is without noise.
_KEPT = 0.1
# No cost may fall below this share of its noise, on pain of this penalty for each cell in use.
_FLOOR, _PENALTY = 0.01, 30.0

_NEGATIVE = (
    "No cost was found that is never negative, as this oracle needs. Add a feature that is "
    "positive on every arc, such as its length or a constant, and widen any `bounds`."
)
_BAD_COSTS = (
    "The loss is not finite where the fit starts. An observed decision is infeasible, the oracle "
    "does not find the least cost, or the features are so large that their sums overflow."
)
_NO_SCALE = (
    "`normalization` cannot be met: what it fixes is zero in `cost`, has the other sign in the "
    "estimate, or takes the estimate outside `bounds`."
)


class Perturbed(eqx.Module):
    """Observations, with draws of unit noise and the size by which each cell's is multiplied."""

    observed: AbstractObservation
    noise: Float[Array, "g k *cells"]
    sizes: Float[Array, "g *cells"]


class PerturbedLoss(AbstractLoss):
    def stopping(self) -> dict[str, Any]:
        return {"tolerance": 1e-4, "negligible": 1e-9, "non_negative": True}

    def each(self, cost: AbstractCost, observed: Any, duals: Any) -> tuple[Array, Any]:
        costs, seen = _costs(cost, observed.observed), jax.vmap(_amounts)(observed.observed)
        shifts = jnp.moveaxis(observed.noise * observed.sizes[:, None], 1, 0).astype(costs.dtype)
        oracle = observed.observed.option("oracle")
        gaps, checks = shifted_gaps(oracle, DoubleWord(costs), seen, shifts)
        return nan_unless_ok(jnp.where(gaps < 0, jnp.nan, gaps), status_of(checks)), duals

    def minimised(self, pooled: Array, cost: AbstractCost, sample: Sample) -> Array:
        data: Any = sample.observed
        if not data.observed.option("oracle").needs_non_negative():
            return pooled
        has_size = data.sizes > 0
        ratios = _costs(cost, data.observed) / jnp.where(has_size, data.sizes, 1)
        shortfall = _FLOOR - jnp.where(has_size, ratios, jnp.inf).min()
        in_use = 1 + jax.vmap(_amounts)(data.observed).sum() / len(data.sizes)
        return pooled + _PENALTY * in_use * jnp.maximum(shortfall, 0)


class _Round(NamedTuple):
    number: Any
    point: Float[Array, " p"]
    sizes: Float[Array, "g *cells"]


def fit_decisions(task: Task, penalty: Penalty, controls: Controls) -> tuple[Fit, list[Check]]:
    if not task.is_linear or task.cost.parameters.ndim != 1:
        raise ValueError(
            "`fit` learns a `LinearCost(theta)` from decisions. Train any other model on "
            "`perturbed_loss`."
        )
    first, rivals = _prepare(task, jax.random.key(0) if controls.key is None else controls.key)

    def next_round(last: _Round) -> _Round:
        stage, budget = _with_sizes(first, last.sizes), np.int32(_ROUND_STEPS)
        point = stage.descend(last.point, penalty, controls.plain(), budget)[0].params
        return _Round(last.number + 1, point, _resized(first, point))

    last = _Round(np.int32(0), first.start, _data(first).sizes)
    if task.observed.option("oracle").needs_non_negative():
        last = eager_while(lambda last: last.number < _ROUNDS, next_round, last)
    stage = _with_sizes(first, last.sizes)
    run, stops = stage.descend(last.point, penalty, controls)
    found, checks = _conclude(stage, penalty, run, stops[1:])
    return replace(found, held_out=_validate(stage, penalty, controls, rivals)), checks


@eqx.filter_jit
def _prepare(task: Task, key: Array) -> tuple[DescentFit, Array]:
    """The first round, and random decisions for each observation."""
    task, checks = task.pooled()
    observed, weights = task.observed, jnp.asarray(task.weights)
    seen, oracle = jax.vmap(_amounts)(observed), observed.option("oracle")
    draws = int(np.clip(min(_SOLVES // len(seen), _COSTS // max(seen.size, 1)), 1, _MOST_DRAWS))
    draws -= draws % 2 * (draws > 1)
    keys = jax.random.split(key, len(seen) + 1)
    rivals = jax.vmap(lambda one, key: random_decisions(one, key, draws))(observed, keys[1:])
    design = design_for_decisions(task, rivals)
    noise = jnp.moveaxis(opposite_draws(keys[0], draws, seen.shape, weights.dtype), 0, 1)
    if oracle.needs_non_negative():  # Uniform, with the same variance.
        noise = 3**0.5 * jax.lax.erf(noise * 0.5**0.5)
    data, checks = Perturbed(observed, noise, design.sizes), checks + design.checks
    sample = Sample(data, weights * len(seen), None)  # pyright: ignore[reportArgumentType]
    objective = Objective(design.coordinates, PerturbedLoss(), Penalty(), task.ambiguity)
    # A start of NaN ends the loop at its first step.
    start = nan_unless_ok(design.start, pooled_status(checks))
    return DescentFit(task, objective, sample, start, jnp.zeros((len(seen), 0)), checks), rivals


@eqx.filter_jit
def _resized(first: DescentFit, point: Array) -> Array:
    costs = _costs(first.linear.cost_at(point), first.task.observed)
    costs, guess = jnp.where((costs > 0) & (costs < jnp.inf), costs, 0), _data(first).sizes
    return ((1 - _KEPT) * divide(costs, costs.mean()) + _KEPT * guess).astype(guess.dtype)


@eqx.filter_jit
def _conclude(
    stage: DescentFit, penalty: Penalty, run: Descent, stops: list[Check]
) -> tuple[Fit, list[Check]]:
    task, linear, value = stage.task, stage.linear, run.value
    parameters, oracle = linear.final(run.params), task.observed.option("oracle")
    if penalty.l1 is not None or run.order is not None:
        objective = replace(stage.objective, penalty=penalty)
        parameters, value = with_exact_zeros(objective, parameters, stage.sample)
    costs = _costs(linear.model(parameters), task.observed)
    checks = [
        *stage.obstacles,
        *penalty.checks(),
        Check(jnp.isnan(run.value), Status.INVALID_INPUT, _BAD_COSTS),
        Check((costs < 0).any() & oracle.needs_non_negative(), Status.INFEASIBLE, _NEGATIVE),
        *stops,
    ]
    if (fixed := task.fixed_combination()) is not None:
        fixed = fixed.astype(parameters.dtype)
        factor = divide(jnp.sum(fixed * task.cost.parameters), jnp.sum(fixed * parameters))
        parameters = factor * parameters
        is_met = (factor > 0) & ((linear.lower <= parameters) & (parameters <= linear.upper)).all()
        checks.append(Check(~is_met, Status.INFEASIBLE, _NO_SCALE))
    status = pooled_status(checks)
    loss, extras = nan_unless_ok(value, status), linear.description()
    extras |= {"loss_name": task.loss, "suboptimality": loss}
    return Fit(linear.model(parameters), loss, status, run.history, run.steps, **extras), checks


def _validate(
    stage: DescentFit, penalty: Penalty, controls: Controls, rivals: Array
) -> HeldOut | None:
    plan, task = Plan(len(rivals), size=1, cuts=1), stage.task
    if not plan.is_possible or task.ambiguity is not None:
        return None
    points, held = stage.without_each_fold(plan, jnp.asarray(task.weights), penalty, controls)
    return report_decisions(stage.linear.cost_at, points, task.observed, rivals, held)


def _data(stage: DescentFit) -> Perturbed:
    return stage.sample.observed  # pyright: ignore[reportReturnType]


def _with_sizes(stage: DescentFit, sizes: Array) -> DescentFit:
    data = replace(_data(stage), sizes=sizes)
    return replace(stage, sample=replace(stage.sample, observed=data))


def _amounts(one: AbstractObservation) -> Array:
    return one.amounts()


def _costs(cost: AbstractCost, observed: AbstractObservation) -> Float[Array, "g *cells"]:
    return jax.vmap(lambda one: jnp.where(one.open_cells(), one.costs(cost), jnp.inf))(observed)
