"""Notice a fitted cost that reaches its gap through ties, and so does not decide the matching.

Swapping the partners of two observed pairs changes the cost by a `slack`. A feature that every
match respects gives no slack to swaps within its classes, and can take all the weight.
"""

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from jaxgap._core.numerics import divide
from jaxgap._costs.costs import CostModel
from jaxgap._data.observation import Observation
from jaxgap._data.pairs import Pairs
from jaxgap._fit.chart import Linear, parameters_of, pool, with_parameters

# The number of observed pairs, or units of mass, sampled from each observation.
_SAMPLE = 128


def tied_features(
    cost: Linear, spread: Array, observed: Observation, shares: Float[Array, " g"], gap: Array
) -> tuple[Bool[Array, ""], Bool[Array, "..."]]:
    """Whether the heavy parameters leave ties that the rest do not break, and which are heavy."""
    values = parameters_of(cost)
    weight = jnp.abs(values) * spread
    heavy = weight > 0.05 * weight.max()
    # Unrelated coefficients make a tie mean equal features, not a coincidence.
    generic = jnp.sqrt(jnp.arange(values.size, dtype=values.dtype) + 2.3).reshape(values.shape)
    generic = divide(generic, spread)
    probes = jnp.stack([values, jnp.where(heavy, generic, 0), jnp.where(heavy, 0, generic)])

    def measure(cost: Linear, probes: Array, one: Observation) -> Array:
        swaps = jax.vmap(lambda probe: _slacks(with_parameters(cost, probe), one))(probes)
        (fitted, of_heavy, of_light), (possible, *_) = swaps
        tied = (of_heavy == 0) & (of_light != 0)
        counted = jnp.stack([tied, (of_heavy != 0) | tied, tied * fitted, fitted])
        return divide(counted.sum(axis=(1, 2)), possible.sum().astype(counted.dtype))

    tied, decidable, slack_of_tied, slack = pool(Partial(measure, cost, probes), observed, shares)
    # Light weights that put the gap at exactly zero do decide the matching.
    lightest = jnp.where(gap > 0, 1e-2, 1e-4)
    unbroken = slack_of_tied * decidable <= lightest * slack * tied
    return (tied > 0.01 * decidable) & unbroken, heavy


def mostly_tied(
    cost: CostModel, start: CostModel, observed: Observation, shares: Float[Array, " g"]
) -> Bool[Array, ""]:
    """Whether a cost of any form has become all but indifferent to many swaps that its start saw.

    Slacks are compared with their mean over all observations, so this also notices a cost whose
    saving comes from a few pairs.
    """

    def measure(cost: CostModel, start: CostModel, floors: Array, one: Observation) -> Array:
        (fitted, possible), (first, _) = _slacks(cost, one), _slacks(start, one)
        seen = first != 0
        small = (seen & (fitted <= floors[0]), seen & (first <= floors[1]))
        counted = jnp.stack([fitted, first, seen, *small])
        return divide(counted.sum(axis=(1, 2)), possible.sum().astype(counted.dtype))

    means = pool(Partial(measure, cost, start, jnp.zeros(2)), observed, shares)
    floors = 0.02 * divide(means[:2], means[2])
    *_, seen, now, before = pool(Partial(measure, cost, start, floors), observed, shares)
    return now - before > 0.2 * seen


def _slacks(cost: CostModel, observed: Observation) -> tuple[Array, Array]:
    """The size of each sampled swap's slack (zero if only rounding), and which are allowed."""
    observed = observed.thinned(_SAMPLE)
    costs, cells = observed.costs(cost), observed.open_cells()
    if not isinstance(observed, Pairs):
        mass = jnp.cumsum(observed.amounts().ravel())
        marks = (jnp.arange(_SAMPLE, dtype=mass.dtype) + 0.5) / _SAMPLE * mass[-1]
        rows, columns = jnp.unravel_index(jnp.searchsorted(mass, marks), costs.shape)
        costs, cells = (table[rows[:, None], columns[None]] for table in (costs, cells))
    kept, possible = jnp.diagonal(costs), cells & cells.T
    slack = jnp.abs((costs - kept[None]) + (costs.T - kept[:, None]))
    rounding = 4 * jnp.finfo(costs.dtype).eps * jnp.max(jnp.abs(costs), where=possible, initial=0)
    return jnp.where(possible & (slack > rounding), slack, 0), possible
