"""Iterative refinement: solve again on the costs less the last duals, until nothing is blurred.

A solver rounds at the size of its duals. One huge cost that the answer cannot avoid makes them
huge, and hides the differences between the small costs. Subtracting duals changes no optimum, and
in double words it loses no digit (as in Gleixner, Steffy and Wolter, 2016).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.loops import while_loop
from jaxgap._core.numerics import divide, finite
from jaxgap._core.sweep import sweep

MOST_PASSES = 8
# A cost is blurred once fewer than this many of its bits lie above the duals' rounding.
_SHARP_BITS, _NEARLY = 9, 16
# A pass must shrink the duals by this factor, or they are as small as the problem allows.
PROGRESS = 16


class Shift(NamedTuple):
    """What is taken off each row and each column."""

    rows: DoubleWord
    columns: DoubleWord

    @staticmethod
    def to_minima(cost: DoubleWord) -> "Shift":
        """The shift that leaves about zero as the least cost of each row and column."""
        rows = finite(cost.high.min(-1, keepdims=True))
        columns = finite(cost.minus(DoubleWord(rows)).min(-2))
        return Shift(*(DoubleWord(side, jnp.zeros_like(side)) for side in (rows[..., 0], columns)))

    def moved(self, rows: ArrayLike, columns: ArrayLike) -> "Shift":
        steps = (DoubleWord(finite(jnp.asarray(step))) for step in (rows, columns))
        return Shift(*(side.plus(step) for side, step in zip(self, steps, strict=True)))

    def reduced(self, cost: DoubleWord) -> Float[Array, "*batch rows columns"]:
        rows = jax.tree.map(lambda part: part[..., :, None], self.rows)
        return cost.minus(rows.plus(jax.tree.map(lambda part: part[..., None, :], self.columns)))


class Pass(NamedTuple):
    """One solve of the reduced costs."""

    answer: Any
    row_duals: Float[Array, "*batch rows"]
    column_duals: Float[Array, "*batch columns"]
    # For each cell that the answer uses: its cost as given, or NaN for filler; and its duals' size.
    used: Float[Array, "*batch cells"]
    prices: Float[Array, "*batch cells"]
    # The real columns that the answer leaves out.
    spare: Bool[Array, "*batch columns"]
    solved: Bool[Array, "*batch"]


class Blur(NamedTuple):
    """Whether rounding may have decided an answer; the largest dual; the mean cost that it hid."""

    blurred: Bool[Array, "*batch"]
    size: Float[Array, "*batch"]
    hidden: Float[Array, "*batch"]


def measure_blur(
    used: Float[Array, "*batch cells"], prices: Float[Array, "*batch cells"], detail: ArrayLike
) -> Blur:
    """Blurred if rounding hides a `detail`, or half of the costs other than the dearest.

    If it nearly hides all of those, the dearest are sentinels and not a heavy tail.
    """

    def magnitudes(used: Array, prices: Array) -> tuple[Array, Array]:
        return jnp.abs(finite(used)), jnp.abs(finite(prices))

    def counts(used: Array, dearest: Array, rounding: Array) -> tuple[Array, ...]:
        # A zero says nothing of the size of its rivals, so take them for whole numbers.
        sizes = jnp.where(used == 0, 1, jnp.abs(used))
        lesser, hidden = sizes < jnp.maximum(dearest / 2, rounding), sizes < rounding
        marks = lesser, hidden, sizes < _NEARLY * rounding
        return jnp.where(marks[2], sizes, 0), *(mark.astype(sizes.dtype) for mark in marks)

    dearest, size = sweep("max max", magnitudes, used, prices)
    rounding = size * (np.finfo(size.dtype).eps * 2**_SHARP_BITS)
    limits = dearest[..., None], rounding[..., None]
    total, lesser, hidden, nearly = sweep("sum sum sum sum", counts, used, *limits)
    blurred = ((hidden > 0) & (2 * hidden >= lesser)) | ((nearly > 1) & (nearly >= lesser))
    return Blur(blurred | (detail < rounding), size, divide(total, nearly))


class _State(NamedTuple):
    answer: Any
    duals: Shift
    size: Float[Array, "*batch"]
    # A column with a negative dual must be matched. This much of its dual is left to see to that.
    bonus: Float[Array, "*batch"]
    has_spares: Bool[Array, "*batch"]
    going: Bool[Array, "*batch"]
    passes: Any


def refine(
    solve: Callable[[Shift, Array], Pass], blank: Any, start: Shift, detail: ArrayLike = np.inf
) -> tuple[Any, Shift]:
    """The last sound answer of `solve(shift, is_first)`, and its duals for the costs as given.

    `blank` has the types of an answer. Differences as small as `detail` are resolved even where
    every cost is huge, as those of integers must be.
    """

    def step(now: _State) -> _State:
        first, columns = now.passes == 0, now.duals.columns
        bonus = jnp.where(now.has_spares, now.bonus, 0)[..., None]
        wanted = columns.high < -bonus
        kept = ~now.has_spares[..., None] | wanted
        shift = Shift(now.duals.rows, columns.plus(DoubleWord(bonus)).where(kept, 0))
        found = solve(shift, first)
        # An answer that collects every bonus is optimal however large they are.
        sound = first | (found.solved & ~(wanted & found.spare).any(-1))
        blurred, size, hidden = measure_blur(found.used, found.prices, detail)
        better = _State(
            answer=found.answer,
            duals=shift.moved(found.row_duals, found.column_duals),
            size=size,
            bonus=jnp.maximum(32 * np.finfo(size.dtype).eps * size, 64 * hidden),
            has_spares=found.spare.any(-1),
            going=found.solved & blurred & (size <= now.size / PROGRESS) & (size > 0),
            passes=None,
        )
        same = now._replace(bonus=PROGRESS * now.bonus, going=now.going & found.solved)
        following = _choose(now.going & sound, better, same._replace(passes=None))
        return following._replace(passes=now.passes + 1)

    zero = jnp.zeros_like(start.rows.high[..., 0])
    state = _State(blank, start, zero + np.inf, zero, zero != 0, zero == 0, np.int32(0))
    end = while_loop(lambda now: now.going.any() & (now.passes < MOST_PASSES), step, state)
    return end.answer, end.duals


def no_shift(rows: Float[Array, "*batch rows"], columns: Float[Array, "*batch columns"]) -> Shift:
    return Shift(*(DoubleWord(*[jnp.zeros_like(side)] * 2) for side in (rows, columns)))


def integer_detail(count: int) -> float:
    """The `detail` at which the rounding errors of so many costs add up to less than one."""
    return 2.0**_SHARP_BITS / (4 * count)


def _choose(chosen: Bool[Array, "*batch"], first: Any, second: Any) -> Any:
    def choose(a: Array, b: Array) -> Array:
        return jnp.where(chosen.reshape(chosen.shape + (1,) * (a.ndim - chosen.ndim)), a, b)

    return jax.tree.map(choose, first, second)
