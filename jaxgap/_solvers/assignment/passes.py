"""Ways to solve a batch of wide problems: once, or in passes until rounding decides nothing."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int32

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.loops import cond
from jaxgap._core.status import Status
from jaxgap._solvers.assignment.problem import Solutions
from jaxgap._solvers.refinement import Pass, Shift, measure_blur, no_shift, refine


class Pairing(NamedTuple):
    """Each side's partners, with -1 for none, and duals."""

    columns: Int32[Array, "*batch rows"]
    rows: Int32[Array, "*batch columns"]
    row_duals: Float[Array, "*batch rows"]
    column_duals: Float[Array, "*batch columns"]
    status: Int32[Array, "*batch"]

    def transposed(self) -> "Pairing":
        return Pairing(self.rows, self.columns, self.column_duals, self.row_duals, self.status)


class Job(NamedTuple):
    """Problems of any batch shape. `solve(shift, is_first)` takes None for no shift."""

    solve: Callable[[Shift | None, ArrayLike], Solutions]
    rows: int
    is_real: Bool[Array, "*batch columns"]
    dtype: np.dtype
    detail: ArrayLike


Strategy = Callable[[Job], Pairing]


def unchecked(job: Job) -> Pairing:
    """For a caller that refines the answer itself."""
    return _attempt(job, None, True).answer


def once(job: Job) -> Pairing:
    """Quickest to run and to compile. A blurred answer has the status NOT_CONVERGED."""
    found = _attempt(job, None, True)
    blurred = found.solved & measure_blur(found.used, found.prices, job.detail).blurred
    status = jnp.where(blurred, np.int32(Status.NOT_CONVERGED), found.answer.status)
    return found.answer._replace(status=status)


def in_passes(job: Job) -> Pairing:
    """Compiles the solver once, and copies the costs for every pass."""
    *batch, _ = job.is_real.shape
    u, v = jnp.zeros((*batch, job.rows), job.dtype), jnp.zeros_like(job.is_real, job.dtype)
    blank = Pairing(u.astype("int32"), v.astype("int32"), u, v, jnp.zeros(batch, "int32"))
    found, duals = refine(partial(_attempt, job), blank, no_shift(u, v), job.detail)
    return found._replace(
        row_duals=jnp.where(found.columns < 0, 0, duals.rows.high),
        column_duals=jnp.where(found.rows < 0, 0, duals.columns.high),
    )


def once_then_in_passes(job: Job) -> Pairing:
    """Compiles the solver twice, and as a rule reads the costs in place."""
    found = once(job)
    blurred = (found.status == Status.NOT_CONVERGED).any()
    return cond(blurred, partial(in_passes, job), lambda: found)


def _attempt(job: Job, shift: Shift | None, is_first: ArrayLike) -> Pass:
    owner, column_duals, matched, status = job.solve(shift, is_first)
    columns = inverse(owner, job.rows)
    matched, partner_duals = (take(x, columns) for x in (matched, column_duals))
    row_duals = jnp.where(columns < 0, 0, matched - partner_duals)
    prices = jnp.maximum(jnp.abs(matched), jnp.abs(partner_duals))
    if shift is not None:
        of_partners = jax.tree.map(lambda part: take(part, columns), shift.columns)
        matched = DoubleWord(matched).minus(of_partners.plus(shift.rows).negated())
    return Pass(
        Pairing(columns, owner, row_duals, column_duals, status),
        row_duals,
        column_duals,
        used=jnp.where(columns < 0, np.nan, matched),
        prices=jnp.where(columns < 0, 0, prices),
        spare=job.is_real & (owner < 0),
        solved=status == Status.OK,
    )


def take(x: Array, index: Array) -> Array:
    return jnp.take_along_axis(x, index, -1, mode="clip")


def inverse(index: Array, size: int, fill: int = -1) -> Array:
    """Where each number below `size` stands in `index`."""
    if index.ndim > 1:
        return jax.vmap(partial(inverse, size=size, fill=fill))(index)
    places = jnp.arange(len(index), dtype="int32")
    found = jnp.full(size, fill, "int32")
    return found.at[index].set(places, mode="drop", wrap_negative_indices=False)
