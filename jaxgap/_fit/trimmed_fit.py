"""The hinge fit of partial matchings, without the pairs that must be mislabelled.

The hinge grows without bound, so one wrong label between far points could shrink the whole cost.
The first fit leaves out pairs with outlying features. Each later one leaves out only those that the
last found hopeless, which descends the ramp loss (Collobert, Sinz, Weston and Bottou, 2006).
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from jaxgap._core.batching import map_problems
from jaxgap._core.loops import eager_while
from jaxgap._core.numerics import divide, finite
from jaxgap._core.robust import typical_size
from jaxgap._core.status import Check
from jaxgap._core.trees import replace
from jaxgap._costs.base import AbstractCost
from jaxgap._data.observation import AbstractObservation
from jaxgap._fit.descent_fit import DescentFit, prepare_descent
from jaxgap._fit.folds import FOLD_STEPS, Plan
from jaxgap._fit.held_out import HeldOut, report_partial
from jaxgap._fit.result import Fit
from jaxgap._fit.task import Controls, Penalty, Task
from jaxgap._optimize.descent import Descent

# In typical deviations from the pairs' median. For a squared Gaussian, that is over four sigmas.
_OUTLYING = 50
# A pair is hopeless once it costs this many margins more than leaving its points out.
_HOPELESS = 3
_MOST_REFITS = 3


class _Round(NamedTuple):
    number: Array
    run: Descent
    stops: list[Check]
    # The pairs that the run left out, and those that it found hopeless.
    dropped: Bool[Array, "groups n"]
    hopeless: Bool[Array, "groups n"]


def fit_trimmed(task: Task, penalty: Penalty, controls: Controls) -> tuple[Fit, list[Check]]:
    whole, checks, outlying = _screened(task)
    stage = prepare_descent(_without(whole, outlying), checks)

    def descend(number: Any, start: PyTree, dropped: Array) -> _Round:
        run, stops = _on(stage, whole, dropped).descend(start, penalty, controls)
        return _Round(number, run, stops, dropped, _hopeless(stage, whole.observed, run.params))

    last = eager_while(
        _is_unsettled,
        lambda last: descend(last.number + 1, last.run.params, last.hopeless),
        descend(np.int32(0), stage.start, outlying),
    )
    stage = _on(stage, whole, last.dropped)
    found, checks = stage.conclude(last.run, last.stops, penalty, controls)
    held_out = _validate(stage, whole, penalty, controls)
    return replace(
        found, held_out=held_out, dropped_pairs=last.dropped.reshape(*task.observed.batch_shape, -1)
    ), checks


@jax.jit
def _is_unsettled(last: _Round) -> Bool[Array, ""]:
    return (last.number < _MOST_REFITS) & (last.dropped != last.hopeless).any()


@eqx.filter_jit
def _without(whole: Task, dropped: Array) -> Task:
    """A group's weight falls with its mass."""
    kept = jax.vmap(lambda one, rows: one.without_pairs(rows))(whole.observed, dropped)
    weights = jnp.asarray(whole.weights) * divide(
        *map(jax.vmap(lambda one: one.mass()), (kept, whole.observed))
    )
    return replace(whole, observed=kept, weights=divide(weights, weights.sum()))


def _on(stage: DescentFit, whole: Task, dropped: Array) -> DescentFit:
    """In the same coordinates, so that a fit can start where the last ended."""
    task = _without(whole, dropped)
    weights = jnp.asarray(task.weights) * len(dropped)
    return replace(
        stage, task=task, sample=replace(stage.sample, observed=task.observed, weights=weights)
    )


def _overpaid(cost: AbstractCost, one: Any) -> Float[Array, " n"]:
    """What each row's pair costs beyond leaving both points out; zero if it has none."""
    table = one.costs(cost)
    net = table[:-1, :-1] - table[:-1, -1:] - table[-1:, :-1]
    return jnp.where(one.observed_pairs(), net, 0).sum(1)


@eqx.filter_jit
def _screened(task: Task) -> tuple[Task, list[Check], Bool[Array, "groups n"]]:
    """The pooled task, its checks, and the pairs that lie far out in some feature."""
    task, checks = task.pooled()
    paired = jax.vmap(lambda one: one.observed_pairs().any(1))(task.observed)
    if not task.is_linear or not paired.size:
        return task, checks, jnp.zeros_like(paired)
    values = task.cost.parameters

    def overpaid(values: Array) -> Array:
        return jax.vmap(Partial(_overpaid, task.cost.with_parameters(values)))(task.observed)

    def is_outlying(entry: Array) -> Array:
        way = jax.nn.one_hot(entry, values.size, dtype=values.dtype).reshape(values.shape)
        feature = jax.jvp(overpaid, (values,), (way,))[1]
        apart = finite(jnp.abs(feature - jnp.nanmedian(jnp.where(paired, feature, jnp.nan))))
        typical = typical_size(apart[..., None], paired[..., None].astype(apart.dtype))[0]
        return paired & (apart > _OUTLYING * typical)

    return task, checks, lax.map(is_outlying, jnp.arange(values.size)).any(0)


@eqx.filter_jit
def _hopeless(stage: DescentFit, observed: AbstractObservation, point: PyTree) -> Array:
    coordinates = stage.objective.coordinates
    cost = coordinates.model(coordinates.parameters(point))
    return map_problems(Partial(_overpaid, cost), (observed,), 1) > _HOPELESS


def _validate(
    stage: DescentFit, whole: Task, penalty: Penalty, controls: Controls
) -> HeldOut | None:
    """Fit again without some of the groups, and score all of their pairs."""
    groups, rows = jax.eval_shape(jax.vmap(lambda one: one.observed_pairs()), whole.observed).shape[
        :2
    ]
    plan = Plan(groups, max(rows // 2, 1), cuts=1)
    is_plain = whole.ambiguity is None and controls.batch_size is None
    if not (whole.is_linear and is_plain and plan.is_possible):
        return None
    fold_of = plan.fold_of(np.arange(groups), 0)

    def fit_fold(state: tuple) -> tuple:
        fold, points = state
        weights = jnp.where(fold_of == fold, 0, stage.sample.weights)
        own = replace(stage, sample=replace(stage.sample, weights=weights))
        run, _ = own.descend(stage.start, penalty, controls.plain(), np.int32(FOLD_STEPS))
        return fold + 1, points.at[fold].set(run.params)

    start = np.int32(0), jnp.stack([stage.start] * plan.solved)
    points = eager_while(lambda state: state[0] < plan.solved, fit_fold, start)[1]
    held = np.flatnonzero(fold_of < plan.solved)
    return _report(stage, whole, points, held, fold_of[held])


@eqx.filter_jit
def _report(
    stage: DescentFit, whole: Task, points: Array, held: ArrayLike, folds: ArrayLike
) -> HeldOut:
    observed, weights = jax.tree.map(lambda leaf: leaf[held], (whole.observed, whole.weights))
    parameters = jax.vmap(stage.linear.parameters)(points)[folds]
    return report_partial(whole.cost, parameters, observed, weights)
