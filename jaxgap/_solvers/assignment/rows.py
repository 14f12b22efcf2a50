"""Matching without a matrix: rows are computed when the search needs them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxgap._core.loops import fold_range
from jaxgap._solvers.assignment import simd
from jaxgap._solvers.assignment.match import Matching, pairing_of, real_first
from jaxgap._solvers.assignment.problem import INT, Problem
from jaxgap._solvers.assignment.solve import solve


def match_rows(
    load_row: Callable[[Array], Float[Array, " size"]],
    mask: Bool[Array, " size"] | None = None,
    init: Float[Array, " size"] | None = None,
) -> Matching:
    """`match` for one square problem whose row `i` is `load_row(i)`, in memory linear in its size.

    `mask` marks the real rows and columns alike. It has no derivative.
    """
    example = jax.eval_shape(load_row, INT(0))
    (size,), dtype = example.shape, example.dtype
    width = max(size, simd.LANES)

    def widen(x: Array, fill: float) -> Array:
        return jnp.pad(x, (0, width - size), constant_values=fill)

    is_real = widen(jnp.ones(size, bool) if mask is None else mask, False)
    count = size if mask is None else mask.sum(dtype=INT)
    queue = real_first(is_real, width)

    def padded_row(row: Array) -> Array:
        def compute(*_: Array) -> Array:
            costs = widen(load_row(jnp.minimum(row, size - 1)), np.inf)
            return costs if mask is None else jnp.where(is_real, costs, np.inf)

        # A loop of one turn makes XLA compute the row once. Copies of the computation could round
        # differently, and the search compares their results for equality.
        return fold_range((row >= 0).astype(INT), compute, jnp.zeros(width, dtype))

    problem = Problem(
        lanes=simd.lanes(width, dtype),
        load_row=padded_row,
        entry=simd.entry,
        queued=lambda place: simd.get(queue, place),
        shape=(size, size),
        rows=count,
        columns=count,
        is_real=is_real,
        init=None if init is None else widen(init.astype(dtype), 0),
        dtype=dtype,
    )
    found = pairing_of(solve(problem), size)
    return found._replace(column_duals=found.column_duals[:size]).matching()
