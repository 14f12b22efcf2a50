"""Entropic transport on a list of cells, from the exact plan."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgap._core.batching import map_problems
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.envelope import envelope
from jaxgap._core.numerics import finite, log_mass
from jaxgap._core.slopes import slope_only
from jaxgap._core.status import Status
from jaxgap._solvers.layouts.cell_list import CellList
from jaxgap._solvers.transport.cells import Entries
from jaxgap._solvers.transport.exact import ExactPlan, exact_plan


class ListedPlan(NamedTuple):
    """As `EntropicPlan`."""

    mass: Float[Array, " entries"]
    row_duals: Float[Array, " n"]
    column_duals: Float[Array, " m"]
    converged: Bool[Array, ""]
    infeasible: Bool[Array, ""]


def listed_entropic_value(
    cells: Entries, cost: DoubleWord, a: Array, b: Array, epsilon: Array
) -> tuple[Float[Array, ""], ListedPlan]:
    """`entropic_value`. Only the value has a derivative, and only a first one."""

    def lagrangian(optimum: ListedPlan) -> Array:
        chance = cells.spread(0, log_mass(a)) + cells.spread(1, log_mass(b))
        prices = finite(cost.high) + epsilon * (log_mass(optimum.mass) - lax.stop_gradient(chance))
        slopes = jnp.sum(optimum.row_duals * a) + jnp.sum(optimum.column_duals * b)
        return jnp.sum(optimum.mass * prices) + slope_only(slopes)

    def solve() -> ListedPlan:
        exact = exact_plan(cost, DoubleWord(a), DoubleWord(b), entries=cells)
        return map_problems(_smoothed, (cells, cost, a, b, epsilon, exact), 0)

    return envelope(lagrangian, solve, "unknown")


def _smoothed(
    cells: Entries, cost: DoubleWord, a: Array, b: Array, epsilon: Array, exact: ExactPlan
) -> ListedPlan:
    """The exact plan shows which cells any plan can fill, and its duals are a close start."""
    layout = CellList(labels=(cells.rows, cells.columns), counts=cells.shape)
    is_solved = exact.status == Status.OK
    seen, u, v = (jnp.where(is_solved, part, 0) for part in exact[:3])
    slack = cost.minus(DoubleWord(cells.spread(0, u)).plus(DoubleWord(cells.spread(1, v))))
    is_open = layout.fillable((slack < jnp.inf) & cells.between(a > 0, b > 0) & is_solved, seen)
    logits, converged = layout.fit(jnp.where(is_open, slack, jnp.inf), seen, epsilon)
    mass = jnp.exp(logits)
    moves = slack + epsilon * (logits - cells.spread(0, log_mass(a)) - cells.spread(1, log_mass(b)))
    rows, columns = layout.regress_each(jnp.where(mass > 0, moves, 0)[:, None], mass)
    infeasible = exact.status == Status.INFEASIBLE
    return ListedPlan(mass, u + rows[:, 0], v + columns[:, 0], converged & is_solved, infeasible)
