"""Train a small network against the worst reweighting of its samples or groups, and plainly.

    python examples/robust_network.py

The data are the RAND Health Insurance Experiment's, which statsmodels ships. The network predicts
log(1 + visits to a doctor). The groups are self-rated health: only 1.5% say that theirs is poor.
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

GROUPS = ["excellent", "good", "fair", "poor"]
STEPS = 1000
WORST_FIFTH = jg.CVaRAmbiguitySet(None, tail=0.2)


def load():
    table = randhie.load_pandas().data
    features = table.drop(columns="mdvis").to_numpy()
    group = (table.hlthg + 2 * table.hlthf + 3 * table.hlthp).to_numpy(int)
    train = np.arange(len(table)) // 100 % 2 == 0
    features = (features - features[train].mean(axis=0)) / features[train].std(axis=0)
    columns = features, np.log1p(table.mdvis.to_numpy()), np.eye(len(GROUPS))[group]
    return ([jnp.asarray(column[rows]) for column in columns] for rows in (train, ~train))


def errors(network, features, target):
    return (jax.vmap(network)(features) - target) ** 2


def by_group(losses, members):
    return losses @ members / members.sum(axis=0)


def worst_groups(losses, members):
    ball = jg.KLAmbiguitySet(members.sum(axis=0), radius=1.0)
    return ball.worst_case_expectation(by_group(losses, members))


RISKS = {
    "plain": lambda losses, _: losses.mean(),
    "groups (KL, radius 1)": worst_groups,
    "samples (CVaR, tail 0.2)": lambda losses, _: WORST_FIFTH.worst_case_expectation(losses),
}


def train(risk, features, target, members):
    network = eqx.nn.MLP(features.shape[1], "scalar", 8, 1, jnp.tanh, key=jax.random.key(0))
    optimizer = optax.adam(optax.cosine_decay_schedule(0.01, STEPS))

    @eqx.filter_jit
    def step(network, state):
        slopes = eqx.filter_grad(lambda net: risk(errors(net, features, target), members))(network)
        updates, state = optimizer.update(slopes, state, eqx.filter(network, eqx.is_array))
        return eqx.apply_updates(network, updates), state

    state = optimizer.init(eqx.filter(network, eqx.is_array))
    for _ in range(STEPS):
        network, state = step(network, state)
    return network


def report(network, features, target, members):
    losses = errors(network, features, target)
    tail = WORST_FIFTH.worst_case_expectation(losses)
    return np.r_[losses.mean(), by_group(losses, members), tail]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--save", default="robust_network.png", help="where the picture goes")
    options = parser.parse_args()

    training, held_out = load()
    networks = {name: train(risk, *training) for name, risk in RISKS.items()}
    labels = ["all", *GROUPS, "worst fifth"]
    _, panels = plt.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")
    for ax, title, data in zip(panels, ("Training", "Held out"), (training, held_out), strict=True):
        print(f"\n{title + ': squared error':26}" + "".join(f"{label:>12}" for label in labels))
        for place, (name, network) in enumerate(networks.items()):
            row = report(network, *data)
            print(f"{name:26}" + "".join(f"{value:12.3f}" for value in row))
            ax.bar(np.arange(len(labels)) + (place - 1) / 4, row, 1 / 4, label=name)
        ax.set_xticks(range(len(labels)), labels)
        ax.set(title=title, ylabel="mean squared error")
    panels[0].legend()
    plt.savefig(options.save, dpi=110)
    print(f"Saved {options.save}")


if __name__ == "__main__":
    main()
