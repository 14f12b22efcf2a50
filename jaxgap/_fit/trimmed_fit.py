"""The hinge fit of partial matchings, without the pairs that must be mislabelled.

The hinge grows without bound, so one wrong label between far points could shrink the whole cost.
Each refit leaves out the pairs that the last found hopeless, which descends the ramp loss
(Collobert, Sinz, Weston and Bottou, 2006). That is not convex, so it starts twice: without the
outlying pairs, and with them.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Bool, PyTree

from jaxgap._core.broadcast import over_axes
from jaxgap._core.loops import eager_cond, eager_while
from jaxgap._core.status import Check, Status
from jaxgap._core.trees import replace
from jaxgap._fit.descent_fit import LEAST_SAVING, DescentFit, prepare_descent
from jaxgap._fit.folds import Plan
from jaxgap._fit.held_out import HeldOut, report_partial
from jaxgap._fit.result import Fit
from jaxgap._fit.screening import LeftOut, outlying, revised, without
from jaxgap._fit.task import Controls, Penalty, Task
from jaxgap._optimize.descent import Descent

_MOST_REFITS = 3

_NO_PAIRS = "No point has a partner, so the data say nothing of what a pair costs."
_UNEXPLAINED = (
    "No cost of this form makes a pair that is more often right than wrong. Check `partners` for "
    "wrong or missing labels, or choose other features."
)


class _Round(NamedTuple):
    number: Any
    run: Descent
    stops: list[Check]
    # What the run left out, and what the next should.
    out: LeftOut
    following: LeftOut


class _Attempt(NamedTuple):
    start: LeftOut
    last: _Round
    accuracy: Array


def has_pairs(task: Task) -> bool:
    pairs = over_axes(lambda one: one.observed_pairs(), len(task.observed.batch_shape))
    return jax.eval_shape(pairs, task.observed) is not None


def fit_trimmed(task: Task, penalty: Penalty, controls: Controls) -> tuple[Fit, list[Check]]:
    whole, checks, far = _screened(task)

    def attempt(start: LeftOut) -> _Attempt:
        stage = prepare_descent(without(whole, start), checks)

        def descend(number: Any, point: PyTree, out: LeftOut) -> _Round:
            run, stops = _on(stage, whole, out).descend(point, penalty, controls)
            return _Round(number, run, stops, out, _revised(stage, whole, run.params, out))

        last = eager_while(
            _is_unsettled,
            lambda last: descend(last.number + 1, last.run.params, last.following),
            descend(np.int32(0), stage.start, start),
        )
        scored = _with_every_pair(whole, last.out)
        return _Attempt(start, last, _training_figures(stage, scored, last.run).accuracy)

    first = attempt(far)
    is_in_doubt = far.pairs.any() & first.last.out.pairs.any()
    start, last, _ = eager_cond(
        is_in_doubt, lambda: _better(first, attempt(far.only_points())), lambda: first
    )
    stage = _on(prepare_descent(without(whole, start), checks), whole, last.out)
    figures = _training_figures(stage, stage.task, last.run)
    failed = (figures.accuracy == 0) | (figures.relative_gap > 1 / LEAST_SAVING)
    verdict = Check(failed & ~jnp.isnan(last.run.value), Status.INFEASIBLE, _UNEXPLAINED)
    stage = replace(stage, obstacles=[*stage.obstacles, verdict])
    found, checks = stage.conclude(last.run, last.stops, penalty, controls)
    dropped = last.out.pairs.reshape(task.observed.batch_shape + last.out.pairs.shape[1:])
    held_out = _validate(stage, whole, last.out, penalty, controls)
    return replace(found, held_out=held_out, dropped_pairs=dropped), checks


@eqx.filter_jit
def _screened(task: Task) -> tuple[Task, list[Check], LeftOut]:
    whole, checks = task.pooled()
    counts = jax.vmap(lambda one: one.observed_pairs()[1].sum())(whole.observed)
    unpaired = ~((counts > 0) & (jnp.asarray(whole.weights) > 0)).any()
    return whole, [*checks, Check(unpaired, Status.NOT_IDENTIFIED, _NO_PAIRS)], outlying(whole)


@jax.jit
def _is_unsettled(last: _Round) -> Bool[Array, ""]:
    changes = [(old != new).any() for old, new in zip(last.out, last.following, strict=True)]
    return (last.number < _MOST_REFITS) & jnp.stack(changes).any()


def _better(first: _Attempt, second: _Attempt) -> _Attempt:
    return optax.tree.where(second.accuracy > first.accuracy, second, first)


def _on(stage: DescentFit, whole: Task, out: LeftOut) -> DescentFit:
    """In the same coordinates, so that a fit can start where the last ended."""
    task = without(whole, out)
    weights = jnp.asarray(task.weights) * len(out.pairs)
    sample = replace(stage.sample, observed=task.observed, weights=weights)
    return replace(stage, task=task, sample=sample)


@eqx.filter_jit
def _revised(stage: DescentFit, whole: Task, point: PyTree, out: LeftOut) -> LeftOut:
    return revised(whole, stage.objective.coordinates.cost_at(point), out)


def _validate(
    stage: DescentFit, whole: Task, out: LeftOut, penalty: Penalty, controls: Controls
) -> HeldOut | None:
    """Fit again without some of the groups, and score all of their pairs."""
    groups, rows = out.pairs.shape
    plan = Plan(groups, max(rows // 2, 1), cuts=1)
    is_plain = whole.ambiguity is None and controls.batch_size is None
    if not (whole.is_linear and is_plain and plan.is_possible):
        return None
    points, held = stage.without_each_fold(plan, jnp.asarray(whole.weights), penalty, controls)
    return report_partial(stage.linear.cost_at, points, _with_every_pair(whole, out).observed, held)


def _with_every_pair(whole: Task, out: LeftOut) -> Task:
    """Far unmatched points would only swamp the saving."""
    return without(whole, out.only_points())


def _training_figures(stage: DescentFit, task: Task, run: Descent) -> HeldOut:
    weights = jnp.asarray(task.weights)
    points = jax.tree.map(lambda leaf: lax.broadcast(leaf, weights.shape), run.params)
    return report_partial(stage.objective.coordinates.cost_at, points, task.observed, weights)
