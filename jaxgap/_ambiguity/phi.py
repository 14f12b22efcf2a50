"""The ball of any phi-divergence, from phi alone."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from jaxgap._ambiguity.base import as_nominal
from jaxgap._ambiguity.confidence import divergence_radius
from jaxgap._ambiguity.duality import held, with_slopes_of
from jaxgap._ambiguity.extent import Extent
from jaxgap._ambiguity.given_phi import GivenPhi
from jaxgap._ambiguity.phi_motion import follow
from jaxgap._ambiguity.phi_search import search_ratios
from jaxgap._ambiguity.results import Failure, SaddlePoint
from jaxgap._ambiguity.smooth import Audit, Optimum, SmoothSet, Tilt
from jaxgap._ambiguity.tolerances import rounding
from jaxgap._core.inputs import as_floats, is_traced
from jaxgap._core.numerics import finite
from jaxgap._core.status import Status
from jaxgap._core.sweep import sweep
from jaxgap._core.trees import as_callable

# What stops a ratio is looked for this share beyond it.
_BEYOND = 1e-5

_OVERFLOWS = (
    "`phi` or its slope stops being finite at {ratio:.4g}, where the worst case would go further. "
    "If it overflows, write it stably (`logaddexp`, say) or use float64."
)


class PhiAmbiguitySet(SmoothSet):
    r"""The distributions with $\sum_i p_i \phi(q_i / p_i) \le \text{radius}$.

    Mass stays on the nominal's support. The set needs no conjugate, and pays for that in time:
    prefer a named set where there is one.

    Attributes:
        nominal: Weights or counts $p$, of shape `(..., n)`. None is uniform.
        radius: The largest divergence.
        phi: A convex JAX function of one positive number, with $\phi(1) = 0$. It may have kinks and
            straight pieces, and be `inf` away from 1.

    Raises:
        TypeError: If `phi` is not callable.

    Examples:
        >>> hellinger = jg.PhiAmbiguitySet([1, 1, 1, 1], 0.1, phi=lambda t: (jnp.sqrt(t) - 1) ** 2)
        >>> round(float(hellinger.worst_case_expectation([0, 1, 2, 5])), 2)
        3.26
    """

    nominal: Float[Array, "*batch n"] | None
    radius: Float[Array, "*batch"]
    phi: Callable[[Array], Array]

    def __init__(
        self, nominal: ArrayLike | None, radius: ArrayLike, phi: Callable[[Array], Array]
    ) -> None:
        if not callable(phi):
            raise TypeError(f"`phi` must be a function of one number, not {phi!r}.")
        self.nominal, self._labels = as_nominal(nominal)
        self.radius = as_floats("radius", radius)
        self.phi = as_callable("phi", phi, "one number")

    @staticmethod
    def confidence_radius(
        samples: ArrayLike,
        level: ArrayLike = 0.95,
        *,
        phi: Callable[[Array], Array],
        degrees: ArrayLike = 1,
    ) -> Float[Array, "*batch"]:
        r"""As `KLAmbiguitySet.confidence_radius`, times $\phi''(1)$.

        Raises:
            SolveError: If an argument is out of its range, or `phi` is flat or kinked at 1.
        """
        one = as_floats("one", 1.0)
        given = GivenPhi(as_callable("phi", phi, "one number"), one.dtype)
        curvature = jnp.where(given.kinked, jnp.nan, given.curvature(one))
        return divergence_radius(curvature, samples, level, degrees)

    def validate(self) -> list[Failure]:
        return [*super().validate(), *self._given().failures()]

    def maximize(self, p: Array, loss: Array) -> SaddlePoint:
        saddle, phi, info = super().maximize(p, loss), held(self._given()), jnp.finfo(p.dtype)
        # An overflow stops a ratio as a wall would, but leaves no finite slope behind it.
        ratio = lax.stop_gradient(jnp.where(p > 0, saddle.extra, 0).max())
        value, slope = jax.value_and_grad(phi.function)(ratio * (1 + _BEYOND))
        overflows = ~jnp.isfinite(slope) | (finite(phi(ratio)) > info.max / 2)
        q, top = saddle.distribution, jnp.where(p > 0, loss, -jnp.inf).max()
        overflows &= ~jnp.isfinite(value) & jnp.any((q > 0) & (loss < top))
        failure = overflows, Status.INVALID_INPUT, _OVERFLOWS, {"ratio": ratio}
        # Where phi is infinite at zero, no mass may underflow.
        q = jnp.where((phi.at_zero == jnp.inf) & (p > 0) & (q == 0), info.tiny, q)
        return saddle._replace(distribution=q, failures=[failure, *saddle.failures])

    def _given(self) -> GivenPhi:
        return GivenPhi(self.phi, self.radius.dtype)

    def _terms(self, p: Array, ratio: Array) -> Array:
        phi = self._given()
        values = jnp.vectorize(lambda ratio: phi.accurate(phi.off_the_wall(ratio)))(ratio)
        return p * jnp.where(p > 0, values, finite(values))

    def _sensitivity(self, p: Array, ratio: Array) -> Array:
        phi = held(self._given())
        slopes = finite(jnp.abs(jax.vmap(phi.slope)(ratio))) + rounding(p.dtype) * phi.unit
        # A ratio at a kink at 1 has no slope of its own, but may round to either side.
        kink = jnp.where(phi.kinked, phi.unit, 0)
        return self.radius + kink + jnp.sum(p * ratio * slopes)

    def _reaches(self, top_mass: Array, other_mass: Array) -> Bool[Array, ""]:
        """With an infinite radius only a wall is in the way, and not a pole or an overflow."""
        unwalled = ~self._given().has_wall(1 / top_mass)
        unbounded = (self.radius == jnp.finfo(top_mass.dtype).max) & unwalled
        return unbounded | super()._reaches(top_mass, other_mass)

    def _is_pinned(self) -> Bool[Array, ""]:
        """With a kink at 1 the slope in the radius is finite, and a flat phi leaves room."""
        phi = self._given()
        return (self.radius == 0) & ~phi.kinked & (phi.unit > 0)

    def _search(self, p: Array, loss: Array, whole: Extent, known: Array) -> tuple[Tilt, tuple]:
        tilt, *found = search_ratios(self._given(), p, loss, self.radius, whole, known)
        return tilt, tuple(found)

    def _optimum(self, p: Array, loss: Array, tilt: Tilt, found: tuple, known: Array) -> Optimum:
        ratio, priced = found[0], found[1] & ~known
        price = 1 / jnp.where(known, 1, tilt.steepness)
        best = Optimum(ratio, jnp.where(priced, price, 0), tilt.pivot - price * tilt.offset)
        arguments = self._given(), p, loss, self.radius, tilt, ratio, priced, known
        # Tracers that phi closes over would be out of date by the time a derivative is asked for.
        program, *_ = eqx.filter_make_jaxpr(lambda phi, t: phi(t))(self.phi, self.radius)
        if is_traced(program.consts):
            return follow(*arguments)
        return with_slopes_of(follow, arguments, best)

    def _audit(self, p: Array, loss: Array, best: Optimum, whole: Extent, found: tuple) -> Audit:
        def terms(p: Array, loss: Array, ratio: Array, spent: Array) -> tuple[Array, ...]:
            # The slope of the value in the logarithm of a weight.
            worth = p * ratio * (loss - best.level) - best.multiplier * spent
            faint = p == jnp.finfo(p.dtype).tiny
            return spent, jnp.abs(p * ratio * loss), jnp.where(faint, worth, 0)

        return Audit(*sweep("sum sum sum", terms, p, loss, best.ratio, self._terms(p, best.ratio)))
