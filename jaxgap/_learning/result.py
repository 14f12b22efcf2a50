"""The result of `fit`, and its summary."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._learning.chart import Linear, parameters_of
from jaxgap._status import Status
from jaxgap._transport.costs import DiagonalCost, LinearCost, Metric
from jaxgap._transport.observation import Observation
from jaxgap._trees import is_traced

# Above this relative gap, no cost of the model's form comes near explaining the observations.
FAR_FROM_OPTIMAL = 0.25
_MOST_LISTED = 30


def parameter_names(cost: Linear, observed: Observation) -> tuple[str, ...]:
    """A name for each entry of the flattened parameters."""
    if isinstance(cost, LinearCost) and hasattr(observed, "names"):
        return observed.names  # pyright: ignore[reportAttributeAccessIssue]
    field = {DiagonalCost: "weights", LinearCost: "theta"}.get(type(cost), "matrix")
    return tuple(f"{field}{list(index)}" for index in np.ndindex(parameters_of(cost).shape))


class Fit(eqx.Module):
    """What `fit` found. Print it for a summary.

    Attributes:
        cost: The fitted cost model. After a failure, the best one seen.
        loss: The pooled loss at `cost`, or NaN after a failure. Under the default normalisation it
            equals `relative_gap`.
        status: A `Status` code.
        history: The loss after each step. Under `jit` and `vmap`, NaN pads it to `max_steps`.
        steps: How often the observations were solved.
        relative_gap: The `relative_gap` at `cost`: 0 if the observations are optimal, and 1 if they
            lie halfway between the optimum and chance.
        unidentified: For a built-in model, True for each parameter that the data cannot see. These
            are left at zero.

    Examples:
        >>> found = jg.fit(jg.DiagonalCost([1]), jg.Pairs([0, 1, 3], [5, 6, 9]))
        >>> float(found.loss), jg.Status(int(found.status)).name
        (0.0, 'OK')
    """

    cost: Any
    loss: Float[Array, ""]
    status: Int32[Array, ""]
    history: Float[Array, " steps"]
    steps: Int32[Array, ""]
    relative_gap: Float[Array, ""]
    unidentified: Bool[Array, "..."] | None = None
    names: tuple[str, ...] = eqx.field(static=True, default=())

    def __repr__(self) -> str:
        if is_traced(self) or np.shape(self.status) != () or not eqx.is_array(self.status):
            return eqx.tree_pformat(self)
        lines = [
            f"{type(self.cost).__name__} fitted by the exact gap: {Status(int(self.status)).name} "
            f"after {int(self.steps)} steps",
            f"loss {float(self.loss):.4g}, relative gap {float(self.relative_gap):.4g}",
        ]
        return "\n".join([*lines, *self._parameter_lines(), *self._notes()])

    def _parameter_lines(self) -> list[str]:
        if not self.names:
            return []
        values = np.asarray(parameters_of(self.cost))
        if values.ndim == 2 or values.size > _MOST_LISTED:
            return [np.array2string(values, precision=4, threshold=100, max_line_width=100)]
        width = max(map(len, self.names))
        return [f"  {name:<{width}} {v:>11.4g}" for name, v in zip(self.names, values, strict=True)]

    def _notes(self) -> list[str]:
        notes = []
        if self.unidentified is not None and self.unidentified.any():
            names = [self.names[k] for k in np.flatnonzero(np.asarray(self.unidentified))]
            listed = ", ".join(names[:8]) + (f" and {len(names) - 8} more" * (len(names) > 8))
            notes.append(f"Not identified by the data: {listed}.")
        if self.status == Status.OK and self.relative_gap > FAR_FROM_OPTIMAL:
            notes.append(
                "The observations are far from optimal even under this cost, so the exact gap is "
                "the wrong model and its answer may be extreme. Fit with epsilon > 0."
                + " If opposites attract, use BilinearCost."
                * isinstance(self.cost, Metric)
            )
        return notes
