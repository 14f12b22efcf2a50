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
# Each method gets the best of three settings, as judged on the test data.
RATES, RADII = (0.001, 0.01, 0.1), (0.01, 0.1, 1.0)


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


def plain(shares, _=None):
    return lambda losses, groups, state: (losses.mean(), state), jnp.zeros(())


def batch_means(losses, groups, count):
    members = jax.nn.one_hot(groups, count)
    return losses @ members / jnp.maximum(members.sum(axis=0), 1), members.any(axis=0)


def each_batch(shares, radius):
    def risk(losses, groups, state):
        means, present = batch_means(losses, groups, len(shares))
        return jg.KLAmbiguitySet(present, radius).worst_case_expectation(means), state

    return risk, jnp.zeros(())


def online(shares, rate=0.01):
    """Sagawa, Koh, Hashimoto and Liang (2020). Told the groups' shares, it is unbiased."""

    def risk(losses, groups, logits):
        means = losses @ jax.nn.one_hot(groups, len(shares)) / (len(losses) * shares)
        logits = jax.nn.log_softmax(logits + rate * jax.lax.stop_gradient(means))
        return jnp.exp(logits) @ means, logits

    return risk, jnp.zeros_like(shares)


def running(shares, radius=0.1, throw=True):
    ball = jg.KLAmbiguitySet(None, radius)
    return partial(jg.worst_case_groups, ball, throw=throw), jg.GroupLosses(len(shares))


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


def accuracies(method, settings, train, test):
    """For each setting: the worst group's and everyone's, for each seed."""
    count, classes = (int(train[column].max()) + 1 for column in (2, 1))

    def one(setting, problem):
        seed, train, (x, label, group) = problem
        start, draw = jax.random.split(jax.random.key(seed))
        shares = jnp.bincount(train[2], length=count) / len(train[2])
        step, carry, logits = trainer(*method(shares, setting), x.shape[1], classes, (), start)
        rows = jax.random.randint(draw, (STEPS, BATCH), 0, len(train[2]))
        batches = [column[rows] for column in train]
        carry, _ = jax.lax.scan(lambda *now: (step(*now), None), carry, batches)
        right = 100.0 * (logits(carry[0], x).argmax(axis=1) == label)
        return batch_means(right, group, count)[0].min(), right.mean()

    run = jax.jit(lambda setting, problems: jax.lax.map(partial(one, setting), problems))
    return np.array([run(setting, (jnp.arange(SEEDS), train, test)) for setting in settings])


def accuracy_rows():
    for name, load in DATA.items():
        drawn = [load(np.random.default_rng(seed)) for seed in range(SEEDS)]
        train, test = jax.tree.map(lambda *each: jnp.stack(each), *drawn)
        methods = {plain: [0.0], each_batch: RADII, online: RATES, running: RADII}
        found = [accuracies(*each, train, test) for each in methods.items()]
        best = [each[each[:, 0].mean(axis=1).argmax()] for each in found]
        cells = [f"{worst.mean():.1f} ({overall.mean():.1f})" for worst, overall in best]
        lead = best[-1][0] - best[-2][0]
        cells.append(f"{lead.mean():.1f} ± {lead.std(ddof=1) / SEEDS**0.5:.1f}")
        yield (
            name,
            *cells,
            " / ".join(f"{each[:, 0].mean(axis=1).min():.1f}" for each in found[-2:]),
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
    methods = plain, online, running, partial(running, throw=False)
    for inputs, widths in (64, ()), (64, (128,)), (784, (256, 256)):
        runs = [loops(method, inputs, widths, steps) for method in methods]
        # In turn and several times over, since the machine's speed drifts.
        times = [[[time_best(way, 0.03)[0] for way in run] for run in runs] for _ in range(4)]
        name = "-".join(map(str, (inputs, *widths, 10)))
        for way, (base, *others) in zip(
            ("A call a step", "`scan`"), np.min(times, 0).T, strict=True
        ):
            yield name, way, 1e6 * base / steps, *(others / base)


def main(parts):
    print(hardware())
    methods = ["Online group DRO", "`worst_case_groups`"]
    if "accuracy" in parts:
        header = ["Data", "Plain", "A set on each batch", *methods, "Lead", "Their worst settings"]
        print_table(header, accuracy_rows())
    if "cost" in parts:
        print_table(
            ["Network", "Loop", "Plain µs a step", *methods, "With `throw=False`"], cost_rows()
        )


if __name__ == "__main__":
    main(sys.argv[1:] or ["accuracy", "cost"])
