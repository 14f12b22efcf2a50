"""The dense table with an effect for its rows and one for its columns: the fast layout."""

from typing import ClassVar, Literal

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.numerics import log_mass
from jaxgap._solvers.layouts.base import AbstractLayout, Cells, Effects, Fitted
from jaxgap._solvers.transport.additive import additive_part
from jaxgap._solvers.transport.entropic import entropic_value
from jaxgap._solvers.transport.scaling import anneal, rescale


class Grid(AbstractLayout):
    counts: tuple[int, ...] = eqx.field(static=True)

    may_starve: ClassVar = False

    def reduce(self, kind: Literal["sum", "max"], effect: int, values: Cells) -> Array:
        return getattr(values, kind)(axis=1 - effect)

    def spread(self, effect: int, values: Float[Array, " labels"]) -> Array:
        return jnp.expand_dims(values, 1 - effect)

    def regress(self, weights: Cells, sums: Effects, tolerance: ArrayLike) -> Effects:
        return additive_part(weights, sums[0], sums[1], tolerance=tolerance)

    def rescale(self, logits: Cells, seen: Cells) -> Fitted:
        scaled = rescale(logits, *self.sums(seen))
        return Fitted(scaled.log_plan, scaled.converged)

    def fit(self, costs: Cells, seen: Cells, epsilon: Float[Array, ""]) -> Fitted:
        a, b = self.sums(seen)
        scaled, _ = anneal(DoubleWord(costs), a, b, epsilon)
        return Fitted(scaled.log_plan, scaled.converged)

    def slope(self, costs: Cells, seen: Cells, epsilon: Float[Array, ""]) -> tuple[Array, Fitted]:
        a, b = self.sums(seen)
        least, found = entropic_value(DoubleWord(costs), a, b, epsilon)
        independent = self.independent_logits(seen)
        price = jnp.where(seen > 0, costs, 0) + epsilon * (log_mass(seen) - independent)
        logits = lax.stop_gradient(found.log_density + independent)
        live = (a > 0)[:, None] & (b > 0)[None]
        return jnp.sum(seen * price) - least, Fitted(
            jnp.where(live, logits, -jnp.inf), found.converged
        )
