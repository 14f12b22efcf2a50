"""Pad host data to a few sizes, so that many shapes share a program."""

import math
import threading
from typing import Any

import numpy as np

# JAX reads a host array in place only if it begins at a multiple of this many bytes.
_ALIGNMENT = 64
# A thread keeps this many bytes between calls, since fresh pages cost as much as filling them.
_KEPT_BYTES = 2**26
# Sizes double from the first of these to the second, and then grow in quarters.
_LEAST, _DOUBLED = 32, 128

# Up to this size, a solve is so quick that any matrix may be padded to a square.
NARROW = 256

_local = threading.local()


def bucket(size: int) -> int:
    """The least of 32, 64, 128, 160, 192, 224, 256, 320, ... that holds `size`."""
    power = 1 << max(size - 1, _LEAST - 1).bit_length()
    step = power if power <= _DOUBLED else power // 8
    return max(-(-size // step), 1) * step


def coarse_bucket(size: int, least: int) -> int:
    """For what costs little to pad: a few powers of two from `least`, and then `bucket`."""
    return max(1 << (size - 1).bit_length(), least) if size <= 8 * least else bucket(size)


def padded(values: Any, *sizes: int, fill: int = 0) -> np.ndarray:
    """With `fill` after it, so that its last axes have these sizes."""
    values = np.asarray(values)
    whole = np.full(values.shape[: -len(sizes)] + sizes, fill, values.dtype)
    whole[*map(slice, values.shape)] = values
    return whole


def padded_mask(mask: Any, count: int, size: int) -> np.ndarray:
    """For `count` entries, all of which are real if `mask` is None."""
    return padded(np.ones(count, bool) if mask is None else mask, size)


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    space = np.zeros(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, space, -space.ctypes.data % _ALIGNMENT)


def scratch(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An aligned array of anything, which this thread's next call may overwrite."""
    size, space = math.prod(shape) * dtype.itemsize, getattr(_local, "space", None)
    if space is None or len(space) < size:
        space = aligned_zeros((size,), np.dtype(np.uint8))
        if size <= _KEPT_BYTES:
            _local.space = space
    return np.ndarray(shape, dtype, space)
