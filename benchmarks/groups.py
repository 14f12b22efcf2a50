"""Training against the worst group in minibatches, beside online group DRO and plain training.

python -m benchmarks.groups [accuracy] [cost]
"""

import sys
from functools import partial, reduce

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxgap as jg
from benchmarks.harness import hardware, print_table, time_best
from examples import robust_network

BATCH, STEPS, SEEDS = 32, 4000, 10
RATES = (0.001, 0.01, 0.1)  # of online group DRO, which gets the best as judged on the test data


def spurious(rng, n, rare):
    """A weak true feature, and a strong one that misleads in two groups of the share `rare`."""
    group = rng.choice(4, n, p=[0.5 - rare, rare, rare, 0.5 - rare])
    label, place = group // 2, group % 2
    x = rng.normal(size=(n, 10))
    x[:, 0] += 0.8 * (2 * label - 1)
    x[:, 1] += 2 * (2 * place - 1)
    return x, label, group


def digits(rng):
    """The groups are the digits. Training sees the odd ones a tenth as often as the even."""
    images, label = load_digits(return_X_y=True)
    order = rng.permutation(len(label))
    train, test = order[:1000], order[1000:]
    chances = np.where(label[train] % 2, 0.1, 1)
    train = rng.choice(train, 10_000, p=chances / chances.sum())
    return [(images[rows] / 16, label[rows], label[rows]) for rows in (train, test)]


DATA = {
    "Simulated, two groups of 1%": lambda r: (spurious(r, 20_000, 0.01), spurious(r, 8000, 0.25)),
    "Visits to a doctor": lambda _: tuple(robust_network.load()),
    "Digits, five of them rare": digits,
}


def plain(shares):
    return lambda losses, groups, state: (losses.mean(), state), jnp.zeros(())


def batch_means(losses, groups, count):
    members = jax.nn.one_hot(groups, count)
    return losses @ members / jnp.maximum(members.sum(axis=0), 1), members.any(axis=0)


def each_batch(shares):
    def risk(losses, groups, state):
        means, present = batch_means(losses, groups, len(shares))
        return jg.KLAmbiguitySet(present, 1.0).worst_case_expectation(means), state

    return risk, jnp.zeros(())


def online(shares, rate=0.01):
    """Sagawa, Koh, Hashimoto and Liang (2020). Told the groups' shares, it is unbiased."""

    def risk(losses, groups, logits):
        means = losses @ jax.nn.one_hot(groups, len(shares)) / (len(losses) * shares)
        logits = jax.nn.log_softmax(logits + rate * jax.lax.stop_gradient(means))
        return jnp.exp(logits) @ means, logits

    return risk, jnp.zeros_like(shares)


def running(shares):
    return partial(jg.worst_case_groups, jg.KLAmbiguitySet(None, 1.0)), jg.GroupLosses(len(shares))


def trainer(risk, state, inputs, classes, widths, key):
    """One step of Adam as a function of the carry and a batch; the carry; and the network."""
    sizes = widths[0] if widths else 0, len(widths)
    network = eqx.nn.MLP(inputs, classes, *sizes, key=key)
    params, rest = eqx.partition(network, eqx.is_array)
    adam = optax.adam(optax.cosine_decay_schedule(0.01, STEPS))

    def logits(params, x):
        return jax.vmap(eqx.combine(params, rest))(x)

    def objective(params, state, x, label, group):
        losses = optax.softmax_cross_entropy_with_integer_labels(logits(params, x), label)
        return risk(losses, group, state)

    def step(carry, batch):
        params, moments, state = carry
        slopes, state = jax.grad(objective, has_aux=True)(params, state, *batch)
        updates, moments = adam.update(slopes, moments)
        return optax.apply_updates(params, updates), moments, state

    return step, (params, adam.init(params), state), logits


def accuracies(method, train, test, balanced=False):
    """The worst group's and everyone's, for each seed. `balanced` draws all groups equally."""
    count, classes = (int(train[column].max()) + 1 for column in (2, 1))

    def one(problem):
        seed, train, (x, label, group) = problem
        start, draw = jax.random.split(jax.random.key(seed))
        sizes = jnp.bincount(train[2], length=count)
        chances = 1 / sizes[train[2]] if balanced else jnp.ones(len(train[2]))
        shares = jnp.bincount(train[2], chances, length=count) / chances.sum()
        step, carry, logits = trainer(*method(shares), x.shape[1], classes, (), start)
        rows = jax.random.choice(draw, len(chances), (STEPS, BATCH), p=chances)
        batches = [column[rows] for column in train]
        carry, _ = jax.lax.scan(lambda *now: (step(*now), None), carry, batches)
        right = 100.0 * (logits(carry[0], x).argmax(axis=1) == label)
        return batch_means(right, group, count)[0].min(), right.mean()

    return np.array(jax.lax.map(one, (jnp.arange(SEEDS), train, test)))


def accuracy_rows():
    for name, load in DATA.items():
        drawn = [load(np.random.default_rng(seed)) for seed in range(SEEDS)]
        train, test = jax.tree.map(lambda *each: jnp.stack(each), *drawn)
        for balanced in (False, True):
            run = partial(accuracies, train=train, test=test, balanced=balanced)
            theirs = max((run(partial(online, rate=r)) for r in RATES), key=lambda a: a[0].mean())
            found = run(plain), run(each_batch), theirs, run(running)
            lead = found[-1][0] - theirs[0]
            cells = [f"{worst.mean():.1f} ({overall.mean():.1f})" for worst, overall in found]
            error = lead.std(ddof=1) / SEEDS**0.5
            yield (
                name,
                "Balanced" if balanced else "Random",
                *cells,
                f"{lead.mean():.1f} ± {error:.1f}",
            )


def loops(method, inputs, widths, steps):
    """Training when each step is a call, and when one compiled loop makes them all."""
    rng = np.random.default_rng(0)
    x, label = rng.normal(size=(steps, BATCH, inputs)), rng.integers(10, size=(steps, BATCH))
    batches = jax.device_put((np.float32(x), label, label % 4))
    step, carry, _ = trainer(*method(jnp.full(4, 0.25)), inputs, 10, widths, jax.random.key(0))
    looped = jax.jit(lambda carry, rows: jax.lax.scan(lambda *a: (step(*a), None), carry, rows)[0])
    runs = [
        partial(reduce, jax.jit(step), list(zip(*batches, strict=True)), carry),
        partial(looped, carry, batches),
    ]
    jax.block_until_ready([run() for run in runs])
    return runs


def cost_rows(steps=100):
    for inputs, widths in (64, ()), (64, (128,)), (784, (256, 256)):
        runs = [loops(method, inputs, widths, steps) for method in (plain, online, running)]
        # In turn and several times over, since the machine's speed drifts.
        times = np.min(
            [[[time_best(f, 0.05)[0] for f in run] for run in runs] for _ in range(4)], 0
        )
        name = "-".join(map(str, (inputs, *widths, 10)))
        for way, (base, theirs, ours) in zip(("A call a step", "`scan`"), times.T, strict=True):
            yield name, way, 1e6 * base / steps, theirs / base, ours / base


def main(parts):
    print(hardware())
    if "accuracy" in parts:
        methods = ["Plain", "A set on each batch", "Online group DRO", "`worst_case_groups`"]
        print_table(["Data", "Batches", *methods, "Lead"], accuracy_rows())
    if "cost" in parts:
        header = ["Network", "Loop", "Plain µs a step", "Online group DRO", "`worst_case_groups`"]
        print_table(header, cost_rows())


if __name__ == "__main__":
    main(sys.argv[1:] or ["accuracy", "cost"])
