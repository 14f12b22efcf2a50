"""The range of the losses, and the mass at its top, in one pass."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxgap._core.sweep import fold


class Extent(NamedTuple):
    """The least and greatest loss, the mass of the greatest and of the rest, and two more sums."""

    lowest: Float[Array, ""]
    top: Float[Array, ""]
    top_count: Float[Array, ""]
    top_mass: Float[Array, ""]
    other_mass: Float[Array, ""]
    mean: Float[Array, ""]
    mean_square: Float[Array, ""]


def extent(p: Float[Array, " n"], loss: Float[Array, " n"], *, massless_too: bool) -> Extent:
    """The range is that of the points with mass, or of all. It has no derivative."""

    def terms(p: Array, loss: Array) -> Extent:
        ends = [loss if massless_too else jnp.where(p > 0, loss, e) for e in (jnp.inf, -jnp.inf)]
        return Extent(*ends, jnp.ones_like(p), p, jnp.zeros_like(p), p * loss, p * loss * loss)

    def combine(first: Sequence[Array], second: Sequence[Array]) -> Extent:
        a, b = Extent(*first), Extent(*second)
        top = lax.max(a.top, b.top)

        def total(of_a: Array, of_b: Array, at_top: bool) -> Array:
            zero, compare = lax.full_like(top, 0), lax.eq if at_top else lax.ne
            kept_a = lax.select(compare(a.top, top), of_a, zero)
            return lax.add(kept_a, lax.select(compare(b.top, top), of_b, zero))

        return Extent(
            lax.min(a.lowest, b.lowest),
            top,
            total(a.top_count, b.top_count, True),
            total(a.top_mass, b.top_mass, True),
            a.other_mass + b.other_mass + total(a.top_mass, b.top_mass, False),
            a.mean + b.mean,
            a.mean_square + b.mean_square,
        )

    return Extent(*fold(combine, [jnp.inf, -jnp.inf, 0, 0, 0, 0, 0], terms, p, loss))
