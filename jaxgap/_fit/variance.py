"""The sampling variance of a smooth fit, by the formula that suits how its data arose."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxgap._core.loops import cond
from jaxgap._core.numerics import contract, divide, product
from jaxgap._core.status import Check, Status
from jaxgap._core.trees import replace
from jaxgap._data.observation import AbstractObservation
from jaxgap._fit.features import AbstractFeatures
from jaxgap._fit.likelihood import Cells, by_observation
from jaxgap._fit.newton import Regression
from jaxgap._solvers.layouts.base import Effects

# The Hessian is formed and inverted.
MOST_PARAMETERS = 4096
# The sandwich for amounts needs this share of the cells left over for its residuals.
_LEFT_OVER = 0.5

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


def sampling_is_known(observed: AbstractObservation) -> bool:
    """A table of numbers does not show whether they count individuals."""
    return observed.option("kind") is not None or observed.option("clusters") is not None


def estimate_errors(
    regression: Regression,
    logits: Cells,
    effects: Effects | None,
    observed: AbstractObservation,
    free: Bool[Array, " p"],
) -> tuple[Float[Array, " p"], list[Check]]:
    """The standard errors of the estimate with these logits, and their checks.

    Every formula is a sandwich (White, 1982): the variance of the gradient, between two inverse
    Hessians. `effects` are those of the features at these logits, if they are known.
    """
    features, (slopes, curvatures) = regression.features, regression.derivatives(logits)
    features = (
        features.absorbed(curvatures) if effects is None else replace(features, effects=effects)
    )
    hessian = features.gram(curvatures)
    inverse = _inverse(hessian, free)

    def sandwich(filling: Array) -> Array:
        return jnp.sum(product(inverse, filling) * inverse, axis=1)

    if regression.likelihood.is_pairwise:
        # Only swaps that share a pair are correlated. Each swap fills two cells.
        own = sandwich(2 * features.gram(slopes**2))
        by_pair = 2 * features.each(lambda feature: jnp.sum(slopes * feature, axis=2))
        variance = jnp.maximum(sandwich(contract("gnp,gnq->pq", by_pair, by_pair)) - own, own)
        checks = []
    elif (clusters := observed.option("clusters")) is not None:
        filling, count = _clustered(features, slopes, clusters)
        variance, details = sandwich(filling), {"count": count, "parameters": free.sum()}
        checks = [
            _check_cells_left(features, free, 0.0),
            Check(count <= free.sum(), Status.INVALID_INPUT, _FEW_CLUSTERS, details),
        ]
    elif observed.option("kind") == "amounts":
        variance = sandwich(features.gram(slopes**2))
        checks = [_check_cells_left(features, free, _LEFT_OVER)]
    else:
        # When observations weigh by their mass, this comes to the inverse Fisher information.
        counts = jax.vmap(lambda one: one.amounts())(observed)
        totals = counts.reshape(len(counts), -1).sum(axis=1).astype(hessian.dtype)
        each = by_observation(divide(regression.shares, totals), counts)
        variance = sandwich(
            each.sum() * hessian if len(counts) == 1 else features.gram(each * curvatures)
        )
        checks = [Check(jnp.any(counts != jnp.round(counts)), Status.INVALID_INPUT, _FRACTIONS)]
    errors, gradient = jnp.sqrt(jnp.maximum(variance, 0)), features.total(slopes)
    step = product(inverse, gradient)
    beyond_rounding = ~(jnp.sum(step * gradient) <= jnp.finfo(step.dtype).eps)
    elsewhere = ~jnp.all(jnp.abs(step) <= errors / 2) & beyond_rounding
    return errors * regression.units, [
        *checks,
        Check(elsewhere, Status.INVALID_INPUT, _NOT_THE_ESTIMATE),
    ]


def _inverse(hessian: Array, free: Array) -> Array:
    """The inverse over the free parameters, with zeros for the fixed."""
    both, scales = free[:, None] & free[None], jnp.sqrt(jnp.abs(jnp.diagonal(hessian)))
    scales = jnp.outer(scales, scales)
    scaled = jnp.where(both, hessian / scales, jnp.eye(len(free), dtype=hessian.dtype))
    return jnp.where(both, jnp.linalg.inv(scaled) / scales, 0)


def _clustered(features: AbstractFeatures, slopes: Cells, clusters: Array) -> tuple[Array, Array]:
    """The gradient's variance if only cells of one cluster are correlated; and their number."""
    labels, size = jnp.broadcast_to(clusters, slopes.shape).ravel(), slopes.size
    # A slice of a larger table, or a traced one, may have labels beyond its own size.
    labels = cond(
        ((labels >= 0) & (labels < size)).all() & (labels % 1 == 0).all(),
        lambda: labels.astype("int32"),
        lambda: jnp.unique(labels, return_inverse=True, size=size)[1].ravel().astype("int32"),
    )
    totals = features.each(lambda f: jax.ops.segment_sum((slopes * f).ravel(), labels, size))
    count = jnp.zeros(size, bool).at[labels].max(features.cells.ravel()).sum()
    # The totals sum to zero at the estimate, which costs one cluster's worth of information.
    return product(totals.T, totals) * (1 + 1 / (count - 1).astype(totals.dtype)), count


def _check_cells_left(features: AbstractFeatures, free: Array, share: float) -> Check:
    """Fail unless more than this share of the cells is left for the residuals."""
    cells = features.cells
    labels = sum((part > 0).sum() for part in features.label_sums(cells.astype("int32")))
    # Each effect after the first repeats the total of its table.
    repeated = (len(features.effects) - 1) * cells.reshape(len(cells), -1).any(axis=1).sum()
    details = {"used": labels - repeated + free.sum(), "cells": cells.sum()}
    few = details["used"] >= (1 - share) * details["cells"]
    return Check(few, Status.INVALID_INPUT, _FEW_CELLS, details)
