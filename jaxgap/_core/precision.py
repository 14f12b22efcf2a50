"""Numbers far from zero, such as timestamps, whose differences float32 would blur.

They keep what rounding took from them, so that they can be centred first. Where that is not enough,
a call outside any transform runs in float64.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxgap._core.double_word import kept_apart
from jaxgap._core.inputs import (
    as_costs,
    as_floats,
    as_numbers,
    is_rounded,
    is_traced,
    refuse_underflow,
    working_dtype,
)
from jaxgap._core.loops import is_transformed
from jaxgap._core.platforms import has_float64
from jaxgap._core.programs import releasing_programs

Result = TypeVar("Result")

# Float32 will do while it rounds points by less than this share of the way to their neighbours.
_MOST_ROUNDING = 3e-4
# A difference under this share of the numbers' size is float64's own rounding.
CONSTANT = 1e-13
# The spacing of points is judged from about this many of them.
_SAMPLE, _SAMPLED_SWAPS = 2**12, 64


class Remainder(eqx.Module):
    """What rounding took from an array. It is kept only if the array needs more digits.

    It stays on the host in float64, since two float32s do not hold a timestamp in microseconds.
    """

    values: Any


def restored(values: Array, origin: Array, remainder: Remainder | None) -> Array:
    """`values - origin`, with the digits that this makes room for."""
    if remainder is None:
        return values - origin
    return (values - origin) + kept_apart(jnp.asarray(remainder.values, values.dtype))


def as_points(name: str, values: Any) -> tuple[Float[Array, "... n d"], Remainder | None]:
    """One point a row. A plain vector is that many points on a line."""
    points = as_numbers(name, values)
    points = points[:, None] if points.ndim == 1 else points
    return with_remainder(name, points, 1, _spacing)


def as_table(name: str, values: Any) -> tuple[Float[Array, "... n m p"], Remainder | None]:
    """Features by cell, of which only the differences within one table matter."""
    table = as_numbers(name, values)
    return with_remainder(name, table, 2, partial(_interaction, table.shape[-3:-1]))


def with_remainder(
    name: str, values: Array | np.ndarray, axes: int, resolution: Callable
) -> tuple[Array, Remainder | None]:
    """The last axis holds coordinates, and so many axes before it the numbers that are compared."""
    if working_dtype(values) != np.float32 or values.ndim <= axes or not values.size:
        return as_floats(name, values), None
    if isinstance(values, jax.Array):
        words = as_costs(name, values)
        return words.high, Remainder(words.remainder) if is_rounded(values) else None
    refuse_underflow(name, values)
    if not _needs_more_digits(values, axes, resolution):
        return as_floats(name, values), None
    with jax.core.eval_context():
        high = np.asarray(as_costs(name, values).high)
    with np.errstate(invalid="ignore"):
        rest = values - high.astype(np.int64 if values.dtype.kind == "i" else np.float64)
    return jnp.asarray(high), Remainder(np.where(np.isfinite(rest), rest, 0).astype(float))


def _needs_more_digits(values: np.ndarray, axes: int, resolution: Callable) -> bool:
    count = math.prod(values.shape[-1 - axes : -1])
    groups = values.reshape(-1, count, values.shape[-1])
    groups = groups[:: -(-len(groups) // max(1, _SAMPLE // count))]
    # Reductions are ten times quicker along a contiguous axis.
    groups = np.array(groups.transpose(2, 0, 1), float, order="C")
    groups[np.isinf(groups)] = np.nan
    size, apart = resolution(groups)
    return bool(np.any(size * np.finfo(np.float32).eps / 2 > _MOST_ROUNDING * apart))


def _is_real(differences: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Not float64's own rounding, which is small beside the numbers and spares whole ones."""
    return (differences > CONSTANT * sizes) | ((differences >= 1) & (sizes < 2.0**63))


def _spacing(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each coordinate's size, and how far a point typically is from its neighbours along it."""
    dimension = len(groups)
    groups.sort()
    sizes = np.abs(groups[..., 1:])
    gaps = groups[..., 1:] - groups[..., :-1]
    distinct = _is_real(gaps, sizes)
    counts = distinct.sum((1, 2))
    # The median of the real gaps, which clusters and outliers do not sway.
    gaps = np.sort(np.where(distinct, gaps, np.inf).reshape(dimension, -1))
    if not gaps.size:
        return np.zeros(dimension), np.ones(dimension)
    typical = gaps[np.arange(dimension), counts // 2]
    levels = 1 + counts / groups.shape[1]
    return np.max(sizes, (1, 2), where=distinct, initial=0), typical * levels ** (1 - 1 / dimension)


def _interaction(shape: tuple[int, ...], groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's size, and a tenth of what a swap of two cells' columns typically changes."""
    tables, rng = groups.reshape(*groups.shape[:2], *shape), np.random.default_rng(0)
    (i, k), (j, m) = (rng.integers(size, size=(2, _SAMPLED_SWAPS)) for size in shape)
    changes = (tables[..., i, j] - tables[..., i, m]) - (tables[..., k, j] - tables[..., k, m])
    changes, size = np.abs(changes).reshape(len(groups), -1), np.fmax.reduce(abs(groups), (1, 2))
    # What float32 can hold may be nothing but its rounding.
    is_wide = (np.nan_to_num(groups) != np.nan_to_num(groups).astype(np.float32)).any((1, 2))
    real = _is_real(changes, size[:, None]) & is_wide[:, None]
    typical = np.sort(np.where(real, changes, np.inf))[np.arange(len(groups)), real.sum(1) // 4]
    # A feature that few swaps change, as a dummy, is judged by its range.
    width = np.fmax.reduce(np.fmax.reduce(groups, 2) - np.fmin.reduce(groups, 2), 1)
    return size, np.fmin(typical / 10, np.where(_is_real(width, size), width / 100, np.inf))


@contextmanager
def double_precision() -> Iterator[None]:
    """Compute at once, even inside a trace, and in float64 if the device has it."""
    with jax.core.eval_context(), jax.enable_x64(has_float64()):
        yield


@releasing_programs
def in_enough_precision(function: Callable[..., Result], *args: PyTree) -> Result:
    """`function(*args)`: in float64 if their numbers need it and no transform is under way."""
    nodes = jax.tree.leaves(args, is_leaf=lambda node: isinstance(node, Remainder))
    return in_float64(function, *args) if any(map(_is_strained, nodes)) else function(*args)


def in_float64(function: Callable[..., Result], *args: PyTree) -> Result:
    """`function(*args)` in float64, and rounded back. Not under a transform, nor on a TPU."""
    if is_traced(args) or is_transformed() or not has_float64() or jnp.zeros(()).itemsize > 4:
        return function(*args)
    with double_precision():
        found = function(*_converted(args, {"float32": "float64"}))
        return _converted(found, {"float64": "float32", "int64": "int32"})


def _is_strained(node: Any) -> bool:
    """A user's own module may hold NumPy's arrays, which nothing has rounded yet."""
    if isinstance(node, np.ndarray) and node.ndim > 0 and node.size > 1 and node.dtype == float:
        return _needs_more_digits(node if node.ndim > 1 else node[:, None], 1, _spacing)
    return isinstance(node, Remainder)


def _converted(tree: PyTree, dtypes: dict[str, str]) -> PyTree:
    def convert(leaf: Any) -> Any:
        changes = eqx.is_array(leaf) and str(leaf.dtype) in dtypes
        return leaf.astype(dtypes[str(leaf.dtype)]) if changes else leaf

    return jax.tree.map(convert, tree)
