"""BFGS for losses with kinks: the default solver."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxgap._core.numerics import product
from jaxgap._optimize.polyak import OVERSHOOT
from jaxgap._optimize.solver import Advice, Solver, Trial

# The dense inverse Hessian is worth its memory and time up to this many parameters.
MOST_PARAMETERS = 2048

# An update corrects one direction. These rescale all directions, which in many dimensions cuts the
# number of evaluations about threefold.
_GROW, _SHRINK = 1.3, 0.9
_LONGEST_WAIT = 10  # times the patience


class _Model(NamedTuple):
    """The best point, a plane below the loss near it, and the curvature."""

    point: Float[Array, " p"]
    value: Float[Array, ""]
    slope: Float[Array, " p"]
    # How far below `value` the plane passes at `point`.
    error: Float[Array, ""]
    # The inverse Hessian is `root @ root.T`, which rounding cannot make indefinite.
    root: Float[Array, "p p"]
    # The step under trial is `root @ direction`, and `stride` times the Newton step.
    direction: Float[Array, " p"]
    stride: Float[Array, ""]


class _Memory(NamedTuple):
    model: _Model
    started: Bool[Array, ""]
    first_value: Float[Array, ""]
    # The lengths of the first step and of the first gradient, which give the problem's units.
    reach: Float[Array, ""]
    steepness: Float[Array, ""]
    # The value at the last real progress, the steps since, and whether they include a restart.
    mark: Float[Array, ""]
    idle: Int[Array, ""]
    restarted: Bool[Array, ""]


class BFGS(Solver):
    """BFGS with null steps in place of a line search.

    A trial that fails still updates the curvature, and its gradient is blended with the current one
    as in a variable-metric bundle method, so a kink cannot trap the search. It has converged at a
    zero gradient, or when progress stops and a restart with fresh curvature finds no more.

    Progress is a decrease of `tolerance` times the loss (or times its total decrease, if smaller),
    plus `negligible`.
    """

    tolerance: Float[Array, ""] | float
    negligible: float = 0.0
    # Whether the loss is never negative, so that no step need aim far below zero.
    non_negative: bool = False
    # The most steps to wait for progress. Few parameters need fewer.
    patience: int = 200

    def init(self, params: PyTree) -> _Memory:
        point, _ = ravel_pytree(params)
        zero, no = jnp.zeros((), point.dtype), jnp.array(False)
        root = jnp.zeros((point.size, point.size), point.dtype)
        model = _Model(point, zero, point, zero, root, point, zero)
        return _Memory(model, no, zero, zero, zero, zero, jnp.int32(0), no)

    def advise(self, memory: _Memory, trial: Trial) -> Advice:
        (point, unravel), (slope, _) = ravel_pytree(trial.point), ravel_pytree(trial.gradient)
        value, first = trial.value.astype(point.dtype), ~memory.started
        steepness = jnp.where(first, _length(slope), memory.steepness)
        reach = jnp.where(first, _first_reach(point, value, steepness), memory.reach)
        model, moved = _learn(memory.model, point, value, slope)
        memory = memory._replace(
            model=model._replace(
                point=jnp.where(first, point, model.point),
                value=jnp.where(first, value, model.value),
                slope=jnp.where(first, slope, model.slope),
                error=jnp.where(first, 0, model.error),
            ),
            started=jnp.array(True),
            first_value=jnp.where(first, value, memory.first_value),
            reach=reach,
            steepness=steepness,
            mark=jnp.where(first, value, memory.mark),
        )
        memory, restart, exhausted = self._watch_progress(memory)
        rate = reach / jnp.where(steepness > 0, steepness, 1)
        model = _aim(memory.model, first | restart, jnp.where(first, rate, rate / 100))
        if self.non_negative:
            promise = jnp.sum(model.direction**2) / model.stride
            shortened = jnp.where(
                promise > OVERSHOOT * model.value, OVERSHOOT * model.value / promise, 1
            )
            model = model._replace(direction=model.direction * shortened)
        flat = trial.flat & (trial.loss <= model.value)
        ask = unravel(model.point + product(model.root, model.direction))
        return Advice(memory._replace(model=model), ask, moved | flat, exhausted | flat)

    def _watch_progress(self, memory: _Memory) -> tuple[_Memory, Array, Array]:
        """The new memory, whether to restart, and whether a restart has found nothing more."""
        model = memory.model
        eps, size = jnp.finfo(model.value.dtype).eps, jnp.abs(model.value)
        rounding = 4 * eps * size + eps**2 * memory.reach * memory.steepness
        worthwhile = self.tolerance * jnp.minimum(size, jnp.abs(memory.first_value - model.value))
        worthwhile += rounding + self.negligible
        progressed = memory.mark - model.value > worthwhile
        idle = jnp.where(progressed, 0, memory.idle + 1)
        # While the model promises much, the steps are still too long to judge by. Once it promises
        # next to nothing, there is no need to wait.
        promise = jnp.sum(product(model.slope, model.root) ** 2)
        patience = min(10 + 2 * model.point.size, self.patience)
        # A loss that has all but reached its floor of zero has nothing left to promise.
        at_floor = self.non_negative & (model.value <= 100 * eps * memory.first_value)
        stalled = (idle >= patience) & (at_floor | ~(promise > 10 * worthwhile))
        # Rounding can keep a promise alive that no step will ever keep.
        stalled |= idle >= _LONGEST_WAIT * patience
        stalled |= (idle >= 8) & (promise + model.error < worthwhile / 300)
        restarted = memory.restarted & ~progressed
        memory = memory._replace(
            mark=jnp.where(progressed, model.value, memory.mark),
            idle=jnp.where(stalled, 0, idle),
            restarted=restarted | stalled,
        )
        return memory, stalled, stalled & restarted


def _first_reach(point: Array, value: Array, steepness: Array) -> Array:
    """Far enough to bring a parabola to zero, within reason: a good start is not thrown away."""
    size = _length(point)
    to_zero = 2 * jnp.abs(value) / jnp.where(steepness > 0, steepness, 1)
    return jnp.where(size > 0, jnp.clip(to_zero, size / 100, size / 4), 1)


def _learn(model: _Model, point: Array, value: Array, slope: Array) -> tuple[_Model, Array]:
    """The model after a trial at `point`, and whether that is the new best point."""
    finite = jnp.isfinite(value) & jnp.isfinite(slope).all()
    slope = jnp.where(finite, slope, model.slope)
    step, change = product(model.root, model.direction), slope - model.slope
    before, after = jnp.sum(model.slope * step), jnp.sum(slope * step)
    # Where values differ only by rounding, the slope still says which point is better.
    eps = jnp.finfo(value.dtype).eps
    rounding = 4 * eps * jnp.abs(model.value)
    moved = finite & ((value < model.value) | ((value <= model.value + rounding) & (after < 0)))
    too_short = moved & (after < 0.9 * before)

    curvature = jnp.sum(step * change)
    lengths = jnp.sqrt(curvature) * _length(model.direction)
    correction = model.direction / lengths - product(change, model.root) / curvature
    usable = ~too_short & (curvature > 0) & jnp.isfinite(correction).all()
    root = model.root + jnp.outer(step, jnp.where(usable, correction, 0))
    root *= jnp.where(moved, jnp.where(after < 0, _GROW, 1), jnp.where(finite, _SHRINK, 0.5))

    # After a null step, take the blend of the two planes that promises least.
    # The plane from a far trial is known no better than that trial's value.
    error = jnp.abs(model.value - value + after) + 2 * eps * jnp.abs(value - model.value)
    scaled = product(jnp.stack([model.slope, change]), root)
    share = (model.error - error - jnp.sum(scaled[0] * scaled[1])) / jnp.sum(scaled[1] ** 2)
    share = jnp.where(moved, 1, jnp.where(finite, jnp.clip(jnp.nan_to_num(share), 0, 1), 0))
    error = model.error + jnp.where(finite, share * (error - model.error), 0)
    learned = model._replace(
        point=jnp.where(moved, point, model.point),
        value=jnp.where(moved, value, model.value),
        slope=jnp.where(moved, slope, model.slope + share * change),
        error=jnp.where(moved, 0, error),
        root=root,
        stride=jnp.where(too_short, 2 * model.stride, 1),
    )
    return learned, moved


def _aim(model: _Model, afresh: Array, rate: Array) -> _Model:
    """Choose the next step; `afresh` forgets the curvature, and steps `rate` times the slope."""
    identity = jnp.eye(model.point.size, dtype=rate.dtype)
    root = jnp.where(afresh, jnp.sqrt(rate) * identity, model.root)
    stride = jnp.where(afresh, 1, model.stride)
    return model._replace(root=root, stride=stride, direction=-stride * product(model.slope, root))


def _length(vector: Array) -> Array:
    """The norm, safe from overflow and underflow of the squares."""
    largest = jnp.max(jnp.abs(vector))
    return largest * jnp.linalg.norm(vector / jnp.where(largest > 0, largest, 1))
