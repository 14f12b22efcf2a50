"""Sparse matrices, from SciPy, from JAX or as `Candidates`, read as one list of entries."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32

from jaxgap._core.buckets import padded
from jaxgap._core.inputs import as_numbers, batch_shape
from jaxgap._core.loops import is_traced
from jaxgap._core.status import Check, Status

# Entries, rows and columns are counted in 32 bits, and a solver lists each entry twice.
MOST_ENTRIES = 2**29
_STRAY = (
    "A column of the `Candidates` is out of range. Use -1 where a row has fewer candidates, "
    "and give `width` if the problem is not square."
)


class Candidates(eqx.Module):
    """A sparse matrix with room for k entries in each row, for `jit`, `vmap` and `grad`.

    It serves as the `cost` of `assign` and `transport`, or without costs as `allowed`. A column
    that is listed twice in a row counts once, at its better cost.

    Attributes:
        columns: Integers of shape `(..., n, k)`, with -1 where a row has fewer candidates.
        costs: Their costs, of the same shape. Those beside a -1 may be anything.
        width: The number of columns. The default is `len(y)` for `allowed`, and otherwise n.

    Examples:
        >>> near = jg.Candidates([[0, 1], [0, -1], [1, 2]], [[1, 2], [5, 0], [1, 9]])
        >>> jg.assign(near).columns.tolist()
        [1, 0, 2]
    """

    columns: Any
    costs: Any
    width: int | None = eqx.field(static=True)

    def __init__(self, columns: Any, costs: Any = None, width: int | None = None) -> None:
        columns = as_numbers("columns", columns)
        if columns.size and not jnp.issubdtype(columns.dtype, jnp.integer):
            raise TypeError(f"`columns` must hold integers, but has dtype {columns.dtype}.")
        if isinstance(columns, np.ndarray):  # 32 bits would wrap a huge one into range.
            columns = columns.astype(np.int64, copy=False).clip(-2, 2**30)
        self.columns = columns.astype("int32")
        self.costs = None if costs is None else as_numbers("costs", costs)
        self.width = None if width is None else int(width)
        batch_shape(
            columns=(self.columns, "rows candidates"), costs=(self.costs, "rows candidates")
        )


class Pattern(eqx.Module):
    """Where the entries of a matrix stand, in any order. Filler has the column -1."""

    rows: Int32[Array, "*batch entries"]
    columns: Int32[Array, "*batch entries"]
    shape: tuple[int, int] = eqx.field(static=True)

    def padded(self, shape: tuple[int, int], count: int) -> "Pattern":
        """On the host, with so many entries."""
        parts: Any = padded(self.rows, count), padded(self.columns, count, fill=-1)
        # A stray column must stay out of range.
        np.putmask(parts[1], parts[1] >= self.shape[1], -2)
        return Pattern(*parts, shape=shape)

    def among(self, rows: Array | None, columns: Array | None) -> Bool[Array, " entries"]:
        """The entries of one matrix that lie in the marked rows and columns."""
        inside = (self.columns >= 0) & (self.columns < self.shape[1])
        for marks, index in ((rows, self.rows), (columns, self.columns)):
            if marks is not None and len(marks):
                inside &= marks.at[index].get(mode="clip")
        return inside

    def check(self, matters: Any = True) -> Check:
        """`matters` is False for entries forbidden anyway, as a k-d tree's missing neighbours."""
        strays = ((self.columns < -1) | (self.columns >= self.shape[1])) & matters
        return Check(strays.any(-1), Status.INVALID_INPUT, _STRAY)


class Sparse(NamedTuple):
    """Host data stays on the host, unrounded."""

    pattern: Pattern
    values: Any
    # Puts other values, one an entry, into the form that the matrix came in.
    like: Callable[[Any], Any]

    def outline(self) -> jax.ShapeDtypeStruct:
        """The dense matrix's shape, by which to check other arguments."""
        batch = batch_shape(columns=(self.pattern, "entries"), costs=(self.values, "entries"))
        return jax.ShapeDtypeStruct((*batch, *self.pattern.shape), bool)


def is_sparse(matrix: Any) -> bool:
    """By duck typing, since importing either library's sparse module takes a while."""
    return isinstance(matrix, Candidates) or hasattr(matrix, "nse") or hasattr(matrix, "tocsr")


def read_sparse(name: str, matrix: Any, width: int | None = None) -> Sparse:
    """`width` is the default for `Candidates`, whose `values` are None if they have no costs."""
    if isinstance(matrix, Candidates):
        found = _read_candidates(matrix, width)
    else:
        found = (_read_jax if hasattr(matrix, "nse") else _read_scipy)(name, matrix)
    if max(found.pattern.rows.shape[-1], *found.pattern.shape) > MOST_ENTRIES:
        raise ValueError(f"`{name}` has more than {MOST_ENTRIES:,} rows, columns or entries.")
    return found


def read_costs(name: str, matrix: Any) -> Sparse:
    found = read_sparse(name, matrix)
    if found.values is None:
        raise ValueError(f"`{name}` is `Candidates` with no `costs`.")
    return found


def _read_candidates(matrix: Candidates, width: int | None) -> Sparse:
    *_, n, k = matrix.columns.shape
    flat: Any = jax.tree.map(
        lambda part: part.reshape(*part.shape[:-2], n * k), (matrix.columns, matrix.costs)
    )
    columns, values = flat
    numpy: Any = np if isinstance(matrix.columns, np.ndarray) else jnp
    rows = numpy.broadcast_to(numpy.arange(n, dtype="int32").repeat(k), columns.shape)
    size = next(size for size in (matrix.width, width, n) if size is not None)
    return Sparse(
        Pattern(rows, columns, (n, size)), values, lambda x: x.reshape(*x.shape[:-1], n, k)
    )


def _read_scipy(name: str, matrix: Any) -> Sparse:
    """Repeated entries are summed, as SciPy means them to be."""
    if len(matrix.shape) != 2:
        raise ValueError(f"`{name}` has shape {matrix.shape}, but a SciPy matrix needs two axes.")
    table = matrix.tocsr()
    if matrix.format == "dia" and table.nnz < matrix.nnz:
        raise ValueError(
            f"`{name}` has zeros on its diagonals, which SciPy takes for absent. To mean that, "
            "pass `.tocsr()`. For costs of zero, build it from its rows and columns."
        )
    if not table.has_canonical_format:
        table = table.copy()
        table.sum_duplicates()
    count, (n, m) = table.nnz, map(int, table.shape)
    rows: Any = np.arange(n, dtype="int32").repeat(np.diff(table.indptr))
    columns: Any = table.indices[:count].astype("int32", copy=False)

    def like(values: Any) -> Any:
        if is_traced(values):
            return _as_bcoo(values, jnp.stack([rows, columns], -1), (n, m))
        if values.ndim > 1:
            raise ValueError(
                f"`{name}` is one SciPy matrix, so it takes no batch. Use `Candidates`."
            )
        parts = np.array(values), table.indices[:count].copy(), table.indptr.copy()
        return type(table)(parts, shape=(n, m)).asformat(matrix.format)

    return Sparse(Pattern(rows, columns, (n, m)), as_numbers(name, table.data[:count]), like)


def _read_jax(name: str, matrix: Any) -> Sparse:
    if not hasattr(matrix, "n_batch"):
        raise TypeError(f"`{name}` is a `{type(matrix).__name__}`: convert it to `BCOO` or `BCSR`.")
    matrix = matrix.to_bcoo() if hasattr(matrix, "to_bcoo") else matrix
    if matrix.ndim < 2:
        raise ValueError(f"`{name}` has shape {matrix.shape}, but needs rows and columns.")
    *batch, n, m = matrix.shape
    if not matrix.unique_indices and matrix.nse and matrix.n_sparse:
        matrix = matrix.sum_duplicates(nse=matrix.nse, remove_zeros=False)
    values, indices, is_stored = matrix.data, matrix.indices, True
    if (matrix.n_batch, matrix.n_dense) != (len(batch), 0):
        # A new layout is padded with zeros, so it is made of the entries' numbers.
        numbers = jnp.arange(1, values.size + 1, dtype="int32").reshape(values.shape)
        moved = type(matrix)((numbers, indices), shape=matrix.shape)
        moved = moved.update_layout(n_batch=len(batch), n_dense=0, on_inefficient=None)
        moved = moved if is_traced(moved) else moved.sum_duplicates()
        values = jnp.pad(values.ravel(), (1, 0))[moved.data]
        indices, is_stored = moved.indices, moved.data > 0
    rows, columns = (indices[..., axis].astype("int32") for axis in (0, 1))
    inside = (rows < n) & (columns < m) & is_stored  # JAX pads with places out of range.
    pattern = Pattern(jnp.where(inside, rows, 0), jnp.where(inside, columns, -1), (n, m))
    indices = jnp.where(
        inside[..., None], jnp.stack([rows, columns], -1), jnp.array([n, m], "int32")
    )
    return Sparse(pattern, values, lambda values: _as_bcoo(values, indices, (n, m)))


def _as_bcoo(values: Array, indices: Array, shape: tuple[int, int]) -> Any:
    from jax.experimental.sparse import BCOO

    indices = jnp.broadcast_to(indices, (*values.shape, 2))
    return BCOO((values, indices), shape=(*values.shape[:-1], *shape), unique_indices=True)
