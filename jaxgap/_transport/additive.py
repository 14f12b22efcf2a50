"""The part of a table that has the form u_i + v_j, by least squares weighted with a plan.

This one linear system is the Newton step of entropic transport, the derivative of its plan, and
what a feature loses before it can be identified.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_factor, cho_solve
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, ArrayLike, Float

from jaxgap._transport.costs import product

# Up to this many unknowns a factorisation is as quick as a few conjugate-gradient steps.
_ALWAYS_FACTORISE = 160


def divide(top: Array, bottom: Array) -> Array:
    """`top / bottom`, and zero where `bottom` is, with a finite gradient."""
    return jnp.where(bottom != 0, top / jnp.where(bottom != 0, bottom, 1), 0)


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
    rest = column_sums - product(plan.T, row_means)
    # It sums to zero but for rounding, which the singular system would magnify.
    rest = rest - column_mass * divide(rest.sum(axis=0, keepdims=True), column_mass.sum())
    shares = divide(plan, row_mass)
    damping = damping + 2 * jnp.finfo(plan.dtype).eps

    def factorised() -> Array:
        return _solve_by_factorising(plan, shares, rest, damping)

    unknowns, tables = rest.shape
    # Iterating gives up once it has cost about as much as factorising would.
    budget = unknowns // (4 + 2 * tables)
    if unknowns <= _ALWAYS_FACTORISE or budget < 20:
        v = factorised()
    else:
        guess, solved = _solve_by_iterating(plan, shares, rest, damping, tolerance, budget)
        v = lax.cond(solved, lambda: guess, factorised)
    return row_means - product(shares, v), v


def remove_margins(
    table: Float[Array, "n m k"], plan: Float[Array, "n m"]
) -> Float[Array, "n m k"]:
    """A finite table less its best u_i + v_j."""

    def subtract(_: int, table: Array) -> Array:
        weighted = plan[:, :, None] * table
        u, v = additive_part(plan, weighted.sum(axis=1), weighted.sum(axis=0))
        return table - u[:, None] - v[None]

    # The second pass takes out the rounding error of the first, which grows with the part removed.
    return lax.fori_loop(0, 2, subtract, table)


def _solve_by_factorising(plan: Array, shares: Array, rest: Array, damping: ArrayLike) -> Array:
    """With u eliminated, the matrix is the Laplacian of a graph that links the columns."""
    diagonal = jnp.eye(plan.shape[1], dtype=bool)
    links = jnp.where(diagonal, 0, product(plan.T, shares))
    mass = plan.sum(axis=0)
    # Summing the links, rather than subtracting from the mass, is exact for a near-permutation.
    degree = links.sum(axis=1) * (1 + 8 * jnp.finfo(plan.dtype).eps) + damping * mass
    degree = jnp.where(degree > 0, degree, 1)
    return cho_solve(cho_factor(jnp.where(diagonal, degree[:, None], -links), lower=True), rest)


def _solve_by_iterating(
    plan: Array, shares: Array, rest: Array, damping: ArrayLike, tolerance: ArrayLike, budget: int
) -> tuple[Array, Array]:
    """Conjugate gradients on the same Laplacian, scaled by the masses, and whether they ended."""
    root = jnp.sqrt(plan.sum(axis=0))
    rounding = 8 * jnp.finfo(plan.dtype).eps
    tolerance = jnp.maximum(tolerance, rounding)

    def laplacian(v: Array) -> Array:
        return (1 + damping) * v - divide(product(product(shares, divide(v, root)), plan), root)

    def solve(target: Array) -> tuple[Array, Array]:
        target = divide(target, root)
        size = jnp.abs(target).max()
        target = divide(target, size)
        v, _ = cg(laplacian, target, 0 * target, tol=tolerance, maxiter=budget)  # pyright: ignore[reportArgumentType]
        allowance = 2 * tolerance * jnp.linalg.norm(target) + rounding * jnp.linalg.norm(v)
        return size * divide(v, root), jnp.linalg.norm(laplacian(v) - target) <= allowance

    v, solved = jax.vmap(solve, in_axes=1, out_axes=(1, 0))(rest)
    return v, solved.all()
