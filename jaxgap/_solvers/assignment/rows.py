"""Matching without a matrix: rows are computed when the search needs them."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.loops import fold_range
from jaxgap._core.sweep import stored
from jaxgap._solvers.assignment import simd
from jaxgap._solvers.assignment.match import Matched, real_first
from jaxgap._solvers.assignment.passes import Job, once_then_in_passes
from jaxgap._solvers.assignment.problem import INT, Problem, Solutions
from jaxgap._solvers.assignment.solve import solve
from jaxgap._solvers.refinement import Shift


def match_rows(
    load_row: Callable[[Array], Float[Array, " size"]],
    mask: Bool[Array, " size"] | None = None,
    init: Float[Array, " size"] | None = None,
) -> Matched:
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

    def padded_row(shift: Shift | None, row: Array) -> Array:
        def compute(*_: Array) -> Array:
            costs = widen(load_row(jnp.minimum(row, size - 1)), np.inf)
            if shift is not None:
                own = jax.tree.map(lambda part: simd.get(part, row), shift.rows)
                costs = DoubleWord(stored(costs)).minus(own.plus(shift.columns))
            return costs if mask is None else jnp.where(is_real, costs, np.inf)

        # A loop of one turn makes XLA compute the row once. Copies of the computation could round
        # differently, and the search compares their results for equality.
        return fold_range((row >= 0).astype(INT), compute, jnp.zeros(width, dtype))

    def solve_shifted(shift: Shift | None, is_first: ArrayLike) -> Solutions:
        start = None if init is None else jnp.where(is_first, widen(init.astype(dtype), 0), np.nan)
        problem = Problem(
            lanes=simd.lanes(width, dtype),
            load_row=partial(padded_row, shift),
            entry=simd.entry,
            queued=lambda place: simd.get(queue, place),
            shape=(size, size),
            rows=count,
            columns=count,
            is_real=is_real,
            init=start,
            dtype=dtype,
        )
        return solve(problem)

    found = once_then_in_passes(Job(solve_shifted, size, is_real, dtype, np.inf))
    return Matched.of(found._replace(column_duals=found.column_duals[:size]))
