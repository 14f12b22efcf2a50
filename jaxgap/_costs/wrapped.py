"""Functions, modules and ott's costs, brought behind the interface of a cost model."""

import sys
from typing import Any

from jax import lax
from jaxtyping import Array, ArrayLike

from jaxgap._core.trees import as_callable
from jaxgap._costs.base import AbstractCost, CostLike


def as_cost(name: str, cost: CostLike) -> AbstractCost:
    if isinstance(cost, AbstractCost) and not _replaces_a_formula(type(cost)):
        return cost
    ott = sys.modules.get("ott.geometry.costs")
    if ott is None or not isinstance(cost, ott.CostFn):
        return CallableCost(
            as_callable(name, cost, "a pair of points, like `DiagonalCost(weights)`")
        )
    by_difference = type(cost).__call__ in (ott.TICost.__call__, ott.SqEuclidean.__call__)
    return OttTranslationInvariantCost(cost) if by_difference else OttCost(cost)


def _replaces_a_formula(kind: type) -> bool:
    """A subclass with a `__call__` of its own cannot use what its parent knows of the old one."""
    formulas = [vars(parent)["__call__"] for parent in kind.__mro__ if "__call__" in vars(parent)]
    return sum(not getattr(call, "__isabstractmethod__", False) for call in formulas) > 1


class CallableCost(AbstractCost):
    function: Any

    def __call__(self, x: Array, y: Array) -> Array:
        return self.function(x, y)

    def unwrapped(self) -> CostLike:
        return self.function


class OttCost(CallableCost):
    def __call__(self, x: Array, y: Array) -> Array:
        # Under differentiation ott's norm has the right slope at zero, but the wrong value.
        sloped = self._price(x, y)
        held, x, y = lax.stop_gradient((self, x, y))
        return held._price(x, y) + (sloped - lax.stop_gradient(sloped))

    def _price(self, x: Array, y: Array) -> Array:
        return self.function(x, y)


class OttTranslationInvariantCost(OttCost):
    def _price(self, x: Array, y: Array) -> Array:
        # ott's `SqEuclidean` expands its square, which loses digits far from the origin.
        return self.function.h(x - y)

    def origins(self, x: Array, y: Array, separately: ArrayLike) -> tuple[Array, Array]:
        return y, y
