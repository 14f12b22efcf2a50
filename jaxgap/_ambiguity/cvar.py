"""The conditional value at risk, as an ambiguity set."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgap._ambiguity.base import ROUNDINGS, AmbiguitySet, Distance, Losses, Solution, as_nominal
from jaxgap._ambiguity.quantile import Split, split
from jaxgap._core.envelope import envelope
from jaxgap._core.inputs import as_floats
from jaxgap._core.slopes import slope_only
from jaxgap._core.status import Check, Status


class CVaRAmbiguitySet(AmbiguitySet):
    r"""The distributions with $q_i \le p_i / \text{tail}$.

    The worst case is the mean of the highest losses, taken over the share `tail` of the mass.
    `divergence` is $\max_i q_i / p_i$.

    Attributes:
        nominal: Weights or counts $p$, of shape `(..., n)`. None is uniform.
        tail: A share above 0 and at most 1. With `tail=1` the worst case is the mean.

    Examples:
        >>> float(jg.CVaRAmbiguitySet(None, tail=0.5).worst_case_expectation([0, 1, 2, 5]))
        3.5
    """

    nominal: Float[Array, "*batch n"] | None
    tail: Float[Array, "*batch"]

    _axes: ClassVar = {"nominal": "support", "tail": ""}

    def __init__(self, nominal: Any, tail: Any) -> None:
        self.nominal, self._labels = as_nominal(nominal)
        self.tail = as_floats("tail", tail)

    def _checked(self) -> tuple[Self, list[Check]]:
        valid = (self.tail > 0) & (self.tail <= 1)
        message = "`tail` is {tail:g}, but must be a share of the mass: above 0 and at most 1."
        check = Check(~valid, Status.INVALID_INPUT, message, {"tail": self.tail})
        return self._replace(tail=jnp.where(valid, self.tail, 1)), [check]

    def _maximise(self, p: Array, losses: Losses) -> Solution:
        def lagrangian(cut: Split) -> Array:
            q = p * cut.upper / self.tail
            return jnp.sum(q * losses.values) + slope_only(cut.threshold * (1 - q.sum()))

        value, cut = envelope(
            lagrangian, lambda: split(p, losses, self.tail, 1 - self.tail), "differentiable"
        )
        return Solution(value, p * cut.upper / self.tail, cut.threshold + losses.centre)

    def _measure(self, p: Array, q: Array) -> Distance:
        ratio = jnp.where((p == 0) & (q > 0), jnp.inf, q / jnp.where(p > 0, p, 1))
        return Distance(ratio.max(), (1 + ROUNDINGS * jnp.finfo(p.dtype).eps) / self.tail)
