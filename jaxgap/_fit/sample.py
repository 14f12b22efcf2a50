"""What a fit remembers of its table, and the fitted model that it rebuilds from that."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._core.status import Check, Status
from jaxgap._data.observation import AbstractObservation, along_one_axis
from jaxgap._fit.likelihood import Cells, Poisson, by_observation
from jaxgap._solvers.transport.entropic import check_convergence

_ANOTHER_TABLE = (
    "`observed` must be the table that was fitted. For other features, use `counterfactual`."
)
# Costs that agree to this share of the largest are the same, in whatever precision.
_SAME = 1e-4


class Sample(eqx.Module):
    """Which rows of a table a smooth fit used.

    A row is dropped if it is empty, and some effect or cost can fit that perfectly. It then says
    nothing of the parameters that have an estimate.

    Attributes:
        used: True for each cell that was used. `Fit.predict` lists the others with their labels.
        rows_used: How many rows that is.
        rows_dropped: How many allowed rows were not used.

    Examples:
        >>> moves = jg.Flows(1 - np.eye(3), [[40, 10, 0], [10, 40, 0], [5, 5, 0]])
        >>> sample = jg.fit(jg.LinearCost([0]), moves, epsilon=1.0).sample
        >>> int(sample.rows_used), int(sample.rows_dropped)
        (6, 3)
    """

    used: Bool[Array, "*batch_and_cells"]
    rows_used: Int32[Array, ""]
    rows_dropped: Int32[Array, ""]
    # With any values that fit the rows used, in place of those that separation took.
    parameters: Array = eqx.field(repr=False)
    covariance: Float[Array, "p p"] | None = eqx.field(repr=False)
    # Those of the cells used, by which the table is known again.
    costs: Float[Array, "*batch_and_cells"] = eqx.field(repr=False)

    @staticmethod
    def of(
        pooled: AbstractObservation,
        batch_shape: tuple[int, ...],
        used: Bool[Array, "g *cells"],
        cost: Any,
        covariance: Array | None,
    ) -> "Sample":
        def rows(one: AbstractObservation, cells: Array) -> Array:
            # In whole numbers, which float32 could not count. No row has more than two copies.
            return (
                jnp.sum(cells * jnp.asarray(2 / one.records().copies, "int32"), dtype="int32") // 2
            )

        allowed = pooled.option("allowed")
        allowed = jnp.ones_like(used) if allowed is None else allowed
        kept, dropped = (jax.vmap(rows)(pooled, own).sum() for own in (used, allowed & ~used))
        costs = jnp.where(used, jax.vmap(lambda one: one.costs(cost))(pooled), 0)
        used, costs = (own.reshape(*batch_shape, *own.shape[1:]) for own in (used, costs))
        return Sample(used, kept, dropped, cost.parameters, covariance, costs)

    def model(self, cost: Any, epsilon: Array, observed: Any) -> "Model":
        if not getattr(observed, "is_table", False):
            raise TypeError(f"`observed` must be a table, not {type(observed).__name__}.")
        table = along_one_axis(observed.unlabelled())
        shape = jax.eval_shape(jax.vmap(lambda one: one.amounts()), table).shape
        if self.used.shape != (*observed.batch_shape, *shape[1:]):
            raise ValueError(f"{_ANOTHER_TABLE} Its cells had shape {self.used.shape}.")
        known = jnp.isfinite(cost.parameters)
        cost = cost.with_parameters(self.parameters)
        cells = self.used.reshape(shape), self.costs.reshape(shape)
        return Model(cost, known, self.covariance, epsilon, table, *cells)


class Model(NamedTuple):
    """A fitted table, with its markets along one axis."""

    cost: Any
    # False for the parameters that only stand in for an estimate.
    known: Bool[Array, " p"]
    covariance: Float[Array, "p p"] | None
    epsilon: Float[Array, ""]
    observed: Any
    used: Bool[Array, "g *cells"]
    fitted_costs: Cells

    def costs(self) -> Cells:
        return jax.vmap(lambda one: one.costs(self.cost))(self.observed)

    def fitted(self) -> tuple[Poisson, Cells, Cells, list[Check]]:
        """The likelihood, its logits, and the amount that a share of one stands for."""
        amounts, masses = jax.vmap(lambda one: (one.amounts(), one.mass()))(self.observed)
        likelihood = Poisson.of(self.observed, self.used)
        costs = self.costs()
        logits, converged = likelihood.fit(costs, self.epsilon)
        moved = jnp.abs(jnp.where(self.used, costs, 0) - self.fitted_costs).max()
        # A market that was given no weight has no cell in use.
        is_weighed = self.used.any(range(1, self.used.ndim), keepdims=True)
        is_other = (is_weighed & ~self.used & (amounts > 0)).any()
        is_other |= moved > _SAME * jnp.abs(self.fitted_costs).max()
        checks = [
            Check(is_other, Status.INVALID_INPUT, _ANOTHER_TABLE),
            check_convergence(converged),
        ]
        masses = jnp.where(is_weighed, by_observation(masses, logits), jnp.nan)
        return likelihood, logits, masses, checks

    def row_weights(self) -> Cells:
        shape = self.used.shape[1:]
        return jax.vmap(lambda one: jnp.broadcast_to(one.records().weights, shape))(self.observed)

    def in_full(self) -> "Model":
        return self._replace(observed=self.observed.in_full())
