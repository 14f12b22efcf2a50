"""Observed transport between two clouds of points."""

import abc
from functools import partial
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgap._core.labels import Aligner, Labels, labels_of, names_of
from jaxgap._core.numerics import divide
from jaxgap._core.precision import Remainder, as_points
from jaxgap._core.robust import typical_size
from jaxgap._core.status import Check, Status
from jaxgap._core.trees import replace
from jaxgap._costs.base import AbstractCost, AbstractLinearCost, pair_cost
from jaxgap._costs.clouds import Cloud, Clouds, check_resolution, whole_costs
from jaxgap._costs.distance import Partners, central
from jaxgap._data.observation import Embedded
from jaxgap._data.transport import AbstractTransport

# A point is an outlier this many typical deviations from the centre.
_OUTLYING = 30


class Side(NamedTuple):
    points: Float[Array, "*batch n d"]
    remainder: Remainder | None


def read_sides(
    x: Any,
    y: Any,
    align: Aligner,
    rows: str = "rows",
    columns: str = "columns",
    names: tuple[str, str] = ("x", "y"),
) -> tuple[Side, Side, tuple[Labels | None, Labels | None]]:
    """The two sides and the names of their coordinates. Equal names get one order."""
    sides, coordinates = [], []
    for name, values, axis in zip(names, (x, y), (rows, columns), strict=True):
        values = align(name, values, f"{axis} coordinates")
        sides.append(Side(*as_points(name, values)))
        coordinates.append(names_of((*labels_of(values), None, None)[1]))
    return sides[0], sides[1], (coordinates[0], coordinates[1])


def in_order_of(cost: AbstractCost, axis: Any, side: Side, names: Labels | None) -> Side:
    """The side, with its coordinates in the order that the cost was fitted to."""
    if (expected := cost.labels(axis)) is None or names is None:
        return side
    order = expected.places_in(names, f"The cost and the coordinates of `{axis}`")
    return side if order is None else jax.tree.map(lambda part: part[..., order], side)


def pulled_in(points: Array, mass: Array) -> Array:
    """The points, with far outliers among those that have mass moved nearer."""
    if not len(points):
        return points
    filled = Cloud(points, None, mass > 0).filled().points
    centre = filled[central(filled)][None]
    apart = jnp.where(mass[:, None] > 0, jnp.abs(filled - centre), 0)
    reach = _OUTLYING * typical_size(apart, jnp.ones_like(apart[:, :1]))
    return jnp.where(apart > reach, centre + reach * jnp.sign(filled - centre), points)


class AbstractPoints(AbstractTransport):
    """What `Pairs` and `Coupling` share."""

    x: eqx.AbstractVar[Float[Array, "*batch n d"]]
    y: eqx.AbstractVar[Float[Array, "*batch m e"]]
    remainders: eqx.AbstractVar[tuple[Remainder | None, Remainder | None]]
    coordinates: eqx.AbstractVar[tuple[Labels | None, Labels | None]]

    @abc.abstractmethod
    def partners(self) -> Partners:
        """Where most of each row's mass went, and where most of each column's came from."""

    def labels(self) -> dict[str, Labels]:
        return {axis: own for axis, own in zip("xy", self.coordinates, strict=True) if own}

    def sides(self, cost: AbstractCost, real: tuple[Array, Array] | None = None) -> list[Cloud]:
        """`real` marks the points that count. The default is those with mass."""
        a, b = lax.stop_gradient(self.margins())
        dtype = jnp.result_type(self.x, self.y)
        sides = map(Side, (self.x.astype(dtype), self.y.astype(dtype)), self.remainders)
        sides = map(partial(in_order_of, cost), "xy", sides, self.coordinates)
        return [Cloud(*side, own) for side, own in zip(sides, real or (a > 0, b > 0), strict=True)]

    def clouds(self, cost: AbstractCost) -> Clouds:
        x, y = self.sides(cost)
        return Clouds.centred(cost, x, y, self.partners())

    def costs(self, cost: AbstractCost) -> Float[Array, "n m"]:
        return self.clouds(cost).costs(cost, None if self.allowed is None else self.open_cells())

    def priced(
        self,
        cost: AbstractCost,
        rows: Bool[Array, " n"],
        columns: Bool[Array, " m"],
        allowed: Array | None,
        in_full: bool,
    ) -> tuple[Float[Array, "n m"], list[Check]]:
        x, y = self.sides(cost, (rows, columns))
        cells = None if allowed is None else allowed & rows[:, None] & columns[None]
        message = "A point that the margins give mass is NaN or infinite."
        finite = Check(~(x.is_finite().all() & y.is_finite().all()), Status.INVALID_INPUT, message)
        checks = [finite, *check_resolution(cost, x, y, in_full)]
        if not in_full:
            return whole_costs(cost, x, y, cells), checks
        return Clouds.centred(cost, x, y).with_nearest_partners(cost).costs(cost, cells), checks

    def slopes(self, cost: AbstractLinearCost) -> Float[Array, "... n m"]:
        def of_pair(x: Array, y: Array) -> Array:
            return jax.grad(lambda at: pair_cost(cost.with_parameters(at), x, y))(cost.parameters)

        x, y, _ = self.clouds(cost)
        return jax.vmap(jax.vmap(of_pair, (None, 0), -1), (0, None), -2)(x, y)

    def embeddings(self, cost: AbstractLinearCost) -> Embedded | None:
        if (sides := cost.embeddings(*self.clouds(cost)[:2])) is None:
            return None

        shares = [divide(mass, mass.sum()).astype(sides[0].dtype) for mass in self.margins()]
        means = (
            jnp.sum(own[:, None] * side, 0, keepdims=True)
            for own, side in zip(shares, sides, strict=True)
        )
        return Embedded(*map(jnp.subtract, sides, means), *shares)

    def without_outliers(self) -> Self:
        x, y = map(pulled_in, (self.x, self.y), self.margins())
        return replace(self, x=x, y=y)
