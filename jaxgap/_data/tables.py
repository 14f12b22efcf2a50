"""Observed tables of mass, and those between two clouds of points."""

import math
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxgap._core.inputs import as_floats, broadcast_batch
from jaxgap._core.labels import Aligner, Labels
from jaxgap._core.precision import Remainder
from jaxgap._core.status import Check, Status
from jaxgap._core.trees import replace
from jaxgap._costs.base import AbstractCost
from jaxgap._costs.clouds import check_resolution
from jaxgap._costs.distance import Partners
from jaxgap._data.allowed import as_table
from jaxgap._data.codes import as_clusters
from jaxgap._data.observation import Kind, check_cells, check_sampling
from jaxgap._data.points import AbstractPoints, read_sides
from jaxgap._data.transport import AbstractTransport

CELLS = "origins destinations"
# In place of a plan, for a table that is only to be priced.
UNOBSERVED = object()
# One label a cell, or one in each of several ways.
Clusters = Int[Array, "*cells"] | tuple[Int[Array, "*cells"], ...] | None


class AbstractTable(AbstractTransport):
    """What `Coupling` and `Flows` share."""

    plan: eqx.AbstractVar[Float[Array, "*batch n m"]]
    clusters: eqx.AbstractVar[Clusters]
    kind: eqx.AbstractVar[Kind | None]
    origins: eqx.AbstractVar[Labels | None]
    destinations: eqx.AbstractVar[Labels | None]

    is_table: ClassVar = True

    def __check_init__(self) -> None:
        check_sampling(self.kind, self.option("variance"))
        if 0 in self.plan.shape[-2:]:
            raise ValueError(f"`plan` has shape {self.plan.shape}, but needs a row and a column.")

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes, which hold separate tables."""
        return self.plan.shape[:-2]

    def count_cells(self) -> int:
        return math.prod(self.plan.shape[-2:])

    def amounts(self) -> Float[Array, "n m"]:
        return self.plan if self.allowed is None else jnp.where(self.allowed, self.plan, 0)

    def aligner(self) -> Aligner:
        align = Aligner(lenient="coordinates")
        align("the table", self.origins, "origins")
        align("the table", self.destinations, "destinations")
        return align

    def unlabelled(self) -> Self:
        return replace(self, origins=None, destinations=None)

    def rows(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Which of the flattened cells are rows of the long form, and their labels by column."""
        shape = self.plan.shape
        places = np.flatnonzero(np.ones(shape, bool) if self.allowed is None else self.allowed)
        count = math.prod(self.batch_shape)
        market, origin, destination = np.unravel_index(places, (count, *shape[-2:]))
        markets = label_array(self.aligner().labels("markets"), count)
        columns = {"market": markets[market]} if self.batch_shape else {}
        return places, columns | {
            "origin": label_array(self.origins, shape[-2])[origin],
            "destination": label_array(self.destinations, shape[-1])[destination],
        }

    def check_amounts(self) -> list[Check]:
        amounts = self.amounts()
        message = "`plan{cell}` is negative, NaN or infinite: correct it, or forbid it."
        return [check_cells(~((amounts >= 0) & (amounts < jnp.inf)), message)]


class Coupling(AbstractTable, AbstractPoints):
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
        origins: The labels of the rows, if any argument was a data frame.
        destinations: Those of the columns.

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
    clusters: Clusters
    remainders: tuple[Remainder | None, Remainder | None] = eqx.field(repr=False)
    kind: Kind | None = eqx.field(static=True)
    coordinates: tuple[Labels | None, Labels | None] = eqx.field(static=True, repr=False)
    origins: Labels | None = eqx.field(static=True)
    destinations: Labels | None = eqx.field(static=True)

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
        align = Aligner(lenient="coordinates")
        cells = read_cells(align, plan, allowed, clusters)
        x, y, self.coordinates = read_sides(x, y, align, "origins", "destinations")
        x, y, self.plan, self.allowed, self.clusters = broadcast_batch(
            x=(x, "origins x_coordinates"), y=(y, "destinations y_coordinates"), **cells
        )
        if plan is UNOBSERVED:
            self.plan = jnp.zeros((*x.points.shape[:-1], y.points.shape[-2]), x.points.dtype)
        self.x, self.y, self.remainders = x.points, y.points, (x.remainder, y.remainder)
        self.kind, self.origins, self.destinations = kind, *map(align.labels, CELLS.split())

    def in_full(self) -> Self:
        raise TypeError("The costs of points are known only up to effects. Fit `Flows` for these.")

    def partners(self) -> Partners:
        def heaviest(amounts: Array) -> Array:
            # A point without mass stands in for the first that has some.
            real, partners = amounts.max(axis=1) > 0, amounts.argmax(axis=1).astype("int32")
            return jnp.where(real, partners, partners[real.argmax()])

        return Partners(heaviest(self.amounts()), heaviest(self.amounts().T))

    def checks(self, cost: AbstractCost) -> list[Check]:
        checks, (x, y) = self.check_amounts(), self.sides(cost)
        for name, side in (("x", x), ("y", y)):
            bad = ~side.is_finite()
            message = f"`{name}[{{point}}]` holds NaN or infinity, and `plan` gives it mass."
            checks.append(Check(bad.any(), Status.INVALID_INPUT, message, {"point": bad.argmax()}))
        return [*checks, *check_resolution(cost, x, y)]


def read_cells(
    align: Aligner, plan: Any, allowed: Any, clusters: Any
) -> dict[str, tuple[Any, str]]:
    """The arguments that every table has, as `broadcast_batch` takes them."""
    plan = None if plan is UNOBSERVED else as_floats("plan", align("plan", plan, CELLS))
    return {
        "plan": (plan, CELLS),
        "allowed": (as_table(align, allowed, CELLS, np.shape(plan)), CELLS),
        "clusters": (as_clusters(align, clusters, CELLS, np.ndim(plan)), CELLS),
    }


def label_array(labels: Labels | None, count: int) -> np.ndarray:
    return np.arange(count) if labels is None else np.fromiter(labels, object)
