"""The range of the losses, and the mass at its top, in one pass."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxgap._core.sweep import fold


class Extent(NamedTuple):
    """The least and greatest loss, the mass of the greatest and of the rest, and two moments.

    `faint_top` is the greatest loss whose weight is the least float.
    """

    lowest: Float[Array, ""]
    top: Float[Array, ""]
    top_count: Float[Array, ""]
    top_mass: Float[Array, ""]
    other_mass: Float[Array, ""]
    mean: Float[Array, ""]
    mean_square: Float[Array, ""]
    faint_top: Float[Array, ""]


def extent(p: Float[Array, " n"], loss: Float[Array, " n"], *, massless_too: bool) -> Extent:
    """The range is that of the points with mass, or of all. It has no derivative."""

    def terms(p: Array, loss: Array) -> Sequence[Array]:
        ends = [loss if massless_too else jnp.where(p > 0, loss, e) for e in (jnp.inf, -jnp.inf)]
        faint = jnp.where(p == jnp.finfo(p.dtype).tiny, loss, -jnp.inf)
        masses = jnp.ones_like(p), p, jnp.zeros_like(p)
        return *ends, *masses, p * loss, p * loss * loss, faint

    def combine(first: Sequence[Array], second: Sequence[Array]) -> Extent:
        a, b = Extent(*first), Extent(*second)
        a_top, b_top, zero = a.top >= b.top, b.top >= a.top, lax.full_like(a.top, 0)

        def at_top(of_a: Array, of_b: Array) -> Array:
            return lax.select(a_top, of_a, zero) + lax.select(b_top, of_b, zero)

        beaten = lax.select(a_top, lax.select(b_top, zero, b.top_mass), a.top_mass)
        # Selects, since `min` and `max` spend time on NaN, which cannot be here.
        return Extent(
            lax.select(a.lowest < b.lowest, a.lowest, b.lowest),
            lax.select(a_top, a.top, b.top),
            at_top(a.top_count, b.top_count),
            at_top(a.top_mass, b.top_mass),
            a.other_mass + (b.other_mass + beaten),
            a.mean + b.mean,
            a.mean_square + b.mean_square,
            lax.select(a.faint_top > b.faint_top, a.faint_top, b.faint_top),
        )

    return Extent(*fold(combine, [jnp.inf, -jnp.inf, 0, 0, 0, 0, 0, -jnp.inf], terms, p, loss))
