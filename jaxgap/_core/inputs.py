"""Turn what users pass (lists, NumPy, pandas, integers) into arrays, or say why that fails."""

import math
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxgap._core.double_word import DoubleWord, two_sum
from jaxgap._core.numerics import least_precise

# The share of their range by which rounding may move numbers whose differences decide the answer.
_MOST_ROUNDING = 1e-3
# A range under this share of the numbers' size is float64's own rounding: they are constant.
_CONSTANT = 1e-14
_USE_FLOAT64 = 'call jax.config.update("jax_enable_x64", True) first.'


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def as_numbers(name: str, values: Any) -> Array | np.ndarray:
    """Real numbers or booleans in their own dtype. Host data stays on the host, unrounded."""
    if not isinstance(values, jax.Array):
        if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
            raise ValueError(f"`{name}` has masked entries: fill them, or pass a mask of its own.")
        values = _stack(name, values)
    if not any(jnp.issubdtype(values.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"`{name}` must hold real numbers, but its dtype is {values.dtype}.")
    return values


def _stack(name: str, values: Any) -> Array | np.ndarray:
    if values is None:
        raise TypeError(f"`{name}` must be an array of numbers, not None.")
    try:
        array = np.asarray(values)
        if array.dtype != object:
            return array
        # Tables with columns of several types arrive as objects, and NumPy cannot read pandas's NA.
        if hasattr(values, "isna"):
            array = np.where(values.isna(), np.nan, array)
        return array.astype(float)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be a rectangular array of numbers: {error}") from None


def as_floats(name: str, values: Any) -> Float[Array, "..."]:
    """A float32 or float64 array. Integers take JAX's default float; half precision is widened."""
    values = as_numbers(name, values)
    dtype = working_dtype(values)
    if isinstance(values, jax.Array) and values.dtype == dtype and not values.weak_type:
        return values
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
    return DoubleWord(*jax.device_put((high, low)))


def as_costs(name: str, values: Any) -> DoubleWord:
    """`as_double_word` for numbers whose differences decide the answer, so must not underflow."""
    values = as_numbers(name, values)
    if isinstance(values, np.ndarray) and is_rounded(values) and values.size:
        least = least_precise(np.float32)
        # One ordinary number settles it, which spares most arrays a pass.
        if not least <= abs(values.flat[-1]) < np.inf:
            largest = np.abs(values).max(where=np.isfinite(values), initial=0)
            if 0 < largest < least:
                raise ValueError(
                    f"`{name}` has no number above {largest:.3g}, so float32 would lose their "
                    f"differences. Give them in a smaller unit, or {_USE_FLOAT64}"
                )
    return as_double_word(name, values)


@jax.jit(static_argnums=1)
def _split_integers(values: Array, dtype: np.dtype) -> DoubleWord:
    dropped = 8 * values.dtype.itemsize - jnp.finfo(dtype).nmant - 1
    upper = values >> dropped << dropped
    return two_sum(upper.astype(dtype), (values - upper).astype(dtype))


def as_spread(name: str, values: Any, axes: tuple[int, ...]) -> Float[Array, "..."]:
    """`as_floats` for numbers that matter by their differences along these adjacent negative axes.

    Timestamps, say, lie so far from zero that float32 would make them all equal.
    """
    values = as_numbers(name, values)
    floats = as_floats(name, values)
    narrowed = floats.dtype == np.float32 and values.dtype != np.float32
    if narrowed and isinstance(values, np.ndarray) and values.size and values.ndim >= -min(axes):
        with np.errstate(all="ignore"):
            _check_rounding(name, values.astype(float, copy=False), axes)
    return floats


def _check_rounding(name: str, exact: np.ndarray, axes: tuple[int, ...]) -> None:
    along, after = exact.shape[min(axes) :][: len(axes)], exact.shape[min(axes) :][len(axes) :]
    # Reductions are ten times quicker along a contiguous axis.
    exact = exact.reshape(-1, math.prod(along), math.prod(after)).transpose(2, 0, 1).copy()
    exact[np.isinf(exact)] = np.nan
    low, high = np.fmin.reduce(exact, 2), np.fmax.reduce(exact, 2)
    # One group may be narrow by chance, so the widest speaks for all.
    spread, size = np.fmax.reduce(high - low, 1), np.fmax.reduce(np.abs(high), 1)
    largest = np.fmax.reduce(np.fmax(size, spread))
    if largest < least_precise(np.float32) and (spread > 0).any():
        raise ValueError(
            f"`{name}` has no number above {largest:.3g}, so float32 would lose their differences. "
            f"Give them in a smaller unit, or {_USE_FLOAT64}"
        )
    suspect = (spread > _CONSTANT * size) & (_MOST_ROUNDING * spread < size * 2.0**-24)
    if not suspect.any():
        return
    error = np.fmax.reduce(np.abs(exact.astype(np.float32) - exact), (1, 2))
    if (lost := suspect & (error > _MOST_ROUNDING * spread)).any():
        raise ValueError(
            f"`{name}` has numbers near {size[lost][0]:.3g} that differ by only "
            f"{spread[lost][0]:.3g}, which float32 would blur. Subtract a constant from them, or "
            + _USE_FLOAT64
        )


def as_points(name: str, values: Any) -> Float[Array, "... n d"]:
    """One point a row. A plain vector is that many points on a line."""
    points = as_numbers(name, values)
    return as_spread(name, points[:, None] if points.ndim == 1 else points, (-2,))


def as_mask(name: str, values: Any) -> Any:
    """A boolean array, from booleans or from zeros and ones. None stays None."""
    if values is None:
        return None
    values = as_numbers(name, values)
    readable = values.dtype != bool and not is_traced(values)
    if readable and not np.isin(values, (0, 1)).all():
        raise ValueError(f"`{name}` must hold booleans (or 0 and 1), not indices or weights.")
    return jnp.asarray(values, bool)


def batch_shape(**arguments: tuple[Array | np.ndarray | None, str]) -> tuple[int, ...]:
    """Check named trailing axes against each other, and return the broadcast leading shape.

    `batch_shape(cost=(cost, "rows columns"), a=(a, "rows"))`. Arguments that are None are skipped.
    """
    seen: dict[str, tuple[int, str]] = {}
    leading: dict[str, tuple[int, ...]] = {}
    for name, (array, axes) in arguments.items():
        if array is None:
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


def broadcast_batch(**arguments: tuple[Any, str]) -> list[Any]:
    """The arrays, checked as in `batch_shape`, each with the leading axes of all."""
    batch = batch_shape(**arguments)

    def spread(array: Array, axes: str) -> Array:
        shape = batch + array.shape[array.ndim - len(axes.split()) :]
        return array if array.shape == shape else jnp.broadcast_to(array, shape)

    return [None if array is None else spread(array, axes) for array, axes in arguments.values()]
