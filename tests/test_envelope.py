import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxgap._core.envelope import envelope

X = np.array([0.0, 1, 2, 5])


def smooth_max(scores, motion="differentiable"):
    """max over the simplex of <scores, q> + entropy(q), which is logsumexp."""

    def lagrangian(q):
        return scores @ q - q @ jnp.log(q)

    return envelope(lagrangian, lambda: jax.nn.softmax(scores), motion)


@pytest.mark.parametrize("motion", ["constant", "differentiable", "unknown"])
def test_first_derivative_needs_no_motion(x64, motion):
    gradient = jax.grad(lambda x: jax.jit(smooth_max, static_argnums=1)(x, motion)[0])(X)
    np.testing.assert_allclose(gradient, jax.nn.softmax(X), atol=1e-12)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
def test_hessian_follows_the_optimum_even_inside_a_scan(x64, outer):
    def scanned(x):
        return lax.map(lambda scale: smooth_max(scale * x)[0], jnp.ones(2)).mean() ** 2

    expected = jax.hessian(lambda x: jax.nn.logsumexp(x) ** 2)(X)
    np.testing.assert_allclose(outer(jax.grad(scanned))(X), expected, atol=1e-12)


def test_optimum_has_its_own_derivative(x64):
    jacobian = jax.jacrev(lambda x: smooth_max(x)[1])(X)
    np.testing.assert_allclose(jacobian, jax.jacrev(jax.nn.softmax)(X), atol=1e-12)


def test_unknown_motion_refuses_what_depends_on_it():
    with pytest.raises(TypeError, match="how the optimum moves"):
        jax.hessian(lambda x: smooth_max(x, "unknown")[0])(X)
    with pytest.raises(TypeError, match="how the optimum moves"):
        jax.grad(lambda x: smooth_max(x, "unknown")[1][0])(X)


def test_closed_over_network_gets_its_gradient():
    net = eqx.nn.MLP(1, "scalar", 4, 1, jnp.tanh, key=jax.random.key(0))
    points = jnp.asarray(X[:, None])

    def least(net):
        argmin = lambda: jax.vmap(net)(points).argmin()  # noqa: E731
        return envelope(lambda i: net(points[i]), argmin, "constant")[0]

    direct = eqx.filter_grad(lambda net: jax.vmap(net)(points).min())(net)
    assert eqx.tree_equal(eqx.filter_jit(eqx.filter_grad(least))(net), direct, atol=1e-6)


def test_gradient_through_shard_map_and_vmap():
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,))
    scores = jnp.asarray(np.stack([X, -X, 2 * X, X / 2]))
    values = jax.shard_map(
        jax.vmap(lambda x: smooth_max(x)[0]), mesh=mesh, in_specs=P("batch"), out_specs=P("batch")
    )
    gradient = jax.jit(jax.grad(lambda x: values(x).sum()))(scores)
    np.testing.assert_allclose(gradient, jax.nn.softmax(scores), atol=1e-6)
