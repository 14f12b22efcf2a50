import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxgap._core.batching import map_problems
from jaxgap._core.loops import while_loop

X = np.random.default_rng(0).uniform(1, 100, (4, 2, 3)).astype("float32")


def halvings(x, factor=0.5):
    """How often each problem must shrink before its sum is below one."""

    def solve(x):
        return while_loop(lambda s: s[1].sum() >= 1, lambda s: (s[0] + 1, s[1] * factor), (0, x))[0]

    return map_problems(solve, (x,), x.ndim - 1)


def expected(factor=0.5):
    return np.ceil(np.log(X.sum(-1)) / -np.log(factor))


@pytest.mark.parametrize("function", [halvings, jax.vmap(halvings), jax.vmap(jax.vmap(halvings))])
@pytest.mark.accelerator
def test_leading_axes_and_vmap_agree(function):
    np.testing.assert_array_equal(jax.jit(function)(X), expected())


@pytest.mark.accelerator
def test_vmap_over_a_closed_over_value():
    found = jax.vmap(jax.jit(halvings), (None, 0))(X, jnp.array([0.5, 0.25]))
    np.testing.assert_array_equal(found, [expected(0.5), expected(0.25)])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("way", ["leading", "vmap", "shard_map"])
@pytest.mark.accelerator
def test_sharded_batch_is_solved_where_it_lies(kind, way):
    mesh = jax.make_mesh((2,), ("batch",), (kind,))
    x = jax.device_put(X, NamedSharding(mesh, P("batch")))
    factor = jax.device_put(0.5, NamedSharding(mesh, P()))
    function = {
        "leading": halvings,
        "vmap": jax.vmap(halvings, (0, None)),
        "shard_map": jax.shard_map(
            halvings, mesh=mesh, in_specs=(P("batch"), P()), out_specs=P("batch")
        ),
    }[way]
    compiled = jax.jit(function).lower(x, factor).compile()
    assert "all-gather" not in compiled.as_text()
    np.testing.assert_array_equal(compiled(x, factor), expected())
