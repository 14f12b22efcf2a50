"""Train a small network in minibatches against its worst group, and plainly.

    python examples/robust_network.py

The data are the RAND Health Insurance Experiment's, which statsmodels ships. The network predicts
whether someone saw a doctor in the year. A group is an answer together with self-rated health, and
the rarest, those in fair or poor health who saw none, is missing from many batches of 32.
Neighbouring rows often have the same features, so the data are halved in blocks, not at random.
"""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from statsmodels.datasets import randhie

import jaxgap as jg

HEALTH = ["excellent", "good", "worse"]
GROUPS = [f"{health}, {answer}" for answer in ("no", "yes") for health in HEALTH]
RADII = [0.0, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0]
STEPS, BATCH = 4000, 32


def load():
    table = randhie.load_pandas().data
    features, visited = table.drop(columns="mdvis").to_numpy(), (table.mdvis > 0).to_numpy(int)
    group = (table.hlthg + 2 * (table.hlthf + table.hlthp)).to_numpy(int) + len(HEALTH) * visited
    train = np.arange(len(table)) // 100 % 2 == 0
    features = (features - features[train].mean(axis=0)) / features[train].std(axis=0)
    columns = features, visited, group
    return (tuple(jnp.asarray(column[rows]) for column in columns) for rows in (train, ~train))


def train(radius, data):
    """The set lies around the groups' own shares, so a radius of zero is plain training."""
    ball = jg.KLAmbiguitySet(jnp.bincount(data[2], length=len(GROUPS)), radius)
    network = eqx.nn.MLP(data[0].shape[1], "scalar", 8, 1, jnp.tanh, key=jax.random.key(0))
    params, rest = eqx.partition(network, eqx.is_array)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.01, STEPS))

    def risk(params, running, features, visited, group):
        logits = jax.vmap(eqx.combine(params, rest))(features)
        losses = optax.sigmoid_binary_cross_entropy(logits, visited)
        return jg.worst_case_groups(ball, losses, group, running)

    def step(carry, rows):
        params, moments, running = carry
        batch = (column[rows] for column in data)
        slopes, running = jax.grad(risk, has_aux=True)(params, running, *batch)
        updates, moments = optimizer.update(slopes, moments)
        return (optax.apply_updates(params, updates), moments, running), None

    batches = jax.random.randint(jax.random.key(1), (STEPS, BATCH), 0, len(data[0]))
    start = params, optimizer.init(params), jg.GroupLosses(len(GROUPS))
    (params, *_), _ = jax.lax.scan(step, start, batches)
    return eqx.combine(params, rest)


def accuracies(network, data):
    """In per cent: of everyone, and then of each group."""
    features, visited, group = data
    right = 100.0 * ((jax.vmap(network)(features) > 0) == visited)
    members = jax.nn.one_hot(group, len(GROUPS))
    return jnp.append(right.mean(), right @ members / members.sum(axis=0))


def worst_error(network, data):
    return 100 - accuracies(network, data)[1:].min()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--save", default="robust_network.png", help="where the picture goes")
    options = parser.parse_args()

    training, held_out = load()
    chosen = jg.choose_radius(train, worst_error, RADII, training, folds=3, shuffle=False).radius
    judge = jax.jit(lambda radius: accuracies(train(radius, training), held_out))
    table, best = (
        np.array([judge(radius) for radius in RADII]),
        np.abs(RADII - np.array(chosen)).argmin(),
    )

    print("Held-out accuracy, %\n radius  everyone  worst group")
    for place, (radius, row) in enumerate(zip(RADII, table, strict=True)):
        note = {0: "  plain training", best: "  chosen by validation"}.get(place, "")
        print(f"{radius:7g} {row[0]:9.1f} {row[1:].min():12.1f}{note}")

    _, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    left.plot(table[:, 0], "o-", color="black", label="everyone: the price")
    left.plot(table[:, 1:].min(axis=1), "o-", color="tab:red", label="worst group: the gain")
    left.axvline(best, color="grey", linestyle="--", label="chosen by validation")
    left.set_xticks(range(len(RADII)), [f"{radius:g}" for radius in RADII])
    left.set(xlabel="KL radius", ylabel="held-out accuracy, %")
    left.legend()
    for shift, place, name in (-0.2, 0, "plain"), (0.2, best, f"radius {RADII[best]:g}"):
        right.bar(np.arange(len(GROUPS)) + shift, table[place, 1:], 0.4, label=name)
    right.set_xticks(range(len(GROUPS)), [name.replace(", ", "\n") for name in GROUPS])
    right.set(xlabel="health, and whether a doctor was seen")
    right.legend()
    plt.savefig(options.save, dpi=110)
    print(f"Saved {options.save}")


if __name__ == "__main__":
    main()
