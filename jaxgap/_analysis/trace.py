"""Trace a convex, non-negative function on [0, 1] between its chords and its tangents.

A stack holds the points still to the right, the nearest on top. The top two bound an interval,
which is either split or, once its chord and tangents are close enough, written out.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._core.loops import while_loop

# Splits are at the tangents' crossing in the stack's lower half, and at the midpoint above it.
_DEPTH = 64


class Point(NamedTuple):
    """The value and a slope at `t`, and a warm start that is nearly linear in `t`."""

    t: Float[Array, ""]
    value: Float[Array, ""]
    slope: Float[Array, ""]
    duals: Float[Array, "..."]


class Trace(NamedTuple):
    """The first `count` entries of `t` and `values`, and the largest height of a chord."""

    t: Float[Array, " most"]
    values: Float[Array, " most"]
    count: Int32[Array, ""]  # pyright: ignore[reportIncompatibleMethodOverride]
    error: Float[Array, ""]

    def append(self, point: Point, error: Array | float = 0) -> "Trace":
        t, values = self.t.at[self.count].set(point.t), self.values.at[self.count].set(point.value)
        return Trace(t, values, self.count + 1, jnp.maximum(self.error, error))


class _Interval(NamedTuple):
    error: Float[Array, ""]
    split: Float[Array, ""]
    settled: Bool[Array, ""]


class _State(NamedTuple):
    stack: Point
    top: Int32[Array, ""]
    trace: Trace
    solves: Int32[Array, ""]
    report: Any


def trace_convex(
    evaluate: Callable[[Array, Array], tuple[Point, Any]],
    failed: Callable[[Any], Array],
    blank: tuple[Point, Any],
    tolerance: Float[Array, ""],
    most: int,
) -> tuple[Trace, Bool[Array, ""], Any]:
    """The trace, whether `most` points were enough, and the last report.

    `evaluate(t, duals)` gives a point and a report on it; NaN duals ask for a cold start. `blank`
    has the shapes of its result. Whatever the tolerance, the ends of the zero set are found.
    """

    def entry(stack: Point, index: Array) -> Point:
        return jax.tree.map(lambda leaf: leaf[index], stack)

    def nearest(state: _State) -> _Interval:
        left, right = (entry(state.stack, state.top - back) for back in (0, 1))
        interval = _judge(left, right, tolerance)
        split = jnp.where(state.top < _DEPTH // 2, interval.split, (left.t + right.t) / 2)
        inside = (left.t < split) & (split < right.t) & (state.top < _DEPTH - 1)
        return _Interval(interval.error, split, interval.settled | ~inside)

    def write_out(state: _State) -> _State:
        trace = state.trace.append(entry(state.stack, state.top), nearest(state).error)
        return state._replace(top=state.top - 1, trace=trace)

    def step(state: _State) -> _State:
        # The two ends are solved in this loop too, so that the solver is compiled only once.
        left, right = (entry(state.stack, state.top - back) for back in (0, 1))
        first, at_end = state.solves == 0, state.solves < 2
        t = jnp.where(at_end, state.solves.astype(left.t.dtype), nearest(state).split)
        duals = left.duals + (right.duals - left.duals) * (t - left.t) / (right.t - left.t)
        point, report = evaluate(t, jnp.where(at_end, jnp.nan, duals).astype(left.duals.dtype))
        top = jnp.where(first, 0, state.top + 1)
        stack = jax.tree.map(
            lambda leaf, new, moved: leaf.at[state.top].set(new).at[top].set(moved),
            *(state.stack, point, optax.tree.where(first, point, left)),
        )
        state = _State(stack, top, state.trace, state.solves + 1, report)
        return while_loop(lambda state: (state.top > 0) & nearest(state).settled, write_out, state)

    def unfinished(state: _State) -> Array:
        return (
            ((state.solves < 2) | (state.top > 0)) & (state.solves < most) & ~failed(state.report)
        )

    point, report = blank
    stack = jax.tree.map(lambda leaf: jnp.zeros((_DEPTH, *leaf.shape), leaf.dtype), point)
    empty, zero = jnp.full(most, jnp.nan, point.t.dtype), jnp.int32(0)
    start = _State(stack, zero, Trace(empty, empty, zero, jnp.zeros_like(point.t)), zero, report)
    state = while_loop(unfinished, step, start)
    return state.trace.append(entry(state.stack, zero)), state.top == 0, state.report


def _judge(left: Point, right: Point, tolerance: Array) -> _Interval:
    """How far the chord can be above the function, and where to look next."""
    width = right.t - left.t
    # How far each end lies above the other's tangent.
    over_left = jnp.maximum(right.value - left.value - left.slope * width, 0)
    over_right = jnp.maximum(left.value - right.value + right.slope * width, 0)
    share = jnp.where(over_right > 0, over_right / (over_left + over_right), 0)
    crossing, error = left.t + share * width, share * over_left

    # Where a tangent reaches zero inside the interval, the zero set may begin or end.
    falls_to, rises_from = (end.t - end.value / end.slope for end in (left, right))
    may_begin = (left.value > 0) & (left.slope < 0) & (left.t < falls_to) & (falls_to < right.t)
    may_end = (right.value > 0) & (right.slope > 0) & (left.t < rises_from) & (rises_from < right.t)
    may_begin &= (right.value == 0) | (
        may_end & (falls_to <= rises_from + 4 * jnp.finfo(width.dtype).eps)
    )
    may_end &= left.value == 0
    edge = jnp.where(may_begin, falls_to, rises_from)
    close = error <= tolerance
    return _Interval(error, jnp.where(close, edge, crossing), close & ~may_begin & ~may_end)
