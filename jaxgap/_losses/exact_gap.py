"""The exact gap of a batch of observations, and what they save on chance."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float

from jaxgap._core.batching import map_problems
from jaxgap._core.broadcast import over_axes
from jaxgap._core.envelope import envelope
from jaxgap._core.slopes import slope_only
from jaxgap._core.status import Check, Status
from jaxgap._core.trees import refuse_derivatives
from jaxgap._costs.base import AbstractCost
from jaxgap._data.observation import AbstractObservation, Optimum
from jaxgap._solvers.layouts.base import Cells

# A saving under this many roundings of its terms is none.
_ROUNDINGS = 4

_BAD_COST = (
    "The cost is NaN, -inf, or infinite where mass was observed. Look for NaN or overflow in the "
    "cost model."
)
_STALLED = (
    "The exact solver failed. A `solve` of your own must keep the observed sums of its `effects`. "
    "Otherwise rescale the costs, or use float64."
)
_NO_DERIVATIVE = "The exact gap of this observation has no derivative in its amounts."
_NEGATIVE = "The observation beats what `solve` found: it is infeasible, or `solve` is not exact."


class Gaps(NamedTuple):
    """Gaps per unit of mass, meaningless where a check failed, and duals for the next solve."""

    values: Float[Array, "*batch"]
    duals: Float[Array, "*batch m"]
    checks: list[Check]


def exact_gaps(
    cost: AbstractCost, observed: AbstractObservation, init: Float[Array, "*batch m"] | None = None
) -> Gaps:
    """Solve every observation, starting from the duals `init` of an earlier call. Never raises."""
    axes = len(observed.batch_shape)
    values, optimum = envelope(
        lambda optimum: over_axes(partial(_excess, cost), axes)(observed, optimum),
        lambda: map_problems(Partial(_solve, cost), (observed, init), axes, observed.batch_size()),
        observed.motion,
    )
    if not observed.has_amount_slopes:
        masses = over_axes(lambda one: one.mass(), axes)(observed)
        values += slope_only(refuse_derivatives(masses, _NO_DERIVATIVE))
    invalid = (optimum.status == Status.INVALID_INPUT) | (optimum.status == Status.INFEASIBLE)
    checks = [
        *over_axes(lambda one: one.checks(cost), axes)(observed),
        Check(invalid | ~jnp.isfinite(values), Status.INVALID_INPUT, _BAD_COST),
        Check(optimum.status != Status.OK, Status.NOT_CONVERGED, _STALLED),
        Check(values < 0, Status.INFEASIBLE, _NEGATIVE),
    ]
    return Gaps(values, lax.stop_gradient(optimum.duals), checks)


def _solve(cost: AbstractCost, observed: AbstractObservation, init: Array | None) -> Optimum:
    return observed.optimum(cost, init)


def _excess(cost: AbstractCost, observed: AbstractObservation, optimum: Optimum) -> Array:
    return observed.excess(cost, optimum)


def chance_saving(
    cost: AbstractCost, observed: AbstractObservation, chance: Cells | None = None
) -> Float[Array, ""]:
    """The mean cost of one observation's `chance`, less its own mean cost."""
    saving, size = observed.saving(cost, chance)
    # Under u(x) + v(y) the gap is zero, and rounding must not pass for a saving to divide it by.
    rounding = _ROUNDINGS * jnp.finfo(saving.dtype).eps * size
    noise = (jnp.abs(saving) <= rounding) & jnp.isfinite(saving)
    return saving - lax.stop_gradient(jnp.where(noise, saving, 0))
