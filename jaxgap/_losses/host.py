"""Solvers that run outside JAX."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jaxgap._core.trees import as_data


def host_solver(solve: Callable[..., Any], like: PyTree) -> Callable[..., PyTree]:
    """Let a NumPy or SciPy solver be an `argmin`, under `jit` and `vmap` too.

    Args:
        solve: A function with no side effects. It gets NumPy arrays, floats in double precision,
            and one problem at a time.
        like: An example of a decision, which gives the shapes and dtypes of what `solve` returns.

    Returns:
        A function of the same arguments that JAX can trace.

    Examples:
        >>> order = jg.host_solver(np.argsort, like=[0, 1, 2])
        >>> jax.vmap(order)(jnp.array([[3.0, 1.0, 2.0], [1.0, 2.0, 0.0]])).tolist()
        [[1, 2, 0], [2, 0, 1]]
    """
    result = jax.eval_shape(lambda: as_data("like", like))

    def conform(expected: jax.ShapeDtypeStruct, found: Any) -> np.ndarray:
        if found is None:
            raise ValueError("The host solver returned None: is its problem infeasible?")
        found = np.asarray(found)
        if found.shape != expected.shape:
            raise ValueError(
                f"The host solver returned shape {found.shape}, but `like` has {expected.shape}."
            )
        if found.dtype.kind == "f" and expected.dtype.kind in "biu":
            # Integer programmes come back as floats such as 0.9999999, which a cast would floor.
            whole = np.rint(found)
            if not np.allclose(found, whole, rtol=0, atol=1e-4):
                raise ValueError("The host solver returned fractions, but `like` holds integers.")
            found = whole
        return found.astype(expected.dtype)

    @eqx.filter_jit  # Otherwise each eager call would compile its callback anew.
    def call_back(args: tuple) -> PyTree:
        arrays, rest = eqx.partition(args, eqx.is_array)

        def call(arrays: tuple) -> PyTree:
            found = solve(*eqx.combine(jax.tree.map(_to_host, arrays), rest))
            return jax.tree.map(conform, result, found)

        return jax.pure_callback(call, result, arrays, vmap_method="sequential")

    return lambda *args: call_back(as_data("args", args))


def _to_host(array: Any) -> np.ndarray:
    """A copy, since solvers write to their inputs."""
    return np.array(array, dtype=float if array.dtype.kind == "f" else None)
