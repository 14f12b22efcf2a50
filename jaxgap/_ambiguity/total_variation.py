"""The total-variation ball."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgap._ambiguity.base import ROUNDINGS, AmbiguitySet, Distance, Losses, Solution, as_nominal
from jaxgap._ambiguity.quantile import split
from jaxgap._core.envelope import envelope
from jaxgap._core.inputs import as_floats
from jaxgap._core.slopes import slope_only
from jaxgap._core.sweep import sweep


class _Transfer(NamedTuple):
    """Mass leaves the losses under `threshold`, and is added to the highest."""

    kept: Float[Array, " n"]
    added: Float[Array, " n"]
    threshold: Float[Array, ""]
    multiplier: Float[Array, ""]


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

    def __init__(self, nominal: Any, radius: Any) -> None:
        self.nominal, self._labels = as_nominal(nominal)
        self.radius = as_floats("radius", radius)

    def _maximise(self, p: Array, losses: Losses) -> Solution:
        radius = jnp.where(self.radius < 1, self.radius, 1)

        def solve() -> _Transfer:
            cut = split(p, losses, 1 - radius, radius)
            at_top = (losses.values == losses.highest).astype(p.dtype)
            tops, movable = sweep("sum sum", lambda p, top: (top, p * (1 - top)), p, at_top)
            movable, spread = movable + slope_only(jnp.sum(p * (1 - at_top))), at_top / tops
            top = losses.highest + slope_only(jnp.sum(spread * losses.values))
            emptied = (cut.threshold == losses.highest) | (radius == 1)
            kept, moved = jnp.where(emptied, at_top, cut.upper), jnp.where(emptied, movable, radius)
            threshold = jnp.where(emptied, top, cut.threshold)
            return _Transfer(kept, moved * spread, threshold, top - threshold)

        def lagrangian(transfer: _Transfer) -> Array:
            q = p * transfer.kept + transfer.added
            return jnp.sum(q * losses.values) + slope_only(
                transfer.threshold * (1 - q.sum())
                + transfer.multiplier * (radius - transfer.added.sum())
            )

        value, transfer = envelope(lagrangian, solve, "differentiable")
        return Solution(value, p * transfer.kept + transfer.added, transfer.multiplier)

    def _measure(self, p: Array, q: Array) -> Distance:
        return Distance(jnp.abs(q - p).sum() / 2, self.radius + ROUNDINGS * jnp.finfo(p.dtype).eps)
