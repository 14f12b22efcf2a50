"""Arithmetic that stays finite and keeps its digits."""

from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, DTypeLike, Float, Int

_WRITTEN_OUT = 8


def finite(values: Array) -> Array:
    """Zero in place of infinities and NaN, in a form that the GPU kernel can take too."""
    return jnp.where(jnp.abs(values) < np.inf, values, values.dtype.type(0))


def divide(top: Array, bottom: Array) -> Array:
    """`top / bottom`, and zero where `bottom` is, with a finite gradient."""
    return jnp.where(bottom != 0, top / jnp.where(bottom != 0, bottom, 1), 0)


def log_mass(mass: Array) -> Array:
    """The logarithm, and zero where there is no mass."""
    return jnp.log(jnp.where(mass > 0, mass, 1))


def highest(values: Array) -> Array:
    """The maximum, and infinity if any is NaN, which `max` passes over on jax 0.10."""
    return jnp.where(jnp.isnan(values), np.inf, values).max()


def at_full_precision(multiply: Callable[..., Array], *operands: Array) -> Array:
    """`multiply(*operands, precision=...)`, which an accelerator would round to ten bits.

    A CPU never does, and multiplies a matrix by a vector five times slower if asked not to.
    """
    plain, precise = (partial(multiply, precision=precision) for precision in (None, "highest"))
    return lax.platform_dependent(*operands, cpu=plain, default=precise)


def product(left: Array, right: Array) -> Array:
    if min(left.ndim, right.ndim) > 1 and 1 not in (left.shape[-2], right.shape[-1]):
        return jnp.matmul(left, right, precision="highest")
    return _thin_product(left, right)


_thin_product = jax.jit(partial(at_full_precision, jnp.matmul), inline=True)


def contract(subscripts: str, *operands: Array) -> Array:
    """`einsum` at full precision."""
    # XLA's CPU back end would fuse the product with its neighbours, and run three times slower.
    operands = lax.optimization_barrier(operands)
    return lax.optimization_barrier(at_full_precision(partial(jnp.einsum, subscripts), *operands))


def thin_sum(terms: Array) -> Array:
    """Over the last axis. Written out, a short sum fuses with its neighbours and is far quicker."""
    if not 0 < terms.shape[-1] <= _WRITTEN_OUT:
        return terms.sum(-1)
    return reduce(jnp.add, jnp.unstack(terms, axis=-1))


def reciprocal(values: Array) -> Array:
    """One over each value, and zero for zero."""
    return divide(jnp.ones_like(values), values)


def power_of_two(sizes: Array) -> Array:
    """A scale near each size, or 1 for zero, by which multiplying is exact."""
    return jnp.ldexp(jnp.ones_like(sizes), jnp.frexp(sizes)[1])


def symmetric(triangle: Float[Array, " p"]) -> Float[Array, "d d"]:
    """The symmetric matrix with this upper triangle."""
    size = int(np.sqrt(2 * len(triangle)))
    position = np.zeros((size, size), int)
    position[np.triu_indices(size)] = np.arange(len(triangle))
    return triangle[np.maximum(position, position.T)]


def least_precise(dtype: DTypeLike) -> float:
    """Below this size, the difference of two numbers may underflow to zero."""
    return float(jnp.finfo(dtype).tiny / jnp.finfo(dtype).eps)


def bits(x: Array, kind: str = "int") -> Array:
    """The same bits as an `"int"`, `"uint"` or `"float"` of the same width."""
    return lax.bitcast_convert_type(x, f"{kind}{8 * x.dtype.itemsize}")


def rank(x: Float[Array, "..."]) -> Int[Array, "..."]:
    """Number the floats in order, with both zeros at 0 and NaN beyond the infinities."""
    return _reflect_negatives(bits(x))


def unrank(ranks: Int[Array, "..."]) -> Float[Array, "..."]:
    return bits(_reflect_negatives(ranks), "float")


def _reflect_negatives(integers: Array) -> Array:
    return jnp.where(integers < 0, jnp.iinfo(integers.dtype).min - integers, integers)
