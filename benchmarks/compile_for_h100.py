"""Compile for an H100 and an A100, and lower for a TPU, with none at hand.

docs/devices.md says what to install. Then:
python -m benchmarks.compile_for_h100 [kernel] [scratch] [H100] [A100] [TPU]
"""

import importlib.util
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

# ruff: noqa: E402
# JAX reads these when it starts.
TOOLKIT = Path(importlib.util.find_spec("nvidia.cu13").submodule_search_locations[0])
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["CUDA_ROOT"] = str(TOOLKIT)
os.environ["PATH"] = f"{TOOLKIT / 'bin'}{os.pathsep}{os.environ['PATH']}"
os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={TOOLKIT}"

import jax
import numpy as np
from jax.experimental import topologies

import jaxgap as jg
from benchmarks.harness import print_table
from benchmarks.uses import DATA, USES
from benchmarks.waits import traced_for
from jaxgap._solvers.assignment.dispatch import KERNEL_COLUMNS, run_kernel
from jaxgap._solvers.assignment.problem import Problems

# The figures that XLA reports for an H100 80GB HBM3.
H100 = """
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0"
}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
"""
# The same, with what an A100 80GB's data sheet says otherwise.
A100 = H100
for theirs, own in {
    "H100 80GB HBM3": "A100-SXM4-80GB",
    "major: 9 feature_extension: ACCELERATED_FEATURES": "major: 8",
    "optin: 232448": "optin: 166912",
    "233472 core_count: 132 fpus_per_core: 128": "167936 core_count: 108 fpus_per_core: 64",
    "1.98": "1.41",
    "3352320000000 l2_cache_size: 52428800": "2039000000000 l2_cache_size: 41943040",
}.items():
    A100 = A100.replace(theirs, own)
CARDS = {"H100": H100, "A100": A100}
MOST_SCRATCH = 3
# It has no `throw=False`, and raises through a callback, which only a real device can lower.
LOWERABLE = {name: use for name, use in USES.items() if name != "reference_projection"}


@contextmanager
def pretending(card):
    """Trace as on a machine with this card. It yields `compile(function, *shapes)`."""
    (device,) = topologies.get_topology_desc(
        platform="cuda", target_config=CARDS[card], topology="1x1x1"
    ).devices
    mesh = jax.sharding.Mesh([device], ("batch",))
    placed = jax.NamedSharding(mesh, jax.P())
    local = SimpleNamespace(
        compute_capability=device.compute_capability, device_kind=card, memory_stats=dict
    )

    def compile_for_card(function, *args):
        args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed), args)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return jax.jit(function).lower(*args).compile()

    with traced_for("gpu"), mock.patch("jax.local_devices", lambda: [local]):
        yield compile_for_card


def compile_kernel(dtype, rows, columns, options):
    """Runs in a process of its own, whose output holds the assembler's report."""
    jax.config.update("jax_enable_x64", dtype == "float64")
    kinds = ("int32", "bool", dtype)
    extras = [np.zeros((8, columns), kind) if options else None for kind in kinds]
    with pretending("H100") as compile_for_card:
        problems = Problems(np.zeros((8, rows, columns), dtype), *extras)
        print("host loops:", compile_for_card(run_kernel, problems).as_text().count(" while("))


def report(dtype, rows, columns, options):
    call = f"compile_kernel{(dtype, rows, columns, options)}"
    command = [sys.executable, "-c", f"from benchmarks.compile_for_h100 import *; {call}"]
    environment = os.environ | {"MOSAIC_GPU_DUMP_PTXAS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    output = done.stdout + done.stderr
    if done.returncode:
        sys.exit(output)
    patterns = (r"Used (\d+) registers", r"(\d+) bytes spill", r"host loops: (\d+)")
    counts = [max(map(int, re.findall(pattern, output))) for pattern in patterns]
    return dtype, f"{rows} x {columns}", "yes" if options else "no", *counts


def kernel():
    cases = [("float32", 32, 32, False), ("float32", 300, 300, False), ("float32", 100, 300, True)]
    for dtype, widest in (("float32", KERNEL_COLUMNS[4]), ("float64", KERNEL_COLUMNS[8])):
        cases += [(dtype, widest, widest, False), (dtype, widest, widest, True)]
    header = ["Type", "Size", "Masks and warm start", "Registers", "Spilled bytes", "Host loops"]
    rows = print_table(header, (report(*case) for case in cases))
    if any(row[-2] or row[-1] for row in rows):
        sys.exit("The kernel spills registers, or a loop runs on the host.")


def scratch():
    def ratio(card, solve, batch, n):
        cost = jax.ShapeDtypeStruct((batch, n, n), "float32")
        with pretending(card) as compile_for_card:
            memory = compile_for_card(partial(solve, throw=False), cost).memory_analysis()
        return memory.temp_size_in_bytes / memory.argument_size_in_bytes

    cases = [(jg.assign, 10**6, 8), (jg.assign, 10**5, 32), (jg.transport, 10**6, 8)]
    rows = (
        (
            f"`{solve.__name__}`, {batch:,} x {n} x {n}",
            *(ratio(card, solve, batch, n) for card in CARDS),
        )
        for solve, batch, n in cases
    )
    if (
        max(max(row[1:]) for row in print_table(["Scratch over input", *CARDS], rows))
        > MOST_SCRATCH
    ):
        sys.exit("Small problems take too much scratch memory.")


def every_use(card):
    with pretending(card) as compile_for_card:
        for name, use in LOWERABLE.items():
            compile_for_card(use.call, DATA)
            print(f"{card}: compiled {name}", flush=True)


def every_use_on_a_tpu():
    with traced_for("tpu"):
        for name, use in LOWERABLE.items():
            lowered = jax.jit(use.call).trace(DATA).lower(lowering_platforms=("tpu",))
            assert "f64" not in lowered.as_text(), f"{name} asks a TPU for float64"
            print(f"TPU: lowered {name}", flush=True)


if __name__ == "__main__":
    checks = {"kernel": kernel, "scratch": scratch, "TPU": every_use_on_a_tpu}
    checks |= {card: partial(every_use, card) for card in CARDS}
    for name in sys.argv[1:] or checks:
        checks[name]()
