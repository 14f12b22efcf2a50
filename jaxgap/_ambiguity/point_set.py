"""The Wasserstein ball over points and a cost model, whose matrix is never stored."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32
from numpy.typing import ArrayLike

from jaxgap._ambiguity.base import as_nominal
from jaxgap._ambiguity.budget import Indices, Rows
from jaxgap._ambiguity.duality import held
from jaxgap._ambiguity.results import Failure
from jaxgap._ambiguity.transport_set import TransportSet
from jaxgap._core.inputs import as_floats
from jaxgap._core.labels import Aligner
from jaxgap._core.precision import Remainder, restored
from jaxgap._costs.base import AbstractCost, CostLike, pair_cost, paired_costs
from jaxgap._costs.clouds import Cloud, check_resolution
from jaxgap._costs.distance import central
from jaxgap._costs.wrapped import as_cost
from jaxgap._data.points import in_order_of, read_sides

# `divergence` between points stores their cost matrix, which `worst_case` never does.
_MOST_CELLS = 2**28


class PointSet(TransportSet):
    """What `WassersteinAmbiguitySet.from_points` makes."""

    nominal: Float[Array, "*batch n"] | None
    points: Float[Array, "*batch n d"]
    cost: CostLike
    radius: Float[Array, "*batch"]
    targets: Float[Array, "*batch m e"] | None
    _points_rest: Float[Array, "*batch n d"] | None = eqx.field(repr=False)
    _targets_rest: Float[Array, "*batch m e"] | None = eqx.field(repr=False)
    # It holds no array, but asks for float64 where a call can have that.
    _needs_digits: Remainder | None = eqx.field(repr=False)

    def __init__(
        self,
        nominal: ArrayLike | None,
        points: ArrayLike,
        cost: CostLike,
        radius: ArrayLike,
        targets: ArrayLike | None,
    ) -> None:
        align, model = Aligner(lenient="coordinates"), as_cost("cost", cost)
        self.nominal, _ = as_nominal(align("nominal", nominal, "rows"))
        own = targets is None
        axes = {"columns": "rows" if own else "columns", "names": ("points", "targets")}
        *sides, names = read_sides(points, points if own else targets, align, **axes)
        x, y = map(partial(in_order_of, model), "xy", sides, names)
        self.cost, self.radius = model.unwrapped(), as_floats("radius", radius)
        self.points, self._points_rest = x.points, x.remainder and x.remainder.values
        self.targets, self._targets_rest = (
            (None, None) if own else (y.points, y.remainder and y.remainder.values)
        )
        self._needs_digits = Remainder(None) if x.remainder or y.remainder else None  # pyright: ignore[reportArgumentType]
        self._labels = (align.labels("columns") or align.labels("rows"),)

    @property
    def core_axes(self) -> dict[str, str]:  # pyright: ignore[reportIncompatibleVariableOverride]
        source = "support" if self.targets is None else "source"
        sides = {"points": f"{source} d", "targets": "support e"}
        rests = {f"_{name}_rest": axes for name, axes in sides.items()}
        return {"nominal": source, "radius": "", **sides, **rests}

    @property
    def _model(self) -> AbstractCost:
        return as_cost("cost", self.cost)

    def _clouds(self) -> tuple[Cloud, Cloud]:
        def cloud(points: Array, rest: Array | None) -> Cloud:
            return Cloud(
                points, None if rest is None else Remainder(rest), jnp.isfinite(points).all(1)
            )

        x = cloud(self.points, self._points_rest)
        return x, x if self.targets is None else cloud(self.targets, self._targets_rest)

    def _sides(self) -> tuple[Array, Array]:
        """The points and the targets, centred if they need that to keep their digits."""
        x, y = self._clouds()
        if self._needs_digits is None:
            return x.points, y.points
        centres = (filled[central(filled)] for filled in (x.filled().points, y.filled().points))
        of_x, of_y = held(self._model.origins(*centres, separately=False))
        return restored(x.points, of_x[None], x.remainder), restored(
            y.points, of_y[None], y.remainder
        )

    def validate(self) -> list[Failure]:
        x, y = self._clouds()
        checks = check_resolution(self._model, x, y, separately=False)
        if x.points.shape[1] == y.points.shape[1]:
            # Here the distance between the two sides counts too.
            both = Cloud(jnp.concatenate(self._sides()), None, jnp.concatenate([x.real, y.real]))
            checks[:1] = check_resolution(self._model, both, both)
        return [*super().validate(), *checks]

    def _costs(self, x: Array, y: Array) -> Array:
        """By the model's own formula: a matrix product would not put a point at 0 from itself."""
        # With the coordinates leading, XLA sums over them several times faster.
        pairs = (
            jnp.broadcast_to(side, (len(side), len(x), len(y)))
            for side in (x.T[:, :, None], y.T[:, None, :])
        )
        return jax.vmap(jax.vmap(partial(pair_cost, self._model), 1), 1)(*pairs).astype(x.dtype)

    def _rows(self, loss: Array) -> Rows:
        x, y = self._sides()

        def load(indices: Indices) -> tuple[Array, Array]:
            return self._costs(x[indices], y), loss[None]

        # Computed costs gain little from a cache, and small blocks are mostly overhead. Only a
        # model that may have activations is held to a moderate block.
        discount = 4 if self._model.factors(x, y) is None else 16
        return Rows(load, max(1, y.size // discount))

    def _moved(self, column: Int32[Array, " n"]) -> Float[Array, " n"]:
        x, y = self._sides()
        y = y[column]
        if self._model.factors(x, y) is not None or x.shape != y.shape:
            return paired_costs(self._model, x, y).astype(x.dtype)
        return move_costs(self._model, x, y)

    def _matrices(self, debiased: bool) -> list[Array]:
        x, y = self._sides()
        sides = [(x, y), (x, x), (y, y)] if debiased else [(x, y)]
        if max(len(a) * len(b) for a, b in sides) > _MOST_CELLS:
            raise ValueError(
                f"A divergence between {len(x):,} and {len(y):,} points needs their cost matrix, "
                f"and stops at {_MOST_CELLS:,} entries. `worst_case` has no such limit."
            )
        return [jax.lax.map(lambda a, b=b: self._costs(a[None], b)[0], a) for a, b in sides]


def move_costs(model: AbstractCost, x: Float[Array, "n d"], y: Float[Array, "n d"]) -> Array:
    """`paired_costs`. A norm has a NaN slope at a point that stays put, which counts as flat."""
    arrays, rest = eqx.partition(held((model, x, y)), eqx.is_inexact_array)
    fixed, slope = jax.jvp(lambda a: paired_costs(*eqx.combine(a, rest)), (arrays,), (arrays,))
    kinked = (x == y).all(axis=1) & ~jnp.isfinite(slope)
    moving = paired_costs(model, x, jnp.where(kinked[:, None], y + 1 + jnp.abs(y), y))
    return jnp.where(kinked, fixed, moving).astype(x.dtype)
