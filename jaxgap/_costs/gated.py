"""A cost with a gate, above which a pair is not worth making."""

from typing import Any, Literal, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxgap._core.inputs import as_floats, is_traced
from jaxgap._core.labels import Labels
from jaxgap._core.trees import replace
from jaxgap._costs.base import AbstractLinearCost, Cone, CostLike, pair_cost
from jaxgap._costs.wrapped import as_cost


class GatedCost(AbstractLinearCost):
    """Any cost, and a gate: a pair is worth making only if it costs less than that.

    Each point left unmatched pays half the gate. `predict` uses it, and `fit` learns it from a
    `Matching`. If `cost` is linear so is this model, with the gate as its last parameter: after
    the flattened others, or for a semidefinite matrix in one more row and column.

    Attributes:
        cost: A cost model or function.
        gate: One finite number.

    Examples:
        >>> gated = jg.GatedCost(jg.DiagonalCost([2]), gate=4)
        >>> jg.predict(gated, [0, 5, 10], [11, 1]).tolist()
        [1, -1, 0]
    """

    cost: Any
    gate: Float[Array, ""]

    def __init__(self, cost: CostLike, gate: Any) -> None:
        model, self.gate = as_cost("cost", cost), as_floats("gate", gate)
        if model.unmatched_price() is not None:
            raise ValueError("`cost` has a gate already. For another, wrap its `.cost`.")
        if self.gate.ndim:
            raise ValueError(f"`gate` must be one number, but has shape {self.gate.shape}.")
        if not is_traced(self.gate) and not np.isfinite(self.gate):
            raise ValueError(
                f"`gate` is {self.gate}, but must be finite. To make as many pairs as can be, give "
                "`predict` the cost alone and unmatched='fewest'."
            )
        self.cost = model.unwrapped()

    @property
    def _model(self) -> Any:
        return as_cost("cost", self.cost)

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, ""]:
        return pair_cost(self._model, as_floats("x", x), as_floats("y", y))

    def unmatched_price(self) -> Float[Array, ""]:
        return self.gate / 2

    def pairwise(self, x: Array, y: Array) -> Array:
        return self._model.pairwise(x, y)

    def factors(self, x: Array, y: Array) -> tuple[Array, Array] | None:
        return self._model.factors(x, y)

    def origins(self, x: Array, y: Array, separately: ArrayLike) -> tuple[Array, Array]:
        return self._model.origins(x, y, separately)

    def labels(self, axis: Literal["features", "x", "y"]) -> Labels | None:
        return self._model.labels(axis)

    def labelled(self, labels: dict[str, Labels]) -> Self:
        return replace(self, cost=self._model.labelled(labels).unwrapped())

    @property
    def is_linear(self) -> bool:
        return self._model.is_linear

    @property
    def cone(self) -> Cone:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self._model.cone if self.is_linear else "free"

    # Only `parameters` and `with_parameters` would read this, and they span two fields.
    parameter = "gate"

    @property
    def parameters(self) -> Float[Array, "..."]:
        values, gate = self._model.parameters, self.gate
        if self.cone != "semidefinite":
            return jnp.concatenate([values.reshape(*gate.shape, -1), gate[..., None]], -1)
        widths = [(0, 0)] * gate.ndim + [(0, 1)] * 2
        return (
            jnp.pad(values.astype(jnp.result_type(values, gate)), widths).at[..., -1, -1].set(gate)
        )

    def with_parameters(self, values: Array) -> Self:
        if self.cone == "semidefinite":
            own, gate = values[..., :-1, :-1], values[..., -1, -1]
        else:
            shape = self._model.parameters.shape[self.gate.ndim :]
            own, gate = values[..., :-1].reshape(*values.shape[:-1], *shape), values[..., -1]
        return replace(self, cost=self._model.with_parameters(own), gate=gate)

    def unused_parameters(self) -> np.ndarray:
        unused = self._model.unused_parameters()
        if self.cone != "semidefinite":
            return np.append(unused, False)
        unused = np.pad(unused, (0, 1), constant_values=True)
        unused[-1, -1] = False
        return unused

    def parameter_names(self) -> tuple[str, ...]:
        names = np.array(self._model.parameter_names(), object)
        if self.cone == "semidefinite":
            names = np.pad(names.reshape(self._model.parameters.shape), (0, 1)).ravel()[:-1]
        return *(name or "unused" for name in names), "gate"
