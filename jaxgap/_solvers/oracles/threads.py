"""An oracle's batch on every core, in blocks small enough to stay in the cache."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxgap._core.buckets import aligned_zeros
from jaxgap._core.cores import on_all_cores
from jaxgap._core.inputs import working_dtype
from jaxgap._core.status import Check


def in_threads(
    decide: Callable, oracle: Any, costs: np.ndarray, batch: tuple[int, ...], size: int
) -> tuple[Array, list[Check]]:
    """`decide(oracle, costs)` by blocks of one `size`, which share a program and its memory."""
    if (count := math.prod(batch)) <= size:
        return decide(oracle, costs)
    whole, is_wide = (oracle, costs), jax.config.read("jax_enable_x64")
    flat = jax.tree.map(lambda x: np.asarray(x).reshape(count, *x.shape[len(batch) :]), whole)
    decisions = aligned_zeros(flat[1].shape, working_dtype(costs))

    def solve(start: int) -> list[Check]:
        # The last block is moved back to fit, and so solves a few problems again.
        again = max(start + size - count, 0)
        block = jax.tree.map(lambda x: x[start - again : start + size], flat)
        with jax.enable_x64(is_wide):
            found, checks = jax.device_get(decide(*block))
        decisions[start : start + size] = found[again:]
        return jax.tree.map(lambda x: np.broadcast_to(x, size)[again:], checks)

    checks = on_all_cores(solve, range(0, count, size))
    checks = jax.tree.map(lambda *parts: np.concatenate(parts).reshape(batch), *checks)
    return jax.device_put(decisions.reshape(costs.shape), may_alias=True), checks
