"""The total-variation ball."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from jaxgap._ambiguity.base import AmbiguitySet, Measurement, as_nominal
from jaxgap._ambiguity.confidence import variation_radius
from jaxgap._ambiguity.extent import extent
from jaxgap._ambiguity.quantile import split
from jaxgap._ambiguity.results import SaddlePoint
from jaxgap._core.inputs import as_floats
from jaxgap._core.slopes import slope_only


class TotalVariationAmbiguitySet(AmbiguitySet):
    r"""The distributions with $\frac12 \sum_i |q_i - p_i| \le \text{radius}$.

    The worst case moves that much mass from the lowest losses to the highest, even if the nominal
    has none there.

    Attributes:
        nominal: Weights or counts $p$, of shape `(..., n)`. None is uniform.
        radius: The mass that may move.

    Examples:
        >>> ball = jg.TotalVariationAmbiguitySet([1, 1, 0], radius=0.25)
        >>> ball.worst_case([0, 1, 4]).distribution.tolist()
        [0.25, 0.5, 0.25]
    """

    nominal: Float[Array, "*batch n"] | None
    radius: Float[Array, "*batch"]

    motion: ClassVar = "differentiable"

    def __init__(self, nominal: ArrayLike | None, radius: ArrayLike) -> None:
        self.nominal, self._labels = as_nominal(nominal)
        self.radius = as_floats("radius", radius)

    @staticmethod
    def confidence_radius(
        samples: ArrayLike, level: ArrayLike = 0.95, *, degrees: ArrayLike = 1
    ) -> Float[Array, "*batch"]:
        """As `KLAmbiguitySet.confidence_radius`, but a bound that holds for any number of samples.

        The support must include the least and greatest possible loss, with a weight of zero if
        they were not seen. The coverage is then at least `level`, and usually far more.

        Raises:
            SolveError: If an argument is out of its range.
        """
        return variation_radius(samples, level, degrees)

    def maximize(self, p: Array, loss: Array) -> SaddlePoint:
        radius = jnp.where(self.radius < 1, self.radius, 1)
        lowest, highest, tops, top_mass, *_ = extent(p, loss, massless_too=True)
        cut = split(p, loss, (lowest, highest), 1 - radius, radius)
        at_top = (loss == highest).astype(p.dtype)
        movable = jnp.maximum(1 - top_mass, 0) + slope_only(jnp.sum(p * (1 - at_top)))
        spread = at_top / tops
        top = highest + slope_only(jnp.sum(spread * loss))
        emptied = (cut.threshold == highest) | (radius == 1)
        kept, moved = jnp.where(emptied, at_top, cut.upper), jnp.where(emptied, movable, radius)
        level, added = jnp.where(emptied, top, cut.threshold), moved * spread
        return SaddlePoint(p * kept + added, top - level, level, (kept, added), cut.certified)

    def lagrangian(self, p: Array, loss: Array, saddle: SaddlePoint) -> Array:
        """Mass leaves the losses under the level, and is added to the highest."""
        assert saddle.level is not None and saddle.multiplier is not None
        (kept, added), radius = saddle.extra, jnp.where(self.radius < 1, self.radius, 1)
        gain = jnp.sum((p * kept + added) * (loss - saddle.level))
        return saddle.level + gain + saddle.multiplier * (radius - added.sum())

    def measure(self, p: Array, q: Array) -> Measurement:
        return jnp.abs(q - p).sum() / 2, jnp.ones((), p.dtype), ()
