"""The correction of a sandwich for leverage.

A fit leans towards its heaviest cells, so their residuals understate the noise, and the plain
sandwich is too small. The jackknife sums the squares of how far one Newton step moves the estimate
when a cell or cluster is left out (MacKinnon and White, 1985: HC3). This is nearly that.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from jaxgap._core.numerics import divide, product, reciprocal
from jaxgap._fit.features import AbstractFeatures
from jaxgap._fit.likelihood import Cells, label_places
from jaxgap._solvers.layouts.base import AbstractLayout

# For the features' leverage h, 1 / (1 - h) is summed as a series up to this power. So it stays
# finite for a cell or cluster that has a feature to itself, whose residual is only rounding.
_HIGHEST_POWER = 4
# For the effects' leverage it is raised to this power. Among twenty countries, 95% intervals cover
# as little as 91% at HC2's power of 1/2, and as much as 99% at the jackknife's power of 1.
_EFFECTS_POWER = 0.75
# A label with under this share of its precision elsewhere leaves along with the cell or cluster.
_NESTED = 1e-4


def corrected_slopes(
    features: AbstractFeatures, slopes: Cells, curvatures: Cells, inverse: Array
) -> Cells:
    """Each cell's residual, as if it had been left out."""
    unshrunk = _without_effects_leverage(features, curvatures, lambda _, values: values)
    leverage = jnp.minimum(unshrunk(curvatures) * features.quadratic(inverse), 1)
    return unshrunk(slopes) * sum(leverage**power for power in range(_HIGHEST_POWER + 1))


def cluster_moves(
    features: AbstractFeatures,
    table: Float[Array, "cells p"],
    slopes: Cells,
    curvatures: Cells,
    inverse: Array,
    clusters: Int32[Array, "g *cells"],
) -> Float[Array, "clusters p"]:
    """How far the estimate moves if each cluster is left out. `table` holds the `features`."""
    groups = [crossed(labels, clusters) for labels in label_places(features.layout, clusters.shape)]

    def together(effect: int, values: Cells) -> Cells:
        return jax.ops.segment_sum(values.ravel(), groups[effect].ravel(), values.size)[
            groups[effect]
        ]

    unshrunk = _without_effects_leverage(features, curvatures, together)

    def refine(_: int, moves: Array) -> Array:
        fitted = jnp.sum(table * moves[clusters.ravel()], axis=1).reshape(slopes.shape)
        return product(
            cluster_sums(table, unshrunk(slopes + curvatures * fitted), clusters), inverse
        )

    return lax.fori_loop(0, _HIGHEST_POWER + 1, refine, jnp.zeros_like(table))


def _without_effects_leverage(
    features: AbstractFeatures, weights: Cells, together: Callable[[int, Cells], Cells]
) -> Callable[[Cells], Cells]:
    """What residuals become if the effects are fitted without them.

    `together` sums over the cells that share a label of an effect, and are left out at once.
    """

    def of_market(layout: AbstractLayout, weights: Cells) -> list[tuple[Cells, Cells]]:
        told = enumerate(layout.precisions(weights))
        return [(own, layout.spread(k, layout.reduce("sum", k, own))) for k, own in told]

    variances = []
    for effect, (own, total) in enumerate(jax.vmap(of_market)(features.layout, weights)):
        elsewhere = total - together(effect, own)
        variances.append(reciprocal(jnp.where(elsewhere > _NESTED * total, elsewhere, 0)))

    def shift(values: Cells) -> Cells:
        return sum((own * together(k, values) for k, own in enumerate(variances)), 0 * values)

    odds = shift(weights)
    gains = weights * divide(jnp.expm1(_EFFECTS_POWER * jnp.log1p(odds)), odds)
    return lambda values: values + gains * shift(values)


def cluster_sums(
    table: Float[Array, "cells p"], weights: Array, clusters: Int32[Array, "g *cells"]
) -> Float[Array, "clusters p"]:
    return jax.ops.segment_sum(weights.reshape(-1, 1) * table, clusters.ravel(), clusters.size)


def crossed(first: Array, second: Array) -> Int32[Array, "g *cells"]:
    """A number below the cells' own for each combination of two labels."""
    places = jnp.arange(first.size, dtype="int32")
    *keys, order = lax.sort((first.ravel(), second.ravel(), places), num_keys=2)
    is_new = (keys[0] != jnp.roll(keys[0], 1)) | (keys[1] != jnp.roll(keys[1], 1))
    numbers = jnp.cumsum(is_new & (places > 0), dtype="int32")
    return jnp.zeros_like(places).at[order].set(numbers).reshape(first.shape)
