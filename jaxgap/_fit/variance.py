"""The sampling variance of a smooth fit, by the formula that suits how its data arose."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxgap._core.numerics import divide, product
from jaxgap._core.status import Check, Status
from jaxgap._data.observation import Observation
from jaxgap._data.tables import Table, clusters_of
from jaxgap._fit.features import Blockwise, contract
from jaxgap._fit.likelihood import Expansion, Model, Swap

_FRACTIONS = (
    "kind='counts' needs whole numbers of individuals, since their number sets the precision. "
    "Pass the raw counts, or kind='amounts'."
)
_FEW_CELLS = (
    "The margins and parameters use up {used} of the {cells} cells, which leaves too few to "
    "estimate the noise from. If the table counts independent individuals, pass kind='counts'."
)
_NOT_THE_ESTIMATE = (
    "`cost` is not the free minimum for these data, so standard errors do not apply. Pass the "
    "`epsilon`, `weights` and `loss` of the fit. If it fixed an entry, read its `standard_errors`; "
    "if a penalty or a constraint held it back, fit the features that it kept without one."
)
_FEW_CLUSTERS = "{count} clusters are too few for {parameters} parameters."


def sampling_is_known(observed: Observation) -> bool:
    """A table of numbers does not show whether they count individuals."""
    return not (isinstance(observed, Table) and observed.kind is None and observed.clusters is None)


def estimate_errors(
    model: Model, expansion: Expansion, observed: Observation, free: Bool[Array, " p"]
) -> tuple[Float[Array, " p"], list[Check]]:
    """The standard errors of the estimate at which the loss was expanded, and their checks.

    Every formula is a sandwich: the variance of the gradient, between two inverse Hessians.
    """
    features, slopes, curvatures = expansion
    hessian = expansion.hessian()
    inverse = _inverse(hessian, free)

    def sandwich(filling: Array) -> Array:
        return jnp.sum(product(inverse, filling) * inverse, axis=1)

    if isinstance(model.likelihood, Swap):
        # Only swaps that share a pair are correlated. Each swap fills two cells.
        own = sandwich(2 * features.gram(slopes**2))
        by_pair = 2 * features.sums(slopes)[0]
        variance = jnp.maximum(sandwich(contract("gnp,gnq->pq", by_pair, by_pair)) - own, own)
        checks = []
    elif (clusters := clusters_of(observed)) is not None:
        filling, count = _clustered(expansion, clusters)
        variance, details = sandwich(filling), {"count": count, "parameters": free.sum()}
        checks = [
            _check_cells_left(features.cells, free, 0.0),
            Check(count <= free.sum(), Status.INVALID_INPUT, _FEW_CLUSTERS, details),
        ]
    elif isinstance(observed, Table) and observed.kind == "amounts":
        variance = sandwich(features.gram(slopes**2))
        checks = [_check_cells_left(features.cells, free, 0.5)]
    else:
        # When observations weigh by their mass, this comes to the inverse Fisher information.
        counts = jax.vmap(lambda one: one.amounts())(observed)
        shares = curvatures.sum(axis=(1, 2), keepdims=True)
        each = divide(shares, counts.sum(axis=(1, 2), keepdims=True).astype(shares.dtype))
        one_table = len(counts) == 1
        variance = sandwich(each[0] * hessian if one_table else features.gram(each * curvatures))
        checks = [Check(jnp.any(counts != jnp.round(counts)), Status.INVALID_INPUT, _FRACTIONS)]
    errors, gradient = jnp.sqrt(jnp.maximum(variance, 0)), expansion.gradient()
    step = product(inverse, gradient)
    beyond_rounding = ~(jnp.sum(step * gradient) <= jnp.finfo(step.dtype).eps)
    elsewhere = ~jnp.all(jnp.abs(step) <= errors / 2) & beyond_rounding
    return errors * model.units, [
        *checks,
        Check(elsewhere, Status.INVALID_INPUT, _NOT_THE_ESTIMATE),
    ]


def _inverse(hessian: Array, free: Array) -> Array:
    """The inverse over the free parameters, with zeros for the fixed."""
    both, scales = free[:, None] & free[None], jnp.sqrt(jnp.abs(jnp.diagonal(hessian)))
    scales = jnp.outer(scales, scales)
    scaled = jnp.where(both, hessian / scales, jnp.eye(len(free), dtype=hessian.dtype))
    return jnp.where(both, jnp.linalg.inv(scaled) / scales, 0)


def _clustered(expansion: Expansion, clusters: Array) -> tuple[Array, Array]:
    """The gradient's variance if only cells of one cluster are correlated; and their number."""
    features, clusters = expansion.features, clusters.ravel()
    assert isinstance(features, Blockwise)
    scores = expansion.slopes[None] * features.block(slice(None))
    totals = jax.ops.segment_sum(scores.reshape(-1, clusters.size).T, clusters, clusters.size)
    count = jnp.zeros(clusters.size, bool).at[clusters].max(features.cells.ravel()).sum()
    # The totals sum to zero at the estimate, which costs one cluster's worth of information.
    return product(totals.T, totals) * (1 + 1 / (count - 1).astype(totals.dtype)), count


def _check_cells_left(cells: Array, free: Array, share: float) -> Check:
    """Fail unless more than this share of the cells is left for the residuals."""
    margins = cells.any(axis=2).sum() + cells.any(axis=1).sum() - cells.any(axis=(1, 2)).sum()
    details = {"used": margins + free.sum(), "cells": cells.sum()}
    few = details["used"] >= (1 - share) * details["cells"]
    return Check(few, Status.INVALID_INPUT, _FEW_CELLS, details)
