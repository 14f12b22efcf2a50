"""Pytrees as users write them: dictionaries, modules, lists of numbers and plain floats."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from equinox.internal import nondifferentiable
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, PyTree

from jaxgap._inputs import as_floats, as_numbers


def as_parameters(params: Any) -> PyTree:
    """Every number outside a module becomes a float array. Modules stay as they were built."""

    def convert(leaf: Any) -> Any:
        return as_floats("params", leaf) if _is_table(leaf) or isinstance(leaf, Real) else leaf

    return jax.tree.map(convert, params, is_leaf=_is_whole)


def as_data(name: str, data: Any) -> PyTree:
    """Lists, tables and floats become arrays in their own dtype. Python integers stay static."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) or not (_is_table(leaf) or isinstance(leaf, float)):
            return leaf
        return jnp.asarray(as_numbers(name, leaf))

    return jax.tree.map(convert, data, is_leaf=_is_whole)


def over_axes(function: Callable, batch_ndim: int) -> Callable:
    """`function`, mapped over that many leading axes."""
    for _ in range(batch_ndim):
        function = jax.vmap(function)
    return function


def select(condition: Bool[Array, ""], chosen: PyTree, otherwise: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def norm(tree: PyTree) -> Float[Array, ""]:
    return jnp.sqrt(jnp.asarray(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(tree))))


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def refuse_derivatives(tree: PyTree, message: str) -> PyTree:
    """`tree`, raising if it is differentiated: what came out of a solver's loop would be wrong."""
    return nondifferentiable(tree, msg=message) if is_traced(tree) else tree


def _is_whole(node: Any) -> bool:
    return isinstance(node, eqx.Module) or _is_table(node)


def _is_table(node: Any) -> bool:
    if isinstance(node, list):
        return bool(node) and all(
            isinstance(item, Real) or (isinstance(item, list) and _is_table(item)) for item in node
        )
    return hasattr(node, "__array__")
