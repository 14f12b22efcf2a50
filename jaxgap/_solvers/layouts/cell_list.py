"""Any cells under any effects, in memory linear in their number."""

from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int32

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
# A sweep that leaves more than this share of the error is slow.
_SLOW = 0.4
# The least share of a label's mass by which its equation is scaled.
_LEAST_DIAGONAL = 1e-3
# A sweep reads no logit as higher than this, and no label's sum as a smaller share of its target.
_HIGHEST, _LEAST_SHARE = 30.0, 1e-4
# In `fillable`: the least residual that is no rounding, and the least share of a full cell.
_UNSPANNED, _FAINT = 3e-4, 3e-3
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
        return CellList(labels=self.labels[:2], counts=self.counts[:2])

    def regress(self, weights: Cells, sums: Effects, tolerance: ArrayLike) -> Effects:
        """The effect with most labels is eliminated, and conjugate gradients find the others."""
        if not sums:
            return ()
        largest = int(np.argmax(self.counts))
        mass, others = self.reduce("sum", largest, weights), self._without(largest)

        def means(values: Cells) -> Array:
            return divide(self.reduce("sum", largest, weights * values), mass)

        def sums_of_others(values: Cells) -> Array:
            return jnp.concatenate(others.sums(weights * values))

        own = divide(sums[largest], mass[:, None])
        if not others.counts:
            return (own,)
        ends, masses = np.cumsum(others.counts)[:-1], sums_of_others(jnp.ones_like(weights))
        damping = 2 * jnp.finfo(weights.dtype).eps * masses
        # A cell that holds most of its eliminated label, as home trade does, says little of others.
        diagonal = sums_of_others(1 - divide(weights, self.spread(largest, mass)))

        def cells_of(joined: Array) -> Cells:
            return others.less(jnp.zeros_like(weights), tuple(jnp.split(-joined, ends)))

        def multiply(joined: Array) -> Array:
            cells = cells_of(joined)
            return sums_of_others(cells - self.spread(largest, means(cells))) + damping * joined

        def solve(table: tuple[Array, Array]) -> tuple[Array, Array]:
            own, rest = table
            rest = rest - sums_of_others(self.spread(largest, own))
            joined, _ = conjugate_gradients(
                lambda column: multiply(column[:, 0])[:, None],
                rest[:, None],
                jnp.maximum(diagonal, _LEAST_DIAGONAL * masses)[:, None],
                tolerance,
                _MOST_GRADIENT_STEPS,
            )
            return own - means(cells_of(joined[:, 0])), joined[:, 0]

        rest = jnp.concatenate(sums[:largest] + sums[largest + 1 :])
        own, joined = lax.map(solve, (own.T, rest.T))
        parts = jnp.split(joined.T, ends)
        return *parts[:largest], own.T, *parts[largest:]

    def fillable(self, cells: Bool[Array, "*cells"], seen: Cells) -> Bool[Array, "*cells"]:
        """Three effects can also empty a cell that no two of them would."""
        cells = super().fillable(cells, seen)
        if len(self.counts) < 3:
            return cells

        def unspanned() -> Array:
            """Where effects with no pattern cannot be told from their values on the full cells."""
            rng = np.random.default_rng(0)
            effects = tuple(jnp.asarray(rng.normal(size=n), seen.dtype) for n in self.counts)
            values = self.less(jnp.zeros_like(seen), effects)[..., None]
            left = self.absorb_each(values, (seen > 0).astype(seen.dtype))[..., 0]
            return cells & (seen == 0) & (jnp.abs(left) > _UNSPANNED)

        def drained() -> Array:
            """Only the pattern matters, and with equal amounts a faint cell is plain to see."""
            full = (cells & ~suspects).astype(seen.dtype)
            costs = jnp.where(cells, jnp.zeros_like(seen), jnp.inf)
            logits = self.fit(costs, full / full.sum(), jnp.ones((), seen.dtype)).logits
            return suspects & (jnp.exp(logits) * full.sum() < _FAINT)

        empty = cells & (seen == 0)
        suspects = cond(empty.any(), unspanned, lambda: empty)
        return cells & ~cond(suspects.any(), drained, lambda: suspects)

    def _without(self, effect: int) -> "CellList":
        labels = self.labels[:effect] + self.labels[effect + 1 :]
        return CellList(labels=labels, counts=self.counts[:effect] + self.counts[effect + 1 :])

    def rescale(self, logits: Cells, seen: Cells) -> Fitted:
        """Sweeps of iterative proportional fitting, and damped Newton steps once they slow."""
        logits = jnp.where(self.has_mass(seen), logits, -jnp.inf)
        targets, tolerance = self.sums(seen), margin_tolerance(seen.dtype)

        def misses(effect: int, logits: Cells) -> Array:
            # Summed as differences, which round far less.
            return self.reduce("sum", effect, jnp.exp(jnp.minimum(logits, _HIGHEST)) - seen)

        def step(state: tuple) -> tuple:
            logits, last, is_slow, count = state
            logits = cond(is_slow, lambda: self._newton_step(logits, seen, count), lambda: logits)
            for effect, target in enumerate(targets):
                excess = jnp.maximum(divide(misses(effect, logits), target), _LEAST_SHARE - 1)
                logits = logits - self.spread(effect, jnp.log1p(excess))
            errors = [margin_error(misses(k, logits), own) for k, own in enumerate(targets)]
            error = jnp.max(jnp.array(errors, seen.dtype), initial=0)
            return logits, error, is_slow | (error > _SLOW * last), count + 1

        start = logits, jnp.array(jnp.inf, seen.dtype), jnp.array(False), np.int32(0)
        logits, error, *_ = while_loop(
            lambda s: (s[1] > tolerance) & (s[3] < MAX_STEPS), step, start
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

        def is_too_long(length: Array) -> Array:
            return ~(gain(length) > 0) & (length > STEP_LENGTHS[-1])

        return logits + change * while_loop(is_too_long, lambda x: x / 2, jnp.ones_like(reach))

    def fit(self, costs: Cells, seen: Cells, epsilon: Float[Array, ""]) -> Fitted:
        logits = jnp.where(self.has_mass(seen), -costs / epsilon, -jnp.inf)
        # One sweep in logarithms, after which no sum overflows or vanishes.
        for effect, target in enumerate(self.sums(seen)):
            logits = logits - self.spread(effect, finite(self.reduce("max", effect, logits)))
            totals = self.reduce("sum", effect, jnp.exp(logits))
            logits = logits + self.spread(effect, log_mass(target) - log_mass(totals))
        return self.rescale(logits, seen)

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
