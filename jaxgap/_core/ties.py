"""The rule that the observation wins ties, which every gap passes through."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, subjaxprs
from jaxtyping import Array, Bool, Float

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.slopes import slope_only

# A cost this many times smaller than the dearest is summed apart from it.
_SENTINEL = 4096


class _Mark(str):
    """The name that a gap carries in a trace. JAX wants a string, but the type is what counts."""


def win_ties(gap: Array, rounding: Array, smooth: bool = False) -> Array:
    """Take the observation as the optimum where the gap is only rounding.

    A smooth gap keeps its derivatives: its curvature at a perfect fit is not zero.
    """
    tied = (jnp.abs(gap) <= rounding) & jnp.isfinite(gap)
    zero = gap - lax.stop_gradient(gap) if smooth else 0
    return checkpoint_name(jnp.where(tied, zero, gap), _Mark("gap"))


def settle(gap: Array, size: Array, smooth: bool = False) -> Array:
    """`win_ties` for a feasible observation: one that beats the solver's answer is the optimum."""
    return win_ties(gap, jnp.maximum(2 * jnp.finfo(gap.dtype).eps * size, -gap), smooth)


def without_sentinels(paid: Float[Array, "2 n"]) -> tuple[Float[Array, "2 n"], Bool[Array, ""]]:
    """What two decisions pay, less any huge terms that cancel exactly; and whether they do."""
    huge = jnp.abs(paid) * _SENTINEL > jnp.abs(paid).max()
    totals = DoubleWord(lax.stop_gradient(jnp.where(huge, paid, 0))).total()
    cancel = (totals.high[0] == totals.high[1]) & (totals.remainder[0] == totals.remainder[1])
    return jnp.where(huge & cancel, slope_only(paid), paid), cancel


def computes_a_gap(function: Callable[[], Array]) -> bool:
    def holds_mark(program: Jaxpr) -> bool:
        marked = any(isinstance(equation.params.get("name"), _Mark) for equation in program.eqns)
        return marked or any(map(holds_mark, subjaxprs(program)))

    return holds_mark(jax.make_jaxpr(function)().jaxpr)
