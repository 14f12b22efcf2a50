"""Map a differentiable function of one problem over leading axes."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from jaxgap._core.loops import is_traced

Result = TypeVar("Result")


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

    def mapped(*arguments: PyTree) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        core_ndims = [leaf.ndim - batch_ndim for leaf in leaves]
        return broadcast(lambda *one: function(*structure.unflatten(one)), core_ndims, *leaves)

    return mapped


def without_explicit_axes(function: Callable[..., Result], *arguments: PyTree) -> Result:
    """`function(*arguments)` on the same devices, with the compiler choosing every sharding.

    Gathers and sums over cells cannot be typed for an explicit mesh. The result is replicated.
    """
    arrays, rest = eqx.partition(arguments, lambda leaf: isinstance(leaf, jax.Array))
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arrays))
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return function(*arguments)
    if not is_traced(arrays) and jax.sharding.get_abstract_mesh().empty:
        return function(*eqx.combine(jax.tree.map(_on_automatic_mesh, arrays), rest))
    others = []

    def of_arrays(arrays: PyTree) -> PyTree:
        found, other = eqx.partition(function(*eqx.combine(arrays, rest)), eqx.is_array)
        others.append(other)
        return found

    automatic = jax.sharding.auto_axes(of_arrays, out_sharding=NamedSharding(mesh, PartitionSpec()))
    with jax.sharding.use_abstract_mesh(mesh) if is_traced(arrays) else nullcontext():
        return eqx.combine(automatic(arrays), others[-1])


def _on_automatic_mesh(array: Array) -> Array:
    placed: Any = array.sharding
    if not jax.typeof(array).sharding.mesh.explicit_axes:
        return array
    names = placed.mesh.axis_names
    mesh = Mesh(placed.mesh.devices, names, (AxisType.Auto,) * len(names))
    return jax.device_put(array, NamedSharding(mesh, placed.spec))
