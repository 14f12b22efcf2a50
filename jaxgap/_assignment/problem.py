"""Problems in the form that the solver takes: no more rows than columns, real or padded."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._assignment.search import Lanes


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
    total: Callable  # vector -> its sum
    two_least: Callable  # vector -> the least lane, and roughly the two least values
    load_row: Callable  # row -> its costs
    load_matched: Callable  # owners -> each column's cost with its owner, if that is a real row
    queued: Callable  # place -> row
    shape: tuple[int, int]  # with padding
    rows: Any  # without; a Python integer unless there are masks
    columns: Any
    is_real: Bool[Array, " columns"]
    init: Float[Array, " columns"] | None
    dtype: np.dtype

    def real(self, x: Any) -> Any:
        return x.astype(self.dtype) if hasattr(x, "astype") else self.dtype.type(x)

    def full(self, value: Any) -> Array:
        """A vector of floats, or of a NumPy integer's type."""
        value = value if isinstance(value, np.integer) else self.real(value)
        return jnp.full(self.lanes.index.shape, value)
