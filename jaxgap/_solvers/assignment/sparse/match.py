"""Bring any batch of sparse problems to square ones in which every row is matched, and back.

Where rows or columns may be left out, the square is the cover `[[C, 2r], [2s, C.T]]`, with the
prices on two diagonals. Each half of its best matching is a best matching of `C`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int32

from jaxgap._core.batching import in_turn_on_cpu, over_batch
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.inputs import broadcast_batch
from jaxgap._core.numerics import finite, power_of_two
from jaxgap._core.sparse import Pattern
from jaxgap._core.status import Status
from jaxgap._solvers.assignment.passes import inverse
from jaxgap._solvers.assignment.problem import INT
from jaxgap._solvers.assignment.sparse.graph import Graph, by_row
from jaxgap._solvers.assignment.sparse.rounds import Solved, Start, solve
from jaxgap._solvers.prices import Prices

# Costs stay this many times the number of rows below the largest float.
_HEADROOM = 64


class EntriesMatched(NamedTuple):
    """`PartlyMatched`, with the entry that each row takes."""

    columns: Int32[Array, "*batch rows"]
    row_duals: Float[Array, "*batch rows"]
    column_duals: Float[Array, "*batch columns"]
    status: Int32[Array, "*batch"]
    rows_left: Bool[Array, "*batch rows"]
    columns_left: Bool[Array, "*batch columns"]
    mispriced: Bool[Array, "*batch"]
    entries: Int32[Array, "*batch rows"]


@jax.jit
def match_entries(
    pattern: Pattern,
    cost: DoubleWord,
    prices: Prices | None = None,
    row_mask: Bool[Array, "*batch rows"] | None = None,
    column_mask: Bool[Array, "*batch columns"] | None = None,
    init: Float[Array, "*batch columns"] | None = None,
    detail: ArrayLike = np.inf,
) -> EntriesMatched:
    """`match`, or with prices `match_partly`. An accelerator hands the batch to its host."""
    dtype = cost.high.dtype
    pattern, cost, *options, detail = broadcast_batch(
        pattern=(pattern, "entries"),
        cost=(cost, "entries"),
        row_mask=(row_mask, "rows"),
        column_mask=(column_mask, "columns"),
        init=(None if init is None else init.astype(dtype), "columns"),
        **({} if prices is None else prices.astype(dtype).axes()),
        detail=(jnp.asarray(detail, dtype), ""),
    )
    if prices is not None:
        prices = Prices(*options[3:], fewest=prices.fewest)
    problems = pattern, cost, prices, *options[:3], detail
    return over_batch(_match_batch, None, problems, np.ndim(detail))


def _match_batch(_: None, problems: tuple) -> EntriesMatched:
    return in_turn_on_cpu(_match_one, problems)


def _match_one(
    pattern: Pattern,
    cost: DoubleWord,
    prices: Prices | None,
    row_mask: Array | None,
    column_mask: Array | None,
    init: Array | None,
    detail: Array,
) -> EntriesMatched:
    (n, m), dtype = pattern.shape, cost.high.dtype
    masks = zip((row_mask, column_mask), pattern.shape, strict=True)
    real = [jnp.ones(size, bool) if mask is None else mask for mask, size in masks]
    is_open = pattern.among(row_mask, column_mask) & (cost.high != np.inf)
    ceiling = float(np.finfo(dtype).max) / (_HEADROOM * (n + m + 1))
    is_invalid = (is_open & ~(cost.high > -ceiling)).any()
    cost = _capped(cost, ceiling).where(is_open & ~is_invalid, np.inf)
    mispriced = np.False_
    if prices is None and row_mask is None and column_mask is None and n == m > 0:
        entries, u, v, status = _match_square(pattern, cost, init, detail)
    else:
        sides = _prices_of(prices, real, cost, ceiling)
        mispriced = ~((sides[0].high > -np.inf).all() & (sides[1].high > -np.inf).all())
        sides = [side.where(~mispriced, 0) for side in sides]
        entries, u, v, status = _match_cover(pattern, cost, *sides, detail=detail)
    overflows = (_gathered(cost.high, entries, 0) >= ceiling).any() & (status == Status.OK)
    status = jnp.where(is_invalid | mispriced | overflows, INT(Status.INVALID_INPUT), status)
    entries = jnp.where(status == Status.OK, entries, -1)
    columns = _gathered(pattern.columns, entries, -1)
    left = real[0] & (columns < 0), real[1] & (inverse(columns, m) < 0)
    if prices is not None and prices.fewest:
        u, v = (jnp.where(own, duals, 0) for own, duals in zip(real, (u, v), strict=True))
    return EntriesMatched(columns, u, v, status, *left, jnp.asarray(mispriced), entries)


def _capped(words: DoubleWord, ceiling: float) -> DoubleWord:
    is_over = (words.high > ceiling) & (words.high < np.inf)
    return words.where(~is_over, ceiling)


def _gathered(values: Array, index: Array, fill: int) -> Array:
    if not len(values):
        return jnp.full(index.shape, fill, values.dtype)
    return jnp.where(index < 0, fill, values.at[index].get(mode="clip"))


def _prices_of(
    prices: Prices | None, real: list[Array], cost: DoubleWord, ceiling: float
) -> list[DoubleWord]:
    """Of each row and column. With none given, the shorter side must be matched."""
    dtype = cost.high.dtype
    if prices is None:
        is_wide = real[0].sum() <= real[1].sum()
        sides = [
            DoubleWord(jnp.where(must, np.inf, 0).astype(dtype)) for must in (is_wide, ~is_wide)
        ]
    elif prices.fewest:  # More than any chain of exchanges could save.
        largest = power_of_two(abs(finite(cost.high)).max(initial=0))
        sides = [DoubleWord(jnp.minimum(2 * (min(map(len, real)) + 2) * largest, ceiling))] * 2
    else:
        sides = [_capped(side, ceiling) for side in prices.sides()]
    return [
        DoubleWord(side.high, side.remainder).where(own, 0)
        for side, own in zip(sides, real, strict=True)
    ]


def _solved(
    rows: Array, columns: Array, cost: DoubleWord, start: Start, detail: Array
) -> tuple[Solved, Array]:
    """For a square problem whose entries come in any order; and the entry that each row takes."""
    size = len(start.duals.high)
    keys = jnp.where(cost.high < np.inf, rows, size)
    payload = rows, columns, cost, jnp.arange(len(rows), dtype=INT)
    starts, (rows, columns, cost, order) = by_row(keys, payload, size)
    found = solve(Graph(starts, rows, columns, cost.high), cost, start, detail)
    return found, order[found.entry]


def _match_square(
    pattern: Pattern, cost: DoubleWord, init: Array | None, detail: Array
) -> tuple[Array, Array, Array, Array]:
    size, zeros = pattern.shape[0], jnp.zeros(pattern.shape[0], cost.high.dtype)
    if not len(cost.high):
        return jnp.full(size, -1, INT), zeros, zeros, jnp.int32(Status.INFEASIBLE)
    is_warm = np.False_ if init is None else abs(init).sum() < np.inf
    given = zeros if init is None else jnp.where(is_warm, init - init.mean(), 0)
    start = Start(DoubleWord(given, zeros), (INT(0), jnp.where(is_warm, INT(size), INT(0))))
    found, entries = _solved(pattern.rows, pattern.columns, cost, start, detail)
    # An auction lowers all the columns' duals alike, which would cost them digits.
    level = DoubleWord(found.duals.columns.high.mean())
    u, v = found.duals.rows.plus(level).high, found.duals.columns.minus(level)
    return entries, u, v, found.status


def _match_cover(
    pattern: Pattern, cost: DoubleWord, r: DoubleWord, s: DoubleWord, detail: Array
) -> tuple[Array, Array, Array, Array]:
    """From the prices as duals, a search for one half's rows alone is exact, if it ends soon."""
    (n, m), count = pattern.shape, len(cost.high)
    if n + m == 0:
        return jnp.zeros(0, INT), r.high, s.high, jnp.int32(Status.OK)

    def joined(*parts: DoubleWord) -> DoubleWord:
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)

    i, j = jnp.arange(n, dtype=INT), jnp.arange(m, dtype=INT)
    rows = jnp.concatenate([pattern.rows, n + pattern.columns, i, n + j])
    columns = jnp.concatenate([pattern.columns, m + pattern.rows, m + i, j])
    cost = cost if cost.low is not None else DoubleWord(cost.high, cost.remainder)
    costs = joined(cost, cost, *jax.tree.map(lambda part: 2 * part, (r, s)))
    may_be_left = [(side.high < np.inf).all() for side in (r, s)]
    by_rows = may_be_left[1] & (~may_be_left[0] | (n <= m))
    first, end = (
        jnp.where(by_rows, 0, n),
        jnp.where(by_rows, n, jnp.where(may_be_left[0], n + m, n)),
    )
    lowest = [side.high.min(initial=np.inf) for side in (r, s)]
    level = DoubleWord(finite(jnp.where(by_rows, lowest[1], lowest[0])))
    prices = joined(s, r)
    given = prices.plus(level.negated()).where(prices.high < np.inf, 0)
    start = Start(given, (first.astype(INT), end.astype(INT)))
    found, taken = _solved(rows, columns, costs, start, detail)

    turned = inverse(jnp.where(taken[n:] < 2 * count, rows[taken[n:] - count], -1), n)
    entries = jnp.where(
        found.was_quick & ~by_rows, _gathered(taken[n:] - count, turned, -1), taken[:n]
    )
    entries = jnp.where(entries < count, entries, -1)
    # Each row and each column has a dual in either half: as a row of the cover, and as a column.
    as_row = found.duals.rows.plus(level.negated())
    as_column = jax.tree.map(lambda part: jnp.roll(part, n), found.duals.columns.plus(level))
    was_placed = (jnp.arange(n + m) < n) == by_rows
    quick = jnp.where(was_placed, as_row.high, as_column.high)
    duals = jnp.where(found.was_quick, quick, as_row.plus(as_column).high / 2)
    partners = _gathered(pattern.columns, entries, -1)
    is_left = jnp.concatenate([partners < 0, inverse(partners, m) < 0])
    prices = jnp.roll(prices.high, n)
    duals = jnp.where(is_left, prices, jnp.minimum(duals, prices))
    return entries, duals[:n], duals[n:], found.status
