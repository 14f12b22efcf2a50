"""How much the ambiguity sets allow for rounding."""

import math

import jax.numpy as jnp
from jaxtyping import DTypeLike


def rounding(dtype: DTypeLike) -> float:
    """The share by which each mass of a distribution may be off and still count as the same."""
    return 32 * float(jnp.finfo(dtype).eps)


def check_tolerance(dtype: DTypeLike) -> float:
    """The share by which a solver may miss a constraint: 4e-5 in float32, and 2e-9 in float64."""
    return math.sqrt(jnp.finfo(dtype).eps) / 8
