"""The public `standard_errors`."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxgap._core.broadcast import over_axes
from jaxgap._core.status import Check, nan_unless_ok, raise_on_failure
from jaxgap._core.trees import replace
from jaxgap._costs.base import AbstractLinearCost
from jaxgap._data.observation import AbstractObservation
from jaxgap._data.tables import CELLS, as_clusters
from jaxgap._fit.newton_fit import prepare_newton
from jaxgap._fit.task import Loss, Task, run_task
from jaxgap._fit.variance import MOST_PARAMETERS, estimate_errors, sampling_is_known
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
        cost: The fitted linear model.
        observed: The data that it was fitted to. A table needs a `kind`, or clusters.
        epsilon: As given to `fit`.
        clusters: A label for each cell of a table, in place of the table's own.
        weights: As given to `fit`.
        loss: As given to `fit`.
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
    task = Task.of(cost, observed, epsilon, weights, loss)
    if not task.is_linear or task.cost.parameters.size > MOST_PARAMETERS:
        raise TypeError(f"`cost` must be a linear model of at most {MOST_PARAMETERS:,} parameters.")
    if task.epsilon is None:
        raise ValueError("Standard errors need `epsilon > 0`: the exact gap has no model of noise.")
    if clusters is not None:
        labels = as_clusters(observed.aligner()("clusters", clusters, CELLS))
        task = replace(task, observed=_with_clusters(task.observed, jnp.asarray(labels)))
    if not sampling_is_known(task.observed):
        raise ValueError(
            f"Say how the table arose: build the `{type(observed).__name__}` with kind='counts' if "
            "it counts independent individuals, or with kind='amounts' for flows such as trade; "
            "or pass `clusters`."
        )
    errors, checks = run_task(_standard_errors, task)
    return task.cost.with_parameters(raise_on_failure(errors, checks) if throw else errors)


def _with_clusters(observed: AbstractObservation, labels: Array) -> AbstractObservation:
    if not hasattr(observed, "clusters"):
        raise ValueError(f"`clusters` label the cells of a table, not `{type(observed).__name__}`.")
    shape = jax.eval_shape(
        over_axes(lambda one: one.amounts(), len(observed.batch_shape)), observed
    ).shape
    if labels.shape != shape[len(shape) - labels.ndim :]:
        raise ValueError(f"`clusters` has shape {labels.shape}, but the cells have {shape}.")
    return replace(observed, clusters=jnp.broadcast_to(labels, shape))


@eqx.filter_jit
def _standard_errors(task: Task) -> tuple[Array, list[Check]]:
    stage = prepare_newton(task, "given")
    regression, observed, cost = stage.regression, stage.task.observed, stage.task.cost
    free = jnp.ones(len(regression.units), bool)
    errors, failures = estimate_errors(regression, stage.start.logits, None, observed, free)
    checks = [*stage.obstacles, *stage.design.identification_checks(cost, free), *failures]
    return nan_unless_ok(from_vector(cost, errors), pooled_status(checks)), checks
