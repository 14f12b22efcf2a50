"""How costs do on pairs that they were not fitted to."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from jaxgap._core.batching import map_problems
from jaxgap._core.broadcast import over_axes
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.numerics import divide, finite
from jaxgap._core.robust import typical_size
from jaxgap._costs.base import AbstractLinearCost
from jaxgap._data.observation import AbstractObservation
from jaxgap._fit.folds import Blocks
from jaxgap._losses.exact_gap import chance_saving
from jaxgap._solvers.assignment.match import match
from jaxgap._solvers.assignment.passes import unchecked

# A swap that is right by this share of the typical slack is still a quarter wrong.
_SOFTNESS = 0.05
# In standard errors of independent swaps. Folds share their training pairs, so it is not two.
_SIGNIFICANT = 3
# Two decisions are the same if they differ by no more than this share of their amounts.
_SAME = 1e-5


class HeldOut(eqx.Module):
    """How the fitted kind of cost does on pairs that it has not seen, by cross-validation.

    The same pairs chose the shrinkage, which flatters a small sample slightly.

    Attributes:
        accuracy: The share of held-out pairs that matching gets right. For a `Matching` it is
            their F1 score, so that pairs which should not have been made count too.
        chance: The accuracy of a random matching.
        group_size: The mean size of the held-out groups: those given, or parts of up to 64 pairs.
        relative_gap: Their `relative_gap`: 0 if they are optimal, and infinite at chance.
        wrong_swaps: The share of swaps of partners that would lower the cost; half by chance.
            It is NaN if too few groups have rivals to tell. If none was scored, `group_size` is 0.
        beats_chance: Whether that share is significantly under a half.
        exact: For `Decisions`, the share that are predicted without any mistake. There `accuracy`
            is the F1 score of the arcs or items chosen, and `group_size` their mean number. Chance,
            and a swap, is a decision under random costs.

    Examples:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 10, 20, 2))
        >>> bool(jg.fit(jg.DiagonalCost([1, 1]), jg.Pairs(x, x + y)).held_out.beats_chance)
        True
    """

    accuracy: Float[Array, ""]
    chance: Float[Array, ""]
    group_size: Float[Array, ""]
    relative_gap: Float[Array, ""]
    wrong_swaps: Float[Array, ""]
    beats_chance: Bool[Array, ""]
    exact: Float[Array, ""] | None = None


class Errors(NamedTuple):
    """Shares of swaps that are wrong. `soft` counts near misses in part, and so varies less."""

    soft: Float[Array, "..."]
    hard: Float[Array, "..."]


def priced(cost: AbstractLinearCost, parameters: Array, blocks: AbstractObservation) -> Array:
    """Each block's costs under each of some parameters."""

    def under(values: Array) -> Array:
        return jax.vmap(lambda one: one.costs(cost.with_parameters(values)))(blocks)

    return jax.vmap(under)(parameters)


def open_cells(blocks: Blocks) -> Bool[Array, "*blocks n n"]:
    return over_axes(lambda one: one.open_cells(), blocks.weights.ndim)(blocks.observed)


def swap_errors(
    costs: Float[Array, "*blocks n n"], cells: Bool[Array, "*blocks n n"], weights: Array
) -> Errors:
    """Pooled over the blocks. A tie is half wrong, and NaN wholly."""
    kept = jnp.diagonal(costs, axis1=-2, axis2=-1)
    slack = (costs - kept[..., None, :]) + (costs.mT - kept[..., None])
    possible = _swaps(cells)
    sizes = jnp.where(possible, jnp.abs(finite(slack)), 0)
    typical = over_axes(_typical_slack, sizes.ndim - 2)(sizes)
    shares = _shares(possible, weights)

    def pooled(wrong: Array) -> Array:
        return jnp.sum(shares * jnp.where(wrong >= 0, wrong, 1))

    soft = jax.nn.sigmoid(-slack / (_SOFTNESS * typical))
    return Errors(pooled(soft), pooled((1 - jnp.sign(slack)) / 2))


def _typical_slack(sizes: Float[Array, "n n"]) -> Float[Array, "1 1"]:
    size = typical_size(sizes.reshape(-1, 1), jnp.ones((1, 1), sizes.dtype))
    return jnp.where(size > 0, size, 1)


def _swaps(cells: Array) -> Array:
    return cells & cells.mT & jnp.broadcast_to(~jnp.eye(cells.shape[-1], dtype=bool), cells.shape)


def _shares(cells: Array, weights: Array) -> Array:
    """Each block's weight spread over these cells, with a sum of one."""
    shares = divide(weights, cells.sum((-2, -1), dtype=weights.dtype))[..., None, None] * cells
    return divide(shares, shares.sum())


def report(costs: Float[Array, "*blocks n n"], cells: Array, weights: Array) -> HeldOut:
    size, weights = costs.shape[-1], weights.astype(costs.dtype)
    real, costs = jnp.diagonal(cells, axis1=-2, axis2=-1), finite(costs)
    diagonal = jnp.broadcast_to(jnp.eye(size, dtype=bool), cells.shape)
    # Padding keeps its own place, and with the columns turned round no tie is won by position.
    offered = jnp.roll(jnp.where(cells, costs, jnp.where(diagonal, 0, jnp.inf)), 1, -1)
    columns = (match(DoubleWord(offered), strategy=unchecked).columns - 1) % size
    best = jnp.take_along_axis(costs, columns[..., None], -1)[..., 0]
    seen, rivals = jnp.diagonal(costs, axis1=-2, axis2=-1), cells.sum(-1, dtype=costs.dtype)
    shares = jnp.diagonal(_shares(cells & diagonal, weights), axis1=-2, axis2=-1)

    def mean(values: Array) -> Array:
        return jnp.sum(jnp.where(real, shares * values, 0))

    gap, saving = mean(seen - best), mean(divide(jnp.where(cells, costs, 0).sum(-1), rivals) - seen)
    wrong, swaps = swap_errors(costs, cells, weights).hard, _shares(_swaps(cells), weights)
    # Under chance a swap varies by 1/4, and two that share a pair covary by at most 1/12.
    variance = jnp.sum(swaps**2) / 6 + jnp.sum(swaps.sum(-1) ** 2) / 9
    return HeldOut(
        accuracy=mean(columns == jnp.broadcast_to(jnp.arange(size), columns.shape)),
        chance=mean(divide(jnp.ones_like(rivals), rivals)),
        group_size=mean(jnp.broadcast_to(real.sum(-1, keepdims=True), real.shape)),
        relative_gap=jnp.where(saving > 0, jnp.maximum(gap, 0) / saving, jnp.inf),
        wrong_swaps=jnp.where(variance > 0, wrong, jnp.nan),
        beats_chance=(variance > 0) & (0.5 - wrong > _SIGNIFICANT * jnp.sqrt(variance)),
    )


@eqx.filter_jit
def report_partial(
    cost_at: Callable, points: PyTree, groups: AbstractObservation, weights: Array
) -> HeldOut:
    """For partial matchings, each under the cost at its point. A swap is of one end of a pair."""

    def totals(point: PyTree, one: Any, weight: Array) -> dict[str, Array]:
        model, (cells, pairs) = cost_at(point), one.observed_pairs()
        best = one.optimum(model, None)
        tables = one.costs(model), best.decision, one.open_cells()
        costs, made, are_open = (cells.parted(table)[0] for table in tables)

        def along(side: int, values: Array) -> Array:
            return cells.spread(side, cells.total(side, values.astype(costs.dtype)))

        rivals, wrong, swaps = are_open & ~pairs, 0, 0
        for side in (0, 1):
            own = along(side, jnp.where(pairs, costs, 0))
            wrong += along(side, jnp.where(rivals, (1 + jnp.sign(own - costs)) / 2, 0))
            swaps += along(side, rivals)
        each, choices = divide(weight, one.mass()), along(0, are_open)
        tested = each * (pairs & (swaps > 0))
        terms = {
            "pairs": each * pairs,
            "made": each * made,
            "right": each * made * pairs,
            "lucky": divide(each * pairs, choices),
            "size": each * pairs * pairs.sum(),
            "gap": weight * one.excess(model, best),
            "saving": weight * chance_saving(model, one),
            "tested": tested,
            "wrong": tested * divide(wrong, swaps),
            "variance": tested**2 / 4,
        }
        return jax.tree.map(jnp.sum, terms)

    sums = jax.tree.map(jnp.sum, map_problems(totals, (points, groups, weights), 1))
    lead = sums["tested"] / 2 - sums["wrong"]
    return HeldOut(
        accuracy=divide(2 * sums["right"], sums["pairs"] + sums["made"]),
        chance=divide(sums["lucky"], sums["pairs"]),
        group_size=divide(sums["size"], sums["pairs"]),
        relative_gap=jnp.where(sums["saving"] > 0, sums["gap"] / sums["saving"], jnp.inf),
        wrong_swaps=sums["wrong"] / sums["tested"],
        beats_chance=(lead > _SIGNIFICANT * jnp.sqrt(sums["variance"])) & (sums["right"] > 0),
    )


@eqx.filter_jit
def report_decisions(
    cost_at: Callable, points: PyTree, observed: AbstractObservation, rivals: Array, weights: Array
) -> HeldOut:
    """For an oracle's decisions, each under the cost at its point and against random `rivals`."""

    def totals(point: PyTree, one: AbstractObservation, rivals: Array) -> dict[str, Array]:
        oracle, seen, costs = one.option("oracle"), one.amounts(), one.costs(cost_at(point))
        offered = oracle.clipped(DoubleWord(jnp.where(one.open_cells(), costs, jnp.inf)))
        made = jnp.concatenate([oracle.solve(offered)[0][None], rivals]).reshape(
            len(rivals) + 1, -1
        )
        seen, costs = seen.reshape(1, -1), finite(offered.high).reshape(1, -1)
        dearer, sizes = ((made - seen) * costs).sum(1), jnp.abs(made).sum(1) + jnp.abs(seen).sum()
        apart = jnp.abs(made - seen).sum(1)
        differs = (apart > _SAME * sizes).astype(costs.dtype)
        return {
            "exact": 1 - differs[0],
            "wrong": apart[0],
            "size": sizes[0],
            "wrong by chance": apart[1:].mean(),
            "size by chance": sizes[1:].mean(),
            "seen": jnp.abs(seen).sum(),
            "gap": jnp.maximum(-dearer[0], 0),
            "saving": dearer[1:].mean(),
            "tested": differs[1:].max(),
            "lead": divide(jnp.sum(differs[1:] * jnp.sign(dearer[1:])), 2 * differs[1:].sum()),
        }

    each, shares = jax.vmap(totals)(points, observed, rivals), divide(weights, weights.sum())
    mean = jax.tree.map(lambda values: jnp.sum(shares * values), each)
    variance = jnp.sum((shares * each["tested"]) ** 2) / 4
    return HeldOut(
        accuracy=1 - divide(mean["wrong"], mean["size"]),
        chance=1 - divide(mean["wrong by chance"], mean["size by chance"]),
        group_size=mean["seen"],
        relative_gap=jnp.where(mean["saving"] > 0, mean["gap"] / mean["saving"], jnp.inf),
        wrong_swaps=0.5 - mean["lead"] / mean["tested"],
        beats_chance=mean["lead"] > _SIGNIFICANT * jnp.sqrt(variance),
        exact=mean["exact"],
    )
