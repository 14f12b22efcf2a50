"""The plan that a cost predicts for points, features or an observation, between any margins."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array

from jaxgap._core.batching import map_problems
from jaxgap._core.broadcast import broadcast, over_axes
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.inputs import as_floats, as_mask, batch_shape, broadcast_batch
from jaxgap._core.numerics import divide
from jaxgap._core.precision import in_enough_precision
from jaxgap._core.sparse import Pattern, is_sparse
from jaxgap._core.status import Check, nan_unless_ok, status_of
from jaxgap._core.trees import quick_jit
from jaxgap._costs.base import AbstractCost
from jaxgap._costs.linear import LinearCost
from jaxgap._data.allowed import as_table
from jaxgap._data.flow_list import FlowList
from jaxgap._data.flows import Flows
from jaxgap._data.observation import AbstractObservation, layout_of, with_offsets
from jaxgap._data.singles import by_market, mirrored
from jaxgap._data.tables import CELLS, UNOBSERVED, Coupling
from jaxgap._data.transport import AbstractTransport
from jaxgap._losses.entropic_gap import check_costs
from jaxgap._solvers.prices import Prices, Unmatched, check_shapes, read_prices
from jaxgap._solvers.transport.entropic import check_convergence, check_epsilon
from jaxgap._solvers.transport.transport import as_margin, complete_weights, solve_transport


def predict_plan(
    cost: AbstractCost,
    x: Any,
    y: Any,
    a: Any,
    b: Any,
    epsilon: Array | None,
    allowed: Any,
    unmatched: Unmatched,
) -> tuple[Array, list[Check]]:
    is_observed = isinstance(x, AbstractObservation)
    if is_observed and y is not None:
        raise ValueError("An observation holds both sides: leave out `y`.")
    places = x if is_observed else Flows(x, UNOBSERVED) if y is None else Coupling(x, y, UNOBSERVED)
    align = places.aligner()
    a = as_margin("a", by_market(align, "a", a, "origins"))
    b = as_margin("b", by_market(align, "b", b, "destinations"))
    if is_sparse(allowed):
        allowed = as_table(align, allowed, CELLS, _shape_of(places))
    allowed = as_mask("allowed", align("allowed", allowed, CELLS))
    prices = read_prices(unmatched, align, ("origins", "destinations"))
    core = _observed_plans if is_observed else _plans
    if isinstance(places, FlowList):
        core = _listed_plans
    elif isinstance(places, Flows) and places.sides is not None:
        core = _couples
    return in_enough_precision(core, cost, places.unlabelled(), a, b, epsilon, allowed, prices)


def _shape_of(places: Any) -> tuple[int, ...]:
    sums = over_axes(lambda one: one.margins(), len(places.batch_shape))
    return tuple(side.shape[-1] for side in jax.eval_shape(sums, places))


def _listed_plans(
    cost: AbstractCost, listed: FlowList, a: Any, b: Any, epsilon: Any, allowed: Any, prices: Any
) -> tuple[Array, list[Check]]:
    """As dense tables."""
    if len(listed.effects()) > 2:
        raise ValueError(
            "A cost alone does not hold a table's further effects. Use the fit's own `predict`, or "
            "for other features its `counterfactual`."
        )
    present, checks = listed.allowed, []
    is_as_seen = all(given is None for given in (a, b, allowed, prices))
    if listed.is_plain and (epsilon is None or not is_as_seen):
        whole = listed if prices is None else listed.in_full()
        costs, plan = listed.table(whole.costs(cost)), listed.plan
    else:
        fitted, checks = _observed_plans(cost, listed, None, None, epsilon, None, None)
        plan = listed.table(fitted / listed.records().weights)
        if is_as_seen:
            return plan, checks
        if prices is not None:
            raise ValueError("`unmatched` takes no table with an `offset`, `weights` or repeats.")
        costs, present = -epsilon * jnp.log(plan), plan > 0
    dense = Flows(jnp.where(present, costs, jnp.nan)[..., None], plan, present)
    plans, failures = _observed_plans(LinearCost([1]), dense, a, b, epsilon, allowed, prices)
    return plans, checks + failures


def _couples(
    cost: AbstractCost, people: Flows, a: Any, b: Any, epsilon: Any, allowed: Any, prices: Any
) -> tuple[Array, list[Check]]:
    """`a` and `b` count everyone of each type. Those who are in no couple stay single."""
    if prices is not None:
        raise ValueError(
            "In a table with `singles`, staying single costs nothing: drop `unmatched`."
        )
    assert people.sides is not None
    n, m = people.sides
    seen = over_axes(lambda one: one.margins()[0], len(people.batch_shape))(people)
    a, b = seen[..., :n] if a is None else a.high, seen[..., n:] if b is None else b.high
    cells = jax.ShapeDtypeStruct((n, m), bool), "rows columns"
    batch_shape(couples=cells, a=(a, "rows"), b=(b, "columns"), allowed=(allowed, "rows columns"))
    everyone = DoubleWord(jnp.concatenate(broadcast_batch(a=(a, "rows"), b=(b, "columns")), -1))
    allowed = None if allowed is None else mirrored(allowed, True)
    plans, checks = _observed_plans(cost, people, everyone, everyone, epsilon, allowed, None)
    return plans[..., :n, n:], checks


def prices_for(cost: AbstractCost, given: Prices | None) -> Prices | None:
    """Those given, or else the model's own."""
    if given is None and (own := cost.unmatched_price()) is not None:
        given = Prices(own[None], own[None])
    return (
        None
        if given is None
        else jax.tree.map(lambda side: DoubleWord(as_floats("unmatched", side)), given)
    )


@quick_jit
def _observed_plans(
    cost: AbstractCost,
    observed: Any,
    a: Any,
    b: Any,
    epsilon: Array | None,
    allowed: Array | None,
    prices: Prices | None,
) -> tuple[Array, list[Check]]:
    """What is not given is as it was observed."""
    axes = len(observed.batch_shape)
    if not isinstance(observed, AbstractTransport) or isinstance(observed.allowed, Pattern):
        if any(given is not None for given in (a, b, allowed, prices)):
            raise ValueError(f"`{type(observed).__name__}` keeps its own sums and cells.")
        return map_problems(Partial(_decision, cost, epsilon), (observed,), axes)
    seen, checks = over_axes(lambda one: (one.margins(), one.check_amounts()), axes)(observed)
    checks = checks if a is None or b is None else []
    a, b = (
        DoubleWord(own) if given is None else given for own, given in zip(seen, (a, b), strict=True)
    )
    plans, failures = _plans(
        cost, observed, a, b, epsilon, observed.allowed if allowed is None else allowed, prices
    )
    return nan_unless_ok(plans, status_of(checks + failures)), checks + failures


def _decision(
    cost: AbstractCost, epsilon: Array | None, one: AbstractObservation
) -> tuple[Array, list[Check]]:
    costs, amounts, cells = one.costs(cost), one.amounts(), one.open_cells()
    checks, costs = (
        [*one.checks(cost), check_costs(costs, amounts, cells)],
        jnp.where(cells, costs, jnp.inf),
    )
    if epsilon is None:
        return nan_unless_ok(one.solve(costs), status_of(checks)), checks
    costs = with_offsets(costs, one.records().offsets, epsilon)
    fitted = layout_of(one).fit(costs, divide(amounts, one.mass()).astype(costs.dtype), epsilon)
    checks += [check_epsilon(epsilon), check_convergence(fitted.converged)]
    return nan_unless_ok(one.mass() * jnp.exp(fitted.logits), status_of(checks)), checks


@quick_jit
def _plans(
    cost: AbstractCost,
    places: AbstractTransport,
    a: Any,
    b: Any,
    epsilon: Array | None,
    allowed: Array | None,
    prices: Prices | None,
) -> tuple[Array, list[Check]]:
    axes = len(places.batch_shape)
    table = jax.eval_shape(over_axes(lambda one: one.amounts(), axes), places)
    prices = prices_for(cost, prices)
    check_shapes(
        prices,
        x=(table, "rows columns"),
        a=(a, "rows"),
        b=(b, "columns"),
        allowed=(allowed, "rows columns"),
    )
    a, b = complete_weights(a, b, table.shape[-2:], table.dtype)
    leaves, structure = jax.tree.flatten(places)

    def price(rows: Array, columns: Array, allowed: Array | None, *own: Array) -> Any:
        return structure.unflatten(own).priced(cost, rows > 0, columns > 0, allowed, prices is None)

    ndims = [1, 1, 2, *(leaf.ndim - axes for leaf in leaves)]
    costs, of_places = broadcast(price, ndims, a.high, b.high, allowed, *leaves)
    costs = costs if allowed is None else jnp.where(allowed, costs, jnp.inf)
    found, checks = solve_transport(DoubleWord(costs), a, b, epsilon, prices=prices)
    return nan_unless_ok(found.plan, status_of([*of_places, *checks])), [*of_places, *checks]
