"""The default `fit` on held-out real data, beside the simple estimates that it must beat."""

import sys

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax
from sklearn.covariance import ledoit_wolf

import jaxgap as jg
from benchmarks.harness import hardware, print_table
from benchmarks.views import DESIGN, FRESH, GROUP

SEEDS, KERNEL_SEEDS = 10, 5
ADAM_CHECKS = (10, 30, 100, 300)


def flat(groups):
    return groups.reshape(-1, groups.shape[-1])


def accuracy(costs):
    """In per cent, with the columns turned round so that no tie is won by position."""
    found = [linear_sum_assignment(np.roll(one, 1, 1))[1] for one in costs]
    return 100 * np.mean((np.array(found) - 1) % GROUP == np.arange(GROUP))


def priced(matrix, x, y):
    return -(x - x.mean(1, keepdims=True)) @ matrix @ (y - y.mean(1, keepdims=True)).mT


def precision(*sides):
    return np.linalg.pinv(ledoit_wolf(np.hstack(sides))[0])


def shrunk_cca(x, y):
    return -precision(flat(x), flat(y))[: x.shape[-1], x.shape[-1] :]


def kissme(x, y):
    x, y = flat(x), flat(y)
    values, vectors = np.linalg.eigh(precision(x - y) - precision(x - np.roll(y, 1, 0)))
    return vectors * values.clip(0) @ vectors.T


def standardised(estimate):
    def on_standard_data(x, y):
        means = [flat(side).mean(0) for side in (x, y)]
        a, b = (np.where(size > 0, size, 1) for size in (flat(x).std(0), flat(y).std(0)))
        return estimate((x - means[0]) / a, (y - means[1]) / b) / np.outer(a, b)

    return on_standard_data


def info_nce(x, y):
    """Adam on the symmetric loss. Gives the matrices after several numbers of steps."""
    matrix, mean, square, kept = np.zeros((x.shape[-1], y.shape[-1])), 0, 0, []
    for step in range(1, ADAM_CHECKS[-1] + 1):
        scores = x @ matrix @ y.mT
        missed = softmax(scores, 1) + softmax(scores, 2) - 2 * np.eye(GROUP)
        gradient = flat(x).T @ flat(missed @ y) / len(flat(x))
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        rate = 0.03 / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
        matrix = matrix - rate * mean
        kept += [matrix] * (step in ADAM_CHECKS)
    return np.stack(kept)


def validated_gaussian(x, y):
    """The block of the precision, with the ridge that gets fewest swaps wrong over five folds."""

    def path(x, y):
        both = np.hstack([flat(x), flat(y)])
        covariance, sizes = np.cov(both.T), np.abs(both).mean(0)
        ridge = np.diag(1 / np.where(sizes > 0, sizes, 1) ** 2)
        inverses = [np.linalg.inv(covariance + r * ridge) for r in np.geomspace(3, 1e-4, 10)]
        return -np.stack(inverses)[:, : x.shape[-1], x.shape[-1] :]

    wrong, folds = 0, np.arange(len(x)) % 5
    for held in (folds == fold for fold in set(folds)):
        costs = priced(path(x[~held], y[~held])[:, None], x[held], y[held])
        kept = np.einsum("rgii->rgi", costs)
        wrong += (costs + costs.mT < kept[..., None] + kept[..., None, :] - 1e-9).sum((1, 2, 3))
    return path(x, y)[np.argmin(wrong)]


def fitted(views, x, y):
    shape = x.shape[-1], y.shape[-1]
    cost = (jg.MahalanobisCost if views.is_metric else jg.BilinearCost)(np.eye(*shape))
    return jg.fit(cost, jg.Pairs(x, y), progress=False, throw=False)


def row(views):
    """Each baseline gets its best variant, as judged on the test groups themselves."""
    baselines = [
        lambda x, y: [shrunk_cca(x, y), standardised(shrunk_cca)(x, y)],
        lambda x, y: [kissme(x, y)] if views.is_metric else [],
        standardised(info_nce),
        lambda x, y: [standardised(validated_gaussian)(x, y)],
    ]
    trials, ours = [], []
    for training, test in map(views.split, range(SEEDS)):
        trials.append([[accuracy(priced(m, *test)) for m in b(*training)] for b in baselines])
        found = fitted(views, *training)
        scored = accuracy(priced(np.asarray(found.cost.matrix, float), *test))
        ours.append([scored, 100 * found.held_out.accuracy, found.shrinkage])
    means = [np.mean(variants, 0) for variants in zip(*trials, strict=True)]
    peers = [float(mean.max()) if mean.size else None for mean in means]
    score, foreseen, shrinkage = map(float, np.mean(ours, 0))
    lead = round(score - max(filter(None, peers[:3])), 1)
    return views.name, views.pairs, *peers, score, lead, foreseen, round(shrinkage, 2)


def kernel_row(views):
    trials = []
    for training, test in map(views.split, range(KERNEL_SEEDS)):
        cost = jg.fit(jg.KernelCost(), jg.Pairs(*training)).cost
        columns = jg.predict(cost, test[0], np.roll(test[1], 1, 1))
        correct = 100 * np.mean((columns - 1) % GROUP == np.arange(GROUP))
        trials.append([accuracy(priced(shrunk_cca(*training), *test)), correct])
    return views.name, views.pairs, *map(float, np.mean(trials, 0))


def main():
    print(hardware())
    print(f"\nAccuracy in per cent on held-out groups of {GROUP}, over {SEEDS} seeds.")
    header = ["Data", "Training pairs", "Shrunk CCA", "KISSME", "InfoNCE", "Validated Gaussian"]
    header += ["`fit`", "Lead", "Its `held_out`", "Shrinkage"]
    for name, rows in {"design": DESIGN, "fresh": FRESH}.items():
        if name in (sys.argv[1:] or [name]):
            leads = [cells[7] for cells in print_table(header, map(row, rows))]
            print(f"\nMean lead on the {name} data: {np.mean(leads):.2f}; least: {min(leads)}")
    if "kernel" in (sys.argv[1:] or ["kernel"]):
        print_table([*header[:3], "`KernelCost`"], map(kernel_row, DESIGN[1:4]))


if __name__ == "__main__":
    main()
