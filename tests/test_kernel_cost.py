import jax
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import jaxgap as jg

pytestmark = pytest.mark.thorough


def curved(seed, groups):
    """No linear function of `x` says anything of `y`."""
    x, noise = np.random.default_rng(seed).normal(size=(2, groups, 16, 2))
    return x, np.stack([np.cos(2 * x[..., 0]), np.abs(x[..., 1])], -1) + 0.05 * noise


def test_a_curved_relation_is_learned_in_any_units_and_stored(tmp_path):
    training, (x, y) = curved(0, 12), curved(1, 40)
    found = jg.fit(jg.KernelCost(), jg.Pairs(*training))
    columns = jg.predict(found.cost, x, y[:, ::-1])
    accuracy = float(np.mean(columns == np.arange(16)[::-1]))
    assert accuracy > 0.75 and float(found.held_out.accuracy) == pytest.approx(accuracy, abs=0.1)
    costs = jax.vmap(jax.vmap(found.cost, (None, 0)), (0, None))(x[0], y[0, ::-1])
    np.testing.assert_array_equal(linear_sum_assignment(costs)[1], columns[0])

    units = np.array([1e3, 1e-3])
    converted = jg.fit(jg.KernelCost(), jg.Pairs(training[0] * units, training[1] - 9)).cost
    assert np.mean(jg.predict(converted, x * units, y[:, ::-1] - 9) == columns) > 0.97
    jg.save(tmp_path / "kernel.npz", found.cost)
    jax.tree.map(np.testing.assert_array_equal, jg.load(tmp_path / "kernel.npz"), found.cost)
    with pytest.raises(jg.SolveError, match="NaN"):
        jg.fit(jg.KernelCost(), jg.Pairs(training[0] * np.nan, training[1]))


def test_misuse_is_named():
    x, y = curved(0, 12)
    with pytest.raises(ValueError, match="no features yet"):
        jg.predict(jg.KernelCost(), x, y)
    with pytest.raises(ValueError, match="six or more"):
        jg.fit(jg.KernelCost(), jg.Pairs(x[0, :3], y[0, :3]))
    for options in ({"epsilon": 1}, {"ridge": 1}, {"shrinkage": 0}):
        with pytest.raises(ValueError, match="chooses all"):
            jg.fit(jg.KernelCost(), jg.Pairs(x, y), **options)
