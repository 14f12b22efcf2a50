"""The NVIDIA back end: a Mosaic GPU kernel, one block a problem, with its vectors in registers.

Mosaic GPU's API is unstable, so all use of it stays in this file, which is imported lazily.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxgap._solvers.assignment.dispatch import KERNEL_THREADS
from jaxgap._solvers.assignment.problem import INT, Lanes, Problems, Solutions, describe
from jaxgap._solvers.assignment.solve import solve


def _lanes(width: int, shared: dict[str, Any]) -> Lanes:
    """Every `get` and minimum is a reduction across the block, and costs two barriers."""
    index = lax.broadcasted_iota(INT, (width,), 0)

    def top(x: Array) -> Any:
        return INT(np.iinfo(INT).max) if x.dtype == INT else x.dtype.type(np.inf)

    def least_of(x: Array, among: Array) -> Array:
        return jnp.min(jnp.where(among, x, top(x)))

    def two_least(x: Array) -> tuple[Array, Array, Array]:
        least = least_of(x, x == x)
        lane = jnp.minimum(least_of(index, x == least), INT(width - 1))
        return lane, least, least_of(x, index != lane)

    def publish(**vectors: Array) -> None:
        for name, vector in vectors.items():
            shared[name][...] = vector

    return Lanes(
        iota=index,
        get=lambda x, lane: least_of(x, index == lane),
        put=lambda x, lane, value: jnp.where(index == lane, value, x),
        publish=publish,
        read=lambda name, _, lane: shared[name][jnp.minimum(lane, INT(width - 1))],
        ordered=lambda x: jnp.where(x == x, x, -top(x)),
        unordered=lambda x: x,
        min_ordered=jnp.min,
        min_non_negative=lambda x: least_of(x, x >= 0),
        two_least=two_least,
        total=lambda x: jnp.sum(x, dtype=x.dtype),
        key=lambda x: x,
        unkey=lambda x: x,
        relabel=jnp.where,
    )


def solve_in_kernel(problems: Problems, interpret: bool = False) -> Solutions:
    batch, n, m = problems.cost.shape
    dtype, width = problems.cost.dtype, m + -m % KERNEL_THREADS

    def padded(x: Array, fill: float) -> Array:
        x = x.astype(INT) if x.dtype == bool else x
        return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - m)], constant_values=fill)

    fills = Problems(np.inf, n, 0, 0)._asdict()  # pyright: ignore[reportArgumentType]
    given = {
        name: padded(x, fills[name]) for name, x in problems._asdict().items() if x is not None
    }

    def kernel(*refs: Any, **shared: Any) -> None:
        inputs, which = dict(zip(given, refs, strict=False)), lax.axis_index("problem")
        cost = inputs.pop("cost")
        own = {name: ref[which, :] for name, ref in inputs.items()}
        # Indices are clamped by hand here: a bad one would read outside the array.
        problem = describe(
            _lanes(width, shared),
            (n, m),
            load_row=lambda row: cost[which, jnp.minimum(row, INT(n - 1)), :],
            entry=lambda _, row, column: cost[which, jnp.minimum(row, INT(n - 1)), column],
            masks=(own["queue"], own["column_mask"]) if "queue" in own else None,
            init=own.get("init"),
            dtype=dtype,
        )
        *vectors, status = solve(problem)
        # Mosaic cannot store a constant vector at every width, so the status goes in one lane.
        statuses = problem.lanes.put(problem.lanes.iota, INT(0), status)
        for output, vector in zip(refs[len(given) :], (*vectors, statuses), strict=True):
            output[which, :] = vector

    kinds = {"owner": INT, "via": INT, "queue": INT, "duals": dtype}
    *vectors, status = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct((batch, width), kind) for kind in (INT, dtype, dtype, INT)],
        scratch_types={name: plgpu.SMEM((width,), kind) for name, kind in kinds.items()},
        grid=(batch,),
        grid_names=("problem",),
        interpret=plgpu.InterpretGPUParams() if interpret else None,  # pyright: ignore[reportAttributeAccessIssue]
    )(*given.values())
    return Solutions(*(vector[:, :m] for vector in vectors), status=status[:, 0])
