"""Observed tables of mass: between two clouds of points, or with features given cell by cell."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgap._core.inputs import (
    as_floats,
    as_mask,
    as_numbers,
    as_points,
    as_spread,
    broadcast_batch,
    is_traced,
)
from jaxgap._core.labels import check_label_order
from jaxgap._core.numerics import product
from jaxgap._core.status import Check, Status
from jaxgap._costs.costs import CostModel, LinearCost
from jaxgap._costs.pricing import check_scale, cost_matrix, guarded_cost_matrix, tidy_cloud
from jaxgap._data.long_table import as_codes, pivot
from jaxgap._data.observation import Observation

Kind = Literal["counts", "amounts"]


class Table(Observation):
    """What `Coupling` and `Flows` share."""

    plan: eqx.AbstractVar[Float[Array, "*batch n m"]]
    clusters: eqx.AbstractVar[Int[Array, "*batch n m"] | None]
    kind: eqx.AbstractVar[Kind | None]

    def __check_init__(self) -> None:
        if self.kind not in (None, "counts", "amounts"):
            raise ValueError(f"`kind` must be 'counts' or 'amounts', not {self.kind!r}.")
        if 0 in self.plan.shape[-2:]:
            raise ValueError(f"`plan` has shape {self.plan.shape}, but needs a row and a column.")

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes, which hold separate tables."""
        return self.plan.shape[:-2]

    def amounts(self) -> Float[Array, "n m"]:
        return self.plan if self.allowed is None else jnp.where(self.allowed, self.plan, 0)

    def with_clusters(self, labels: Any) -> Self:
        """The same tables, with these labels for their cells."""
        cells = "origins destinations"
        plan, codes = broadcast_batch(
            plan=(self.plan, cells), clusters=(_as_clusters(labels), cells)
        )
        if plan.shape != self.plan.shape:
            raise ValueError(f"`clusters` has shape {codes.shape}, but `plan` {self.plan.shape}.")
        return eqx.tree_at(lambda table: table.clusters, self, codes, is_leaf=lambda x: x is None)

    def check_plan(self) -> Check:
        amounts = self.amounts()
        message = "`plan[{row}, {column}]` is negative, NaN or infinite: correct it, or forbid it."
        return check_cells(~((amounts >= 0) & (amounts < jnp.inf)), message)


class Coupling(Table):
    """Tables in which `plan[i, j]` moved from `x[i]` to `y[j]`. Leading axes hold many tables.

    Pad a smaller table with rows and columns of zeros; their points may hold anything.

    Attributes:
        x: The origins, of shape `(..., n, d)`.
        y: The destinations, of shape `(..., m, e)`.
        plan: Counts or amounts in any unit, of shape `(..., n, m)`. A zero is an observation.
        allowed: False for cells that lie outside the model. What `plan` holds there is left out.
        kind: How the table arose, which decides its standard errors: `"counts"` of independent
            individuals, or `"amounts"` such as money or tonnes.
        clusters: A label for each cell. Cells that share one may have correlated errors.

    Examples:
        >>> ages = [[20.0], [30.0]]
        >>> couples = jg.Coupling(ages, ages, [[40, 10], [10, 40]], kind="counts")
        >>> round(float(jg.transport_gap(jg.DiagonalCost([1]), couples, epsilon=36.0)), 3)
        0.0
    """

    x: Float[Array, "*batch n d"]
    y: Float[Array, "*batch m e"]
    plan: Float[Array, "*batch n m"]
    allowed: Bool[Array, "*batch n m"] | None
    clusters: Int[Array, "*batch n m"] | None
    kind: Kind | None = eqx.field(static=True)

    def __init__(
        self,
        x: Any,
        y: Any,
        plan: Any,
        allowed: Any = None,
        *,
        kind: Kind | None = None,
        clusters: Any = None,
    ) -> None:
        points = {"x": (x, "origins coordinates"), "y": (y, "destinations coordinates")}
        check_label_order(**points, **_by_cell(plan=plan, allowed=allowed, clusters=clusters))
        self.x, self.y, self.plan, self.allowed, self.clusters = broadcast_batch(
            x=(as_points("x", x), "origins x_coordinates"),
            y=(as_points("y", y), "destinations y_coordinates"),
            **_cells(plan, allowed, clusters),
        )
        self.kind = kind

    def clouds(self, cost: CostModel) -> tuple[Float[Array, "n d"], Float[Array, "m e"]]:
        a, b = jax.lax.stop_gradient(self.margins())
        return tidy_cloud(cost, self.x, a), tidy_cloud(cost, self.y, b)

    def costs(self, cost: CostModel) -> Float[Array, "n m"]:
        if self.allowed is None:
            return cost_matrix(cost, *self.clouds(cost))
        return guarded_cost_matrix(cost, *self.clouds(cost), self.open_cells())

    def checks(self) -> list[Check]:
        checks, (a, b) = [self.check_plan()], self.margins()
        for name, points, mass in (("x", self.x, a), ("y", self.y, b)):
            bad = (mass > 0) & ~jnp.isfinite(points).all(axis=1)
            message = f"`{name}[{{point}}]` holds NaN or infinity, and `plan` gives it mass."
            checks.append(Check(bad.any(), Status.INVALID_INPUT, message, {"point": bad.argmax()}))
        return [*checks, check_scale(self.x, a, self.y, b)]


class Flows(Table):
    """Tables whose features are given cell by cell, for a `LinearCost(theta)`.

    Attributes:
        features: Of shape `(..., n, m, p)`. Pass a dictionary of `(..., n, m)` tables to name them.
        plan: Counts or amounts in any unit, of shape `(..., n, m)`. A zero is an observation.
        allowed: False for cells that lie outside the model. They may hold anything, even NaN.
        kind: How the table arose, which decides its standard errors: `"counts"` of independent
            individuals, or `"amounts"` such as money or tonnes.
        clusters: A label for each cell. Cells that share one may have correlated errors.
        names: The name of each feature.

    Examples:
        >>> moves = jg.Flows({"abroad": 1 - np.eye(2)}, [[40, 10], [10, 40]], kind="counts")
        >>> print(jg.fit(jg.LinearCost([0]), moves, epsilon=1.0).cost.theta.round(2))
        [1.39]
    """

    features: Float[Array, "*batch n m p"]
    plan: Float[Array, "*batch n m"]
    allowed: Bool[Array, "*batch n m"] | None
    clusters: Int[Array, "*batch n m"] | None
    kind: Kind | None = eqx.field(static=True)
    names: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self,
        features: Any,
        plan: Any,
        allowed: Any = None,
        *,
        kind: Kind | None = None,
        clusters: Any = None,
    ) -> None:
        cells = _by_cell(plan=plan, allowed=allowed, clusters=clusters)
        check_label_order(**cells, **_by_cell(**_named(features)))
        features, self.names = as_features(features)
        self.features, self.plan, self.allowed, self.clusters = broadcast_batch(
            features=(features, "origins destinations features"), **_cells(plan, allowed, clusters)
        )
        self.kind = kind

    @classmethod
    def from_table(
        cls,
        origin: Any,
        destination: Any,
        amount: Any,
        features: Any,
        *,
        market: Any = None,
        absent: Literal["zero", "forbidden"] | None = None,
        allowed: Any = None,
        kind: Kind | None = None,
        clusters: Any = None,
    ) -> "Flows":
        """Build the tables from columns that hold one pair a row, in any order.

        The axes are market (if given), origin and destination, each with its labels sorted.

        Each feature, `allowed` and `clusters` is a column, or a function of the label arrays
        `(origin, destination)`, or of `(origin, destination, market)` if there are markets. Only a
        function can speak for a pair that has no row.

        Args:
            origin: The label of each row's origin.
            destination: The label of each row's destination.
            amount: What moved.
            features: A dictionary from names to features, or a data frame of them.
            market: A label, such as the year, that splits the rows into separate tables.
            absent: What an allowed pair with no row means: `"zero"`, that nothing moved, or
                `"forbidden"`, that it lies outside the model. Needed if there is such a pair.
            allowed: False for pairs that lie outside the model.
            kind: As for `Flows`.
            clusters: As for `Flows`.

        Examples:
            >>> rows = ["a", "b", "a"], ["x", "y", "y"], [5, 4, 1]
            >>> flows = jg.Flows.from_table(*rows, {"km": [1, 2, 9]}, absent="forbidden")
            >>> flows.plan.tolist(), flows.allowed.tolist()
            ([[5.0, 1.0], [0.0, 4.0]], [[True, True], [False, True]])
        """
        tables = pivot(origin, destination, market, amount, features, allowed, clusters, absent)
        return cls(*tables[:3], kind=kind, clusters=tables[3])

    def costs(self, cost: CostModel) -> Float[Array, "n m"]:
        usable = self.open_cells()[:, :, None] & jnp.isfinite(self.features)
        check_feature_order(cost, self.names)
        return product(jnp.where(usable, self.features, 0), theta_for(cost, self.features))

    def checks(self) -> list[Check]:
        bad = self.open_cells()[:, :, None] & ~jnp.isfinite(self.features)
        message = "Cell [{row}, {column}] has a NaN or infinite feature ({culprits}): forbid it."
        named = {"labels": self.names, "culprits": bad.any(axis=(0, 1))}
        return [self.check_plan(), check_cells(bad.any(axis=2), message, **named)]


def clusters_of(observed: Observation) -> Int[Array, "*batch n m"] | None:
    return observed.clusters if isinstance(observed, Table) else None


def theta_for(cost: CostModel, features: Float[Array, "... p"]) -> Float[Array, " p"]:
    """The weight that `cost` gives each feature of a table."""
    if not isinstance(cost, LinearCost) or cost.features is not None or cost.base is not None:
        raise ValueError(
            "A table of features holds no points, so its cost is a plain `LinearCost(theta)`. For "
            "a fixed base, make it one more feature and fix its entry of `theta` at 1."
        )
    if cost.theta.shape != features.shape[-1:]:
        raise ValueError(
            f"`theta` has shape {cost.theta.shape}, but the features need {features.shape[-1:]}."
        )
    return cost.theta


def check_feature_order(cost: CostModel, names: tuple[str, ...]) -> None:
    """Features meet `theta` by position, so the same names in another order would be misread."""
    fitted = cost.names if isinstance(cost, LinearCost) else ()
    if fitted != names and set(fitted) == set(names):
        raise ValueError(f"The cost has its features in the order {fitted}, but got {names}.")


def named_after(cost: CostModel, observed: Observation) -> Any:
    """The cost, knowing the names that the caller gave the features of `observed`."""
    if not isinstance(observed, Flows) or not isinstance(cost, LinearCost):
        return cost
    check_feature_order(cost, observed.names)
    given = observed.names != _numbered(len(observed.names))
    return dataclasses.replace(cost, names=observed.names) if given else cost


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(f"theta[{k}]" for k in range(count))


def check_cells(bad: Bool[Array, "n m"], message: str, **named: Any) -> Check:
    """Invalid input if any cell is bad. The message may give the first `{row}` and `{column}`."""
    row, column = jnp.divmod(jnp.argmax(bad), bad.shape[1])
    return Check(bad.any(), Status.INVALID_INPUT, message, {"row": row, "column": column}, **named)


def as_features(features: Any) -> tuple[Array, tuple[str, ...]]:
    """One table with the features along its last axis, and their names."""
    if not isinstance(features, Mapping):
        table = as_numbers("features", features)
        table = as_spread("features", table[:, :, None] if table.ndim == 2 else table, (-3, -2))
        return table, _numbered(table.shape[-1] if table.ndim else 0)
    if not features:
        raise ValueError("`features` is empty: give at least one.")
    check_label_order(**_by_cell(**_named(features)))
    tables = {name: as_spread(name, table, (-2, -1)) for name, table in _named(features).items()}
    return jnp.stack(broadcast_batch(**_by_cell(**tables)), axis=-1), tuple(map(str, features))


def _named(features: Any) -> dict[str, Any]:
    if not isinstance(features, Mapping):
        return {"features": features}
    return {f"features[{name!r}]": table for name, table in features.items()}


def _by_cell(**tables: Any) -> dict[str, tuple[Any, str]]:
    return {name: (table, "origins destinations") for name, table in tables.items()}


def _cells(plan: Any, allowed: Any, clusters: Any) -> dict[str, tuple[Any, str]]:
    return _by_cell(
        plan=as_floats("plan", plan),
        allowed=as_mask("allowed", allowed),
        clusters=None if clusters is None else _as_clusters(clusters),
    )


def _as_clusters(labels: Any) -> Int[Array, "..."]:
    """Labels of any type as codes from zero, all smaller than the number of labels."""
    if isinstance(labels, jax.Array) and is_traced(labels):
        return jnp.unique(labels, return_inverse=True, size=labels.size)[1].reshape(labels.shape)
    return jnp.asarray(as_codes("clusters", labels)[1].astype(np.int32))
