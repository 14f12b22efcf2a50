"""Fit a model whose features the data decide: by its statistical estimate, in linear time."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array

from jaxgap._core.numerics import divide
from jaxgap._core.status import Check, nan_unless_ok
from jaxgap._core.trees import replace
from jaxgap._costs.base import AbstractLinearCost
from jaxgap._data.points import AbstractPoints
from jaxgap._fit.coordinates import no_better_than_chance
from jaxgap._fit.estimates import has_estimates
from jaxgap._fit.folds import Folds, Plan
from jaxgap._fit.result import Fit
from jaxgap._fit.task import Task
from jaxgap._fit.validation import Estimate, choose_ridge, held_out_figures, on_all_pairs
from jaxgap._losses.exact_gap import chance_saving
from jaxgap._losses.transport_gap import pooled_status


@eqx.filter_jit
def fit_adaptive(task: Task) -> tuple[Fit, list[Check]]:
    name, plan, seen = type(task.cost).__name__, Plan.of(task.observed), jnp.array(True)
    if plan is None or not isinstance(task.observed, AbstractPoints):
        raise ValueError(f"`{name}` is chosen by validation, which needs six or more `Pairs`.")
    task, checks = task.pooled()
    folds = Folds.of(task, plan)
    x, y, shares = jax.vmap(_points, (None, 0, 0))(
        task.cost, folds.sample.observed, folds.sample.weights
    )
    points = [part.reshape(-1, *part.shape[2:]) for part in (x, y, shares)]

    def under(cost: AbstractLinearCost) -> Folds:
        return replace(folds, sample=replace(folds.sample, cost=cost))

    def validated(variant: Array) -> tuple[AbstractLinearCost, Estimate]:
        cost = task.cost.adapted(*points, variant)
        if not has_estimates(under(cost).sample):
            raise ValueError(f"`{name}` takes about 3,000 coordinates in all. Project them first.")
        return cost, choose_ridge(under(cost), seen)

    candidates = lax.map(validated, jnp.arange(task.cost.variants))
    cost, estimate = jax.tree.map(lambda leaf: leaf[jnp.argmin(candidates[1].error)], candidates)
    parameters = on_all_pairs(replace(task, cost=cost), folds, estimate, seen)
    both = jnp.stack(jnp.broadcast_arrays(estimate.by_fold, parameters[None]))
    figures = lax.map(lambda by_fold: held_out_figures(under(cost), by_fold), both)
    cost = cost.with_parameters(parameters).compacted()
    saving = task.mean(Partial(chance_saving, cost))
    checks.append(no_better_than_chance(cost, ~(saving > 0)))
    status = pooled_status(checks)
    loss = nan_unless_ok(figures.relative_gap[1], status)
    found = Fit(
        cost=cost.with_parameters(divide(cost.parameters, saving)),
        loss=loss,
        status=status,
        history=loss[None],
        steps=jnp.int32(1),
        relative_gap=loss,
        shrinkage=jnp.ones_like(loss),
        held_out=jax.tree.map(lambda leaf: leaf[0], figures),
    )
    return found, checks


def _points(cost: AbstractLinearCost, one: Any, weight: Any) -> tuple[Array, ...]:
    x, y, _ = one.clouds(cost)
    return x, y, (weight * divide(one.margins()[0], one.mass())).astype(x.dtype)
