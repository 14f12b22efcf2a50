"""How often the best and worst cases at a `confidence_radius` enclose the true mean.

python -m benchmarks.coverage
"""

import numpy as np

import jaxgap as jg
from benchmarks.harness import print_table

TRIALS = 10_000
SETS = jg.KLAmbiguitySet, jg.ChiSquareAmbiguitySet, jg.TotalVariationAmbiguitySet
LAWS = {
    "Uniform": (lambda rng, shape: rng.random(shape), 0.5),
    "Exponential": (lambda rng, shape: rng.exponential(size=shape), 1.0),
    "Log-normal": (lambda rng, shape: rng.lognormal(size=shape), np.exp(0.5)),
}


def coverage(kind, samples, mean, level=0.95):
    """In per cent, over the rows of `samples`."""
    ball = kind(None, kind.confidence_radius(samples.shape[1], level))
    lower, upper = (sign * ball.worst_case_expectation(sign * samples) for sign in (-1, 1))
    return 100 * float(np.mean((lower <= mean) & (mean <= upper)))


def rows():
    for name, (draw, mean) in LAWS.items():
        for n in (30, 100, 1000):
            samples = np.float32(draw(np.random.default_rng(n), (TRIALS, n)))
            half = 1.959964 * samples.std(axis=1, ddof=1) / n**0.5
            normal = 100 * np.mean(np.abs(samples.mean(axis=1) - mean) <= half)
            yield name, n, *(coverage(kind, samples, mean) for kind in SETS), normal


if __name__ == "__main__":
    print_table(["Losses", "n", "KL", "Chi-square", "Total variation", "Normal interval"], rows())
