"""`predict`: the matching or plan for new points or margins."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from jaxgap._core.batching import map_problems
from jaxgap._core.buckets import NARROW, bucket, padded, padded_mask
from jaxgap._core.cores import across_cores
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.inputs import as_mask, batch_shape, broadcast_batch
from jaxgap._core.labels import Aligner
from jaxgap._core.loops import cond, is_transformed, while_loop
from jaxgap._core.precision import in_enough_precision
from jaxgap._core.sparse import Pattern
from jaxgap._core.status import Check, Status, raise_on_failure, status_of
from jaxgap._core.trees import quick_jit
from jaxgap._costs.base import AbstractCost, CostLike
from jaxgap._costs.clouds import MOST_STORED_IF_THIN, Cloud, Clouds, check_resolution
from jaxgap._costs.distance import Partners, SquaredDistance
from jaxgap._costs.wrapped import as_cost
from jaxgap._data.allowed import Allowed, axes_of, count_pairs, read_allowed, table_of
from jaxgap._data.open_pairs import pairs_among
from jaxgap._data.points import Side, in_order_of, read_sides
from jaxgap._fit.plans import predict_plan, prices_for
from jaxgap._solvers.assignment.match import Matched, match
from jaxgap._solvers.assignment.passes import inverse
from jaxgap._solvers.prices import Prices, Unmatched, check_values, read_prices
from jaxgap._solvers.transport.entropic import as_one_epsilon

_INVALID = "A point or a cost is NaN or infinite. Leave such points out with `x_mask` or `y_mask`."
_INFEASIBLE = (
    "`allowed` leaves no way to match every point of the smaller side. Pass `unmatched='fewest'`, "
    "or a price, to leave points out."
)
_OWED = "Not all the points that `unmatched` prices at +inf can be matched. Give finite prices."


def predict(
    cost: CostLike,
    x: Any,
    y: Any = None,
    *,
    a: Any = None,
    b: Any = None,
    epsilon: Any = None,
    x_mask: Any = None,
    y_mask: Any = None,
    allowed: Any = None,
    unmatched: Unmatched = None,
    throw: bool = True,
) -> Array:
    """The matching or the plan that a cost predicts.

    Two clouds alone get their least-cost matching: `x[i]` goes with `y[columns[i]]`. With an
    `epsilon`, the answer is a plan between the margins `a` and `b`.

    Args:
        cost: A cost model, such as the `cost` of a `Fit`.
        x: Points of shape `(..., n, d)`. Leading axes hold separate groups. For a plan it may also
            be an observation, which brings its own `allowed` and margins, or the `features` of
            `Flows`. Then leave out `y`.
        y: Points of shape `(..., m, e)`. In a matching with `n != m`, the cost's u(x) + v(y)
            decides who is left out, and one-to-one observations say nothing of that part.
        a: The plan's row sums. The default is the observed ones, or else equal weights.
        b: Its column sums, with the same total unless points may be left unmatched.
        epsilon: The `epsilon` of the fit, which may be 0.
        x_mask: In a matching, True for the real points of `x`. The others may hold anything, as
            may points of weight zero in a plan.
        y_mask: The same for `y`.
        allowed: False for forbidden pairs, of shape `(..., n, m)`. It may be sparse, as for
            `assign`, and a matching then prices only its entries.
        unmatched: The price of leaving a point out, as in `assign`; or a unit of mass, as in
            `transport`. The default is the model's `unmatched_price`, if it has one.
        throw: Raise on failure. Otherwise a failed matching is all -1, and a failed plan NaN.

    Returns:
        `columns`, with -1 for a point left unmatched; or the plan, of shape `(..., n, m)`.

    Raises:
        SolveError: If a point or a cost is NaN, or `allowed` leaves no answer.

    Examples:
        >>> jg.predict(jg.DiagonalCost([1]), [0, 1, 2], [7, 5, 6]).tolist()
        [1, 2, 0]
        >>> jg.predict(jg.DiagonalCost([1]), [0, 1, 2], [2, 9, 0], unmatched=1).tolist()
        [2, -1, 0]
        >>> print(jg.predict(jg.DiagonalCost([2]), [0, 1], [0, 1], a=[50, 50], epsilon=1).round())
        [[37. 13.]
         [13. 37.]]
    """
    cost = as_cost("cost", cost)
    if epsilon is not None:
        if x_mask is not None or y_mask is not None:
            raise ValueError("A plan takes no masks: give such points zero weight in `a` or `b`.")
        found, checks = predict_plan(cost, x, y, a, b, as_one_epsilon(epsilon), allowed, unmatched)
    elif y is None or a is not None or b is not None:
        raise ValueError(
            "For a plan, pass the `epsilon` of the fit. For a matching, pass `x`, `y`."
        )
    else:
        align = Aligner(lenient="coordinates")
        *sides, names = read_sides(x, y, align)
        masks = (
            as_mask("x_mask", align("x_mask", x_mask, "rows")),
            as_mask("y_mask", align("y_mask", y_mask, "columns")),
            read_allowed(align, allowed, (sides[0].points.shape[-2], sides[1].points.shape[-2])),
        )
        sides = list(map(in_order_of, (cost, cost), "xy", sides, names))
        prices = read_prices(unmatched, align)
        is_frame = all(s.points.ndim == 2 and len(s.points) <= NARROW for s in sides)
        on_host = not (isinstance(x, Array) or isinstance(y, Array) or is_transformed())
        solve = _padded_matchings if is_frame and on_host else _shared_matchings
        found, checks = solve(cost, *sides, *masks, prices)
    return raise_on_failure(found, checks) if throw else found


def _padded_matchings(cost: AbstractCost, *problem: Any) -> tuple[Array, list[Check]]:
    """With one of a few numbers of points, so that a stream of frames compiles few programs."""
    x, y, x_mask, y_mask, allowed, prices = problem
    batch_shape(**_axes(*problem))
    (n, _), (m, _) = x.points.shape, y.points.shape
    size = bucket(max(n, m))
    sides = jax.tree.map(lambda part: padded(part, size, part.shape[1]), (x, y))
    masks = padded_mask(x_mask, n, size), padded_mask(y_mask, m, size)
    allowed = table_of(allowed)
    rest = (
        None if allowed is None else padded(allowed, size, size),
        prices and prices.padded(size, size),
    )
    columns, checks = in_enough_precision(_matchings, cost, *sides, *masks, *rest)
    return jax.device_put(np.asarray(columns)[..., :n]), checks


def _shared_matchings(cost: AbstractCost, *problem: Any) -> tuple[Array, list[Check]]:
    x, y, *options, _ = problem
    batch, n, m = batch_shape(**_axes(*problem)), x.points.shape[-2], y.points.shape[-2]
    axes = [len(own.split()) for _, own in _axes(*problem).values()]
    cells = count_pairs(options[-1], n, m)
    solve = partial(across_cores, _matchings, batch, cells, (None, *axes[:5], 1))
    return in_enough_precision(solve, cost, *problem)


@quick_jit
def _matchings(
    cost: AbstractCost,
    x: Side,
    y: Side,
    x_mask: Array | None,
    y_mask: Array | None,
    allowed: Array | None,
    prices: Prices | None,
) -> tuple[Array, list[Check]]:
    prices = prices_for(cost, prices)
    arrays = broadcast_batch(**_axes(x, y, x_mask, y_mask, allowed, prices))
    if prices is not None:
        arrays[-2:] = [Prices(*arrays[-2:], fewest=prices.fewest)]
    is_dense = prices is None and not isinstance(allowed, Pattern)
    solve = Partial(_match_one if is_dense else _match_some, cost)
    return map_problems(solve, tuple(arrays), arrays[0].points.ndim - 2)


def _axes(
    x: Side, y: Side, x_mask: Any, y_mask: Any, allowed: Any, prices: Prices | None
) -> dict[str, tuple[Any, str]]:
    return {
        "x": (x, "rows x_coordinates"),
        "y": (y, "columns y_coordinates"),
        "x_mask": (x_mask, "rows"),
        "y_mask": (y_mask, "columns"),
        "allowed": axes_of(allowed, "rows columns"),
        **({} if prices is None else prices.axes()),
    }


def _cloud(side: Side, mask: Array | None) -> Cloud:
    return Cloud(*side, jnp.ones(len(side.points), bool) if mask is None else mask)


def _check_finite(x: Cloud, y: Cloud, status: Any) -> Check:
    finite = x.is_finite().all() & y.is_finite().all()
    return Check(~finite | (status == Status.INVALID_INPUT), Status.INVALID_INPUT, _INVALID)


def _match_some(
    cost: AbstractCost,
    x_side: Side,
    y_side: Side,
    x_mask: Array | None,
    y_mask: Array | None,
    allowed: Allowed,
    prices: Any = None,
) -> tuple[Array, list[Check]]:
    x, y = _cloud(x_side, x_mask), _cloud(y_side, y_mask)
    pairs = pairs_among(allowed, x.real, y.real)
    if prices is None and not pairs.are_open.size:
        return jnp.full(len(x.points), -1, "int32"), []
    costs = pairs.costs(cost, x, y)
    costs = costs if allowed is None else jnp.where(pairs.are_open, costs, jnp.inf)
    found, _ = pairs.matched(DoubleWord(costs), prices, x_mask, y_mask)
    checks = [
        check_values(found.mispriced),
        _check_finite(x, y, found.status),
        *check_resolution(cost, x, y, False),
        Check(
            found.status != Status.OK, Status.INFEASIBLE, _INFEASIBLE if prices is None else _OWED
        ),
    ]
    return jnp.where(status_of(checks) == Status.OK, found.columns, -1), checks


def _match_one(
    cost: AbstractCost,
    x_side: Side,
    y_side: Side,
    x_mask: Array | None,
    y_mask: Array | None,
    allowed: Array | None,
) -> tuple[Array, list[Check]]:
    n, m = len(x_side.points), len(y_side.points)
    if 0 in (n, m):
        return jnp.full(n, -1, "int32"), []
    x, y = _cloud(x_side, x_mask), _cloud(y_side, y_mask)
    # Adding u(x) + v(y) is harmless only when every point gets a partner.
    unmasked = x_mask is None and y_mask is None
    balanced = n == m if unmasked else x.real.sum() == y.real.sum()
    clouds = Clouds.centred(cost, x, y, None, balanced)
    distance = SquaredDistance.of(cost, clouds.x, clouds.y)

    def solve(clouds: Clouds) -> Matched:
        if balanced is True:
            return clouds.matched(cost, None, allowed, None)
        true_costs = Partial(cost.pairwise, clouds.x, clouds.y)
        if distance is None or unmasked:
            costs = true_costs()
        else:
            costs = cond(balanced, lambda: clouds.costs(cost, None), true_costs)
        costs = DoubleWord(costs if allowed is None else jnp.where(allowed, costs, jnp.inf))
        return match(costs, x_mask, y_mask)

    def improve(state: tuple) -> tuple:
        """A rough matching tells which far clusters go together, and a second is then precise."""
        assert distance is not None
        found = solve(clouds._replace(partners=state[0]))
        of_rows, of_columns = found.columns, inverse(found.columns, m)
        partners = Partners(
            *(jnp.where(p < 0, p[jnp.argmax(p >= 0)], p) for p in (of_rows, of_columns))
        )
        again = (state[1] == 0) & balanced & distance.has_shifted_clusters(partners)
        return partners, jnp.where(again, 1, 2).astype("int32"), found.columns, found.status

    if distance is None or balanced is False or max(n, m) > MOST_STORED_IF_THIN:
        columns, *_, status = solve(clouds)
    else:
        start = distance.nearest_partners(), np.int32(0), jnp.zeros(n, "int32"), np.int32(0)
        *_, columns, status = while_loop(lambda state: state[1] < 2, improve, start)
    checks = [
        _check_finite(x, y, status),
        *check_resolution(cost, x, y, balanced),
        Check(status != Status.OK, Status.INFEASIBLE, _INFEASIBLE),
    ]
    return jnp.where(status_of(checks) == Status.OK, columns, -1), checks
