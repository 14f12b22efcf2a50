"""Bring any batch of problems to the solver's form (wide, unpadded rows first), and back."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int32

from jaxgap._core.batching import in_pieces, over_batch
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.inputs import broadcast_batch
from jaxgap._core.loops import cond
from jaxgap._core.status import Status
from jaxgap._solvers.assignment.dispatch import scratch_bytes, solve_batch
from jaxgap._solvers.assignment.passes import Job, Pairing, Strategy, in_passes, inverse, take
from jaxgap._solvers.assignment.problem import Problems, Solutions
from jaxgap._solvers.refinement import Shift

# Costs that must be masked or turned are copied so many bytes at a time, which stay in the cache.
_CACHED_BYTES = 3 * 2**20


class Matched(NamedTuple):
    """A least-cost matching with the duals that prove it. A failed problem matches nothing."""

    columns: Int32[Array, "*batch rows"]
    row_duals: Float[Array, "*batch rows"]
    column_duals: Float[Array, "*batch columns"]
    status: Int32[Array, "*batch"]

    @staticmethod
    def of(pairing: Pairing) -> "Matched":
        columns = jnp.where(pairing.status[..., None] == Status.OK, pairing.columns, -1)
        return Matched(columns, pairing.row_duals, pairing.column_duals, pairing.status)


class _Batch(NamedTuple):
    cost: DoubleWord
    row_mask: Bool[Array, "batch rows"] | None
    column_mask: Bool[Array, "batch columns"] | None
    init: Float[Array, "batch columns"] | None


@partial(jax.jit, static_argnames=("backend", "strategy"))
def match(
    cost: DoubleWord,
    row_mask: Bool[Array, "*batch rows"] | None = None,
    column_mask: Bool[Array, "*batch columns"] | None = None,
    init: Float[Array, "*batch columns"] | None = None,
    detail: ArrayLike = np.inf,
    backend: str = "auto",
    strategy: Strategy = in_passes,
) -> Matched:
    """Solve without gradients or errors. `init` holds column duals; NaN asks for a cold start.

    `detail` is as in `refine`.
    """
    dtype = cost.high.dtype
    cost, *rest, detail = broadcast_batch(
        cost=(cost, "rows columns"),
        row_mask=(row_mask, "rows"),
        column_mask=(column_mask, "columns"),
        init=(None if init is None else init.astype(dtype), "columns"),
        detail=(jnp.asarray(detail, dtype), ""),
    )
    *batch, n, m = cost.high.shape
    if 0 in (*batch, n, m):
        u, v = (jnp.zeros((*batch, size), dtype) for size in (n, m))
        return Matched(jnp.full((*batch, n), -1, "int32"), u, v, jnp.zeros(batch, "int32"))

    def match_piece(arrays: tuple[_Batch, Array]) -> Matched:
        return _match_batch(partial(_solve, backend, strategy, arrays[1]), arrays[0])

    def match_batch(_: None, arrays: tuple[_Batch, Array]) -> Matched:
        if jax.default_backend() != "cpu":
            return in_pieces(match_piece, arrays, scratch_bytes(min(n, m), max(n, m), dtype))
        if n <= m and row_mask is None and column_mask is None:
            return match_piece(arrays)
        return in_pieces(match_piece, arrays, n * m * dtype.itemsize, _CACHED_BYTES)

    return over_batch(match_batch, None, (_Batch(cost, *rest), detail), len(batch))


def match_padded(
    cost: DoubleWord, row_mask: Array, column_mask: Array, detail: float, strategy: Strategy
) -> Pairing:
    """On a CPU, for a batch in the solver's form: wide, with `inf` in the real rows' padding."""
    return _solve("cpu", strategy, jnp.asarray(detail), _Batch(cost, row_mask, column_mask, None))


def _match_batch(solve: Callable[[_Batch], Pairing], problems: _Batch) -> Matched:
    cost, row_mask, column_mask, init = problems
    batch, n, m = cost.high.shape
    may_turn = (column_mask if n <= m else row_mask) is not None
    if row_mask is not None or column_mask is not None:
        row_mask = jnp.ones((batch, n), bool) if row_mask is None else row_mask
        column_mask = jnp.ones((batch, m), bool) if column_mask is None else column_mask
        cost = cost.where(row_mask[:, :, None] & column_mask[:, None, :], np.inf)
    solve = partial(_match_wide, solve) if may_turn else solve
    if n <= m:
        return Matched.of(solve(_Batch(cost, row_mask, column_mask, init)))
    start = None if init is None else _row_duals(cost.high, init)
    turned = _Batch(jax.tree.map(jnp.matrix_transpose, cost), column_mask, row_mask, start)
    return Matched.of(solve(turned).transposed())


def _row_duals(cost: Array, column_duals: Array) -> Array:
    return jnp.where(cost < jnp.inf, cost - column_duals[:, None, :], jnp.inf).min(-1)


def real_first(mask: Array, size: int) -> Array:
    """The first `size` places that `mask` marks, then the mask's length as filler."""
    return inverse(jnp.where(mask, jnp.cumsum(mask, -1, "int32") - 1, -1), size, mask.shape[-1])


def _match_wide(solve: Callable[[_Batch], Pairing], problems: _Batch) -> Pairing:
    """Masks may leave a problem with more rows than columns; it is then solved transposed."""
    cost, row_mask, column_mask, init = problems
    assert row_mask is not None and column_mask is not None
    _, n, m = cost.high.shape
    tall = (row_mask.sum(-1) > column_mask.sum(-1))[:, None]
    kept = real_first(column_mask, n)

    def widen(x: Array, fill: float) -> Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, m - n)], constant_values=fill)

    def turn(part: Array) -> Array:
        turned = widen(take(part, kept[:, None, :]).mT, jnp.inf)
        turned = jnp.where((kept < m)[:, :, None], turned, jnp.inf)
        return jnp.where(tall[:, :, None], turned, part)

    def transpose_tall() -> tuple[DoubleWord, Array | None]:
        if init is None:
            return jax.tree.map(turn, cost), None
        start = jnp.where(tall, widen(_row_duals(cost.high, init), 0), init)
        return jax.tree.map(turn, cost), start

    wide, start = cond(tall.any(), transpose_tall, lambda: (cost, init))
    real_rows = jnp.where(tall, kept < m, row_mask)
    real_columns = jnp.where(tall, widen(row_mask, False), column_mask)
    found = solve(_Batch(wide, real_rows, real_columns, start))
    place = jnp.cumsum(column_mask, -1, "int32") - 1
    turned_back = (
        jnp.where(found.rows[:, :n] < 0, -1, take(kept, found.rows[:, :n])),
        jnp.where(column_mask, take(found.columns, place), -1),
        found.column_duals[:, :n],
        jnp.where(column_mask, take(found.row_duals, place), 0),
    )
    chosen = (jnp.where(tall, a, b) for a, b in zip(turned_back, found[:4], strict=True))
    return Pairing(*chosen, status=found.status)


def _solve(backend: str, strategy: Strategy, detail: Array, problems: _Batch) -> Pairing:
    cost, row_mask, column_mask, init = problems
    batch, n, m = cost.high.shape
    queue = None if row_mask is None else real_first(row_mask, m)

    def solve(shift: Shift | None, is_first: ArrayLike) -> Solutions:
        reduced = cost.high
        if shift is not None:
            reduced = cond(is_first, lambda: cost.high, lambda: shift.reduced(cost))
        start = None if init is None else jnp.where(is_first, init, np.nan)
        return solve_batch(Problems(reduced, queue, column_mask, start), backend)

    is_real = jnp.ones((batch, m), bool) if column_mask is None else column_mask
    return strategy(Job(solve, n, is_real, cost.high.dtype, detail))
