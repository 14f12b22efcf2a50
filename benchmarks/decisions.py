"""Train a linear predictor of costs on PyEPO's benchmarks, beside PyEPO where it is installed.

Run `python -m benchmarks.decisions`, or name some of `grid`, `knapsack`, `two-way` and `fit`.
`large-fit` takes minutes, and runs only when it is named.
Every run has the same data, start, batches and optimiser, and begins with nothing compiled.
`--torch` adds PyEPO's PyTorch front end, which is slower than its JAX one under `jit`.
"""

import sys
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgap as jg
from benchmarks.harness import hardware, peer, print_table
from benchmarks.oracles import grid, roads

TRAINING, FEATURES, DEGREE, NOISE = 1000, 5, 4, 0.5
BATCH, EPOCHS, RATE = 32, 20, 0.01
ITEMS, CAPACITY = 16, 20

LOSSES = {
    "Squared error": lambda oracle, p, c, z, key: ((p - c) ** 2).mean(-1),
    "Plain gap": lambda oracle, p, c, z, key: jg.margin_loss(oracle, p, z, margin=0),
    "Margin": lambda oracle, p, c, z, key: jg.margin_loss(oracle, p, z),
    "SPO+": lambda oracle, p, c, z, key: jg.spo_plus_loss(oracle, p, c),
    "Perturbed": lambda oracle, p, c, z, key: jg.perturbed_loss(oracle, p, z, key),
}


def draw(rng, size, factor=1):
    """Features and costs, as `pyepo.data` draws them. The second half is held out."""
    mixing, x = rng.binomial(1, 0.5, (size, FEATURES)), rng.normal(size=(2 * TRAINING, FEATURES))
    costs = factor * ((x @ mixing.T / FEATURES**0.5 + 3) ** DEGREE + 1) / 3.5**DEGREE
    return np.float32(x), costs * rng.uniform(1 - NOISE, 1 + NOISE, costs.shape)


def paths(pyepo, two_way=False):
    """The oracle, features, costs, what makes PyEPO's model, and the sign of its objective."""
    tails, heads, _ = grid(5, two_way)
    x, costs = draw(np.random.RandomState(42), len(tails))
    model = None
    if pyepo and not two_way:
        theirs = pyepo.data.shortestpath.genData(len(x), FEATURES, (5, 5), DEGREE, NOISE, 42)[1]
        np.testing.assert_allclose(costs, theirs, rtol=1e-6)
        model = partial(pyepo.model.ort.shortestPathModel, (5, 5))
    return jg.ShortestPath(tails, heads, 0, 24), x, np.float32(costs), model, 1


def knapsack(pyepo):
    rng = np.random.RandomState(42)
    hundredths = rng.choice(range(300, 800), size=(1, ITEMS))
    x, values = draw(rng, ITEMS, 5)
    values, model = np.float32(np.ceil(values)), None
    if pyepo:
        theirs = pyepo.data.knapsack.genData(len(x), FEATURES, ITEMS, 1, DEGREE, NOISE, 42)[2]
        np.testing.assert_array_equal(values, theirs)
        model = partial(pyepo.model.ort.knapsackModel, hundredths / 100, [CAPACITY])
    return jg.Knapsack(hundredths[0], 100 * CAPACITY), x, -values, model, -1


def batches():
    rng = np.random.default_rng(0)
    epochs = [rng.permutation(TRAINING)[: TRAINING - TRAINING % BATCH] for _ in range(EPOCHS)]
    return np.reshape(epochs, (-1, BATCH))


def train(loss, x, *labels, start=0.0):
    """The weights, intercept last, after jitted steps on `loss(predicted, *labels, key)`."""
    optimizer = optax.adam(RATE)

    @jax.jit
    def step(weights, state, number, x, *labels):
        def mean_loss(weights):
            key = jax.random.fold_in(jax.random.key(0), number)
            return loss(x @ weights[:-1] + weights[-1], *labels, key).mean()

        updates, state = optimizer.update(jax.grad(mean_loss)(weights), state)
        return optax.apply_updates(weights, updates), state

    weights = start * np.random.default_rng(0).uniform(-1, 1, (FEATURES + 1, labels[0].shape[1]))
    weights = jax.device_put(np.float32(weights))
    state = optimizer.init(weights)
    for number, rows in enumerate(batches()):
        weights, state = step(weights, state, number, x[rows], *(part[rows] for part in labels))
    return np.asarray(weights)


def by_jaxgap(name, oracle, x, costs):
    decisions = costs if name in ("SPO+", "Squared error") else np.asarray(oracle(costs))
    # The plain gap has no gradient at zero, so it gets the start of a `torch.nn.Linear`.
    start = FEATURES**-0.5 * (name == "Plain gap")
    return train(partial(LOSSES[name], oracle), x, costs, decisions, start=start)


def by_pyepo(name, front, make_model, x, costs):
    import pyepo.func.jax
    import torch

    model = make_model()
    solved = pyepo.data.dataset.optDataset(model, x, costs)
    labels = [np.float32(part) for part in (costs, solved.sols, solved.objs)]
    module = pyepo.func.jax if front == "JAX" else pyepo.func
    loss = module.SPOPlus(model) if name == "SPO+" else module.perturbedFenchelYoung(model)
    if front == "JAX" and name == "SPO+":
        return train(lambda p, c, z, least, key: loss(p, c, z, least), x, *labels)
    if front == "JAX":
        return train(lambda p, c, z, least, key: loss(p, z, key=key), x, *labels)
    weights = torch.zeros(FEATURES + 1, costs.shape[1], requires_grad=True)
    optimizer = torch.optim.Adam([weights], RATE)
    for rows in batches():
        own, c, z, least = (torch.from_numpy(part[rows]) for part in (x, *labels))
        predicted = own @ weights[:-1] + weights[-1]
        optimizer.zero_grad()
        (loss(predicted, c, z, least) if name == "SPO+" else loss(predicted, z)).backward()
        optimizer.step()
    return weights.detach().numpy()


def trainings(oracle, x, costs, make_model, sign):
    (x, new_x), (costs, new_costs) = np.split(x, 2), np.split(costs, 2)
    least = np.abs((oracle(new_costs) * new_costs).sum(1)).sum()

    def measure(run, sign=1):
        jax.clear_caches()
        start, used = time.perf_counter(), time.process_time()
        weights = sign * run()
        times = time.perf_counter() - start, time.process_time() - used
        regrets = jg.regret(oracle, new_x @ weights[:-1] + weights[-1], new_costs)
        return float(100 * regrets.sum() / least), *times

    for name in LOSSES:
        yield name, "jaxgap", *measure(partial(by_jaxgap, name, oracle, x, costs))
    for front in ("JAX", "PyTorch")[: 1 + ("--torch" in sys.argv)] if make_model else ():
        for name in ("SPO+", "Perturbed"):
            run = partial(by_pyepo, name, front, make_model, x, sign * costs)
            yield name, f"PyEPO on {front}", *measure(run, sign)


def fits(cases):
    """Drivers who misjudge each road by a log-normal factor. New trips are judged without it."""
    for nodes, trips, noise in cases:
        rng = np.random.default_rng(0)
        tails, heads, lengths = roads(nodes, rng)
        kinds = np.tile(rng.integers(4, size=len(tails) // 2), 2)
        lights = rng.random(len(tails)) < 0.2
        features = np.c_[np.eye(4)[kinds] * lengths[:, None], lights]
        costs = features @ [1, 1.5, 2.5, 4, 1]
        old, new = (
            jg.ShortestPath(tails, heads, *rng.integers(nodes, size=(2, count)))
            for count in (trips, 500)
        )
        observed = old(np.float32(costs * rng.lognormal(0, noise, (trips, len(tails)))))
        jax.clear_caches()
        start, cpu = time.perf_counter(), time.process_time()
        seen = jg.Decisions(old, features, observed)
        found = jg.fit(jg.LinearCost(jnp.zeros(5)), seen, progress=False)
        seconds = time.perf_counter() - start, time.process_time() - cpu
        least = (new(costs) @ costs).sum()
        guesses = lengths, features @ found.cost.theta
        regrets = (float(100 * jg.regret(new, guess, costs).sum() / least) for guess in guesses)
        yield f"{nodes:,}", trips, noise, *regrets, 100 * float(found.held_out.accuracy), *seconds


def main():
    print(hardware())
    pyepo, named = peer("pyepo"), [word for word in sys.argv[1:] if word != "--torch"]
    wanted = named or ["grid", "knapsack", "two-way", "fit"]
    problems = {"grid": paths, "knapsack": knapsack, "two-way": partial(paths, two_way=True)}
    for name in filter(problems.get, wanted):
        header = [f"Loss, on {name}", "Library", "Regret, %", "Seconds", "CPU seconds"]
        print_table(header, trainings(*problems[name](pyepo)))
    cases = {
        "fit": [(300, 30, 0.3), (300, 300, 0), (300, 300, 0.3)],
        "large-fit": [(2000, 100, 0.3), (10_000, 100, 0.3)],
    }
    for name in filter(cases.get, wanted):
        scores = ["Regret of plain distance, %", "Of `fit`, %", "Its `held_out`, %"]
        header = ["Nodes", "Trips", "Noise", *scores, "Seconds", "CPU seconds"]
        print_table(header, fits(cases[name]))


if __name__ == "__main__":
    main()
