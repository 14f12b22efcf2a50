"""Train a neural cost with optax on many observed matchings, beside the best quadratic metric.

The matchings are simulated: points pair up by their distance after a hidden bend of the plane.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgap as jg

GROUPS, PAIRS, BATCH, STEPS = 512, 16, 32, 600


class EmbeddedDistance(eqx.Module):
    embed: eqx.nn.MLP

    def __call__(self, x, y):
        return jnp.sum((self.embed(x) - self.embed(y)) ** 2)


def hidden_cost(x, y):
    def bend(point):
        return jnp.array([point[0], point[1] + 1.5 * jnp.sin(2 * point[0])])

    return jnp.sum((bend(x) - bend(y)) ** 2)


def observe(rng):
    x, y = rng.normal(size=(2, GROUPS, PAIRS, 2))
    partners = np.asarray(jg.predict(hidden_cost, x, y))
    return jg.Pairs(x, np.take_along_axis(y, partners[..., None], axis=1))


rng = np.random.default_rng(0)
training, held_out = observe(rng), observe(rng)
cost = EmbeddedDistance(eqx.nn.MLP(2, 4, 32, 2, jnp.tanh, key=jax.random.key(0)))
optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, STEPS))
state = optimizer.init(eqx.filter(cost, eqx.is_array))


@eqx.filter_jit
def step(cost, state, observed, groups):
    batch = jax.tree.map(lambda leaf: leaf[groups], observed)
    loss, gradient = eqx.filter_value_and_grad(jg.relative_gap)(cost, batch)
    updates, state = optimizer.update(gradient, state)
    return eqx.apply_updates(cost, updates), state, loss


for index in range(STEPS + 1):
    cost, state, loss = step(cost, state, training, rng.choice(GROUPS, BATCH, replace=False))
    if index % 200 == 0:
        print(f"step {index:>3}: relative gap {loss:.5f}")

metric = jg.fit(jg.MahalanobisCost(np.eye(2)), training).cost
for name, model in {"the best metric": metric, "the network": cost}.items():
    right = jg.predict(model, held_out.x, held_out.y) == np.arange(PAIRS)[None]
    print(f"Held-out pairs matched correctly by {name}: {right.mean():.0%}")
