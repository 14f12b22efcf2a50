"""Conjugate gradients for many right-hand sides at once (Hestenes and Stiefel, 1952).

The library solvers take one, and spend two more products on their start and their check, where
five are often enough.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxgap._core.loops import while_loop
from jaxgap._core.numerics import divide

# No residual is known to fewer roundings than this.
_ROUNDINGS = 8


def conjugate_gradients(
    multiply: Callable[[Float[Array, "n k"]], Float[Array, "n k"]],
    target: Float[Array, "n k"],
    diagonal: Float[Array, "n 1"],
    tolerance: ArrayLike,
    most_steps: int,
) -> tuple[Float[Array, "n k"], Bool[Array, ""]]:
    """The solutions, and whether they reached the relative `tolerance`.

    The system is scaled by about its `diagonal`. Where that is zero, so are the solutions.
    """
    root = jnp.sqrt(diagonal)
    target = divide(target, root)
    sizes = jnp.abs(target).max(axis=0, keepdims=True)
    target = divide(target, sizes)

    def inner(left: Array, right: Array) -> Array:
        return jnp.sum(left * right, axis=0, keepdims=True)

    def step(state: tuple) -> tuple:
        solution, residual, direction, error, count = state
        image = divide(multiply(divide(direction, root)), root)
        length = jnp.where(error > goal, divide(error, inner(direction, image)), 0)
        residual = residual - length * image
        left = inner(residual, residual)
        following = residual + divide(left, error) * direction
        return solution + length * direction, residual, following, left, count + 1

    first = inner(target, target)
    goal = jnp.maximum(tolerance, _ROUNDINGS * jnp.finfo(target.dtype).eps) ** 2 * first
    solution, _, _, error, _ = while_loop(
        lambda state: jnp.any(state[3] > goal) & (state[4] < most_steps),
        step,
        (jnp.zeros_like(target), target, target, first, 0),
    )
    return sizes * divide(solution, root), jnp.all(error <= goal)
