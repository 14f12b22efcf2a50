"""Match NumPy matrices of any shapes on a CPU, by a few programs and on every core.

The one copy that hands a matrix to JAX also turns, negates and pads it.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from jaxgap._core.buckets import NARROW, bucket, scratch
from jaxgap._core.cores import count_cores, on_all_cores
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.status import Status
from jaxgap._solvers.assignment.match import match_padded
from jaxgap._solvers.assignment.passes import Strategy, in_passes, once, take
from jaxgap._solvers.refinement import integer_detail

# A program takes one of these numbers of problems, and no more cells than this unless it takes one.
_CAPACITIES, _MOST_CELLS = (1, 8, 64, 512), 2**22
# Each program holds some hundred memory maps, of which a process has only so many.
_MOST_PROGRAMS = 48
# With fewer cells, waking another thread takes longer than the solve.
_SHARED_CELLS = 2**14
# A quarter quicker to compile, and as quick to run.
_COMPILER_OPTIONS: Any = {"xla_backend_optimization_level": 1}


class HostMatched(NamedTuple):
    """The answers for a batch of one shape. A failed problem holds -1 and NaN."""

    columns: Int32[np.ndarray, "batch rows"]
    value: Float[np.ndarray, " batch"]
    row_duals: Float[np.ndarray, "batch rows"]
    column_duals: Float[np.ndarray, "batch columns"]
    status: Int32[np.ndarray, " batch"]


class _Bucket(NamedTuple):
    rows: int
    width: int
    dtype: np.dtype
    is_whole: bool

    @staticmethod
    @functools.lru_cache(2**14)
    def of(shape: tuple[int, ...], dtype: np.dtype) -> "_Bucket":
        width, is_float = bucket(max(shape)), dtype.kind == "f"
        rows = width if width <= NARROW else min(1 << (bucket(min(shape)) - 1).bit_length(), width)
        real = np.dtype("float32" if is_float and dtype.itemsize <= 4 else "float64")
        return _Bucket(rows, width, real, not is_float)


class _Job(NamedTuple):
    """Parts of batches, each with its batch's number, and the program that takes them at once."""

    parts: list[tuple[int, np.ndarray]]
    shape: tuple[int, int, int]
    dtype: np.dtype
    program: Any


def suits_host(cost: Any) -> bool:
    """Whether these costs are NumPy's, bound for one CPU, and lose no digit in float64."""
    if not isinstance(cost, np.ndarray) or cost.ndim < 2 or cost.dtype.kind not in "fiub":
        return False
    if cost.size and cost.dtype.kind in "iu" and max(-int(cost.min()), int(cost.max())) > 2**53:
        return False
    return jax.default_backend() == "cpu" and jax.sharding.get_abstract_mesh().empty


def match_on_host(
    batches: Sequence[Float[np.ndarray, "batch rows columns"]],
    maximize: bool,
    strategy: Strategy = once,
) -> list[HostMatched]:
    """Each batch may have a shape of its own. Never raises on values."""
    jobs, pieces = _plan(batches, strategy), [[] for _ in batches]
    run = functools.partial(_run, maximize)
    is_large = len(jobs) > 1 and sum(batch.size for batch in batches) >= _SHARED_CELLS
    for job, found in zip(
        jobs, on_all_cores(run, jobs) if is_large else map(run, jobs), strict=True
    ):
        for (number, _), piece in zip(job.parts, found, strict=True):
            pieces[number].append(piece)
    answers = [_joined(own, batch) for own, batch in zip(pieces, batches, strict=True)]
    for batch, found in zip(batches, answers, strict=True):
        # Few answers are blurred, so the refinement is compiled only for one that is.
        if strategy is once and Status.NOT_CONVERGED in found.status.tolist():
            blurred = found.status == Status.NOT_CONVERGED
            (sharp,) = match_on_host([batch[blurred]], maximize, in_passes)
            for whole, part in zip(found, sharp, strict=True):
                whole[blurred] = part
    return answers


def _plan(batches: Sequence[np.ndarray], strategy: Strategy) -> list[_Job]:
    members: dict[_Bucket, list[int]] = {}
    for number, batch in enumerate(batches):
        if batch.size:
            members.setdefault(_Bucket.of(batch.shape[1:], batch.dtype), []).append(number)
    jobs = []
    for own, numbers in members.items():
        share = -(-sum(len(batches[number]) for number in numbers) // count_cores())
        fitting = [size for size in _CAPACITIES if size * own.rows * own.width <= _MOST_CELLS]
        capacity = next((size for size in fitting if size >= share), max(fitting, default=1))
        shape = capacity, own.rows, own.width
        program, room = _compiled(shape, own.dtype, own.is_whole, strategy), 0
        for number in numbers:
            rest = batches[number]
            while len(rest):
                if not room:
                    jobs.append(_Job([], shape, own.dtype, program))
                    room = min(capacity, share)
                part, rest = rest[:room], rest[room:]
                jobs[-1].parts.append((number, part))
                room -= len(part)
    return jobs


def _run(maximize: bool, job: _Job) -> list[HostMatched]:
    table, sizes = scratch(job.shape, job.dtype), np.zeros((job.shape[0], 2), np.int32)
    places, end = [], 0
    for _, part in job.parts:
        count, n, m = part.shape
        place, end = slice(end, end + count), end + count
        part, n, m = (part.mT, m, n) if n > m else (part, n, m)
        if maximize:
            np.negative(part, out=table[place, :n, :m], dtype=job.dtype)
        else:
            table[place, :n, :m] = part
        table[place, :n, m:], sizes[place] = np.inf, (n, m)
        places.append(place)
    with jax.enable_x64(job.dtype.itemsize > 4):
        whole, real = map(np.array, job.program(table, sizes))
    real, split = -real if maximize else real, 1 + job.shape[1]

    def answer(place: slice, n: int, m: int) -> HostMatched:
        first, second = (split, 1) if n > m else (1, split)
        rows, columns = slice(first, first + n), slice(second, second + m)
        duals = real[place, rows], real[place, columns]
        return HostMatched(whole[place, rows], real[place, 0], *duals, whole[place, 0])

    return [answer(at, *part.shape[1:]) for at, (_, part) in zip(places, job.parts, strict=True)]


def _joined(pieces: list[HostMatched], batch: np.ndarray) -> HostMatched:
    if pieces:
        joined = map(np.concatenate, zip(*pieces, strict=True))
        return pieces[0] if len(pieces) == 1 else HostMatched(*joined)
    count, n, m = batch.shape
    reals = np.zeros(count), np.zeros((count, n)), np.zeros((count, m))
    return HostMatched(np.full((count, n), -1, np.int32), *reals, np.zeros(count, np.int32))


@functools.lru_cache(_MOST_PROGRAMS)
def _compiled(shape: tuple[int, ...], dtype: np.dtype, is_whole: bool, strategy: Strategy) -> Any:
    detail = integer_detail(shape[1]) if is_whole else np.inf

    def solve(cost: Array, sizes: Array) -> tuple[Array, Array]:
        """Few arrays are quicker to return. Each has one number, the rows, and the columns."""
        real = [jnp.arange(shape[k + 1])[None] < sizes[:, k, None] for k in range(2)]
        columns, rows, u, v, status = match_padded(
            DoubleWord(cost), real[0], real[1], detail, strategy
        )
        value = jnp.where(columns < 0, 0, take(cost, columns[..., None])[..., 0]).sum(1)
        is_solved = status[:, None] == Status.OK
        partners = jnp.where(is_solved, jnp.hstack([columns, rows]), -1)
        reals = jnp.where(is_solved, jnp.hstack([value[:, None], u, v]), jnp.nan)
        return jnp.hstack([status[:, None], partners]), reals

    with jax.core.eval_context(), jax.enable_x64(dtype.itemsize > 4):
        types = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct((shape[0], 2), "int32")
        return jax.jit(solve).lower(*types).compile(_COMPILER_OPTIONS)
