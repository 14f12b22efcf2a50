"""Problems in the form that the solver takes: no more rows than columns, real or padded."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

INT = np.int32
NONE = INT(-1)
# Loops begin from NumPy scalars, which a GPU kernel takes as literals.
Index = Int32[Array, ""] | np.int32


class Lanes(NamedTuple):
    """How a back end works on a vector with one lane a column."""

    iota: Int32[Array, " columns"]
    get: Callable  # (vector, lane) -> scalar
    put: Callable  # (vector, lane, scalar) -> vector
    publish: Callable  # (name=vector): a GPU copies it to shared memory
    read: Callable  # (name, vector, lane): a cheap `get`, of a lane unchanged since `publish`
    ordered: Callable  # floats as something in the same order, with NaN as -inf
    unordered: Callable
    min_ordered: Callable
    min_non_negative: Callable  # of keys or integers, passing over the negative ones
    two_least: Callable  # a near-least lane, and roughly the two least values
    total: Callable
    key: Callable  # a float as something that keeps its sign, and its order when non-negative
    unkey: Callable
    relabel: Callable  # `where(mask, integer, vector)`, for integers of at least -1
    as_vector: Callable = lambda x: x  # the same floats, where a compiler would go lane by lane

    def min(self, x: Float[Array, " columns"]) -> Float[Array, ""]:
        return self.unordered(self.min_ordered(self.ordered(x)))


def is_squarish(rows: Any, columns: Any) -> Any:
    """With many more columns than rows, dummy rows cost more than a good start saves."""
    return columns <= rows + (rows >> 1)


class Problems(NamedTuple):
    """What a back end is given. Padding costs `inf`."""

    cost: Float[Array, "batch rows columns"]
    queue: Int32[Array, "batch columns"] | None  # the real rows, then `rows` as filler
    column_mask: Bool[Array, "batch columns"] | None
    init: Float[Array, "batch columns"] | None


class Solutions(NamedTuple):
    """What it returns."""

    owner: Int32[Array, "*batch columns"]  # -1 if unmatched
    duals: Float[Array, "*batch columns"]
    matched: Float[Array, "*batch columns"]  # each column's cost with its owner, or zero
    status: Int32[Array, "*batch"]


class Problem(NamedTuple):
    """One problem, as a back end presents it to the solver.

    A wide problem can be made square by dummy rows of zero cost, which follow the real ones in the
    queue and all go by the name `shape[0]`.
    """

    lanes: Lanes
    load_row: Callable  # row -> its costs
    entry: Callable  # (a row's costs, the row, column) -> that cost
    queued: Callable  # place -> row
    shape: tuple[int, int]  # with padding
    rows: Any  # without padding; a Python integer unless there are masks
    columns: Any
    is_real: Bool[Array, " columns"]
    init: Float[Array, " columns"] | None
    dtype: np.dtype

    def real(self, x: Any) -> Any:
        return x.astype(self.dtype) if hasattr(x, "astype") else self.dtype.type(x)

    def choose(self, condition: Any, vector: Array, otherwise: Array) -> Array:
        """`where` on one condition for all lanes, which Mosaic GPU does not broadcast unasked."""
        return jnp.where(jnp.broadcast_to(condition, vector.shape), vector, otherwise)

    def full(self, value: Any) -> Array:
        """A vector of floats, or of a NumPy integer's type."""
        value = value if isinstance(value, np.integer) else self.real(value)
        return jnp.full(self.lanes.iota.shape, value)


def describe(
    lanes: Lanes,
    shape: tuple[int, int],
    load_row: Callable,
    entry: Callable,
    masks: tuple[Int32[Array, " columns"], Array] | None,
    init: Float[Array, " columns"] | None,
    dtype: Any,
) -> Problem:
    """Count the real rows and columns, and add dummy rows to those that a back end can load.

    `masks` holds the queue and the column mask.
    """
    n, m = shape
    if masks is None:
        rows, columns, is_real = n, m, lanes.iota < INT(m)
        queued = partial(jnp.minimum, INT(n))
    else:
        queue, is_real = masks[0], masks[1] != 0
        lanes.publish(queue=queue)
        queued = partial(lanes.read, "queue", queue)
        rows, columns = (lanes.total(real.astype(INT)) for real in (queue < INT(n), is_real))
    dtype = np.dtype(dtype)
    problem = Problem(lanes, load_row, entry, queued, shape, rows, columns, is_real, init, dtype)
    if masks is None and (n == m or not is_squarish(n, m)):
        return problem

    def row_or_dummy(row: Array) -> Array:
        dummy = jnp.where(is_real, problem.real(0), problem.real(np.inf))
        return problem.choose(row < INT(n), load_row(row), dummy)

    def entry_or_dummy(costs: Array, row: Array, column: Array) -> Array:
        return jnp.where(row < INT(n), entry(costs, row, column), problem.real(0))

    return problem._replace(load_row=row_or_dummy, entry=entry_or_dummy)
