"""Share an eager call's batch between a CPU's cores. One program runs its loops on only one."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxgap._core.loops import is_transformed

Job = TypeVar("Job")
Result = TypeVar("Result")

# With fewer cells for each core, cutting and joining take longer than they save.
_LEAST_CELLS = 2**15


@functools.cache
def count_cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count_cores(), "jaxgap")


def on_all_cores(run: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
    """JAX's thread-local settings do not reach `run`."""
    return list(_pool().map(run, jobs) if len(jobs) > 1 < count_cores() else map(run, jobs))


def across_cores(
    function: Callable[..., Result], batch: tuple[int, ...], cells: int, axes: tuple, *args: PyTree
) -> Result:
    """`function(*args)`, which solves a `batch` of problems of so many `cells` each.

    The arrays of each argument have so many `axes` behind any of the batch. None says that they
    have none of the batch's, and `...` all of them. Every result has them all.
    """
    count = math.prod(batch[:1])
    pieces = min(count_cores(), count, math.prod(batch) * cells // _LEAST_CELLS)
    if pieces < 2 or not may_share(args):
        return function(*args)
    # Pieces of one size share a program, so the last may repeat some of the one before.
    size, is_wide = -(-count // pieces), jax.config.jax_enable_x64  # pyright: ignore[reportAttributeAccessIssue]
    starts = [min(start, count - size) for start in range(0, count, size)]

    def run(start: int) -> Result:
        def cut(own: Any, leaf: Any) -> Any:
            if own is None:
                return leaf
            shape = np.shape(leaf)
            is_cut = shape[:1] == (count,) and (own is ... or len(shape) - own == len(batch))
            return np.asarray(leaf)[start : start + size] if is_cut else leaf

        pairs = zip(axes, args, strict=True)
        with jax.enable_x64(is_wide):
            return function(*(jax.tree.map(partial(cut, own), arg) for own, arg in pairs))

    # The first compiles here, under all the caller's settings, and returns while it still runs.
    first = run(0)
    others = _pool().map(lambda start: jax.block_until_ready(run(start)), starts[1:])
    return _joined(count, first, *others)


def may_share(args: PyTree) -> bool:
    """Whether this is an eager call, on arrays that lie on the host or its one CPU device."""
    if is_transformed() or count_cores() == 1:
        return False
    if jax.default_backend() != "cpu" or not jax.sharding.get_abstract_mesh().empty:
        return False
    arrays = (leaf for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array))
    return all(array.devices() == {jax.local_devices()[0]} for array in arrays)


@partial(jax.jit, static_argnums=0)
def _joined(count: int, *pieces: PyTree) -> PyTree:
    def join(*parts: jax.Array) -> jax.Array:
        return jnp.concatenate([*parts[:-1], parts[-1][sum(map(len, parts)) - count :]])

    return jax.tree.map(join, *pieces)
