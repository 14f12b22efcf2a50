"""The Wasserstein worst case as a search: which moves are worth their price under a budget.

At the price `g` each row goes to the column with the highest `loss - g * cost`. Every such plan
gives a tangent to the dual, so the search steps to where the tangents at its two ends cross. It
starts from the plans for `g = 0` and for every `g` beyond the last kink, the exact bracket. The
dual is that of Blanchet and Murthy (2019), and of Gao and Kleywegt (2023).
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._ambiguity.tolerances import check_tolerance, rounding
from jaxgap._core.loops import while_loop
from jaxgap._core.numerics import finite
from jaxgap._core.search import Bracket, End, search
from jaxgap._core.sweep import fold

# Numbers held at a time: few enough for a CPU's cache, or enough to fill an accelerator.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**17, 2**25
# Two plans whose costs differ by this many budgets may hide other moves in the rounding of one.
_WIDE_GAP = 16
# A row whose move costs under this many roundings of a sum may not have swayed the search.
_LIGHT_ROUNDINGS = 256
# A radius this many roundings under the least feasible one still counts as equal to it.
_EMPTY_ROUNDINGS = 4
# Rows read at a time while looking for the columns that can be reached.
_FIRST_ROWS = 16

Table = TypeVar("Table")
Indices = slice | Int32[Array, " rows"]


class Rows(NamedTuple):
    """`load(indices)` gives those rows' costs and losses, and takes `width` numbers a row."""

    load: Callable[[Indices], tuple[Float[Array, "rows m"], Float[Array, "#rows m"]]]
    width: int


class Moves(NamedTuple):
    """A column for each row, its loss, and what it costs beyond the row's cheapest."""

    column: Int32[Array, " n"]
    loss: Float[Array, " n"]
    extra: Float[Array, " n"]


class Mixture(NamedTuple):
    """Two plans that are optimal at `price`, and the share of the dearer that spends the budget.

    `least_radius` is `inf` if a row with mass has no move, and NaN if it holds NaN or `-inf`. The
    mixture is `certified` if its expected loss meets the dual.
    """

    dear: Moves
    cheap: Moves
    share: Float[Array, ""]
    price: Float[Array, ""]
    least_radius: Float[Array, ""]
    empty: Bool[Array, ""]
    certified: Bool[Array, ""]


def spend(rows: Rows, p: Float[Array, " n"], radius: Float[Array, ""]) -> Mixture:
    """The best moves whose mean cost under `p` is at most `radius`."""
    blank = Moves(jnp.zeros(len(p), jnp.int32), jnp.zeros_like(p), jnp.zeros_like(p))
    least_cost, dear, cheap = _update(
        lambda indices: _extremes(*rows.load(indices)), (p, blank, blank), None, rows.width
    )
    floor, info = finite(least_cost), jnp.finfo(p.dtype)
    # A cost that every row pays comes off first, since a sum would round the budget by its size.
    common = jnp.where(jnp.abs(radius - floor[0]) < jnp.abs(radius) / 2, floor[0], 0)
    unusable = jnp.where((p > 0) & (least_cost == -jnp.inf), jnp.nan, least_cost)
    paid = jnp.where(p > 0, unusable - common, 0)
    least, paid_size, dearest = _means(p, paid, jnp.abs(paid), dear.extra)
    budget = jnp.maximum(finite(radius - common - least), 0)
    short_of_least = radius < common + least - _EMPTY_ROUNDINGS * info.eps * (
        paid_size + jnp.abs(common)
    )

    def best_at(price: Array, bracket: Bracket) -> Moves:
        def best(indices: Indices) -> Moves:
            return _best(*rows.load(indices), floor[indices], jnp.maximum(price, info.tiny))

        # A column that wins at both ends wins between them, so most rows soon need no more scans.
        low, high = bracket.low.found, bracket.high.found
        return _update(best, low, low.column != high.column, rows.width)

    def probe(price: Array, bracket: Bracket) -> tuple[End, Array]:
        moves = best_at(price, bracket)
        return End(price, moves), _means(p, moves.extra)[0] > budget

    def propose(bracket: Bracket) -> tuple[Array, Array]:
        (low, dear), (high, cheap), _ = bracket
        gain, gap = _means(p, dear.loss - cheap.loss, dear.extra - cheap.extra)
        price = gain / gap
        # One huge move can pin the crossing to the low end. A step just past it tells if it has.
        past = jnp.maximum(low * (1 + rounding(p.dtype) / 4), info.tiny)
        pinned = (price <= low) & (gap > _WIDE_GAP * budget) & (past < high)
        crossed = ~((low < price) & (price < high))
        return jnp.where(pinned, past, price), affordable | (crossed & ~pinned)

    affordable, zero = dearest <= budget, jnp.zeros_like(budget)
    ends = Bracket(End(zero, dear), End(zero + jnp.inf, optax.tree.where(affordable, dear, cheap)))
    (low, dear), (high, cheap), _ = search(probe, propose, ends)
    gain, gap = _means(p, dear.loss - cheap.loss, dear.extra - cheap.extra)
    price = jnp.where(affordable, 0, jnp.fmin(jnp.fmax(gain / gap, low), high))
    dear, cheap = _settle_light_rows(p, dear, cheap, price, budget, gap)
    gain, gap, spent, size = _means(
        p, dear.loss - cheap.loss, dear.extra - cheap.extra, cheap.extra, jnp.abs(cheap.loss)
    )
    share = jnp.where(gap > 0, jnp.clip((budget - spent) / gap, 0, 1), 0)
    # Each end's tangent bounds the value, which falls short of it by this much.
    short = jnp.fmin((1 - share) * (gain - low * gap), share * (high * gap - gain))
    tolerance = check_tolerance(p.dtype)
    optimal = (budget == 0) | (short <= tolerance * (size + share * gain))
    certified = (affordable | optimal) & (spent - budget <= tolerance * budget) & (price < jnp.inf)
    return Mixture(dear, cheap, share, price, common + least, short_of_least, certified)


def _means(p: Array, *terms: Array) -> Sequence[Array]:
    return [jnp.sum(p * term) for term in terms]


def _settle_light_rows(
    p: Array, dear: Moves, cheap: Moves, price: Array, budget: Array, gap: Array
) -> tuple[Moves, Moves]:
    """A row too light to sway the search still needs its best move at the price, for its slope."""
    extra = dear.extra - cheap.extra
    lead = dear.loss - cheap.loss - price * extra
    tied = jnp.abs(lead) <= rounding(p.dtype) * (jnp.abs(dear.loss) + jnp.abs(cheap.loss))
    # A dearer move must also be lost in the budget, which it might overspend.
    lost_in = jnp.where(lead > 0, budget, jnp.maximum(budget, gap))
    light = (p == 0) | (~tied & (p * extra <= _LIGHT_ROUNDINGS * jnp.finfo(p.dtype).eps * lost_in))
    better = optax.tree.where(lead > 0, dear, cheap)
    return optax.tree.where(light, (better, better), (dear, cheap))


def reached(rows: Rows, p: Float[Array, " n"], columns: int) -> Bool[Array, " m"]:
    """The columns that some mass may move to. The first few rows usually reach them all."""
    size = min(len(p), _block_size(rows.width), _FIRST_ROWS)

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        start, found = state
        indices = jnp.minimum(start + jnp.arange(size), len(p) - 1)
        allowed = (rows.load(indices)[0] != jnp.inf) & (p[indices] > 0)[:, None]
        return start + size, found | allowed.any(axis=0)

    state = jnp.int32(0), jnp.zeros(columns, bool)
    return while_loop(lambda state: (state[0] < len(p)) & ~state[1].all(), step, state)[1]


def _extremes(cost: Array, loss: Array) -> tuple[Array, Moves, Moves]:
    """Each row's least cost, its cheapest move to the highest loss, and its best cheapest move."""

    def terms(cost: Array, loss: Array, column: Array) -> tuple[Array, ...]:
        saving = jnp.where(jnp.isnan(cost), jnp.inf, -cost)
        return jnp.where(cost < jnp.inf, loss, -jnp.inf), saving, column, saving, loss, column

    def combine(a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
        return better(a[:3], b[:3], keys=2) + better(a[3:], b[3:], keys=2)

    found = fold(combine, [-jnp.inf, -jnp.inf, 0] * 2, terms, cost, loss, _columns(cost))
    highest, saving, column, most_saved, cheap_loss, cheap_column = found
    extra = jnp.where(column == cheap_column, 0, most_saved - saving)
    dear = Moves(column, finite(highest), finite(extra))
    return -most_saved, dear, Moves(cheap_column, finite(cheap_loss), jnp.zeros_like(extra))


def _best(cost: Array, loss: Array, floor: Array, price: Array) -> Moves:
    def terms(cost: Array, loss: Array, column: Array, floor: Array) -> tuple[Array, ...]:
        extra = jnp.where(cost < jnp.inf, cost - floor, jnp.inf)
        return loss - price * extra, column, loss, extra

    arrays = cost, loss, _columns(cost), floor[:, None]
    _, column, loss, extra = fold(better, [-jnp.inf, 0, 0, 0], terms, *arrays)
    return Moves(column, loss, finite(extra))


def better(a: Sequence[Array], b: Sequence[Array], keys: int = 1) -> list[Array]:
    """The tuple whose first entry is greater. With two keys, the second entry breaks a tie."""
    wins = b[0] > a[0] if keys == 1 else (b[0] > a[0]) | ((b[0] == a[0]) & (b[1] > a[1]))
    return [lax.select(wins, y, x) for x, y in zip(a, b, strict=True)]


def _columns(cost: Array) -> Int32[Array, "1 m"]:
    return jnp.arange(cost.shape[1], dtype=jnp.int32)[None]


def take(table: Float[Array, "#n m"], column: Int32[Array, " n"]) -> Float[Array, " n"]:
    """Each row's entry in its own column."""
    return jnp.take_along_axis(table, column[:, None], axis=1, mode="promise_in_bounds")[:, 0]


def _block_size(width: int) -> int:
    return max(1, (_CPU_BLOCK if jax.default_backend() == "cpu" else _ACCELERATOR_BLOCK) // width)


def _update(
    compute: Callable[[Indices], Table], old: Table, stale: Bool[Array, " n"] | None, width: int
) -> Table:
    """`old`, with its `stale` rows (or all) replaced by `compute(indices)`, a block at a time."""
    n = len(jax.tree.leaves(old)[0])
    size = _block_size(width)
    if n <= size:
        return compute(slice(None))
    size = -(-n // -(-n // size))  # Equal blocks, so that the last wastes little.
    if stale is None:
        order, count = jnp.arange(n), n
    else:
        order, count = jnp.flatnonzero(stale, size=n), stale.sum()

    def step(state: tuple[Array, Table]) -> tuple[Array, Table]:
        start, rows = state
        indices = lax.dynamic_slice_in_dim(order, start, size)
        return start + size, jax.tree.map(
            lambda x, new: x.at[indices].set(new), rows, compute(indices)
        )

    return while_loop(lambda state: state[0] < count, step, (jnp.int32(0), old))[1]
