"""The arguments of a fit with `epsilon > 0`: converted, checked and lined up."""

import math
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from jaxgap._core.inputs import as_floats, is_traced
from jaxgap._core.status import Check, Status
from jaxgap._core.trees import refuse_derivatives
from jaxgap._data.observation import Observation
from jaxgap._data.pairs import Pairs
from jaxgap._fit.chart import Linear, parameters_of, with_parameters
from jaxgap._fit.normalization import Normalization
from jaxgap._losses.transport_gap import pool_along_one_axis
from jaxgap._solvers.transport.entropic import check_epsilon

NO_DERIVATIVE = "A fit and its standard errors have no derivative. Differentiate `transport_gap`."

Loss = Literal["entropic", "swap"]

# A fit holds about thirty numbers a cell, and factorises a matrix of the parameters each step.
_MOST_CELLS, _MOST_PARAMETERS = 2**27, 4096
_BAD_PENALTY = "`l1` and `ridge` must be finite and non-negative."


class Task(NamedTuple):
    """All the arguments but the penalties and the controls of the search."""

    cost: Any
    observed: Observation
    weights: Array | None
    epsilon: Float[Array, ""]
    loss: Loss
    normalization: Normalization
    bounds: Any


def as_task(
    cost: Any,
    observed: Observation,
    weights: Array | None,
    epsilon: Array,
    loss: str | None,
    normalization: Normalization = "chance",
    bounds: Any = None,
) -> Task:
    observed, weights = jax.tree.map(_leave_to_the_compiler, (observed, weights))
    loss = _choose_loss(observed, loss)
    return refuse_derivatives(
        Task(cost, observed, weights, epsilon, loss, normalization, bounds), NO_DERIVATIVE
    )


class Penalties(NamedTuple):
    """The strengths, each a number or shaped like the parameters. None is no penalty."""

    l1: Array | None
    ridge: Array | None


def as_penalties(l1: Any, ridge: Any) -> Penalties:
    strengths = {"l1": l1, "ridge": ridge}
    arrays = (None if s is None else as_floats(name, s) for name, s in strengths.items())
    return refuse_derivatives(Penalties(*arrays), NO_DERIVATIVE)


def check_strengths(strengths: Array) -> Check:
    valid = jnp.all((strengths >= 0) & (strengths < jnp.inf))
    return Check(~valid, Status.INVALID_INPUT, _BAD_PENALTY)


def count_cells(cost: Linear, observed: Observation) -> int:
    """The cells of observations along one axis. It raises if the model does not suit them."""
    return jax.eval_shape(jax.vmap(lambda one: one.costs(cost)), observed).size


def line_up(task: Task) -> tuple[Task, list[Check]]:
    """A linear model's task in one precision, with the observations along one axis.

    Its weights become shares that sum to one.
    """
    observed, shares, checks = pool_along_one_axis(task.observed, task.weights)
    values, cells = parameters_of(task.cost), count_cells(task.cost, observed)
    if cells > _MOST_CELLS or values.size > _MOST_PARAMETERS:
        raise ValueError(
            f"With `epsilon > 0` the limits are {_MOST_CELLS:,} cells and {_MOST_PARAMETERS:,} "
            f"parameters, but here are {cells:,} and {values.size:,}. Split large groups of pairs "
            "into smaller ones, which the swap loss fits without bias."
        )
    data = jax.tree.leaves(eqx.filter(observed, eqx.is_inexact_array))
    dtype = jnp.result_type(values, *data)
    cost, epsilon = with_parameters(task.cost, values.astype(dtype)), task.epsilon.astype(dtype)
    task = task._replace(
        cost=cost, observed=observed, weights=shares.astype(dtype), epsilon=epsilon
    )
    return task, [check_epsilon(epsilon), *checks]


def _choose_loss(observed: Observation, loss: str | None) -> Loss:
    """By default, swaps for several groups of pairs: there the entropic estimate is biased."""
    if loss is None:
        # `allowed` can split one group into many.
        several = math.prod(observed.batch_shape) > 1 or observed.allowed is not None
        return "swap" if several and isinstance(observed, Pairs) else "entropic"
    if loss not in ("entropic", "swap"):
        raise ValueError(f"`loss` must be 'entropic' or 'swap', not {loss!r}.")
    if loss == "swap" and not isinstance(observed, Pairs):
        raise ValueError(f"The swap loss is for `Pairs`, not `{type(observed).__name__}`.")
    return loss


def _leave_to_the_compiler(array: Array) -> Array:
    """The array without explicit mesh axes, which the sums over cells cannot be typed for."""
    mesh = jax.typeof(array).sharding.mesh
    if not mesh.explicit_axes:
        return array
    if is_traced(array) or not jax.sharding.get_abstract_mesh().empty:
        return jax.reshard(array, NamedSharding(mesh, PartitionSpec()))
    placed: Any = array.sharding
    automatic = Mesh(placed.mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    return jax.device_put(array, NamedSharding(automatic, placed.spec))
