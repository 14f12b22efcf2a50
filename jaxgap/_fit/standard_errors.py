"""The public `standard_errors`."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jaxgap._core.status import Check, nan_unless_ok, raise_on_failure
from jaxgap._data.observation import Observation, check_observation
from jaxgap._data.tables import Table
from jaxgap._fit.chart import Linear
from jaxgap._fit.design import from_vector, vector_names
from jaxgap._fit.identification import check_identified
from jaxgap._fit.likelihood import build_model
from jaxgap._fit.task import Loss, Task, as_task, line_up
from jaxgap._fit.variance import estimate_errors, sampling_is_known
from jaxgap._losses.transport_gap import as_weights, pooled_status
from jaxgap._solvers.transport.entropic import as_one_epsilon


def standard_errors(
    cost: Linear,
    observed: Observation,
    epsilon: Any = 1.0,
    clusters: Any = None,
    *,
    weights: Any = None,
    loss: Loss | None = None,
    throw: bool = True,
) -> Any:
    """The standard errors of a cost that `fit` found with `epsilon > 0` and no penalty.

    The formula follows from how the data arose:

    | Data | Formula |
    |---|---|
    | A table with `clusters` | the sandwich over clusters of cells |
    | A table of `kind="amounts"` | the sandwich over cells |
    | A table of `kind="counts"`; `Pairs` under the entropic loss | the inverse Fisher information |
    | `Pairs` under the swap loss | the sandwich over swaps that share a pair |

    Args:
        cost: The fitted built-in model.
        observed: The data that it was fitted to. A table needs a `kind`, or clusters.
        epsilon: As given to `fit`.
        clusters: A label for each cell of a table, in place of the table's own.
        weights: As given to `fit`.
        loss: As given to `fit`.
        throw: Raise on failure, as when `cost` is not the estimate. Otherwise the errors are NaN.

    Returns:
        A model like `cost`, with standard errors in place of its parameters.

    Examples:
        >>> moves = jg.Flows({"abroad": 1 - np.eye(2)}, [[40, 10], [10, 40]], kind="counts")
        >>> found = jg.fit(jg.LinearCost([0]), moves, epsilon=1.0)
        >>> print(jg.standard_errors(found.cost, moves).theta.round(2))
        [0.25]
    """
    check_observation(observed)
    if not isinstance(cost, Linear):
        raise TypeError(f"`cost` must be a built-in cost model, not {type(cost).__name__}.")
    if (epsilon := as_one_epsilon(epsilon)) is None:
        raise ValueError("Standard errors need `epsilon > 0`: the exact gap has no model of noise.")
    if clusters is not None:
        if not isinstance(observed, Table):
            raise ValueError("`clusters` label the cells of a `Coupling` or `Flows`, not `Pairs`.")
        observed = observed.with_clusters(clusters)
    if not sampling_is_known(observed):
        raise ValueError(
            f"Say how the table arose: build the `{type(observed).__name__}` with kind='counts' if "
            "it counts independent individuals, or with kind='amounts' for flows such as trade; "
            "or pass `clusters`."
        )
    task = as_task(cost, observed, as_weights(weights, observed), epsilon, loss)
    errors, checks = _standard_errors(task)
    return from_vector(cost, raise_on_failure(errors, checks) if throw else errors)


@eqx.filter_jit
def _standard_errors(task: Task) -> tuple[Array, list[Check]]:
    task, checks = line_up(task)
    model, of_costs = build_model(task)
    free = jnp.ones(len(model.units), bool)
    likelihood, logits = model.likelihood, model.logits
    expansion = likelihood.expand(logits, likelihood.follow(logits, likelihood.features, 0.0))
    errors, failures = estimate_errors(model, expansion, task.observed, free)
    identified = check_identified(model.spread, free, vector_names(task.cost, task.observed))
    checks = [*checks, *of_costs, *identified, *failures]
    return nan_unless_ok(errors, pooled_status(checks)), checks
