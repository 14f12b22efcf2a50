"""The public entries: `assign` and `linear_sum_assignment`."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int32

from jaxgap._core.envelope import envelope
from jaxgap._core.inputs import as_mask, as_numbers, batch_shape, is_traced
from jaxgap._core.numerics import bits
from jaxgap._core.status import Check, Status, nan_unless_ok, raise_on_failure
from jaxgap._solvers.assignment.dispatch import Backend
from jaxgap._solvers.assignment.match import Matching, match


class Assignment(eqx.Module):
    """The result of [`assign`][jaxgap.assign].

    The duals prove the answer: `row_duals[i] + column_duals[j]` is at most `cost[i, j]` (at least,
    when maximising), and all the duals sum to `value`. Whatever is unmatched has dual zero.
    Duals are not unique, so like `columns` they are constants to JAX's derivatives.

    Attributes:
        columns: Each row's column, or -1 for a row left unmatched.
        value: The total cost. Its gradient in the cost is the matching's 0/1 matrix.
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
    backend: Backend = "auto",
) -> Assignment:
    """Match rows to distinct columns at the least total cost, exactly.

    Every row is matched, or every column if there are fewer columns.

    Args:
        cost: Shape `(..., rows, columns)`. `inf` forbids a pair (`-inf` when maximising).
        maximize: Seek the greatest total instead.
        row_mask: Marks the real rows of a padded problem. Padding may hold anything.
        column_mask: The same for columns.
        init: The `column_duals` of a similar problem. They change the time, never the value.
        throw: Raise on NaN costs or when no matching exists. If false, a failed problem gets its
            own `status`, columns of -1 and a NaN value.
        backend: `"cpu"`, `"xla"` (any accelerator) or `"mosaic"` (the NVIDIA GPU kernel). The
            default picks the best one that the device can run.

    Examples:
        >>> s = jg.assign([[4, 1, 3], [2, 0, 5], [3, 2, 2]])
        >>> s.columns.tolist(), float(s.value)
        ([1, 0, 2], 5.0)
    """
    if not isinstance(maximize, bool | np.bool_ | int):
        raise TypeError("`maximize` must be a Python bool: under `jit`, mark it as static.")
    arrays = (
        as_numbers("cost", cost),
        as_mask("row_mask", row_mask),
        as_mask("column_mask", column_mask),
        None if init is None else as_numbers("init", init),
    )
    batch_shape(
        cost=(arrays[0], "rows columns"),
        row_mask=(arrays[1], "rows"),
        column_mask=(arrays[2], "columns"),
        init=(arrays[3], "columns"),
    )
    given = np.dtype(arrays[0].dtype)
    narrow = jnp.issubdtype(given, jnp.floating) and given.itemsize < 8
    real = np.dtype("float32") if narrow else jax.dtypes.canonicalize_dtype(float)
    solve = partial(_assign, *arrays, maximize=bool(maximize), real=real, backend=backend)
    if narrow or given.itemsize < 4 or is_traced(arrays):
        result, checks = solve()
    else:
        # Rounding doubles or large integers to float32 could change the answer.
        with jax.core.eval_context(), jax.enable_x64(True):
            result, checks = solve()
    return raise_on_failure(result, checks) if throw else result


@partial(jax.jit, static_argnames=("maximize", "real", "backend"))
def _assign(
    cost: Array,
    row_mask: Any,
    column_mask: Any,
    init: Any,
    maximize: bool,
    real: np.dtype,
    backend: str,
) -> tuple[Assignment, tuple[Check, ...]]:
    sign = -1 if maximize else 1
    floating = jnp.issubdtype(cost.dtype, jnp.floating)
    work = jnp.promote_types(cost.dtype, "float32") if floating else jnp.result_type(float)

    def solve() -> Matching:
        start = None if init is None else sign * init.astype(work)
        if jnp.issubdtype(cost.dtype, jnp.integer) and cost.size:
            return _match_integers(cost, row_mask, column_mask, start, maximize, work, backend)
        oriented = -cost.astype(work) if maximize else cost.astype(work)
        return match(oriented, row_mask, column_mask, start, backend)

    def total(matching: Matching) -> Array:
        columns = matching.columns[..., None]
        if not cost.size:
            return jnp.zeros(matching.status.shape, work)
        spread = cost.reshape((1,) * (columns.ndim - cost.ndim) + cost.shape)
        matched = jnp.take_along_axis(spread, jnp.maximum(columns, 0), -1, "promise_in_bounds")
        return jnp.where(columns >= 0, matched.astype(work), 0).sum((-2, -1))

    value, (columns, row_duals, column_duals, status) = envelope(total, solve, "constant")
    value, row_duals, column_duals = (
        nan_unless_ok(x.astype(real), status)
        for x in (value, sign * row_duals, sign * column_duals)
    )
    forbids, invalid = ("-inf", "+inf") if maximize else ("+inf", "-inf")
    checks = (
        Check(
            status == Status.INVALID_INPUT,
            Status.INVALID_INPUT,
            f"Invalid cost: it holds NaN or {invalid}, or numbers so large that their sums "
            f"overflow. Use {forbids} to forbid a pair, and masks for padding.",
        ),
        Check(
            status == Status.INFEASIBLE,
            Status.INFEASIBLE,
            f"The assignment is infeasible: every complete matching uses a forbidden ({forbids}) "
            "pair. Allow more pairs, or mask the rows or columns that have no partner.",
        ),
    )
    return Assignment(columns, value, row_duals, column_duals, status), checks


def _match_integers(
    cost: Array, row_mask: Any, column_mask: Any, init: Any, maximize: bool, work: Any, backend: str
) -> Matching:
    """Take off the best entry in integer arithmetic, so that a large offset costs no digits."""
    rows = jnp.ones(cost.shape[-2], bool) if row_mask is None else row_mask
    columns = jnp.ones(cost.shape[-1], bool) if column_mask is None else column_mask
    real = rows[..., :, None] & columns[..., None, :]
    # Flipping the bits reverses the order without overflow.
    ordered = jnp.where(real, ~cost if maximize else cost, jnp.iinfo(cost.dtype).max)
    least = ordered.min((-2, -1), keepdims=True)
    excess = bits(ordered - least, "uint")
    found = match(excess.astype(work), row_mask, column_mask, init, backend)
    offset = (-(~least).astype(work) if maximize else least.astype(work))[..., 0]
    # The offset returns to the side that is matched in full.
    wide = rows.sum(-1, keepdims=True) <= columns.sum(-1, keepdims=True)
    return found._replace(
        row_duals=found.row_duals + jnp.where(wide & rows, offset, 0),
        column_duals=found.column_duals + jnp.where(~wide & columns, offset, 0),
    )


def linear_sum_assignment(
    cost: ArrayLike, maximize: bool = False
) -> tuple[Int32[Array, "*batch pairs"], Int32[Array, "*batch pairs"]]:
    """The rows and columns of a best matching, in row order, as SciPy's function gives them.

    It also takes leading batch axes, and works under `jit` and `vmap`.

    Examples:
        >>> rows, columns = jg.linear_sum_assignment([[9, 9], [1, 5], [6, 2]])
        >>> rows.tolist(), columns.tolist()
        ([1, 2], [0, 1])
    """
    result = assign(cost, maximize)
    return _matched_pairs(
        result.columns, min(result.columns.shape[-1], result.column_duals.shape[-1])
    )


@partial(jax.jit, static_argnums=1)
def _matched_pairs(columns: Int32[Array, "*batch rows"], count: int) -> tuple[Array, Array]:
    if count == columns.shape[-1]:
        return jnp.broadcast_to(jnp.arange(count, dtype="int32"), columns.shape), columns
    rows = jnp.argsort(columns < 0, stable=True)[..., :count].astype("int32")
    return rows, jnp.take_along_axis(columns, rows, -1)
