"""The CPU back end: one problem after another, in one compiled function."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxgap._core.loops import fold_range
from jaxgap._solvers.assignment import simd
from jaxgap._solvers.assignment.problem import INT, NONE, Problems, Solutions, describe
from jaxgap._solvers.assignment.solve import solve


def solve_on_cpu(problems: Problems) -> Solutions:
    batch, n, m = problems.cost.shape
    # With masks jax 0.12 declines to compile the batch's loop whole, so it gets one problem at a
    # time. Older versions abort on that.
    if problems.queue is None or jax.__version_info__ < (0, 12):
        return simd.as_one_function(_solve_all, problems)
    zeros = jnp.zeros((batch, m), problems.cost.dtype)
    empty = Solutions(jnp.full((batch, m), NONE), zeros, zeros, jnp.zeros(batch, INT))

    def solve_next(which: Array, found: Solutions) -> Solutions:
        one = simd.as_one_function(_solve_one, problems, which)
        return jax.tree.map(lambda every, own: simd.put(every, which, own), found, one)

    # Empty problems at the end of the batch cost nothing.
    count = jnp.where(problems.queue[:, 0] < n, lax.iota(INT, batch) + 1, 0).max()
    return fold_range(count, solve_next, empty)


def _solve_all(problems: Problems) -> Solutions:
    return lax.map(partial(_solve_one, problems), lax.iota(INT, len(problems.cost)))


def _solve_one(problems: Problems, which: Array) -> Solutions:
    batch, n, m = problems.cost.shape
    dtype, width = problems.cost.dtype, max(m, simd.LANES)
    lanes = simd.lanes(width, dtype)._replace(total=lambda x: simd.total(x[:m]))

    def own(x: Array, fill: float) -> Array:
        padding = [(0, 0)] * (x.ndim - 2) + [(0, width - m)]
        return jnp.pad(simd.get(x, which), padding, constant_values=fill)

    if m < width:
        table, offset = own(problems.cost, np.inf), INT(0)
    else:  # Rows are read in place, since slicing the problem out would copy it.
        table, offset = problems.cost.reshape(batch * n, m), which * INT(n)
    masks = None
    if problems.queue is not None and problems.column_mask is not None:
        masks = own(problems.queue, n), own(problems.column_mask, False)
    problem = describe(
        lanes,
        (n, m),
        load_row=lambda row: simd.get(table, offset + row),
        entry=simd.entry,
        masks=masks,
        init=None if problems.init is None else own(problems.init, 0),
        dtype=dtype,
    )
    *vectors, status = solve(problem)
    return Solutions(*(vector[:m] for vector in vectors), status=status)
