"""Turn what users pass (lists, NumPy, pandas, integers) into arrays, or say why that fails."""

from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float


def as_numbers(name: str, values: Any) -> Array | np.ndarray:
    """Real numbers or booleans in their own dtype. Host data stays on the host, unrounded."""
    if not isinstance(values, jax.Array):
        if np.ma.is_masked(values):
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
        # Tables with columns of several types arrive as objects.
        return array.astype(float) if array.dtype == object else array
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must be a rectangular array of numbers: {error}") from None


def as_floats(name: str, values: Any) -> Float[Array, "..."]:
    """A float32 or float64 array. Integers take JAX's default float; half precision is widened."""
    values = as_numbers(name, values)
    dtype = values.dtype if jnp.issubdtype(values.dtype, jnp.floating) else float
    dtype = jax.dtypes.canonicalize_dtype(dtype if jnp.finfo(dtype).bits >= 32 else jnp.float32)
    if isinstance(values, jax.Array) and values.dtype == dtype and not values.weak_type:
        return values
    return jnp.asarray(values, dtype)


def as_mask(name: str, values: Any) -> Bool[Array, "..."]:
    """A boolean array, from booleans or from zeros and ones."""
    values = as_numbers(name, values)
    readable = values.dtype != bool and not isinstance(values, jax.core.Tracer)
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
