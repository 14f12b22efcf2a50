"""One NumPy problem, cut down to the rows and columns that have mass, and padded to a few sizes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgap._core.buckets import NARROW, aligned_zeros, bucket, coarse_bucket, padded
from jaxgap._core.cores import count_cores, on_all_cores
from jaxgap._core.loops import is_transformed

# With less than this share of its cells in use, a problem is worth cutting down.
_MOST_USED = 0.5
_LEAST_SIDE = 32
# The duals of what was cut are found this many cells at a time, which stay in the cache.
_BLOCK_CELLS = 2**16


def on_few_shapes(solve: Callable, cost: Any, a: Any, b: Any, is_exact: bool) -> Any:
    """`solve(cost, a, b)`, which gives a `Transport` and its checks. Weights may be None."""
    given = [part for part in (a, b) if part is not None]
    on_host = all(isinstance(part, np.ndarray) for part in (cost, *given)) and not is_transformed()
    if not on_host or cost.ndim != 2 or any(part.ndim != 1 for part in given):
        return solve(cost, a, b)
    total = given[0].sum(dtype=float) if given else 1.0
    dtype = np.result_type((*given, cost)[0], np.float32)
    even = [np.full(size, total / size, dtype) for size in cost.shape]
    sides = [default if own is None else own for own, default in zip((a, b), even, strict=True)]
    kept = [np.flatnonzero(side) for side in sides]
    cuts = is_exact and 0 < len(kept[0]) * len(kept[1]) < _MOST_USED * cost.size
    if not cuts and max(cost.shape) > NARROW:
        return solve(cost, a, b)
    table = cost
    if cuts:
        table, sides = (
            cost[np.ix_(*kept)],
            [side[own] for side, own in zip(sides, kept, strict=True)],
        )
    n, m = table.shape
    shape = [
        coarse_bucket(size, _LEAST_SIDE) if size <= NARROW else bucket(size) for size in (n, m)
    ]
    found, checks = solve(padded(table, *shape), *map(padded, sides, shape))
    parts = (
        np.asarray(found.plan)[:n, :m],
        *(np.asarray(x)[:k] for x, k in ((found.row_duals, n), (found.column_duals, m))),
    )
    parts = _restored(cost, *kept, *parts) if cuts else parts
    return type(found)(found.value, *jax.device_put(parts), found.status), checks


def _restored(
    cost: np.ndarray, rows: np.ndarray, columns: np.ndarray, *found: np.ndarray
) -> tuple[np.ndarray, ...]:
    """What has no mass gets the highest dual that its costs allow."""
    (n, m), (part, u, v) = cost.shape, found
    if np.isnan(u).any():
        return tuple(np.full(shape, np.nan, u.dtype) for shape in ((n, m), n, m))
    plan, row_duals = aligned_zeros((n, m), part.dtype), np.full(n, np.nan)
    used = np.nonzero(part)
    plan[rows[used[0]], columns[used[1]]], row_duals[rows] = part[used], u
    step = max(_BLOCK_CELLS // m, 1)

    def price(starts: np.ndarray) -> np.ndarray:
        least = np.full(m, np.inf)
        with np.errstate(invalid="ignore", over="ignore"):
            for start in starts:
                block, own = cost[start : start + step], row_duals[start : start + step]
                most = _least(block.take(columns, 1) - v[None], 1)
                np.copyto(own, np.where(most < np.inf, most, 0), where=np.isnan(own))
                np.minimum(least, _least(block - own[:, None], 0), out=least)
        return least

    shares = np.array_split(np.arange(0, n, step), min(count_cores(), -(-n // step)))
    column_duals = np.min(on_all_cores(price, shares), 0)
    column_duals[column_duals == np.inf], column_duals[columns] = 0, v
    with np.errstate(over="ignore"):
        return plan, row_duals.astype(u.dtype), column_duals.astype(u.dtype)


def _least(slack: np.ndarray, axis: int) -> np.ndarray:
    """Passing over NaN and -inf, which cells without mass may hold."""
    least = slack.min(axis)
    is_clean = least.min() > -np.inf
    return least if is_clean else slack.min(axis, where=slack > -np.inf, initial=np.inf)
