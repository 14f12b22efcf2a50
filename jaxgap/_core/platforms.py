"""Code that differs between a CPU and an accelerator, chosen when a program is compiled."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
from jax import lax
from jax.experimental import compute_on
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import batching, mlir

from jaxgap._core.loops import vary, varying_axes

Result = TypeVar("Result")

_USUAL_MEMORY = 12 * 2**30

# A call that is traced only if it is lowered.
_deferred = Primitive("deferred")
_deferred.multiple_results = True
_deferred.def_abstract_eval(lambda *_, function, types: types)
mlir.register_lowering(_deferred, mlir.lower_fun(lambda *flat, function, types: function(*flat)))


def _batch_deferred(flat: list, axes: list, function: Callable, types: tuple) -> tuple[list, list]:
    size = next(x.shape[axis] for x, axis in zip(flat, axes, strict=True) if axis is not None)
    types = tuple(unmapped_aval(size, 0, one) for one in types)
    found = _deferred.bind(*flat, function=jax.vmap(function, tuple(axes)), types=types)
    return found, [0] * len(found)


batching.primitive_batchers[_deferred] = _batch_deferred


def by_platform(
    on_cpu: Callable[..., Result], elsewhere: Callable[..., Result], *args: Any
) -> Result:
    """Call the function that suits the device which the computation is compiled for.

    Neither may close over a traced value. Tracing a solver is a third of a first call, so a machine
    with no accelerator traces `elsewhere` only when it exports a program for one.
    """
    axes = varying_axes(args)

    def typed(function: Callable[..., Result], *args: Any) -> Result:
        # A kernel's outputs do not say that they differ between devices.
        return jax.tree.map(partial(vary, axes=axes), function(*args))

    on_cpu, elsewhere = jax.jit(partial(typed, on_cpu), inline=True), partial(typed, elsewhere)
    if jax.default_backend() == "cpu":
        elsewhere = partial(_defer, elsewhere, on_cpu)
    return lax.platform_dependent(*args, cpu=on_cpu, default=elsewhere)


def _defer(function: Callable[..., Result], twin: Any, *args: Any) -> Result:
    """`function(*args)`, whose result has the types of the jitted `twin`'s."""
    flat, inputs = jax.tree.flatten(args)
    traced = twin.trace(*args)

    def flat_function(*flat: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(function(*inputs.unflatten(flat)))

    found = _deferred.bind(*flat, function=flat_function, types=tuple(traced.jaxpr.out_avals))
    return jax.tree.structure(traced.out_info).unflatten(found)


def on_host(function: Callable[..., Result], *args: Any) -> Result:
    """`function(*args)` on the CPU, as one step of an accelerator's program.

    Unlike a callback it needs no Python, and can be exported. `by_platform` inside it still
    answers for the accelerator.
    """
    offload: Any = getattr(compute_on, "compute_on2", compute_on.compute_on)  # renamed after 0.10
    space = jax.memory.Space.Device
    return offload(function, compute_type="device_host", out_memory_spaces=space)(*args)


def device_memory() -> int:
    """The bytes that JAX may use on one device."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", _USUAL_MEMORY)


def has_float64() -> bool:
    return jax.default_backend() != "tpu"
