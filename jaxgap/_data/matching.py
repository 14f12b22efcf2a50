"""Observed matchings in which points of either side may have no partner."""

from collections.abc import Iterable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.inputs import as_mask, as_numbers, broadcast_batch, is_traced
from jaxgap._core.labels import Aligner, Labels
from jaxgap._core.precision import Remainder
from jaxgap._core.status import Check, Status, raise_on_failure
from jaxgap._core.trees import replace
from jaxgap._costs.base import AbstractCost
from jaxgap._costs.clouds import Cloud, check_resolution
from jaxgap._data.allowed import axes_of, count_pairs, is_allowed, read_allowed, stack_allowed
from jaxgap._data.observation import AbstractObservation, Effect
from jaxgap._data.open_pairs import AbstractPairs, pairs_among
from jaxgap._data.points import Side, in_order_of, pulled_in, read_sides
from jaxgap._data.stacking import stack_marks, stack_padded, stack_sides
from jaxgap._solvers.prices import Prices
from jaxgap._solvers.transport.cells import AbstractCells

_NO_GATE = (
    "A `Matching` leaves points out, so its cost must say what that is worth: wrap the model as "
    "`GatedCost(cost, gate)`."
)
_NOT_FINITE = "A point is NaN or infinite: drop it, or leave it out of `x_mask` or `y_mask`."
_OUT_OF_RANGE = "`partners[{row}]` is {partner}, but must be a real row of `y`, or -1 for none."
_REPEATED = "`partners[{row}]` is {partner}, and so is a later entry. A point has one partner."
_FORBIDDEN = "`partners[{row}]` is {partner}, but `allowed` is False for that pair."


class Matching(AbstractObservation):
    """Groups in which `x[i]` was matched with `y[partners[i]]`, or with nothing if that is -1.

    The sides may differ in size, or be empty. Its cost is a `GatedCost`, and its mass the number
    of points. Its cells are the n x m pairs, with a last column for the `x` left unmatched and a
    last row for the `y`; the corner counts the pairs.

    Attributes:
        x: The points of one side, of shape `(..., n, d)`.
        y: Those of the other, of shape `(..., m, e)`.
        partners: Integers of shape `(..., n)`, as `predict` gives them.
        x_mask: True for the real points of `x`. The others may hold anything, even NaN.
        y_mask: The same for `y`.
        allowed: True where `x[i]` could have been matched with `y[j]`, of shape `(..., n, m)`.
            It may be sparse, as for `assign`; its entries are then the only pairs among the cells.

    Raises:
        SolveError: If a partner is out of range, repeated or forbidden.

    Examples:
        >>> first, empty = jg.Matching([0, 5], [1], [0, -1]), jg.Matching([], [3], [])
        >>> frames = jg.Matching.stack([first, empty])
        >>> print(jg.transport_gap(jg.GatedCost(jg.DiagonalCost([8]), gate=1), frames).round(3))
        [1. 0.]
    """

    x: Float[Array, "*batch n d"]
    y: Float[Array, "*batch m e"]
    partners: Int32[Array, "*batch n"]
    x_mask: Bool[Array, "*batch n"] | None
    y_mask: Bool[Array, "*batch m"] | None
    allowed: Any
    remainders: tuple[Remainder | None, Remainder | None] = eqx.field(repr=False)
    coordinates: tuple[Labels | None, Labels | None] = eqx.field(static=True, repr=False)
    _margin: float = eqx.field(static=True, repr=False)

    kind: ClassVar = "counts"

    def __init__(
        self,
        x: Any,
        y: Any,
        partners: Any,
        *,
        x_mask: Any = None,
        y_mask: Any = None,
        allowed: Any = None,
    ) -> None:
        align = Aligner(lenient="coordinates")
        x, y, self.coordinates = read_sides(x, y, align)
        partners = as_numbers("partners", align("partners", partners, "rows"))
        if partners.size and not jnp.issubdtype(partners.dtype, jnp.integer):
            raise TypeError(
                f"`partners` must hold integers, with -1 for none, but has dtype {partners.dtype}."
            )
        if isinstance(partners, np.ndarray):  # 32 bits would wrap a huge one into range.
            partners = jax.device_put(partners.astype(float).clip(-(2**30), 2**30).astype("int32"))
        allowed = read_allowed(align, allowed, (x.points.shape[-2], y.points.shape[-2]))
        x, y, self.partners, self.x_mask, self.y_mask, self.allowed = broadcast_batch(
            x=(x, "rows x_coordinates"),
            y=(y, "columns y_coordinates"),
            partners=(partners if partners.dtype == "int32" else partners.astype("int32"), "rows"),
            x_mask=(as_mask("x_mask", align("x_mask", x_mask, "rows")), "rows"),
            y_mask=(as_mask("y_mask", align("y_mask", y_mask, "columns")), "columns"),
            allowed=axes_of(allowed, "rows columns"),
        )
        self.x, self.y, self.remainders = x.points, y.points, (x.remainder, y.remainder)
        self._margin = 0.0

    def __check_init__(self) -> None:
        if not is_traced(self):
            raise_on_failure(None, self._check_partners(np))

    @classmethod
    def stack(cls, groups: Iterable["Matching"]) -> "Matching":
        """Join single groups along a new leading axis, padding each side to its largest size."""
        groups = list(groups)
        if not groups or not all(isinstance(g, Matching) and not g.batch_shape for g in groups):
            raise ValueError("`Matching.stack` takes one or more `Matching`, each a single group.")
        shapes = [(len(group.x), len(group.y)) for group in groups]
        return replace(
            groups[0],
            **stack_sides(groups),
            partners=stack_padded([group.partners for group in groups], -1),
            x_mask=stack_marks([group.x_mask for group in groups], [s[:1] for s in shapes], True),
            y_mask=stack_marks([group.y_mask for group in groups], [s[1:] for s in shapes], True),
            allowed=stack_allowed([group.allowed for group in groups], shapes),
        )

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes, which hold separate groups."""
        return self.x.shape[:-2]

    def labels(self) -> dict[str, Labels]:
        return {axis: own for axis, own in zip("xy", self.coordinates, strict=True) if own}

    def _real(self, numpy: Any = jnp) -> list[Any]:
        sides = (self.x, self.x_mask), (self.y, self.y_mask)
        return [numpy.ones(s.shape[:-1], bool) if m is None else numpy.asarray(m) for s, m in sides]

    def _pairs(self) -> AbstractPairs:
        return pairs_among(self.allowed, *self._real())

    def _with_border(self, made: Array) -> Float[Array, "*cells"]:
        parts = (part.astype(jnp.result_type(self.x, self.y)) for part in (made, *self._real()))
        return self._pairs().cells.with_remainders(*parts)

    def amounts(self) -> Float[Array, "*cells"]:
        return self._with_border(self.observed_pairs()[1])

    def effects(self) -> tuple[Effect, ...]:
        return self._pairs().cells.with_border().effects()

    def open_cells(self) -> Bool[Array, "*cells"]:
        (rows, columns), pairs = self._real(), self._pairs()
        return pairs.cells.bordered(pairs.are_open, rows, columns, rows.any() & columns.any())

    def _clouds(self, cost: AbstractCost) -> list[Cloud]:
        dtype = jnp.result_type(self.x, self.y)
        sides = map(Side, (self.x.astype(dtype), self.y.astype(dtype)), self.remainders)
        sides = map(in_order_of, (cost, cost), "xy", sides, self.coordinates)
        return [Cloud(*side, real) for side, real in zip(sides, self._real(), strict=True)]

    def costs(self, cost: AbstractCost) -> Float[Array, "*cells"]:
        if (price := cost.unmatched_price()) is None:
            raise ValueError(_NO_GATE)
        pairs = self._pairs()

        def held_if_unused(leaf: Any) -> Any:
            """With no pair to price, the filler's cost may be infinite, and its slope NaN."""
            is_float = eqx.is_inexact_array(leaf)
            return (
                jnp.where(pairs.are_open.any(), leaf, lax.stop_gradient(leaf)) if is_float else leaf
            )

        model, (x, y) = jax.tree.map(held_if_unused, cost), self._clouds(cost)
        table = pairs.costs(model, x, y)
        if self._margin:
            table += jnp.where(self.observed_pairs()[1], self._margin, -self._margin)
        return pairs.cells.bordered(jnp.where(pairs.are_open, table, 0), price, price)

    def solve(self, costs: Float[Array, "*cells"]) -> Float[Array, "*cells"]:
        pairs = self._pairs()
        table, rows, columns = map(DoubleWord, pairs.cells.parted(costs))
        found, made = pairs.matched(table, Prices(rows, columns), self.x_mask, self.y_mask)
        return jnp.where(found.status == Status.OK, self._with_border(made), jnp.nan)

    def without_outliers(self) -> Self:
        x, y = map(pulled_in, (self.x, self.y), self._real())
        return replace(self, x=x, y=y)

    def with_margin(self) -> Self:
        """A rival gains 1 for each observed pair that it drops, and each other that it makes."""
        return replace(self, _margin=1.0)

    def observed_pairs(self) -> tuple[AbstractCells, Bool[Array, "*pairs"]]:
        pairs = self._pairs()
        places = pairs.cells.spread(1, jnp.arange(len(self.y), dtype="int32"))
        return pairs.cells, pairs.are_open & (pairs.cells.spread(0, self.partners) == places)

    def count_cells(self) -> int:
        return count_pairs(self.allowed, self.x.shape[-2], self.y.shape[-2])

    def without_points(self, rows: Bool[Array, " n"], columns: Bool[Array, " m"]) -> Self:
        x, y = self._real()
        return replace(self, x_mask=x & ~rows, y_mask=y & ~columns)

    def checks(self, cost: AbstractCost) -> list[Check]:
        x, y = self._clouds(cost)
        finite = x.is_finite().all() & y.is_finite().all()
        return [
            *self._check_partners(jnp),
            Check(~finite, Status.INVALID_INPUT, _NOT_FINITE),
            *check_resolution(cost, x, y, False),
        ]

    def _check_partners(self, numpy: Any) -> list[Check]:
        """With NumPy, building many groups compiles nothing."""
        partners, (rows, columns) = numpy.asarray(self.partners), self._real(numpy)
        wanted, count = rows & (partners != -1), columns.shape[-1]
        columns = numpy.concatenate([columns, numpy.zeros((*self.batch_shape, 1), bool)], -1)
        places = numpy.where(partners < 0, count, numpy.minimum(partners, count))
        is_real = rows & numpy.take_along_axis(columns, places, -1)
        order = numpy.argsort(numpy.where(is_real, partners, -1), stable=True)
        ranked = numpy.take_along_axis(numpy.where(is_real, partners, -1), order, -1)
        following = numpy.concatenate([ranked[..., 1:], numpy.full_like(ranked[..., :1], -1)], -1)
        repeats = numpy.take_along_axis(ranked == following, numpy.argsort(order), -1)
        faults = {_OUT_OF_RANGE: wanted & ~is_real, _REPEATED: is_real & repeats}
        if self.allowed is not None and count and partners.size:
            faults[_FORBIDDEN] = is_real & ~is_allowed(self.allowed, partners, numpy)

        def check(message: str, bad: Any) -> Check:
            row = bad.argmax(-1)
            details = {
                "row": row,
                "partner": numpy.take_along_axis(partners, row[..., None], -1)[..., 0],
            }
            return Check(bad.any(-1), Status.INVALID_INPUT, message, details)

        return [check(*fault) for fault in faults.items()] if partners.shape[-1] else []
