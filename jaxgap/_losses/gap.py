"""Optimal values and gap losses for a forward problem of the caller's own."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxgap._core.envelope import Motion, envelope
from jaxgap._core.inputs import as_floats
from jaxgap._core.status import Check, Status, raise_on_failure
from jaxgap._core.ties import win_ties
from jaxgap._core.trees import as_data, as_parameters

_NOT_FINITE = (
    "The gap is {gap}: the objective must be finite at the observation and at the optimum. Look "
    "for NaN in the parameters and data, or an unbounded forward problem."
)
_NEGATIVE = (
    "The gap is {gap:.3g}: the observation beats the optimum. Either it is infeasible, or `argmin` "
    "is inexact or minimises something other than `objective`."
)


def make_optimal_value(
    objective: Callable[..., Any], argmin: Callable[..., Any], *, motion: Motion = "unknown"
) -> Callable[..., Float[Array, ""]]:
    r"""Make $V(\theta) = \min_z F_\theta(z)$ differentiable without differentiating the solver.

    The gradient is that of $F_\theta(z)$ with $z$ held at the optimum, so the feasible set must not
    depend on what is differentiated. Arrays in `args` or in a closure get their gradient too.

    Args:
        objective: `objective(params, z, *args)`, a scalar.
        argmin: `argmin(params, *args)`, an exact minimiser `z`: any pytree of arrays. Wrap a solver
            that is not written in JAX with `host_solver`.
        motion: How the optimum moves with the parameters, which only second derivatives need.
            `"constant"` suits a finite set or a polytope, and `"differentiable"` an `argmin` that
            JAX can differentiate. With `"unknown"` a second derivative raises.

    Returns:
        The function `value(params, *args)`.

    Examples:
        >>> cheapest = jg.make_optimal_value(lambda prices, z: prices[z], jnp.argmin)
        >>> jax.grad(cheapest)(jnp.array([3.0, 1.0, 2.0])).tolist()
        [0.0, 1.0, 0.0]
    """

    @eqx.filter_jit
    def core(params: PyTree, args: tuple) -> Array:
        return envelope(
            lambda z: _scalar("objective", objective(params, z, *args)),
            lambda: _solve(argmin, params, *args),
            motion,
        )[0]

    def value(params: PyTree, *args: Any) -> Float[Array, ""]:
        return core(as_parameters(params), as_data("args", args))

    return value


def make_gap_loss(
    objective: Callable[..., Any],
    argmin: Callable[..., Any],
    *,
    margin: Callable[..., Any] | None = None,
    motion: Motion = "unknown",
    throw: bool = True,
) -> Callable[..., Float[Array, ""]]:
    r"""Make the gap loss $F_\theta(\hat z) - \min_z F_\theta(z)$ of an observed decision $\hat z$.

    It is zero when the observation is optimal, and convex in $\theta$ when $F$ is affine in
    $\theta$, however hard the forward problem. An observation that is optimal to within rounding
    gives a gap and a gradient of exactly zero.

    Args:
        objective: `objective(params, z, *args)`, a scalar.
        argmin: `argmin(params, *args)`, an exact minimiser, as in `make_optimal_value`.
        margin: `margin(z, observed, *args)`, by how much the observation should beat `z`; zero at
            the observation. The gap is then to the least `objective - margin`, and `argmin` is
            called as `argmin(params, observed, *args)` to find that.
        motion: As in `make_optimal_value`.
        throw: Raise when the gap is not finite or clearly negative. Otherwise it is returned as is.

    Returns:
        The function `gap(params, observed, *args)` for one observation; `vmap` it over many.

    Examples:
        >>> gap = jg.make_gap_loss(lambda prices, z: prices[z], jnp.argmin)
        >>> value, gradient = jax.value_and_grad(gap)(jnp.array([3.0, 1.0, 2.0]), 0)
        >>> float(value), gradient.tolist()
        (2.0, [1.0, -1.0, 0.0])
    """

    @eqx.filter_jit
    def core(params: PyTree, observed: PyTree, args: tuple) -> tuple[Array, list[Check]]:
        def cost_of(params: PyTree, z: PyTree) -> Array:
            cost = _scalar("objective", objective(params, z, *args))
            return cost if margin is None else cost - _scalar("margin", margin(z, observed, *args))

        def solve() -> PyTree:
            z = _solve(argmin, params, *(args if margin is None else (observed, *args)))
            _check_same_shapes(observed, z)
            return z

        least, optimum = envelope(lambda z: cost_of(params, z), solve, motion)
        gap = cost_of(params, observed) - least
        size = _size_of_terms(cost_of, params, optimum)
        eps = jnp.finfo(gap.dtype).eps
        details = {"gap": gap}
        checks = [
            Check(~jnp.isfinite(gap), Status.INVALID_INPUT, _NOT_FINITE, details),
            Check(gap < -jnp.sqrt(eps) * size, Status.INFEASIBLE, _NEGATIVE, details),
        ]
        return win_ties(gap, 4 * eps * size, smooth=motion == "differentiable"), checks

    def gap(params: PyTree, observed: PyTree, *args: Any) -> Float[Array, ""]:
        # An observed index is data, so a new one must not compile anew.
        observed = jnp.asarray(observed) if isinstance(observed, int) else observed
        inputs = as_parameters(params), as_data("observed", observed), as_data("args", args)
        value, checks = core(*inputs)
        return raise_on_failure(value, checks) if throw else value

    return gap


def _size_of_terms(cost_of: Callable[..., Array], params: PyTree, z: PyTree) -> Array:
    """The scale of the objective's rounding error, which may far exceed its value."""
    learned, rest = eqx.partition(params, eqx.is_inexact_array)
    learned, z = lax.stop_gradient((learned, z))
    value, slopes = jax.value_and_grad(lambda p: cost_of(eqx.combine(p, rest), z))(learned)
    terms = jax.tree.map(lambda p, slope: jnp.abs(p * slope), learned, slopes)
    sizes = [jnp.sum(term, where=jnp.isfinite(term)) for term in jax.tree.leaves(terms)]
    return lax.stop_gradient(jnp.maximum(jnp.abs(value), sum(sizes)))


def _solve(argmin: Callable[..., Any], *inputs: Any) -> PyTree:
    try:
        return jax.tree.map(jnp.asarray, argmin(*inputs))
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError("`argmin` calls NumPy or SciPy: wrap it in `host_solver`.") from error


def _scalar(name: str, value: Any) -> Float[Array, ""]:
    value = as_floats(name, value)
    if value.shape != ():
        raise ValueError(
            f"`{name}` must return a scalar, not shape {value.shape}. For many observations, "
            "`jax.vmap` the function that you made."
        )
    return value


def _check_same_shapes(observed: PyTree, optimum: PyTree) -> None:
    seen, found = ([jnp.shape(leaf) for leaf in jax.tree.leaves(z)] for z in (observed, optimum))
    if seen != found:
        raise ValueError(
            f"`observed` has shapes {seen}, but `argmin` returns {found}. For many observations, "
            "`jax.vmap` the gap."
        )
