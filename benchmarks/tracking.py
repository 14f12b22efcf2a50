"""Held-out F1 of learned association costs, on simulated tracking with births and deaths.

python -m benchmarks.tracking [--seeds 10] [--first-seed 0]

Every method has the same features, and solves the same partial matching for each held-out frame.
A tuned gate is the one with the best F1 on the training frames.
"""

import argparse

import jax
import numpy as np
from sklearn.linear_model import LogisticRegression

import jaxgap as jg
from benchmarks.harness import hardware, print_table
from examples.tracking import NAMES, associate, f1, features, frame

SCENES = {"sparse": {"objects": 6}, "crowded": {"objects": 25}, "heavy tails": {"tails": 3}}
TRAINING, HELD_OUT = 100, 300
MODEL = jg.GatedCost(jg.LinearCost(np.zeros(len(NAMES)), features), 0)


@jax.jit
def feature_tables(x, y):
    return jax.vmap(jax.vmap(jax.vmap(features, (None, 0)), (0, None)))(x, y)


def labelled_pairs(frames):
    real = np.asarray(frames.x_mask[:, :, None] & frames.y_mask[:, None])
    matched = np.asarray(frames.partners)[..., None] == np.arange(real.shape[2])
    return np.asarray(feature_tables(frames.x, frames.y), float)[real], matched[real]


def with_tuned_gate(theta, frames):
    table, matched = labelled_pairs(frames)
    gates = np.quantile(table[matched] @ theta, 1 - np.geomspace(0.3, 1e-3, 60))
    models = [jg.GatedCost(jg.LinearCost(theta, features), gate) for gate in gates]
    return max(models, key=lambda model: f1(associate(model, frames), frames))


def logistic_regression(frames):
    table, matched = labelled_pairs(frames)
    scale = table[matched].std(0)
    fitted = LogisticRegression(C=1e4, solver="newton-cholesky").fit(table / scale, matched)
    return with_tuned_gate(-fitted.coef_[0] / scale, frames)


def matched_pairs_alone(frames):
    partners = np.asarray(frames.partners)
    y = np.take_along_axis(np.asarray(frames.y), partners[..., None], 1)
    found = jg.fit(MODEL.cost, jg.Pairs(frames.x, y, partners >= 0), throw=False)
    return with_tuned_gate(np.asarray(found.cost.theta), frames)


METHODS = {
    "`fit`": lambda frames: jg.fit(MODEL, frames).cost,
    "Logistic regression, tuned gate": logistic_regression,
    "`Pairs` alone, tuned gate": matched_pairs_alone,
    '`loss="exact"`': lambda frames: jg.fit(MODEL, frames, loss="exact").cost,
    "`epsilon=1`": lambda frames: jg.fit(MODEL, frames, 1.0).cost,
}


def scores(scene, seeds):
    """One row a seed, and one column a method. All frames are padded alike, to compile once."""
    size = TRAINING + HELD_OUT
    generators = map(np.random.default_rng, seeds)
    frames = jg.Matching.stack(frame(rng, **scene) for rng in generators for _ in range(size))

    def part(start, count):
        return jax.tree.map(lambda leaf: leaf[start : start + count], frames)

    for start in range(0, size * len(seeds), size):
        training, held_out = part(start, TRAINING), part(start + TRAINING, HELD_OUT)
        yield [f1(associate(learn(training), held_out), held_out) for learn in METHODS.values()]


def rows(seeds):
    for name, scene in SCENES.items():
        table = np.array(list(scores(scene, seeds)))
        lead = table[:, 0] - table[:, 1]
        error = lead.std(ddof=1) / np.sqrt(len(lead))
        means = (f"{mean:.2f}" for mean in table.mean(0))
        yield (
            name,
            *means,
            f"{lead.mean():+.2f} ({error:.2f})",
            f"{(lead > 0).sum()} of {len(lead)}",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    print(hardware())
    header = ["Scene", *METHODS, "Lead on logistic regression (s.e.)", "Seeds won"]
    print_table(header, rows(range(options.first_seed, options.first_seed + options.seeds)))


if __name__ == "__main__":
    main()
