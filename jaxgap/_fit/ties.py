"""Notice a fitted cost that reaches its gap through ties, and so does not decide the matching.

Swapping the partners of two observed pairs changes the cost by a `slack`. A feature that every
match respects gives no slack to swaps within its classes, and can take all the weight.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from jaxgap._core.numerics import divide
from jaxgap._core.status import Check, Status
from jaxgap._costs.base import AbstractCost, AbstractLinearCost
from jaxgap._data.observation import AbstractObservation
from jaxgap._fit.coordinates import LinearCoordinates
from jaxgap._fit.task import Task

# The number of observed pairs, or units of mass, sampled from each observation.
_SAMPLE = 128
# Up to this relative gap, a cost that leaves ties would pass for an explanation.
_NEARLY_ZERO = 0.05
# A parameter is heavy with this share of the largest influence.
_HEAVY = 0.05
# Ties matter from this share of the swaps. Light weights break them with the second share of the
# usual slack, or with the third if they put the gap at exactly zero.
_MANY_TIES, _BROKEN, _BROKEN_AT_ZERO = 0.01, 1e-2, 1e-4
# Any other model is indifferent to a swap at this share of the mean slack, and may not become so to
# more than the second share of them.
_INDIFFERENT, _MANY_SWAPS = 0.02, 0.2

_NO_SWAPS = np.zeros((1, 1), "float32"), np.zeros((1, 1), bool)

_RESPECTED = (
    "All the weight went to {culprits}, which the matches respect, and the gap is small only "
    "because that leaves many pairings tied. Move that feature into `allowed`, and fit the rest."
)
_TIED = (
    "The gap is small only because the fitted cost is all but indifferent to many swaps. If every "
    "match respects some feature, move it into `allowed`. If matches are noisy, use epsilon > 0."
)


def check_tied_features(
    task: Task,
    cost: AbstractLinearCost,
    coordinates: LinearCoordinates,
    gap: Array,
    relative: Array,
) -> Check:
    """Fail if the heavy parameters leave ties that the rest do not break."""
    values, influence = cost.parameters, coordinates.influence(cost.parameters)
    heavy = influence > _HEAVY * influence.max()
    # Unrelated coefficients make a tie mean equal features, not a coincidence.
    generic = jnp.sqrt(jnp.arange(values.size, dtype=values.dtype) + 2.3).reshape(values.shape)
    generic = divide(generic, coordinates.design.spread)
    probes = jnp.stack([values, jnp.where(heavy, generic, 0), jnp.where(heavy, 0, generic)])

    def measure(cost: AbstractLinearCost, probes: Array, one: AbstractObservation) -> Array:
        swaps = jax.vmap(lambda probe: _slacks(cost.with_parameters(probe), one))(probes)
        (fitted, of_heavy, of_light), (possible, *_) = swaps
        tied = (of_heavy == 0) & (of_light != 0)
        return _means([tied, (of_heavy != 0) | tied, tied * fitted, fitted], possible)

    tied, decidable, slack_of_tied, slack = task.mean(Partial(measure, cost, probes))
    unbroken = (
        slack_of_tied * decidable <= jnp.where(gap > 0, _BROKEN, _BROKEN_AT_ZERO) * slack * tied
    )
    failed = (
        (tied > _MANY_TIES * decidable)
        & unbroken
        & (relative <= _NEARLY_ZERO)
        & ~coordinates.anchored
    )
    return Check(failed, Status.DEGENERATE, _RESPECTED, {}, cost.parameter_names(), heavy.ravel())


def check_mostly_tied(
    task: Task, cost: AbstractCost, start: AbstractCost, relative: Array
) -> Check:
    """Fail if a cost of any form has become all but indifferent to many swaps that its start saw.

    Slacks are compared with their mean over all observations, so this also notices a cost whose
    saving comes from a few pairs.
    """

    def measure(
        cost: AbstractCost, start: AbstractCost, floors: Array, one: AbstractObservation
    ) -> Array:
        (fitted, possible), (first, _) = _slacks(cost, one), _slacks(start, one)
        seen = first != 0
        return _means(
            [fitted, first, seen, seen & (fitted <= floors[0]), seen & (first <= floors[1])],
            possible,
        )

    means = task.mean(Partial(measure, cost, start, jnp.zeros(2)))
    floors = _INDIFFERENT * divide(means[:2], means[2])
    *_, seen, now, before = task.mean(Partial(measure, cost, start, floors))
    failed = (now - before > _MANY_SWAPS * seen) & (relative <= _NEARLY_ZERO)
    return Check(failed, Status.DEGENERATE, _TIED)


def _means(tables: list[Array], possible: Array) -> Array:
    stacked = jnp.stack(tables)
    return divide(stacked.sum(axis=(1, 2)), possible.sum().astype(stacked.dtype))


def _slacks(cost: AbstractCost, observed: AbstractObservation) -> tuple[Array, Array]:
    """The size of each sampled swap's slack (zero if only rounding), and which are allowed."""
    costs, cells = observed.without_outliers().swaps(cost, _SAMPLE) or _NO_SWAPS
    kept, possible = jnp.diagonal(costs), jnp.logical_and(cells, cells.T)
    slack = jnp.abs((costs - kept[None]) + (costs.T - kept[:, None]))
    rounding = 4 * jnp.finfo(costs.dtype).eps * jnp.max(jnp.abs(costs), where=possible, initial=0)
    return jnp.where(possible & (slack > rounding), slack, 0), possible
