"""The CPU back end: one problem after another, in one compiled function."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxgap._solvers.assignment import simd
from jaxgap._solvers.assignment.problem import INT, Problems, Solutions, describe
from jaxgap._solvers.assignment.solve import solve


def solve_on_cpu(problems: Problems) -> Solutions:
    def solve_all(problems: Problems) -> Solutions:
        return lax.map(partial(_solve_one, problems), lax.iota(INT, len(problems.cost)))

    return simd.as_one_function(solve_all, problems)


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
