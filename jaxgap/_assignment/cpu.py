"""The CPU back end: one problem after another, in one compiled function."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxgap._assignment import simd
from jaxgap._assignment.problem import Problem, Problems, Solutions
from jaxgap._assignment.search import INT
from jaxgap._assignment.solve import is_squarish, solve


def solve_on_cpu(problems: Problems) -> Solutions:
    def solve_all(problems: Problems) -> Solutions:
        return lax.map(partial(_solve_one, problems), lax.iota(INT, len(problems.cost)))

    return simd.as_one_function(solve_all, problems)


def _solve_one(problems: Problems, which: Array) -> Solutions:
    batch, n, m = problems.cost.shape
    dtype, width = problems.cost.dtype, max(m, simd.LANES)
    lanes = simd.lanes(width, dtype)

    def own(x: Array, fill: float) -> Array:
        padding = [(0, 0)] * (x.ndim - 2) + [(0, width - m)]
        return jnp.pad(simd.get(x, which), padding, constant_values=fill)

    if m < width:
        table, offset = own(problems.cost, np.inf), INT(0)
    else:  # Rows are read in place, since slicing the problem out would copy it.
        table, offset = problems.cost.reshape(batch * n, m), which * INT(n)
    if problems.queue is None or problems.column_mask is None:
        rows, columns, is_real, queued = n, m, lanes.index < m, partial(jnp.minimum, INT(n))
        has_dummies = n < m and is_squarish(n, m)
    else:
        queue, is_real = own(problems.queue, n), own(problems.column_mask, False)
        rows, columns = simd.total((queue < n).astype(INT)), simd.total(is_real.astype(INT))
        queued, has_dummies = partial(simd.get, queue), True

    def load_row(row: Array) -> Array:
        costs = simd.get(table, offset + row)
        dummy = jnp.where(is_real, 0, np.inf).astype(dtype)
        return jnp.where(row < n, costs, dummy) if has_dummies else costs

    def load_matched(owner: Array) -> Array:
        return table.at[offset + owner, lanes.index].get(mode="clip", wrap_negative_indices=False)

    problem = Problem(
        lanes=lanes,
        total=lambda x: simd.total(x[:m]),
        two_least=simd.two_least,
        load_row=load_row,
        load_matched=load_matched,
        queued=queued,
        shape=(n, m),
        rows=rows,
        columns=columns,
        is_real=is_real,
        init=None if problems.init is None else own(problems.init, 0),
        dtype=dtype,
    )
    *vectors, status = solve(problem)
    return Solutions(*(vector[:m] for vector in vectors), status=status)
