"""Fit with `epsilon > 0` where Newton's method does not apply: any model, or an ambiguity set."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxgap._core.status import Check, Status, nan_unless_ok, status_of
from jaxgap._costs.costs import CostModel, MahalanobisCost, Metric
from jaxgap._data.observation import Observation
from jaxgap._fit.chart import Chart, Linear, parameters_of, survey, with_parameters
from jaxgap._fit.pooling import Controls, pool_under, pooled_loss, unless_ruled_out
from jaxgap._fit.result import Fit, parameter_names
from jaxgap._fit.smooth_fit import smooth_fit
from jaxgap._fit.task import Loss, Penalties, Task, check_strengths
from jaxgap._losses.entropic_gap import entropic_gap
from jaxgap._losses.swap import swap_loss
from jaxgap._losses.transport_gap import pooled_status
from jaxgap._optimize.constraints import Region
from jaxgap._optimize.descent import Descent, descend
from jaxgap._optimize.minimize import choose_solver
from jaxgap._solvers.transport.entropic import check_epsilon

# The least fall of the loss, in units of epsilon, that counts as progress.
_NEGLIGIBLE = 1e-4

_SEPARATED = (
    "The loss fell to zero although some cells are empty, which only an infinite cost achieves. "
    "Add a `ridge`, or fit the exact gap (epsilon=0) if the matching has no noise."
)


class _Objective(eqx.Module):
    """The loss of a `Problem`, over epsilon. With a `chart`, it takes a point of that."""

    rest: PyTree
    chart: Chart | None
    epsilon: Float[Array, ""]
    ridge: Array | None
    ambiguity: Any
    loss: Loss = eqx.field(static=True)

    def cost(self, params: PyTree) -> CostModel:
        if self.chart is None:
            return eqx.combine(params, self.rest)
        return with_parameters(self.rest, self.chart(params))

    def __call__(
        self, params: PyTree, sample: tuple, _key: Any, _state: None
    ) -> tuple[Array, None]:
        cost, (observed, weights) = self.cost(params), sample

        def loss_of(one: Observation) -> Array:
            if self.loss == "swap":
                value, checks = swap_loss(cost, one, self.epsilon)
            else:
                value, _, checks = entropic_gap(cost, one, self.epsilon)
            return nan_unless_ok(value, status_of(checks))

        value = pooled_loss(jax.vmap(loss_of)(observed), weights, self.ambiguity)
        if self.ridge is not None:
            learned = params if self.chart is None else self.chart(params)
            value += sum(jnp.sum(self.ridge * leaf**2) for leaf in jax.tree.leaves(learned)) / 2
        return value / self.epsilon, None


def gradient_fit(
    task: Task, penalties: Penalties, ambiguity: Any, controls: Controls
) -> tuple[Fit, list[Check]]:
    """Minimise the smooth loss from its gradients. Never raises on values."""
    linear = isinstance(task.cost, Linear)
    if penalties.l1 is not None or task.bounds is not None or task.normalization != "chance":
        raise ValueError(
            "With `epsilon > 0`, `l1`, `bounds` and `normalization` need a built-in model and no "
            "`ambiguity`."
        )
    if not linear and penalties.ridge is not None and penalties.ridge.ndim:
        raise ValueError("For a model of your own, `ridge` is one number.")
    # No reweighting helps where the plain fit has no estimate, and that fit can say why.
    obstacles = smooth_fit(task, penalties, controls.max_steps, False)[1] if linear else []
    objective, sample, region, start, checks = _prepare(task, penalties.ridge, ambiguity, obstacles)
    problem = controls.problem(objective, sample, region)
    solver = choose_solver(problem, start, controls.optimizer, None, 0.0 if linear else _NEGLIGIBLE)
    run, stops = descend(problem, solver, start, None, controls.max_steps, controls.progress)
    return _conclude(objective, sample, run, checks + stops)


@eqx.filter_jit
def _prepare(
    task: Task, ridge: Array | None, ambiguity: Any, obstacles: list[Check]
) -> tuple[_Objective, tuple, Region | None, PyTree, list[Check]]:
    ambiguity, observed, shares, checks = pool_under(ambiguity, task.observed, task.weights)
    checks = [check_epsilon(task.epsilon), *checks, *obstacles]
    if ridge is not None:
        checks.append(check_strengths(ridge))
    cost, chart, region = task.cost, None, None
    if isinstance(cost, Linear):
        start = jnp.zeros_like(parameters_of(cost), jnp.result_type(parameters_of(cost), shares))
        rest, metric = with_parameters(cost, start), isinstance(cost, Metric)
        chart = survey(rest, observed, shares, boxed=False).chart.stretched(task.epsilon)
        zero = jnp.zeros((), start.dtype)
        if metric:
            region = Region(zero, zero + jnp.inf, start, zero, isinstance(cost, MahalanobisCost))
    else:
        start, rest = eqx.partition(cost, eqx.is_inexact_array)
    start = unless_ruled_out(start, checks)
    objective = _Objective(rest, chart, task.epsilon, ridge, ambiguity, task.loss)
    return objective, (observed, shares * len(shares)), region, start, checks


@eqx.filter_jit
def _conclude(
    objective: _Objective, sample: tuple, run: Descent, checks: list[Check]
) -> tuple[Fit, list[Check]]:
    cost, observed = objective.cost(run.params), sample[0]
    # With minibatches, the loop's own value saw only some of the data.
    value, _ = objective(run.params, sample, None, None)
    empty = jax.vmap(lambda one: one.open_cells() & (one.amounts() == 0))(observed).any()
    if objective.ridge is None and objective.chart is None:
        checks = [Check(empty & (value < _NEGLIGIBLE), Status.UNBOUNDED, _SEPARATED), *checks]
    status, epsilon = pooled_status(checks), objective.epsilon
    names = parameter_names(cost, observed) if isinstance(cost, Linear) else ()
    loss, history = nan_unless_ok(epsilon * value, status), epsilon * run.history
    return Fit(
        cost, loss, status, history, run.steps, names=names, loss_name=objective.loss
    ), checks
