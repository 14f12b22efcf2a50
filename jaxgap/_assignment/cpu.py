"""The plain shortest-augmenting-path search."""

import jax.numpy as jnp
from jax import lax

from jaxgap._loops import while_loop


def solve_on_cpu(problems):
    return lax.map(_one, problems)


def _one(problem):
    cost, queue, _, _ = problem
    n, m = cost.shape
    queue = jnp.minimum(jnp.arange(m + 1), n) if queue is None else jnp.append(queue, n)
    queue = queue.astype("int32")
    index = jnp.arange(m, dtype="int32")

    def add(state):
        k, v, owner, _ = state

        def pick(d, done):
            d = jnp.where(done, jnp.inf, d)
            return d.min(), jnp.where(d == d.min(), index + m * (owner >= 0), 2 * m).min() % m

        def settle(s):
            d, via, done, least, j = s
            done = done | (index == j)
            slack = cost[owner[j]] - v
            offer = jnp.maximum(slack - slack[j], 0) + least
            better = ~done & (offer < d)
            d = jnp.where(better, offer, d)
            return d, jnp.where(better, j, via), done, *pick(d, done)

        d, done = cost[queue[k]] - v, jnp.zeros(m, bool)
        start = (d, jnp.full(m, -1, "int32"), done, *pick(d, done))
        d, via, done, least, j = while_loop(
            lambda s: (owner[s[4]] >= 0) & (s[3] < jnp.inf), settle, start
        )

        def flip(s):
            j, owner = s
            return via[j], owner.at[j].set(jnp.where(via[j] < 0, queue[k], owner[via[j]]))

        _, owner = while_loop(lambda s: s[0] >= 0, flip, (j, owner))
        return k + 1, jnp.where(done, v + (d - least), v), owner, jnp.where(least < jnp.inf, 0, 2)

    start = (0, jnp.zeros(m, cost.dtype), jnp.full(m, -1, "int32"), 1 - (cost > -jnp.inf).all())
    _, v, owner, status = while_loop(lambda s: (queue[s[0]] < n) & (s[3] == 0), add, start)
    return owner, v, status.astype("int32")
