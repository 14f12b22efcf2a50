"""Pytrees as users write them: dictionaries, modules, lists of numbers and plain floats."""

import copy
from collections.abc import Callable
from numbers import Real
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from equinox.internal import nondifferentiable
from jaxtyping import PyTree

from jaxgap._core.inputs import as_floats, as_numbers, is_traced

Result = TypeVar("Result")
Module = TypeVar("Module", bound=eqx.Module)


def as_parameters(params: Any) -> PyTree:
    """Every number outside a module becomes a float array. Modules stay as they were built."""

    def convert(leaf: Any) -> Any:
        return as_floats("params", leaf) if is_table(leaf) or isinstance(leaf, Real) else leaf

    return jax.tree.map(convert, params, is_leaf=_is_whole)


def as_data(name: str, data: Any) -> PyTree:
    """Lists, tables and floats become arrays in their own dtype. Python integers stay static."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) or not (is_table(leaf) or isinstance(leaf, float)):
            return leaf
        return jnp.asarray(as_numbers(name, leaf))

    return jax.tree.map(convert, data, is_leaf=_is_whole)


def as_callable(name: str, function: Any, arguments: str) -> Callable:
    """A callable that `jax.jit` and `jax.grad` take as an argument, as a bare function is not."""
    if not callable(function) or isinstance(function, type):
        raise TypeError(
            f"`{name}` must be callable on {arguments}, but it is a {type(function).__name__}."
        )
    return jax.tree_util.Partial(function) if jax.tree_util.all_leaves([function]) else function


def replace(module: Module, **fields: Any) -> Module:
    """A copy with other values in these fields, static ones too. It does not run `__init__`."""
    changed = copy.copy(module)
    for name, value in fields.items():
        object.__setattr__(changed, name, value)
    return changed


def quick_jit(function: Callable[..., Result]) -> Callable[..., Result]:
    """`eqx.filter_jit` for a function that returns arrays, by the quicker `jax.jit` if it can."""
    plain, filtered = jax.jit(function), eqx.filter_jit(function)

    def call(*args: Any) -> Result:
        return (plain if all(map(eqx.is_array, jax.tree.leaves(args))) else filtered)(*args)

    return call


def refuse_derivatives(tree: PyTree, message: str) -> PyTree:
    """`tree`, raising if it is differentiated: what came out of a solver's loop would be wrong."""
    return nondifferentiable(tree, msg=message) if is_traced(tree) else tree


def _is_whole(node: Any) -> bool:
    return isinstance(node, eqx.Module) or is_table(node)


def is_table(node: Any) -> bool:
    if isinstance(node, list):
        return bool(node) and all(
            isinstance(item, Real) or (isinstance(item, list) and is_table(item)) for item in node
        )
    return hasattr(node, "__array__")
