"""The Wasserstein worst case as a search: which moves are worth their price under a budget.

At the price `g` each row goes to the column with the highest `loss - g * cost`. Every such plan
gives a tangent to the dual, so the search steps to where the tangents at its two ends cross. It
starts from the plans for `g = 0` and for every `g` beyond the last kink, the exact bracket.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._core.loops import while_loop
from jaxgap._core.numerics import finite
from jaxgap._core.search import Bracket, End, search
from jaxgap._core.sweep import fold

# Numbers held at a time: few enough for a CPU's cache, or enough to fill an accelerator.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**17, 2**25


class Rows(NamedTuple):
    """`load(indices)` gives those rows' costs and losses, and takes `width` numbers a row."""

    load: Callable[[Any], tuple[Float[Array, "rows m"], Float[Array, "#rows m"]]]
    width: int


class Moves(NamedTuple):
    """A column for each row, its loss, and what it costs beyond the row's cheapest."""

    column: Int32[Array, " n"]
    loss: Float[Array, " n"]
    extra: Float[Array, " n"]


class Purchase(NamedTuple):
    """Two plans that are optimal at `price`, and the share of the dearer that spends the budget."""

    dear: Moves
    cheap: Moves
    share: Float[Array, ""]
    price: Float[Array, ""]
    least_cost: Float[Array, " n"]


def spend(rows: Rows, p: Float[Array, " n"], radius: Float[Array, ""]) -> Purchase:
    """A row's `least_cost` is `inf` if it has no move, and `-inf` if it holds NaN or `-inf`."""
    blank = Moves(jnp.zeros(len(p), jnp.int32), jnp.zeros_like(p), jnp.zeros_like(p))
    least_cost, dear, cheap = _update(
        lambda indices: _extremes(*rows.load(indices)), (p, blank, blank), None, rows.width
    )
    floor = finite(least_cost)
    budget = jnp.maximum(radius - jnp.sum(p * floor), 0)

    def spent(moves: Moves) -> Array:
        return jnp.sum(p * moves.extra)

    def best_at(price: Array, bracket: Bracket) -> Moves:
        def best(indices: Any) -> Moves:
            return _best(*rows.load(indices), floor[indices], price)

        # A column that wins at both ends wins between them, so most rows soon need no more scans.
        low, high = bracket.low.found, bracket.high.found
        return _update(best, low, low.column != high.column, rows.width)

    def probe(price: Array, bracket: Bracket) -> tuple[End, Array]:
        moves = best_at(price, bracket)
        return End(price, moves), spent(moves) > budget

    def crossing(bracket: Bracket) -> Array:
        dear, cheap = bracket.low.found, bracket.high.found
        return jnp.sum(p * (dear.loss - cheap.loss)) / jnp.sum(p * (dear.extra - cheap.extra))

    def propose(bracket: Bracket) -> tuple[Array, Array]:
        price = crossing(bracket)
        return price, affordable | ~((bracket.low.point < price) & (price < bracket.high.point))

    affordable = spent(dear) <= budget
    zero = jnp.zeros_like(budget)
    ends = Bracket(End(zero, dear), End(zero + jnp.inf, optax.tree.where(affordable, dear, cheap)))
    ends = search(probe, propose, ends)
    price = jnp.where(affordable, 0, jnp.fmax(crossing(ends), ends.low.point))
    dear, cheap = ends.low.found, ends.high.found
    # A row without mass sways nothing, but its gradient needs its best move at the final price.
    better = optax.tree.where(
        dear.loss - cheap.loss > price * (dear.extra - cheap.extra), dear, cheap
    )
    dear, cheap = optax.tree.where(p > 0, (dear, cheap), (better, better))
    gap = jnp.sum(p * (dear.extra - cheap.extra))
    share = jnp.where(gap > 0, jnp.clip((budget - spent(cheap)) / gap, 0, 1), 0)
    return Purchase(dear, cheap, share, price, least_cost)


def _extremes(cost: Array, loss: Array) -> tuple[Array, Moves, Moves]:
    """Each row's least cost, its cheapest move to the highest loss, and its best cheapest move."""

    def terms(cost: Array, loss: Array, column: Array) -> tuple[Array, ...]:
        saving = jnp.where(jnp.isnan(cost), jnp.inf, -cost)
        return jnp.where(cost < jnp.inf, loss, -jnp.inf), saving, column, saving, loss, column

    def combine(a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
        return _better(a[:3], b[:3], keys=2) + _better(a[3:], b[3:], keys=2)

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
    _, column, loss, extra = fold(_better, [-jnp.inf, 0, 0, 0], terms, *arrays)
    return Moves(column, loss, finite(extra))


def _better(a: Sequence[Array], b: Sequence[Array], keys: int = 1) -> list[Array]:
    """The tuple whose first entry is greater. With two keys, the second entry breaks a tie."""
    wins = b[0] > a[0] if keys == 1 else (b[0] > a[0]) | ((b[0] == a[0]) & (b[1] > a[1]))
    return [lax.select(wins, y, x) for x, y in zip(a, b, strict=True)]


def _columns(cost: Array) -> Int32[Array, "1 m"]:
    return jnp.arange(cost.shape[1], dtype=jnp.int32)[None]


def take(table: Float[Array, "#n m"], column: Int32[Array, " n"]) -> Float[Array, " n"]:
    """Each row's entry in its own column."""
    return jnp.take_along_axis(table, column[:, None], axis=1, mode="promise_in_bounds")[:, 0]


def _update(compute: Callable, old: Any, stale: Bool[Array, " n"] | None, width: int) -> Any:
    """`old`, with its `stale` rows (or all) replaced by `compute(indices)`, a block at a time."""
    n = len(jax.tree.leaves(old)[0])
    size = max(1, (_CPU_BLOCK if jax.default_backend() == "cpu" else _ACCELERATOR_BLOCK) // width)
    if n <= size:
        return compute(slice(None))
    size = -(-n // -(-n // size))  # Equal blocks, so that the last wastes little.
    if stale is None:
        order, count = jnp.arange(n), n
    else:
        order, count = jnp.flatnonzero(stale, size=n), stale.sum()

    def step(state: tuple[Array, Any]) -> tuple[Array, Any]:
        start, rows = state
        indices = lax.dynamic_slice_in_dim(order, start, size)
        return start + size, jax.tree.map(
            lambda x, new: x.at[indices].set(new), rows, compute(indices)
        )

    return while_loop(lambda state: state[0] < count, step, (jnp.int32(0), old))[1]
