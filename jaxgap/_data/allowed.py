"""`allowed` between two sides: a table of booleans, or the pattern of a sparse one."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxgap._core.inputs import as_mask
from jaxgap._core.labels import Aligner
from jaxgap._core.loops import is_traced
from jaxgap._core.sparse import Candidates, Pattern, is_sparse, read_sparse
from jaxgap._core.status import raise_on_failure
from jaxgap._data.stacking import stack_marks, stack_padded

Allowed = Bool[Array, "*batch n m"] | Pattern | None

_STORED_ZEROS = (
    "`allowed` stores zeros, which could be distances or could mean False. Set its `data` to 1 to "
    "allow every stored pair, or call `eliminate_zeros()`."
)


def read_allowed(align: Aligner, allowed: Any, shape: tuple[int, int]) -> Allowed:
    """For sides of these sizes. A pattern lists no pair twice."""
    if not is_sparse(allowed):
        return as_mask("allowed", align("allowed", allowed, "rows columns"))
    is_listed = isinstance(allowed, Candidates)
    pattern, values, _ = read_sparse(
        "allowed", _distinct(allowed) if is_listed else allowed, shape[1]
    )
    if pattern.shape != shape:
        raise ValueError(f"`allowed` is {pattern.shape}, but `x` and `y` have {shape} points.")
    numpy: Any = jnp if is_traced((pattern, values)) else np
    rows, columns = numpy.asarray(pattern.rows), numpy.asarray(pattern.columns)
    if values is not None:
        is_zero = (numpy.asarray(values) == 0) & (columns >= 0)
        if numpy is np and values.dtype != bool and is_zero.any():
            raise ValueError(_STORED_ZEROS)
        columns = numpy.where(is_zero, -1, columns)
    # One more, so that there is always an entry.
    widths = [(0, 0)] * (columns.ndim - 1) + [(0, 1)]
    parts = numpy.pad(rows, widths), numpy.pad(columns, widths, constant_values=-1)
    pattern = Pattern(*parts, shape=shape)
    return jax.device_put(raise_on_failure(pattern, [pattern.check()]))


def _distinct(given: Candidates) -> Candidates:
    """Without repeats, costs, or what has an infinite one."""
    numpy: Any = jnp if is_traced(given) else np
    columns = numpy.asarray(given.columns)
    if given.costs is not None:
        columns = numpy.where(numpy.asarray(given.costs) == np.inf, -1, columns)
    columns = numpy.sort(columns, -1)
    repeats = (columns == numpy.roll(columns, 1, -1)) & (np.arange(columns.shape[-1]) > 0)
    return Candidates(numpy.where(repeats, -1, columns), width=given.width)


def as_table(align: Aligner, allowed: Any, axes: str, shape: Sequence[int]) -> Array | None:
    """For what holds a number for every cell anyway."""
    if is_sparse(allowed):
        return jnp.asarray(table_of(read_allowed(align, allowed, (shape[-2], shape[-1]))))
    return as_mask("allowed", align("allowed", allowed, axes))


def table_of(allowed: Allowed) -> Any:
    if not isinstance(allowed, Pattern):
        return allowed
    numpy: Any = jnp if is_traced(allowed) else np
    (n, m), rows, columns = allowed.shape, *map(numpy.asarray, (allowed.rows, allowed.columns))
    marks = _marked(n * m, numpy.where(columns < 0, -1, rows.astype(int) * m + columns), numpy)
    return marks.reshape(*rows.shape[:-1], n, m)


def _marked(size: int, places: Any, numpy: Any) -> Any:
    """True at these places along a last axis. A place of -1 marks nothing."""
    marks = numpy.zeros((*places.shape[:-1], size + 1), bool)
    if numpy is jnp:
        return jnp.put_along_axis(marks, places, True, -1, inplace=False)[..., :-1]
    np.put_along_axis(marks, places, True, -1)
    return marks[..., :-1]


def axes_of(allowed: Allowed, dense: str) -> tuple[Allowed, str]:
    """Its argument to `batch_shape`."""
    return allowed, "entries" if isinstance(allowed, Pattern) else dense


def stack_allowed(each: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> Allowed:
    kinds = {isinstance(own, Pattern) for own in each}
    if kinds == {False}:
        return stack_marks(each, shapes)
    if len(kinds) > 1:
        raise ValueError("`allowed` must be sparse in every group, or in none.")
    n, m = map(int, np.max(shapes, 0))
    rows, columns = [own.rows for own in each], [own.columns for own in each]
    return Pattern(stack_padded(rows), stack_padded(columns, -1), (n, m))


def count_pairs(allowed: Allowed, n: int, m: int) -> int:
    return allowed.rows.shape[-1] if isinstance(allowed, Pattern) else n * m


def is_allowed(allowed: Any, partners: Any, numpy: Any) -> Any:
    """For each row and its partner, with any leading axes. One out of range may give anything."""
    if not isinstance(allowed, Pattern):
        places = partners.clip(0, allowed.shape[-1] - 1)[..., None]
        return numpy.take_along_axis(numpy.asarray(allowed), places, -1)[..., 0]
    rows, columns = numpy.asarray(allowed.rows), numpy.asarray(allowed.columns)
    is_partner = numpy.take_along_axis(partners, rows, -1) == columns
    return _marked(partners.shape[-1], numpy.where(is_partner, rows, -1), numpy)
