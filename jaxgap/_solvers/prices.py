"""The `unmatched` argument: what each row and each column pays if it is left out."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, DTypeLike, Float

from jaxgap._core.buckets import padded
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.inputs import as_double_word, as_numbers, batch_shape, is_rounded, working_dtype
from jaxgap._core.labels import Aligner
from jaxgap._core.status import Check, Status

Unmatched = ArrayLike | tuple[Any, Any] | str | None

_FORMS = "a number, a tuple (rows, columns) of numbers or arrays, or 'fewest'"


class Prices(eqx.Module):
    """Each side has the shape `(..., size)`, or `(..., 1)` for one price throughout."""

    rows: Any
    columns: Any
    # The prices are infinite and never paid: they only rank the number of pairs above their cost.
    fewest: bool = eqx.field(static=True, default=False)

    def sides(self) -> tuple[Any, Any]:
        return self.rows, self.columns

    def as_words(self, cost: Array | np.ndarray) -> "Prices":
        """With double words for its arrays, which keep as many digits as these costs will."""

        def convert(side: Array | np.ndarray) -> DoubleWord:
            if isinstance(side, np.ndarray) and not is_rounded(cost):
                with np.errstate(over="ignore"):
                    rounded: Any = side.astype(working_dtype(cost))
                if (np.isinf(rounded) == np.isinf(side)).all():
                    return DoubleWord(rounded)
            return as_double_word("unmatched", side)

        return jax.tree.map(convert, self)

    def padded(self, *shape: int) -> "Prices":
        pairs = zip(self.sides(), shape, strict=True)
        rows, columns = (
            side if side.shape[-1] == 1 else padded(side, size) for side, size in pairs
        )
        return Prices(rows, columns, self.fewest)

    def astype(self, dtype: DTypeLike) -> "Prices":
        return jax.tree.map(lambda part: part.astype(dtype), self)

    def negated(self) -> "Prices":
        return self if self.fewest else jax.tree.map(jnp.negative, self)

    def axes(self) -> dict[str, tuple[Any, str]]:
        """Its arguments to `batch_shape`."""
        return {
            f"unmatched[{k}]": (side, "one" if jax.tree.leaves(side)[0].shape[-1] == 1 else axis)
            for k, (side, axis) in enumerate(zip(self.sides(), ("rows", "columns"), strict=True))
        }


def read_prices(
    unmatched: Unmatched, align: Aligner, axes: tuple[str, str] = ("rows", "columns")
) -> Prices | None:
    """The prices as they were given, unrounded."""
    if unmatched is None:
        return None
    if isinstance(unmatched, str) and unmatched == "fewest":
        return Prices(*np.full((2, 1), np.inf, "float32"), fewest=True)
    is_pair = isinstance(unmatched, tuple | list)
    if isinstance(unmatched, str | bool) or (is_pair and len(unmatched) != 2):
        raise ValueError(f"`unmatched` must be {_FORMS}, not {unmatched!r}.")
    sides = [
        as_numbers("unmatched", align("unmatched", side, axis))
        for side, axis in zip(unmatched if is_pair else (unmatched,) * 2, axes, strict=True)
    ]
    if not is_pair and sides[0].ndim:
        raise ValueError(
            f"`unmatched` must be {_FORMS}, but is one array of shape {sides[0].shape}. For a "
            "price for each problem of a batch, give both sides the shape (..., 1)."
        )
    rows, columns = (side if side.ndim else side[None] for side in sides)
    return Prices(rows, columns)


def check_shapes(prices: Prices | None, **arguments: tuple[Any, str]) -> tuple[int, ...]:
    """`batch_shape` of the arguments and any prices."""
    return batch_shape(**arguments, **({} if prices is None else prices.axes()))


def check_values(mispriced: Array, invalid: str = "-inf") -> Check:
    return Check(mispriced, Status.INVALID_INPUT, f"`unmatched` holds NaN or {invalid}.")


def bordered(
    table: Float[Array, "n m"], rows: ArrayLike, columns: ArrayLike, corner: ArrayLike = 0
) -> Float[Array, "n+1 m+1"]:
    """The table with a last column for the rows left out, and a last row for the columns.

    For each unit that pairs up, one passes through the corner. So a partial plan becomes a plan
    with fixed sums: the last row has the mass of all columns, and the last column that of all rows.
    """
    n, m = table.shape
    right, below, last = (
        jnp.broadcast_to(jnp.asarray(part, table.dtype), size)
        for part, size in ((rows, n), (columns, m), (corner, 1))
    )
    return jnp.block([[table, right[:, None]], [below[None], last[None]]])
