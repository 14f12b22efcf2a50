"""The search's primitives, in the forms that XLA's CPU compiler turns into vector code."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array

from jaxgap._core.numerics import bits, rank, unrank
from jaxgap._solvers.assignment.problem import INT, Lanes

# A longer reduction is split into scalar windows, and a shorter loop is unrolled into scalar code.
LANES = 32
# Longer vectors are folded by a loop over blocks, so that the code stops growing.
UNROLLED, BLOCK = 2048, 256
# jax 0.12 leaves loops over shorter arrays alone.
_LONG = 2**13

_traced_once = partial(jax.jit, inline=True)


def as_one_function(function: Callable, *args: Any) -> Any:
    """Have XLA compile nested loops whole, as jax 0.12 does unasked. It is up to 11 times faster.

    `function` may hold no sort, scatter or matrix product, nor a reduction longer than `LANES`, nor
    a vector operation so long that XLA would share it between threads.
    """
    if jax.__version_info__ < (0, 12):  # It aborts if XLA moves a constant argument inside.
        args = lax.optimization_barrier(args)
    (first, *rest), structure = jax.tree.flatten(jax.jit(function)(*args))
    marked = set_xla_metadata(first, xla_cpu_small_call="true", inlineable="false")
    return structure.unflatten([marked, *rest])


def as_one_step(length: int, step: Callable[..., Any]) -> Callable[..., Any]:
    """For the body of a loop in `as_one_function` that takes more than eight operations.

    If two touch arrays of a great `length`, jax 0.12 would run them side by side, ten times
    slower. Older versions would not, and abort on one function inside another.
    """
    is_spared = length < _LONG or jax.__version_info__ < (0, 12)
    return step if is_spared else partial(as_one_function, step)


def _index(place: Any) -> Array:
    """Unsigned, which halves the check of its bounds."""
    return lax.convert_element_type(place, "uint32")


def get(x: Array, place: Any) -> Array:
    return lax.dynamic_index_in_dim(x, _index(place), 0, keepdims=False)


def put(x: Array, place: Any, value: Any) -> Array:
    value = lax.convert_element_type(value, x.dtype)
    return lax.dynamic_update_index_in_dim(x, value, _index(place), 0)


def _fold(x: Array) -> Array:
    """The elementwise least of slices of `LANES` entries. The last may overlap the one before."""
    if len(x) > UNROLLED:

        def lower(block: Array, least: Array) -> Array:
            return lax.min(least, lax.dynamic_slice_in_dim(x, block * BLOCK, BLOCK))

        x = lax.fori_loop(1, -(-len(x) // BLOCK), lower, x[:BLOCK])
    starts = (min(start, len(x) - LANES) for start in range(0, len(x), LANES))
    parts = [lax.slice(x, (start,), (start + LANES,)) for start in starts]
    while len(parts) > 1:
        parts = [reduce(lax.min, parts[i : i + 2]) for i in range(0, len(parts), 2)]
    return parts[0]


def _vectorised(integers: Array) -> Array:
    """The masks cancel. They make a short loop too big to unroll until LLVM has vectorised it."""
    masks = [np.arange(len(integers), dtype=integers.dtype) * step for step in (1, 2, 3)]
    return reduce(lax.bitwise_xor, [*masks, reduce(np.bitwise_xor, masks)], integers)


def _as_vector(x: Array) -> Array:
    return x if len(x) > LANES else bits(_vectorised(bits(x)), "float")


def _least(integers: Array) -> Array:
    return _vectorised(integers).min()


@_traced_once
def _ordered(x: Array) -> Array:
    """Integers, since a float reduction runs scalar."""
    return rank(jnp.where(x == x, x, -jnp.inf))


@_traced_once
def _min(integers: Array) -> Array:
    return _least(_fold(integers))


@_traced_once
def _min_non_negative(x: Array) -> Array:
    return bits(_min(bits(x, "uint")))


@_traced_once
def total(x: Array) -> Array:
    if len(x) <= LANES:
        return x.sum(dtype=x.dtype)
    return lax.fori_loop(0, len(x), lambda i, total: total + get(x, i), jnp.zeros_like(x[0]))


def _folded_with_lanes(keys: Array, order: Array | None = None) -> tuple[Array, Any]:
    """The lane rides in a key's low bits, so one pass finds a near-least key and where it is."""
    low = keys.dtype.type((1 << (len(keys) - 1).bit_length()) - 1)
    lanes = lax.iota(keys.dtype, len(keys))
    return _fold((keys & ~low) | (lanes if order is None else lanes ^ (order & low))), low


def most_negative(x: Array) -> Array:
    """The lane of a negative entry that is nearly the least, if there is one."""
    keys, low = _folded_with_lanes(~bits(x, "uint"))
    return (_least(keys) & low).astype(INT)


def least_by_lane(x: Array, seed: Array) -> Array:
    """For each of `LANES` classes of non-negative entries, where a near-least one stands.

    Each seed breaks ties in an order of its own.
    """
    order = seed * INT(40503)
    keys, low = _folded_with_lanes(bits(x.astype("float32")) & INT(2**31 - 1), order)
    return (keys ^ order) & low


def _two_least(offers: Array) -> tuple[Array, Array, Array]:
    """A near-least lane, its value, and the runner-up among the other lanes of the fold."""
    keys, low = _folded_with_lanes(bits(offers.astype("float32")))
    best = _least(keys)
    # Subtracting wraps the best key round to the largest unsigned number.
    second = bits(_least(bits(keys - (best + 1), "uint"))) + (best + 1)
    least, runner_up = (bits(key & ~low, "float").astype(offers.dtype) for key in (best, second))
    return best & low, least, runner_up


def _relabel(changed: Array, label: Array, labels: Array) -> Array:
    """The maximum changes nothing. A plain `where` becomes a masked store, slow on older AMD."""
    return jnp.maximum(jnp.where(changed, label, labels), INT(-1))


def lanes(width: int, dtype: Any) -> Lanes:
    return Lanes(
        iota=lax.iota(INT, width),
        get=get,
        put=put,
        publish=lambda **_: None,
        read=lambda _, x, lane: get(x, lane),
        ordered=_ordered,
        unordered=unrank,
        min_ordered=_min,
        min_non_negative=_min_non_negative,
        two_least=_two_least,
        total=total,
        key=bits,
        unkey=partial(lax.bitcast_convert_type, new_dtype=dtype),
        relabel=_relabel,
        as_vector=_as_vector,
    )


def entry(costs: Array, _: Array, column: Array) -> Array:
    return get(costs, column)
