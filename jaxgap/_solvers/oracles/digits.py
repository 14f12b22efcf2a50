"""Sums of costs that a large common offset does not blur."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.numerics import bits, finite
from jaxgap._core.ties import win_ties


def quantum(size: Array, digits: int) -> Array:
    """The least power of two in units of which `size` has at most so many binary digits."""
    kind = jnp.finfo(size.dtype)
    power = bits(bits(size) >> kind.nmant << kind.nmant, "float")
    return jnp.maximum(power * 2.0 ** (1 - digits), kind.tiny)


def split(values: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """A coarse part whose sums along these axes are exact, and the rest, which has the slope."""
    held = lax.stop_gradient(finite(values))
    step = quantum(finite(jnp.abs(held).sum(axes, keepdims=True)), jnp.finfo(held.dtype).nmant)
    coarse = finite(jnp.trunc(held / step) * step)
    return coarse, values - coarse


def excess(
    costs: DoubleWord, observed: Array, best: Array, axes: tuple[int, ...], roundings: float = 0.5
) -> Float[Array, "*batch"]:
    """How much more `observed` costs than `best`: zero, with no slope, if that is only `roundings`.

    It is negative only if `observed` is clearly the cheaper.
    """
    surplus = observed - best
    costs = costs.where(jnp.isfinite(costs.high) | (surplus != 0), 0)
    terms, eps = surplus * costs.high, jnp.finfo(costs.high.dtype).eps
    coarse, fine = split(terms, axes)
    gap = coarse.sum(axes) + (fine if costs.low is None else fine + surplus * costs.low).sum(axes)
    # The costs were rounded before they came. The solver also rounds what both decisions pay.
    size = jnp.abs(terms).sum(axes)
    rounding = roundings * eps * size * (1 if costs.low is None else 8 * eps * terms.shape[-1])
    doubt = jnp.sqrt(eps) * (size + jnp.abs(best * costs.high).sum(axes))
    return win_ties(gap, jnp.where(gap < 0, doubt, rounding))
