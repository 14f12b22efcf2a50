"""Matching without a matrix: rows are computed when the search needs them."""

from collections.abc import Callable
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.loops import fold_range
from jaxgap._core.platforms import by_platform
from jaxgap._core.sweep import stored
from jaxgap._solvers.assignment import simd, waves
from jaxgap._solvers.assignment.match import Matched, real_first
from jaxgap._solvers.assignment.passes import Job, in_passes, once_then_in_passes
from jaxgap._solvers.assignment.problem import INT, Problem, Solutions
from jaxgap._solvers.assignment.shortlists import BY_SHORTLISTS
from jaxgap._solvers.assignment.solve import ROW_BY_ROW, solve
from jaxgap._solvers.refinement import Shift

# From this size, shortlists repay the time that they take to compile.
SHORTLISTED = 8192

Loader = Callable[[], Callable[[Array], Float[Array, " size"]]]


def match_rows(
    loader: Loader,
    mask: Bool[Array, " size"] | None = None,
    init: Float[Array, " size"] | None = None,
) -> Matched:
    """`match` for one square problem whose row `i` is `loader()(i)`, in memory linear in its size.

    `loader` is a pytree that holds its arrays, such as a `jax.tree_util.Partial`. `mask` marks the
    real rows and columns alike. It has no derivative.
    """
    arrays, rest = eqx.partition(loader, eqx.is_array)

    def run(in_blocks: bool, arrays: Loader, mask: Array | None, init: Array | None) -> Matched:
        return _match(eqx.combine(arrays, rest)(), mask, init, in_blocks)

    return by_platform(partial(run, False), partial(run, True), arrays, mask, init)


def _match(load_row: Callable, mask: Array | None, init: Array | None, in_blocks: bool) -> Matched:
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
                costs = lax.optimization_barrier(costs) if in_blocks else stored(costs)
                costs = DoubleWord(costs).minus(own.plus(shift.columns))
            return costs if mask is None else jnp.where(is_real, costs, np.inf)

        if in_blocks:
            return compute()
        # A loop of one turn makes XLA compute the row once. Copies of the computation could round
        # differently, and the search compares their results for equality.
        return fold_range((row >= 0).astype(INT), compute, jnp.zeros(width, dtype))

    def solve_shifted(shift: Shift | None, is_first: ArrayLike) -> Solutions:
        start = None if init is None else jnp.where(is_first, widen(init.astype(dtype), 0), np.nan)
        problem = Problem(
            lanes=(waves if in_blocks else simd).lanes(width, dtype),
            load_row=partial(padded_row, shift),
            entry=simd.entry,
            queued=lambda place: simd.get(queue, place),
            shape=(size, width if in_blocks else size),
            rows=count,
            columns=count,
            is_real=is_real,
            init=start,
            dtype=dtype,
        )
        on_cpu = BY_SHORTLISTS if size >= SHORTLISTED else ROW_BY_ROW
        return solve(problem, waves.IN_WAVES if in_blocks else on_cpu)

    # Under an accelerator's `vmap`, both of a `cond`'s solves would run.
    strategy = in_passes if in_blocks else once_then_in_passes
    found = strategy(Job(solve_shifted, size, is_real, dtype, np.inf))
    return Matched.of(found._replace(column_duals=found.column_duals[:size]))
