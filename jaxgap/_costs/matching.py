"""Match two clouds under a cost model: through their matrix, or row by row where that is large."""

from collections.abc import Callable
from functools import reduce

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.numerics import product
from jaxgap._costs.costs import CostModel, Metric, Quadratic
from jaxgap._costs.pricing import cost_factors, cost_matrix, cost_row, half_product
from jaxgap._solvers.assignment.match import Matched, match
from jaxgap._solvers.assignment.rows import match_rows

# A search reads each row dozens of times. A thin product is as quick to recompute as to fetch from
# memory, and any other cost is worth storing until its matrix nears a gigabyte.
THIN_FACTORS = 16
MOST_STORED_IF_THIN, MOST_STORED = 4096, 12_000


def match_points(
    cost: CostModel,
    x: Float[Array, "n d"],
    y: Float[Array, "m e"],
    x_mask: Bool[Array, " n"] | None = None,
    y_mask: Bool[Array, " m"] | None = None,
    allowed: Bool[Array, "n m"] | None = None,
    init: Float[Array, " m"] | None = None,
) -> Matched:
    """`match` for one pair of clouds. Only a square problem with one mask can go matrix-free."""
    thin = isinstance(cost, Quadratic) and y.shape[1] < THIN_FACTORS
    square = len(x) == len(y) and x_mask is y_mask
    if not square or len(x) <= (MOST_STORED_IF_THIN if thin else MOST_STORED):
        costs = cost_matrix(cost, x, y)
        costs = costs if allowed is None else jnp.where(allowed, costs, jnp.inf)
        return match(DoubleWord(costs), x_mask, y_mask, init)
    row = _row_loader(cost, x, y, thin)
    if allowed is None:
        return match_rows(row, x_mask, init)
    return match_rows(lambda i: jnp.where(allowed[i], row(i), jnp.inf), x_mask, init)


def _row_loader(cost: CostModel, x: Array, y: Array, thin: bool) -> Callable[[Array], Array]:
    if not isinstance(cost, Quadratic):
        return lambda i: cost_row(cost, x[i], y)
    left, right = cost_factors(cost, x, y)
    if not thin:
        return lambda i: product(right, left[i])
    # Written out, each sum is one vectorised pass over the row.
    if isinstance(cost, Metric):
        terms = list(zip(x.T, y.T, cost.weigh(x).T, cost.weigh(y).T, strict=True))
        return lambda i: reduce(jnp.add, (half_product(a[i], b, c[i], d) for a, b, c, d in terms))
    factors = list(zip(left.T, right.T, strict=True))
    return lambda i: reduce(jnp.add, (of_x[i] * of_y for of_x, of_y in factors))
