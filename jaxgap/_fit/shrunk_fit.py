"""The default exact fit of a linear model: the gap's minimiser, shrunk as far as validation likes.

The minimiser is the best estimate where matches are optimal, and learns their noise where they
are not. So it is blended with a statistical estimate, on a common scale.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxgap._core.loops import eager_while
from jaxgap._core.status import Check
from jaxgap._core.trees import replace
from jaxgap._fit.centre import centred
from jaxgap._fit.descent_fit import DescentFit, prepare_descent
from jaxgap._fit.estimates import has_estimates
from jaxgap._fit.folds import FOLD_STEPS, Folds, Plan
from jaxgap._fit.held_out import HeldOut
from jaxgap._fit.result import Fit
from jaxgap._fit.task import Controls, Penalty, Task
from jaxgap._fit.validation import (
    PAIRS_A_PARAMETER,
    choose_ridge,
    choose_shrinkage,
    on_all_pairs,
)
from jaxgap._fit.vectors import entries


class _Choice(NamedTuple):
    """Points in the coordinates of the whole fit."""

    shrinkage: Float[Array, ""]
    estimate: Array
    start: Array
    # The most steps: only one, to measure the estimate, if the minimiser has no share.
    budget: Array
    held_out: HeldOut | None


def fit_shrunk(task: Task, shrinkage: float | None, controls: Controls) -> tuple[Fit, list[Check]]:
    task, checks, folds = _split(task)
    stage = prepare_descent(task, checks)
    if folds is not None:
        choice = _validate(stage, folds, checks, shrinkage, controls)
    elif shrinkage is None:
        zero = np.zeros((), stage.start.dtype)
        choice = _Choice(zero, stage.start, stage.start, np.int32(controls.max_steps), None)  # pyright: ignore[reportArgumentType]
    else:
        raise ValueError(
            "`shrinkage` needs `Pairs`, six or more of them, to validate on; and a model with at "
            "most 512 features, or 4,096 coordinates. Leave it out."
        )
    run, stops = stage.descend(choice.start, Penalty(), controls, choice.budget)
    run = centred(stage, run, choice.estimate, choice.shrinkage, controls)
    found, checks = stage.conclude(run, stops, Penalty(), controls, choice.shrinkage)
    return replace(found, shrinkage=choice.shrinkage, held_out=choice.held_out), checks


@eqx.filter_jit
def _split(task: Task) -> tuple[Task, list[Check], Folds | None]:
    plan, (task, checks) = Plan.of(task.observed), task.pooled()
    if plan is None or not has_estimates(task):
        return task, checks, None
    folds = Folds.of(task, plan)
    # In the form of a fold, so that one program serves for both.
    return folds.training(-1) if plan.holds_all(task.observed) else task, checks, folds


class _FoldFits(NamedTuple):
    fold: Array
    estimates: Float[Array, "folds ..."]
    minimisers: Float[Array, "solved ..."]
    is_optimal: Array


def _validate(
    stage: DescentFit, folds: Folds, checks: list[Check], given: float | None, controls: Controls
) -> _Choice:
    def fit_fold(fits: _FoldFits) -> _FoldFits:
        own = prepare_descent(_training(folds, fits.fold), checks)
        start = _start(own, fits)
        run, _ = own.descend(start, Penalty(), controls.plain(), np.int32(FOLD_STEPS))
        return _record(own, fits, start, run.params, run.value)

    estimate, fits = _estimate(stage, folds)
    fits = eager_while(_is_unfinished, fit_fold, fits)
    forced = np.asarray(np.nan if given is None else given, stage.start.dtype)
    return _choose(stage, folds, estimate, fits, forced, np.int32(controls.max_steps))


_training = eqx.filter_jit(Folds.training)
_is_unfinished = jax.jit(lambda fits: fits.fold < len(fits.minimisers))


@eqx.filter_jit
def _estimate(stage: DescentFit, folds: Folds) -> tuple[Array, _FoldFits]:
    seen, plan = stage.linear.design.spread > 0, folds.plan
    estimate = choose_ridge(folds, seen)
    is_determined = jnp.array(plan.pairs >= PAIRS_A_PARAMETER * len(entries(stage.task.cost)))
    fits = _FoldFits(jnp.int32(0), estimate.by_fold, estimate.by_fold[: plan.solved], is_determined)
    return on_all_pairs(stage.task, folds, estimate, seen), fits


@eqx.filter_jit
def _start(stage: DescentFit, fits: _FoldFits) -> Array:
    return stage.linear.point_along(fits.estimates[fits.fold], stage.start)


@eqx.filter_jit
def _record(stage: DescentFit, fits: _FoldFits, start: Array, end: Array, gap: Array) -> _FoldFits:
    estimate, minimiser = map(stage.linear.parameters, (start, end))
    return _FoldFits(
        fits.fold + 1,
        fits.estimates.at[fits.fold].set(estimate),
        fits.minimisers.at[fits.fold].set(minimiser),
        fits.is_optimal & (gap == 0),
    )


@eqx.filter_jit
def _choose(
    stage: DescentFit, folds: Folds, estimate: Array, fits: _FoldFits, forced: Any, most: Any
) -> _Choice:
    coordinates = stage.linear
    forced = jnp.where(coordinates.is_homogeneous(), forced, 0)
    shrinkage, held_out = choose_shrinkage(
        folds, fits.estimates, fits.minimisers, fits.is_optimal, forced
    )
    start = jnp.where(fits.is_optimal & (shrinkage < 1), fits.minimisers[0], estimate)
    points = jax.vmap(coordinates.point_along, (0, None))(jnp.stack([estimate, start]), stage.start)
    return _Choice(shrinkage, points[0], points[1], jnp.where(shrinkage < 1, most, 1), held_out)
