"""Split a distribution at a quantile of the loss, without sorting."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxgap._ambiguity.base import Losses
from jaxgap._core.search import Bracket, End, float_below, search
from jaxgap._core.slopes import slope_only
from jaxgap._core.sweep import sweep


class Split(NamedTuple):
    """The quantile, and the share of each point's mass that lies in the upper part."""

    threshold: Float[Array, ""]
    upper: Float[Array, " n"]


class _Tail(NamedTuple):
    """The mass above an end, and how hard that end pulls the next guess."""

    mass: Float[Array, ""]
    pull: Float[Array, ""]


def split(p: Float[Array, " n"], losses: Losses, above: Array, below: Array) -> Split:
    """Cut so that the highest losses have mass `above` and the rest `below`, differentiably."""
    # The smaller part is the one that floats can weigh accurately, so count from its side.
    flipped = below < above
    sign = jnp.where(flipped, -1, 1).astype(p.dtype)
    loss, mass = sign * losses.values, jnp.where(flipped, below, above)
    ends = sign * losses.lowest, sign * losses.highest
    low, high, _ = _bracket(*lax.stop_gradient((p, loss, mass, *ends)))

    beyond, tied = loss > high.point, loss == high.point
    mass_beyond = high.found.mass + slope_only(jnp.where(beyond, p, 0).sum())
    mass_tied = low.found.mass - high.found.mass + slope_only(jnp.where(tied, p, 0).sum())
    threshold = (
        high.point + slope_only(jnp.where(tied, p * (loss - high.point), 0).sum()) / mass_tied
    )
    share = jnp.where(tied, (mass - mass_beyond) / mass_tied, beyond.astype(p.dtype))
    return Split(sign * threshold, jnp.where(flipped, 1 - share, share))


def _bracket(p: Array, loss: Array, mass: Array, *ends: Array) -> Bracket:
    """Its high end is the least loss that has at most `mass` above it."""

    def logit(above: Array) -> Array:
        # Tails are nearly straight on this scale, so interpolation lands close.
        margin = 0.5 / len(p)
        return jnp.log((above + margin) / (jnp.maximum(1 - above, 0) + margin))

    def tail(above: Array) -> _Tail:
        return _Tail(above, jnp.abs(logit(above) - logit(mass)))

    def probe(point: Array, bracket: Bracket) -> tuple[End, Array]:
        def terms(p: Array, loss: Array) -> tuple[Array, Array, Array]:
            beyond = loss > point
            nearest = jnp.where(beyond, loss, jnp.inf), jnp.where(beyond, -jnp.inf, loss)
            return jnp.where(beyond, p, 0), *nearest

        above, next_up, next_down = sweep("sum min max", terms, p, loss)
        # Nothing changes until the next loss on the root's side, so the end moves up to it.
        point = jnp.where(above > mass, float_below(next_up), next_down)
        return End(point, tail(above)), above > mass

    def propose(bracket: Bracket) -> tuple[Array, Array]:
        low, high, _ = bracket
        share = low.found.pull / (low.found.pull + high.found.pull)
        return low.point + share * (high.point - low.point), jnp.asarray(False)

    low = End(float_below(jnp.minimum(*ends)), tail(jnp.ones_like(mass)))
    return search(probe, propose, Bracket(low, End(jnp.maximum(*ends), tail(jnp.zeros_like(mass)))))
