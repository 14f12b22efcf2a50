"""A table as cells, each with a label in each of k effects.

The entropic model gives a cell `exp(-cost / epsilon)` times one factor for each of its labels, so
that the amounts under every label add up as observed. That is a Poisson regression with fixed
effects (Fally, 2015). All of it follows from two operations: `reduce` and `spread`.
"""

import abc
import itertools
from functools import partial, reduce
from typing import ClassVar, Literal, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxgap._core.loops import fold_range, while_loop
from jaxgap._core.numerics import divide, log_mass
from jaxgap._core.slopes import slope_only

Cells = Float[Array, "*cells"]
# For each effect, a value for each of its labels; perhaps for several tables, along a last axis.
Effects = tuple[Float[Array, "labels ..."], ...]

# How often messages go round in `precisions`, and the odds that stand for a leverage of one.
_ROUNDS, _MOST_ODDS = 2, 1e3
# What each pass of a precise regression leaves. There is one for every two bytes of a float.
_NEARLY = 1e-4


class Fitted(NamedTuple):
    """The logarithm of a plan that has the observed sums."""

    logits: Cells
    converged: Bool[Array, ""]


class AbstractLayout(eqx.Module):
    """The layout of one table. The `seen` amounts of every method sum to one."""

    # How many labels each effect has.
    counts: eqx.AbstractVar[tuple[int, ...]]
    # Whether the sums can force a cell to be empty even if every cell is allowed.
    may_starve: ClassVar[bool] = True

    @abc.abstractmethod
    def reduce(self, kind: Literal["sum", "max"], effect: int, values: Cells) -> Array:
        """One number for each label of an effect."""

    @abc.abstractmethod
    def spread(self, effect: int, values: Float[Array, " labels"]) -> Array:
        """Each cell's label's value. It broadcasts against the cells."""

    @abc.abstractmethod
    def regress(self, weights: Cells, sums: Effects, tolerance: ArrayLike) -> Effects:
        """The effects whose sum has these weighted sums, for tables along their last axis.

        In a large table the share `tolerance` of them may be missed.
        """

    @abc.abstractmethod
    def rescale(self, logits: Cells, seen: Cells) -> Fitted:
        """Add the effects that give the observed sums, to logits that are nearly right."""

    @abc.abstractmethod
    def fit(self, costs: Cells, seen: Cells, epsilon: Float[Array, ""]) -> Fitted:
        """`rescale` of `-costs / epsilon`, however far off those are."""

    @abc.abstractmethod
    def slope(self, costs: Cells, seen: Cells, epsilon: Float[Array, ""]) -> tuple[Array, Fitted]:
        """A number with the derivatives of the entropic gap, and `fit`."""

    def gap(self, costs: Cells, seen: Cells, epsilon: Float[Array, ""]) -> tuple[Array, Array]:
        """The entropic gap, and whether its plan converged."""
        sloped, fitted = self.slope(costs, seen, epsilon)
        # The same number as the difference of the two objectives, but free of its cancellation.
        value = lax.stop_gradient(epsilon * divergence(seen, fitted.logits).sum())
        return value + slope_only(sloped), fitted.converged

    def sums(self, values: Cells) -> Effects:
        return tuple(self.reduce("sum", effect, values) for effect in range(len(self.counts)))

    def less(self, values: Cells, effects: Effects) -> Cells:
        # One at a time: their sum would round at the size of the largest.
        for effect, of_labels in enumerate(effects):
            values = values - self.spread(effect, of_labels)
        return values

    def absorb(self, values: Cells, weights: Cells, tolerance: ArrayLike) -> Cells:
        """The residual of a weighted regression on the effects."""
        sums = tuple(part[:, None] for part in self.sums(weights * values))
        return self.less(values, tuple(x[:, 0] for x in self.regress(weights, sums, tolerance)))

    def regress_each(self, tables: Float[Array, "*cells k"], weights: Cells) -> Effects:
        """The effects in a precise regression of each of k tables."""

        def refine(_: Array, effects: Effects) -> Effects:
            left = weights[..., None] * jax.vmap(self.less, -1, -1)(tables, effects)
            more = self.regress(weights, jax.vmap(self.sums, -1, -1)(left), _NEARLY)
            return tuple(map(jnp.add, effects, more))

        zeros = tuple(jnp.zeros((count, tables.shape[-1]), tables.dtype) for count in self.counts)
        return fold_range(tables.dtype.itemsize // 2, refine, zeros)

    def absorb_each(self, tables: Float[Array, "*cells k"], weights: Cells) -> Array:
        return jax.vmap(self.less, -1, -1)(tables, self.regress_each(tables, weights))

    def sides(self) -> Self:
        """With only the first two effects."""
        return self

    def has_mass(self, amounts: Cells) -> Bool[Array, "*cells"]:
        """The cells all of whose labels have some."""
        marks = (self.spread(k, total > 0) for k, total in enumerate(self.sums(amounts)))
        return reduce(jnp.logical_and, marks, jnp.ones(amounts.shape, bool))

    def independent_logits(self, seen: Cells) -> Cells:
        """The logarithm of the product of the observed sums."""
        return self.less(jnp.zeros_like(seen), tuple(-log_mass(x) for x in self.sums(seen)))

    def below_best(self, values: Cells) -> Cells:
        """`values` less the largest under each label of the first effect."""
        return values - self.spread(0, self.reduce("max", 0, values)) if self.counts else values

    def precisions(self, weights: Cells) -> tuple[Cells, ...]:
        """For each effect, how precisely each cell fixes its label in `regress`.

        That is less than its weight, since its other labels must be estimated too. It comes from
        belief propagation, in linear time, and is near exact if labels have many cells.
        """

        def passed(_: Array, told: tuple[Cells, ...]) -> tuple[Cells, ...]:
            others = (
                self.spread(k, self.reduce("sum", k, own)) - own for k, own in enumerate(told)
            )
            odds = [divide(weights, jnp.maximum(own, weights / _MOST_ODDS)) for own in others]
            return tuple(weights / sum(odds[:k] + odds[k + 1 :], 1) for k in range(len(odds)))

        return fold_range(_ROUNDS, passed, (weights,) * len(self.counts))

    def components(self, cells: Bool[Array, "*cells"]) -> list[Array]:
        """A number for each label of the first two effects, shared by those that cells connect."""
        return self._highest_reached((0, 1), (cells, cells))

    def fillable(self, cells: Bool[Array, "*cells"], seen: Cells) -> Bool[Array, "*cells"]:
        """The cells that the observed sums of no two effects force to be empty.

        Mass can enter a cell only round a cycle of cells, every other one of which holds some. So
        its two labels must be strongly connected (Dulmage and Mendelsohn, 1958).
        """

        def prune(pair: tuple[int, int], state: tuple) -> tuple:
            cells, _ = state
            connected = cells
            for edges in ((cells, seen > 0), (seen > 0, cells)):
                first, second = self._highest_reached(pair, edges)
                connected &= self.spread(pair[0], first) == self.spread(pair[1], second)
            connected |= cells & (seen > 0)
            return connected, (connected != cells).any()

        for pair in itertools.combinations(range(len(self.counts)), 2):
            start = cells, (cells & (seen == 0)).any()
            cells, _ = while_loop(lambda state: state[1], partial(prune, pair), start)
        return cells

    def _highest_reached(self, pair: tuple[int, int], edges: tuple[Array, Array]) -> list[Array]:
        """The highest number that each label of two effects reaches, by each side's own edges."""

        def sweep(state: tuple) -> tuple:
            before = state[0]
            numbers = list(before)
            for own, other in ((0, 1), (1, 0)):
                offered = jnp.where(edges[own], self.spread(pair[other], numbers[other]), 0)
                numbers[own] = jnp.maximum(numbers[own], self.reduce("max", pair[own], offered))
            changed = jax.tree.map(lambda old, new: (old != new).any(), before, numbers)
            return numbers, changed[0] | changed[1]

        numbers = [2 * jnp.arange(self.counts[k], dtype="int32") + i for i, k in enumerate(pair)]
        return while_loop(lambda state: state[1], sweep, (numbers, jnp.array(True)))[0]


def divergence(seen: Cells, logits: Cells) -> Cells:
    """The terms of KL(seen, plan) for tables of equal mass, none of which is negative."""
    log_ratio = jnp.where(seen > 0, logits - log_mass(seen), 0)
    terms = jnp.where(seen > 0, seen * (jnp.expm1(log_ratio) - log_ratio), jnp.exp(logits))
    return jnp.maximum(terms, 0)
