"""The correction of a sandwich for leverage.

A fit leans towards its heaviest cells, so their residuals understate the noise, and the plain
sandwich is too small. The jackknife sums the squares of how far one Newton step moves the estimate
when a cell or cluster is left out (MacKinnon and White, 1985: HC3). This is nearly that.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxgap._core.numerics import product
from jaxgap._fit.features import AbstractFeatures
from jaxgap._fit.likelihood import Cells
from jaxgap._solvers.layouts.base import AbstractLayout

# For the features' leverage h, 1 / (1 - h) is summed as a series up to this power. So it stays
# finite for a cell or cluster that has a feature to itself, whose residual is only rounding.
_HIGHEST_POWER = 4
# For the effects' leverage it is raised to this power. Among twenty countries, 95% intervals cover
# as little as 91% at HC2's power of 1/2, and as much as 99% at the jackknife's power of 1.
_EFFECTS_POWER = 0.75


def cell_factors(features: AbstractFeatures, curvatures: Cells, inverse: Array) -> Cells:
    """What each cell's residual is multiplied by."""
    odds = jax.vmap(type(features.layout).leverage_odds)(features.layout, curvatures)
    factors = sum(odds, jnp.ones_like(curvatures)) ** _EFFECTS_POWER
    leverage = jnp.minimum(factors * curvatures * features.quadratic(inverse), 1)
    return factors * sum(leverage**power for power in range(_HIGHEST_POWER + 1))


def cluster_sums(
    table: Float[Array, "cells p"], weights: Array, labels: Int32[Array, "g *cells"]
) -> Float[Array, "clusters p"]:
    return jax.ops.segment_sum(weights.reshape(-1, 1) * table, labels.ravel(), labels.size)


def cluster_moves(
    features: AbstractFeatures,
    table: Float[Array, "cells p"],
    slopes: Cells,
    curvatures: Cells,
    inverse: Array,
    labels: Int32[Array, "g *cells"],
) -> Float[Array, "clusters p"]:
    """For each cluster. `table` holds the `features`."""
    factors = jax.vmap(_effect_factors)(features.layout, curvatures, labels)

    def refine(_: int, moves: Array) -> Array:
        fitted = jnp.sum(table * moves[labels.ravel()], axis=1).reshape(slopes.shape)
        return product(
            cluster_sums(table, factors * (slopes + curvatures * fitted), labels), inverse
        )

    return lax.fori_loop(0, _HIGHEST_POWER + 1, refine, jnp.zeros_like(table))


def _effect_factors(layout: AbstractLayout, weights: Cells, clusters: Array) -> Cells:
    """A label that lies within one cluster leaves along with it, and adds no leverage."""
    factors = jnp.ones_like(weights)
    for effect, odds in enumerate(layout.leverage_odds(weights)):
        some = layout.spread(
            effect, layout.reduce("max", effect, jnp.where(weights > 0, clusters, -1))
        )
        is_shared = layout.reduce("sum", effect, jnp.where(clusters == some, 0, weights)) > 0
        factors += jnp.where(layout.spread(effect, is_shared), odds, 0)
    return factors**_EFFECTS_POWER
