"""Losses and weights that keep their digits on the way to the working precision."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from jaxgap._core.double_word import kept_apart, two_sum
from jaxgap._core.inputs import USE_FLOAT64, as_double_word, as_floats, as_numbers
from jaxgap._core.numerics import finite, least_precise
from jaxgap._core.slopes import slope_only
from jaxgap._core.status import Check, Status
from jaxgap._core.sweep import stored, sweep

# Weights whose largest is within this factor of one are stored as they were given.
_ORDINARY_WEIGHT = 2.0**64
# The bits of a 64-bit integer that float64 has no room for.
_SPARE_BITS = 11

_BAD_LOSS = (
    "`loss` must be finite wherever the set can put mass, but holds NaN or infinity there, or "
    "numbers that overflow {dtype}."
)


class Losses(NamedTuple):
    """One problem's `values = lift * (loss - centre)`, and their range where mass can go."""

    values: Float[Array, "..."]
    lowest: Float[Array, ""]
    highest: Float[Array, ""]
    centre: Float[Array, ""]
    lift: Float[Array, ""]


def as_words(name: str, values: ArrayLike, ndim: int) -> tuple[Array, ...]:
    """Floats, followed by what rounding left out of them, if it can have: they sum to `values`.

    Each problem has the last `ndim` axes.

    Raises:
        ValueError: If all of a problem's numbers are so small that rounding loses some.
    """
    numbers = as_numbers(name, values)
    integers = jnp.issubdtype(numbers.dtype, jnp.integer)
    dtype = jax.dtypes.canonicalize_dtype(float)
    if numbers.dtype.itemsize < dtype.itemsize + (not integers):
        return (as_floats(name, numbers),)
    if isinstance(numbers, jax.Array):
        words = as_double_word(name, numbers)
        return words.high, words.remainder
    words = _split(numbers, dtype)
    if not integers:
        _check_underflow(name, numbers, words[0], ndim)
    return kept_apart(words)  # pyright: ignore[reportReturnType]


def _split(numbers: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, ...]:
    """Three floats hold any 64-bit number exactly."""
    with np.errstate(over="ignore", invalid="ignore"):
        first = numbers.astype(dtype)
        if numbers.dtype.kind == "f":
            rest = numbers - first
        else:
            coarse = numbers >> _SPARE_BITS << _SPARE_BITS
            rest = (coarse.astype(float) - first) + (numbers - coarse)
        second = rest.astype(dtype)
        return first, second, (rest - second).astype(dtype)


def _check_underflow(name: str, numbers: np.ndarray, rounded: np.ndarray, ndim: int) -> None:
    lost = (np.abs(rounded) < np.finfo(rounded.dtype).tiny) & (numbers != 0)
    if numbers.ndim < ndim or not lost.any():
        return
    axes = tuple(range(-ndim, 0))
    largest = np.abs(numbers).max(axes, where=np.isfinite(numbers), initial=0)
    if (blurred := lost.any(axes) & (largest < least_precise(rounded.dtype))).any():
        raise ValueError(
            f"`{name}` has no number above {largest[blurred][0]:.3g}, so {rounded.dtype} would "
            f"lose their differences. Give them in a smaller unit, or {USE_FLOAT64}"
        )


def as_weights(name: str, values: ArrayLike, ndim: int = 1) -> Float[Array, "..."]:
    """Floats in proportion to each problem's weights. None of them rounds to zero or infinity."""
    numbers, dtype = as_numbers(name, values), jax.dtypes.canonicalize_dtype(float)
    if isinstance(numbers, np.ndarray) and numbers.dtype.kind == "f" and numbers.ndim >= ndim:
        dtype = dtype if numbers.itemsize > 4 else np.dtype("float32")
        largest = numbers.max(tuple(range(-ndim, 0)), keepdims=True, initial=0).astype(float)
        extreme = (largest > _ORDINARY_WEIGHT) | (largest < 1 / _ORDINARY_WEIGHT)
        if extreme.any():
            numbers = np.ldexp(numbers, np.where(extreme, -np.frexp(largest)[1], 0))
        return positive_floats(name, numbers, dtype)
    return as_floats(name, numbers)


def positive_floats(name: str, values: ArrayLike, dtype: np.dtype | None = None) -> Array:
    """`as_floats`, with the least float in place of any positive number that would underflow."""
    numbers = as_numbers(name, values)
    if isinstance(numbers, np.ndarray) and numbers.dtype.kind == "f":
        tiny = np.finfo(dtype or jax.dtypes.canonicalize_dtype(float)).tiny
        if numbers.min(initial=1) < tiny:
            numbers = np.where((numbers > 0) & (numbers < tiny), tiny, numbers)
    return as_floats(name, numbers)


def normalised(name: str, weights: Array, dtype: np.dtype) -> tuple[Array, Check]:
    """Weights that sum to one. A share too small for `dtype` becomes its least float."""
    weights = weights.astype(jnp.promote_types(weights.dtype, dtype))
    total, least = sweep("sum min", lambda weights: (weights, weights), weights.ravel())
    # The compiler divides by way of the reciprocal, which must not underflow.
    valid = (least >= 0) & (total > 0) & (total < 1 / jnp.finfo(total.dtype).tiny)
    weights = jnp.where(valid, weights, 1)
    total = jnp.where(valid, total, weights.size) + slope_only(weights.sum())
    shares, tiny = (weights / total).astype(dtype), jnp.finfo(dtype).tiny
    message = (
        f"`{name}` must hold non-negative weights or counts, whose sum is finite and not zero."
    )
    shares = jnp.where((weights > 0) & (shares < tiny), tiny + slope_only(shares), shares)
    return shares, Check(~valid, Status.INVALID_INPUT, message)


def centred(
    loss: Array, remainders: tuple[Array, ...], reachable: Bool[Array, "..."] | bool
) -> tuple[Losses, Check]:
    """Move the losses towards zero, but not past it, which would round the small ones away."""
    info = jnp.finfo(loss.dtype)
    seen, offset = lax.stop_gradient(loss), jnp.zeros((), loss.dtype)
    if remainders:
        seen, offset = _less_offset(seen, remainders, reachable)
    seen = stored(jnp.where(jnp.isfinite(seen), seen, jnp.inf))
    lowest, highest = _extremes(seen, reachable)
    valid = highest < jnp.inf
    lowest, highest = (jnp.where(valid & (lowest <= highest), end, 0) for end in (lowest, highest))
    centre = jnp.clip(0, lowest, highest)
    # A factor leaves the distribution alone, and keeps extreme losses and their duals in range.
    size = jnp.maximum(-lowest, highest)
    small, large = size < 2.0 ** (info.minexp // 3), size > info.max * info.eps
    lift = jnp.where(small & (lowest < highest), 2.0 ** (info.maxexp // 2), 1)
    lift = jnp.where(large, info.eps, lift).astype(loss.dtype)

    def moved(values: Array) -> Array:
        # Scaled first, which is exact, so that the difference neither underflows nor overflows.
        return values * lift - centre * lift

    # A loss out of reach still gives the slope in its point's weight, unless it is clearly padding.
    kept = valid & (reachable | (jnp.abs(moved(seen)) < info.max * info.eps))
    values = jnp.where(kept, moved(seen), 0) + slope_only(jnp.where(valid, loss, 0) * lift)
    losses = Losses(values, moved(lowest), moved(highest), offset + centre, lift)
    return losses, Check(~valid, Status.INVALID_INPUT, _BAD_LOSS.format(dtype=loss.dtype))


def _less_offset(
    rounded: Array, remainders: tuple[Array, ...], reachable: Array | bool
) -> tuple[Array, Array]:
    """The exact losses less an offset, and that offset. They are rounded only after it is gone."""
    first, *others = remainders
    coarse = _nearest_zero(rounded, reachable)
    near = two_sum(rounded - coarse, first)
    fine = _nearest_zero(near.high, reachable)
    return (near.high - fine) + sum(others, near.remainder), coarse + fine


def _nearest_zero(values: Array, reachable: Array | bool) -> Float[Array, ""]:
    return finite(jnp.clip(0, *_extremes(values, reachable)))


def _extremes(values: Array, reachable: Array | bool) -> tuple[Array, Array]:
    def terms(values: Array, reachable: Array | bool = True) -> tuple[Array, Array]:
        return jnp.where(reachable, values, jnp.inf), jnp.where(reachable, values, -jnp.inf)

    mask = () if reachable is True else (jnp.broadcast_to(reachable, values.shape).ravel(),)
    lowest, highest = sweep("min max", terms, values.ravel(), *mask)
    return lowest, highest
