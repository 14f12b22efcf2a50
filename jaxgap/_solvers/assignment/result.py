"""The compiled core of `assign`: a matching with its value, its gradient and its checks."""

import math
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from jaxgap._core.cores import across_cores
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.envelope import envelope
from jaxgap._core.inputs import (
    as_double_word,
)
from jaxgap._core.sparse import Pattern
from jaxgap._core.status import Check, Status, nan_unless_ok, raise_on_failure
from jaxgap._solvers.assignment.match import match
from jaxgap._solvers.assignment.partial import match_partly
from jaxgap._solvers.assignment.passes import Strategy
from jaxgap._solvers.assignment.sparse.match import match_entries
from jaxgap._solvers.prices import Prices, check_values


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


def assign_on_cores(
    batch: tuple[int, ...], cost: Any, *options: Any, pattern: Pattern | None = None, **static: Any
) -> tuple[Assignment, tuple[Check, ...]]:
    """`assign_checked` for a problem with these leading axes."""
    axes = 1 if pattern else 2
    cells = math.prod(jax.tree.leaves(cost)[0].shape[-axes:])
    solve = partial(assign_checked, **static)
    return across_cores(solve, batch, cells, (axes, 1, 1, 1, 1, 1), cost, *options, pattern)


@partial(jax.jit, static_argnames=("maximize", "real", "backend", "detail", "strategy"))
def assign_checked(
    cost: Array | DoubleWord,
    row_mask: Array | None,
    column_mask: Array | None,
    init: Array | None,
    prices: Prices | None,
    pattern: Pattern | None,
    maximize: bool,
    real: np.dtype,
    backend: str,
    detail: float,
    strategy: Strategy,
) -> tuple[Assignment, tuple[Check, ...]]:
    """With a `pattern`, `cost` holds its entries."""
    sign = -1 if maximize else 1
    cost = cost if isinstance(cost, DoubleWord) else as_double_word("cost", cost)

    def solve() -> Any:
        start = None if init is None else sign * init.astype(cost.high.dtype)
        oriented = cost.negated() if maximize else cost
        rest = row_mask, column_mask, start, detail, backend, strategy
        paid = prices.negated() if maximize and prices is not None else prices
        if pattern is not None:
            return match_entries(pattern, oriented, paid, *rest[:4])
        return match(oriented, *rest) if paid is None else match_partly(oriented, paid, *rest)

    value, found = envelope(partial(_total, cost, prices, pattern is not None), solve, "constant")
    columns, row_duals, column_duals, status = found[:4]
    checks = _checks(status, maximize, prices is not None, pattern is not None)
    if prices is not None:
        checks = check_values(found.mispriced, _infinities(maximize)[1]), *checks
    if pattern is not None:
        matters = jnp.broadcast_to(sign * cost.high != np.inf, (*status.shape, cost.high.shape[-1]))
        checks = pattern.check(matters), *checks
        status = jnp.where(checks[0].failed, np.int32(Status.INVALID_INPUT), status)
        columns = jnp.where(status[..., None] == Status.OK, columns, -1)
    value, row_duals, column_duals = (
        nan_unless_ok(x.astype(real), status)
        for x in (value, sign * row_duals, sign * column_duals)
    )
    return Assignment(columns, value, row_duals, column_duals, status), checks


def trimmed(found: Assignment, n: int, m: int) -> Assignment:
    """Without its padding. Slicing on the device would compile for each shape."""
    ends = found.columns, found.row_duals, found.column_duals
    columns, u, v = jax.device_put(
        [np.asarray(part)[..., :count] for part, count in zip(ends, (n, n, m), strict=True)]
    )
    return Assignment(columns, found.value, u, v, found.status)


def _infinities(maximize: bool) -> tuple[str, str]:
    """The one that forbids a pair, and the one that makes no sense."""
    return ("-inf", "+inf") if maximize else ("+inf", "-inf")


def _checks(
    status: Any, maximize: bool, is_priced: bool, is_sparse: bool = False
) -> tuple[Check, ...]:
    forbids, invalid = _infinities(maximize)
    cause = f"every complete matching uses a forbidden ({forbids}{' or absent' * is_sparse}) pair"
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


def _total(cost: DoubleWord, prices: Prices | None, is_sparse: bool, found: Any) -> Array:
    """The costs of the pairs, and the prices of what is left out."""
    places = jnp.maximum(found.entries if is_sparse else found.columns[..., None], 0)

    def of_pairs(part: Array) -> Array:
        if not part.size:
            return jnp.zeros(found.columns.shape, part.dtype)
        spread = part.reshape((1,) * (places.ndim - part.ndim) + part.shape)
        return jnp.take_along_axis(spread, places, -1, "promise_in_bounds").reshape(
            found.columns.shape
        )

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
