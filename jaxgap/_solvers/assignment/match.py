"""Bring any batch of problems to the solver's form (wide, unpadded rows first), and back."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._core.batching import over_batch
from jaxgap._core.inputs import broadcast_batch
from jaxgap._core.status import Status
from jaxgap._solvers.assignment.dispatch import solve_batch
from jaxgap._solvers.assignment.problem import Problems, Solutions


class Matching(NamedTuple):
    """A least-cost matching with the duals that prove it. A failed problem matches nothing."""

    columns: Int32[Array, "*batch rows"]
    row_duals: Float[Array, "*batch rows"]
    column_duals: Float[Array, "*batch columns"]
    status: Int32[Array, "*batch"]


@partial(jax.jit, static_argnames="backend")
def match(
    cost: Float[Array, "*batch rows columns"],
    row_mask: Bool[Array, "*batch rows"] | None = None,
    column_mask: Bool[Array, "*batch columns"] | None = None,
    init: Float[Array, "*batch columns"] | None = None,
    backend: str = "auto",
) -> Matching:
    """Solve without gradients or errors. `init` holds column duals; NaN asks for a cold start."""
    arrays = broadcast_batch(
        cost=(cost, "rows columns"),
        row_mask=(row_mask, "rows"),
        column_mask=(column_mask, "columns"),
        init=(None if init is None else init.astype(cost.dtype), "columns"),
    )
    *batch, n, m = arrays[0].shape
    if 0 in (*batch, n, m):
        u, v = (jnp.zeros((*batch, size), cost.dtype) for size in (n, m))
        return Matching(jnp.full((*batch, n), -1, "int32"), u, v, jnp.zeros(batch, "int32"))
    return over_batch(lambda _, arrays: _match_batch(backend, *arrays), (), arrays, len(batch))


def _match_batch(backend: str, cost: Array, row_mask: Any, column_mask: Any, init: Any) -> Matching:
    batch, n, m = cost.shape
    masked = row_mask is not None or column_mask is not None
    if masked:
        row_mask = jnp.ones((batch, n), bool) if row_mask is None else row_mask
        column_mask = jnp.ones((batch, m), bool) if column_mask is None else column_mask
        cost = jnp.where(row_mask[:, :, None] & column_mask[:, None, :], cost, jnp.inf)
    if n <= m:
        pairs = _match_wide(backend, cost, row_mask, column_mask, init)
    else:
        pairs = _match_wide(
            backend, cost.mT, column_mask, row_mask, _row_duals(cost, init)
        ).transposed()
    return pairs.matching()


class _Pairing(NamedTuple):
    columns: Array
    rows: Array
    row_duals: Array
    column_duals: Array
    status: Array

    def transposed(self) -> "_Pairing":
        return _Pairing(self.rows, self.columns, self.column_duals, self.row_duals, self.status)

    def matching(self) -> Matching:
        columns = jnp.where(self.status[..., None] == Status.OK, self.columns, -1)
        return Matching(columns, self.row_duals, self.column_duals, self.status)


def _row_duals(cost: Array, column_duals: Array | None) -> Any:
    if column_duals is None:
        return None
    return jnp.where(cost < jnp.inf, cost - column_duals[:, None, :], jnp.inf).min(-1)


def _take(x: Array, index: Array) -> Array:
    return jnp.take_along_axis(x, index, -1, mode="clip")


def real_first(mask: Array, size: int) -> Array:
    """The first `size` places that `mask` marks, then the mask's length as filler."""
    return _inverse(jnp.where(mask, jnp.cumsum(mask, -1, "int32") - 1, -1), size, mask.shape[-1])


def _inverse(index: Array, size: int, fill: int = -1) -> Array:
    if index.ndim > 1:
        return jax.vmap(partial(_inverse, size=size, fill=fill))(index)
    places = jnp.arange(len(index), dtype="int32")
    inverse = jnp.full(size, fill, "int32")
    return inverse.at[index].set(places, mode="drop", wrap_negative_indices=False)


def _match_wide(backend: str, cost: Array, row_mask: Any, column_mask: Any, init: Any) -> _Pairing:
    """Masks may leave a problem with more rows than columns; it is then solved transposed."""
    if row_mask is None:
        return _solve(backend, cost, None, None, init)
    _, n, m = cost.shape
    tall = (row_mask.sum(-1) > column_mask.sum(-1))[:, None]
    kept = real_first(column_mask, n)

    def widen(x: Array, fill: Any) -> Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, m - n)], constant_values=fill)

    def transpose_tall() -> tuple[Array, Any]:
        turned = widen(_take(cost, kept[:, None, :]).mT, jnp.inf)
        turned = jnp.where((kept < m)[:, :, None], turned, jnp.inf)
        start = None if init is None else jnp.where(tall, widen(_row_duals(cost, init), 0), init)
        return jnp.where(tall[:, :, None], turned, cost), start

    cost, init = lax.cond(tall.any(), transpose_tall, lambda: (cost, init))
    found = _solve(
        backend,
        cost,
        jnp.where(tall, kept < m, row_mask),
        jnp.where(tall, widen(row_mask, False), column_mask),
        init,
    )
    place = jnp.cumsum(column_mask, -1, "int32") - 1
    turned_back = _Pairing(
        jnp.where(found.rows[:, :n] < 0, -1, _take(kept, found.rows[:, :n])),
        jnp.where(column_mask, _take(found.columns, place), -1),
        found.column_duals[:, :n],
        jnp.where(column_mask, _take(found.row_duals, place), 0),
        found.status[:, None],
    )
    chosen = (jnp.where(tall, a, b) for a, b in zip(turned_back[:4], found[:4], strict=True))
    return _Pairing(*chosen, status=found.status)


def _solve(backend: str, cost: Array, row_mask: Any, column_mask: Any, init: Any) -> _Pairing:
    _, n, m = cost.shape
    queue = None if row_mask is None else real_first(row_mask, m)
    return pairing_of(solve_batch(Problems(cost, queue, column_mask, init), backend), n)


def pairing_of(solutions: Solutions, rows: int) -> _Pairing:
    owner, column_duals, matched, status = solutions
    columns = _inverse(owner, rows)
    row_duals = jnp.where(columns < 0, 0, _take(matched - column_duals, columns))
    return _Pairing(columns, owner, row_duals, column_duals, status)
