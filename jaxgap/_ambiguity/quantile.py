"""Split a distribution at a quantile of the loss, without sorting."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgap._core.search import Bracket, End, float_below, search
from jaxgap._core.slopes import slope_only
from jaxgap._core.sweep import sweep


class Split(NamedTuple):
    """The quantile, and the share of each point's mass that lies in the upper part.

    It is `certified` if the masses on either side show that the threshold is the quantile.
    """

    threshold: Float[Array, ""]
    upper: Float[Array, " n"]
    certified: Bool[Array, ""]


def split(
    p: Float[Array, " n"],
    loss: Float[Array, " n"],
    ends: tuple[Array, Array],
    above: Array,
    below: Array,
) -> Split:
    """Cut so that the highest losses have mass `above` and the rest `below`, differentiably.

    The losses that have mass lie between the two `ends`.
    """
    # The smaller part is the one that floats can weigh accurately, so count from its side.
    flipped = below < above
    sign = jnp.where(flipped, -1, 1).astype(p.dtype)
    loss, mass = sign * loss, jnp.where(flipped, below, above)
    low, high, _ = _bracket(*lax.stop_gradient((p, loss, mass, sign * ends[0], sign * ends[1])))

    beyond, tied = loss > high.point, loss == high.point
    share = lax.stop_gradient((mass - high.found) / (low.found - high.found))
    # A difference of two tails fills the mass well, but is too rough a divisor for the slopes.
    weights = jnp.where(tied, p, 0)
    weight = weights.sum()
    threshold = high.point + slope_only(jnp.sum(weights / weight * (loss - high.point)))
    left = share * lax.stop_gradient(weight) + slope_only(mass - jnp.where(beyond, p, 0).sum())
    upper = jnp.where(tied, share + slope_only(left / weight), beyond.astype(p.dtype))
    certified = (float_below(high.point) <= low.point) & (share >= 0) & (share <= 1)
    return Split(sign * threshold, jnp.where(flipped, 1 - upper, upper), certified)


def _bracket(p: Array, loss: Array, mass: Array, *ends: Array) -> Bracket:
    """Its high end is the least loss that has at most `mass` above it. Ends find their tails."""

    def logit(above: Array) -> Array:
        # Tails are nearly straight on this scale, so interpolation lands close.
        margin = 0.5 / len(p)
        return jnp.log((above + margin) / (jnp.maximum(1 - above, 0) + margin))

    def probe(point: Array, bracket: Bracket) -> tuple[End, Array]:
        def terms(p: Array, loss: Array) -> tuple[Array, Array, Array]:
            beyond = loss > point
            nearest = jnp.where(beyond, loss, jnp.inf), jnp.where(beyond, -jnp.inf, loss)
            return jnp.where(beyond, p, 0), *nearest

        above, next_up, next_down = sweep("sum min max", terms, p, loss)
        # Nothing changes until the next loss on the root's side, so the end moves up to it.
        point = jnp.where(above > mass, float_below(next_up), next_down)
        return End(point, above), above > mass

    def propose(bracket: Bracket) -> tuple[Array, Array]:
        low, high, _ = bracket
        low_pull, high_pull = jnp.abs(logit(jnp.stack([low.found, high.found])) - logit(mass))
        share = low_pull / (low_pull + high_pull)
        return low.point + share * (high.point - low.point), jnp.asarray(False)

    low = End(float_below(jnp.minimum(*ends)), jnp.ones_like(mass))
    return search(probe, propose, Bracket(low, End(jnp.maximum(*ends), jnp.zeros_like(mass))))
