"""The plan that a cost predicts for points, features or an observation, between any margins."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxgap._core.broadcast import broadcast, over_axes
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.inputs import as_floats, as_mask, as_points, batch_shape
from jaxgap._core.labels import check_label_order
from jaxgap._core.numerics import product
from jaxgap._core.status import Check, Status, nan_unless_ok, status_of
from jaxgap._core.trees import quick_jit
from jaxgap._costs.costs import CostModel
from jaxgap._costs.pricing import check_scale, cost_matrix, tidy_cloud
from jaxgap._data.observation import Observation
from jaxgap._data.tables import Flows, Table, as_features, check_feature_order, theta_for
from jaxgap._solvers.transport.entropic import as_one_epsilon
from jaxgap._solvers.transport.transport import complete_weights, solve_transport

_NOT_FINITE = "A point that the margins give mass is NaN or infinite."


def predict_plan(
    cost: CostModel, x: Any, y: Any, a: Any, b: Any, epsilon: Any, allowed: Any
) -> tuple[Array, list[Check]]:
    """`predict` with an `epsilon`. Never raises on values."""
    sides = {
        "x": (x, "rows columns" if y is None else "rows coordinates"),
        "y": (y, "columns coordinates"),
    }
    check_label_order(**sides, a=(a, "rows"), b=(b, "columns"), allowed=(allowed, "rows columns"))
    a, b = (None if w is None else as_floats(name, w) for name, w in (("a", a), ("b", b)))
    allowed = as_mask("allowed", allowed)
    if isinstance(x, Observation):
        if y is not None:
            raise ValueError("An observation holds both sides: leave out `y`.")
        places, names = x, x.names if isinstance(x, Flows) else ()
    elif y is None:
        features, names = as_features(x)
        places = (features,)
    else:
        places, names = (as_points("x", x), as_points("y", y)), ()
    check_feature_order(cost, names)
    return _plan(cost, places, a, b, as_one_epsilon(epsilon), allowed)


@quick_jit
def _plan(
    cost: CostModel, places: Any, a: Any, b: Any, epsilon: Array | None, allowed: Any
) -> tuple[Array, list[Check]]:
    of_table = []
    if isinstance(places, Table) and (a is None or b is None):
        of_table = [over_axes(Table.check_plan, len(places.batch_shape))(places)]
    if isinstance(places, Observation):
        seen = over_axes(lambda one: one.margins(), len(places.batch_shape))(places)
        a, b = seen[0] if a is None else a, seen[1] if b is None else b
        allowed = places.allowed if allowed is None else allowed
        places = (places.features,) if isinstance(places, Flows) else (places.x, places.y)  # pyright: ignore[reportAttributeAccessIssue]
    margins = {"a": (a, "rows"), "b": (b, "columns"), "allowed": (allowed, "rows columns")}
    a, b = (None if w is None else DoubleWord(w) for w in (a, b))
    if len(places) == 1:
        batch_shape(features=(places[0], "rows columns features"), **margins)
        a, b = complete_weights(a, b, places[0].shape[-3:-1], places[0].dtype)
        costs, of_points = product(places[0], theta_for(cost, places[0])), []
    else:
        x, y = places
        batch_shape(x=(x, "rows x_coordinates"), y=(y, "columns y_coordinates"), **margins)
        a, b = complete_weights(a, b, (x.shape[-2], y.shape[-2]), x.dtype)
        costs, of_points = broadcast(partial(_price, cost), [2, 2, 1, 1], x, y, a.high, b.high)
    costs = costs if allowed is None else jnp.where(allowed, costs, jnp.inf)
    found, checks = solve_transport(DoubleWord(costs), a, b, epsilon)
    checks = [*of_table, *of_points, *checks]
    return nan_unless_ok(found.plan, status_of(checks)), checks


def _price(cost: CostModel, x: Array, y: Array, a: Array, b: Array) -> tuple[Array, list[Check]]:
    """The costs up to u(x) + v(y), and the checks of the points that have mass."""
    finite = jnp.isfinite(x).all(where=a[:, None] > 0) & jnp.isfinite(y).all(where=b[:, None] > 0)
    checks = [Check(~finite, Status.INVALID_INPUT, _NOT_FINITE), check_scale(x, a, y, b)]
    return cost_matrix(cost, tidy_cloud(cost, x, a), tidy_cloud(cost, y, b)), checks
