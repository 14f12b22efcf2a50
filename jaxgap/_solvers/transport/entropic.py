"""Entropic transport for one problem: its solver, how its optimum moves, and its value.

The margins `a` and `b` each sum to one here. The value is `<cost, plan> + epsilon KL(plan, ab)`.
"""

import math
import warnings
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import logsumexp
from jaxtyping import Array, Bool, Float

from jaxgap._core.batching import map_problems
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.envelope import envelope
from jaxgap._core.inputs import as_floats, as_numbers, is_traced
from jaxgap._core.loops import while_loop
from jaxgap._core.numerics import finite, log_mass, product
from jaxgap._core.slopes import slope_only
from jaxgap._core.status import Check, Status
from jaxgap._solvers.transport.additive import additive_part
from jaxgap._solvers.transport.scaling import anneal

_MAX_SWEEPS = 20


class EntropicPlan(NamedTuple):
    """`plan = a[i] b[j] exp(log_density[i, j])`, with `epsilon * log_density = u + v - cost`."""

    log_density: Float[Array, "n m"]
    row_duals: Float[Array, " n"]
    column_duals: Float[Array, " m"]
    converged: Bool[Array, ""]
    infeasible: Bool[Array, ""]

    def plan(self, a: Float[Array, " n"], b: Float[Array, " m"]) -> Float[Array, "n m"]:
        return a[:, None] * (jnp.exp(self.log_density) * b[None])


def as_epsilon(epsilon: Any) -> Float[Array, "..."] | None:
    """None for the exact problem. A traced epsilon cannot be read, so it must be positive."""
    epsilon = as_numbers("epsilon", epsilon)
    if not is_traced(epsilon) and not np.any(np.asarray(epsilon)):
        return None
    return as_floats("epsilon", epsilon)


def as_one_epsilon(epsilon: Any) -> Float[Array, ""] | None:
    """`as_epsilon`, where a batch of them has no meaning."""
    if (shape := as_numbers("epsilon", epsilon).shape) != ():
        raise ValueError(
            f"`epsilon` must be one number, not of shape {shape}: `vmap` over several."
        )
    return as_epsilon(epsilon)


def check_epsilon(epsilon: Float[Array, "..."]) -> Check:
    message = (
        "`epsilon` is {epsilon:g}, but must be positive and finite. For the exact problem pass a "
        "plain 0 that `jit` or `vmap` does not trace."
    )
    bad = ~((epsilon > 0) & (epsilon < jnp.inf))
    return Check(bad, Status.INVALID_INPUT, message, {"epsilon": epsilon})


def check_convergence(converged: Bool[Array, ""]) -> Check:
    message = (
        "The entropic plan did not reach its margins. `epsilon` may be too small beside the costs "
        "for this precision: raise it, use float64, or solve the exact problem with epsilon=0."
    )
    return Check(~converged, Status.NOT_CONVERGED, message)


def entropic_value(
    cost: DoubleWord, a: Float[Array, " n"], b: Float[Array, " m"], epsilon: Array
) -> tuple[Float[Array, ""], EntropicPlan]:
    """The value and the optimum, both differentiable. A cost that is not finite forbids."""

    def lagrangian(optimum: EntropicPlan) -> Array:
        plan, chance = optimum.plan(a, b), a[:, None] * b[None]
        used = jnp.exp(optimum.log_density) > 0
        log_density = jnp.where(used, optimum.log_density, 0)
        # With its linear part taken out, a large epsilon does not magnify the density's rounding.
        linear = chance * jnp.where(used, jnp.expm1(log_density), -1)
        value = jnp.sum(
            plan * jnp.where(used, cost.high, 0) + epsilon * (plan * log_density - linear)
        )
        # Pairing at random is a plan too, and for a huge epsilon it is the more accurate.
        value -= lax.stop_gradient(jnp.fmax(value - product(a, product(cost.high, b)), 0))
        # The plan meets its margins, so the constraints add a slope and no value.
        return value + slope_only(
            jnp.sum(optimum.row_duals * (a - plan.sum(axis=1)))
            + jnp.sum(optimum.column_duals * (b - plan.sum(axis=0)))
        )

    return envelope(lagrangian, lambda: entropic_plan(cost, a, b, epsilon), "differentiable")


def entropic_plan(
    cost: DoubleWord, a: Float[Array, " n"], b: Float[Array, " m"], epsilon: Array
) -> EntropicPlan:
    """The optimum alone, which can also be differentiated in forward mode."""
    return _follow(map_problems(_solve, (cost, a, b, epsilon), 0), cost.high, a, b, epsilon)


def _solve(costs: DoubleWord, a: Array, b: Array, epsilon: Array) -> EntropicPlan:
    """Rows and columns without mass get no duals here: `_follow` fills them in."""
    cost, (scaled, column_duals) = costs.high, anneal(costs, a, b, epsilon, _sinkhorn)
    log_density = scaled.log_plan - log_mass(a)[:, None] - log_mass(b)[None]
    column_duals = jnp.where(b > 0, column_duals, 0)
    # Any cell would give a row's dual, and its heaviest do so with the least rounding.
    heavy = scaled.log_plan >= log_mass(a)[:, None] - math.log(2 * len(b))
    row_duals = jnp.where(heavy, cost + epsilon * log_density - column_duals[None], -jnp.inf).max(1)
    infeasible = lax.cond(
        scaled.converged,
        lambda: ~scaled.converged,
        lambda: ~scaled.converged & _starves(jnp.isfinite(cost), a, b, scaled.log_plan),
    )
    return EntropicPlan(log_density, finite(row_duals), column_duals, scaled.converged, infeasible)


def _sinkhorn(scores: Array, a: Array, b: Array) -> Array:
    """Column potentials from ott's Sinkhorn, run until Newton's method can safely take over."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # ott imports jaxopt, which warns.
        from ott.geometry.geometry import Geometry
        from ott.problems.linear.linear_problem import LinearProblem
        from ott.solvers.linear.sinkhorn import Sinkhorn, SinkhornState

    # The scores are flat, with a zero in each row and column, so they need no logarithms.
    kernel = jnp.exp(scores)

    class FixedKernel(Geometry):
        def apply_kernel(self, vec: Array, eps: Any = None, axis: int = 0) -> Array:
            """ott's own raises the kernel to a power each time, in case epsilon has moved."""
            return product(kernel, vec) if axis == 1 else product(vec, kernel)

    # Epsilon is explicit, since ott's default moves with the cost.
    problem = LinearProblem(FixedKernel(kernel_matrix=kernel, epsilon=1.0), a, b)

    def sweep(state: tuple) -> tuple:
        before, _, count = state
        after = Sinkhorn(lse_mode=False).kernel_step(problem, SinkhornState(before), count)
        after = tuple(finite(side).astype(scores.dtype) for side in after.potentials)
        return after, jnp.abs(log_mass(after[1]) - log_mass(before[1])).max(), count + 1

    # ott's own loop does not trace inside `shard_map`.
    (_, scalings), _, _ = while_loop(
        lambda state: (state[1] > 0.1) & (state[2] < _MAX_SWEEPS),
        sweep,
        ((a, b), jnp.ones((), scores.dtype), 0),
    )
    return log_mass(scalings)


def _starves(allowed: Array, a: Array, b: Array, log_plan: Array) -> Array:
    """Whether some columns need more than all the rows that reach them hold (Hall's condition).

    A failed solve leaves just such columns the least full, so only those sets are tried.
    """
    order = jnp.argsort(logsumexp(log_plan, axis=0) - log_mass(b))
    reaches = allowed[:, order] & (b[order] > 0)[None]
    supply = jnp.zeros_like(b).at[jnp.argmax(reaches, axis=1)].add(a * reaches.any(axis=1))
    stranded = jnp.any((a > 0) & ~reaches.any(axis=1))
    return stranded | jnp.any(jnp.cumsum(b[order] - supply) > 16 * jnp.finfo(a.dtype).eps)


def _follow(found: EntropicPlan, cost: Array, a: Array, b: Array, epsilon: Array) -> EntropicPlan:
    """The solver's answer, given the derivatives of the root of the margin conditions."""
    allowed = jnp.isfinite(cost)
    live = (a > 0)[:, None] & (b > 0)[None]
    slack = jnp.where(allowed, cost, 0) - found.row_duals[:, None] - found.column_duals[None]
    # The solver's densities meet the margins more closely than any rebuilt from its duals.
    known = -lax.stop_gradient(epsilon) * found.log_density
    slack = jnp.where(live & jnp.isfinite(known), known + slope_only(slack), slack)
    # Cells this dear carry nothing, and the derivative of their score in epsilon would overflow.
    dear = jnp.sqrt(jnp.finfo(cost.dtype).max) * lax.stop_gradient(epsilon)
    scores = -jnp.minimum(slack, dear) / epsilon
    scores = jnp.where(live, found.log_density + slope_only(scores), scores)
    scores = jnp.where(allowed, scores, -jnp.inf)

    def filled(u: Array, v: Array) -> tuple[Array, Array]:
        """The conditions say nothing where there is no mass: take the limit of a small mass."""
        u = jnp.where(a > 0, u, -_log_mean_exp(scores + v[None], b))
        return u, jnp.where(b > 0, v, -_log_mean_exp(scores.T + u[None], a))

    def shifted(shifts: tuple[Array, Array]) -> EntropicPlan:
        u, v = lax.cond((a > 0).all() & (b > 0).all(), lambda *same: same, filled, *shifts)
        log_density = scores + u[:, None] + v[None]
        return found._replace(
            log_density=jnp.where(live, log_density, jnp.minimum(log_density, jnp.log(dear))),
            row_duals=found.row_duals + epsilon * u,
            column_duals=found.column_duals + epsilon * v,
        )

    def excess(shifts: tuple[Array, Array]) -> tuple[Array, Array]:
        plan = shifted(shifts).plan(a, b)
        return plan.sum(axis=1) - a, plan.sum(axis=0) - b

    def invert(_: Any, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        plan = lax.stop_gradient(found.plan(a, b))
        u, v = additive_part(plan, sums[0][:, None], sums[1][:, None])
        return u[:, 0], v[:, 0]

    root = lax.custom_root(
        excess,
        (0 * found.row_duals, 0 * found.column_duals),
        lambda _, at_root: at_root,
        lambda linearised, sums: lax.custom_linear_solve(linearised, sums, invert, symmetric=True),
    )
    return shifted(root)


def _log_mean_exp(scores: Array, weights: Array) -> Array:
    """Each row's `log sum(weights * exp(scores))`: zero, with a finite slope, if it is empty."""
    peak = finite(lax.stop_gradient(jnp.where(weights[None] > 0, scores, -jnp.inf).max(axis=1)))
    terms = jnp.exp(jnp.minimum(scores - peak[:, None], 40))
    return peak + log_mass(jnp.sum(weights[None] * terms, axis=1))
