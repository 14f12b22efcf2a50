"""The envelope rule: the one `custom_vjp` under every optimal value in the library."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeVar, get_args

import equinox as eqx
import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array

Optimum = TypeVar("Optimum")

# How the optimum moves with the parameters: not at all (locally), as the solver's own derivative
# says, or nobody knows.
Motion = Literal["constant", "differentiable", "unknown"]


def envelope(
    lagrangian: Callable[[Optimum], Array], solve: Callable[[], Optimum], motion: Motion
) -> tuple[Array, Optimum]:
    """`lagrangian(optimum)` and `optimum = solve()`. Both close over their parameters.

    The value's gradient holds the optimum still, so the optimum must be a stationary point of the
    Lagrangian (or locally constant). Second derivatives, and derivatives of the returned optimum,
    follow `motion`. The optimum is any pytree of arrays, and may carry duals and checks.
    """
    if motion not in get_args(Motion):
        raise ValueError(f"`motion` must be one of {get_args(Motion)}, not {motion!r}.")
    solve = eqx.filter_closure_convert(solve)
    lagrangian = eqx.filter_closure_convert(lagrangian, jax.eval_shape(solve))
    inputs, solver = eqx.partition(solve, eqx.is_array)
    params, rest = eqx.partition(lagrangian, eqx.is_array)
    return _value(
        lambda params, optimum: eqx.combine(params, rest)(optimum),
        partial(_optimum, solver, motion),
        params,
        inputs,
    )


def _optimum(solver: Any, motion: Motion, inputs: Any) -> Any:
    def run(inputs: Any) -> Any:
        return eqx.combine(inputs, solver)()

    if motion == "constant":
        return run(lax.stop_gradient(inputs))
    # Without `checkpoint`, jax 0.10 silently gives a wrong Hessian inside a scan.
    return jax.checkpoint(partial(_refuse_derivative, run) if motion == "unknown" else run)(inputs)  # pyright: ignore[reportPrivateImportUsage]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _refuse_derivative(run: Callable, inputs: Any) -> Any:
    return run(inputs)


@_refuse_derivative.defjvp
def _refusal(*_: Any) -> Any:
    raise TypeError(
        "This derivative depends on how the optimum moves with the parameters, which is not known "
        "here; only the first derivative of the value does not. For an `argmin` of your own, pass "
        "motion='constant' (a finite set or a polytope) or motion='differentiable'."
    )


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _value(lagrangian: Callable, solve: Callable, params: Any, inputs: Any) -> tuple[Array, Any]:
    optimum = solve(inputs)
    return lagrangian(params, optimum), optimum


def _forward(lagrangian: Callable, solve: Callable, params: Any, inputs: Any) -> Any:
    params, inputs = custom_vjp_primal_tree_values((params, inputs))
    optimum = solve(inputs)
    value, pullback = jax.vjp(lambda params: lagrangian(params, optimum), params)
    return (value, optimum), (pullback, inputs)


def _backward(_: Callable, solve: Callable, residuals: Any, cotangents: Any) -> Any:
    """The envelope theorem: the value's cotangent never passes through the solver."""
    (pullback, inputs), (of_value, of_optimum) = residuals, cotangents
    of_params = None if isinstance(of_value, SymbolicZero) else pullback(of_value)[0]
    # Only a caller who differentiates the optimum itself pays for the solver's derivative.
    used = jax.tree.map(lambda leaf: not isinstance(leaf, SymbolicZero), of_optimum)
    if not any(jax.tree.leaves(used)):
        return of_params, None
    _, through_solver = jax.vjp(lambda inputs: eqx.filter(solve(inputs), used), inputs)
    return of_params, *through_solver(eqx.filter(of_optimum, used))


_value.defvjp(_forward, _backward, symbolic_zeros=True)
