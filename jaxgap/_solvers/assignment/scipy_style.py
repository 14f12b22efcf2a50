"""`linear_sum_assignment`: `assign` as SciPy's users call it."""

import math
from types import ModuleType
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from jaxgap._core.inputs import as_numbers, is_traced
from jaxgap._core.sparse import is_sparse
from jaxgap._solvers.assignment.assign import assign
from jaxgap._solvers.assignment.host import match_on_host, suits_host
from jaxgap._solvers.assignment.result import raise_failures


def linear_sum_assignment(
    cost_matrix: Any, maximize: bool = False, *, throw: bool = True
) -> tuple[Any, Any]:
    """The rows and columns of a best matching, in row order, as SciPy's function gives them.

    It also takes leading batch axes, and works under `jit` and `vmap`.

    Args:
        cost_matrix: As `cost` in [`assign`][jaxgap.assign], or a list of matrices of any shapes.
        maximize: Seek the greatest total instead.
        throw: If false, the rows and columns of a failed problem are all -1.

    Returns:
        JAX arrays for a JAX array, and otherwise NumPy's. Matrices that are sparse or differ in
        shape get a list of rows and a list of columns.

    Raises:
        SolveError: If a cost is NaN, or no matching exists. As in SciPy, that is a `ValueError`.

    Examples:
        >>> rows, columns = jg.linear_sum_assignment([[9, 9], [1, 5], [6, 2]])
        >>> rows.tolist(), columns.tolist()
        ([1, 2], [0, 1])
        >>> jg.linear_sum_assignment([np.eye(2), np.ones((1, 1))])[1]
        [array([1, 0]), array([0])]
    """
    if is_sparse(cost_matrix):
        return _solve_sparse(cost_matrix, maximize, throw)
    if isinstance(cost_matrix, list | tuple) and any(map(is_sparse, cost_matrix)):
        pairs = [linear_sum_assignment(cost, maximize, throw=throw) for cost in cost_matrix]
    elif _is_ragged(cost_matrix):
        costs = [as_numbers("cost_matrix", cost) for cost in cost_matrix]
        pairs = _solve_each(costs, maximize, throw)
    else:
        return _solve_each([as_numbers("cost_matrix", cost_matrix)], maximize, throw)[0]
    return [rows for rows, _ in pairs], [columns for _, columns in pairs]


def _is_ragged(costs: Any) -> bool:
    if not isinstance(costs, list | tuple) or not costs or np.ndim(costs[0]) != 2:
        return False
    shapes = set(map(np.shape, costs))
    return len(shapes) > 1 and all(len(shape) == 2 for shape in shapes)


def _solve_each(costs: list, maximize: bool, throw: bool) -> list[tuple[Any, Any]]:
    """One array of any rank, or several matrices."""
    if not all(map(suits_host, costs)):
        return [_solve_on_device(cost, maximize, throw) for cost in costs]
    batches = [cost.reshape(math.prod(cost.shape[:-2]), *cost.shape[-2:]) for cost in costs]
    answers = match_on_host(batches, maximize)
    if throw and any(np.count_nonzero(found.status) for found in answers):
        statuses = np.concatenate([found.status for found in answers])
        raise_failures(statuses.reshape(costs[0].shape[:-2] or -1), maximize)
    return [
        _matched_pairs(
            np, found.columns.astype(np.intp).reshape(cost.shape[:-1]), min(cost.shape[-2:])
        )
        for cost, found in zip(costs, answers, strict=True)
    ]


def _solve_on_device(cost: Any, maximize: bool, throw: bool) -> tuple[Any, Any]:
    if isinstance(cost, jax.Array):
        return _jitted_pairs(jnp, assign(cost, maximize, throw=throw).columns, min(cost.shape[-2:]))
    with jax.core.eval_context():
        columns = np.array(assign(cost, maximize, throw=throw).columns, np.intp)
    return _matched_pairs(np, columns, min(cost.shape[-2:]))


def _solve_sparse(cost: Any, maximize: bool, throw: bool) -> tuple[Any, Any]:
    found = assign(cost, maximize, throw=throw)
    count = min(found.columns.shape[-1], found.column_duals.shape[-1])
    if is_traced(found) or any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(cost)):
        return _jitted_pairs(jnp, found.columns, count)
    return _matched_pairs(np, np.array(found.columns, np.intp), count)


def _matched_pairs(numpy: ModuleType, columns: Any, count: int) -> tuple[Any, Any]:
    if count == columns.shape[-1]:
        rows = numpy.arange(count, dtype=columns.dtype)[(None,) * (columns.ndim - 1)]
    else:
        rows = numpy.argsort(columns < 0, stable=True)[..., :count].astype(columns.dtype)
        columns = numpy.take_along_axis(columns, rows, -1)
    return numpy.where(columns < 0, -1, rows), columns


_jitted_pairs = jax.jit(_matched_pairs, static_argnums=(0, 2))
