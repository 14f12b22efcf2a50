"""`save` and `load`, and the files of earlier releases."""

import io
import json
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgap as jg

STORED = Path(__file__).parent / "stored"
COSTS = {
    "diagonal": jg.DiagonalCost([2, 0.5]),
    "mahalanobis": jg.MahalanobisCost([[2, 1], [1, 3]]),
    "bilinear": jg.BilinearCost([[1, 0, 2]]),
    "linear": jg.LinearCost([0.8, -0.5], names=["km", "border"]),
    "linear_with_base": jg.LinearCost([1, 10], jnp.subtract, jg.DiagonalCost([3, 4])),
}


def saved(cost):
    jg.save(file := io.BytesIO(), cost)
    return file.getvalue()


@pytest.mark.parametrize("name", COSTS)
def test_leaves_that_equinox_wrote_for_the_first_release(name):
    template = jax.tree.map(jnp.zeros_like, COSTS[name])
    loaded = eqx.tree_deserialise_leaves(STORED / f"{name}-0.1.0.eqx", template)
    assert eqx.tree_equal(loaded, COSTS[name])


def test_the_first_format():
    cost = jg.load(STORED / "linear_with_base-format-1.npz", features=jnp.subtract)
    assert cost.names == ("a", "b") and list(cost.base.labels("y")) == ["age", "height"]
    assert cost([1, 1], [0, 0]) == 11 + 3.5


@pytest.mark.parametrize("name", COSTS)
def test_a_built_in_model_needs_no_template(name, tmp_path):
    jg.save(tmp_path / "cost", COSTS[name])
    own = {"features": jnp.subtract} if name == "linear_with_base" else {}
    assert eqx.tree_equal(jg.load(tmp_path / "cost", **own), COSTS[name])


def test_a_module_of_ones_own_gets_its_arrays_back():
    first, second = (eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(seed)) for seed in (0, 1))
    assert eqx.tree_equal(jg.load(io.BytesIO(saved(first)), like=second), first)
    with pytest.raises(ValueError, match="pass `like=`"):
        jg.load(io.BytesIO(saved(first)))
    with pytest.raises(ValueError, match="has arrays of shapes"):
        jg.load(io.BytesIO(saved(first)), like=eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(0)))
    with pytest.raises(ValueError, match=r"no part of your own for \['base'\]"):
        jg.load(io.BytesIO(saved(COSTS["linear"])), base=jnp.dot)


def test_a_damaged_file_never_gives_other_numbers():
    whole = saved(COSTS["linear"])
    cut = [whole[:size] for size in range(0, len(whole), 7)]
    flipped = [whole[:k] + bytes([whole[k] ^ 0x55]) + whole[k + 1 :] for k in range(len(whole))]
    for content in (*cut, *flipped, (STORED / "linear-0.1.0.eqx").read_bytes()):
        try:
            cost = jg.load(io.BytesIO(content))
        except ValueError as error:
            assert "damaged" in str(error)
        else:
            assert eqx.tree_equal(cost, COSTS["linear"])


def test_a_newer_file_says_so():
    np.savez(file := io.BytesIO(), header=json.dumps({"format": "jaxgap cost", "version": 2}))
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        jg.load(io.BytesIO(file.getvalue()))
