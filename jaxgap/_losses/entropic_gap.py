"""The entropic gap of an observation: epsilon times its divergence from the model's plan."""

from functools import partial

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxgap._core.broadcast import over_axes
from jaxgap._core.numerics import divide
from jaxgap._core.status import Check, Status, status_of
from jaxgap._costs.base import AbstractCost
from jaxgap._data.observation import AbstractObservation, check_cells, layout_of, with_offsets
from jaxgap._losses.exact_gap import Gaps
from jaxgap._solvers.layouts.base import Cells
from jaxgap._solvers.transport.entropic import check_convergence, check_epsilon


def entropic_gaps(
    cost: AbstractCost, observed: AbstractObservation, epsilon: Float[Array, ""]
) -> Gaps:
    """The Fenchel-Young loss of each observation, per unit of mass. It never raises."""
    return over_axes(partial(_entropic_gap, cost, epsilon), len(observed.batch_shape))(observed)


def _entropic_gap(cost: AbstractCost, epsilon: Array, observed: AbstractObservation) -> Gaps:
    costs, amounts, cells = observed.costs(cost), observed.amounts(), observed.open_cells()
    checks = [*observed.checks(cost), check_epsilon(epsilon), check_costs(costs, amounts, cells)]
    dtype = jnp.result_type(costs, amounts)
    # A bad observation is swapped for an empty one, which keeps NaN out of a pooled gradient.
    valid = status_of(checks) == Status.OK
    epsilon = jnp.where(valid, epsilon, 1).astype(dtype)
    amounts = jnp.where(valid, amounts, 0).astype(dtype)
    costs = with_offsets(costs, observed.records().offsets, epsilon)
    costs = jnp.where(valid & cells, costs, jnp.inf).astype(dtype)

    gap, converged = layout_of(observed).gap(costs, divide(amounts, amounts.sum()), epsilon)
    duals = jnp.zeros_like(observed.cold_start())
    return Gaps(gap, duals, [*checks, check_convergence(converged)])


def check_costs(costs: Cells, amounts: Cells, cells: Bool[Array, "*cells"]) -> Check:
    bad = cells & ~jnp.where(amounts > 0, jnp.isfinite(costs), costs > -jnp.inf)
    return check_cells(bad, "The cost is NaN or infinite at cell {cell}.")
