"""A binary heap of labelled keys, changed in place."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from jaxgap._core.loops import while_loop
from jaxgap._core.sweep import stored
from jaxgap._solvers.assignment.problem import INT, Index
from jaxgap._solvers.assignment.simd import get, put


class Heap(NamedTuple):
    """The places are numbered from one. Place zero holds -inf, which stops every climb."""

    keys: Float[Array, " capacity"]
    labels: Int32[Array, " capacity"]
    size: Index


def empty(capacity: int, dtype: Any) -> Heap:
    return Heap(jnp.full(capacity + 2, -np.inf, dtype), jnp.zeros(capacity + 2, INT), INT(0))


def _moved(keys: Array, labels: Array, source: Array, target: Array) -> tuple[Array, Array]:
    return put(keys, target, get(keys, source)), put(labels, target, get(labels, source))


def push(heap: Heap, key: Array, label: Array) -> Heap:
    def climb(state: tuple) -> tuple:
        *arrays, hole = state
        return *_moved(*arrays, source=hole >> 1, target=hole), hole >> 1

    start = heap.keys, heap.labels, heap.size + 1
    keys, labels, hole = while_loop(lambda s: key < get(s[0], s[2] >> 1), climb, start)
    return Heap(put(keys, hole, key), put(labels, hole, label), heap.size + 1)


def pop(heap: Heap) -> tuple[Heap, Array, Array]:
    """The rest, the least key and its label. An empty heap gives `inf`."""
    last, size = heap.size, jnp.maximum(heap.size - 1, 0)
    least = jnp.where(last > 0, get(heap.keys, 1), np.inf)
    least, label, key, own = stored(
        (least, get(heap.labels, 1), get(heap.keys, last), get(heap.labels, last))
    )

    def lesser_child(keys: Array, hole: Array) -> Array:
        """The last place, which is being emptied, still holds a key that stops the descent."""
        return 2 * hole + (get(keys, 2 * hole + 1) < get(keys, 2 * hole))

    def sinks(state: tuple) -> Array:
        keys, _, hole, child = state
        return (2 * hole <= size) & (get(keys, child) < key)

    def sink(state: tuple) -> tuple:
        keys, labels, hole, child = state
        keys, labels = _moved(keys, labels, child, hole)
        return keys, labels, child, lesser_child(keys, child)

    start = heap.keys, heap.labels, INT(1), lesser_child(heap.keys, jnp.int32(1))
    keys, labels, hole, _ = while_loop(sinks, sink, start)
    return Heap(put(keys, hole, key), put(labels, hole, own), size), least, label
