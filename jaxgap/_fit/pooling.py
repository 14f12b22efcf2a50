"""What the fits by gradients share: their controls, and how observations add up to one loss."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from jaxgap._ambiguity.base import AmbiguitySet, worst_cases
from jaxgap._core.status import Check, nan_unless_ok
from jaxgap._data.observation import Observation
from jaxgap._losses.transport_gap import pool_along_one_axis, pooled_status
from jaxgap._optimize.constraints import Region
from jaxgap._optimize.descent import Problem
from jaxgap._optimize.minimize import minibatches


class Controls(NamedTuple):
    """The arguments of `fit` that steer the search and leave the minimum alone."""

    optimizer: optax.GradientTransformation | None
    batch_size: int | None
    key: PRNGKeyArray | None
    max_steps: int
    progress: bool

    def problem(self, objective: Any, sample: PyTree, region: Region | None) -> Problem:
        """A fit's loss draws nothing itself, so it has a key only for minibatches."""
        batch_size, key = minibatches(sample, self.batch_size, self.key)
        return Problem(objective, sample, region, batch_size, None if batch_size is None else key)


def pool_under(
    ball: Any, observed: Observation, weights: Array | None
) -> tuple[AmbiguitySet | None, Observation, Float[Array, " g"], list[Check]]:
    """`pool_along_one_axis`, and any set moved around the shares unless it has its own nominal."""
    observed, shares, checks = pool_along_one_axis(observed, weights)
    if ball is None:
        return None, observed, shares, checks
    if not isinstance(ball, AmbiguitySet):
        raise TypeError(f"`ambiguity` must be an ambiguity set, not {type(ball).__name__}.")
    if ball.nominal is None:
        ball = eqx.tree_at(lambda ball: ball.nominal, ball, shares, is_leaf=lambda x: x is None)
    worst = ball.worst_case(jnp.zeros_like(shares), throw=False)
    if worst.value.shape != ():
        raise ValueError(f"`ambiguity` is a batch of shape {worst.value.shape}: `vmap` the fit.")
    return ball, observed, shares, checks + worst_cases(ball, jnp.zeros_like(shares))[1]


def pooled_loss(
    losses: Float[Array, " g"], weights: Float[Array, " g"], ball: AmbiguitySet | None
) -> Float[Array, ""]:
    """The mean under weights whose own mean is one, or under the worst reweighting."""
    if ball is None:
        return jnp.mean(weights * losses)
    return ball.worst_case_expectation(losses, throw=False)


def unless_ruled_out(start: PyTree, checks: list[Check]) -> PyTree:
    """A start of NaN ends the loop at its first step."""
    return jax.tree.map(lambda leaf: nan_unless_ok(leaf, pooled_status(checks)), start)
