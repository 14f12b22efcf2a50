"""Fit by the objective's gradients, which suits any model, loss, penalty and ambiguity set."""

from collections.abc import Iterable
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, PyTree

from jaxgap._core.batching import map_problems
from jaxgap._core.loops import eager_while
from jaxgap._core.numerics import divide
from jaxgap._core.status import Check, Status, nan_unless_ok
from jaxgap._core.trees import replace
from jaxgap._costs.base import AbstractCost
from jaxgap._data.observation import AbstractObservation
from jaxgap._fit.coordinates import LinearCoordinates, coordinates_of, no_better_than_chance
from jaxgap._fit.folds import FOLD_STEPS, Plan, trained_weights
from jaxgap._fit.objective import NEGLIGIBLE_FALL, Objective, Sample, loss_of
from jaxgap._fit.result import Fit
from jaxgap._fit.task import Controls, Penalty, Task
from jaxgap._fit.ties import check_mostly_tied, check_tied_features
from jaxgap._losses.exact_gap import chance_saving, exact_gaps
from jaxgap._losses.transport_gap import as_ratio, pooled_status, unexplained
from jaxgap._optimize.descent import Descent, Minimization, descend
from jaxgap._optimize.minimize import choose_solver, minibatches
from jaxgap._optimize.polyak import PolyakOpening

_FEW_PARAMETERS = 64
# A saving on chance under this share of the gap is none.
LEAST_SAVING = 1e-4
# Under an L1 penalty, parameters with these shares of the largest influence are tried at zero. They
# stay there if the objective rises by no more than the second share of itself.
_SMALL_SHARES, _HARMLESS = (0.0, 1e-4, 1e-3, 1e-2, 3e-2), 1e-5

_BAD_START = (
    "The cost that the fit starts from is not finite, or the same for every pairing. Start from "
    "finite parameters that are not all zero."
)
_SEPARATED = (
    "The loss fell to zero although some cells are empty, which only an infinite cost achieves. "
    "Add a `ridge`, or fit the exact gap (epsilon=0) if the matching has no noise."
)


class DescentFit(eqx.Module):
    """A pooled task, designed and ready to be minimised under any penalty."""

    task: Task
    objective: Objective
    sample: Sample
    start: PyTree
    duals: Array
    obstacles: list[Check]

    def solve(
        self, start: PyTree, penalty: Penalty, controls: Controls
    ) -> tuple[Fit, list[Check], PyTree]:
        """The fit, its checks, and where a similar fit might start. Never raises on values."""
        run, stops = self.descend(start, penalty, controls)
        return *self.conclude(run, stops, penalty, controls), run.params

    @property
    def linear(self) -> LinearCoordinates:
        """The coordinates, for a caller who knows that the model is linear."""
        return cast(LinearCoordinates, self.objective.coordinates)

    def descend(
        self,
        start: PyTree,
        penalty: Penalty,
        controls: Controls,
        budget: ArrayLike | None = None,
        duals: Array | None = None,
    ) -> tuple[Descent, list[Check]]:
        task, objective = self.task, replace(self.objective, penalty=penalty)
        if task.loss == "exact" and not task.is_linear and not penalty.is_absent():
            raise ValueError(
                "The relative gap ignores the scale of a model of your own, so a penalty would "
                "only shrink it. Use `epsilon > 0`, or subclass `AbstractLinearCost`."
            )
        batch_size, key = minibatches(self.sample, controls.batch_size, controls.key)
        whole, project = batch_size is None, objective.coordinates.projection()
        if not whole and task.ambiguity is not None:
            raise ValueError("`ambiguity` weighs all observations at once: drop `batch_size`.")
        problem = Minimization(objective, self.sample, project, batch_size, None if whole else key)
        solver = choose_solver(problem, start, controls.optimizer, **objective.loss.stopping())
        may_reach_zero = task.loss == "exact" and task.is_linear and penalty.is_absent()
        if may_reach_zero and whole and controls.optimizer is None and start.size > _FEW_PARAMETERS:
            solver = PolyakOpening(solver)
        duals = (self.duals if duals is None else duals) if whole else None
        return descend(problem, solver, start, duals, controls.max_steps, controls.progress, budget)

    def without_each_fold(
        self, plan: Plan, weights: Array, penalty: Penalty, controls: Controls
    ) -> tuple[Array, Array]:
        """For each observation, the point fitted without its fold, and its share of the score."""
        fold_of = plan.fold_of(np.arange(plan.groups, dtype="int32"), 0)

        def fit_fold(state: tuple) -> tuple:
            fold, points = state
            kept = jnp.where(fold_of == fold, 0, self.sample.weights)
            own = replace(self, sample=replace(self.sample, weights=kept))
            run, _ = own.descend(self.start, penalty, controls.plain(), np.int32(FOLD_STEPS))
            return fold + 1, points.at[fold].set(run.params)

        start = np.int32(0), jnp.stack([self.start] * plan.solved)
        points = eager_while(lambda state: state[0] < plan.solved, fit_fold, start)[1]
        weights = trained_weights(plan, weights, self.sample.weights > 0)
        held = jnp.where(fold_of < plan.solved, weights, 0)
        return points[fold_of.clip(max=plan.solved - 1)], held

    def conclude(
        self,
        run: Descent,
        stops: list[Check],
        penalty: Penalty,
        controls: Controls,
        shrinkage: ArrayLike = 0.0,
    ) -> tuple[Fit, list[Check]]:
        whole = minibatches(self.sample, controls.batch_size, controls.key)[0] is None
        objective = replace(self.objective, penalty=penalty)
        # The loop's first check, of its start, gives way to one that speaks of costs.
        return _conclude(self, objective, run, stops[1:], whole, shrinkage)


@eqx.filter_jit
def prepare_descent(task: Task, obstacles: list[Check]) -> DescentFit:
    task, checks = task.pooled()
    coordinates, start, of_coordinates = coordinates_of(task)
    checks, observed = [*checks, *obstacles, *of_coordinates], task.observed
    # It takes a solve, which the relative gap would otherwise repeat at every step.
    keeps_chance = (
        task.loss == "exact" and not task.is_linear and observed.option("allowed") is not None
    )
    chance = jax.vmap(lambda one: one.chance())(observed) if keeps_chance else None
    # Made where the observations lie, as the duals that replace them will be.
    duals = map_problems(lambda one: one.cold_start(), (observed,), 1)
    sample = Sample(observed, jnp.asarray(task.weights) * len(duals), chance)
    objective = Objective(coordinates, loss_of(task), Penalty(), task.ambiguity)
    # A start of NaN ends the loop at its first step.
    start = jax.tree.map(lambda leaf: nan_unless_ok(leaf, pooled_status(checks)), start)
    return DescentFit(task, objective, sample, start, duals, checks)


@eqx.filter_jit
def _conclude(
    stage: DescentFit,
    objective: Objective,
    run: Descent,
    stops: list[Check],
    whole: bool,
    shrinkage: ArrayLike,
) -> tuple[Fit, list[Check]]:
    task, coordinates, penalty = stage.task, objective.coordinates, objective.penalty
    parameters, value, extras = coordinates.final(run.params), run.value, coordinates.description()
    # With minibatches, the loop's own value saw only some of the data.
    if penalty.l1 is not None or not whole:
        parameters, value = with_exact_zeros(objective, parameters, stage.sample)
    cost: Any = coordinates.model(parameters)
    value, history = value * coordinates.unit, run.history * coordinates.unit
    checks = [
        *stage.obstacles,
        *penalty.checks(),
        Check(jnp.isnan(run.value), Status.INVALID_INPUT, _BAD_START),
    ]
    if task.epsilon is None:
        is_bare = task.loss == "exact" and whole and task.ambiguity is None and penalty.is_absent()
        relative, factor, verdicts = _judge_exact(
            stage, objective, cost, value if is_bare else None
        )
        if task.is_linear:
            cost, value, history = (
                cost.with_parameters(factor * parameters),
                factor * value,
                factor * history,
            )
        # An estimate breaks ties, beats chance but for outliers, and alone needs no convergence.
        verdicts, stops = _unless(shrinkage > 0, verdicts), _unless(shrinkage == 1, stops)  # pyright: ignore[reportOperatorIssue]
        checks, extras["relative_gap"] = [*checks, verdicts[0], *stops, verdicts[1]], relative
    else:
        checks += [*_judge_smooth(stage, objective, value), *stops]
    status = pooled_status(checks)
    loss, history = (
        nan_unless_ok(objective.loss.reported(value), status),
        objective.loss.reported(history),
    )
    extras["suboptimality"] = loss if task.is_linear else None
    return Fit(cost, loss, status, history, run.steps, loss_name=task.loss, **extras), checks


def _unless(excused: ArrayLike, checks: Iterable[Check]) -> list[Check]:
    return [replace(check, failed=check.failed & ~jnp.asarray(excused)) for check in checks]


def with_exact_zeros(
    objective: Objective, parameters: PyTree, sample: Sample
) -> tuple[PyTree, Array]:
    """The sparsest parameters that are as good, and their value. Gradients end only near zero."""
    influence = objective.coordinates.influence(parameters)
    largest = jnp.stack([part.max() for part in jax.tree.leaves(influence)]).max()

    def trimmed(share: Array) -> PyTree:
        def trim(values: Array, influence: Array) -> Array:
            small = (influence < share * largest) & (objective.penalty.like(values)[0] > 0)
            return jnp.where(small & objective.coordinates.may_be_zero(values), 0, values)

        return jax.tree.map(trim, parameters, influence)

    shares = jnp.array(_SMALL_SHARES[: 1 if objective.penalty.l1 is None else None], largest.dtype)
    values = lax.map(lambda share: objective.at(trimmed(share), sample, None)[0], shares)
    best = jnp.argmax(jnp.where(values <= values[0] * (1 + _HARMLESS), shares, 0))
    return trimmed(shares[best]), values[best]


def _judge_exact(
    stage: DescentFit, objective: Objective, cost: Any, bare: Array | None
) -> tuple[Array, Array, tuple[Check, Check]]:
    """The relative gap, what to multiply the cost by, and whether it is degenerate or useless."""
    task, coordinates = stage.task, objective.coordinates
    if bare is None:
        gap, saving = task.mean(Partial(_gap_and_saving, cost))
    else:
        gap, saving = bare, task.mean(Partial(chance_saving, cost)) if task.is_linear else 1 - bare
    relative, factor = as_ratio(unexplained(gap, saving)), jnp.ones_like(saving)
    if isinstance(coordinates, LinearCoordinates):
        tied = check_tied_features(task, cost, coordinates, gap, relative)
        if task.normalization == "chance" and task.bounds is None and objective.penalty.is_absent():
            # The scale was set with any outliers pulled in. The saving is linear in it.
            at_zero = task.mean(Partial(chance_saving, coordinates.model(0 * cost.parameters)))
            rescales = ~coordinates.anchored & (at_zero == 0) & (saving > 0)
            factor = jnp.where(rescales, divide(factor, saving), 1)
    else:
        tied = check_mostly_tied(task, cost, coordinates.model(stage.start), relative)
    return relative, factor, (tied, no_better_than_chance(cost, ~(saving > LEAST_SAVING * gap)))


def _gap_and_saving(cost: AbstractCost, observed: AbstractObservation) -> tuple[Array, Array]:
    return exact_gaps(cost, observed).values, chance_saving(cost, observed)


def _judge_smooth(stage: DescentFit, objective: Objective, value: Array) -> list[Check]:
    task, coordinates = stage.task, objective.coordinates
    checks = coordinates.identification_checks(objective.penalty)
    if objective.penalty.is_absent() and task.bounds is None:
        empty = jax.vmap(lambda one: one.open_cells() & (one.amounts() == 0))(task.observed).any()
        vanished = value < NEGLIGIBLE_FALL * coordinates.unit
        checks.append(Check(empty & vanished, Status.UNBOUNDED, _SEPARATED))
    return checks
