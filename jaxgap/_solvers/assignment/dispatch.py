"""Choose a back end, and never let a kernel's fault become a wrong answer."""

from functools import partial
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxgap._core.loops import cond
from jaxgap._core.platforms import by_platform
from jaxgap._solvers.assignment.certificate import is_certified
from jaxgap._solvers.assignment.cpu import solve_on_cpu
from jaxgap._solvers.assignment.problem import Problems, Solutions
from jaxgap._solvers.assignment.waves import solve_in_waves

Backend = Literal["auto", "cpu", "xla", "mosaic"]

# The widest rows, by bytes an entry, whose vectors stay in registers.
KERNEL_COLUMNS = {4: 2048, 8: 1024}
# The kernel pads each row to a multiple of this.
KERNEL_THREADS = 128
# Hopper and data-centre Blackwell. Compiling for an older card aborts the process.
KERNEL_GENERATIONS = ("9", "10")


@jax.jit(static_argnums=1)
def solve_batch(problems: Problems, backend: str) -> Solutions:
    if backend not in get_args(Backend):
        raise ValueError(f"`backend` must be one of {get_args(Backend)}, not {backend!r}.")
    if backend == "auto":
        return by_platform(solve_on_cpu, _solve_on_accelerator, problems)
    if backend == "mosaic" and (obstacle := kernel_obstacle(problems.cost)):
        raise ValueError(f"backend='mosaic' cannot run here: {obstacle}. Use backend='auto'.")
    return {"cpu": solve_on_cpu, "xla": solve_in_waves, "mosaic": _solve_checked}[backend](problems)


def scratch_bytes(rows: int, columns: int, dtype: Any) -> int:
    """At most what an accelerator holds for a problem: a few matrices, one padded, and vectors."""
    padded = columns + -columns % KERNEL_THREADS
    return dtype.itemsize * ((4 * rows + 64) * columns + (rows + 8) * padded)


def _solve_on_accelerator(problems: Problems) -> Solutions:
    return solve_in_waves(problems) if kernel_obstacle(problems.cost) else _solve_checked(problems)


def _solve_checked(problems: Problems) -> Solutions:
    found, certified = run_kernel(problems)
    return cond(certified.all(), lambda: found, partial(_mend, problems, found, certified))


def _mend(problems: Problems, found: Solutions, certified: Bool[Array, " batch"]) -> Solutions:
    def choose(kept: Array, again: Array) -> Array:
        return jnp.where(certified.reshape(-1, *[1] * (kept.ndim - 1)), kept, again)

    return jax.tree.map(choose, found, solve_in_waves(problems))


def run_kernel(problems: Problems) -> tuple[Solutions, Bool[Array, " batch"]]:
    """The kernel's answers, and which of them are certified. A reported failure never is."""
    from jaxgap._solvers.assignment.mosaic import solve_in_kernel

    # The check compares entries exactly, so it must see the very costs that the kernel saw.
    problems = lax.optimization_barrier(problems)
    found = solve_in_kernel(problems)
    return found, is_certified(problems, found)


def kernel_obstacle(cost: Any) -> str | None:
    """Why the GPU kernel cannot take these costs on this machine, if it cannot."""
    limit = KERNEL_COLUMNS[cost.dtype.itemsize]
    if cost.shape[-1] > limit:
        return f"it takes at most {limit} columns in {cost.dtype}, not {cost.shape[-1]}"
    if jax.__version_info__ < (0, 11):
        return "it needs jax 0.11 or newer"
    for device in jax.local_devices():
        # AMD cards report names such as gfx942 here.
        if str(getattr(device, "compute_capability", "")).split(".")[0] not in KERNEL_GENERATIONS:
            return f"it needs an NVIDIA Hopper or Blackwell GPU, not {device.device_kind}"
    return None
