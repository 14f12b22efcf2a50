"""What dense and listed flows share: named features in every cell, for a `LinearCost(theta)`."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxgap._core.labels import Labels
from jaxgap._core.numerics import product
from jaxgap._core.precision import Remainder, restored
from jaxgap._core.trees import replace
from jaxgap._costs.base import AbstractCost
from jaxgap._data.observation import AbstractObservation


class AbstractFeatured(AbstractObservation):
    features: eqx.AbstractVar[Float[Array, "*cells p"]]
    remainder: eqx.AbstractVar[Remainder | None]
    names: eqx.AbstractVar[tuple[str, ...]]

    def labels(self) -> dict[str, Labels]:
        return {} if self.names == numbered(len(self.names)) else {"features": Labels(self.names)}

    def in_full(self) -> Self:
        """A copy whose costs are not off by any u(x) + v(y)."""
        if self.remainder is None:
            return self
        whole = restored(self.features, jnp.zeros((), self.features.dtype), self.remainder)
        return replace(self, features=whole, remainder=None)

    def _costs(self, cost: AbstractCost, features: Array) -> Float[Array, "*cells"]:
        order, theta = self._order(cost), cost.feature_weights()
        assert theta is not None
        return product(features, theta if order is None else theta[np.argsort(order)])

    def ordered(self, cost: AbstractCost, features: Array) -> Float[Array, "p *cells"]:
        """Along a first axis, in the order of the cost's parameters."""
        table, order = jnp.moveaxis(features, -1, 0), self._order(cost)
        return table if order is None else table[order]

    def _order(self, cost: AbstractCost) -> np.ndarray | None:
        """Which feature each entry of `theta` goes with, or None if that is its own position."""
        if (theta := cost.feature_weights()) is None:
            raise ValueError(
                "A table of features holds no points, so its cost is a plain `LinearCost(theta)`. "
                "For a fixed base, make it one more feature and fix its entry of `theta` at 1."
            )
        if theta.shape != (len(self.names),):
            raise ValueError(
                f"`theta` has shape {theta.shape}, but the features need {(len(self.names),)}."
            )
        expected, given = cost.labels("features"), self.labels().get("features")
        if expected is None or given is None:
            return None
        if set(expected.values) != set(given.values):
            raise ValueError(f"The cost has the features {expected.values}, but got {self.names}.")
        return expected.places_in(given, "The cost and the table")


def numbered(count: int) -> tuple[str, ...]:
    return tuple(f"theta[{k}]" for k in range(count))
