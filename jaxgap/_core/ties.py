"""The rule that the observation wins ties, which every gap passes through."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, subjaxprs
from jaxtyping import Array


class _Mark(str):
    """The name that a gap carries in a trace. JAX wants a string, but the type is what counts."""


def win_ties(gap: Array, rounding: Array, smooth: bool = False) -> Array:
    """Take the observation as the optimum where the gap is only rounding.

    A smooth gap keeps its derivatives: its curvature at a perfect fit is not zero.
    """
    tied = (jnp.abs(gap) <= rounding) & jnp.isfinite(gap)
    zero = gap - lax.stop_gradient(gap) if smooth else 0
    return checkpoint_name(jnp.where(tied, zero, gap), _Mark("gap"))


def computes_a_gap(function: Callable[[], Array]) -> bool:
    def holds_mark(program: Jaxpr) -> bool:
        marked = any(isinstance(equation.params.get("name"), _Mark) for equation in program.eqns)
        return marked or any(map(holds_mark, subjaxprs(program)))

    return holds_mark(jax.make_jaxpr(function)().jaxpr)
