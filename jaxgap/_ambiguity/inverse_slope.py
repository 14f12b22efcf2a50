"""The point at which a convex function has a given slope, from the function alone."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxgap._ambiguity.given_phi import GivenPhi
from jaxgap._core.loops import while_loop
from jaxgap._core.numerics import finite
from jaxgap._core.search import Bracket, End, search

_MOST_POWER_STEPS = 8
# A step may go this near to a pole of the power, and one that bends less than this is not bent.
_NEAREST_POLE, _LEAST_BEND = -0.999999, 1e-10


def invert_slope(
    phi: GivenPhi,
    score: Float[Array, " n"],
    ceiling: Float[Array, " n"],
) -> tuple[Float[Array, " n"], Bool[Array, " n"]]:
    """The ratios from 0 to `ceiling` at which `phi` has the slopes `score`.

    Also which of them needed no bisection, as those at a wall or a kink away from 1 do.
    """
    info, rounding = jnp.finfo(score.dtype), jnp.abs(phi.tangent)
    # An infinite score would be within rounding of any slope.
    score = jnp.clip(score, -info.max / 2, info.max / 2)
    # Below this floor a ratio counts as zero.
    floor = jnp.asarray(4 * info.tiny, score.dtype)

    def is_below(ratio: Array, score: Array) -> Bool[Array, ""]:
        value, slope = jax.value_and_grad(phi)(ratio)
        return jnp.where(jnp.isfinite(value) & ~jnp.isnan(slope), slope <= score, ratio < 1)

    def power_step(ratio: Array, score: Array) -> tuple[Array, Bool[Array, ""]]:
        """Newton's step, bent as if the slope were a power of the ratio, as it often is."""
        value, slope = jax.value_and_grad(phi)(ratio)
        curvature, bend = jax.value_and_grad(jax.grad(jax.grad(phi)))(ratio)
        rate, power = ratio * curvature, finite(1 + ratio * bend / curvature)
        newton = (score - slope) / rate
        bent = jnp.maximum(power * newton, _NEAREST_POLE)
        factor = jnp.exp(jnp.where(jnp.abs(bent) > _LEAST_BEND, jnp.log1p(bent) / power, newton))
        curved = jnp.isfinite(value) & (rate > 0) & (rate < jnp.inf)
        close = jnp.abs(score - slope) <= 16 * info.eps * (jnp.abs(score) + rate + rounding)
        return jnp.where(curved, ratio * factor, jnp.nan), curved & close

    def improve(state: tuple) -> tuple:
        ratio, found, count = state
        following, close = jax.vmap(power_step)(ratio, score)
        following = jnp.where(found, ratio, jnp.clip(following, floor, ceiling))
        return following, found | close, count + 1

    def bisect(ratio: Array, found: Array, score: Array, ceiling: Array) -> Array:
        ends = search(
            lambda ratio, _: (End(ratio), is_below(ratio, score)),
            lambda _: (jnp.full_like(score, jnp.nan), found),
            Bracket(End(floor), End(ceiling)),
        )
        # Beside a wall or a kink, the end nearer to 1 is on its cheap side.
        low, high = ends.low.point, ends.high.point
        return jnp.where(found, ratio, jnp.where(high <= 1, high, low))

    # No step would find the ends, or a kink at 1.
    under, over = (jnp.asarray(1 + side * info.eps, score.dtype) for side in (-1, 1))
    empty, full = ~is_below(floor, score), jax.vmap(is_below)(ceiling, score)
    rises, falls = is_below(over, score), ~is_below(under, score)
    first = jnp.where(rises, over, jnp.where(falls, under, 1))
    first = jnp.where(empty, floor, jnp.where(full, ceiling, first))
    ratio, found, _ = while_loop(
        lambda state: jnp.any(~state[1] & (state[0] > 0)) & (state[2] < _MOST_POWER_STEPS),
        improve,
        (first, empty | full | ~(rises | falls), 0),
    )
    ratio = jax.vmap(bisect)(ratio, found, score, ceiling)
    return jnp.where(ratio > floor, ratio, jnp.where(phi.at_zero == jnp.inf, floor, 0)), found
