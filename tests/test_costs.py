import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxgap as jg
from tests.matchings import metric_costs

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 300, 3)).astype("float32")
MATRIX = RNG.normal(size=(3, 3))


@pytest.mark.parametrize(
    ("cost", "expected"),
    [
        (jg.DiagonalCost([1, 2, 3]), metric_costs(np.diag([1, 2, 3]), X, Y)),
        (jg.MahalanobisCost(MATRIX), metric_costs(MATRIX, X, Y)),
        (jg.BilinearCost(MATRIX), -X @ MATRIX @ Y.T),
        (
            jg.LinearCost([1, 2, 3], lambda x, y: jnp.abs(x - y), base=lambda x, y: x @ y),
            np.abs(X[:, None] - Y) @ [1, 2, 3] + X @ Y.T,
        ),
    ],
)
def test_a_pair_and_the_matrix_follow_the_formula(cost, expected):
    np.testing.assert_allclose(cost(X[1], Y[2]), expected[1, 2], atol=1e-5)
    np.testing.assert_allclose(jax.jit(type(cost).pairwise)(cost, X, Y), expected, atol=2e-5)
    saving, _ = jax.jit(jg.Pairs.saving)(jg.Pairs(X, Y), cost)
    np.testing.assert_allclose(saving, expected.mean() - np.diag(expected).mean(), atol=2e-5)


def test_pairs_take_tables_and_share_axes():
    frame = pd.DataFrame({"age": [30, 40], "tall": [True, False]})
    pairs = jg.Pairs(frame, np.zeros((5, 2, 3), int), mask=[1, 0])
    assert (pairs.x.shape, pairs.mask.shape, pairs.batch_shape) == ((5, 2, 2), (5, 2), (5,))
    assert pairs.x[4].tolist() == [[30, 1], [40, 0]]


def test_a_sampled_group_holds_distinct_real_pairs():
    for real in (3, 40):
        mask = np.isin(np.arange(100), RNG.choice(100, real, replace=False))
        thin = jg.Pairs(np.arange(100), np.arange(100), mask).sample(10)
        kept = np.asarray(thin.x[thin.mask, 0], int)
        assert len(set(kept)) == min(real, 10) and mask[kept].all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jg.Pairs(X, Y[:5]), r"\(5, 3\).*\(300, 3\)"),
        (lambda: jg.Pairs(X, Y, allowed=np.ones((300, 2), bool)), "`allowed`"),
        (lambda: jg.Pairs(X[:0], Y[:0]), "at least one pair"),
        (lambda: jg.Pairs.stack([jg.Pairs(X, Y), jg.Pairs(X, Y[:, :2])]), "dimensions"),
        (lambda: jg.transport_gap(jg.DiagonalCost([1]), jg.Pairs(X, Y)), r"\(1,\).*\(3,\)"),
        (lambda: jg.transport_gap(jg.DiagonalCost([1]), jg.Pairs(X, Y[:, 0])), "BilinearCost"),
        (lambda: jg.transport_gap(jg.LinearCost([1]), jg.Pairs(X, Y)), "needs `features`"),
        (lambda: jg.transport_gap(jg.LinearCost([1], jnp.subtract), jg.Pairs(X, Y)), "one length"),
        (lambda: jg.transport_gap(jnp.subtract, jg.Pairs(X, Y)), "one number a pair"),
        (lambda: jg.transport_gap(MATRIX, jg.Pairs(X, Y)), "callable"),
        (lambda: jg.transport_gap(jnp.dot, (X, Y)), "`Pairs`"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_project_metric_clips_eigenvalues_and_leaves_a_metric_alone():
    values, vectors = np.linalg.eigh(MATRIX + MATRIX.T)
    nearest = jg.project_metric(jg.MahalanobisCost(2 * MATRIX)).matrix
    np.testing.assert_allclose(nearest, vectors * values.clip(0) @ vectors.T, atol=1e-5)
    uneven = jg.MahalanobisCost([[1, 1e-5, 0], [1e-5, 1e-6, 0], [0, 0, 1]])
    np.testing.assert_array_equal(jg.project_metric(uneven).matrix, uneven.matrix)


def test_mixtures_have_the_stated_components():
    x, y = np.array(jg.datasets.gaussian_mixtures(jax.random.key(0), 20_000))
    for cloud, centre, offset in [(x, (-5, 0), (2.1, 1.2)), (y, (5, 0), (1.2, -2.1))]:
        np.testing.assert_allclose(cloud.mean(axis=0), centre, atol=0.06)
        np.testing.assert_allclose(
            np.cov(cloud.T), np.outer(offset, offset) + 0.49 * np.eye(2), atol=0.06
        )
