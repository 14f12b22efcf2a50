"""The arguments of a fit: converted, checked and lined up."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxgap._ambiguity.base import AmbiguitySet, worst_cases
from jaxgap._core.batching import map_problems
from jaxgap._core.broadcast import without_explicit_axes
from jaxgap._core.inputs import as_floats
from jaxgap._core.labels import Aligner, Labels
from jaxgap._core.precision import in_enough_precision
from jaxgap._core.status import Check, Status
from jaxgap._core.trees import as_data, as_parameters, refuse_derivatives, replace
from jaxgap._costs.base import AbstractCost, CostLike
from jaxgap._costs.wrapped import as_cost
from jaxgap._data.observation import AbstractObservation, along_one_axis, check_observation
from jaxgap._losses.transport_gap import as_weights, pooling_shares
from jaxgap._optimize.constraints import as_bounds
from jaxgap._solvers.transport.entropic import as_one_epsilon, check_epsilon

Result = TypeVar("Result")
Loss = Literal["exact", "hinge", "perturbed", "entropic", "swap"]
Normalization = str | int | tuple[int, ...]

_NO_DERIVATIVE = "A fit and its standard errors have no derivative. Differentiate `transport_gap`."


class Controls(NamedTuple):
    """What steers the search, and leaves the minimum alone."""

    optimizer: optax.GradientTransformation | None = None
    batch_size: int | None = None
    key: PRNGKeyArray | None = None
    max_steps: int = 10_000
    progress: bool = False

    def plain(self) -> "Controls":
        """For a descent that only serves the fit, and takes the default method on all its data."""
        return Controls(max_steps=self.max_steps, progress=self.progress)


class Penalty(NamedTuple):
    """The strengths, each a number or shaped like the parameters. None is no penalty."""

    l1: Array | None = None
    ridge: Array | None = None

    @staticmethod
    def of(l1: Any, ridge: Any, cost: AbstractCost, leading: str = "") -> "Penalty":
        given = {"l1": l1, "ridge": ridge}
        strengths = {name: by_name(name, s, cost, leading) for name, s in given.items()}
        arrays = (None if s is None else as_floats(name, s) for name, s in strengths.items())
        return refuse_derivatives(Penalty(*arrays), _NO_DERIVATIVE)

    def is_absent(self) -> bool:
        return self.l1 is None and self.ridge is None

    def like(self, values: Array) -> tuple[Array, Array]:
        """Both strengths, in the shape of these parameters."""
        for name, strength in self._asdict().items():
            if strength is not None and strength.shape not in ((), values.shape):
                raise ValueError(
                    f"`{name}` has shape {strength.shape}, but needs () or {values.shape}."
                )
        l1, ridge = (jnp.full_like(values, 0 if s is None else s) for s in self)
        return l1, ridge

    def __call__(self, parameters: PyTree) -> Array | float:
        def of_leaf(values: Array) -> Array:
            l1, ridge = self.like(values)
            return jnp.sum(l1 * values * jnp.sign(values) + ridge * values**2 / 2)

        return 0.0 if self.is_absent() else sum(map(of_leaf, jax.tree.leaves(parameters)))

    def checks(self) -> list[Check]:
        message = "`l1` and `ridge` must be finite and non-negative."
        valid = (jnp.all((s >= 0) & (s < jnp.inf)) for s in jax.tree.leaves(self))
        return [Check(~ok, Status.INVALID_INPUT, message) for ok in valid]


class Task(eqx.Module):
    """What to fit to what, by which loss and within which constraints."""

    cost: Any
    observed: AbstractObservation
    weights: Array | None
    epsilon: Float[Array, ""] | None
    bounds: Any
    ambiguity: AmbiguitySet | None
    loss: Loss = eqx.field(static=True)
    normalization: Normalization = eqx.field(static=True)

    @staticmethod
    def of(
        cost: CostLike,
        observed: AbstractObservation,
        epsilon: Any,
        weights: Any,
        loss: Loss | None,
        normalization: Normalization = "chance",
        bounds: Any = None,
        ambiguity: AmbiguitySet | None = None,
    ) -> "Task":
        check_observation(observed)
        model: Any = as_parameters(as_cost("cost", as_parameters(cost)))
        if model.is_linear:
            model = model.with_parameters(as_floats(model.parameter, model.parameters))
        if not any(map(eqx.is_inexact_array, jax.tree.leaves(model))):
            raise ValueError("`cost` holds no float arrays, so there is nothing to fit.")
        if ambiguity is not None and not isinstance(ambiguity, AmbiguitySet):
            raise TypeError(
                f"`ambiguity` must be an ambiguity set, not {type(ambiguity).__name__}."
            )
        model, epsilon = model.labelled(observed.labels()), as_one_epsilon(epsilon)
        data = observed.unlabelled(), as_weights(weights, observed)
        if isinstance(bounds, list | tuple):
            bounds = tuple(by_name("bounds", end, model) for end in bounds)
        bounds = as_data("bounds", bounds)
        if not isinstance(normalization, str):
            normalization = tuple(np.atleast_1d(normalization).tolist())
        if epsilon is None and normalization != "chance" and observed.option("oracle") is None:
            loss = loss or "exact"  # A margin has no meaning on a scale that is fixed.
        name = _choose_loss(observed, epsilon, loss)
        task = Task(model, *data, epsilon, bounds, ambiguity, name, normalization)
        if normalization != "chance" and not task.is_linear:
            raise ValueError("`normalization` needs a model that is linear in its parameters.")
        return refuse_derivatives(task, _NO_DERIVATIVE)

    @property
    def is_linear(self) -> bool:
        return self.cost.is_linear

    def pooled(self) -> tuple["Task", list[Check]]:
        """With the observations along one axis and weights that sum to one, in one precision."""
        shares, checks = pooling_shares(self.observed, self.weights)
        observed, shares = along_one_axis(self.observed), shares.ravel()
        cost, epsilon, ball = self.cost, self.epsilon, self.ambiguity
        if self.is_linear:
            floats = jax.tree.leaves(eqx.filter(observed, eqx.is_inexact_array))
            dtype = jnp.result_type(cost.parameters, *floats)
            cost, shares = cost.with_parameters(cost.parameters.astype(dtype)), shares.astype(dtype)
        checks = [*jax.vmap(lambda one: one.checks(cost))(observed), *checks]
        if epsilon is not None:
            epsilon, checks = epsilon.astype(shares.dtype), [check_epsilon(epsilon), *checks]
        if ball is not None:
            if ball.nominal is not None and self.weights is not None:
                raise ValueError(
                    "`weights` would be the nominal of `ambiguity`, which has its own."
                )
            ball = replace(ball, nominal=shares) if ball.nominal is None else ball
            if (shape := ball.worst_case(jnp.zeros_like(shares), throw=False).value.shape) != ():
                raise ValueError(f"`ambiguity` is a batch of shape {shape}: `vmap` the fit.")
            checks += worst_cases(ball, jnp.zeros_like(shares))[1]
        fields = {"observed": observed, "weights": shares, "epsilon": epsilon, "ambiguity": ball}
        return replace(self, cost=cost, **fields), checks

    def mean(self, measure: Callable, observed: AbstractObservation | None = None) -> Any:
        """The pooled mean of `measure(one)`. It has no derivative."""
        shares: Any = self.weights

        def mean(each: Array) -> Array:
            return jnp.sum(jnp.expand_dims(shares, range(1, each.ndim)) * each, axis=0)

        return jax.tree.map(mean, map_problems(measure, (observed or self.observed,), 1))

    def limits(self) -> tuple[Array, Array]:
        """The bounds on a linear model's parameters; on its eigenvalues, if it is semidefinite."""
        values, cone = self.cost.parameters, self.cost.cone
        like = values[0, 0] if cone == "semidefinite" else values
        return as_bounds(self.bounds, like, -jnp.inf if cone == "free" else 0)

    def fixed_combination(self) -> np.ndarray | None:
        """The weights of the sum of parameters that keeps its value, or None for the default."""
        shape = self.cost.parameters.shape
        if self.normalization == "chance":
            return None
        if self.normalization == "trace":
            return np.eye(*shape) if len(shape) == 2 else np.ones(shape)
        index = np.array(self.normalization)
        valid = index.dtype.kind == "i" and index.shape == (len(shape),)
        if not valid or not ((-np.array(shape) <= index) & (index < shape)).all():
            raise ValueError(
                f"`normalization` must be 'chance', 'trace' or the index of one entry of the "
                f"parameters, whose shape is {shape}; not {self.normalization!r}."
            )
        entry = np.zeros(shape)
        entry[tuple(index)] = 1
        return (entry + entry.T) / 2 if self.cost.cone == "semidefinite" else entry


def by_name(name: str, values: Any, cost: Any, leading: str = "") -> Any:
    """`values`, one a parameter, in the order of the model's names if they have labels."""
    if values is None or not cost.is_linear or cost.parameters.ndim not in (1, 2):
        return values
    if cost.parameters.ndim == 1:
        known = cost.labels("features"), cost.labels("x"), Labels(cost.parameter_names())
        axes = {"parameters": next(own for own in known if len(own or ()) == cost.parameters.size)}
    else:
        axes = {"rows": cost.labels("x"), "columns": cost.labels("y")}
    align = Aligner()
    for axis, labels in axes.items():
        align("the cost", labels, axis)
    return align(name, values, " ".join([leading, *axes]))


def _choose_loss(observed: AbstractObservation, epsilon: Array | None, loss: str | None) -> Any:
    """By default, swaps for several groups of pairs: there the entropic estimate is biased."""
    if observed.option("oracle") is not None:
        if epsilon is not None or loss not in (None, "perturbed"):
            raise ValueError(
                "An oracle's decisions suit only `fit` with epsilon=0 and its own loss."
            )
        return "perturbed"
    if epsilon is None:
        offered = ["exact"] if observed.with_margin() is None else ["hinge", "exact"]
        if loss not in (None, *offered):
            raise ValueError(f"`loss` must be in {offered} here: smooth ones need `epsilon > 0`.")
        return loss or offered[0]
    if loss is None:
        # `allowed` can split one group into many.
        several = math.prod(observed.batch_shape) > 1 or observed.option("allowed") is not None
        return "swap" if several and observed.is_matching else "entropic"
    if loss not in ("entropic", "swap"):
        raise ValueError(f"`loss` must be 'entropic' or 'swap', not {loss!r}.")
    if loss == "swap" and not observed.is_matching:
        raise ValueError(f"The swap loss is for `Pairs`, not `{type(observed).__name__}`.")
    return loss


def run_task(function: Callable[..., Result], task: Task, *arguments: PyTree) -> Result:
    """`function(task, *arguments)`, in the precision and on the mesh that a fit needs."""
    return without_explicit_axes(partial(in_enough_precision, function), task, *arguments)
