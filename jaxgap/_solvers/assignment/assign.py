"""The public `assign`."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxgap._core.buckets import NARROW, bucket, padded, padded_mask
from jaxgap._core.inputs import (
    as_double_word,
    as_mask,
    as_numbers,
    is_rounded,
    is_traced,
    working_dtype,
)
from jaxgap._core.labels import Aligner
from jaxgap._core.precision import double_precision
from jaxgap._core.programs import releasing_programs
from jaxgap._core.sparse import is_sparse, read_costs
from jaxgap._core.status import Check, Status, any_on_host, raise_on_failure
from jaxgap._solvers.assignment.dispatch import Backend
from jaxgap._solvers.assignment.host import match_on_host, suits_host
from jaxgap._solvers.assignment.passes import in_passes, once, once_then_in_passes
from jaxgap._solvers.assignment.result import Assignment, assign_on_cores, raise_failures, trimmed
from jaxgap._solvers.assignment.sparse.assign import assign_entries
from jaxgap._solvers.prices import Prices, Unmatched, check_shapes, read_prices
from jaxgap._solvers.refinement import integer_detail


def assign(
    cost: Any,
    maximize: bool = False,
    row_mask: ArrayLike | None = None,
    column_mask: ArrayLike | None = None,
    init: ArrayLike | None = None,
    throw: bool = True,
    *,
    unmatched: Unmatched = None,
    backend: Backend = "auto",
) -> Assignment:
    """Match rows to distinct columns at the least total cost, exactly.

    Every row is matched, or every column if there are fewer columns, unless `unmatched` is given.

    Args:
        cost: Shape `(..., rows, columns)`. `inf` forbids a pair (`-inf` when maximising).
            In a SciPy or JAX sparse matrix, or `Candidates`, so does an absent entry.
        maximize: Seek the greatest total instead.
        row_mask: Marks the real rows of a padded problem. Padding may hold anything.
        column_mask: The same for columns.
        init: The `column_duals` of a similar problem. They change the time, never the value.
        throw: Raise on NaN costs or when no matching exists. If false, a failed problem gets its
            own `status`, columns of -1 and a NaN value.
        unmatched: The price of each row and each column left out: one number, or a tuple
            `(rows, columns)` of numbers or arrays. When maximising it is what they score.
            `"fewest"` makes as many pairs as are allowed, at the least cost.
        backend: `"cpu"`, `"xla"` (any accelerator) or `"mosaic"` (the NVIDIA GPU kernel). The
            default picks the best one that the device can run.

    Raises:
        SolveError: If a cost is NaN, or no matching exists.

    Examples:
        >>> s = jg.assign([[4, 1, 3], [2, 0, 5], [3, 2, 2]])
        >>> s.columns.tolist(), float(s.value)
        ([1, 0, 2], 5.0)
        >>> s = jg.assign([[4, 1, 3], [2, 0, 5], [3, 2, 2]], unmatched=0.25)
        >>> s.columns.tolist(), float(s.value)
        ([-1, 1, -1], 1.0)
    """
    if not isinstance(maximize, bool | np.bool_ | int):
        raise TypeError("`maximize` must be a Python bool: under `jit`, mark it as static.")
    align = Aligner()
    sparse = read_costs("cost", cost) if is_sparse(cost) else None
    arrays = (
        sparse.outline() if sparse else as_numbers("cost", align("cost", cost, "rows columns")),
        as_mask("row_mask", align("row_mask", row_mask, "rows")),
        as_mask("column_mask", align("column_mask", column_mask, "columns")),
        None if init is None else as_numbers("init", init),
    )
    prices = read_prices(unmatched, align)
    batch = check_shapes(
        prices,
        cost=(arrays[0], "rows columns"),
        row_mask=(arrays[1], "rows"),
        column_mask=(arrays[2], "columns"),
        init=(arrays[3], "columns"),
    )
    cost, *options = arrays
    if sparse:
        result, checks = assign_entries(batch, sparse, options, prices, bool(maximize))
        return raise_on_failure(result, checks) if throw else result
    on_host = backend == "auto" and suits_host(cost) and not is_traced((options, prices))
    if on_host and prices is None and all(option is None for option in options):
        return _assign_on_host(cast(np.ndarray, cost), bool(maximize), throw)
    solve = partial(
        assign_on_cores,
        batch,
        maximize=bool(maximize),
        real=working_dtype(cost),
        backend=backend,
    )
    is_small = on_host and cost.ndim == 2 and max(cost.shape) <= NARROW
    method = _assign_padded if is_small else _assign_sharply
    result, checks = method(solve, cost, options, prices)
    return raise_on_failure(result, checks) if throw else result


def _assign_on_host(cost: np.ndarray, maximize: bool, throw: bool) -> Assignment:
    *batch, n, m = cost.shape
    (found,) = match_on_host([cost.reshape(math.prod(batch), n, m)], maximize)
    columns, *reals, status = (part.reshape((*batch, *part.shape[1:])) for part in found)
    if throw and status.any():
        raise_failures(status, maximize)
    with np.errstate(over="ignore"):
        reals = [part.astype(working_dtype(cost)) for part in reals]
    return Assignment(*jax.device_put((columns, *reals, status)))


def _assign_padded(
    solve: Callable, cost: Any, options: list, prices: Prices | None
) -> tuple[Assignment, tuple[Check, ...]]:
    """In a square of one of a few sizes, so that a stream of frames compiles few programs."""
    (row_mask, column_mask, init), (n, m), size = options, cost.shape, bucket(max(cost.shape))
    masks = padded_mask(row_mask, n, size), padded_mask(column_mask, m, size)
    prices = None if prices is None else prices.padded(size, size)
    init = None if init is None else padded(init, size)
    with jax.core.eval_context():
        found, checks = _assign_sharply(solve, padded(cost, size, size), [*masks, init], prices)
    return trimmed(found, n, m), checks


@releasing_programs
def _assign_sharply(
    solve: Callable, cost: Any, options: list, prices: Prices | None
) -> tuple[Assignment, tuple[Check, ...]]:
    """In float64, if that is what the host's numbers need."""
    is_wide = isinstance(cost, np.ndarray) and is_rounded(cost) and not is_traced((options, prices))
    with double_precision() if is_wide else nullcontext():
        return _refined(solve, cost, [*options, None if prices is None else prices.as_words(cost)])


def _refined(
    solve: Callable, cost: Array | np.ndarray, options: list
) -> tuple[Assignment, tuple[Check, ...]]:
    """Few answers are blurred, so an eager call compiles the refinement only for one that is."""
    whole = not jnp.issubdtype(cost.dtype, jnp.floating)
    detail = integer_detail(max(1, min(cost.shape[-2:]))) if whole else np.inf
    if isinstance(cost, np.ndarray) and is_rounded(cost) and working_dtype(cost) == np.float32:
        return solve(as_double_word("cost", cost), *options, detail=0.0, strategy=in_passes)
    solve = partial(solve, cost, *options, detail=detail)
    if not is_traced((cost, options)):
        result, checks = solve(strategy=once)
        if not is_traced(result.status):
            if not any_on_host(result.status):
                return result, ()
            blurred = any_on_host(result.status == Status.NOT_CONVERGED)
            return solve(strategy=in_passes) if blurred else (result, checks)
    return solve(strategy=once_then_in_passes)
