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
from jaxgap._costs.clouds import Cloud, check_resolution, whole_costs
from jaxgap._data.observation import AbstractObservation
from jaxgap._data.points import Side, in_order_of, pulled_in, read_sides
from jaxgap._data.stacking import stack_marks, stack_padded, stack_sides
from jaxgap._solvers.assignment.partial import match_partly
from jaxgap._solvers.prices import Prices, bordered, bordered_plan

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
    allowed: Bool[Array, "*batch n m"] | None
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
        x, y, self.partners, self.x_mask, self.y_mask, self.allowed = broadcast_batch(
            x=(x, "rows x_coordinates"),
            y=(y, "columns y_coordinates"),
            partners=(partners if partners.dtype == "int32" else partners.astype("int32"), "rows"),
            x_mask=(as_mask("x_mask", align("x_mask", x_mask, "rows")), "rows"),
            y_mask=(as_mask("y_mask", align("y_mask", y_mask, "columns")), "columns"),
            allowed=(as_mask("allowed", align("allowed", allowed, "rows columns")), "rows columns"),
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
            allowed=stack_marks([group.allowed for group in groups], shapes),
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

    def _pairs(self, numpy: Any = jnp) -> Any:
        rows, columns = self._real(numpy)
        places = numpy.broadcast_to(numpy.arange(columns.shape[-1]), columns.shape)
        chosen = numpy.asarray(self.partners)[..., None] == places[..., None, :]
        return chosen & rows[..., None] & columns[..., None, :]

    def _with_border(self, pairs: Array) -> Float[Array, "n+1 m+1"]:
        dtype = jnp.result_type(self.x, self.y)
        return bordered_plan(*(part.astype(dtype) for part in (pairs, *self._real())))

    def amounts(self) -> Float[Array, "n+1 m+1"]:
        return self._with_border(self._pairs())

    def open_cells(self) -> Bool[Array, "n+1 m+1"]:
        rows, columns = self._real()
        pairs = rows[:, None] & columns[None] & (True if self.allowed is None else self.allowed)
        return bordered(pairs, rows, columns, rows.any() & columns.any())

    def _clouds(self, cost: AbstractCost) -> list[Cloud]:
        dtype = jnp.result_type(self.x, self.y)
        sides = map(Side, (self.x.astype(dtype), self.y.astype(dtype)), self.remainders)
        sides = map(in_order_of, (cost, cost), "xy", sides, self.coordinates)
        return [Cloud(*side, real) for side, real in zip(sides, self._real(), strict=True)]

    def costs(self, cost: AbstractCost) -> Float[Array, "n+1 m+1"]:
        if (price := cost.unmatched_price()) is None:
            raise ValueError(_NO_GATE)
        cells = self.open_cells()[:-1, :-1]

        def held_if_unused(leaf: Any) -> Any:
            """With no pair to price, the filler's cost may be infinite, and its slope NaN."""
            is_float = eqx.is_inexact_array(leaf)
            return jnp.where(cells.any(), leaf, lax.stop_gradient(leaf)) if is_float else leaf

        model, (x, y) = jax.tree.map(held_if_unused, cost), self._clouds(cost)
        table = whole_costs(model, x, y, None if self.allowed is None else cells)
        if self._margin:
            table += jnp.where(self._pairs(), self._margin, -self._margin)
        return bordered(jnp.where(cells, table, 0), price, price)

    def solve(self, costs: Float[Array, "n+1 m+1"]) -> Float[Array, "n+1 m+1"]:
        prices = Prices(DoubleWord(costs[:-1, -1]), DoubleWord(costs[-1, :-1]))
        found = match_partly(DoubleWord(costs[:-1, :-1]), prices, self.x_mask, self.y_mask)
        best = self._with_border(jax.nn.one_hot(found.columns, len(self.y)))
        return jnp.where(found.status == Status.OK, best, jnp.nan)

    def without_outliers(self) -> Self:
        x, y = map(pulled_in, (self.x, self.y), self._real())
        return replace(self, x=x, y=y)

    def with_margin(self) -> Self:
        """A rival gains 1 for each observed pair that it drops, and each other that it makes."""
        return replace(self, _margin=1.0)

    def observed_pairs(self) -> Bool[Array, "*batch n m"]:
        return self._pairs()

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
        partners, pairs = numpy.asarray(self.partners), self._pairs(numpy)
        faults = {
            _OUT_OF_RANGE: self._real(numpy)[0] & (partners != -1) & ~pairs.any(-1),
            _REPEATED: (pairs & (pairs.sum(-2, keepdims=True) > 1)).any(-1),
        }
        if self.allowed is not None:
            faults[_FORBIDDEN] = (pairs & ~numpy.asarray(self.allowed)).any(-1)

        def check(message: str, bad: Any) -> Check:
            row = bad.argmax(-1)
            details = {
                "row": row,
                "partner": numpy.take_along_axis(partners, row[..., None], -1)[..., 0],
            }
            return Check(bad.any(-1), Status.INVALID_INPUT, message, details)

        return [check(*fault) for fault in faults.items()] if partners.shape[-1] else []
