"""The two smooth losses, as functions of logits that are linear in the costs.

Every array here has a leading axis of g observations. Losses are per unit of mass, in units of
epsilon.
"""

import abc
from typing import ClassVar, Self, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._core.batching import map_problems
from jaxgap._core.numerics import divide
from jaxgap._data.observation import AbstractObservation, layout_of, with_offsets
from jaxgap._data.swaps import AbstractSwaps
from jaxgap._solvers.layouts.base import AbstractLayout, Fitted, divergence
from jaxgap._solvers.layouts.cell_list import CellList

Cells = Float[Array, "g *cells"]


class AbstractLikelihood(eqx.Module):
    """A loss that is convex in the logits. Those are `-link(costs) / epsilon` plus the effects."""

    layout: eqx.AbstractVar[AbstractLayout]
    cells: eqx.AbstractVar[Bool[Array, "g *cells"]]
    # The observed shares of the cells that the logits predict.
    seen: eqx.AbstractVar[Cells]
    # Whether the same cells come twice, as (i, j) and (j, i), and are correlated along each row.
    is_pairwise: ClassVar[bool]

    @classmethod
    @abc.abstractmethod
    def of(cls, observed: AbstractObservation, usable: Bool[Array, "g *cells"]) -> Self:
        """For these observations, on the `usable` ones of their cells."""

    @abc.abstractmethod
    def link(self, costs: Float[Array, "..."]) -> Float[Array, "..."]: ...

    @abc.abstractmethod
    def fit(self, costs: Cells, epsilon: Float[Array, ""]) -> Fitted:
        """The logits of these costs."""

    @abc.abstractmethod
    def settle(self, logits: Cells) -> Fitted:
        """Logits that have moved a little, with their effects put right."""

    @abc.abstractmethod
    def terms(self, logits: Cells) -> Cells:
        """What each cell adds to the loss."""

    @abc.abstractmethod
    def derivatives(self, logits: Cells) -> tuple[Cells, Cells]:
        """The first and the second, in each cell's logit."""


class Poisson(AbstractLikelihood):
    """KL(observed, fitted plan): the entropic gap. A logit is the logarithm of that plan."""

    layout: AbstractLayout
    cells: Bool[Array, "g *cells"]
    seen: Cells
    offsets: Cells | None

    is_pairwise: ClassVar = False

    @classmethod
    def of(cls, observed: AbstractObservation, usable: Bool[Array, "g *cells"]) -> Self:
        def of_one(one: AbstractObservation, usable: Array) -> Self:
            cells = one.open_cells() & usable
            amounts = jnp.where(cells, one.amounts(), 0)
            return cls(layout_of(one), cells, divide(amounts, amounts.sum()), one.records().offsets)

        return jax.vmap(of_one)(observed, usable)

    def link(self, costs: Array) -> Array:
        return costs

    def fit(self, costs: Cells, epsilon: Float[Array, ""]) -> Fitted:
        costs = jnp.where(self.cells, with_offsets(costs, self.offsets, epsilon), jnp.inf)
        fit = Partial(type(self.layout).fit, epsilon=epsilon)
        return map_problems(fit, (self.layout, costs, self.seen.astype(costs.dtype)), 1)

    def settle(self, logits: Cells) -> Fitted:
        seen = self.seen.astype(logits.dtype)
        return map_problems(type(self.layout).rescale, (self.layout, logits, seen), 1)

    def terms(self, logits: Cells) -> Cells:
        return divergence(self.seen, logits)

    def derivatives(self, logits: Cells) -> tuple[Cells, Cells]:
        plan = jnp.exp(logits)
        return plan - self.seen, plan


class Swap(AbstractLikelihood):
    """The logistic loss on swaps of two pairs. A logit is the log odds of the swap.

    Given everyone else's partner, pairs i and j stay as they are or swap, at odds that involve only
    their four costs. So this conditional likelihood has no bias, however small the group.
    """

    layout: AbstractLayout
    swaps: AbstractSwaps
    cells: Bool[Array, "g *cells"]
    # No swap was seen.
    seen: Cells
    # Each swap's share of its group's loss, split between its cells (i, j) and (j, i).
    share: Cells

    is_pairwise: ClassVar = True

    @classmethod
    def of(cls, observed: AbstractObservation, usable: Bool[Array, "g *cells"]) -> Self:
        cells, size = jax.vmap(lambda one: (one.open_cells(), one.mass()))(observed)
        swaps = cast(AbstractSwaps, jax.vmap(lambda one: one.swap_cells())(observed))
        share = by_observation(divide(jnp.ones_like(size), size * (size - 1)), cells)
        cells, layout = swaps.possible(cells & usable), CellList((), ())
        return cls(layout=layout, swaps=swaps, cells=cells, seen=0 * share, share=share)

    def link(self, costs: Array) -> Array:
        return self.swaps.link(costs)

    def fit(self, costs: Cells, epsilon: Float[Array, ""]) -> Fitted:
        return self.settle(jnp.where(self.cells, -self.link(costs) / epsilon, -jnp.inf))

    def settle(self, logits: Cells) -> Fitted:
        return Fitted(logits, jnp.ones(len(logits), bool))

    def terms(self, logits: Cells) -> Cells:
        return self.share * jax.nn.softplus(logits)

    def derivatives(self, logits: Cells) -> tuple[Cells, Cells]:
        slopes = self.share * jax.nn.sigmoid(logits)
        return slopes, slopes * jax.nn.sigmoid(-logits)


# An exact fit takes the shape of its features from the entropic model.
LIKELIHOODS: dict[str, type[AbstractLikelihood]] = {
    "exact": Poisson,
    "hinge": Poisson,
    "entropic": Poisson,
    "swap": Swap,
}


def by_observation(shares: Float[Array, " g"], like: Cells) -> Array:
    return jnp.expand_dims(shares, range(1, like.ndim))


def label_places(layout: AbstractLayout, shape: tuple[int, ...]) -> list[Int32[Array, "g *cells"]]:
    """For each effect, the place of each cell's label among those of all observations."""

    def of_one(layout: AbstractLayout, index: Array) -> list[Array]:
        places = (index * count + jnp.arange(count, dtype="int32") for count in layout.counts)
        return [jnp.broadcast_to(layout.spread(k, own), shape[1:]) for k, own in enumerate(places)]

    return jax.vmap(of_one)(layout, jnp.arange(shape[0], dtype="int32"))
