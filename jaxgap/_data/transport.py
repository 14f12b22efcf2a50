"""Observed transport: mass seen to move from n origins to m destinations."""

import abc
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxgap._core.double_word import DoubleWord, two_sum
from jaxgap._core.numerics import divide, finite
from jaxgap._core.status import Check
from jaxgap._core.ties import settle
from jaxgap._costs.base import AbstractCost
from jaxgap._data.observation import AbstractObservation, Optimum
from jaxgap._solvers.layouts.base import Cells
from jaxgap._solvers.transport.exact import ExactPlan, exact_plan


class AbstractTransport(AbstractObservation):
    """A dense table, whose row and column sums every plan keeps."""

    allowed: eqx.AbstractVar[Bool[Array, "*batch n m"] | None]

    # A plan moves with the observed margins.
    motion: ClassVar = "unknown"
    has_amount_slopes: ClassVar = True

    @abc.abstractmethod
    def priced(
        self,
        cost: AbstractCost,
        rows: Bool[Array, " n"],
        columns: Bool[Array, " m"],
        allowed: Array | None,
        in_full: bool,
    ) -> tuple[Float[Array, "n m"], list[Check]]:
        """The costs, and their checks, for a prediction in which these have mass.

        Only if all of it moves, `in_full`, may they be off by u(x) + v(y).
        """

    def check_amounts(self) -> list[Check]:
        return []

    def margins(self) -> tuple[Float[Array, " n"], Float[Array, " m"]]:
        """The mass of each origin and of each destination."""
        amounts = self.amounts()
        return amounts.sum(axis=1), amounts.sum(axis=0)

    def mass(self) -> Float[Array, ""]:
        return self.margins()[0].sum()

    def open_cells(self) -> Bool[Array, "n m"]:
        a, b = self.margins()
        live = (a > 0)[:, None] & (b > 0)[None]
        return live if self.allowed is None else live & self.allowed

    def chance(self) -> Cells:
        if self.allowed is not None:
            return super().chance()
        a, b = (divide(margin, margin.sum()) for margin in jax.lax.stop_gradient(self.margins()))
        return a[:, None] * b[None]

    def cold_start(self) -> Float[Array, " m"]:
        return self.margins()[1] * jnp.nan

    def solve(self, costs: Float[Array, "n m"]) -> Float[Array, "n m"]:
        return self._best(costs).plan

    def _best(self, costs: Float[Array, "n m"]) -> ExactPlan:
        amounts = self.amounts()
        # Summed in double words, the margins are the observation's own, and so feasible.
        a, b = (DoubleWord(table).total() for table in (amounts, amounts.T))
        return jax.tree.map(finite, exact_plan(DoubleWord(costs), a, b))

    def optimum(self, cost: AbstractCost, init: Float[Array, " m"] | None) -> Optimum:
        found = self._best(jnp.where(self.open_cells(), self.costs(cost), jnp.inf))
        decision = divide(found.plan, self.mass()), found.row_duals
        return Optimum(decision, found.column_duals, found.status)

    def excess(self, cost: AbstractCost, optimum: Optimum) -> Float[Array, ""]:
        (plan, row_duals), seen = optimum.decision, divide(self.amounts(), self.mass())
        costs = self.costs(cost)
        costs = jnp.where(self.open_cells() & ((seen > 0) | jnp.isfinite(costs)), costs, 0)
        # Less the duals, the optimum costs nothing. They also give the slope in the margins.
        slack = DoubleWord(costs).minus(two_sum(row_duals[:, None], optimum.duals[None]))
        size = jnp.sum(jnp.abs((seen - plan) * costs) + seen * jnp.abs(slack))
        return settle(jnp.sum((seen - plan) * slack), size)

    def swaps(self, cost: AbstractCost, size: int) -> tuple[Array, Array]:
        mass = jnp.cumsum(self.amounts().ravel())
        marks = (jnp.arange(size, dtype=mass.dtype) + 0.5) / size * mass[-1]
        costs, cells = self.costs(cost), self.open_cells()
        rows, columns = jnp.unravel_index(jnp.searchsorted(mass, marks), costs.shape)
        return costs[rows[:, None], columns[None]], cells[rows[:, None], columns[None]]
