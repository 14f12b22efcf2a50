"""Any optax optimiser, with a step size that falls whenever progress stops."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PyTree

from jaxgap._optimize.solver import Advice, Solver, Trial

_CUT = 0.3
_FINAL_SCALE = 1e-3


class _Window(NamedTuple):
    """Sums over a run of steps, long enough to see a trend through noise and zigzags."""

    start: PyTree
    total: Float[Array, ""]
    path: Float[Array, ""]
    steepness: Float[Array, ""]


class _Memory(NamedTuple):
    optimizer: Any
    window: _Window
    steps: Int[Array, ""]
    scale: Float[Array, ""]
    best_value: Float[Array, ""]
    best_mean: Float[Array, ""]
    first_value: Float[Array, ""]
    first_steepness: Float[Array, ""]


class Annealed(Solver):
    """An optax optimiser that stops by itself.

    Fixed steps circle a kink or a noisy minimum for ever. So after each `window` of steps that goes
    round in circles and brings no progress (as `BFGS` counts it), the steps shrink, and the search
    has converged once they are a thousandth of the optimiser's own. Steps that are merely too short
    to make progress do not circle, and never pass for convergence.
    """

    optimizer: optax.GradientTransformation
    tolerance: Float[Array, ""] | float
    negligible: float = 0.0
    # Whether each trial sees other data, so that single values cannot be compared.
    noisy: bool = False
    window: int = 100
    # Whether steps may also grow, as they must when nobody chose their size.
    grow: bool = False

    def init(self, params: PyTree) -> _Memory:
        zero = jnp.zeros_like(optax.tree.norm(params))
        state, window = self.optimizer.init(params), _Window(params, zero, zero, zero)
        return _Memory(state, window, jnp.int32(0), zero + 1, zero + jnp.inf, zero, zero, zero)

    def advise(self, memory: _Memory, trial: Trial) -> Advice:
        updates, state = optax.with_extra_args_support(self.optimizer).update(
            trial.gradient,
            memory.optimizer,
            trial.point,
            value=trial.value,
            grad=trial.gradient,
            value_fn=trial.value_at,
        )
        ask = eqx.apply_updates(trial.point, optax.tree.scale(memory.scale, updates))
        ask = jax.tree.map(lambda new, old: new.astype(old.dtype), ask, trial.point)
        value, steepness = trial.value.astype(memory.scale.dtype), optax.tree.norm(trial.gradient)
        start, total, path, slopes = memory.window
        first, keep = memory.steps == 0, (trial.loss <= memory.best_value) | self.noisy
        memory = memory._replace(
            optimizer=state,
            window=_Window(
                start, total + value, path + optax.tree.norm(updates), slopes + steepness
            ),
            steps=memory.steps + 1,
            best_value=jnp.where(keep, trial.loss.astype(value.dtype), memory.best_value),
            best_mean=jnp.where(first, jnp.inf, memory.best_mean),
            first_value=jnp.where(first, value, memory.first_value),
            first_steepness=jnp.where(first, steepness, memory.first_steepness),
        )
        reviewed, converged = self._review(memory, trial.point)
        due = memory.steps % self.window == 0
        flat = trial.flat & keep & (not self.noisy)
        return Advice(optax.tree.where(due, reviewed, memory), ask, keep, (due & converged) | flat)

    def _review(self, memory: _Memory, params: PyTree) -> tuple[_Memory, Array]:
        """The memory for the next window, and whether the search has converged."""
        start, total, path, slopes = memory.window
        mean, eps = total / self.window, jnp.finfo(total.dtype).eps
        size = jnp.minimum(jnp.abs(mean), jnp.abs(memory.first_value - mean))
        progressed = memory.best_mean - mean > self.tolerance * size + self.negligible
        straightness = optax.tree.norm(optax.tree.sub(params, start)) / (memory.scale * path)
        # Steps lost in rounding go nowhere, but are not circling.
        circling = (straightness < 0.5) & (path > 4 * eps * self.window * optax.tree.norm(params))
        scale = memory.scale * jnp.where(circling & ~progressed, _CUT, 1)
        if self.grow:
            scale /= jnp.where((straightness > 0.9) & progressed, _CUT, 1)
        level = slopes / self.window <= eps ** (2 / 3) * memory.first_steepness
        reviewed = memory._replace(
            window=_Window(params, *jnp.zeros(3, total.dtype)),
            scale=scale,
            best_mean=jnp.minimum(memory.best_mean, mean),
        )
        return reviewed, (scale < _FINAL_SCALE) | (level & ~progressed)
