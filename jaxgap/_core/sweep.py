"""Several reductions in one pass over the data. They have no derivative."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxgap._core.loops import while_loop

Arrays = TypeVar("Arrays")

# A CPU stores each term of a plain reduction, and runs a joint one scalar. It does fuse and
# vectorise a joint reduction over a few long slices, so long axes are first folded this many times.
_FOLD, _SHORT = 8, 32

_IDENTITIES = {"sum": 0.0, "min": np.inf, "max": -np.inf}
_OPERATIONS = {"sum": lax.add, "min": lax.min, "max": lax.max}


def sweep(kinds: str, terms: Callable[..., Sequence[Array]], *arrays: Array) -> Sequence[Array]:
    """Reduce each of the elementwise `terms(*arrays)` by its kind, as in `"sum sum max"`."""
    names = kinds.split()

    def combine(a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
        return [_OPERATIONS[name](x, y) for name, x, y in zip(names, a, b, strict=True)]

    return fold(combine, [_IDENTITIES[name] for name in names], terms, *arrays)


def fold(
    combine: Callable,
    identity: Sequence[Any],
    terms: Callable[..., Sequence[Array]],
    *arrays: Array,
) -> Sequence[Array]:
    """Reduce the elementwise `terms(*arrays)` over the last axis. `combine` joins two tuples.

    The arrays have one rank, and broadcast. `terms` may close over scalars only.
    """

    def reduce(parts: Sequence[Array], axis: int) -> Sequence[Array]:
        parts = list(lax.stop_gradient(jnp.broadcast_arrays(*parts)))
        starts = [np.array(x, part.dtype) for x, part in zip(identity, parts, strict=True)]
        return lax.reduce(parts, starts, lambda a, b: list(combine(a, b)), [parts[0].ndim + axis])

    size = max(array.shape[-1] for array in arrays)
    if size <= _SHORT or jax.default_backend() != "cpu":
        return reduce(terms(*arrays), -1)
    cut = size - size % _FOLD
    heads = (
        x[..., None] if x.shape[-1] == 1 else x[..., :cut].reshape(*x.shape[:-1], _FOLD, -1)
        for x in arrays
    )
    parts = reduce(terms(*heads), -2)
    if cut < size:
        tails = jnp.broadcast_arrays(*terms(*(x[..., -(size - cut) :] for x in arrays)))
        parts = [jnp.concatenate(pair, axis=-1) for pair in zip(parts, tails, strict=True)]
    return fold(combine, identity, lambda *parts: parts, *parts)


def least_ranked(values: Array, ranks: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """The least value, and the least of the int32 `ranks` at which it stands."""

    def first(a: tuple, b: tuple) -> tuple:
        wins = (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return jnp.where(wins, a[0], b[0]), jnp.where(wins, a[1], b[1])

    return lax.reduce(
        (values, ranks), (values.dtype.type(np.inf), np.int32(2**31 - 1)), first, axes
    )


def stored(values: Arrays) -> Arrays:
    """`values`, whose first array holds no NaN, computed only once and where this call stands.

    XLA may recompute an array in each of its uses, rounded differently, or so late that what it is
    read from has to be copied. A loop that never runs prevents that on every version, which
    `optimization_barrier` does not on jax 0.10.
    """

    def is_nan(values: Arrays) -> Array:
        first = jax.tree.leaves(values)[0]
        return jnp.isnan(first[(0,) * first.ndim])

    return while_loop(is_nan, partial(jax.tree.map, jnp.zeros_like), values)
