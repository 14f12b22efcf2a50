"""How the worst case for any phi moves with the problem, by the implicit function theorem.

A ratio at a bound, a wall or a kink stays put, and one where phi is curved follows its score. On a
straight piece it is the other way round: the score stays put and the ratio takes up the slack. The
two constraints can feed two such losses. Those two, or else the two softest points, are unknowns
beside the tilt, which also keeps the system well conditioned where phi is only nearly straight.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgap._ambiguity.duality import held
from jaxgap._ambiguity.given_phi import GivenPhi
from jaxgap._ambiguity.phi_search import is_inside
from jaxgap._ambiguity.smooth import Optimum, Tilt, scores
from jaxgap._core.slopes import slope_only


def follow(
    phi: GivenPhi,
    p: Float[Array, " n"],
    loss: Float[Array, " n"],
    radius: Float[Array, ""],
    tilt: Tilt,
    found: Float[Array, " n"],
    priced: Bool[Array, ""],
    known: Bool[Array, ""],
) -> Optimum:
    """The ratios that the search `found`, and their duals, with derivatives.

    The radius is `priced` if it binds. A `known` optimum does not move.
    """
    level = tilt.pivot - jnp.where(known, 0, tilt.offset / jnp.where(known, 1, tilt.steepness))
    # A radius that does not bind has no price, so phi is as good as flat between its walls.
    tilt = Tilt(
        jnp.where(priced, tilt.steepness, 1),
        jnp.where(priced, tilt.pivot, level),
        jnp.where(priced, tilt.offset, 0),
    )
    curved, groups = _roles(*held((phi, p, loss, found, priced, known)))
    present, free, eps = groups.any(axis=1), curved | groups.any(axis=0), jnp.finfo(p.dtype).eps
    # A group's unknown is the mass that it gains, and its equation the mean over that mass.
    group_mass = jnp.where(present, jnp.sum(groups * lax.stop_gradient(p), axis=1), 1)
    spread = groups / group_mass[:, None]

    def slopes(ratio: Array, free: Array) -> Array:
        return jnp.where(priced, jax.vmap(phi.slope)(jnp.where(free, ratio, 1)), 0)

    def ratios(change: Array) -> Array:
        def mismatch(ratio: Array) -> Array:
            return jnp.where(curved, slopes(ratio, curved) - score, ratio - found)

        score = scores(loss, tilt, change[0], change[1])
        following = lax.custom_root(mismatch, found, lambda _, root: root, _solve_diagonal)
        return following + change[2] * spread[0] + change[3] * spread[1]

    def excess(change: Array) -> Array:
        ratio = ratios(change)
        spent = jnp.sum(p * jnp.where(p > 0, jax.vmap(phi.accurate)(ratio), 0))
        mismatch = slopes(ratio, free) - scores(loss, tilt, change[0], change[1])
        # Near 1 a ratio has rounded away phi's slope, which its score still has.
        rounded = lax.stop_gradient(jnp.where(free & (abs(found - 1) < eps**0.5), p * mismatch, 0))
        spent -= jnp.sum(rounded * slope_only(ratio))
        means = jnp.sum(jnp.where(groups, spread * lax.stop_gradient(p) * mismatch, 0), axis=1)
        misses = jnp.stack([spent - radius, jnp.sum(p * ratio) - 1, *means])
        # With fewer than two losses free to move the value has a kink, and the tilt is left alone.
        return jnp.where(jnp.stack([priced & present[1], present[0], *present]), misses, change)

    none = jnp.zeros_like(tilt.offset).repeat(4)  # Inside `shard_map` it varies as the tilt does.
    change = lax.custom_root(excess, none, lambda _, root: root, _solve_dense)
    price = 1 / (tilt.steepness * (1 + change[0]))
    level = tilt.pivot - price * (tilt.offset + change[1])
    return Optimum(found + slope_only(ratios(change)), jnp.where(priced, price, 0), level)


def _roles(
    phi: GivenPhi, p: Array, loss: Array, ratio: Array, priced: Array, known: Array
) -> tuple[Bool[Array, " n"], Bool[Array, "2 n"]]:
    """The points that follow their scores, and the two groups whose ratios are unknowns."""
    inside = is_inside(p, ratio) & ~known
    ratio = jnp.where(inside, ratio, 1)
    free = inside & jax.vmap(phi.is_smooth)(ratio)
    curvature = jnp.where(priced, jax.vmap(phi.curvature)(ratio), 0)
    straight, groups = ~(curvature > 0), []
    softness = jnp.where(free & (p > 0), jnp.where(straight, jnp.inf, p / curvature), -1)
    for _ in range(2):
        softest = softness.argmax()
        tied = (softness >= 0) & (loss == loss[softest])
        groups.append(tied & (straight | (jnp.arange(len(p)) == softest)))
        softness = jnp.where(tied, -1, softness)
    return free & ~straight & ~groups[0] & ~groups[1], jnp.stack([groups[0], groups[1] & priced])


def _solve_diagonal(linear: Callable[[Array], Array], target: Array) -> Array:
    return target / linear(jnp.ones_like(target))


def _solve_dense(linear: Callable[[Array], Array], target: Array) -> Array:
    return jnp.linalg.solve(jax.jacfwd(linear)(jnp.zeros_like(target)), target)
