"""The public `assign`."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int32

from jaxgap._core.buckets import NARROW, bucket, padded, padded_mask
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.envelope import envelope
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
from jaxgap._core.status import Check, Status, any_on_host, nan_unless_ok, raise_on_failure
from jaxgap._solvers.assignment.dispatch import Backend
from jaxgap._solvers.assignment.host import match_on_host, suits_host
from jaxgap._solvers.assignment.match import Matched, match
from jaxgap._solvers.assignment.partial import PartlyMatched, match_partly
from jaxgap._solvers.assignment.passes import Strategy, in_passes, once, once_then_in_passes
from jaxgap._solvers.prices import Prices, Unmatched, check_shapes, check_values, read_prices
from jaxgap._solvers.refinement import integer_detail


class Assignment(eqx.Module):
    """The result of [`assign`][jaxgap.assign].

    The duals prove the answer: `row_duals[i] + column_duals[j]` is at most `cost[i, j]` (at least,
    when maximising), and all the duals sum to `value`. Whatever is unmatched has dual zero, or
    else its price under `unmatched`; no dual then exceeds its price (or falls short of it).
    Duals are not unique, so like `columns` they are constants to JAX's derivatives.

    Attributes:
        columns: Each row's column, or -1 for a row left unmatched.
        value: The total cost, with any prices paid. Its gradient in the cost is the matching's 0/1
            matrix, and in the prices it marks what was left out.
        row_duals: One price a row.
        column_duals: One price a column; pass them as `init` to warm-start a similar problem.
        status: A [`Status`][jaxgap.Status] for each problem.

    Examples:
        >>> s = jg.assign([[4, 1], [2, 3]])
        >>> float(s.row_duals.sum() + s.column_duals.sum())
        3.0
    """

    columns: Int32[Array, "*batch rows"]
    value: Float[Array, "*batch"]
    row_duals: Float[Array, "*batch rows"]
    column_duals: Float[Array, "*batch columns"]
    status: Int32[Array, "*batch"]


def assign(
    cost: ArrayLike,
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
    arrays = (
        as_numbers("cost", align("cost", cost, "rows columns")),
        as_mask("row_mask", align("row_mask", row_mask, "rows")),
        as_mask("column_mask", align("column_mask", column_mask, "columns")),
        None if init is None else as_numbers("init", init),
    )
    prices = read_prices(unmatched, align)
    check_shapes(
        prices,
        cost=(arrays[0], "rows columns"),
        row_mask=(arrays[1], "rows"),
        column_mask=(arrays[2], "columns"),
        init=(arrays[3], "columns"),
    )
    cost, *options = arrays
    on_host = backend == "auto" and suits_host(cost) and not is_traced((options, prices))
    if on_host and prices is None and all(option is None for option in options):
        return _assign_on_host(cast(np.ndarray, cost), bool(maximize), throw)
    solve = partial(_assign, maximize=bool(maximize), real=working_dtype(cost), backend=backend)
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
    prices = None if prices is None else prices.padded(size)
    init = None if init is None else padded(init, size)
    with jax.core.eval_context():
        found, checks = _assign_sharply(solve, padded(cost, size, size), [*masks, init], prices)
    ends = found.columns, found.row_duals, found.column_duals
    columns, u, v = jax.device_put(
        [np.asarray(part)[..., :count] for part, count in zip(ends, (n, n, m), strict=True)]
    )
    return Assignment(columns, found.value, u, v, found.status), checks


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


@partial(jax.jit, static_argnames=("maximize", "real", "backend", "detail", "strategy"))
def _assign(
    cost: Array | DoubleWord,
    row_mask: Array | None,
    column_mask: Array | None,
    init: Array | None,
    prices: Prices | None,
    maximize: bool,
    real: np.dtype,
    backend: str,
    detail: float,
    strategy: Strategy,
) -> tuple[Assignment, tuple[Check, ...]]:
    sign = -1 if maximize else 1
    cost = cost if isinstance(cost, DoubleWord) else as_double_word("cost", cost)

    def solve() -> Matched | PartlyMatched:
        start = None if init is None else sign * init.astype(cost.high.dtype)
        oriented = cost.negated() if maximize else cost
        rest = row_mask, column_mask, start, detail, backend, strategy
        if prices is None:
            return match(oriented, *rest)
        return match_partly(oriented, prices.negated() if maximize else prices, *rest)

    value, found = envelope(partial(_total, cost, prices), solve, "constant")
    columns, row_duals, column_duals, status = found[:4]
    value, row_duals, column_duals = (
        nan_unless_ok(x.astype(real), status)
        for x in (value, sign * row_duals, sign * column_duals)
    )
    checks = _checks(status, maximize, prices is not None)
    if prices is not None:
        checks = (
            check_values(cast(PartlyMatched, found).mispriced, _infinities(maximize)[1]),
            *checks,
        )
    return Assignment(columns, value, row_duals, column_duals, status), checks


def _infinities(maximize: bool) -> tuple[str, str]:
    """The one that forbids a pair, and the one that makes no sense."""
    return ("-inf", "+inf") if maximize else ("+inf", "-inf")


def _checks(status: Any, maximize: bool, is_priced: bool) -> tuple[Check, ...]:
    forbids, invalid = _infinities(maximize)
    cause = f"every complete matching uses a forbidden ({forbids}) pair"
    cure = "pass `unmatched='fewest'`, or a price, to leave rows and columns out"
    if is_priced:
        cause = f"not all that `unmatched` prices at {forbids} can be matched"
        cure = "give finite prices"
    return (
        Check(
            status == Status.INVALID_INPUT,
            Status.INVALID_INPUT,
            f"Invalid cost: it holds NaN or {invalid}, or numbers so large that their sums "
            f"overflow. Use {forbids} to forbid a pair, and masks for padding.",
        ),
        Check(
            status == Status.INFEASIBLE,
            Status.INFEASIBLE,
            f"The assignment is infeasible: {cause}. Allow more pairs, or {cure}.",
        ),
    )


def raise_failures(status: np.ndarray, maximize: bool) -> None:
    """For the statuses of problems with no prices."""
    with jax.core.eval_context():
        raise_on_failure(None, _checks(status, maximize, False))


def _total(cost: DoubleWord, prices: Prices | None, found: Any) -> Array:
    """The costs of the pairs, and the prices of what is left out."""
    columns = jnp.maximum(found.columns, 0)[..., None]

    def of_pairs(part: Array) -> Array:
        if not part.size:
            return jnp.zeros(found.columns.shape, part.dtype)
        spread = part.reshape((1,) * (columns.ndim - part.ndim) + part.shape)
        return jnp.take_along_axis(spread, columns, -1, "promise_in_bounds")[..., 0]

    def if_left(price: DoubleWord, left: Array) -> DoubleWord:
        return jax.tree.map(lambda part: jnp.broadcast_to(part, left.shape), price).where(left, 0)

    terms = jax.tree.map(of_pairs, cost).where(found.columns >= 0, 0)
    if prices is not None and not prices.fewest:
        sides = prices.astype(cost.high.dtype).sides()
        parts = [terms, *map(if_left, sides, (found.rows_left, found.columns_left))]
        terms = DoubleWord(
            jnp.concatenate([part.high for part in parts], -1),
            None if cost.low is None else jnp.concatenate([part.remainder for part in parts], -1),
        )
    return terms.high.sum(-1) if terms.low is None or not terms.high.size else terms.total().high
