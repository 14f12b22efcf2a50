"""Run a compiled loop a stretch at a time, so that a progress bar moves and Ctrl-C is heard."""

import time
from collections.abc import Callable
from typing import Protocol, TypeVar

import numpy as np
from jaxtyping import Array

from jaxgap._core.inputs import is_traced

_SECONDS_A_STRETCH = 0.3
# Few loops are so slow that this many steps outlast a stretch, and many end within them.
_FIRST_STRETCH = 2


class Run(Protocol):
    @property
    def steps(self) -> Array: ...
    @property
    def value(self) -> Array: ...
    @property
    def finished(self) -> Array: ...


State = TypeVar("State", bound=Run)


def check_max_steps(max_steps: int) -> int:
    if not isinstance(max_steps, int | np.integer) or max_steps < 1:
        raise ValueError(f"`max_steps` must be a positive Python integer, not {max_steps!r}.")
    return int(max_steps)


def run_in_stretches(
    advance: Callable[[State, np.ndarray], State], run: State, max_steps: int, progress: bool
) -> State:
    """`advance(run, until)` takes steps until there have been that many, or the run is finished."""

    def advanced(run: State, until: int) -> State:
        return advance(run, np.array(min(until, max_steps), np.int32))

    if is_traced(run):
        return advanced(run, max_steps)
    began, stretch = time.perf_counter(), _FIRST_STRETCH
    run = advanced(run, int(run.steps) + stretch)
    if is_traced(run):  # The loss closes over a tracer.
        return advanced(run, max_steps)
    from tqdm.auto import tqdm

    with tqdm(unit=" steps", delay=2, mininterval=1, leave=False, disable=not progress) as bar:
        while (done := int(run.steps)) < max_steps and not run.finished:
            now = time.perf_counter()
            began, stretch = now, max(2, int(stretch * _SECONDS_A_STRETCH / (now - began + 1e-6)))
            run = advanced(run, done + stretch)
            bar.set_postfix(loss=f"{float(run.value):.4g}", refresh=False)
            bar.update(int(run.steps) - done)
    return run
