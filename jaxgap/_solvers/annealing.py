"""Column duals near the optimal ones, by whole-matrix steps. Poor ones cost time only."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxgap._core.loops import repeat
from jaxgap._core.numerics import divide, finite
from jaxgap._solvers.assignment.starts import Duals, log_size

# The last heat, as a share of the usual gap between a row's least slacks.
_LAST_HEAT = 1 / 50
_STEPS_PER_DOUBLING = 8
# Momentum carries the slow drift between distant regions, and fades over this share of the steps.
_MEMORY = 1 / 10
_STEPS_FOR_FEW, _MOMENTUM_FOR_FEW, _SAMPLED_ROWS = 48, 0.8, 256
# A step aims to give a column at most this many times the mass that it has.
_MOST_GROWTH = 1000


def annealed(over_rows: Callable, demand: Float[Array, " columns"], size: int) -> Duals:
    """Sinkhorn's iteration at a falling heat, for a matrix whose longer side has this size.

    `over_rows(add, start)` folds `add(total, costs, supply)` over blocks of rows.
    """
    steps = _STEPS_PER_DOUBLING * size.bit_length()
    momentum = max(0, 1 - 1 / (_MEMORY * steps))
    log_demand, zeros = jnp.log(demand), jnp.zeros_like(demand)

    def add_sizes(total: tuple, costs: Array, _: Array) -> tuple:
        logs, counts = log_size(costs - costs.min(1, keepdims=True))
        return total[0] + logs.sum(), total[1] + counts.sum()

    logs, count = over_rows(add_sizes, (zeros[0], zeros[0]))
    hottest = jnp.exp(logs / jnp.maximum(count, 1))

    def iterate(step: Array, state: tuple[Duals, Duals]) -> tuple[Duals, Duals]:
        heat = hottest * (_LAST_HEAT / size) ** (step.astype(demand.dtype) / steps)
        ahead = state[0] + momentum * (state[0] - state[1])

        def receive(total: Array, costs: Array, supply: Array) -> Array:
            shares = jax.nn.log_softmax((ahead[None] - costs) / heat + log_demand[None], 1)
            sent = jnp.where(shares > -np.inf, shares + jnp.log(supply)[:, None], -np.inf)
            return jnp.logaddexp(total, jax.nn.logsumexp(sent, 0))

        received = over_rows(receive, zeros - np.inf)
        return finite(ahead + finite(heat * (log_demand - received))), state[0]

    return repeat(steps, iterate, (zeros, zeros))[0]


def annealed_for_few(cost: Float[Array, "rows few"], a: Array, b: Array, start: Duals) -> Duals:
    """The same for a few columns and a CPU: along the rows, and three times quicker for no logs."""
    table = jnp.where((a > 0)[None] & (b > 0)[:, None], cost.T, np.inf)

    def slack_at(duals: Duals) -> Array:
        slack = table - duals[:, None]
        return slack - finite(slack.min(0, keepdims=True))

    logs, counts = log_size(slack_at(start)[:, :: -(-len(a) // _SAMPLED_ROWS)])
    hottest = jnp.exp(logs.sum() / jnp.maximum(counts.sum(), 1))

    def iterate(step: Array, state: tuple[Duals, Duals]) -> tuple[Duals, Duals]:
        heat = hottest * (_LAST_HEAT / len(b)) ** (step.astype(b.dtype) / _STEPS_FOR_FEW)
        ahead = state[0] + _MOMENTUM_FOR_FEW * (state[0] - state[1])
        kernel = jnp.exp(-slack_at(ahead) / heat)
        shortfall = jnp.log(divide(b, kernel @ divide(a, kernel.sum(0)) + b / _MOST_GROWTH))
        return finite(ahead + finite(heat * shortfall)), state[0]

    return repeat(_STEPS_FOR_FEW, iterate, (start, start))[0]
