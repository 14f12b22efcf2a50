"""Turn what users pass (lists, NumPy, data frames, integers) into arrays, or say why that fails."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import narwhals as nw
import numpy as np
from jaxtyping import Array, Float, PyTree
from narwhals.dtypes import DType

from jaxgap._core.double_word import DoubleWord, kept_apart, two_sum
from jaxgap._core.loops import is_traced, is_transformed
from jaxgap._core.numerics import least_precise

USE_FLOAT64 = 'call jax.config.update("jax_enable_x64", True) first.'


def as_numbers(name: str, values: Any) -> Array | np.ndarray:
    """Real numbers or booleans in their own dtype. Host data stays on the host, unrounded."""
    if not isinstance(values, jax.Array):
        if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
            raise ValueError(f"`{name}` has masked entries: fill them, or pass a mask of its own.")
        values = _stack(name, values)
    if values.dtype.kind in "mM":
        raise TypeError(
            f"`{name}` holds times ({values.dtype}). Give them as numbers in any unit, "
            'as `times.astype("int64")` does.'
        )
    if not any(jnp.issubdtype(values.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"`{name}` must hold real numbers, but its dtype is {values.dtype}.")
    return values


def as_frame(values: Any) -> nw.DataFrame | nw.Series | None:
    """A data frame or series of any library, behind one interface. None for anything else."""
    if values is None or isinstance(values, jax.Array | np.ndarray | list | tuple | int | float):
        return None
    frame = nw.from_native(values, pass_through=True, eager_only=True, allow_series=True)
    return frame if isinstance(frame, nw.DataFrame | nw.Series) else None


def is_categorical(kind: DType) -> bool:
    return kind in (nw.Categorical, nw.Enum)


def _stack(name: str, values: Any) -> Array | np.ndarray:
    if values is None:
        raise TypeError(f"`{name}` must be an array of numbers, not None.")
    try:
        frame = as_frame(values)
        array = np.asarray(values) if frame is None else _read(frame)
        return array.astype(float) if array.dtype == object else array
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be a rectangular array of numbers: {error}") from None


def _read(frame: nw.DataFrame | nw.Series) -> np.ndarray:
    """Missing values become NaN."""
    kinds = [frame.dtype] if isinstance(frame, nw.Series) else frame.schema.dtypes()
    if any(map(is_categorical, kinds)):
        raise ValueError("it holds categories. Make dummies of them, or convert them to numbers.")
    return frame.to_numpy()


def as_floats(name: str, values: Any) -> Float[Array, "..."]:
    """A float32 or float64 array. Integers take JAX's default float; half precision is widened."""
    values = as_numbers(name, values)
    dtype = working_dtype(values)
    if isinstance(values, jax.Array) and values.dtype == dtype and not values.weak_type:
        return values
    if isinstance(values, np.ndarray) and not is_transformed():
        # `asarray` would compile for each shape.
        return jax.device_put(values.astype(dtype))
    return jnp.asarray(values, dtype)


def working_dtype(values: Array | np.ndarray) -> np.dtype:
    dtype = values.dtype if jnp.issubdtype(values.dtype, jnp.floating) else float
    return jax.dtypes.canonicalize_dtype(dtype if jnp.finfo(dtype).bits >= 32 else jnp.float32)


def is_rounded(values: Array | np.ndarray) -> bool:
    """Whether `as_floats` may lose digits of such numbers."""
    lost_bytes = values.dtype.itemsize - working_dtype(values).itemsize
    return lost_bytes > 0 or (lost_bytes == 0 and jnp.issubdtype(values.dtype, jnp.integer))


def as_double_word(name: str, values: Any) -> DoubleWord:
    """`as_floats`, with what that rounds away. Numbers beyond its range become the largest."""
    values = as_numbers(name, values)
    dtype = working_dtype(values)
    if not is_rounded(values):
        return DoubleWord(as_floats(name, values))
    if isinstance(values, jax.Array) and values.dtype.kind in "iu":
        return _split_integers(values, dtype)
    values = np.asarray(values)
    if values.dtype.kind in "iu" and dtype == np.float64:
        return _split_integers(jnp.asarray(values), dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        high = values.astype(dtype)
        low = np.subtract(values, high, out=np.empty_like(high), casting="same_kind")
    if not np.isfinite(low).all():
        largest = np.finfo(dtype).max
        high = np.where(np.isinf(low), high.clip(-largest, largest), high)
        low = np.where(np.isfinite(low), low, 0)
    return kept_apart(DoubleWord(*jax.device_put((high, low))))


def as_costs(name: str, values: Any) -> DoubleWord:
    """`as_double_word` for numbers whose differences decide the answer."""
    values = as_numbers(name, values)
    refuse_underflow(name, values)
    return as_double_word(name, values)


def refuse_underflow(name: str, values: Array | np.ndarray) -> None:
    if not isinstance(values, np.ndarray) or not is_rounded(values) or not values.size:
        return
    least = least_precise(working_dtype(values))
    # One ordinary number settles it, which spares most arrays a pass.
    if least <= abs(float(values.flat[-1])) < np.inf:
        return
    largest = np.abs(values).max(where=np.isfinite(values), initial=0)
    if 0 < largest < least:
        raise ValueError(
            f"`{name}` has no number above {largest:.3g}, so float32 would lose their differences. "
            f"Give them in a smaller unit, or {USE_FLOAT64}"
        )


@jax.jit(static_argnums=1)
def _split_integers(values: Array, dtype: np.dtype) -> DoubleWord:
    dropped = 8 * values.dtype.itemsize - jnp.finfo(dtype).nmant - 1
    upper = values >> dropped << dropped
    return two_sum(upper.astype(dtype), (values - upper).astype(dtype))


def as_mask(name: str, values: Any) -> Any:
    """A boolean array, from booleans or from zeros and ones. None stays None."""
    if values is None:
        return None
    values = as_numbers(name, values)
    readable = values.dtype != bool and not is_traced(values)
    if readable and not np.isin(values, (0, 1)).all():
        raise ValueError(f"`{name}` must hold booleans (or 0 and 1), not indices or weights.")
    return jnp.asarray(values, bool)


def batch_shape(**arguments: tuple[PyTree, str]) -> tuple[int, ...]:
    """Check named trailing axes against each other, and return the broadcast leading shape.

    `batch_shape(cost=(cost, "rows columns"), a=(a, "rows"))`. The arrays of one argument
    have one shape, and None has no arrays.
    """
    seen: dict[str, tuple[int, str]] = {}
    leading: dict[str, tuple[int, ...]] = {}
    for name, (tree, axes) in arguments.items():
        if (array := next(iter(jax.tree.leaves(tree)), None)) is None:
            continue
        labels, described = axes.split(), f"`{name}` has shape {array.shape}"
        split = array.ndim - len(labels)
        if split < 0:
            raise ValueError(f"{described}, but needs the axes ({', '.join(['...', *labels])}).")
        for label, size in zip(labels, array.shape[split:], strict=True):
            expected, source = seen.setdefault(label, (size, described))
            if size != expected:
                raise ValueError(f"{described} and {source}: they disagree on the {label} axis.")
        leading[described] = array.shape[:split]
    try:
        return np.broadcast_shapes(*leading.values())
    except ValueError:
        raise ValueError(f"{' and '.join(leading)}: their batch axes do not broadcast.") from None


def broadcast_batch(**arguments: tuple[PyTree, str]) -> list[Any]:
    """The arguments, checked as in `batch_shape`, each with the leading axes of all."""
    batch = batch_shape(**arguments)

    def spread(array: Array, axes: str) -> Array:
        shape = batch + array.shape[array.ndim - len(axes.split()) :]
        return array if array.shape == shape else jnp.broadcast_to(array, shape)

    return [jax.tree.map(partial(spread, axes=axes), tree) for tree, axes in arguments.values()]
