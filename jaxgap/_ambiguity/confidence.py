"""Radii at which a divergence ball around a sample holds the truth with a given confidence."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import gammaincc
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from jaxgap._core.inputs import as_floats, as_numbers, batch_shape
from jaxgap._core.search import Bracket, End, search
from jaxgap._core.status import Check, Status, raise_on_failure

# No chi-square quantile that a float can ask for exceeds twice its degrees by this much.
_FARTHEST = 4096

_NO_CURVATURE = (
    "A confidence radius needs a `phi` with a positive second derivative at 1, but this one is "
    "flat or kinked there. Use `choose_radius`, or `TotalVariationAmbiguitySet`."
)


def divergence_radius(
    curvature: ArrayLike, samples: ArrayLike, level: ArrayLike, degrees: ArrayLike
) -> Float[Array, "*batch"]:
    """Wilks's theorem, for a phi with this second derivative at 1."""
    samples, risk, degrees, checks = _read(samples, level, degrees)
    curvature = as_floats("phi", curvature)
    curved = (curvature > 0) & (curvature < jnp.inf)
    checks.append(Check(~curved, Status.INVALID_INPUT, _NO_CURVATURE))
    return raise_on_failure(curvature * _chi_square(risk, degrees) / (2 * samples), checks)


def variation_radius(
    samples: ArrayLike, level: ArrayLike, degrees: ArrayLike
) -> Float[Array, "*batch"]:
    """Hoeffding's bound on each event (Weissman et al., 2003). One degree gives the DKW band."""
    samples, risk, degrees, checks = _read(samples, level, degrees)
    log_events = (degrees + 1) * math.log(2) + jnp.log1p(-(2**-degrees))
    return raise_on_failure(jnp.sqrt((log_events - jnp.log(risk)) / (2 * samples)), checks)


def _read(
    samples: ArrayLike, level: ArrayLike, degrees: ArrayLike
) -> tuple[Array, Array, Array, list[Check]]:
    """The level comes back as its complement, which is taken before it is rounded."""
    samples, degrees = as_floats("samples", samples), as_floats("degrees", degrees)
    risk = as_floats("level", 1.0 - as_numbers("level", level))
    batch_shape(samples=(samples, ""), level=(risk, ""), degrees=(degrees, ""))
    rules = {
        "samples": (samples, samples > 0, "a positive count"),
        "level": (1 - risk, (risk > 0) & (risk < 1), "a chance between 0 and 1, such as 0.95"),
        "degrees": (degrees, (degrees >= 1) & (degrees < jnp.inf), "at least 1"),
    }
    checks = [
        Check(~valid, Status.INVALID_INPUT, f"`{name}` is {{x:g}}, but must be {rule}.", {"x": x})
        for name, (x, valid, rule) in rules.items()
    ]
    return samples, risk, degrees, checks


@jax.jit
@jnp.vectorize
def _chi_square(risk: Array, degrees: Array) -> Array:
    """The value that a chi-square variable exceeds with the chance `risk`."""
    zero = jnp.zeros((), jnp.result_type(risk, degrees))

    def excess(point: Array) -> Array:
        return gammaincc(degrees / 2, point / 2) - risk

    def bisect(*_: object) -> Array:
        return search(
            lambda point, _: (End(point), excess(point) > 0),
            lambda _: (zero + jnp.nan, jnp.asarray(False)),
            Bracket(End(zero), End(zero + 2 * degrees + _FARTHEST)),
        ).high.point

    return lax.custom_root(excess, zero, bisect, lambda linear, target: target / linear(zero + 1))
