"""Transport balls whose costs are stored, with the digits that float32 would take from them."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32
from numpy.typing import ArrayLike

from jaxgap._ambiguity.base import AmbiguitySet
from jaxgap._ambiguity.budget import Indices, take
from jaxgap._ambiguity.digits import as_words
from jaxgap._ambiguity.transport_set import TransportSet
from jaxgap._core.inputs import USE_FLOAT64, as_floats, as_numbers, batch_shape
from jaxgap._core.numerics import finite, least_precise

# A radius within this share of the least cost leaves a budget that rounding would blur.
_NARROW_BUDGET = 2.0**-6


class StoredCosts(AmbiguitySet):
    """Costs far from zero come with what rounding took from them and from the radius."""

    cost: eqx.AbstractVar[Float[Array, "*batch n m"]]

    _cost_rest: Float[Array, "*batch n m"] | None = eqx.field(repr=False, kw_only=True)
    _radius_rest: Float[Array, "*batch"] | None = eqx.field(repr=False, kw_only=True)

    def _offset(self) -> Float[Array, ""]:
        return finite(jnp.nanmin(lax.stop_gradient(self.cost)))

    def _table(self, indices: Indices) -> Float[Array, "rows m"]:
        if self._cost_rest is None:
            return self.cost[indices]
        return (self.cost[indices] - self._offset()) + lax.stop_gradient(self._cost_rest[indices])

    def _budget(self) -> Float[Array, ""]:
        if self._radius_rest is None:
            return self.radius
        return (self.radius - self._offset()) + lax.stop_gradient(self._radius_rest)


class CostTableSet(StoredCosts, TransportSet):
    """A Wasserstein ball with such costs."""

    def _moved(self, column: Int32[Array, " n"]) -> Float[Array, " n"]:
        return take(self._table(slice(None)), column)


def table_axes(axes: str) -> dict[str, str]:
    return {"cost": axes, "radius": "", "_cost_rest": axes, "_radius_rest": ""}


def as_table(cost: ArrayLike, radius: ArrayLike) -> tuple[Array, Array, Array | None, Array | None]:
    """The costs and the radius as floats, and what rounding took from each if that matters.

    Raises:
        ValueError: If the costs and the radius are both too small or too large for a float.
    """
    table, budget = as_numbers("cost", cost), as_numbers("radius", radius)
    with np.errstate(over="ignore", invalid="ignore"):
        floats = as_floats("cost", table), as_floats("radius", budget)
        dtype = floats[0].dtype
        if (
            isinstance(table, Array)
            or isinstance(budget, Array)
            or table.dtype == dtype
            or not table.size
        ):
            return *floats, None, None
        batch_shape(cost=(table, "rows columns"), radius=(budget, ""))
        if (np.abs(budget) < least_precise(dtype)).any():
            as_words("cost", table, 2)  # Refuses costs that underflow.
        if _overflows(budget, dtype) and _overflows(table, dtype):
            raise ValueError(
                f"`cost` and `radius` hold numbers too large for {dtype}. Give them in a larger "
                f"unit, or {USE_FLOAT64}"
            )
        least = np.fmin.reduce(table, (-2, -1)).astype(float)
        if not (np.abs(budget - least) < _NARROW_BUDGET * np.abs(least)).any():
            return *floats, None, None
        rests = (exact - exact.astype(dtype).astype(float) for exact in (table, budget))
        cost_rest, radius_rest = (finite(jnp.asarray(rest, dtype)) for rest in rests)
        return *floats, cost_rest, radius_rest


def _overflows(values: np.ndarray, dtype: np.dtype) -> bool:
    return bool((np.isfinite(values) & np.isinf(values.astype(dtype))).any())
