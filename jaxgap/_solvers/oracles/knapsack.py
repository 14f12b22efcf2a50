"""The 0/1 knapsack, by Bellman's recursion over the capacity."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxgap._core.batching import map_problems
from jaxgap._core.buckets import bucket
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.inputs import as_numbers, batch_shape
from jaxgap._core.loops import is_traced, repeat
from jaxgap._core.status import Check, Status
from jaxgap._solvers.assignment.simd import get, put
from jaxgap._solvers.oracles.base import (
    SLACK,
    AbstractOracle,
    Decision,
    as_integers,
    snapped,
    within_unit,
)
from jaxgap._solvers.oracles.digits import split

# One problem's table has a byte for each item and each unit of capacity.
MOST_CELLS, MOST_CAPACITY = 2**30, 2**24
# What the table holds where a transform hides the capacity.
_USUAL_CAPACITY = 4095
_HUGE, _SHRINK = 2.0**120, 2.0**-32

_COARSER = " Give the weights and the capacity in a unit that makes them small whole numbers."
_NEGATIVE = "`weights` and `capacity` must not be negative."
_PAST_LIMIT = (
    "`capacity` is {capacity}, but the table was made for {limit}, since a transform hid the "
    "value. Pass `max_capacity`, or build the `Knapsack` outside the transform."
)
_TOO_HEAVY = (
    "`observed` must hold zeros and ones that fit the capacity of {capacity}, but it weighs "
    "{weight:.8g}."
)


class Knapsack(AbstractOracle):
    """Chooses the items of least total cost whose weights fit. Values are negative costs.

    Time and memory grow as the number of items times the capacity. That product may be up to
    $2^{30}$, and the capacity up to $2^{24}$; capacity beyond the total weight does not count.

    Args:
        weights: Non-negative whole numbers, of shape `(..., items)`.
        capacity: The most that the chosen items may weigh: a number, or one for each problem.
        max_capacity: A bound on a `capacity` that is traced. The default is the total weight, or
            4,095 if that is traced too.

    Raises:
        ValueError: If a weight is a fraction, or the capacity is past those limits.

    Examples:
        >>> values = np.array([10, 7, 6])
        >>> jg.Knapsack([4, 3, 2], capacity=5)(-values).tolist()
        [0.0, 1.0, 1.0]
    """

    weights: Int32[Array, "*batch items"]
    capacity: Int32[Array, "*batch"]
    # The table's columns are the capacities below this.
    width: int = eqx.field(static=True, repr=False)

    def __init__(self, weights: Any, capacity: Any, *, max_capacity: int | None = None) -> None:
        weights = as_integers("weights", weights, _COARSER)
        capacity = _rounded_down(snapped(as_numbers("capacity", capacity)))
        batch_shape(weights=(weights, "items"), capacity=(capacity, ""))
        bounds = [] if max_capacity is None else [int(max_capacity)]
        bounds += [] if is_traced(capacity) else [int(capacity.max(initial=0))]
        bounds += [] if is_traced(weights) else [int(weights.sum(-1, "int64").max(initial=0))]
        limit, items = max(min(bounds, default=_USUAL_CAPACITY), 0), weights.shape[-1]
        if limit > MOST_CAPACITY or limit * items > MOST_CELLS:
            raise ValueError(
                f"A capacity of {limit:,} with {items:,} items is past the limit: {MOST_CAPACITY:,}"
                f" for the capacity, and {MOST_CELLS:,} for their product.{_COARSER}"
                + " For a traced `capacity`, pass `max_capacity`."
                * is_traced(capacity)
            )
        self.weights, self.capacity = jnp.asarray(weights), jnp.asarray(capacity)
        self.width = bucket(limit + 1)

    def ranks(self) -> tuple[int, ...]:
        return (1, 0)

    def sizes(self) -> tuple[int | None, ...]:
        return self.weights.shape[-1:]

    def minimise(self, costs: DoubleWord) -> tuple[Decision, list[Check]]:
        weights, capacity, limit = self.weights, self.capacity, self.width - 1
        fits = weights <= capacity[..., None]
        gains = costs.where(fits & (costs.high < 0), 0)
        # A power of two changes no choice, and keeps the sums of huge values finite.
        scale = jnp.where(gains.high.sum(-1, keepdims=True) < -_HUGE, _SHRINK, 1)
        gains = jax.tree.map(lambda part: part * scale.astype(part.dtype), gains)
        coarse, fine = split(gains.high, (-1,))
        problems = coarse, fine + gains.remainder, weights.clip(0, limit), capacity.clip(0, limit)
        taken = map_problems(partial(_pack, self.width), problems, capacity.ndim)
        total = jnp.where(fits, weights, 0).sum(-1, dtype="float32")
        details = {"capacity": capacity, "limit": jnp.int32(limit)}
        return taken, [
            Check((weights < 0).any(-1) | (capacity < 0), Status.INVALID_INPUT, _NEGATIVE),
            Check((capacity > limit) & (total > limit), Status.INVALID_INPUT, _PAST_LIMIT, details),
        ]

    def check_feasible(self, observed: Decision) -> list[Check]:
        weight = (observed * self.weights.astype(observed.dtype)).sum(-1)
        room = self.capacity.astype(observed.dtype)
        feasible = within_unit(observed) & (weight <= room + jnp.minimum(SLACK * room, 0.5))
        details = {"capacity": self.capacity, "weight": weight}
        return [Check(~feasible, Status.INFEASIBLE, _TOO_HEAVY, details)]


def _rounded_down(capacity: Array | np.ndarray) -> Array | np.ndarray:
    """Whole weights cannot use a fraction of a unit."""
    if not is_traced(capacity):
        return as_integers("capacity", np.floor(np.asarray(capacity, float)))
    if jnp.issubdtype(capacity.dtype, jnp.floating):
        capacity = jnp.floor(jnp.where(jnp.isnan(capacity), -1, capacity)).astype("int32")
    return as_integers("capacity", capacity)


def _pack(
    width: int, coarse: Array, fine: Array, weights: Array, capacity: Array
) -> Bool[Array, " items"]:
    """`least[c]` is the least cost within the capacity c, as a coarse and a fine part."""
    items = len(weights)
    if not items:
        return jnp.zeros(0, bool)

    def offer(item: Array, state: tuple) -> tuple:
        least, padded, table = state
        # A copy after a run of infinities shifts by a slice, which XLA vectorises.
        padded = [
            lax.dynamic_update_slice(*both, [width]) for both in zip(padded, least, strict=True)
        ]
        start = (width - get(weights, item)).astype("uint32")
        old = [part[width:] for part in padded]
        new = [
            lax.dynamic_slice(part, [start], [width]) + get(own, item)
            for part, own in zip(padded, (coarse, fine), strict=True)
        ]
        better = (new[0] - old[0]) + (new[1] - old[1]) < 0
        least = [jnp.where(better, *both) for both in zip(new, old, strict=True)]
        return least, padded, put(table, item, better)

    def unwind(step: Array, state: tuple) -> tuple:
        (room, taken), item = state, items - 1 - step
        takes = lax.dynamic_slice(table, (item, room), (1, 1))[0, 0]
        return room - jnp.where(takes, get(weights, item), 0), put(taken, item, takes)

    least, blank = jnp.zeros(width, coarse.dtype), jnp.zeros(2 * width, coarse.dtype)
    start = [least, least], [blank + jnp.inf, blank], jnp.zeros((items, width), bool)
    table = repeat(items, offer, start)[2]
    return repeat(items, unwind, (capacity, jnp.zeros(items, bool)))[1]
