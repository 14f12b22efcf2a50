"""Matchings that may leave any row or column out, at a price, on a matrix of the same size.

No pair need cost more than the prices of its row and column, since both could be left out instead.
So cap the costs there, match in full, and drop the pairs that reached the cap. Capping keeps the
digits of the costs under a huge price, which subtracting the prices would round away.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int32

from jaxgap._core.batching import over_batch
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.inputs import broadcast_batch
from jaxgap._core.numerics import divide, finite, power_of_two
from jaxgap._core.status import Status
from jaxgap._solvers.assignment.match import Matched, match
from jaxgap._solvers.assignment.passes import Strategy, in_passes, inverse, take
from jaxgap._solvers.assignment.starts import log_size
from jaxgap._solvers.prices import Prices

# Where prices differ within the longer side, this share of a typical cost must stay sharp.
_DETAIL = 1 / 16
# With fewer pairs a row under their caps, judged from a sample, many rows will be left out.
_FEW, _SAMPLED_ROWS = 16, 16


class PartlyMatched(NamedTuple):
    """`Matched`, with the real rows and columns that it leaves out."""

    columns: Int32[Array, "*batch rows"]
    row_duals: Float[Array, "*batch rows"]
    column_duals: Float[Array, "*batch columns"]
    status: Int32[Array, "*batch"]
    rows_left: Bool[Array, "*batch rows"]
    columns_left: Bool[Array, "*batch columns"]
    # Whether a price was NaN or -inf.
    mispriced: Bool[Array, "*batch"]


class _Side(NamedTuple):
    """The rows, or the columns, of a flat batch."""

    real: Bool[Array, "batch size"]
    given: Float[Array, "batch size"]
    # Finite, and perhaps one for the whole side.
    price: DoubleWord

    @staticmethod
    def of(price: DoubleWord, mask: Array | None, shape: tuple[int, int]) -> "_Side":
        real = jnp.ones(shape, bool) if mask is None else mask
        price = price if price.high.shape[1] == 1 else price.where(real, 0)
        return _Side(real, jnp.where(real, price.high, 0), price)

    def capped(self, ample: Float[Array, "batch 1"], ceiling: float) -> "_Side":
        high = jnp.where(self.price.high == np.inf, ample, self.price.high.clip(max=ceiling))
        low = jnp.where(high == self.price.high, self.price.remainder, 0)
        return self._replace(price=DoubleWord(high, low))

    def surcharge(self, wanted: Bool[Array, "batch 1"]) -> DoubleWord:
        """What matching each one saves, beyond the cheapest; zero where that is not `wanted`."""
        cheapest = jnp.where(self.real, self.price.high, np.inf).min(1, keepdims=True)
        return self.price.plus(DoubleWord(-finite(cheapest))).where(wanted, 0)


@partial(jax.jit, static_argnames=("backend", "strategy"))
def match_partly(
    cost: DoubleWord,
    prices: Prices,
    row_mask: Bool[Array, "*batch rows"] | None = None,
    column_mask: Bool[Array, "*batch columns"] | None = None,
    init: Float[Array, "*batch columns"] | None = None,
    detail: ArrayLike = np.inf,
    backend: str = "auto",
    strategy: Strategy = in_passes,
) -> PartlyMatched:
    """`match` with prices in double words. What has an infinite price must be matched."""
    dtype = cost.high.dtype
    arrays = broadcast_batch(
        cost=(cost, "rows columns"),
        row_mask=(row_mask, "rows"),
        column_mask=(column_mask, "columns"),
        init=(None if init is None else init.astype(dtype), "columns"),
        detail=(jnp.asarray(detail, dtype), ""),
        **prices.astype(dtype).axes(),
    )

    def solve(_: None, batch: list) -> PartlyMatched:
        return _match_batch(prices.fewest, {"backend": backend, "strategy": strategy}, *batch)

    return over_batch(solve, None, arrays, arrays[0].high.ndim - 2)


def _match_batch(
    fewest: bool,
    options: dict,
    cost: DoubleWord,
    row_mask: Array | None,
    column_mask: Array | None,
    init: Array | None,
    detail: Array,
    *prices: DoubleWord,
) -> PartlyMatched:
    batch, n, m = cost.high.shape
    rows, columns = map(_Side.of, prices, (row_mask, column_mask), ((batch, n), (batch, m)))
    mispriced = ~((rows.given > -np.inf).all(1) & (columns.given > -np.inf).all(1))
    rows, columns = _with_finite_prices(cost, rows, columns)
    if 0 in (batch, n, m):
        found = match(cost)
    else:
        found = _match_capped(cost, rows, columns, (row_mask, column_mask), init, detail, options)
    rows_left = rows.real & (found.columns < 0)
    columns_left = columns.real & (inverse(found.columns, m) < 0 if m else True)
    u, v, status = found.row_duals, found.column_duals, found.status
    if not fewest:
        u, v = _priced_duals(u, v, rows, columns, rows_left, columns_left)
        sides = (rows_left, rows), (columns_left, columns)
        owed = [(left & (side.given == np.inf)).any(1) for left, side in sides]
        status = jnp.where((status == Status.OK) & (owed[0] | owed[1]), Status.INFEASIBLE, status)
    status = jnp.where(mispriced, Status.INVALID_INPUT, status).astype("int32")
    chosen = jnp.where(status[:, None] == Status.OK, found.columns, -1)
    return PartlyMatched(chosen, u, v, status, rows_left, columns_left, mispriced)


def _with_finite_prices(cost: DoubleWord, rows: _Side, columns: _Side) -> tuple[_Side, _Side]:
    """In place of infinity, more than any chain of exchanges could save."""
    _, n, m = cost.high.shape
    ceiling = float(np.finfo(cost.high.dtype).max) / (16 * (n + m + 1))
    real = rows.real[:, :, None] & columns.real[:, None, :]
    by_column = jnp.where(real, jnp.abs(finite(cost.high)), 0).max(1, initial=0)
    sizes = jnp.hstack([by_column, jnp.abs(finite(rows.given)), jnp.abs(finite(columns.given))])
    ample = 2 * (min(n, m) + 2) * power_of_two(sizes.max(1, keepdims=True, initial=0))
    ample = jnp.minimum(ample, ceiling)
    return rows.capped(ample, ceiling), columns.capped(ample, ceiling)


def _match_capped(
    cost: DoubleWord,
    rows: _Side,
    columns: _Side,
    masks: tuple[Array | None, Array | None],
    init: Array | None,
    detail: Array,
    options: dict,
) -> Matched:
    """The pairs under their caps, with duals that are right up to a constant."""
    _, n, m = cost.high.shape
    caps = _down(rows.price).plus(_across(columns.price))
    capped = _least(cost, caps)
    excess = (rows.real.sum(1) - columns.real.sum(1))[:, None]
    masked = any(mask is not None for mask in masks)
    varies = [side.price.high.shape[1] > 1 for side in (rows, columns)]
    # From zero duals a row's capped entries tie, and any free column ends its search.
    from_zero = (excess == 0) & _mostly_capped(cost.high, caps.high, rows, columns)
    if init is None and (masked or n == m):
        start = jnp.where(from_zero, jnp.zeros((1, m), detail.dtype), np.nan)
    else:
        start = init
    wide = (excess < 0) | from_zero
    # A full matching also leaves some of the longer side out, and must see what that costs.
    of_rows = rows.surcharge(excess > 0) if varies[0] and (masked or n > m) else None
    of_columns = columns.surcharge(wide) if varies[1] and (masked or n <= m) else None
    for surcharge, spread in ((of_rows, _down), (of_columns, _across)):
        if surcharge is not None:
            capped = capped.plus(spread(surcharge).negated())
    if of_rows is not None or of_columns is not None:
        detail = jnp.minimum(detail, _DETAIL * _typical(cost.high, rows, columns))
    elif cost.low is None and not any(varies):
        capped = DoubleWord(capped.high)
    if init is not None and of_columns is not None:
        start = init - of_columns.high
    chosen, u, v, status = match(capped, *masks, start, detail, **options)

    def of_pairs(table: DoubleWord) -> DoubleWord:
        return jax.tree.map(lambda part: take(part, chosen[:, :, None])[:, :, 0], table)

    # From the shorter side's duals, since adding a huge surcharge back would cancel their digits.
    paid, partner_prices = of_pairs(cost), jax.tree.map(lambda p: take(p, chosen), columns.price)
    caps = rows.price.plus(partner_prices)
    least = _least(paid, caps).high
    if of_rows is not None:
        u = jnp.where((excess > 0) & (chosen >= 0), least - take(v, chosen), u + of_rows.high)
    if of_columns is not None:
        owners = inverse(chosen, m)
        v = jnp.where(wide & (owners >= 0), take(least - u, owners), v + of_columns.high)
    return Matched(jnp.where(paid.minus(caps) < 0, chosen, -1), u, v, status)


def _down(words: DoubleWord) -> DoubleWord:
    return jax.tree.map(lambda part: part[:, :, None], words)


def _across(words: DoubleWord) -> DoubleWord:
    return jax.tree.map(lambda part: part[:, None, :], words)


def _least(cost: DoubleWord, caps: DoubleWord) -> DoubleWord:
    """NaN costs stay, for the solver to report."""
    over = cost.minus(caps) >= 0
    return DoubleWord(
        jnp.where(over, caps.high, cost.high), jnp.where(over, caps.remainder, cost.remainder)
    )


def _mostly_capped(cost: Array, caps: Array, rows: _Side, columns: _Side) -> Bool[Array, "batch 1"]:
    step = -(-cost.shape[1] // _SAMPLED_ROWS)
    sampled = rows.real[:, ::step]
    under = (cost[:, ::step] < caps[:, ::step]) & sampled[:, :, None] & columns.real[:, None, :]
    return (under.sum((1, 2)) < _FEW * sampled.sum(1))[:, None]


def _typical(cost: Array, rows: _Side, columns: _Side) -> Float[Array, " batch"]:
    """The size of a column's least cost."""
    least = jnp.where(rows.real[:, :, None], cost, np.inf).min(1)
    logs, counts = log_size(jnp.where(columns.real, jnp.abs(least), 0))
    return jnp.exp(divide(logs.sum(1), counts.sum(1)))


def _priced_duals(
    u: Array, v: Array, rows: _Side, columns: _Side, rows_left: Array, columns_left: Array
) -> tuple[Array, Array]:
    """Move a constant between the sides, so that no dual exceeds its price."""
    r, s = rows.price.high, columns.price.high
    lowest = jnp.where(columns.real, v - s, -np.inf).max(1, keepdims=True, initial=-np.inf)
    highest = jnp.where(rows.real, r - u, np.inf).min(1, keepdims=True, initial=np.inf)
    move = jnp.where(rows_left.any(1, keepdims=True), highest, jnp.clip(0, lowest, highest))
    move = jnp.where(columns_left.any(1, keepdims=True), lowest, move)
    u = jnp.where(rows_left, r, jnp.minimum(u + move, r))
    v = jnp.where(columns_left, s, jnp.minimum(v - move, s))
    return jnp.where(rows.real, u, 0), jnp.where(columns.real, v, 0)
