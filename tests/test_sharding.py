import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgap as jg
from benchmarks.families import sample
from tests.assignment_checks import assert_optimal

pytestmark = pytest.mark.thorough

COST = np.float32(sample("mixtures", 4, 6, 7))


def on_mesh(x, kind):
    return jax.device_put(x, NamedSharding(jax.make_mesh((2,), ("batch",), (kind,)), P("batch")))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("way", ["leading", "vmap", "shard_map"])
@pytest.mark.accelerator
def test_assign_solves_a_sharded_batch_where_it_lies(kind, way):
    def solve(cost):
        gradient = jax.grad(lambda cost: jg.assign(cost).value.sum())(cost)
        return jg.assign(cost), gradient

    cost = on_mesh(COST, kind)
    specs = {"mesh": cost.sharding.mesh, "in_specs": P("batch"), "out_specs": P("batch")}
    solve = {"leading": solve, "vmap": jax.vmap(solve), "shard_map": jax.shard_map(solve, **specs)}
    compiled = jax.jit(solve[way]).lower(cost).compile()
    assert "all-gather" not in compiled.as_text()
    result, gradient = compiled(cost)
    assert result.columns.sharding.shard_shape((4, 6)) == (2, 6)
    assert_optimal(COST, jax.device_get(result))
    np.testing.assert_array_equal(gradient, np.eye(7)[np.asarray(result.columns)])
    with pytest.raises(Exception, match="Invalid cost"):
        spoiled = COST * np.float32([1, 1, 1, np.nan])[:, None, None]
        jax.block_until_ready(compiled(on_mesh(spoiled, kind)))


@pytest.mark.accelerator
def test_eager_call_with_an_unsharded_mask_and_warm_start():
    mask = np.random.default_rng(0).random((4, 7)) < 0.7
    cost = on_mesh(COST, AxisType.Explicit)
    result = jg.assign(cost, column_mask=mask, init=np.zeros(7, "float32"))
    assert_optimal(COST, jax.device_get(result), column_mask=mask)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.accelerator
def test_one_matrix_sharded_by_rows(kind):
    assert_optimal(COST[0], jax.device_get(jg.assign(on_mesh(COST[0], kind))))


def test_two_processes_agree_with_one_device():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.one_of_two_hosts", address]
    options = {"cwd": Path(__file__).parents[1], "stderr": subprocess.PIPE, "text": True}
    hosts = [subprocess.Popen([*command, str(rank)], **options) for rank in range(2)]
    try:
        for host in hosts:
            _, errors = host.communicate(timeout=240)
            assert host.returncode == 0, errors
    finally:
        for host in hosts:
            host.kill()
