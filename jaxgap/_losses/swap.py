"""The logistic loss on swaps of two pairs: the entropic model's likelihood, two pairs at a time.

Given everyone else's partner, pairs i and j stay as they are or swap, at odds that involve only
their four costs. So this loss needs no inner solve, and has no bias however small the group.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgap._core.numerics import divide
from jaxgap._core.status import Check, Status, status_of
from jaxgap._costs.costs import CostModel
from jaxgap._data.observation import Observation
from jaxgap._losses.entropic_gap import check_costs
from jaxgap._solvers.transport.entropic import check_epsilon


def swap_loss(
    cost: CostModel, pairs: Observation, epsilon: Float[Array, ""]
) -> tuple[Float[Array, ""], list[Check]]:
    """Epsilon times the mean loss over one group's swaps, and its checks. It never raises."""
    costs, cells = pairs.costs(cost), pairs.open_cells()
    checks = [*pairs.checks(), check_epsilon(epsilon), check_costs(costs, pairs.amounts(), cells)]
    weights = swap_weights(pairs)
    usable = (status_of(checks) == Status.OK) & cells & jnp.isfinite(costs)
    log_odds = -swap_costs(jnp.where(usable, costs, 0)) / epsilon
    losses = jnp.where(usable & usable.T, jax.nn.softplus(log_odds), 0)
    return epsilon * jnp.sum(weights * losses), checks


def swap_costs(costs: Float[Array, "... n n"]) -> Float[Array, "... n n"]:
    """What it costs for pairs i and j to exchange partners."""
    excess = costs - jnp.diagonal(costs, axis1=-2, axis2=-1)[..., None]
    return excess + excess.mT


def swap_weights(pairs: Observation) -> Float[Array, "n n"]:
    """Each swap's share of one group's loss, split between its cells (i, j) and (j, i)."""
    cells, size = pairs.open_cells(), pairs.mass()
    possible = cells & cells.T & ~jnp.eye(len(cells), dtype=bool)
    return divide(possible.astype(size.dtype), size * (size - 1))
