"""Fenchel-Young losses of matchings that leave rows or columns out."""

import jax
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.special import xlogy

import jaxgap as jg
from tests.partial_oracles import best_partial

COUNT = 24


def cases(n, m, priced):
    """Scores; labels that are best for other scores; and the score of being left out."""
    rng = np.random.default_rng(n)
    scores, others = rng.normal(size=(2, COUNT, n, m))
    alone = (rng.normal(size=n) / 2, rng.normal(size=m) / 2) if priced else None
    labels = np.array([best(table, alone) for table in others])
    unseen = labels[..., None] != np.arange(m)
    return np.where(unseen & (rng.random(scores.shape) < 0.1), -np.inf, scores), labels, alone


def best(scores, alone):
    if alone is not None:
        return best_partial(-scores, -alone[0], -alone[1])[0]
    labels, (rows, columns) = np.full(len(scores), -1), linear_sum_assignment(-scores)
    labels[rows] = columns
    return labels


def with_slopes(scores, labels, name, alone):
    def total(scores):
        losses = jg.fenchel_young_loss(scores, labels, name, unmatched=alone)
        return losses.sum(), losses

    return jax.device_get(jax.grad(total, has_aux=True)(scores))


def earned(scores, plan, alone):
    rows, columns = alone or (0, 0)
    left = (rows * (1 - plan.sum(2))).sum(1) + (columns * (1 - plan.sum(1))).sum(1)
    return (np.where(plan > 0, scores, 0) * plan).sum((1, 2)) + left


@pytest.mark.parametrize("shape", [(5, 3, False), (3, 5, True)])
def test_exact_loss_is_what_the_labels_fall_short_of_scipy_by(shape):
    scores, labels, alone = cases(*shape)
    slopes, losses = with_slopes(scores, labels, "assignment", alone)
    predicted = np.array([best(table, alone) for table in scores])
    top, seen = (1.0 * (each[..., None] == np.arange(shape[1])) for each in (predicted, labels))
    expected = earned(scores, top, alone) - earned(scores, seen, alone)
    np.testing.assert_allclose(losses, expected, atol=1e-5)
    np.testing.assert_allclose(slopes, top - seen, atol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(3, 5, False), (4, 4, True)])
def test_entropic_loss_agrees_with_plain_sinkhorn(shape, x64):
    (n, m, _), (scores, labels, alone) = shape, cases(*shape)
    scores = np.maximum(scores, -5)
    slopes, losses = with_slopes(scores, labels, "entropic_assignment", alone)
    table = np.exp(np.pad(scores, [(0, 0), (0, 1), (0, 1)]))
    table[:, :n, m], table[:, n, :m] = map(np.exp, alone or (-np.inf, 0))
    for _ in range(2000):
        table *= np.r_[np.ones(n), m][:, None] / table.sum(2, keepdims=True)
        table *= np.r_[np.ones(m), n] / table.sum(1, keepdims=True)
    plan, seen = table[:, :n, :m], 1.0 * (labels[..., None] == np.arange(m))
    penalties = xlogy(table, table).sum((1, 2)) - xlogy(*[seen.sum((1, 2))] * 2)
    expected = earned(scores, plan, alone) - earned(scores, seen, alone) - penalties
    np.testing.assert_allclose(losses, expected, atol=1e-8)
    np.testing.assert_allclose(slopes, plan - seen, atol=1e-8)


def test_bad_input_names_its_cause():
    for shape, labels, unmatched, message in [
        ((2, 2), [0, -1], None, "unless `unmatched`"),
        ((2, 3), [0, -1], None, "unless `unmatched`"),
        ((2, 3), [1, 1], 0, "taken twice"),
        ((2, 3), [0, 3], 0, "must be a permutation"),
        ((2, 3), [0, -2], 0, "must be a permutation"),
        ((2, 3), [0, -1], np.nan, "`unmatched` holds NaN"),
        ((2, 3), [0, -1], "fewest", "gives scores"),
    ]:
        with pytest.raises(ValueError, match=message):
            jg.fenchel_young_loss(np.ones(shape), labels, "assignment", unmatched=unmatched)
    with pytest.raises(ValueError, match="only for"):
        jg.fenchel_young_loss([1, 2], 0, "logistic", unmatched=0)
