"""The one objective: any loss, pooled by weights or by their worst case, plus any penalty."""

import abc
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxgap._ambiguity.base import AmbiguitySet
from jaxgap._core.slopes import slope_only
from jaxgap._core.status import nan_unless_ok, status_of
from jaxgap._costs.base import AbstractCost
from jaxgap._data.observation import AbstractObservation
from jaxgap._fit.coordinates import AbstractCoordinates
from jaxgap._fit.likelihood import LIKELIHOODS, Cells
from jaxgap._fit.task import Penalty, Task
from jaxgap._losses.entropic_gap import check_costs
from jaxgap._losses.exact_gap import chance_saving, exact_gaps
from jaxgap._losses.transport_gap import as_ratio, unexplained
from jaxgap._solvers.transport.entropic import check_convergence

# The least fall of a smooth loss, in units of epsilon, that counts as progress for a network.
NEGLIGIBLE_FALL = 1e-4


class Sample(eqx.Module):
    """The observations along one axis, with what is worked out once for each."""

    observed: AbstractObservation
    # Their mean is one, so a minibatch's weighted mean is unbiased.
    weights: Float[Array, " g"]
    chance: Cells | None


class AbstractLoss(eqx.Module):
    @abc.abstractmethod
    def stopping(self) -> dict[str, Any]:
        """What counts as progress, as `choose_solver` takes it."""

    @abc.abstractmethod
    def each(
        self, cost: AbstractCost, observed: AbstractObservation, duals: Any
    ) -> tuple[Array, Any]:
        """Each observation's loss, which is NaN if it failed, and duals for the next call."""

    def minimised(self, pooled: Array, cost: AbstractCost, sample: Sample) -> Array:
        """What the minimiser sees."""
        return pooled

    def reported(self, value: Array) -> Array:
        """What the user sees."""
        return value


class ExactGap(AbstractLoss):
    def stopping(self) -> dict[str, Any]:
        # A linear model is solved far more finely than data can pin it down.
        return {"tolerance": 1e-4, "negligible": 1e-12, "non_negative": True}

    def each(
        self, cost: AbstractCost, observed: AbstractObservation, duals: Any
    ) -> tuple[Array, Any]:
        gaps = exact_gaps(cost, observed, duals)
        values = nan_unless_ok(gaps.values, status_of(gaps.checks))
        return values, None if duals is None else gaps.duals.astype(duals.dtype)


class RelativeGap(ExactGap):
    """For a model whose scale no constraint can set."""

    def stopping(self) -> dict[str, Any]:
        # A network is stopped once it levels off: from there it gains only by learning the noise,
        # and by inflating the saving of a few pairs.
        return {"tolerance": 0.03, "negligible": 1e-5, "patience": 20, "non_negative": True}

    def minimised(self, pooled: Array, cost: AbstractCost, sample: Sample) -> Array:
        savings = jax.vmap(partial(chance_saving, cost))(sample.observed, sample.chance)
        return unexplained(pooled, jnp.mean(sample.weights * savings))

    def reported(self, value: Array) -> Array:
        return as_ratio(value)


class Hinge(ExactGap):
    """The gap with a margin, which sets the scale of any model and weighs near misses most."""

    is_convex: bool = eqx.field(static=True)

    def stopping(self) -> dict[str, Any]:
        return (ExactGap() if self.is_convex else RelativeGap()).stopping()

    def each(
        self, cost: AbstractCost, observed: AbstractObservation, duals: Any
    ) -> tuple[Array, Any]:
        return super().each(cost, observed.with_margin() or observed, duals)


class SmoothLoss(AbstractLoss):
    epsilon: Float[Array, ""]
    name: str = eqx.field(static=True)
    negligible: float = eqx.field(static=True)

    def stopping(self) -> dict[str, Any]:
        return {"tolerance": None, "negligible": self.negligible}

    def each(
        self, cost: AbstractCost, observed: AbstractObservation, duals: Any
    ) -> tuple[Array, Any]:
        costs, amounts, cells = jax.vmap(lambda o: (o.costs(cost), o.amounts(), o.open_cells()))(
            observed
        )
        likelihood = LIKELIHOODS[self.name].of(observed, jnp.isfinite(costs))
        logits, converged = likelihood.fit(
            lax.stop_gradient(costs), self.epsilon.astype(costs.dtype)
        )
        # The effects are at their optimum, so they add no slope.
        linked = likelihood.link(jnp.where(cells & jnp.isfinite(costs), costs, 0))
        slope = slope_only(likelihood.derivatives(logits)[0] * linked)
        terms = (self.epsilon * likelihood.terms(logits) - slope).reshape(len(costs), -1)
        checks = [jax.vmap(check_costs)(costs, amounts, cells), check_convergence(converged)]
        return nan_unless_ok(terms.sum(axis=1), status_of(checks)), duals


def loss_of(task: Task) -> AbstractLoss:
    if task.epsilon is not None:
        return SmoothLoss(task.epsilon, task.loss, 0.0 if task.is_linear else NEGLIGIBLE_FALL)
    if task.loss == "hinge":
        return Hinge(task.is_linear)
    return ExactGap() if task.is_linear else RelativeGap()


class Objective(eqx.Module):
    """The loss of a `Minimization`, in the unit of its coordinates."""

    coordinates: AbstractCoordinates
    loss: AbstractLoss
    penalty: Penalty
    ambiguity: AmbiguitySet | None

    def __call__(self, point: PyTree, sample: Sample, _key: Any, duals: Any) -> tuple[Array, Any]:
        return self.at(self.coordinates.parameters(point), sample, duals)

    def at(self, parameters: PyTree, sample: Sample, duals: Any) -> tuple[Array, Any]:
        cost = self.coordinates.model(parameters)
        losses, duals = self.loss.each(cost, sample.observed, duals)
        if self.ambiguity is None:
            pooled = jnp.mean(sample.weights * losses)
        else:
            pooled = self.ambiguity.worst_case_expectation(losses, throw=False)
        value = self.loss.minimised(pooled, cost, sample) + self.penalty(parameters)
        return value / self.coordinates.unit, duals
