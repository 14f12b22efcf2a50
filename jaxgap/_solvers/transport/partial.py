"""Transport that may leave mass where it is, as a full transport on the `bordered` table."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.numerics import log_mass
from jaxgap._core.slopes import slope_only
from jaxgap._core.status import Check
from jaxgap._solvers.prices import Prices, check_values
from jaxgap._solvers.transport.cells import AbstractCells


def refuse_fewest(prices: Prices | None) -> None:
    if prices is not None and prices.fewest:
        raise ValueError(
            "unmatched='fewest' is for matchings. For a plan, give a price above the costs."
        )


def check_live_prices(prices: Prices, a: Array, b: Array) -> Check:
    rows, columns = prices.sides()
    return check_values(
        jnp.any((a > 0) & ~(rows.high > -jnp.inf)) | jnp.any((b > 0) & ~(columns.high > -jnp.inf))
    )


def bordered_costs(cells: AbstractCells, cost: DoubleWord, prices: Prices) -> DoubleWord:
    rows, columns = prices.sides()
    high = cells.bordered(cost.high, rows.high, columns.high)
    if cost.low is None:
        return DoubleWord(high)
    return DoubleWord(high, cells.bordered(cost.low, rows.remainder, columns.remainder))


def bordered_weights(a: DoubleWord, b: DoubleWord) -> tuple[DoubleWord, DoubleWord]:
    """Each side gains the other's sum, in double words so that the two balance exactly."""

    def extended(own: DoubleWord, other: DoubleWord) -> DoubleWord:
        total = (
            lax.stop_gradient(other).total() if other.high.size else DoubleWord(other.high.sum())
        )
        high = jnp.append(own.high, total.high + slope_only(other.high.sum()))
        return DoubleWord(high, jnp.append(own.remainder, total.remainder))

    a, b = jax.tree.map(lambda part: part.astype(jnp.result_type(a.high, b.high)), (a, b))
    return extended(a, b), extended(b, a)


def without_border(
    cells: AbstractCells, answer: tuple, cost: Array, a: Array, b: Array, epsilon: Array | None
) -> tuple:
    """The value, plan and duals of the problem as it was posed, from the bordered table."""
    value, plan, u, v = answer
    plan, *left_out = cells.parted(plan)
    u, v = u[:-1] + v[-1], v[:-1] + u[-1]
    if epsilon is None:
        # Those sums can cancel digits. Where mass is left the dual is its price, and never more.
        u, v = (
            jnp.where(left > 0, price, jnp.minimum(duals, price))
            for duals, price, left in zip((u, v), cells.parted(cost)[1:], left_out, strict=True)
        )
    else:
        # The border's own entropy is a constant. Without it, moving all or none costs nothing more.
        sums = jnp.stack([b[-1], a[-1]]).astype(value.dtype)
        shifts = epsilon * (log_mass(sums.sum()) - log_mass(sums))
        value, u, v = value - jnp.sum(sums * shifts), u - shifts[0], v - shifts[1]
    return value, plan, u, v
