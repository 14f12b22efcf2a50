"""Pairs of views of the same things, from the data that scikit-learn and statsmodels ship."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import statsmodels.datasets
from scipy.optimize import linear_sum_assignment
from sklearn import datasets

GROUP, MOST_TEST_PAIRS = 16, 1600


class Views(NamedTuple):
    name: str
    # From a random generator to `(x, y)`, in groups or in an order that is yet to be shuffled.
    load: Callable
    pairs: int
    is_metric: bool = False
    # The share of training entries that are a hundred times too large, as by a slip of the unit.
    slips: float = 0.0

    def split(self, seed):
        """Training and test groups, each as `(x, y)`."""
        rng = np.random.default_rng(seed)
        sides = [np.asarray(side, float) for side in self.load(rng)]
        if sides[0].ndim == 2:
            order = rng.permutation(len(sides[0]))[: len(sides[0]) // GROUP * GROUP]
            sides = [side[order].reshape(-1, GROUP, side.shape[1]) for side in sides]
        count = self.pairs // GROUP
        training = [side[:count] for side in sides]
        training = [s * np.where(rng.random(s.shape) < self.slips, 100, 1) for s in training]
        return training, [side[count:][: MOST_TEST_PAIRS // GROUP] for side in sides]


def digit_halves(axis, _):
    halves = np.split(datasets.load_digits().images, 2, axis)
    return [half.reshape(-1, 32) for half in halves]


def noisy_digits(rng):
    """Pooled to 4 x 4, and seen twice through noise that is strong in a few directions."""
    pooled = datasets.load_digits().images.reshape(-1, 4, 2, 4, 2).mean((2, 4)).reshape(-1, 16)
    mixing = rng.normal(size=(16, 16)) * np.geomspace(2, 0.1, 16)[:, None] * 1.5
    return [pooled + rng.normal(size=pooled.shape) @ mixing for _ in range(2)]


def optimal_matches(rng):
    x, y = rng.normal(size=(2, 160, GROUP, 6)) ** 3 * rng.uniform(0.5, 2, 6)
    costs = -x @ rng.normal(size=(6, 6)) @ y.swapaxes(1, 2)
    return x, np.stack([one[linear_sum_assignment(c)[1]] for one, c in zip(y, costs, strict=True)])


def columns(load, left, right, _):
    table = load().data
    return table[:, left], table[:, right]


def frame(name, left, right, _):
    table = getattr(statsmodels.datasets, name).load_pandas().data
    table = table[left.split() + right.split()].dropna()
    return table[left.split()], table[right.split()]


def patches(picture, left, right, rng):
    image = datasets.load_sample_image(picture).astype(float)
    corners = rng.integers(0, np.subtract(image.shape[:2], 8), (3000, 2))
    blocks = np.stack([image[row : row + 8, column : column + 8] for row, column in corners])
    return [blocks[(slice(None), *part)].reshape(len(blocks), -1) for part in (left, right)]


def fertility(_):
    table = statsmodels.datasets.fertility.load_pandas().data
    table = table[[str(year) for year in range(1970, 2000)]].dropna().to_numpy()
    return table[:, :10], table[:, 20:]


_ = np.s_
top_to_bottom, left_to_right = partial(digit_halves, 1), partial(digit_halves, 2)
cancer = partial(columns, datasets.load_breast_cancer)
wine = partial(columns, datasets.load_wine, _[::2], _[1::2])

# The default was designed on these,
DESIGN = [
    Views("Digits, top to bottom", top_to_bottom, 48),
    Views("Digits, top to bottom", top_to_bottom, 192),
    Views("Digits, top to bottom", top_to_bottom, 960),
    Views("Digits, left to right", left_to_right, 960),
    Views("Two noisy views of digits", noisy_digits, 48, is_metric=True),
    Views("Two noisy views of digits", noisy_digits, 960, is_metric=True),
    Views("Wine, even to odd columns", wine, 96),
    Views("Simulated optimal matches", optimal_matches, 960),
    Views("Tumours, means to extremes", partial(cancer, _[:10], _[20:]), 288),
    Views("Wine with outliers", wine, 96, slips=0.005),
    Views(
        "Health plans to health",
        partial(frame, "randhie", "lncoins idp lpi fmde", "mdvis physlm disea hlthg hlthf hlthp"),
        960,
    ),
    Views("Temple, patch to patch", partial(patches, "china.jpg", _[:4, :4, 1], _[:4, 4:, 1]), 960),
]
# and then judged on these.
FRESH = [
    Views("Tumours, errors to extremes", partial(cancer, _[10:20], _[20:]), 288),
    Views("Tumours, even to odd columns", partial(cancer, _[::2], _[1::2]), 48),
    Views("Diabetes, body to blood", partial(columns, datasets.load_diabetes, _[:4], _[4:]), 192),
    Views("Iris, sepal to petal", partial(columns, datasets.load_iris, _[:2], _[2:]), 48),
    Views(
        "Voters to their views",
        partial(frame, "anes96", "popul TVnews age educ income", "selfLR ClinLR DoleLR PID"),
        480,
    ),
    Views(
        "Schools, pupils to budgets",
        partial(
            frame,
            "star98",
            "NABOVE NBELOW LOWINC PERASIAN PERBLACK PERHISP",
            "PERMINTE AVYRSEXP AVSALK PERSPENK PTRATIO PCTAF PCTCHRT PCTYRRND",
        ),
        160,
    ),
    Views("Fertility, 1970s to 1990s", fertility, 96),
    Views("Flower, red to blue", partial(patches, "flower.jpg", _[:4, :4, 0], _[:4, :4, 2]), 960),
    Views(
        "Flower, row to row",
        partial(patches, "flower.jpg", _[0, :4], _[3, :4]),
        192,
        is_metric=True,
    ),
]
