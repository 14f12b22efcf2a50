"""`assign` for a sparse cost."""

from functools import partial
from typing import Any

import jax.core
import numpy as np

from jaxgap._core.buckets import coarse_bucket, padded, padded_mask
from jaxgap._core.inputs import as_costs, is_rounded, working_dtype
from jaxgap._core.loops import is_traced
from jaxgap._core.precision import double_precision
from jaxgap._core.programs import releasing_programs
from jaxgap._core.sparse import Pattern, Sparse
from jaxgap._core.status import Check
from jaxgap._solvers.assignment.passes import once
from jaxgap._solvers.assignment.result import Assignment, assign_on_cores, trimmed
from jaxgap._solvers.prices import Prices
from jaxgap._solvers.refinement import integer_detail

_LEAST_SIDE, _LEAST_ENTRIES = 128, 2048


@releasing_programs
def assign_entries(
    batch: tuple[int, ...], cost: Sparse, options: list, prices: Prices | None, maximize: bool
) -> tuple[Assignment, tuple[Check, ...]]:
    """Host data is padded to one of a few shapes, and keeps its digits."""
    pattern, values, _ = cost
    solve = partial(_solve, batch, maximize=maximize, real=working_dtype(values))
    if not isinstance(values, np.ndarray) or is_traced((pattern, options, prices)):
        return solve(pattern, values, options, prices)
    with double_precision() if is_rounded(values) else jax.core.eval_context():
        found, checks = solve(*_padded(pattern, values, options, prices))
    return trimmed(found, *pattern.shape), checks


def _padded(pattern: Pattern, values: np.ndarray, options: list, prices: Prices | None) -> tuple:
    (n, m), count, (row_mask, column_mask, init) = pattern.shape, values.shape[-1], options
    shape = rows, columns = coarse_bucket(n, _LEAST_SIDE), coarse_bucket(m, _LEAST_SIDE)
    is_plain = n == m and prices is None and row_mask is None and column_mask is None
    size = coarse_bucket(count + is_plain * (rows - n), _LEAST_ENTRIES)
    whole: Any = pattern.padded(shape, size)
    if is_plain:  # Each new row has a column to itself, which is quicker than masks.
        added = slice(count, count + rows - n)
        whole.rows[..., added] = whole.columns[..., added] = np.arange(n, rows)
    else:
        row_mask, column_mask = padded_mask(row_mask, n, rows), padded_mask(column_mask, m, columns)
    options = [row_mask, column_mask, None if init is None else padded(init, columns)]
    return whole, padded(values, size), options, prices and prices.padded(*shape)


def _solve(
    batch: tuple[int, ...],
    pattern: Pattern,
    values: Any,
    options: list,
    prices: Prices | None,
    **static: Any,
) -> tuple[Assignment, tuple[Check, ...]]:
    is_whole = values.dtype.kind in "iub"
    return assign_on_cores(
        batch,
        as_costs("cost", values),
        *options,
        prices and prices.as_words(values),
        pattern=pattern,
        backend="auto",
        detail=integer_detail(max(1, min(pattern.shape))) if is_whole else np.inf,
        strategy=once,
        **static,
    )
