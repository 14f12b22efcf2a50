"""Run a solver over a batch: the same way for leading axes and `vmap`, and where the data lies."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxgap._core.loops import cond, repeat, vary, varying_axes
from jaxgap._core.platforms import by_platform, device_memory, on_host

# So many problems fill any device. More are taken at once only within the batch's own size.
FULL_DEVICE = 2**14
# A solver's scratch memory, in units of the largest array that it names.
_COPIES = 6


def map_problems(solve: Callable, args: tuple, batch_ndim: int, together: int = 1) -> Any:
    """`solve(*args)` for each problem, over the leading axes of every array in `args`.

    `solve` may close over anything, but arrays that lie on a mesh belong in a pytree such as
    `jax.tree_util.Partial`. The result has no derivative. A CPU takes up to `together` problems at
    a time, which suits a `solve` whose own loops all lie in `over_batch`.
    """

    def blank(leaf: Any, axes: int = batch_ndim) -> Any:
        return vary(jnp.zeros(leaf.shape[axes:], leaf.dtype), varying_axes(leaf))

    args = jax.tree.map(jnp.asarray, args)
    shared, rest = eqx.partition(solve, eqx.is_array)
    # Traced as on one device, since that is how it will run.
    mesh = jax.sharding.get_abstract_mesh()
    with jax.sharding.use_abstract_mesh(mesh if mesh.manual_axes else AbstractMesh((), ())):
        traced, shapes = jax.make_jaxpr(
            lambda shared, args: eqx.combine(shared, rest)(*args), return_shape=True
        )(jax.tree.map(lambda leaf: blank(leaf, 0), shared), jax.tree.map(blank, args))
    program, structure = traced.jaxpr, jax.tree.structure(shapes)

    def solve_one(common: tuple, problem: tuple) -> list:
        return jax.core.eval_jaxpr(program, common[0], *jax.tree.leaves((common[1], problem)))

    def solve_batch(common: tuple, batch: tuple) -> Any:
        return structure.unflatten(_map(solve_one, common, batch, together))

    return over_batch(solve_batch, (list(traced.consts), shared), args, batch_ndim)


def _map(solve: Callable, common: Any, batch: Any, together: int = 1) -> Any:
    """Loops in lockstep all wait for the slowest, which only an accelerator's width repays."""
    count = len(jax.tree.leaves(batch)[0])
    if count == 1:  # A loop would copy its results.
        return jax.tree.map(lambda x: x[None], solve(common, jax.tree.map(lambda x: x[0], batch)))

    def in_turn(common: Any, batch: Any) -> Any:
        if together <= 1 or count == 0:
            return lax.map(partial(solve, common), batch)
        # Equal blocks, the last filled with copies, since a remainder would be compiled apart.
        blocks = -(-count // together)
        order = np.minimum(np.arange(blocks * -(-count // blocks)), count - 1)
        batch = batch if len(order) == count else jax.tree.map(lambda x: x[order], batch)
        batch = jax.tree.map(lambda x: x.reshape(blocks, len(x) // blocks, *x.shape[1:]), batch)
        found = lax.map(jax.vmap(partial(solve, common)), batch)
        return jax.tree.map(lambda x: x.reshape(len(order), *x.shape[2:])[:count], found)

    def in_lockstep(common: Any, batch: Any) -> Any:
        one = jax.tree.map(lambda x: x[0], batch) if count else None
        scratch = _COPIES * _largest(jax.make_jaxpr(solve)(common, one).jaxpr) if count else 0
        return in_pieces(jax.vmap(partial(solve, common)), batch, scratch)

    return by_platform(in_turn, in_lockstep, common, batch)


def _largest(program: Jaxpr) -> int:
    """The bytes of the largest array that a program computes."""
    arrays = (out.aval for step in program.eqns for out in step.outvars)
    inner = (own for step in program.eqns for own in jaxprs_in_params(step.params))
    sizes = (x.size * x.dtype.itemsize for x in arrays if isinstance(x, jax.core.ShapedArray))
    return max([0, *sizes, *map(_largest, inner)])


def in_pieces(solve_batch: Callable, batch: Any, scratch: int, room: int | None = None) -> Any:
    """`solve_batch(batch)`, by pieces if the `scratch` bytes of each problem add up to too much."""
    leaves = jax.tree.leaves(batch)
    count, given = len(leaves[0]), sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
    room = room or min(device_memory() // 2, max(given, FULL_DEVICE * scratch))
    pieces = -(-count // max(room // max(scratch, 1), 1))
    if pieces <= 1:
        return solve_batch(batch)
    size, solve_piece = -(-count // pieces), jax.jit(solve_batch, inline=True)

    def piece(index: Any) -> Any:
        # The last is moved back to fit, and so solves a few problems again.
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, index * size, size), batch)

    def fill(index: Any, found: Any) -> Any:
        put = partial(lax.dynamic_update_slice_in_dim, start_index=index * size, axis=0)
        return jax.tree.map(put, found, solve_piece(piece(index)))

    shapes = solve_piece.eval_shape(piece(np.int32(0)))
    blank = jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), shapes)
    return repeat(pieces, fill, blank)


def finish_on_host(solve: Callable, problem: tuple, found: Any, done: Any) -> Any:
    """`found` if `done`, or else `solve(*problem)`. A whole batch makes one trip to the CPU."""

    def finish(one: tuple) -> Any:
        return cond(one[2], lambda: one[1], lambda: solve(*one[0]))

    def finish_batch(_: None, batch: tuple) -> Any:
        return cond(
            batch[2].all(), lambda: batch[1], lambda: on_host(partial(lax.map, finish), batch)
        )

    return over_batch(finish_batch, None, (problem, found, done), 0)


def in_turn_on_cpu(solve: Callable, batch: tuple) -> Any:
    """`solve(*problem)` along the leading axis. An accelerator hands the batch to its host."""

    def in_turn(batch: tuple) -> Any:
        if len(jax.tree.leaves(batch)[0]) != 1:
            return lax.map(lambda problem: solve(*problem), batch)
        return _map(lambda _, problem: solve(*problem), None, batch)

    return by_platform(in_turn, partial(on_host, in_turn), batch)


def over_batch(solve_batch: Callable, shared: Any, args: Any, batch_ndim: int) -> Any:
    """`solve_batch(shared, args)`, with the leading axes of `args` and of any `vmap` made one.

    `solve_batch` closes over no array. Each device runs it on the problems that it holds.
    """

    def flattened(shared: Any, args: Any) -> Any:
        shape = jax.tree.leaves(args)[0].shape[:batch_ndim]
        args = jax.tree.map(lambda x: x.reshape(math.prod(shape), *x.shape[batch_ndim:]), args)
        return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), solve_batch(shared, args))

    @jax.custom_batching.custom_vmap
    def run(shared: Any, args: Any) -> Any:
        return _where_it_lies(flattened, shared, args, batch_ndim)

    @run.def_vmap
    def with_one_more_axis(size: int, mapped: Any, shared: Any, args: Any) -> Any:
        args = jax.tree.map(lambda x, has: x if has else lax.broadcast(x, (size,)), args, mapped[1])
        own, common = eqx.partition(shared, mapped[0])

        def solve_own(common: Any, one: Any) -> Any:
            # Not `over_batch`: an accelerator's `vmap` of that would come back here for ever.
            return flattened(eqx.combine(one[0], common), one[1])

        if jax.tree.leaves(own):
            result = over_batch(partial(_map, solve_own), common, (own, args), 1)
        else:
            result = over_batch(solve_batch, shared, args, batch_ndim + 1)
        return result, jax.tree.map(lambda _: True, result)

    return run(*lax.stop_gradient((shared, args)))


def _where_it_lies(solve: Callable, shared: Any, args: Any, batch_ndim: int) -> Any:
    """Wrap `solve` in `shard_map` if its inputs lie on a mesh: a bare loop would gather them."""
    leaves = jax.tree.leaves(args)
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in (*leaves, *jax.tree.leaves(shared))]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None or mesh.manual_axes:
        return solve(shared, args)
    whole, split = PartitionSpec(), _batch_spec(mesh, leaves, batch_ndim)
    if mesh.explicit_axes:
        typed = PartitionSpec(*(_only(axes, mesh.explicit_axes) for axes in split))
        shared = jax.reshard(shared, NamedSharding(mesh, whole))
        args = jax.reshard(args, NamedSharding(mesh, typed))
    return per_device(solve, mesh, (whole, split), split, shared, args)


def per_device(function: Callable, mesh: Any, in_specs: Any, out_specs: Any, *args: Any) -> Any:
    """`shard_map`, also under a `vmap` that holds every axis of the mesh."""
    specs = {"in_specs": in_specs, "out_specs": out_specs}
    try:
        return jax.shard_map(function, mesh=mesh, check_vma=False, **specs)(*args)
    except ValueError:
        if not mesh.explicit_axes:
            raise
    # The caller's batching rule comes back here with those axes in view. Any other error recurs.
    return jax.sharding.auto_axes(function, out_sharding=NamedSharding(mesh, out_specs))(*args)


def _only(axes: Any, wanted: tuple) -> tuple:
    axes = axes if isinstance(axes, tuple) else (axes,)
    return tuple(axis for axis in axes if axis in wanted)


def _batch_spec(mesh: Any, leaves: list, batch_ndim: int) -> PartitionSpec:
    """Explicit mesh axes stay as typed. Automatic ones go to the first batch axis they divide."""
    specs = [tuple(jax.typeof(leaf).sharding.spec)[:batch_ndim] for leaf in leaves]
    typed = next((spec for spec in specs if any(spec)), (None,) * batch_ndim)
    split = [_only(axes, mesh.explicit_axes) for axes in typed]
    for axis in mesh.auto_axes:
        for position, size in enumerate(leaves[0].shape[:batch_ndim]):
            if size % math.prod(mesh.shape[name] for name in (*split[position], axis)) == 0:
                split[position] += (axis,)
                break
    return PartitionSpec(*split)
