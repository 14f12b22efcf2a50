"""What the gaps and fits need to know of an observation, whatever its kind."""

import abc
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgap._core.numerics import divide, log_mass
from jaxgap._core.status import Check
from jaxgap._costs.costs import CostModel
from jaxgap._solvers.transport.scaling import rescale


class Observation(eqx.Module):
    """Mass seen to move from n origins to m destinations.

    Every array leaf has the leading axes `batch_shape`, so `vmap` and `map_problems` can take the
    observations apart. The methods are for one observation, with no leading axes.
    """

    # None when every cell is allowed.
    allowed: eqx.AbstractVar[Bool[Array, "*batch n m"] | None]

    @property
    @abc.abstractmethod
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes, which hold separate observations."""

    @abc.abstractmethod
    def amounts(self) -> Float[Array, "n m"]:
        """The observed plan in its own unit: zero on padding and on forbidden cells."""

    @abc.abstractmethod
    def costs(self, cost: CostModel) -> Float[Array, "n m"]:
        """The cost of each cell, up to u(x) + v(y).

        Padding and forbidden cells are left for the caller to mask, and must not put NaN in a
        gradient.
        """

    @abc.abstractmethod
    def checks(self) -> list[Check]:
        """What can be wrong with the values held, whatever the cost."""

    def margins(self) -> tuple[Float[Array, " n"], Float[Array, " m"]]:
        """The mass of each origin and of each destination."""
        amounts = self.amounts()
        return amounts.sum(axis=1), amounts.sum(axis=0)

    def mass(self) -> Float[Array, ""]:
        """The total mass, by which the observation weighs in a pool. It may be zero."""
        return self.margins()[0].sum()

    def open_cells(self) -> Bool[Array, "n m"]:
        """The cells that a plan with these margins may use."""
        a, b = self.margins()
        live = (a > 0)[:, None] & (b > 0)[None]
        return live if self.allowed is None else live & self.allowed

    def thinned(self, size: int) -> "Observation":
        """About `size` rows of it, where that is a fair sample; otherwise all of it."""
        return self

    def clouds(self, cost: CostModel) -> tuple[Float[Array, "n d"], Float[Array, "m e"]] | None:
        """The two sides as `tidy_cloud` leaves them, or None for a table that has no points."""
        return None


def check_observation(observed: Any) -> None:
    if not isinstance(observed, Observation):
        raise TypeError(
            f"`observed` must be `Pairs`, `Coupling` or `Flows`, not {type(observed).__name__}. "
            "Join a list of groups with `Pairs.stack`."
        )


def chance_plan(observed: Observation) -> Float[Array, "n m"]:
    """The plan of greatest entropy with the margins of one observation, summing to one."""
    a, b = (divide(margin, margin.sum()) for margin in lax.stop_gradient(observed.margins()))
    if observed.allowed is None:
        return a[:, None] * b[None]
    scores = jnp.where(observed.allowed, log_mass(a)[:, None] + log_mass(b)[None], -jnp.inf)
    return jnp.exp(rescale(scores, a, b).log_plan)
