"""What follows from a set's divergence alone: its Lagrangian, and the tests of a saddle point."""

from collections.abc import Callable
from functools import partial
from typing import NoReturn, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxgap._ambiguity.tolerances import check_tolerance
from jaxgap._core.numerics import finite
from jaxgap._core.slopes import slope_only
from jaxgap._core.status import Check, Status, raise_on_failure

Result = TypeVar("Result")

_NO_MULTIPLIER = (
    "This set's `maximize` gives no multiplier, so its worst case has a gradient in the loss but "
    "none in the set's own fields. Return `SaddlePoint(distribution, multiplier)`."
)
_KINKED = (
    "The gradient in this set's nominal or parameters does not follow from the multiplier: "
    "`measure` has a kink at the worst distribution, or the multiplier is wrong. Give the set a "
    "`lagrangian` of its own."
)


def held(tree: PyTree) -> PyTree:
    """`stop_gradient`, for trees that also hold functions."""
    arrays, rest = eqx.partition(tree, eqx.is_array)
    return eqx.combine(lax.stop_gradient(arrays), rest)


def with_slopes_of(function: Callable[..., Result], arguments: tuple, value: Result) -> Result:
    """`value`, with the derivatives of `function(*arguments)`, which is traced only for those.

    `function` closes over no array.
    """
    arrays, rest = eqx.partition(arguments, eqx.is_array)

    def run(arrays: tuple) -> Result:
        return function(*eqx.combine(arrays, rest))

    return _deferred(run, arrays, lax.stop_gradient(value))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _deferred(function: Callable[[tuple], Result], arrays: tuple, value: Result) -> Result:
    return value


@_deferred.defjvp
def _deferred_slopes(function: Callable, primals: tuple, tangents: tuple) -> tuple:
    return _deferred(function, *primals), jax.jvp(function, primals[:1], tangents[:1])[1]


def radius_term(multiplier: Array, radius: Array, divergence: Array) -> Float[Array, ""]:
    """`multiplier * (radius - divergence)`, for its slopes. The multiplier may be infinite."""
    infinite = multiplier == jnp.inf
    ordinary = jnp.where(infinite, 0, multiplier) * (radius - divergence)
    moving = 1 + slope_only(jnp.where(infinite, multiplier, 0))
    return ordinary + infinite_slope(infinite, radius, moving)


def infinite_slope(where: Bool[Array, ""], zero: Array, factor: Array | float = 1.0) -> Array:
    """Infinity times `factor * zero`, `where` that holds, as a term for its slopes."""
    # Two huge factors make an infinite slope that a zero cotangent does not turn to NaN.
    huge = jnp.where(where, jnp.finfo(zero.dtype).max, 0)
    return huge * (factor * jnp.where(where, huge * zero, 0))


def sensitivity(divergence: Callable[[Array], Array], q: Array) -> Float[Array, ""]:
    """The most that the divergence changes for each relative change in the masses."""
    return finite(jnp.abs(q * jax.grad(divergence)(lax.stop_gradient(q)))).sum()


def meets_radius(
    excess: Array, scale: Array, multiplier: Array | None, loss_size: Array
) -> Bool[Array, ""]:
    """Whether a divergence is within the radius, and what is left of the radius is worthless.

    `excess` is the divergence less the radius, `scale` its `sensitivity`, and `loss_size` the
    expected absolute loss. The worth of what is left is the gap between the value and the dual.
    """
    tolerance = check_tolerance(excess.dtype)
    inside, spent = excess <= tolerance * scale, -excess <= tolerance * scale
    if multiplier is None:
        return inside
    return inside & (spent | (-excess * multiplier <= tolerance * loss_size))


def is_stationary(
    divergence: Callable[[Array], Array], loss: Array, q: Array, multiplier: Array
) -> Bool[Array, ""]:
    """Whether the loss less the priced slope of the divergence is level wherever `q` has mass."""
    price = jnp.where(q > 0, multiplier * jax.grad(divergence)(q), 0)
    net = loss - price
    uneven = jnp.sum(q * jnp.abs(net - jnp.sum(q * net)))
    size = jnp.sum(q * (jnp.abs(loss) + jnp.abs(price)))
    # The value is flat at its maximum, so slopes agree to only half of its digits.
    return (uneven <= check_tolerance(q.dtype) ** 0.5 * size) & (size < jnp.inf)


@jax.custom_jvp
def no_slope(fields: list[Array]) -> Float[Array, ""]:
    """Zero. Its derivative in `fields`, the first of which sets the dtype, is refused."""
    return jnp.zeros((), fields[0].dtype)


@no_slope.defjvp
def _refuse(*_: tuple) -> NoReturn:
    raise TypeError(_NO_MULTIPLIER)


@jax.custom_jvp
def no_slope_if(kinked: Bool[Array, ""], fields: list[Array]) -> Float[Array, ""]:
    """`no_slope`, refused only where `kinked` turns out to hold."""
    return jnp.zeros((), fields[0].dtype)


@no_slope_if.defjvp
def _refuse_when_run(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    zero = no_slope_if(*primals)
    checked = raise_on_failure(zero + 1, [Check(primals[0], Status.INVALID_INPUT, _KINKED)]) - 1
    return zero, checked * jnp.array([tangent.sum() for tangent in tangents[1]], zero.dtype).sum()
