"""Balance the two sides' weights, and judge how much of each is only rounding."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.numerics import divide

# How many of its own roundings a margin may be missed by, where the weights do not balance exactly.
_MARGIN_ROUNDINGS = 8
# A rounding of weights in double words, in squares of one word's. Flows gather that much error.
_DOUBLE_WORD_ROUNDINGS = 64


def word_rounding(a: DoubleWord, b: DoubleWord) -> float:
    return float(max(np.finfo(side.high.dtype).eps for side in (a, b)))


def weight_rounding(a: DoubleWord, b: DoubleWord) -> float:
    """The share by which rounding may have changed these weights."""
    eps = word_rounding(a, b)
    return eps if a.low is None or b.low is None else _DOUBLE_WORD_ROUNDINGS * eps**2


def balanced(
    a: DoubleWord, b: DoubleWord, rounding: float, eps: float
) -> tuple[DoubleWord, DoubleWord, Float[Array, " 2"]]:
    """Weights with equal sums, and the share that each may leave unmoved: at first, and at most."""
    supply, demand = a.total(), b.total()
    excess = divide(supply.minus(demand), demand.high)
    # Counts that balance exactly have not been rounded, and get an exact plan.
    counts = _are_counts(a, eps) & _are_counts(b, eps) & (excess == 0)
    # They may have been rounded and then widened, if they fit one word or their sums differ.
    is_narrow = (a.remainder == 0).all() & (b.remainder == 0).all()
    first, most = rounding + eps * abs(excess), jnp.where(is_narrow, eps, abs(excess).clip(max=eps))
    shares = _MARGIN_ROUNDINGS * jnp.stack([first, jnp.maximum(first, most)])
    sides = DoubleWord(a.high, a.remainder), b.plus(DoubleWord(b.high * excess))
    return *sides, jnp.where(counts, 0, shares)


def _are_counts(weights: DoubleWord, eps: float) -> Bool[Array, ""]:
    """Whether the weights are whole, and small enough for their type to tell."""
    largest = 1 / eps if weights.low is None else eps**-1.5
    whole = (weights.high == jnp.round(weights.high)) & (weights.remainder % 1 == 0)
    has_room = (weights.low is not None) & (weights.high.sum() <= eps**-2)
    return whole.all() & (has_room | (weights.high <= 2 * largest).all())
