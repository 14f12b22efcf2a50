"""The two smooth losses, as functions of logits that move linearly with a cost's parameters.

A logit is the log of the fitted plan for the entropic loss, and the log odds of a swap for the swap
loss. Losses here are pooled over g observations, and are in units of epsilon.
"""

import abc
import math
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgap._batching import map_problems
from jaxgap._learning.chart import Linear, parameters_of, with_parameters
from jaxgap._learning.design import cost_features, power_of_two, swap_features
from jaxgap._learning.features import Cells, Features, Products
from jaxgap._learning.identification import Spread
from jaxgap._losses.entropic_gap import check_costs
from jaxgap._losses.swap import swap_costs, swap_weights
from jaxgap._losses.transport_gap import pool_along_one_axis
from jaxgap._status import Check
from jaxgap._transport.additive import divide
from jaxgap._transport.observation import Observation
from jaxgap._transport.pairs import Pairs
from jaxgap._transport.scaling import anneal, log_mass, rescale

Loss = Literal["entropic", "swap"]

# Logits this close count as equal.
_TIE = 1e-5
# Data rarely hold more than six digits, even in float64.
_RESOLUTION = 1e-6
# A fit holds about twenty numbers a cell, and factorises a matrix of the parameters each step.
_MOST_CELLS, _MOST_PARAMETERS = 2**27, 4096


class Expansion(NamedTuple):
    """The loss near some logits. `features` say how the logits move with the parameters."""

    features: Features
    slopes: Cells
    curvatures: Cells

    def gradient(self) -> Float[Array, " p"]:
        return self.features.total(self.slopes)

    def hessian(self) -> Float[Array, "p p"]:
        return self.features.gram(self.curvatures)


class Likelihood(eqx.Module):
    """A loss that is convex in the parameters behind `features`."""

    features: eqx.AbstractVar[Features]

    @abc.abstractmethod
    def value(self, logits: Cells) -> Float[Array, ""]:
        """The loss per unit of mass."""

    @abc.abstractmethod
    def settle(self, logits: Cells) -> tuple[Cells, Bool[Array, ""]]:
        """The model's logits, from ones moved along an expansion, and whether they were found."""

    @abc.abstractmethod
    def expand(self, logits: Cells, features: Features, tolerance: float) -> Expansion:
        """The derivatives. `features` are the likelihood's own, or an earlier expansion's.

        Of the u_i + v_j that they still hold, the share `tolerance` may stay in a large table.
        """

    @abc.abstractmethod
    def occupied(self) -> Bool[Array, "g n m"]:
        """The cells whose logits cannot fall for ever, since something was observed there."""

    @abc.abstractmethod
    def only_gains(self, change: Cells) -> Bool[Array, ""]:
        """True only if the loss falls for ever along this change, which is NaN off the cells."""


class Entropic(Likelihood):
    """KL(observed, fitted plan). Each table of `seen` sums to one, and so do the `shares`."""

    features: Features
    seen: Cells
    log_seen: Cells
    shares: Float[Array, "g 1 1"]

    def value(self, logits: Cells) -> Float[Array, ""]:
        terms = self.shares * self.seen * jnp.where(self.seen > 0, self.log_seen - logits, 0)
        return jnp.maximum(terms.sum(), 0)

    def settle(self, logits: Cells) -> tuple[Cells, Bool[Array, ""]]:
        scaled = map_problems(rescale, (logits, self.seen.sum(axis=2), self.seen.sum(axis=1)), 1)
        return scaled.log_plan, scaled.converged.all()

    def expand(self, logits: Cells, features: Features, tolerance: float) -> Expansion:
        # The margins hold, so the plan answers only to what is not u_i + v_j.
        plan = jnp.exp(logits)
        features = features.without_margins(plan, tolerance)
        return Expansion(features, self.shares * (plan - self.seen), self.shares * plan)

    def occupied(self) -> Bool[Array, "g n m"]:
        return self.seen > 0

    def only_gains(self, change: Cells) -> Bool[Array, ""]:
        # It must favour each row's observed cells over its others.
        change = jnp.where(self.features.cells, change, -jnp.inf)
        behind = jnp.where(self.features.cells, change.max(axis=2, keepdims=True) - change, 0)
        return (behind.max() > 1) & ~jnp.any(self.occupied() & (behind > _TIE))


class Swap(Likelihood):
    """The logistic loss on swaps of two pairs."""

    features: Features
    weights: Cells

    def value(self, logits: Cells) -> Float[Array, ""]:
        return jnp.sum(self.weights * jax.nn.softplus(logits))

    def settle(self, logits: Cells) -> tuple[Cells, Bool[Array, ""]]:
        return logits, jnp.array(True)

    def expand(self, logits: Cells, features: Features, tolerance: float) -> Expansion:
        slopes = self.weights * jax.nn.sigmoid(logits)
        return Expansion(features, slopes, slopes * jax.nn.sigmoid(-logits))

    def occupied(self) -> Bool[Array, "g n m"]:
        return jnp.zeros(self.weights.shape, bool)

    def only_gains(self, change: Cells) -> Bool[Array, ""]:
        return jnp.any(change < -1) & ~jnp.any(change > _TIE)


class Model(NamedTuple):
    """A likelihood at one cost. Its parameters are the cost's over `units`, whatever theirs are."""

    likelihood: Likelihood
    logits: Cells
    units: Float[Array, " p"]
    # With every cell weighing the same.
    spread: Spread
    # Whether the logits were found.
    converged: Bool[Array, ""]


def choose_loss(observed: Observation, loss: str | None) -> Loss:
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


def count_cells(cost: Linear, observed: Observation) -> int:
    """The cells of observations along one axis. It raises if the model does not suit them."""
    return jax.eval_shape(jax.vmap(lambda one: one.costs(cost)), observed).size


def line_up(
    cost: Linear, observed: Observation, weights: Array | None
) -> tuple[Linear, Observation, Float[Array, " g"], list[Check]]:
    """The cost and the observations' shares in one precision, with the observations on one axis."""
    observed, shares, checks = pool_along_one_axis(observed, weights)
    values = parameters_of(cost)
    dtype = jnp.result_type(
        values, shares, *jax.tree.leaves(eqx.filter(observed, eqx.is_inexact_array))
    )
    cells = count_cells(cost, observed)
    if cells > _MOST_CELLS or values.size > _MOST_PARAMETERS:
        raise ValueError(
            f"With `epsilon > 0` the limits are {_MOST_CELLS:,} cells and {_MOST_PARAMETERS:,} "
            f"parameters, but here are {cells:,} and {values.size:,}. Split large groups of pairs "
            "into smaller ones, which the swap loss fits without bias."
        )
    return with_parameters(cost, values.astype(dtype)), observed, shares.astype(dtype), checks


def build_model(
    cost: Linear,
    observed: Observation,
    shares: Float[Array, " g"],
    epsilon: Float[Array, ""],
    loss: Loss,
    by_cell: bool = False,
) -> tuple[Model, list[Check]]:
    """The model for observations along one axis, and the check of their costs."""
    costs = jax.vmap(lambda one: one.costs(cost))(observed).astype(shares.dtype)
    amounts = jax.vmap(lambda one: one.amounts())(observed).astype(shares.dtype)
    cells = jax.vmap(lambda one: one.open_cells())(observed)
    checks = [jax.vmap(check_costs)(costs, amounts, cells)]
    shares = shares[:, None, None]
    cells &= (shares > 0) & jnp.isfinite(costs)

    if loss == "swap":
        weights = jnp.where(cells & cells.mT, shares * jax.vmap(swap_weights)(observed), 0)
        features, units = _in_units(swap_features(cost, observed, weights > 0), epsilon)
        logits = jnp.where(weights > 0, -swap_costs(costs) / epsilon, -jnp.inf)
        return Model(
            Swap(features, weights), logits, units, _spread(features), jnp.array(True)
        ), checks

    features, units = _in_units(cost_features(cost, observed, cells, by_cell), epsilon)
    # Products are of centred points, so they have no large u_i + v_j to lose.
    features = _centred(features, 1 if isinstance(features, Products) else 2)
    amounts = jnp.where(cells, amounts, 0)
    seen = divide(amounts, amounts.sum(axis=(1, 2), keepdims=True))
    problems = jnp.where(cells, costs, jnp.inf), seen.sum(axis=2), seen.sum(axis=1)
    fitted = map_problems(jax.tree_util.Partial(anneal, epsilon=epsilon), problems, 1)
    likelihood = Entropic(features, seen, log_mass(seen), shares)
    return Model(
        likelihood, fitted.log_plan, units, _spread(features), fitted.converged.all()
    ), checks


def _in_units(features: Features, epsilon: Array | float) -> tuple[Features, Array]:
    """The logits' features, each of a size near 1 so that its square cannot overflow."""
    units = 1 / power_of_two(features.peaks() / epsilon)
    return features.scaled(-units / epsilon), units


def _centred(features: Features, passes: int) -> Features:
    # A second pass takes out the rounding error of the first, which grows with the part removed.
    even = _even_weights(features)
    return lax.fori_loop(
        0, passes, lambda _, features: features.without_margins(even, 1e-4), features
    )


def _spread(features: Features) -> Spread:
    even = _even_weights(features)
    gram = features.gram(even)
    return Spread(gram, features.rounding(even) + jnp.full(len(gram), _RESOLUTION**2, gram.dtype))


def _even_weights(features: Features) -> Cells:
    cells = features.cells.astype(jax.eval_shape(features.peaks).dtype)
    return divide(cells, cells.sum())
