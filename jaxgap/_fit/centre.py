"""Move a minimiser to the middle of the costs whose gap is zero, and blend it with an estimate.

A descent stops as soon as it enters that set, which is convex. The mean of descents from opposite
sides lies well inside, as the Bayes point of Herbrich, Graepel and Campbell (2001) does.
"""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgap._core.loops import eager_while
from jaxgap._core.numerics import divide
from jaxgap._fit.descent_fit import DescentFit
from jaxgap._fit.task import Controls, Penalty
from jaxgap._optimize.descent import Descent

_DESCENTS, _STEPS = 6, 150
# How far off they start, as a share of the point's length.
_REACH = 1.0
# So many cells leave too narrow a set to be worth the solves.
_MOST_CELLS = 2**18


class _Search(NamedTuple):
    """Descents are numbered from zero. The one after them only measures the answer."""

    number: Array
    start: Array
    budget: Array
    # The sum and number of the points found to have gap zero.
    total: Array
    found: Array
    answer: Array
    value: Array


def centred(
    stage: DescentFit, run: Descent, estimate: Array, shrinkage: Array, controls: Controls
) -> Descent:
    """The run, ending at `shrinkage` of the way from a central minimiser to the estimate."""
    ends = run.params, run.value, estimate, shrinkage
    if controls.batch_size is not None:  # Its conclusion measures the answer anyway.
        return run._replace(params=_blend(run.params, estimate, shrinkage))

    def descend(search: _Search) -> _Search:
        found, _ = stage.descend(
            search.start, Penalty(), controls.plain(), search.budget, run.state
        )
        return _after(stage, search, found.params, found.value, *ends)

    search = eager_while(_is_unfinished, descend, _first(stage, *ends))
    return run._replace(params=search.answer, value=search.value)


_is_unfinished = jax.jit(lambda search: search.number <= _DESCENTS)


@jax.jit
def _blend(point: Array, estimate: Array, shrinkage: Array) -> Array:
    return jnp.where(shrinkage > 0, shrinkage * estimate + (1 - shrinkage) * point, point)


@eqx.filter_jit
def _first(
    stage: DescentFit, point: Array, value: Array, estimate: Array, shrinkage: Array
) -> _Search:
    cells = jax.eval_shape(jax.vmap(lambda one: one.amounts()), stage.task.observed)
    is_wide = (value == 0) & (math.prod(cells.shape) <= _MOST_CELLS) & (point.size > 1)
    number = jnp.where(is_wide, 0, jnp.where(shrinkage > 0, _DESCENTS, _DESCENTS + 1))
    number = jnp.where(shrinkage == 1, _DESCENTS + 1, number).astype("int32")
    search = _Search(number, point, number, point, jnp.ones_like(value), point, value)
    return _aimed(stage, search, estimate, shrinkage)


@eqx.filter_jit
def _after(
    stage: DescentFit,
    search: _Search,
    found: Array,
    gap: Array,
    point: Array,
    value: Array,
    estimate: Array,
    shrinkage: Array,
) -> _Search:
    # Rounding can put a mean just outside a set that has no inside.
    is_kept = (shrinkage > 0) | (gap == 0)
    search = search._replace(
        number=search.number + 1,
        total=search.total + jnp.where(gap == 0, found, 0),
        found=search.found + (gap == 0),
        answer=jnp.where(is_kept, found, point),
        value=jnp.where(is_kept, gap, value),
    )
    return _aimed(stage, search, estimate, shrinkage)


def _aimed(stage: DescentFit, search: _Search, estimate: Array, shrinkage: Array) -> _Search:
    mean, region = search.total / search.found, stage.linear.region
    ways = np.random.default_rng(0).normal(size=(_DESCENTS // 2 + 1, *mean.shape))
    way = jnp.asarray(ways, mean.dtype)[search.number // 2] * (1 - 2 * (search.number % 2))
    # A parameter that the data cannot tell from others would drift for nothing.
    way = jnp.where(stage.linear.design.unidentified, 0, way)
    way -= region.normal * jnp.sum(region.normal * way)
    far = region.clip(mean + _REACH * divide(jnp.linalg.norm(mean), jnp.linalg.norm(way)) * way)
    factor = divide(region.level, jnp.sum(region.normal * far))
    far *= jnp.where(factor > 0, factor, 1)  # Back on the plane, within the cone.
    is_last = search.number >= _DESCENTS
    start = jnp.where(is_last, _blend(mean, estimate, shrinkage), far)
    return search._replace(start=start, budget=jnp.where(is_last, 1, _STEPS).astype("int32"))
