"""Cross-validation folds of observed matchings: by group, or by pair if groups are few."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxgap._core.numerics import divide
from jaxgap._core.trees import replace
from jaxgap._data.observation import AbstractObservation
from jaxgap._fit.task import Task

Integers = Array | np.ndarray | int

_FOLDS, _FEWEST_GROUPS = 5, 3
# Validation sees at most this many pairs of a group, and in all.
_MOST_IN_GROUP, _MOST_PAIRS = 2048, 8192
# It scores at most this many pairs, in blocks of at most this size.
_MOST_HELD_OUT, _BLOCK = 2048, 64
# A loss is minimised on as many folds as hold out this many pairs, for at most so many steps.
_ENOUGH_HELD_OUT, FOLD_STEPS = 400, 150


def count_pairs(observed: AbstractObservation) -> int:
    """Padding included."""
    return math.prod(observed.batch_shape) * (observed.size() or 0)


class Plan(NamedTuple):
    """The sizes of a cross-validation."""

    groups: int
    size: int
    # Into how many shares the folds cut a group. With one, they keep it whole.
    cuts: int

    @staticmethod
    def of(observed: AbstractObservation) -> "Plan | None":
        """None if the observations cannot be split."""
        groups, size = math.prod(observed.batch_shape), observed.size()
        if size is None or groups == 0:
            return None
        size, cuts = min(size, _MOST_IN_GROUP), 1 if groups >= _FEWEST_GROUPS else _FOLDS
        cuts = min(cuts, size // 2)
        plan = Plan(min(groups, _MOST_PAIRS // size), size, cuts)
        return plan if plan.is_possible else None

    @property
    def is_possible(self) -> bool:
        return self.folds >= _FEWEST_GROUPS

    @property
    def solved(self) -> int:
        """How many of the folds are worth a descent of their own."""
        return min(self.folds, -(-_ENOUGH_HELD_OUT * self.folds // self.pairs))

    def holds_all(self, observed: AbstractObservation) -> bool:
        return self.pairs == count_pairs(observed)

    @property
    def folds(self) -> int:
        return min(_FOLDS, self.groups * self.cuts)

    @property
    def pairs(self) -> int:
        return self.groups * self.size

    def fold_of(self, group: Integers, rank: Integers) -> Any:
        return (group * self.cuts + rank % self.cuts) % self.folds


class Blocks(NamedTuple):
    """Small groups, and their shares of the pool."""

    observed: AbstractObservation
    weights: Float[Array, "*blocks"]


class Folds(eqx.Module):
    # A pooled sample of the task, which is all of it unless that is large.
    sample: Task
    # By fold.
    held_out: Blocks
    plan: Plan = eqx.field(static=True)

    @staticmethod
    def of(task: Task, plan: Plan) -> "Folds":
        observed, weights = task.observed, jnp.asarray(task.weights)
        if plan.groups < len(weights):
            chosen = np.arange(plan.groups) * len(weights) // plan.groups
            observed, weights = jax.tree.map(lambda leaf: leaf[chosen], (observed, weights))
        observed = jax.vmap(lambda one: one.sample(plan.size))(observed)
        sample = replace(task, observed=observed, weights=divide(weights, weights.sum()))
        size = min(_BLOCK, -(-plan.size // plan.cuts))
        wanted = -(-_MOST_HELD_OUT // (size * plan.folds))
        parts = min(plan.size // (size * plan.cuts), -(-wanted * plan.folds // plan.groups))
        parts = plan.cuts * max(parts, 1)
        group, part = np.divmod(np.arange(plan.groups * parts), parts)
        members = [np.flatnonzero(plan.fold_of(group, part) == k) for k in range(plan.folds)]
        width = min(wanted, max(map(len, members)))
        table = np.stack([np.resize(own[:: max(1, len(own) // width)], width) for own in members])
        real = np.arange(width)[None] < np.array([*map(len, members)])[:, None]
        scored = sample
        if plan.cuts == 1:
            has_rivals = jax.vmap(lambda one: one.mass())(observed) > 1
            scored = replace(sample, weights=trained_weights(plan, weights, has_rivals))
        blocks = cut_blocks(scored, group[table].ravel(), part[table].ravel(), parts, size)
        blocks = jax.tree.map(lambda leaf: leaf.reshape(table.shape + leaf.shape[1:]), blocks)
        return Folds(sample, blocks._replace(weights=jnp.where(real, blocks.weights, 0)), plan)

    def training(self, fold: ArrayLike) -> Task:
        """The sample without one fold, in the same shape. A fold of -1 leaves out nothing."""
        task, plan, groups = self.sample, self.plan, jnp.arange(self.plan.groups)
        if plan.cuts == 1:
            weights = jnp.where(plan.fold_of(groups, 0) == fold, 0, jnp.asarray(task.weights))
            return replace(task, weights=divide(weights, weights.sum()))

        def without(one: AbstractObservation, group: Array) -> AbstractObservation:
            return one.subset(lambda ranks: plan.fold_of(group, ranks) != fold)

        return replace(task, observed=jax.vmap(without)(task.observed, groups))


def trained_weights(plan: Plan, weights: Float[Array, " g"], informative: Array) -> Array:
    """The groups' shares, with zero where the other folds hold nothing to learn from."""
    fold_of = plan.fold_of(np.arange(plan.groups), 0)
    teaches = informative & (weights > 0)
    elsewhere = (teaches[None] & (fold_of[None] != np.arange(plan.folds)[:, None])).any(1)
    return jnp.where(elsewhere[fold_of], divide(weights, weights.sum()), 0)


def cut_blocks(
    task: Task, groups: Int[np.ndarray, " b"], parts: Int[np.ndarray, " b"], count: int, size: int
) -> Blocks:
    """At most `size` pairs from each of these `parts`, of the `count` that a group is cut into."""

    def block(one: AbstractObservation, weight: Array, part: Array) -> Blocks:
        kept = one.subset(lambda ranks: ranks % count == part).sample(size)
        return Blocks(kept, weight * divide(kept.mass(), one.mass()).astype(weight.dtype))

    observed, weights = jax.tree.map(lambda leaf: leaf[groups], (task.observed, task.weights))
    return jax.vmap(block)(observed, weights, jnp.asarray(parts))
