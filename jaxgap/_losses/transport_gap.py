"""The public losses on observed transport: `transport_gap` and `relative_gap`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jaxgap._core.broadcast import over_axes
from jaxgap._core.cores import across_cores
from jaxgap._core.inputs import as_floats
from jaxgap._core.numerics import divide
from jaxgap._core.precision import in_enough_precision
from jaxgap._core.status import Check, Status, nan_unless_ok, raise_on_failure, status_of
from jaxgap._core.trees import quick_jit
from jaxgap._costs.base import AbstractCost, CostLike
from jaxgap._costs.wrapped import as_cost
from jaxgap._data.observation import AbstractObservation, check_observation
from jaxgap._losses.entropic_gap import entropic_gaps
from jaxgap._losses.exact_gap import chance_saving, exact_gaps
from jaxgap._solvers.transport.entropic import as_one_epsilon

# The largest relative gap that is a plain ratio. Beyond it lies a pole.
_LARGEST_RATIO = 100.0

_NO_MASS = "The observations hold no mass: every pair is masked, or every weight is zero."
_BAD_WEIGHTS = "`weights` must be finite and non-negative."
_ALL_TIED = (
    "Under this cost every pairing costs the same, so the relative gap is 0/0. Start from a cost "
    "that tells pairs apart: zero does not, nor does any u(x) + v(y)."
)
_BAD_CHANCE = "Pairing at random has no finite cost. Forbid pairs with `allowed`, not with +inf."


class GapInfo(eqx.Module):
    """What `transport_gap` and `relative_gap` add with `return_info=True`.

    Attributes:
        duals: Pass them as `init` to warm-start the next call on the same `Pairs`.
        status: A `Status` for each observation, or one for a `relative_gap`.

    Examples:
        >>> pairs = jg.Pairs([0, 1, 2], [0, 2, 1])
        >>> _, info = jg.transport_gap(jg.DiagonalCost([3]), pairs, return_info=True)
        >>> float(jg.transport_gap(jg.DiagonalCost([6]), pairs, init=info.duals))
        2.0
    """

    duals: Float[Array, "*batch m"]
    status: Int32[Array, "*batch"]


def transport_gap(
    cost: CostLike,
    observed: AbstractObservation,
    epsilon: Any = 0.0,
    *,
    init: Any = None,
    return_info: bool = False,
    throw: bool = True,
) -> Any:
    """How much more the observed pairing costs than the best one, per unit of mass.

    It is never negative. Where the observation is optimal, the gap and its gradient are exactly
    zero. It can be differentiated in the cost model and in the points. Minimised alone it shrinks
    the cost to zero: train with `fit` or `relative_gap`.

    With `epsilon > 0` both pairings also pay for their lack of entropy. The gap is then epsilon
    times the KL divergence of the observation from the entropic plan with the same margins. That is
    smooth, has right Hessians, and sets the scale of the cost.

    Args:
        cost: A cost model: any callable pytree or function `cost(x, y)` on one pair of points.
        observed: `Pairs`, `Coupling`, `Flows` or any other observation.
        epsilon: The weight of entropy. Zero gives the exact gap.
        init: `GapInfo.duals` of an earlier call. NaN asks for a cold start, as a loop's first
            carry may. The entropic gap makes no use of it.
        return_info: Also return a `GapInfo`.
        throw: Raise on bad values. Otherwise a failed observation has gap NaN and its own status.

    Returns:
        One gap an observation, or `(gaps, info)`.

    Raises:
        SolveError: If the data or the costs hold NaN, or an observed pair is forbidden.

    Examples:
        >>> crossed = jg.Pairs([[0, 0], [1, 1]], [[1, 0], [0, 1]])
        >>> float(jg.transport_gap(jg.DiagonalCost([3, 1]), crossed))
        1.0
    """
    cost, init = _check_arguments(cost, observed, init)
    shared = partial(
        across_cores, _gaps, observed.batch_shape, observed.count_cells(), (None, ..., None, 1)
    )
    return _deliver(
        shared, (cost, observed.unlabelled(), as_one_epsilon(epsilon), init), return_info, throw
    )


def relative_gap(
    cost: CostLike,
    observed: AbstractObservation,
    *,
    weights: Any = None,
    init: Any = None,
    return_info: bool = False,
    throw: bool = True,
) -> Any:
    """What the best pairing saves on the observed one, over what the observed one saves on chance.

    Both savings are pooled over the observations. The ratio has no unit and ignores the scale of
    the cost, so it is the loss for a training loop of your own. Above 100, and for a cost that does
    not beat chance at all, it goes on rising smoothly instead of passing through infinity.

    Args:
        cost: A cost model.
        observed: `Pairs`, `Coupling`, `Flows` or any other observation.
        weights: The weight of each observation. The default is its mass, so that every observed
            pair weighs the same.
        init: As in `transport_gap`.
        return_info: Also return a `GapInfo`.
        throw: Raise on bad values. Otherwise the result is NaN.

    Raises:
        SolveError: As `transport_gap` does, or if every pairing costs the same.

    Examples:
        >>> pairs = jg.Pairs([0, 1, 2], [0, 2, 1])
        >>> [round(float(jg.relative_gap(jg.DiagonalCost([w]), pairs)), 3) for w in (1, 50)]
        [1.0, 1.0]
    """
    cost, init = _check_arguments(cost, observed, init)
    weights = as_weights(weights, observed)
    return _deliver(_relative, (cost, observed.unlabelled(), weights, init), return_info, throw)


def as_weights(weights: Any, observed: AbstractObservation) -> Float[Array, "*batch"] | None:
    if math.prod(observed.batch_shape) == 0:
        raise ValueError(f"`observed` is empty: its leading axes are {observed.batch_shape}.")
    if weights is not None:
        weights = as_floats("weights", observed.aligner()("weights", weights, "markets"))
    if weights is not None and weights.shape != observed.batch_shape:
        raise ValueError(
            f"`weights` has shape {weights.shape}, but the observations have leading shape "
            f"{observed.batch_shape}."
        )
    return weights


def pooling_shares(
    observed: AbstractObservation, weights: Float[Array, "*batch"] | None
) -> tuple[Float[Array, "*batch"], list[Check]]:
    """Each observation's share of a pool, and the checks on them."""
    masses = over_axes(lambda one: one.mass(), len(observed.batch_shape))(observed)
    valid = jnp.array(True) if weights is None else ((weights >= 0) & (weights < jnp.inf)).all()
    weights = masses if weights is None else jnp.where(masses > 0, weights, 0)
    return divide(weights, weights.sum()), [
        Check(~valid, Status.INVALID_INPUT, _BAD_WEIGHTS),
        Check(weights.sum() == 0, Status.INVALID_INPUT, _NO_MASS),
    ]


def unexplained(gap: Array, saving: Array) -> Array:
    """The share of the best pairing's saving on chance that the observed one misses.

    It rises with the relative gap, but has no pole where the observation ceases to beat chance.
    """
    return gap / (gap + saving)


def as_ratio(share: Array) -> Array:
    """The relative gap for an `unexplained` share, continued along its tangent before the pole."""
    edge = _LARGEST_RATIO / (1 + _LARGEST_RATIO)
    within = jnp.where(share > edge, edge, share)
    return within / (1 - within) + (share - within) / (1 - edge) ** 2


def check_contrast(gap: Array, saving: Array) -> list[Check]:
    return [
        Check(~jnp.isfinite(saving), Status.INVALID_INPUT, _BAD_CHANCE),
        Check(gap + saving <= 0, Status.DEGENERATE, _ALL_TIED),
    ]


def pooled_status(checks: list[Check]) -> Int32[Array, ""]:
    """One status for checks that may each cover many observations."""
    return status_of([Check(check.failed.any(), check.status, "") for check in checks])


@quick_jit
def _gaps(
    cost: AbstractCost, observed: AbstractObservation, epsilon: Array | None, init: Any
) -> tuple[Array, GapInfo, list[Check]]:
    if epsilon is None:
        gaps = exact_gaps(cost, observed, _spread(init, observed))
    else:
        gaps = entropic_gaps(cost, observed, epsilon)
    status = status_of(gaps.checks)
    return nan_unless_ok(gaps.values, status), GapInfo(gaps.duals, status), gaps.checks


@quick_jit
def _relative(
    cost: AbstractCost, observed: AbstractObservation, weights: Array | None, init: Any
) -> tuple[Array, GapInfo, list[Check]]:
    shares, checks = pooling_shares(observed, weights)
    gaps = exact_gaps(cost, observed, _spread(init, observed))
    savings = over_axes(partial(chance_saving, cost), len(observed.batch_shape))(observed)
    gap, saving = jnp.sum(shares * gaps.values), jnp.sum(shares * savings)
    checks = [*gaps.checks, *checks, *check_contrast(gap, saving)]
    status = pooled_status(checks)
    value = nan_unless_ok(as_ratio(unexplained(gap, saving)), status)
    return value, GapInfo(gaps.duals, status), checks


def _check_arguments(cost: Any, observed: Any, init: Any) -> tuple[AbstractCost, Array | None]:
    check_observation(observed)
    return as_cost("cost", cost), None if init is None else as_floats("init", init)


def _spread(init: Array | None, observed: AbstractObservation) -> Array | None:
    if init is None:
        return None
    columns = over_axes(lambda one: one.cold_start(), len(observed.batch_shape))(observed)
    if init.shape not in ((), columns.shape):
        raise ValueError(f"`init` has shape {init.shape}, but these duals need {columns.shape}.")
    return jnp.broadcast_to(init, columns.shape)


def _deliver(core: Callable, arguments: tuple, with_info: bool, throw: bool) -> Any:
    value, info, checks = in_enough_precision(core, *arguments)
    value = raise_on_failure(value, checks) if throw else value
    return (value, info) if with_info else value
