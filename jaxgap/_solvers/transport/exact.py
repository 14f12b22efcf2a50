"""Exact transport between any weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxgap._core.batching import map_problems
from jaxgap._core.inputs import broadcast_batch
from jaxgap._core.loops import while_loop
from jaxgap._core.numerics import finite
from jaxgap._core.status import Status
from jaxgap._solvers.assignment import simd
from jaxgap._solvers.assignment.match import match
from jaxgap._solvers.assignment.solve import DUAL_LIMIT
from jaxgap._solvers.transport import simplex

# From this size, handing equal weights to the assignment solver repays compiling it too.
ASSIGNMENT_SIZE = 256


class ExactPlan(NamedTuple):
    """A least-cost plan, with duals whose sums lie under the cost and meet it on the plan."""

    plan: Float[Array, "*batch rows columns"]
    row_duals: Float[Array, "*batch rows"]
    column_duals: Float[Array, "*batch columns"]
    status: Int32[Array, "*batch"]


@jax.jit
def exact_plan(
    cost: Float[Array, "*batch rows columns"],
    a: Float[Array, "*batch rows"],
    b: Float[Array, "*batch columns"],
) -> ExactPlan:
    """Solve without gradients or errors. The weights are non-negative, with equal sums."""
    dtype = jnp.result_type(cost, a, b)
    arrays = broadcast_batch(cost=(cost, "rows columns"), a=(a, "rows"), b=(b, "columns"))
    return map_problems(_solve, tuple(x.astype(dtype) for x in arrays), arrays[0].ndim - 2)


def _solve(cost: Array, a: Array, b: Array) -> ExactPlan:
    if len(a) != len(b) or len(a) < ASSIGNMENT_SIZE:
        return _by_simplex(cost, a, b)
    equal = (a[0] > 0) & (a == a[0]).all() & (b == b[0]).all()
    return lax.cond(equal, _by_assignment, _by_simplex, cost, a, b)


def _by_assignment(cost: Array, a: Array, _: Array) -> ExactPlan:
    columns, *duals_and_status = match(cost)
    return ExactPlan(jax.nn.one_hot(columns, len(a), dtype=a.dtype) * a[0], *duals_and_status)


def _by_simplex(cost: Array, a: Array, b: Array) -> ExactPlan:
    """A quick start is tried first, and a safe one if its duals cost too many digits."""
    n, m = cost.shape
    width, total = max(m, simd.LANES), jnp.where(a.sum() > 0, a.sum(), 1)
    live = jnp.where((a > 0)[:, None] & (b > 0)[None], cost, np.inf)
    padded = jnp.pad(live, ((0, 0), (0, width - m)), constant_values=np.inf)

    def by_node(rows: Array, columns: Array) -> Array:
        return jnp.concatenate([jnp.pad(columns, (0, width - m)), rows, jnp.zeros(2, cost.dtype)])

    mass = by_node(a, b) / total

    def attempt(state: tuple) -> tuple:
        safe = state[0] > 0
        u = finite((live - jnp.where(safe, 0, finite(live).mean(0)[None])).min(1))
        v = finite((live - u[:, None]).min(0))
        slack = finite(live - u[:, None] - v[None])
        price = jnp.where(safe, jnp.where(slack > 0, slack, np.inf).min(), slack.mean())
        # With no slack anywhere, any price will do that rounding does not hide.
        level = (abs(u).max() + abs(v).max()) / 1024 + 1024 * np.finfo(cost.dtype).tiny
        price = jnp.where((price > 0) & (price < np.inf), price, level)
        ceiling = (slack.max() + level) * (n + m)
        tree, status = simd.as_one_function(
            simplex.solve, padded, mass, by_node(u, v), price, ceiling
        )
        spent = jnp.where(tree.parent < width + n, tree.flow * abs(tree.cost), 0).sum()
        precise = (status == Status.OK) & (mass @ abs(tree.dual) <= DUAL_LIMIT * spent)
        return state[0] + 1 + precise, tree.parent, tree.flow, tree.dual, status

    blank: tuple = (np.int32(0), mass.astype("int32"), mass, mass, np.int32(0))
    _, parent, flow, dual, status = while_loop(lambda state: state[0] < 2, attempt, blank)
    node = jnp.arange(len(mass))
    # Arcs to the root fall outside the plan, and are dropped.
    cells = jnp.maximum(node, parent) - width, jnp.minimum(node, parent)
    plan = jnp.zeros_like(cost).at[cells].add(flow * total, mode="drop")
    found = ExactPlan(plan, dual[width : width + n], dual[:m], status)
    left = jnp.where(parent == width + n, flow * total, 0)
    left_rows, left_columns = left[width : width + n], left[:m]
    overlooked = (left_rows >= a / 1024).any() | (left_columns >= b / 1024).any()

    def attach(found: ExactPlan) -> ExactPlan:
        found = _attach_rows(found, cost, a, left_rows, b > 0, b > 0)
        return _turned(_attach_rows(_turned(found), cost.T, b, left_columns, a > 0, a >= 0))

    return lax.cond(overlooked, attach, lambda found: found, found)


def _turned(found: ExactPlan) -> ExactPlan:
    return ExactPlan(found.plan.T, found.column_duals, found.row_duals, found.status)


def _attach_rows(
    found: ExactPlan, cost: Array, mass: Array, left: Array, takers: Array, priced: Array
) -> ExactPlan:
    """Send rows that are empty, or lighter than rounding, to their best column.

    Only `takers` may receive mass, and the rows' duals must respect the `priced` columns.
    """
    plan, row_duals, column_duals, status = found
    slack = jnp.where(priced[None] & ~jnp.isnan(cost), cost - column_duals[None], np.inf)
    offered = jnp.where(takers[None], slack, np.inf)
    overlooked = left >= mass / 1024
    stuck = (overlooked & (mass > 0) & (offered.min(1) == np.inf)).any()
    return ExactPlan(
        plan.at[jnp.arange(len(mass)), offered.argmin(1)].add(jnp.where(overlooked, left, 0)),
        jnp.where(overlooked, finite(slack.min(1)), row_duals),
        column_duals,
        jnp.where(stuck, np.int32(Status.INFEASIBLE), status),
    )
