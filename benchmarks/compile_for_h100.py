"""Compile the GPU kernel for an H100 with no GPU at hand; fail on spills or a host-side loop.

docs/devices.md says what to install. Then: python -m benchmarks.compile_for_h100
"""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import print_table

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


def compile_case(dtype, rows, columns, options):
    """Runs in a process of its own, whose output holds the assembler's report."""
    import jax
    from jax.experimental import topologies
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    from jaxgap._solvers.assignment.dispatch import run_kernel
    from jaxgap._solvers.assignment.problem import Problems

    jax.config.update("jax_enable_x64", dtype == "float64")
    card = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1")
    mesh = Mesh(card.devices, ("batch",))

    def array(kind, *shape):
        return jax.ShapeDtypeStruct(
            (8, *shape), kind, sharding=NamedSharding(mesh, PartitionSpec())
        )

    extras = [array(kind, columns) if options else None for kind in ("int32", "bool", dtype)]
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = jax.jit(run_kernel).lower(Problems(array(dtype, rows, columns), *extras))
    print("host loops:", lowered.compile().as_text().count(" while("))


def report(dtype, rows, columns, options):
    toolkit = Path(importlib.util.find_spec("nvidia.cu13").submodule_search_locations[0])
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "CUDA_ROOT": str(toolkit),
        "PATH": f"{toolkit / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={toolkit}",
        "MOSAIC_GPU_DUMP_PTXAS": "1",
    }
    call = f"compile_case{(dtype, rows, columns, options)}"
    command = [sys.executable, "-c", f"from benchmarks.compile_for_h100 import *; {call}"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    output = done.stdout + done.stderr
    if done.returncode:
        sys.exit(output)
    patterns = (r"Used (\d+) registers", r"(\d+) bytes spill", r"host loops: (\d+)")
    counts = [max(map(int, re.findall(pattern, output))) for pattern in patterns]
    return dtype, f"{rows} x {columns}", "yes" if options else "no", *counts


def main():
    from jaxgap._solvers.assignment.dispatch import KERNEL_COLUMNS

    cases = [("float32", 32, 32, False), ("float32", 300, 300, False), ("float32", 100, 300, True)]
    for dtype, widest in (("float32", KERNEL_COLUMNS[4]), ("float64", KERNEL_COLUMNS[8])):
        cases += [(dtype, widest, widest, False), (dtype, widest, widest, True)]
    rows = [report(*case) for case in cases]
    header = ["Type", "Size", "Masks and warm start", "Registers", "Spilled bytes", "Host loops"]
    print_table(header, rows)
    if any(row[-2] or row[-1] for row in rows):
        sys.exit("The kernel spills registers, or a loop runs on the host.")


if __name__ == "__main__":
    main()
