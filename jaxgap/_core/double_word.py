"""Twice a float's digits, as the sum of two floats (Dekker, 1971).

Unlike float64 this works inside a caller's `jit` with x64 off, and on a TPU.
"""

from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgap._core.loops import is_transformed
from jaxgap._core.numerics import finite
from jaxgap._core.sweep import fold

Words = TypeVar("Words")


class DoubleWord(NamedTuple):
    """`high` is the nearest float, and `low` what that leaves out. None stands for zeros."""

    high: Float[Array, "..."]
    low: Float[Array, "..."] | None = None

    @property
    def remainder(self) -> Float[Array, "..."]:
        return jnp.zeros_like(self.high) if self.low is None else self.low

    def negated(self) -> "DoubleWord":
        return DoubleWord(-self.high, None if self.low is None else -self.low)

    def plus(self, other: "DoubleWord") -> "DoubleWord":
        """The sum of finite numbers, right even if they cancel (Joldes, Muller, Popescu, 2017)."""
        highs = two_sum(self.high, other.high)
        if self.low is None or other.low is None:
            return _ordered_sum(highs.high, highs.remainder + (self.remainder + other.remainder))
        lows = two_sum(self.low, other.low)
        total = _ordered_sum(highs.high, highs.remainder + lows.high)
        return _ordered_sum(total.high, total.remainder + lows.remainder)

    def minus(self, other: "DoubleWord") -> Float[Array, "..."]:
        """The difference as one float, right to its own last digits. It may be infinite."""
        lows = finite(self.remainder - other.remainder)
        return (self.high - other.high) + lows

    def where(self, condition: Bool[Array, "..."], otherwise: float) -> "DoubleWord":
        low = None if self.low is None else jnp.where(condition, self.low, 0)
        return DoubleWord(jnp.where(condition, self.high, otherwise), low)

    def total(self) -> "DoubleWord":
        """The sum over the last axis. It has no derivative."""

        def combine(first: list[Array], second: list[Array]) -> DoubleWord:
            return DoubleWord(*first).plus(DoubleWord(*second))

        return DoubleWord(*fold(combine, (0, 0), lambda *words: words, self.high, self.remainder))


def two_sum(first: Array, second: Array) -> DoubleWord:
    """The exact sum of two floats (Knuth)."""
    high = first + second
    part = high - first
    return DoubleWord(high, (first - (high - part)) + (second - part))


def kept_apart(words: Words) -> Words:
    """Where words are constants of a caller's `jit`, XLA would add them up before anything else."""
    return lax.optimization_barrier(words) if is_transformed() else words


def _ordered_sum(larger: Array, smaller: Array) -> DoubleWord:
    high = larger + smaller
    return DoubleWord(high, smaller - (high - larger))
