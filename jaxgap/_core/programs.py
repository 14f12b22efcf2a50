"""Keep a process that meets many shapes from crashing.

JAX keeps every program that it compiles. On a CPU each holds hundreds of memory maps, and once
Linux's limit of 65,530 is reached the compiler aborts the process.
"""

import functools
import gc
import time
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

import jax

from jaxgap._core.loops import is_transformed

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MAPS = Path("/proc/self/maps")
# Programs are released once they hold this many maps, which is a few gigabytes.
MOST_MAPS = 30_000
# A quicker call has compiled nothing, and counting would take longer than it did.
_COMPILING_SECONDS = 0.1

# Those that the last release left, which must not bring on the next at once.
_kept_maps = 0


def releasing_programs(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """After a call that compiled one program too many, clear JAX's caches."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        start = time.monotonic()
        result = function(*args, **kwargs)
        if time.monotonic() - start > _COMPILING_SECONDS and not is_transformed():
            _release_if_many()
        return result

    return call


def count_maps() -> int:
    return _MAPS.read_bytes().count(b"\n") if _MAPS.exists() else 0


def _release_if_many() -> None:
    global _kept_maps
    if count_maps() > max(MOST_MAPS, _kept_maps + MOST_MAPS // 2):
        jax.clear_caches()
        gc.collect()
        _kept_maps = count_maps()
