"""The conditional value at risk, as an ambiguity set."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from jaxgap._ambiguity.base import AmbiguitySet, Measurement, as_nominal
from jaxgap._ambiguity.digits import positive_floats
from jaxgap._ambiguity.quantile import split
from jaxgap._ambiguity.results import Failure, SaddlePoint
from jaxgap._core.status import Status
from jaxgap._core.sweep import sweep


class CVaRAmbiguitySet(AmbiguitySet):
    r"""The distributions with $q_i \le p_i / \text{tail}$.

    The worst case is the mean of the highest losses, taken over the share `tail` of the mass
    (Rockafellar and Uryasev, 2000). `divergence` is $\max_i q_i / p_i$.

    Attributes:
        nominal: Weights or counts $p$, of shape `(..., n)`. None is uniform.
        tail: A share above 0 and at most 1. With `tail=1` the worst case is the mean.

    Examples:
        >>> float(jg.CVaRAmbiguitySet(None, tail=0.5).worst_case_expectation([0, 1, 2, 5]))
        3.5
    """

    nominal: Float[Array, "*batch n"] | None
    tail: Float[Array, "*batch"]

    core_axes: ClassVar = {"nominal": "support", "tail": ""}
    motion: ClassVar = "differentiable"

    def __init__(self, nominal: ArrayLike | None, tail: ArrayLike) -> None:
        self.nominal, self._labels = as_nominal(nominal)
        self.tail = positive_floats("tail", tail)

    @property
    def radius(self) -> Float[Array, "*batch"]:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The largest divergence: `1 / tail`."""
        return 1 / self.tail

    def validate(self) -> list[Failure]:
        valid = (self.tail > 0) & (self.tail <= 1)
        message = "`tail` is {tail:g}, but must be a share of the mass: above 0 and at most 1."
        return [(~valid, Status.INVALID_INPUT, message, {"tail": self.tail})]

    def reachable(self, p: Array) -> Bool[Array, " n"]:
        return p > 0

    def maximize(self, p: Array, loss: Array) -> SaddlePoint:
        def terms(p: Array, loss: Array) -> tuple[Array, Array]:
            return jnp.where(p > 0, loss, jnp.inf), jnp.where(p > 0, loss, -jnp.inf)

        lowest, highest = sweep("min max", terms, p, loss)
        cut = split(p, loss, (lowest, highest), self.tail, 1 - self.tail)
        q = p / self.tail * cut.upper
        return SaddlePoint(q, level=cut.threshold, extra=cut.upper, certified=cut.certified)

    def lagrangian(self, p: Array, loss: Array, saddle: SaddlePoint) -> Array:
        assert saddle.level is not None
        return saddle.level + jnp.sum(p / self.tail * saddle.extra * (loss - saddle.level))

    def measure(self, p: Array, q: Array) -> Measurement:
        ratio = jnp.where((p == 0) & (q > 0), jnp.inf, q / jnp.where(p > 0, p, 1))
        return ratio.max(), self.radius, ()
