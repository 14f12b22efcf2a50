"""The two smooth losses, as functions of logits that move linearly with a cost's parameters.

A logit is the log of the fitted plan for the entropic loss, and the log odds of a swap for the swap
loss. Losses here are pooled over g observations, and are in units of epsilon.
"""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxgap._core.batching import map_problems
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.numerics import divide, log_mass
from jaxgap._core.status import Check
from jaxgap._fit.collinearity import Spread
from jaxgap._fit.design import cost_features, swap_features
from jaxgap._fit.features import Cells, Features
from jaxgap._fit.identification import centred, in_units, spread_of
from jaxgap._fit.task import Task
from jaxgap._losses.entropic_gap import check_costs
from jaxgap._losses.swap import swap_costs, swap_weights
from jaxgap._solvers.transport.entropic import check_convergence
from jaxgap._solvers.transport.scaling import anneal, rescale


def tie(logits: Cells) -> float:
    """Logits this close count as equal."""
    return float(jnp.finfo(logits.dtype).eps) ** 0.7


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
    def follow(self, logits: Cells, features: Features, tolerance: float) -> Features:
        """How these logits move with the parameters, from `features` as they were at other logits.

        In a large table the share `tolerance` of the difference may be left.
        """

    @abc.abstractmethod
    def expand(self, logits: Cells, features: Features) -> Expansion:
        """The derivatives, given features that have followed the logits."""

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

    def follow(self, logits: Cells, features: Features, tolerance: float) -> Features:
        # The margins hold, so the plan answers only to what is not u_i + v_j.
        return features.without_margins(jnp.exp(logits), tolerance)

    def expand(self, logits: Cells, features: Features) -> Expansion:
        plan = jnp.exp(logits)
        return Expansion(features, self.shares * (plan - self.seen), self.shares * plan)

    def occupied(self) -> Bool[Array, "g n m"]:
        return self.seen > 0

    def only_gains(self, change: Cells) -> Bool[Array, ""]:
        # It must favour each row's observed cells over its others.
        change = jnp.where(self.features.cells, change, -jnp.inf)
        behind = jnp.where(self.features.cells, change.max(axis=2, keepdims=True) - change, 0)
        return (behind.max() > 1) & ~jnp.any(self.occupied() & (behind > tie(change)))


class Swap(Likelihood):
    """The logistic loss on swaps of two pairs."""

    features: Features
    weights: Cells

    def value(self, logits: Cells) -> Float[Array, ""]:
        return jnp.sum(self.weights * jax.nn.softplus(logits))

    def settle(self, logits: Cells) -> tuple[Cells, Bool[Array, ""]]:
        return logits, jnp.array(True)

    def follow(self, logits: Cells, features: Features, tolerance: float) -> Features:
        return features

    def expand(self, logits: Cells, features: Features) -> Expansion:
        slopes = self.weights * jax.nn.sigmoid(logits)
        return Expansion(features, slopes, slopes * jax.nn.sigmoid(-logits))

    def occupied(self) -> Bool[Array, "g n m"]:
        return jnp.zeros(self.weights.shape, bool)

    def only_gains(self, change: Cells) -> Bool[Array, ""]:
        return jnp.any(change < -1) & ~jnp.any(change > tie(change))


class Model(NamedTuple):
    """A likelihood at one cost. Its parameters are the cost's over `units`, whatever theirs are."""

    likelihood: Likelihood
    logits: Cells
    units: Float[Array, " p"]
    # With every cell weighing the same.
    spread: Spread


def build_model(task: Task) -> tuple[Model, list[Check]]:
    """The model at the cost of a task that is lined up, and the checks of that cost."""
    cost, observed, shares, epsilon = task[:4]
    assert shares is not None
    costs = jax.vmap(lambda one: one.costs(cost))(observed).astype(shares.dtype)
    amounts = jax.vmap(lambda one: one.amounts())(observed).astype(shares.dtype)
    cells = jax.vmap(lambda one: one.open_cells())(observed)
    checks = [jax.vmap(check_costs)(costs, amounts, cells)]
    shares = shares[:, None, None]
    cells &= (shares > 0) & jnp.isfinite(costs)

    if task.loss == "swap":
        weights = jnp.where(cells & cells.mT, shares * jax.vmap(swap_weights)(observed), 0)
        features, units = in_units(swap_features(cost, observed, weights > 0), epsilon)
        logits = jnp.where(weights > 0, -swap_costs(costs) / epsilon, -jnp.inf)
        return Model(Swap(features, weights), logits, units, spread_of(features)), checks

    features, units = in_units(cost_features(cost, observed, cells), epsilon)
    features = centred(features)
    amounts = jnp.where(cells, amounts, 0)
    seen = divide(amounts, amounts.sum(axis=(1, 2), keepdims=True))
    problems = DoubleWord(costs).where(cells, jnp.inf), seen.sum(axis=2), seen.sum(axis=1)
    fitted, _ = map_problems(jax.tree_util.Partial(anneal, epsilon=epsilon), problems, 1)
    likelihood = Entropic(features, seen, log_mass(seen), shares)
    model = Model(likelihood, fitted.log_plan, units, spread_of(features))
    return model, [*checks, check_convergence(fitted.converged)]
