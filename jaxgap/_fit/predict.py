"""`predict`: the matching or plan for new points or margins."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array

from jaxgap._core.batching import map_problems
from jaxgap._core.inputs import as_mask, as_points, broadcast_batch
from jaxgap._core.labels import check_label_order
from jaxgap._core.status import Check, Status, raise_on_failure, status_of
from jaxgap._core.trees import quick_jit
from jaxgap._costs.costs import CostModel, as_callable
from jaxgap._costs.matching import match_points
from jaxgap._costs.pricing import check_scale, tidy_cloud
from jaxgap._fit.plans import predict_plan

_INVALID = "A point or a cost is NaN or infinite. Leave such points out with `x_mask` or `y_mask`."
_INFEASIBLE = "`allowed` leaves no way to match every point of the smaller side."


def predict(
    cost: CostModel,
    x: Any,
    y: Any = None,
    *,
    a: Any = None,
    b: Any = None,
    epsilon: Any = None,
    x_mask: Any = None,
    y_mask: Any = None,
    allowed: Any = None,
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
        b: Its column sums, with the same total.
        epsilon: The `epsilon` of the fit, which may be 0.
        x_mask: In a matching, True for the real points of `x`. The others may hold anything, as
            may points of weight zero in a plan.
        y_mask: The same for `y`.
        allowed: False for forbidden pairs, of shape `(..., n, m)`.
        throw: Raise on failure. Otherwise a failed matching is all -1, and a failed plan NaN.

    Returns:
        `columns`, with -1 for a point left unmatched; or the plan, of shape `(..., n, m)`.

    Examples:
        >>> jg.predict(jg.DiagonalCost([1]), [0, 1, 2], [7, 5, 6]).tolist()
        [1, 2, 0]
        >>> print(jg.predict(jg.DiagonalCost([2]), [0, 1], [0, 1], a=[50, 50], epsilon=1).round())
        [[37. 13.]
         [13. 37.]]
    """
    if epsilon is not None:
        if x_mask is not None or y_mask is not None:
            raise ValueError("A plan takes no masks: give such points zero weight in `a` or `b`.")
        plan, checks = predict_plan(as_callable("cost", cost), x, y, a, b, epsilon, allowed)
        return raise_on_failure(plan, checks) if throw else plan
    if y is None or a is not None or b is not None:
        raise ValueError(
            "For a plan, pass the `epsilon` of the fit. For a matching, pass `x`, `y`."
        )
    check_label_order(
        x=(x, "rows coordinates"), y=(y, "columns coordinates"), allowed=(allowed, "rows columns")
    )
    columns, checks = _predict(
        as_callable("cost", cost),
        as_points("x", x),
        as_points("y", y),
        as_mask("x_mask", x_mask),
        as_mask("y_mask", y_mask),
        as_mask("allowed", allowed),
    )
    return raise_on_failure(columns, checks) if throw else columns


@quick_jit
def _predict(
    cost: CostModel, x: Array, y: Array, x_mask: Any, y_mask: Any, allowed: Any
) -> tuple[Array, list[Check]]:
    arrays = broadcast_batch(
        x=(x, "rows x_coordinates"),
        y=(y, "columns y_coordinates"),
        x_mask=(x_mask, "rows"),
        y_mask=(y_mask, "columns"),
        allowed=(allowed, "rows columns"),
    )
    return map_problems(Partial(_match_one, cost), tuple(arrays), arrays[0].ndim - 2)


def _match_one(
    cost: CostModel, x: Array, y: Array, x_mask: Any, y_mask: Any, allowed: Any
) -> tuple[Array, list[Check]]:
    if 0 in (len(x), len(y)):
        return jnp.full(len(x), -1, "int32"), []
    real_x, real_y = (
        jnp.ones(len(points), bool) if mask is None else mask
        for points, mask in ((x, x_mask), (y, y_mask))
    )
    finite = jnp.isfinite(x).all(where=real_x[:, None]) & jnp.isfinite(y).all(where=real_y[:, None])
    # Moving a cloud adds u(x) + v(y), which is harmless only when every point gets a partner.
    tidy = partial(tidy_cloud, cost, centre=real_x.sum() == real_y.sum())
    found = match_points(cost, tidy(x, real_x), tidy(y, real_y), x_mask, y_mask, allowed)
    checks = [
        Check(~finite | (found.status == Status.INVALID_INPUT), Status.INVALID_INPUT, _INVALID),
        check_scale(x, real_x, y, real_y),
        Check(found.status != Status.OK, Status.INFEASIBLE, _INFEASIBLE),
    ]
    return jnp.where(status_of(checks) == Status.OK, found.columns, -1), checks
