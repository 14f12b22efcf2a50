"""An opening of Polyak steps, for a loss whose minimum may well be zero."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jaxgap._optimize.solver import Advice, Solver, Trial

# Aiming past zero lands inside the set of zeros instead of creeping up to its edge.
OVERSHOOT = 1.5
_PATIENCE, _MOST_STEPS = 8, 100


class _Memory(NamedTuple):
    best: PyTree
    value: Float[Array, ""]
    # Steps since the best, and steps in all.
    idle: Int[Array, ""]
    steps: Int[Array, ""]
    later: Any


class PolyakOpening(Solver):
    """Step straight to where the tangent is zero while that pays, and then let `later` go on.

    With many parameters, a great many points have loss zero. These steps end near the start, where
    a method that learns curvature would stride far along the directions that the data barely see.
    """

    later: Solver

    def init(self, params: PyTree) -> _Memory:
        infinity = jnp.full_like(optax.tree.norm(params), jnp.inf)
        return _Memory(params, infinity, jnp.int32(0), jnp.int32(0), self.later.init(params))

    def advise(self, memory: _Memory, trial: Trial) -> Advice:
        def step() -> Advice:
            better = trial.value < memory.value
            now = (trial.point, trial.value.astype(memory.value.dtype), jnp.int32(0))
            best, value, idle = optax.tree.where(
                better, now, (memory.best, memory.value, memory.idle + 1)
            )
            following = _Memory(best, value, idle, memory.steps + 1, memory.later)
            rate = OVERSHOOT * now[1] / optax.tree.norm(trial.gradient) ** 2
            ask = optax.tree.add_scale(trial.point, -rate, trial.gradient)
            ask = optax.tree.where(_opening(following) & jnp.isfinite(rate), ask, best)
            return Advice(following, ask, better, trial.flat & better)

        def hand_over() -> Advice:
            advice = self.later.advise(memory.later, trial)
            return advice._replace(memory=memory._replace(later=advice.memory))

        return lax.cond(_opening(memory), step, hand_over)


def _opening(memory: _Memory) -> Array:
    return (memory.idle < _PATIENCE) & (memory.steps < _MOST_STEPS)
