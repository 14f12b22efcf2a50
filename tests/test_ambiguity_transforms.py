"""Every ambiguity set under JAX's transforms, and in a minimisation."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgap as jg

pytestmark = pytest.mark.thorough

POINTS = np.linspace(0, 1, 384, dtype="float32")
SETS = {
    "kl": lambda r: jg.KLAmbiguitySet(None, r),
    "chi": lambda r: jg.ChiSquareAmbiguitySet(None, r),
    "tv": lambda r: jg.TotalVariationAmbiguitySet(None, r),
    "cvar": lambda r: jg.CVaRAmbiguitySet(None, r),
    "phi": lambda r: jg.PhiAmbiguitySet(None, r, lambda t: (t - 1) ** 2),
    "wasserstein": lambda r: jg.WassersteinAmbiguitySet(
        None, abs(POINTS[:, None] - POINTS), r / 99
    ),
    "sinkhorn": lambda r: jg.SinkhornAmbiguitySet(None, abs(POINTS[:, None] - POINTS), r, 0.005),
    "spectral": lambda r: jg.SpectralAmbiguitySet.exponential(1 / r),
}
LOSSES = np.random.default_rng(0).normal(size=(4, 384)).astype("float32")
RADII = np.array([0.05, 0.1, 0.2, 0.4], "float32")


@pytest.mark.parametrize("name", SETS)
def test_gradient_through_vmap_in_shard_map_is_the_distribution(name):
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,))
    chex.clear_trace_counter()

    def worst(loss, radius):
        found = SETS[name](radius).worst_case(loss)
        return found.value, found.distribution

    @jax.jit
    @chex.assert_max_traces(1)
    def gradient(losses):
        sharded = jax.shard_map(
            jax.vmap(worst), mesh=mesh, in_specs=P("batch"), out_specs=P("batch")
        )

        def total(losses):
            values, q = sharded(losses, RADII)
            return values.sum(), q

        return jax.grad(total, has_aux=True)(losses)

    gradient(-LOSSES)
    slopes, q = gradient(LOSSES)
    np.testing.assert_allclose(slopes, q, atol=1e-6)
    np.testing.assert_allclose(q.sum(axis=1), 1, atol=1e-5)
    assert ((q * LOSSES).sum(axis=1) > LOSSES.mean(axis=1) + 0.1).all()


@pytest.mark.parametrize("name", SETS)
def test_lowers_for_accelerators(name):
    def value(loss, radius):
        return SETS[name](radius).worst_case_expectation(loss, throw=False)

    traced = jax.jit(jax.value_and_grad(value, (0, 1))).trace(LOSSES[0], RADII[0])
    for platform in ("cuda", "tpu"):
        solver = "stablehlo.sort" if name == "spectral" else "stablehlo.while"
        assert solver in traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(("name", "mapped"), [("cvar", True), ("wasserstein", False)])
def test_a_sharded_batch_stays_sharded(name, mapped):
    mesh = jax.make_mesh((2,), ("batch",))
    losses, ball = jax.device_put(LOSSES, NamedSharding(mesh, P("batch"))), SETS[name](0.1)
    if mapped:
        with jax.set_mesh(mesh):
            worst = jax.vmap(ball.worst_case)(losses)
    else:
        worst = ball.worst_case(losses)
    assert worst.value.sharding.spec == P("batch")
    attained = (np.asarray(worst.distribution) * LOSSES).sum(axis=1)
    np.testing.assert_allclose(worst.value, attained, rtol=1e-5)


@pytest.mark.parametrize("name", ["kl", "tv"])
def test_a_loss_computed_inside_jit_gives_the_same_answer(name):
    """The compiler may round such a loss differently in each of its uses."""
    ball = SETS[name](100.0)
    value = jax.jit(lambda x: ball.worst_case_expectation((x - LOSSES[0]) ** 2))
    for x in np.linspace(5, 6, 20, dtype="float32"):
        np.testing.assert_allclose(value(x), ((x - LOSSES[0]) ** 2).max(), rtol=1e-6)


def test_minimize_finds_the_robust_decision():
    demand = jnp.array([0.0, 1, 2, 10])
    ball = jg.TotalVariationAmbiguitySet([3, 3, 3, 1], 0.25)
    found = jg.minimize(lambda x: ball.worst_case_expectation((x - demand) ** 2), 0.0)
    # While the order is below 5, a quarter of the mass moves from the demand of 2 to that of 10.
    np.testing.assert_allclose(found.params, 0.3 * 1 + 0.05 * 2 + 0.35 * 10, atol=5e-3)
