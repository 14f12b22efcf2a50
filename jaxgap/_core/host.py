"""Solvers that run outside JAX."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jaxgap._core.trees import as_data

# How far from a whole number a solver may leave an integer variable.
_WHOLE = 1e-4


def host_solver(
    solve: Callable[..., Any], like: PyTree, *, batched: bool = False, threads: int = 1
) -> Callable[..., PyTree]:
    """Let a NumPy or SciPy solver be an `argmin` or an oracle, under `jit` and `vmap` too.

    The problems of a `vmap`, nested or not, go to the host together in one callback.

    Args:
        solve: A function with no side effects. It gets NumPy arrays, floats in double precision,
            and one problem at a time.
        like: An example of one decision, which gives the shapes and dtypes of what `solve` returns.
        batched: Call `solve` on many problems at once. Every array that it gets and returns then
            has one more leading axis.
        threads: Share the problems among this many threads. That pays if `solve` releases the GIL,
            as HiGHS does, and it must be safe to call from several at once.

    Returns:
        A function of the same arguments that JAX can trace.

    Raises:
        ValueError: If `solve` returns None, or something unlike `like`. JAX wraps the message.

    Examples:
        >>> order = jg.host_solver(np.argsort, like=[0, 1, 2])
        >>> jax.vmap(order)(jnp.array([[3.0, 1.0, 2.0], [1.0, 2.0, 0.0]])).tolist()
        [[1, 2, 0], [2, 0, 1]]
    """
    if not isinstance(threads, Integral) or threads < 1:
        raise ValueError(f"`threads` must be a positive integer, not {threads!r}.")
    result = jax.eval_shape(lambda: as_data("like", like))
    expected, structure = jax.tree.flatten(result)

    @eqx.filter_jit  # Otherwise each eager call would compile its callback anew.
    def call_back(args: tuple) -> PyTree:
        arrays, rest = eqx.partition(args, eqx.is_array)
        leaves, inputs = jax.tree.flatten(arrays)
        ranks = [leaf.ndim for leaf in leaves]

        def call(*given: Any) -> PyTree:
            given = tuple(map(np.asarray, given))
            leading = [x.shape[: x.ndim - rank] for x, rank in zip(given, ranks, strict=True)]
            batch = np.broadcast_shapes(*leading)
            count = math.prod(batch)
            flat = [_along_one_axis(x, batch) for x in given]
            answers = [np.empty((count, *one.shape), one.dtype) for one in expected]

            def answer(place: int | slice) -> None:
                problem = inputs.unflatten(_to_host(x[place]) for x in flat)
                found = structure.flatten_up_to(solve(*eqx.combine(problem, rest)))
                for whole, part in zip(answers, found, strict=True):
                    whole[place] = _conform(whole[place], part)

            size = max(1, -(-count // threads))
            pieces = [slice(start, start + size) for start in range(0, count, size)]
            _run(answer, pieces if batched else range(count), threads)
            return structure.unflatten(x.reshape(batch + x.shape[1:]) for x in answers)

        return jax.pure_callback(call, result, *leaves, vmap_method="expand_dims")

    return lambda *args: call_back(as_data("args", args))


def _along_one_axis(array: np.ndarray, batch: tuple[int, ...]) -> np.ndarray:
    own = array.shape[len(batch) :]
    return np.broadcast_to(array, batch + own).reshape(math.prod(batch), *own)


def _run(job: Callable[[Any], None], places: Sequence[Any], threads: int) -> None:
    if min(threads, len(places)) <= 1:
        for place in places:
            job(place)
        return
    with ThreadPoolExecutor(threads, "jaxgap") as pool:
        list(pool.map(job, places))  # Reading the results raises what a job raised.


def _to_host(array: Any) -> np.ndarray:
    """A copy, since solvers write to their inputs."""
    return np.array(array, dtype=float if array.dtype.kind == "f" else None)


def _conform(expected: np.ndarray, found: Any) -> np.ndarray:
    if found is None:
        raise ValueError("The host solver returned None: is its problem infeasible?")
    found = np.asarray(found)
    if found.shape != expected.shape:
        raise ValueError(
            f"The host solver returned shape {found.shape}, but `like` asks for {expected.shape}."
        )
    if expected.dtype.kind not in "biu" or found.dtype == expected.dtype:
        return found
    if found.dtype.kind == "f":
        # Integer programmes come back as floats such as 0.9999999, which a cast would floor.
        whole = np.rint(found)
        if not (np.abs(found - whole) <= _WHOLE).all():
            raise ValueError("The host solver returned fractions, but `like` holds integers.")
        found = whole
    with np.errstate(invalid="ignore"):
        cast = found.astype(expected.dtype)
    if (lost := cast != found).any():
        raise ValueError(
            f"The host solver returned {found[lost][0]}, which does not fit the {expected.dtype} "
            "of `like`. Integers have 32 bits unless `jax_enable_x64` is set."
        )
    return cast
