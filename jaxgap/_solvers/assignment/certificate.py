"""Check a batch of answers against their duals, trusting nothing that the solver reports."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from jaxgap._core.status import Status
from jaxgap._solvers.assignment.problem import INT, Problems, Solutions
from jaxgap._solvers.assignment.solve import dual_limit


def is_certified(problems: Problems, found: Solutions) -> Bool[Array, " batch"]:
    """Whether each answer is a complete matching that its duals prove optimal, to rounding."""
    cost, (owner, duals, matched, status) = problems.cost, found
    batch, n, m = cost.shape
    row, eps = lax.iota(INT, n), np.finfo(cost.dtype).eps
    real_rows, real_columns = jnp.ones((batch, n), bool), jnp.ones((batch, m), bool)
    if problems.queue is not None and problems.column_mask is not None:
        real_rows = (problems.queue[:, None, :] == row[None, :, None]).any(-1)
        real_columns = problems.column_mask
    owns = owner[:, None, :] == row[None, :, None]
    complete = (owns.sum(-1) == real_rows).all(-1) & (owner < n).all(-1)
    honest = (matched == jnp.where(owns, cost, 0).sum(1)).all(-1)

    def over_rows(x: Array) -> Array:
        return jnp.where(real_rows, x, 0).sum(-1)

    slack = cost - duals[:, None, :]
    excess = over_rows(jnp.where(owns, slack, 0).sum(-1) - slack.min(-1))
    size = abs(matched).sum(-1)
    tight = excess <= 4 * eps * (size + abs(duals).sum(-1))
    square = real_rows.sum(-1) == real_columns.sum(-1)
    signed = square | jnp.where(owner < 0, duals == 0, duals <= 0).all(-1)
    # Huge duals would hide any error in their rounding. The second bound is what a search from
    # zero duals keeps to, whatever the costs.
    mean = duals.sum(-1, keepdims=True) / jnp.maximum(real_columns.sum(-1, keepdims=True), 1)
    centre = jnp.where(real_columns & ~square[:, None], mean, 0).astype(cost.dtype)
    modest = abs(duals - centre).sum(-1) <= 2 * dual_limit(n) * size
    forced = abs(duals).max(-1) <= 2 * (matched.sum(-1) - over_rows(cost.min(-1))) + eps * size
    return (
        (status == Status.OK)
        & complete
        & honest
        & tight
        & signed
        & (modest | forced)
        & (size < np.inf)
    )
