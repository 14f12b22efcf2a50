"""Learn a tracker's association cost and its gate from labelled frames.

The frames are simulated. Tracks end or go undetected, more often if their confidence is low, and
detections include new objects and clutter.
"""

import jax.numpy as jnp
import numpy as np

import jaxgap as jg

NAMES = ["distance", "distance^2", "size", "colour", "texture", "track score", "detection score"]
# Of a point's x and y in pixels, its log size, colour and texture: the spread, and the noise.
SPREAD, NOISE = np.array([100, 100, 0.5, 1, 1]), np.array([15, 15, 0.2, 0.5, 1.2])


def frame(rng, objects=15, tails=30):
    """Tracks, detections and their true partners. A point's last coordinate is its confidence."""
    tracks = rng.normal(size=(rng.poisson(objects), 6)) * [*SPREAD, 1]
    seen = np.flatnonzero(rng.logistic(size=len(tracks)) < 1.5 + tracks[:, 5])
    detections = rng.normal(size=(len(seen) + rng.poisson(objects / 4), 6)) * [*SPREAD, 1]
    detections[: len(seen), :5] = tracks[seen, :5] + NOISE * rng.standard_t(tails, (len(seen), 5))
    detections[: len(seen), 5] += 1
    order, partners = rng.permutation(len(detections)), np.full(len(tracks), -1)
    partners[seen] = np.argsort(order)[: len(seen)]
    return jg.Matching(tracks, detections[order], partners)


def features(track, detection):
    apart = (track - detection) ** 2
    square = apart[0] + apart[1]
    return jnp.array([jnp.sqrt(square), square, *apart[2:5], track[5], detection[5]])


def f1(predicted, frames):
    """The F1 score of the pairs, in per cent."""
    predicted, true = np.asarray(predicted), np.asarray(frames.partners)
    return (
        200
        * ((predicted == true) & (true >= 0)).sum()
        / ((predicted >= 0).sum() + (true >= 0).sum())
    )


def associate(cost, frames, **options):
    masks = {"x_mask": frames.x_mask, "y_mask": frames.y_mask}
    return jg.predict(cost, frames.x, frames.y, **masks, **options)


def main():
    rng = np.random.default_rng(0)
    training, held_out = (jg.Matching.stack(frame(rng) for _ in range(200)) for _ in range(2))
    model = jg.GatedCost(jg.LinearCost(np.zeros(len(NAMES)), features, names=NAMES), gate=0)
    found = jg.fit(model, training)
    print(found)
    print(f"Held-out F1 with the learned gate: {f1(associate(found.cost, held_out), held_out):.1f}")
    in_full = associate(found.cost, held_out, unmatched="fewest")
    print(f"With as many pairs as can be made: {f1(in_full, held_out):.1f}")


if __name__ == "__main__":
    main()
