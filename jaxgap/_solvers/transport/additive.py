"""The part of a table that has the form u_i + v_j, by least squares weighted with a plan.

This one linear system is the Newton step of entropic transport, the derivative of its plan, and
what a feature loses before it can be identified.
"""

import jax.numpy as jnp
from jax.scipy.linalg import cho_factor, cho_solve
from jaxtyping import Array, ArrayLike, Float

from jaxgap._core.conjugate_gradients import conjugate_gradients
from jaxgap._core.loops import cond
from jaxgap._core.numerics import divide, product

# Up to this many unknowns a factorisation is as quick as a few conjugate-gradient steps.
_ALWAYS_FACTORISE = 160


def down(weights: Float[Array, "n *k"], table: Float[Array, "n m"]) -> Float[Array, "m *k"]:
    """`table.T @ weights`, without moving the table."""
    return product(weights.T, table).T


def additive_part(
    plan: Float[Array, "n m"],
    row_sums: Float[Array, "n k"],
    column_sums: Float[Array, "m k"],
    damping: ArrayLike = 0.0,
    tolerance: ArrayLike = 0.0,
) -> tuple[Float[Array, "n k"], Float[Array, "m k"]]:
    """The u and v for which `plan * (u_i + v_j)` has these row and column sums, for k tables.

    Rows and columns without mass get zero. `damping` shrinks the answer, and `tolerance` lets a
    large system be solved roughly.
    """
    if plan.shape[1] > plan.shape[0]:
        v, u = additive_part(plan.T, column_sums, row_sums, damping, tolerance)
        return u, v
    row_mass, column_mass = plan.sum(axis=1, keepdims=True), plan.sum(axis=0)[:, None]
    row_means = divide(row_sums, row_mass)
    rest = column_sums - down(row_means, plan)
    # It sums to zero but for rounding, which the singular system would magnify.
    rest = rest - column_mass * divide(rest.sum(axis=0, keepdims=True), column_mass.sum())
    damping = damping + 2 * jnp.finfo(plan.dtype).eps

    def factorised() -> Array:
        return _solve_by_factorising(plan, row_mass, column_mass, rest, damping)

    def laplacian(v: Array) -> Array:
        return column_mass * (1 + damping) * v - down(divide(product(plan, v), row_mass), plan)

    unknowns, tables = rest.shape
    # Iterating gives up once it has cost about as much as factorising would.
    budget = unknowns // (8 + tables)
    if unknowns <= _ALWAYS_FACTORISE or budget < 6:
        v = factorised()
    else:
        guess, solved = conjugate_gradients(laplacian, rest, column_mass, tolerance, budget)
        v = cond(solved, lambda: guess, factorised)
    return row_means - divide(product(plan, v), row_mass), v


def _solve_by_factorising(
    plan: Array, row_mass: Array, column_mass: Array, rest: Array, damping: ArrayLike
) -> Array:
    """With u eliminated, the matrix is the Laplacian of a graph that links the columns."""
    diagonal = jnp.eye(plan.shape[1], dtype=bool)
    links = jnp.where(diagonal, 0, product(plan.T, divide(plan, row_mass)))
    # Summing the links, rather than subtracting from the mass, is exact for a near-permutation.
    degree = links.sum(axis=1, keepdims=True) * (1 + 8 * jnp.finfo(plan.dtype).eps)
    degree = jnp.where(column_mass > 0, degree + damping * column_mass, 1)
    return cho_solve(cho_factor(jnp.where(diagonal, degree, -links), lower=True), rest)
