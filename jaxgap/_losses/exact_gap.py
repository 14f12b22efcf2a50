"""The exact transport gap of a batch of observations, and what they save on pairing at random."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int32

from jaxgap._core.batching import map_problems
from jaxgap._core.broadcast import over_axes
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.envelope import envelope
from jaxgap._core.numerics import divide, finite
from jaxgap._core.status import Check, Status
from jaxgap._costs.costs import CostModel
from jaxgap._costs.matching import match_points
from jaxgap._costs.pricing import column_means, mean_costs, paired_costs
from jaxgap._data.observation import Observation, chance_plan
from jaxgap._data.pairs import Pairs
from jaxgap._losses.gap import win_ties
from jaxgap._solvers.transport.exact import exact_plan

_BAD_COST = (
    "The cost is NaN, -inf, or infinite where mass was observed. Look for NaN or overflow in the "
    "cost model."
)
_STALLED = "The exact solver failed on these costs. Rescale them, or use float64."


class Gaps(NamedTuple):
    """Gaps per unit of mass, meaningless where a check failed, and duals for the next solve."""

    values: Float[Array, "*batch"]
    duals: Float[Array, "*batch m"]
    checks: list[Check]


class _Optimum(NamedTuple):
    # Each row's column for `Pairs`, and otherwise a plan that sums to one.
    plan: Array
    # `Pairs` need only the columns' duals, for a warm start.
    row_duals: Float[Array, " n"] | None
    column_duals: Float[Array, " m"]
    status: Int32[Array, ""]


def exact_gaps(
    cost: CostModel, observed: Observation, init: Float[Array, "*batch m"] | None = None
) -> Gaps:
    """Solve every observation, starting from the duals `init` of an earlier call. Never raises."""
    axes, paired = len(observed.batch_shape), isinstance(observed, Pairs)
    solve, excess = (_match, _excess_of_pairs) if paired else (_transport, _excess_of_table)
    values, optimum = envelope(
        lambda optimum: over_axes(partial(excess, cost), axes)(observed, optimum),
        lambda: map_problems(
            Partial(solve, cost),
            (observed, init),
            axes,
            2**16 // observed.x.shape[-2] ** 2 if paired else 1,
        ),
        # A plan moves with the observed margins, but a matching has none to move with.
        "constant" if paired else "unknown",
    )
    invalid = (optimum.status == Status.INVALID_INPUT) | (optimum.status == Status.INFEASIBLE)
    checks = [
        *over_axes(lambda one: one.checks(), axes)(observed),
        Check(invalid | ~jnp.isfinite(values), Status.INVALID_INPUT, _BAD_COST),
        Check(optimum.status != Status.OK, Status.NOT_CONVERGED, _STALLED),
    ]
    return Gaps(values, lax.stop_gradient(optimum.column_duals), checks)


def chance_saving(
    cost: CostModel, observed: Observation, chance: Float[Array, "n m"] | None = None
) -> Float[Array, ""]:
    """The mean cost of pairing one observation at random, less its own mean cost.

    `chance` is its `chance_plan`, for a caller who has that already.
    """
    if isinstance(observed, Pairs) and observed.allowed is None:
        x, y = observed.clouds(cost)
        shares = divide(observed.margins()[0], observed.mass())
        seen = paired_costs(cost, x, y)
        saving = jnp.sum(shares * (mean_costs(cost, x, y, shares) - seen))
        size = jnp.sum(shares * jnp.abs(seen))
    else:
        chance = chance_plan(observed) if chance is None else chance
        surplus = chance - divide(observed.amounts(), observed.mass())
        terms = surplus * jnp.where(observed.open_cells(), observed.costs(cost), 0)
        saving, size = jnp.sum(terms), jnp.sum(jnp.abs(terms))
    # Under u(x) + v(y) the gap is zero, and rounding must not pass for a saving to divide it by.
    noise = (jnp.abs(saving) <= 4 * jnp.finfo(saving.dtype).eps * size) & jnp.isfinite(saving)
    return saving - lax.stop_gradient(jnp.where(noise, saving, 0))


def _match(cost: CostModel, pairs: Pairs, init: Array | None) -> _Optimum:
    x, y = pairs.clouds(cost)
    # Duals measured from each column's mean cost stay good when the cost changes.
    means = finite(column_means(cost, x, y))
    init = None if init is None else init + means
    found = match_points(cost, x, y, pairs.mask, pairs.mask, pairs.allowed, init)
    columns = jnp.where(found.columns < 0, jnp.arange(len(x), dtype="int32"), found.columns)
    return _Optimum(columns, None, found.column_duals - means, found.status)


def _excess_of_pairs(cost: CostModel, pairs: Pairs, optimum: _Optimum) -> Array:
    x, y = pairs.clouds(cost)
    seen, best = paired_costs(cost, x, y), paired_costs(cost, x, y[optimum.plan])
    # Pairs that the optimum keeps add nothing, not even rounding.
    moved = optimum.plan != jnp.arange(len(x))
    gap = jnp.sum(jnp.where(moved, seen - best, 0))
    size = jnp.sum(jnp.where(moved, jnp.abs(seen) + jnp.abs(best), 0))
    return divide(_settle(gap, size), pairs.mass())


def _transport(cost: CostModel, table: Observation, _: Array | None) -> _Optimum:
    amounts, costs = table.amounts(), jnp.where(table.open_cells(), table.costs(cost), jnp.inf)
    # Summed in double words, the margins are the observation's own, and so feasible.
    found = exact_plan(DoubleWord(costs), *(DoubleWord(t).total() for t in (amounts, amounts.T)))
    return _Optimum(*jax.tree.map(finite, found._replace(plan=divide(found.plan, table.mass()))))


def _excess_of_table(cost: CostModel, table: Observation, optimum: _Optimum) -> Array:
    seen, costs = divide(table.amounts(), table.mass()), table.costs(cost)
    costs = jnp.where(table.open_cells() & ((seen > 0) | jnp.isfinite(costs)), costs, 0)
    # Less the duals, the optimum costs nothing. They also give the slope in the observed margins.
    assert optimum.row_duals is not None
    slack = costs - optimum.row_duals[:, None] - optimum.column_duals[None]
    surplus = seen - optimum.plan
    size = jnp.sum(jnp.abs(surplus * costs) + seen * jnp.abs(slack))
    return _settle(jnp.sum(surplus * slack), size)


def _settle(gap: Array, size: Array) -> Array:
    """The observation is feasible, so one that beats the solver's answer is itself the optimum."""
    return win_ties(gap, jnp.maximum(2 * jnp.finfo(gap.dtype).eps * size, -gap))
