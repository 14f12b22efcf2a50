"""How far the estimate would move if one cell or cluster were left out.

A fit leans towards its heaviest cells, so their residuals understate the noise, and the plain
sandwich is too small. These moves are one Newton step each, and their outer products sum to the
variance known as HC3 or CR3 (MacKinnon and White, 1985; MacKinnon, Nielsen and Webb, 2023).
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


def cell_factors(features: AbstractFeatures, curvatures: Cells, inverse: Array) -> Cells:
    """One over one less each cell's leverage, that of the effects included."""
    odds = jax.vmap(type(features.layout).leverage_odds)(features.layout, curvatures)
    factors = sum(odds, jnp.ones_like(curvatures))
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
    return factors
