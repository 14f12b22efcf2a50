"""Any cells under any effects, in memory linear in their number."""

from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int32

from jaxgap._core.batching import map_problems
from jaxgap._core.conjugate_gradients import conjugate_gradients
from jaxgap._core.envelope import envelope
from jaxgap._core.loops import cond, while_loop
from jaxgap._core.numerics import divide, finite, log_mass
from jaxgap._core.trees import refuse_derivatives
from jaxgap._solvers.layouts.base import AbstractLayout, Cells, Effects, Fitted
from jaxgap._solvers.transport.scaling import (
    MAX_STEPS,
    STEP_LENGTHS,
    margin_error,
    margin_tolerance,
    newton_reach,
)

_MOST_GRADIENT_STEPS = 2000
# How roughly a Newton step on the effects is solved for.
_ROUGHLY = 0.03
_NO_DERIVATIVE = "Only a dense table between rows and columns has a derivative in its amounts."


class CellList(AbstractLayout):
    labels: tuple[Int32[Array, "*cells"], ...]
    counts: tuple[int, ...] = eqx.field(static=True)

    def reduce(self, kind: Literal["sum", "max"], effect: int, values: Cells) -> Array:
        combine = jax.ops.segment_sum if kind == "sum" else jax.ops.segment_max
        return combine(values.ravel(), self.labels[effect].ravel(), self.counts[effect])

    def spread(self, effect: int, values: Float[Array, " labels"]) -> Array:
        return values.at[self.labels[effect]].get(mode="promise_in_bounds")

    def sides(self) -> "CellList":
        return CellList(self.labels[:2], self.counts[:2])

    def regress(self, weights: Cells, sums: Effects, tolerance: ArrayLike) -> Effects:
        """By conjugate gradients on the normal equations."""
        if not sums:
            return ()
        ends, masses = np.cumsum(self.counts)[:-1], jnp.concatenate(self.sums(weights))
        damping = 2 * jnp.finfo(weights.dtype).eps

        def multiply(joined: Array) -> Array:
            cells = self.less(jnp.zeros_like(weights), tuple(jnp.split(-joined, ends)))
            return jnp.concatenate(self.sums(weights * cells)) + damping * masses * joined

        joined, _ = conjugate_gradients(
            jax.vmap(multiply, 1, 1),
            jnp.concatenate(sums),
            masses[:, None],
            tolerance,
            _MOST_GRADIENT_STEPS,
        )
        return tuple(jnp.split(joined, ends))

    def rescale(self, logits: Cells, seen: Cells) -> Fitted:
        """Sweeps of iterative proportional fitting, between damped Newton steps."""
        logits = jnp.where(self.has_mass(seen), logits, -jnp.inf)
        targets, tolerance = self.sums(seen), margin_tolerance(seen.dtype)

        def step(state: tuple) -> tuple:
            logits, _, count = state
            logits = cond(
                count == 0, lambda: logits, lambda: self._newton_step(logits, seen, count)
            )
            for effect, target in enumerate(targets):
                peaks = finite(self.reduce("max", effect, logits))
                below = logits - self.spread(effect, peaks)
                totals = self.reduce("sum", effect, jnp.exp(below))
                logits = below + self.spread(effect, log_mass(target) - log_mass(totals))
            # Summed as differences, which round far less.
            misses = zip(self.sums(jnp.exp(logits) - seen), targets, strict=True)
            errors = [margin_error(miss, target) for miss, target in misses]
            return logits, jnp.max(jnp.array(errors, seen.dtype), initial=0), count + 1

        start = logits, jnp.array(jnp.inf, seen.dtype), np.int32(0)
        logits, error, _ = while_loop(
            lambda s: (s[1] > tolerance) & (s[2] < MAX_STEPS), step, start
        )
        return Fitted(logits, error <= tolerance)

    def _newton_step(self, logits: Cells, seen: Cells, count: Array) -> Cells:
        plan, reach = jnp.exp(logits), newton_reach(count, seen.dtype)
        moves = self.regress(plan, tuple(x[:, None] for x in self.sums(seen - plan)), _ROUGHLY)
        change = self.less(jnp.zeros_like(plan), tuple(-move[:, 0] for move in moves))
        change /= jnp.maximum(divide(jnp.where(plan > 0, abs(change), 0).max(), reach), 1)

        def gain(length: Array) -> Array:
            rise = jnp.where(plan > 0, length * change, 0)
            return jnp.sum((seen - plan) * rise - plan * (jnp.expm1(rise) - rise))

        lengths = jnp.asarray(STEP_LENGTHS, plan.dtype)
        return logits + lengths[jnp.argmax(lax.map(gain, lengths))] * change

    def fit(self, costs: Cells, seen: Cells, epsilon: Float[Array, ""]) -> Fitted:
        return self.rescale(-costs / epsilon, seen)

    def slope(self, costs: Cells, seen: Cells, epsilon: Float[Array, ""]) -> tuple[Array, Fitted]:
        seen = refuse_derivatives(seen, _NO_DERIVATIVE)

        def lagrangian(fitted: Fitted) -> Array:
            plan = jnp.exp(fitted.logits)
            entropies = seen * log_mass(seen) - plan * finite(fitted.logits)
            return jnp.sum((seen - plan) * finite(costs) + epsilon * entropies)

        problem = self, costs, seen, epsilon
        value, fitted = envelope(
            lagrangian, lambda: map_problems(CellList.fit, problem, 0), "unknown"
        )
        return value, lax.stop_gradient(fitted)
