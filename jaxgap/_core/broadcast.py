"""Map a differentiable function of one problem over leading axes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree


def broadcast(function: Callable, core_ndims: list[int], *arguments: PyTree) -> Any:
    """`jnp.vectorize` for a function of pytrees. Shared arrays are never copied.

    All the arrays of one argument have the same number of core axes.
    """
    arrays, structure = jax.tree.flatten(arguments)
    pairs = zip(arguments, core_ndims, strict=True)
    core_ndims = [ndim for argument, ndim in pairs for _ in jax.tree.leaves(argument)]
    mapped = partial(_map_leading, lambda *flat: function(*structure.unflatten(flat)), core_ndims)
    shardings = [jax.typeof(array).sharding for array in arrays]
    mesh = next((sharding.mesh for sharding in shardings if sharding.mesh.explicit_axes), None)
    if mesh is None:
        return mapped(*arrays)
    # Batched loops and gathers cannot infer an explicit sharding, so leave it to the compiler.
    specs = [
        tuple(s.spec)[: a.ndim - k] for s, a, k in zip(shardings, arrays, core_ndims, strict=True)
    ]
    deepest = [spec for spec in specs if len(spec) == max(map(len, specs))]
    batch = PartitionSpec(*next((spec for spec in deepest if any(spec)), ()))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(mapped, out_sharding=NamedSharding(mesh, batch))(*arrays)


def _map_leading(function: Callable, core_ndims: list[int], *arrays: Array) -> Any:
    depths = [array.ndim - ndim for array, ndim in zip(arrays, core_ndims, strict=True)]
    if max(depths) == 0:
        return function(*arrays)
    sizes = [
        len(a) if depth == max(depths) else None for a, depth in zip(arrays, depths, strict=True)
    ]
    size = next((size for size in sizes if size not in (None, 1)), 1)
    arrays = tuple(a if own in (None, size) else a[0] for a, own in zip(arrays, sizes, strict=True))
    in_axes = tuple(0 if own == size else None for own in sizes)
    return jax.vmap(partial(_map_leading, function, core_ndims), in_axes)(*arrays)


def over_axes(function: Callable, batch_ndim: int) -> Callable:
    """`function` of pytrees whose leaves all have that many leading axes."""
    for _ in range(batch_ndim):
        function = jax.vmap(function)
    return function
