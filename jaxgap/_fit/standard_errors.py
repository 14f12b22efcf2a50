"""The public `standard_errors`."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgap._core.broadcast import over_axes
from jaxgap._core.loops import is_traced
from jaxgap._core.status import Check, Status, nan_unless_ok, raise_on_failure
from jaxgap._core.trees import replace
from jaxgap._costs.base import AbstractLinearCost
from jaxgap._data.codes import as_clusters
from jaxgap._data.observation import AbstractObservation, Variance, check_sampling
from jaxgap._data.tables import CELLS
from jaxgap._fit.newton_fit import prepare_newton
from jaxgap._fit.task import Controls, Loss, Penalty, Task, run_task
from jaxgap._fit.variance import (
    MOST_PARAMETERS,
    NOT_THE_ESTIMATE,
    estimate_variance,
    sampling_is_known,
)
from jaxgap._fit.vectors import from_vector
from jaxgap._losses.transport_gap import pooled_status


def standard_errors(
    cost: AbstractLinearCost,
    observed: AbstractObservation,
    epsilon: Any = 1.0,
    clusters: Any = None,
    *,
    weights: Any = None,
    loss: Loss | None = None,
    variance: Variance | None = None,
    throw: bool = True,
) -> Any:
    """The standard errors of a cost that `fit` found with `epsilon > 0` and no penalty.

    The formula follows from how the data arose:

    | Data | Formula |
    |---|---|
    | A table with `clusters` | the corrected sandwich over clusters of cells |
    | A table of `kind="amounts"` | the corrected sandwich over cells |
    | A table of `kind="counts"`; `Pairs` under the entropic loss | the inverse Fisher information |
    | `Pairs` under the swap loss | the sandwich over swaps that share a pair |

    Args:
        cost: The fitted linear model.
        observed: The data that it was fitted to. A table needs a `kind`, or clusters.
        epsilon: As given to `fit`.
        clusters: A label for each cell of a table, in place of the table's own. Several ways
            are given as to `Flows`. A `FlowList` takes one for each allowed row.
        weights: As given to `fit`.
        loss: As given to `fit`.
        variance: `"corrected"` or the plain `"sandwich"`, in place of the table's own choice.
        throw: Raise on failure, as when `cost` is not the estimate. Otherwise the errors are NaN.

    Returns:
        A model like `cost`, with standard errors in place of its parameters.

    Raises:
        ValueError: If the data do not say how they arose.
        SolveError: If `cost` is not their estimate, or they have too few cells or clusters.

    Examples:
        >>> moves = jg.Flows({"abroad": 1 - np.eye(2)}, [[40, 10], [10, 40]], kind="counts")
        >>> found = jg.fit(jg.LinearCost([0]), moves, epsilon=1.0)
        >>> print(jg.standard_errors(found.cost, moves).theta.round(2))
        [0.25]
    """
    check_sampling(None, variance)
    task = Task.of(cost, observed, epsilon, weights, loss)
    if not task.is_linear or task.cost.parameters.size > MOST_PARAMETERS:
        raise TypeError(f"`cost` must be a linear model of at most {MOST_PARAMETERS:,} parameters.")
    if task.epsilon is None:
        raise ValueError("Standard errors need `epsilon > 0`: the exact gap has no model of noise.")
    if clusters is not None:
        task = replace(task, observed=_with_clusters(observed, clusters).unlabelled())
    if not sampling_is_known(task.observed):
        raise ValueError(
            f"Say how the table arose: build the `{type(observed).__name__}` with kind='counts' if "
            "it counts independent individuals, or with kind='amounts' for flows such as trade; "
            "or pass `clusters`."
        )
    variance, values = variance or observed.option("variance"), task.cost.parameters
    is_separated = not is_traced(values) and np.isnan(values).any()
    errors, checks = run_task(_by_refitting if is_separated else _standard_errors, task, variance)
    return task.cost.with_parameters(raise_on_failure(errors, checks) if throw else errors)


def _with_clusters(observed: AbstractObservation, clusters: Any) -> AbstractObservation:
    if not hasattr(observed, "clusters"):
        raise ValueError(f"`clusters` label the cells of a table, not `{type(observed).__name__}`.")
    amounts = over_axes(lambda one: one.amounts(), len(observed.batch_shape))
    shape = jax.eval_shape(amounts, observed).shape

    def spread(labels: Array) -> Array:
        if labels.shape != shape[len(shape) - labels.ndim :]:
            raise ValueError(f"`clusters` has shape {labels.shape}, but the cells have {shape}.")
        return jnp.broadcast_to(labels, shape)

    axes = CELLS if len(shape) > 1 else "index"
    labels = as_clusters(observed.aligner(), clusters, axes, len(shape))
    return replace(observed, clusters=jax.tree.map(spread, labels))


@eqx.filter_jit
def _standard_errors(task: Task, variance: Variance | None) -> tuple[Array, list[Check]]:
    stage = prepare_newton(task, "given")
    regression, observed, cost = stage.regression, stage.task.observed, stage.task.cost
    free, logits = jnp.ones(len(regression.units), bool), stage.start.logits
    found, failures = estimate_variance(regression, logits, None, observed, free, variance)
    checks = [*stage.obstacles, *stage.design.identification_checks(cost, free), *failures]
    return nan_unless_ok(from_vector(cost, found.errors), pooled_status(checks)), checks


def _by_refitting(task: Task, variance: Variance | None) -> tuple[Array, list[Check]]:
    """A cost that lost parameters to separation does not say which cells went with them."""
    stage = replace(prepare_newton(task, "guess"), variance=variance)
    found, checks, _ = stage.solve(stage.start, Penalty(), Controls())
    given, own, errors = (m.parameters for m in (task.cost, found.cost, found.standard_errors))
    agrees = jnp.where(jnp.isnan(own), jnp.isnan(given), jnp.abs(given - own) <= errors / 2)
    checks = [*checks, Check(~agrees.all(), Status.INVALID_INPUT, NOT_THE_ESTIMATE)]
    return nan_unless_ok(errors, pooled_status(checks)), checks
