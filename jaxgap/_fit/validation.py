"""Choose a ridge, and then how far to shrink the gap's minimiser, on held-out pairs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgap._core.numerics import divide, log_mass
from jaxgap._costs.base import AbstractLinearCost
from jaxgap._fit.estimates import RIDGES, estimates, gains_from_all_pairs
from jaxgap._fit.folds import Folds, count_pairs
from jaxgap._fit.held_out import HeldOut, open_cells, priced, report, swap_errors
from jaxgap._fit.task import Task

SHRINKAGES = np.array([1.0, 0.75, 0.5, 0.25, 0.0])
# To leave the usual ridge by a factor of e, or to drop all shrinkage, the errors must fall by these
# shares over the root of the number of pairs.
_RIDGE_DOUBT, _GAP_DOUBT = 0.3, 1.0
# A cost that makes its pairs optimal is kept unless it errs more by this, likewise.
_SLIP = 4
# With this many pairs a parameter, a gap of zero is no accident.
PAIRS_A_PARAMETER = 8


class Estimate(NamedTuple):
    """The estimate at the best ridge: from all pairs, and from each fold's training pairs."""

    parameters: Float[Array, "..."]
    by_fold: Float[Array, "folds ..."]
    error: Float[Array, ""]
    ridge: Float[Array, ""]


def choose_ridge(folds: Folds, seen: Bool[Array, "..."]) -> Estimate:
    """For the sample that the folds hold."""
    count, blocks = folds.plan.folds, folds.held_out
    paths = lax.map(lambda k: estimates(folds.training(k), seen), jnp.arange(-1, count))
    costs = _priced_by_fold(folds.sample.cost, paths.parameters[1:], folds)
    errors = jax.vmap(swap_errors, (1, None, None))(costs, open_cells(blocks), blocks.weights).soft
    ridges = jnp.asarray(RIDGES, errors.dtype)
    doubt = _RIDGE_DOUBT * jnp.abs(jnp.log(ridges) - log_mass(paths.usual[0]))
    best = jnp.argmin(_scores(errors, doubt, folds.plan.pairs))
    return Estimate(
        paths.parameters[0, best], paths.parameters[1:, best], errors[best], ridges[best]
    )


def on_all_pairs(task: Task, folds: Folds, estimate: Estimate, seen: Array) -> Array:
    """The estimate's parameters for the whole pooled task, of which the folds may hold a sample."""
    if folds.plan.holds_all(task.observed) or not gains_from_all_pairs(task):
        return estimate.parameters
    ridge = estimate.ridge * (folds.plan.pairs / count_pairs(task.observed)) ** 0.5
    nearest = jnp.argmin(jnp.abs(jnp.log(RIDGES.astype(ridge.dtype) / ridge)))
    return estimates(task, seen).parameters[nearest]


def choose_shrinkage(
    folds: Folds, estimated: Array, minimisers: Array, is_optimal: Array, forced: Array
) -> tuple[Array, HeldOut]:
    """From the estimates of all folds, and the gap's minimisers of the first few, on one scale.

    `forced` is the answer unless it is NaN.
    """
    solved, blocks = len(minimisers), folds.held_out
    both = jnp.stack([estimated, estimated.at[:solved].set(minimisers)], 1)
    costs, cells = _priced_by_fold(folds.sample.cost, both, folds), open_cells(blocks)
    shrinkages = jnp.asarray(SHRINKAGES, costs.dtype)

    def blend(share: Array) -> Array:
        return jnp.where(share == 1, costs[:, 0], share * costs[:, 0] + (1 - share) * costs[:, 1])

    soft, hard = jax.vmap(
        lambda share: swap_errors(blend(share)[:solved], cells[:solved], blocks.weights[:solved])
    )(shrinkages)
    pairs = folds.plan.pairs * solved / folds.plan.folds
    best = jnp.argmin(_scores(soft, _GAP_DOUBT * (1 - shrinkages), pairs))
    is_close = soft[-1] <= soft[best] * (1 + _SLIP * pairs**-0.5)
    is_kept = is_optimal & (is_close | (hard[-1] < hard[best]))
    # Even then it keeps a share, which draws the estimate away from the edge of the optimal costs.
    chosen = jnp.where(is_kept, 0, shrinkages[jnp.maximum(best, is_optimal)])
    share = jnp.where(jnp.isnan(forced), chosen, forced)
    counted = (jnp.arange(len(costs)) < solved) | (share == 1)
    return share, report(blend(share), cells, jnp.where(counted[:, None], blocks.weights, 0))


def held_out_figures(folds: Folds, by_fold: Array) -> HeldOut:
    costs = _priced_by_fold(folds.sample.cost, by_fold[:, None], folds)[:, 0]
    return report(costs, open_cells(folds.held_out), folds.held_out.weights)


def _priced_by_fold(
    cost: AbstractLinearCost, parameters: Array, folds: Folds
) -> Float[Array, "folds candidates blocks n n"]:
    return lax.map(lambda fold: priced(cost, *fold), (parameters, folds.held_out.observed))


def _scores(errors: Array, doubt: Array, pairs: float) -> Array:
    # Where there are no errors, the doubt decides.
    return jnp.log(errors + 0.01 / pairs) + divide(doubt, jnp.asarray(pairs**0.5, errors.dtype))
