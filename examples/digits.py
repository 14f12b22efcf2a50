"""Learn to match the top halves of handwritten digits to their bottom halves.

The 8 x 8 images ship with scikit-learn, and come from the UCI optical digits data (Alpaydin and
Kaynak). The fit sees groups of 16 whole images, and is judged on images that it has not seen.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from sklearn.covariance import LedoitWolf
from sklearn.datasets import load_digits

import jaxgap as jg

GROUP, TRAINING_GROUPS = 16, 80


def shrunk_cca(tops, bottoms):
    """The strongest simple baseline: the block of a shrunk precision that joins the halves."""
    precision = LedoitWolf().fit(np.concatenate([tops, bottoms], -1).reshape(-1, 64)).precision_
    return jg.BilinearCost(-precision[:32, 32:])


def draw(path, tops, bottoms, matchings):
    """The first held-out group as each matching joins it, with the wrong joins in red."""
    figure = Figure(figsize=(11, 2.3), layout="constrained")
    for row, (title, partners) in zip(figure.subfigures(2), matchings.items(), strict=True):
        row.suptitle(title, x=0.005, ha="left")
        for index, (axes, partner) in enumerate(zip(row.subplots(1, GROUP), partners, strict=True)):
            image = np.concatenate([tops[index], bottoms[partner]]).reshape(8, 8)
            axes.imshow(image, cmap="Greys" if partner == index else "Reds")
            axes.set(xticks=[], yticks=[])
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", default="digits.png", help="where to write the picture")
    path = parser.parse_args().save

    rng = np.random.default_rng(0)
    images = rng.permutation(load_digits().data)
    groups = images[: len(images) // GROUP * GROUP].reshape(-1, GROUP, 64)
    tops, bottoms = groups[:TRAINING_GROUPS, :, :32], groups[:TRAINING_GROUPS, :, 32:]
    baseline, found = shrunk_cca(tops, bottoms), jg.fit(jg.KernelCost(), jg.Pairs(tops, bottoms))
    print(found)

    # Shuffled, so that a tie cannot be settled by position.
    tops, bottoms = groups[TRAINING_GROUPS:, :, :32], groups[TRAINING_GROUPS:, :, 32:]
    order = rng.permutation(GROUP)
    matchings = {}
    for name, cost in {"Shrunk CCA": baseline, "KernelCost": found.cost}.items():
        partners = order[np.asarray(jg.predict(cost, tops, bottoms[:, order]))]
        accuracy = np.mean(partners == np.arange(GROUP))
        title = f"{name}: {accuracy:.1%} of {partners.size} held-out images joined correctly"
        matchings[title] = partners[0]
        print(title)
    draw(path, tops[0], bottoms[0], matchings)
    print(f"Chance is {1 / GROUP:.1%}. Saved {path}, with the wrong joins in red.")


if __name__ == "__main__":
    main()
