import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxgap import SolveError, Status
from jaxgap._core.status import Check, nan_unless_ok, raise_on_failure, status_of


def checks_of(x):
    return (
        Check(jnp.isnan(x), Status.INVALID_INPUT, "x is NaN."),
        Check(~(x >= 0), Status.INFEASIBLE, "x is {x:g}, below zero.", {"x": x}),
    )


def doubled(x):
    return raise_on_failure(2 * x, checks_of(x))


def total(x):
    return doubled(x).sum()


def sharded(x):
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(doubled, mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))(x)


def test_eager_error_names_the_cause_and_the_problem():
    with pytest.raises(SolveError, match=r"x is -3, below zero. \(1 of 2.*\[1\]") as caught:
        doubled(jnp.array([1.0, -3.0]))
    assert caught.value.status == Status.INFEASIBLE


@pytest.mark.parametrize(
    "function",
    [
        jax.jit(doubled),
        jax.vmap(doubled),
        jax.grad(total),
        jax.jit(jax.grad(total)),
        jax.jit(jax.vmap(jax.grad(doubled))),
        jax.jit(lambda x: jax.lax.map(doubled, x)),
        jax.jit(sharded),
    ],
)
def test_error_survives_transforms(function):
    np.testing.assert_array_equal(function(jnp.ones(2)), [2, 2])
    with pytest.raises(Exception, match="x is -3, below zero"):
        jax.block_until_ready(function(jnp.array([1.0, -3.0])))


def test_first_failed_check_gives_the_status_and_spares_the_neighbours():
    x = jnp.array([1.0, jnp.nan, -1.0])
    status = status_of(checks_of(x))
    np.testing.assert_array_equal(status, [Status.OK, Status.INVALID_INPUT, Status.INFEASIBLE])
    np.testing.assert_array_equal(nan_unless_ok(x, status), [1, np.nan, np.nan])
