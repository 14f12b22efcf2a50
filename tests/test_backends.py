"""The accelerator back ends, as far as a CPU can check them. A GPU runs the real kernel instead."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgap as jg
from benchmarks.families import FAMILIES, sample
from jaxgap._solvers.assignment import dispatch
from jaxgap._solvers.assignment.certificate import is_certified
from jaxgap._solvers.assignment.cpu import solve_on_cpu
from jaxgap._solvers.assignment.problem import Problems
from tests.assignment_checks import assert_optimal

pytestmark = pytest.mark.thorough

inf, nan = np.inf, np.nan
B = np.array([[4, 1, 3], [2, 0, 5], [3, 2, 2]])
needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="needs jax 0.11")


@pytest.fixture
def fresh_traces():
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture(params=["xla", pytest.param("mosaic", marks=needs_mosaic)])
def solve(request, monkeypatch):
    """`assign` on one back end. A good answer of the kernel's must not be solved again."""
    if request.param == "mosaic":
        from jaxgap._solvers.assignment import mosaic

        if dispatch.kernel_obstacle(jnp.zeros((1, 1))):
            interpreted = partial(mosaic.solve_in_kernel, interpret=True)
            monkeypatch.setattr(mosaic, "solve_in_kernel", interpreted)
            monkeypatch.setattr(dispatch, "kernel_obstacle", lambda _: None)

        def fail_if_sound(problems, found, certified):
            spoiled = ~certified & (found.status == jg.Status.OK)
            return found._replace(status=jnp.where(spoiled, np.int32(-1), found.status))

        monkeypatch.setattr(dispatch, "_mend", fail_if_sound)
    return partial(jg.assign, backend=request.param)


def test_hard_cases(solve):
    costs = [
        1 + 2.0**-23 * B,
        B + 1e30 * (B == 4),
        [[0, 9, inf], [inf, 0, 9], [9, inf, inf]],
        B,
        B,
        B * [[1], [nan], [1]],
        [[1, inf, inf], [2, inf, inf], [3, 4, 5]],
    ]
    init = np.float32([[nan] * 3] * 3 + [[1e20, 0, -1e20]] + [[1e20] * 3] * 3)
    result = solve(np.float32(costs), init=init, throw=False)
    assert result.status.tolist() == [0] * 5 + [jg.Status.INVALID_INPUT, jg.Status.INFEASIBLE]
    assert result.columns[:5].tolist() == [[1, 0, 2]] * 2 + [[1, 2, 0]] + [[1, 0, 2]] * 2


@pytest.fixture
def dtype_on_every_thread(dtype):
    """The interpreter's callbacks run on other threads, which do not see `jax.enable_x64`."""
    jax.config.update("jax_enable_x64", dtype == "float64")
    yield dtype
    jax.config.update("jax_enable_x64", False)


def test_small_families_under_nested_vmap(solve, dtype_on_every_thread):
    cost = np.stack([sample(name, 1, 8) for name in FAMILIES]).astype(dtype_on_every_thread)
    assert_optimal(cost, jax.vmap(jax.vmap(solve))(cost))


def test_masked_rectangles_with_warm_starts(solve):
    rng = np.random.default_rng(0)
    cost = np.float32([sample(name, 1, 9, 7)[0] for name in FAMILIES if "forbidden" not in name])
    rows, columns = (rng.random((len(cost), size)) < 0.8 for size in (9, 7))
    padded = np.where(rows[:, :, None] & columns[:, None, :], cost, nan)
    init = np.float32(rng.normal(size=columns.shape))
    result = solve(padded, row_mask=rows, column_mask=columns, init=init)
    assert_optimal(cost, result, rows, columns)


def test_more_columns_than_threads_with_an_auction(solve):
    cost = np.float32(sample("mixtures", 1, 130))
    assert_optimal(cost, solve(cost))


@pytest.mark.parametrize("shape", [(120, 120), (100, 120), (20, 90)])
def test_plain_path_on_large_families(shape):
    cost = np.float32(np.concatenate([sample(name, 1, *shape) for name in FAMILIES]))
    assert_optimal(cost, jg.assign(cost, backend="xla"))


def test_plain_path_finds_rows_with_no_way_out_in_a_large_batch():
    """On jax 0.10, `min` and `max` pass over NaN only in arrays of some size."""
    cost = np.random.default_rng(0).random((1000, 4, 5), np.float32)
    cost[::2, 1] = np.inf
    status = jg.assign(cost, backend="xla", throw=False).status
    np.testing.assert_array_equal(status, [jg.Status.INFEASIBLE, jg.Status.OK] * 500)


@pytest.mark.parametrize("shape", [(120, 120), (100, 120)])
def test_certificate_accepts_right_answers_only(shape):
    cost = jnp.float32(np.concatenate([sample(name, 1, *shape) for name in FAMILIES]))
    problems = Problems(cost, None, None, None)
    found = solve_on_cpu(problems)
    check = jax.jit(partial(is_certified, problems))
    assert check(found).all()
    owner = jnp.roll(found.owner, 1, -1)
    matched = jnp.where(owner < 0, 0, jnp.take_along_axis(cost, owner[:, None], 1)[:, 0])
    worse = matched.sum(-1) > found.matched.sum(-1) + 1e-4 * abs(found.matched).sum(-1)
    assert worse.sum() > 10
    for duals in (found.duals, found.duals - 1e12, 0 * found.duals, nan * found.duals):
        assert not (worse & check(found._replace(owner=owner, matched=matched, duals=duals))).any()
    assert not check(found._replace(owner=jnp.zeros_like(owner))).any()


def test_a_faulty_kernel_is_overruled(monkeypatch, fresh_traces):
    def diagonal(problems):
        found = solve_on_cpu(problems)
        found = found._replace(owner=found.owner.at[0].set(jnp.arange(3)))
        return found, is_certified(problems, found)

    monkeypatch.setattr(dispatch, "run_kernel", diagonal)
    monkeypatch.setattr(dispatch, "kernel_obstacle", lambda _: None)
    assert jg.assign(np.float32([B, B]), backend="mosaic").columns.tolist() == [[1, 0, 2]] * 2


def pretend(monkeypatch, platform, capability):
    device = SimpleNamespace(
        compute_capability=capability, device_kind="this card", memory_stats=dict
    )
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])


@pytest.mark.parametrize(
    ("platform", "capability", "size", "kernel"),
    [
        pytest.param("cuda", "9.0", 40, True, marks=needs_mosaic),
        ("cuda", "9.0", 2100, False),
        ("cuda", "8.0", 40, False),
        ("tpu", None, 40, False),
    ],
)
def test_gap_gradient_lowers_on_the_right_back_end(
    monkeypatch, fresh_traces, platform, capability, size, kernel
):
    def loss(weights, x):
        gap = jg.transport_gap(jg.DiagonalCost(weights), jg.Pairs(x, -x), throw=False)
        return gap.sum() + jg.assign(x @ x.mT * weights[0], throw=False).value.sum()

    pretend(monkeypatch, platform, capability)
    traced = jax.jit(jax.grad(loss)).trace(jnp.ones(2), jnp.ones((2, size, 2)))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "xla_cpu_small_call" not in text
    assert ("mosaic_gpu" in text) == kernel


def test_kernel_is_refused_where_it_cannot_run(monkeypatch):
    pretend(monkeypatch, "cuda", "8.0")
    with pytest.raises(ValueError, match="cannot run here: it needs"):
        jg.assign(np.ones((2, 5), "float32"), backend="mosaic")
    with pytest.raises(ValueError, match="must be one of"):
        jg.assign(B, backend="gpu")


def test_cpu_loops_compile_into_one_function():
    """Otherwise they run an operation at a time, many times slower."""
    text = jax.jit(solve_on_cpu).lower(Problems(jnp.ones((2, 120, 120)), None, None, None))
    entry = text.compile().as_text().split("ENTRY")[1]
    assert 'xla_cpu_small_call="true"' in entry and " while(" not in entry


@needs_mosaic
def test_the_kernel_lowers_inside_a_caller_s_shard_map(monkeypatch, fresh_traces):
    mesh, split = jax.sharding.AbstractMesh((2,), ("batch",)), jax.P("batch")
    solve = jax.shard_map(
        lambda cost: jg.assign(cost, throw=False).columns,
        mesh=mesh,
        in_specs=split,
        out_specs=split,
    )
    pretend(monkeypatch, "cuda", "9.0")
    cost = jax.ShapeDtypeStruct((4, 40, 40), "float32", sharding=jax.NamedSharding(mesh, split))
    assert "mosaic_gpu" in jax.jit(solve).trace(cost).lower(lowering_platforms=("cuda",)).as_text()


def test_an_export_for_a_gpu_holds_no_cpu_solver_and_no_rough_product():
    from ott.geometry.costs import NegDotProduct

    def gaps(weights, x):
        costs = jg.DiagonalCost(weights), NegDotProduct()
        return [jg.transport_gap(cost, jg.Pairs(x, x**2), throw=False) for cost in costs]

    many = jax.jit(jax.vmap(gaps, (0, None)))
    exported = jax.export.export(many, platforms=["cuda"])(jnp.ones((3, 2)), jnp.ones((2, 9, 2)))
    lines = exported.mlir_module().splitlines()
    assert not any("xla_cpu_small_call" in line for line in lines)
    products = [line for line in lines if "dot_general" in line and "stablehlo" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_a_tpu_is_never_asked_for_float64(monkeypatch, fresh_traces):
    def enable_x64(wanted=True):
        assert not wanted
        return enable(False)

    enable, times = jax.enable_x64, 1.7e9 + np.array([0.0, 3, 1])
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(jax, "enable_x64", enable_x64)
    assert jg.assign(1e9 + B / 8).columns.tolist() == [1, 0, 2]
    assert jg.predict(jg.DiagonalCost([1]), times, times[::-1]).tolist() == [2, 1, 0]


def test_an_export_of_transport_for_a_gpu_holds_the_simplex_for_the_host():
    solve = jax.jit(jax.vmap(lambda cost: jg.transport(cost, throw=False).plan))
    exported = jax.export.export(solve, platforms=["cuda"])(jnp.ones((3, 5, 7)))
    assert '_xla_compute_type = "host"' in exported.mlir_module()


@pytest.mark.accelerator
def test_transport_inside_a_caller_s_shard_map():
    mesh, split = jax.make_mesh((2,), ("batch",)), jax.P("batch")
    cost = jax.device_put(
        np.float32([B, B, B * [[1], [1], [inf]], B]), jax.NamedSharding(mesh, split)
    )
    solve = partial(jg.transport, a=[1, 1, 1], throw=False)
    found = jax.jit(jax.shard_map(solve, mesh=mesh, in_specs=split, out_specs=split))(cost)
    np.testing.assert_array_equal(found.value, [5, 5, nan, 5])
