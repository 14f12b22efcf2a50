"""The checks that an exact plan must pass, whichever method found it."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxgap._core.double_word import DoubleWord

# The share of the duals' size by which their value may differ from the plan's, in roundings.
_DUALITY_ROUNDINGS = 64


def meets_margin(moved: DoubleWord, mass: DoubleWord, allowance: Array) -> Bool[Array, " nodes"]:
    limit = 2 * allowance + np.finfo(mass.high.dtype).eps * mass.high
    return abs(moved.minus(mass)) <= limit


class Account(NamedTuple):
    """A plan's cost beside the value of its duals."""

    balances: Bool[Array, ""]
    size: Float[Array, ""]  # of the duals
    spent: Float[Array, ""]  # on flows that are more than the weights' rounding
    is_slight: Bool[Array, " nodes"]  # the other flows

    @staticmethod
    def of(flow: Array, cost: Array, mass: Array, dual: Array, allowance: Array) -> "Account":
        """The flow and cost of each basic cell, and the rest by node. All have one length."""
        info, paid, earned = np.finfo(cost.dtype), flow * cost, mass * dual
        size = abs(earned).sum()
        rounding = _DUALITY_ROUNDINGS * info.eps * size + (allowance * abs(dual)).sum()
        balances = abs((paid - earned).sum()) <= rounding + info.tiny
        is_slight = flow <= allowance.sum() / 4
        return Account(balances, size, jnp.where(is_slight, 0, abs(paid)).sum(), is_slight)
