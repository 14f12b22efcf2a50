"""Observed decisions of any oracle, with features for each thing that could be chosen."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.inputs import as_floats, as_mask, as_numbers, is_traced
from jaxgap._core.labels import Aligner, names_of
from jaxgap._core.precision import Remainder, with_remainder
from jaxgap._core.status import Check, status_of
from jaxgap._costs.base import AbstractCost, AbstractLinearCost
from jaxgap._data.featured import AbstractFeatured, numbered
from jaxgap._data.observation import AbstractObservation, Effect, Optimum, check_cells
from jaxgap._solvers.oracles.base import AbstractOracle, aligned
from jaxgap._solvers.oracles.digits import excess
from jaxgap._solvers.oracles.function import as_oracle

# Chance is the mean of so many random decisions.
_DRAWS = 8
# A CPU solves so many observations in one call of the oracle.
_TOGETHER = 256


class Decisions(AbstractFeatured):
    """Routes, baskets or other decisions of an oracle, for a `LinearCost(theta)`.

    The cost of an arc or item is `features @ theta`. Leading axes hold separate observations, and
    broadcast among the arguments and the oracle's arrays, such as each trip's source and target.

    Attributes:
        oracle: `ShortestPath`, `TopK`, `Knapsack`, or any other, as for `spo_plus_loss`.
        features: Of shape `(..., arcs, p)`. To name them, pass a data frame with a row for each arc
            or item, or a dictionary of `(..., arcs)` arrays.
        observed: The decisions, of shape `(..., arcs)`, in the form that the oracle gives them.
        allowed: False for what an observation could not choose. Its features may be anything.
        names: The name of each feature.

    Examples:
        >>> route = jg.ShortestPath([0, 0, 1], [1, 2, 2], source=0, target=2)
        >>> trip = jg.Decisions(route, {"length": [2, 3, 2], "toll": [0, 1, 0]}, [1, 0, 1])
        >>> float(jg.transport_gap(jg.LinearCost([1, 0]), trip))
        1.0
        >>> length, toll = jg.fit(jg.LinearCost([0, 0]), trip).cost.theta
        >>> bool(toll > length)
        True
    """

    oracle: AbstractOracle
    features: Float[Array, "*batch cells p"]
    observed: Float[Array, "*batch cells"]
    allowed: Bool[Array, "*batch cells"] | None
    remainder: Remainder | None = eqx.field(repr=False)
    names: tuple[str, ...] = eqx.field(static=True)

    has_amount_slopes: ClassVar = True

    def __init__(
        self, oracle: Callable[[Array], Any], features: Any, observed: Any, allowed: Any = None
    ) -> None:
        oracle, align = as_oracle(oracle), Aligner()
        table, self.names = _read_features(align, features)
        observed = as_floats("observed", aligned(align, "observed", observed))
        allowed = as_mask("allowed", aligned(align, "allowed", allowed))
        given = {"observed": observed, "features[..., 0]": table[..., 0], "allowed": allowed}
        shape = oracle.shape_for(**{name: x for name, x in given.items() if x is not None})
        self.features, self.remainder = jax.tree.map(
            lambda part: jnp.broadcast_to(part, (*shape, len(self.names))),
            with_remainder("features", table, oracle.ndim, _ranges),
        )
        self.oracle = oracle.spread(shape[: -oracle.ndim])
        self.observed = jnp.broadcast_to(observed, shape)
        self.allowed = None if allowed is None else jnp.broadcast_to(allowed, shape)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.observed.shape[: -self.oracle.ndim]

    def amounts(self) -> Float[Array, "*cells"]:
        return self.observed

    def mass(self) -> Float[Array, ""]:
        """Each decision counts once: an empty basket says as much as a full one."""
        return jnp.ones((), self.observed.dtype)

    def open_cells(self) -> Bool[Array, "*cells"]:
        return jnp.ones(self.observed.shape, bool) if self.allowed is None else self.allowed

    def costs(self, cost: AbstractCost) -> Float[Array, "*cells"]:
        return self._costs(cost, self._table())

    def slopes(self, cost: AbstractLinearCost) -> Float[Array, "p *cells"]:
        return self.ordered(cost, self._table())

    def solve(self, costs: Float[Array, "*cells"]) -> Float[Array, "*cells"]:
        return self.oracle(costs, throw=False)

    def effects(self) -> tuple[Effect, ...]:
        raise ValueError(
            "`Decisions` have no entropic model. They suit `fit`, "
            "`transport_gap` and `relative_gap`, with epsilon=0."
        )

    def checks(self, cost: AbstractCost) -> list[Check]:
        bad = ~jnp.isfinite(self._table()).all(-1)
        checks = [
            check_cells(bad, "A feature at {cell} is NaN or infinite: correct it, or forbid it."),
            check_cells(~jnp.isfinite(self.observed), "`observed` is NaN or infinite at {cell}."),
        ]
        if self.allowed is not None:  # XLA would take minutes to search a large constant mask.
            taken = ~self.allowed & (self.observed != 0)
            checks.append(check_cells(taken, "{cell} is `observed` but not `allowed`."))
        return [*checks, *self.oracle.check_feasible(self.observed)]

    def batch_size(self) -> int:
        return _TOGETHER

    def optimum(self, cost: AbstractCost, init: Array | None) -> Optimum:
        costs = DoubleWord(jnp.where(self.open_cells(), self.costs(cost), jnp.inf))
        found, checks = self.oracle.solve(self.oracle.clipped(costs))
        best = self.oracle.with_negatives(costs, found)
        return Optimum(best, self.cold_start(), status_of(checks))

    def excess(self, cost: AbstractCost, optimum: Optimum) -> Float[Array, ""]:
        costs = DoubleWord(self.costs(cost))
        return excess(costs, self.observed, optimum.decision, self.oracle.cell_axes)

    def chance(self) -> Float[Array, "*cells"]:
        return random_decisions(self, jax.random.key(0), _DRAWS).mean(0)

    def _table(self) -> Float[Array, "*cells p"]:
        features = self.in_full().features
        return features if self.allowed is None else jnp.where(self.allowed[..., None], features, 0)


def random_decisions(one: AbstractObservation, key: Array, count: int) -> Float[Array, "k *cells"]:
    """What the oracle of one observation decides under costs that are only noise."""
    oracle, seen = one.option("oracle"), one.amounts()
    noise = jax.random.normal(key, (count, *seen.shape), seen.dtype)
    noise = jnp.abs(noise) if oracle.needs_non_negative() else noise
    return oracle.solve(DoubleWord(jnp.where(one.open_cells(), noise, jnp.inf)))[0]


def _read_features(align: Aligner, features: Any) -> tuple[Array | np.ndarray, tuple[str, ...]]:
    """One table with the features along its last axis, and their names."""
    if not isinstance(features, Mapping):
        table = as_numbers("features", align("features", features, "cells features"))
        table = table.reshape(-1, 1) if table.ndim < 2 else table
        names = tuple(names_of(align.labels("features")) or numbered(table.shape[-1]))
        if names:
            return table, names  # pyright: ignore[reportReturnType]
    if not isinstance(features, Mapping) or not features:
        raise ValueError("`features` is empty: give at least one.")
    named = {f"features[{key!r}]": values for key, values in features.items()}
    columns = [as_numbers(name, aligned(align, name, x)) for name, x in named.items()]
    xp: Any = jnp if is_traced(columns) else np
    try:
        return xp.stack(xp.broadcast_arrays(*columns), -1), tuple(map(str, features))
    except ValueError:
        shapes = {key: column.shape for key, column in zip(features, columns, strict=True)}
        raise ValueError(f"The shapes of `features` do not broadcast: {shapes}.") from None


def _ranges(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's size, and a tenth of how far it ranges within an observation."""
    width = np.fmax.reduce(np.fmax.reduce(groups, 2) - np.fmin.reduce(groups, 2), 1)
    return np.fmax.reduce(np.abs(groups), (1, 2)), np.where(width > 0, width / 10, np.inf)
