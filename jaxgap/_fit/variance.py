"""The sampling variance of a smooth fit, by the formula that suits how its data arose."""

import itertools
from functools import reduce
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._core.loops import cond
from jaxgap._core.numerics import contract, divide, product
from jaxgap._core.status import Check, Status
from jaxgap._core.trees import replace
from jaxgap._data.observation import AbstractObservation, Variance
from jaxgap._fit.features import AbstractFeatures
from jaxgap._fit.leverage import cluster_moves, cluster_sums, corrected_slopes, crossed
from jaxgap._fit.likelihood import Cells, Swap, by_observation
from jaxgap._fit.newton import Regression
from jaxgap._solvers.layouts.base import Effects

# The Hessian is formed and inverted.
MOST_PARAMETERS = 4096
# The sandwich for amounts needs this share of the cells left over for its residuals, or this many.
_SHARE_LEFT, _ENOUGH_LEFT = 0.5, 50
# Unlike a Newton step, a sandwich errs in the first order with its effects, so they are refined.
_CLOSER = 0.003

_FRACTIONS = (
    "kind='counts' needs whole numbers of individuals, since their number sets the precision. "
    "Pass the raw counts, or kind='amounts'."
)
_FEW_CELLS = (
    "The margins and parameters use up {used} of the {cells} cells, which leaves too few to "
    "estimate the noise from. If the table counts independent individuals, pass kind='counts'."
)
NOT_THE_ESTIMATE = (
    "`cost` is not the free minimum for these data, so standard errors do not apply. Pass the "
    "`epsilon`, `weights` and `loss` of the fit. If it fixed an entry, read its `standard_errors`; "
    "if a penalty or a constraint held it back, fit the features that it kept without one."
)
_FEW_CLUSTERS = "{count} clusters are too few for {parameters} parameters."


class Sampling(NamedTuple):
    errors: Float[Array, " p"]
    covariance: Float[Array, "p p"]
    # Of Student's t, for intervals. Infinite where the variance comes from a model of the noise.
    freedom: Float[Array, ""]


def sampling_is_known(observed: AbstractObservation) -> bool:
    """A table of numbers does not show whether they count individuals."""
    return observed.option("kind") is not None or observed.option("clusters") is not None


def estimate_variance(
    regression: Regression,
    logits: Cells,
    effects: Effects | None,
    observed: AbstractObservation,
    free: Bool[Array, " p"],
    variance: Variance | None,
) -> tuple[Sampling, list[Check]]:
    """The variance of the estimate with these logits, and its checks.

    Every formula is a sandwich (White, 1982): the variance of the gradient, between two inverse
    Hessians. `effects` are about those of the features at these logits, if they are known.
    """
    features, (slopes, curvatures) = regression.features, regression.derivatives(logits)
    if effects is None:
        features = features.absorbed(curvatures)
    else:
        features = replace(features, effects=effects).absorbed(curvatures, _CLOSER)
    hessian = features.gram(curvatures)
    inverse, freedom, is_corrected = _inverse(hessian, free), jnp.inf, variance != "sandwich"

    def sandwich(filling: Array) -> Array:
        return product(product(inverse, filling), inverse)

    if regression.likelihood.is_pairwise:
        # Only swaps that share a pair are correlated. Each swap fills two cells.
        own = sandwich(2 * features.gram(slopes**2))
        swaps = cast(Swap, regression.likelihood).swaps
        by_pair = 2 * features.each(lambda feature: swaps.by_pair(slopes * feature))
        covariance = sandwich(contract("gnp,gnq->pq", by_pair, by_pair)) - own
        covariance, checks = _at_least(covariance, jnp.diagonal(own)), []
    elif (clusters := observed.option("clusters")) is not None:
        ways = [_numbered(own, slopes.shape) for own in jax.tree.leaves(clusters)]
        covariance, count = _clustered(features, slopes, curvatures, inverse, ways, is_corrected)
        details, freedom = {"count": count, "parameters": free.sum()}, count - 1
        checks = [
            _cells_left(features, free, 0.0)[1],
            Check(count <= free.sum(), Status.INVALID_INPUT, _FEW_CLUSTERS, details),
        ]
    elif observed.option("kind") == "amounts":
        noise = corrected_slopes(features, slopes, curvatures, inverse) if is_corrected else slopes
        covariance = sandwich(features.gram(noise**2))
        freedom, *checks = _cells_left(features, free, _SHARE_LEFT)
    else:
        # When observations weigh by their mass, this comes to the inverse Fisher information.
        amounts, dispersions, is_whole = jax.vmap(_counts)(observed)
        totals = amounts.reshape(len(amounts), -1).sum(axis=1).astype(hessian.dtype)
        each = by_observation(divide(regression.shares, totals), amounts) * dispersions
        covariance = sandwich(
            each.sum() * hessian if each.size == 1 else features.gram(each * curvatures)
        )
        checks = [Check(~is_whole.all(), Status.INVALID_INPUT, _FRACTIONS)]
    errors, gradient = jnp.sqrt(jnp.maximum(jnp.diagonal(covariance), 0)), features.total(slopes)
    step = product(inverse, gradient)
    beyond_rounding = ~(jnp.sum(step * gradient) <= jnp.finfo(step.dtype).eps)
    elsewhere = ~jnp.all(jnp.abs(step) <= errors / 2) & beyond_rounding
    covariance = (covariance + covariance.T) / 2 * jnp.outer(regression.units, regression.units)
    found = Sampling(errors * regression.units, covariance, jnp.asarray(freedom, errors.dtype))
    return found, [*checks, Check(elsewhere, Status.INVALID_INPUT, NOT_THE_ESTIMATE)]


def _counts(one: AbstractObservation) -> tuple[Array, Array, Array]:
    """The amounts, how many times a Poisson count's variance each brings, and if they are whole."""
    amounts, (_, weights, copies) = one.amounts(), one.records()
    counts, eps = amounts / weights, jnp.finfo(jnp.result_type(amounts, float)).eps
    dispersions = jnp.asarray(weights * copies)
    dispersions = dispersions.reshape(dispersions.shape or (1,) * amounts.ndim)
    return amounts, dispersions, jnp.all(jnp.abs(counts - jnp.round(counts)) <= 2 * eps * counts)


def _inverse(hessian: Array, free: Array) -> Array:
    """The inverse over the free parameters, with zeros for the fixed."""
    both, scales = free[:, None] & free[None], jnp.sqrt(jnp.abs(jnp.diagonal(hessian)))
    scales = jnp.outer(scales, scales)
    scaled = jnp.where(both, hessian / scales, jnp.eye(len(free), dtype=hessian.dtype))
    return jnp.where(both, jnp.linalg.inv(scaled) / scales, 0)


def _at_least(covariance: Array, variances: Array) -> Array:
    """A difference of two estimates can be too small, and even negative."""
    return covariance + jnp.diag(jnp.maximum(variances - jnp.diagonal(covariance), 0))


def _clustered(
    features: AbstractFeatures,
    slopes: Cells,
    curvatures: Cells,
    inverse: Array,
    ways: list[Int32[Array, "g *cells"]],
    is_corrected: bool,
) -> tuple[Array, Array]:
    """The covariance if only cells that share a cluster are correlated; and the fewest clusters.

    Several ways combine by inclusion and exclusion (Cameron, Gelbach and Miller, 2011).
    """
    table = features.each(lambda feature: feature.ravel())

    def one_way(labels: Array) -> Array:
        if is_corrected:
            moves = cluster_moves(features, table, slopes, curvatures, inverse, labels)
        else:
            moves = product(cluster_sums(table, slopes, labels), inverse)
        return product(moves.T, moves)

    sizes = range(1, len(ways) + 1)
    subsets = [subset for size in sizes for subset in itertools.combinations(ways, size)]
    parts = lax.map(one_way, jnp.stack([reduce(crossed, subset) for subset in subsets]))
    covariance = sum((-1) ** (len(own) + 1) * parts[k] for k, own in enumerate(subsets))
    floor = jnp.diagonal(parts[: len(ways)], axis1=1, axis2=2).max(axis=0)
    occupied = (jnp.zeros(own.size, bool).at[own].max(features.cells).sum() for own in ways)
    count = reduce(jnp.minimum, occupied)
    # The totals sum to zero at the estimate, which costs one cluster's worth of information.
    lost = 1 + 1 / (count - 1).astype(table.dtype)
    if is_corrected:
        return _at_least(jnp.asarray(covariance), floor), count
    floor = jnp.where(jnp.diagonal(covariance) > 0, 0, floor)
    return lost * _at_least(jnp.asarray(covariance), floor), count


def _numbered(labels: Array, shape: tuple[int, ...]) -> Int32[Array, "g *cells"]:
    """A slice of a larger table, or a traced one, may have labels beyond its own size."""
    labels = jnp.broadcast_to(labels, shape)
    return cond(
        ((labels >= 0) & (labels < labels.size)).all() & (labels % 1 == 0).all(),
        lambda: labels.astype("int32"),
        lambda: crossed(labels, labels),
    )


def _cells_left(features: AbstractFeatures, free: Array, share: float) -> tuple[Array, Check]:
    """How many cells are left for the residuals, and whether that is more than this share."""
    cells = features.cells
    labels = sum((part > 0).sum() for part in features.label_sums(cells.astype("int32")))
    # Each effect after the first repeats the total of its table.
    repeated = (len(features.effects) - 1) * cells.reshape(len(cells), -1).any(axis=1).sum()
    details = {"used": labels - repeated + free.sum(), "cells": cells.sum()}
    left = details["cells"] - details["used"]
    few = left <= jnp.minimum(share * details["cells"], _ENOUGH_LEFT)
    return left, Check(few, Status.INVALID_INPUT, _FEW_CELLS, details)
