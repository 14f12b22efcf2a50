"""Loops and branches that work inside `shard_map`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.core
import numpy as np
from jax import Array, lax
from jax.extend.core import get_opaque_trace_state

State = TypeVar("State")


class _Widened(Exception):
    """The step made part of the state vary over more mesh axes than it began with."""


def varying_axes(tree: Any) -> frozenset:
    """The axes of the enclosing `shard_map` over which any array in `tree` differs."""
    return frozenset().union(*(jax.typeof(leaf).mat.varying for leaf in jax.tree.leaves(tree)))


def vary(leaf: Any, axes: frozenset) -> Array:
    """Mark `leaf` as differing over `axes`. This changes its type only."""
    missing = tuple(axes - varying_axes(leaf))
    return lax.pcast(leaf, missing, to="varying") if missing else leaf


def while_loop(
    keep_going: Callable[[State], Any], step: Callable[[State], State], start: State
) -> State:
    """`lax.while_loop`, whose state may begin as a constant and come to differ between devices."""

    def loop(step: Callable[[State], State], start: State, axes: list[frozenset]) -> State:
        def checked_condition(state: State) -> Array:
            answer = keep_going(state)
            _widen(axes, [varying_axes(answer)] * len(axes))
            return answer

        return lax.while_loop(checked_condition, step, start)

    return _typed_loop(loop, step, start)


def repeat(count: int, step: Callable[[Array, State], State], start: State) -> State:
    """`fold_range` for a fixed count, which an accelerator runs without asking its host."""

    def loop(step: Callable[[Array, State], State], start: State, _: list) -> State:
        return lax.scan(lambda now, k: (step(k, now), None), start, lax.iota("int32", count))[0]

    return _typed_loop(loop, step, start)


def in_bursts(
    keep_going: Callable[[State], Any], step: Callable[[State], State], start: State, burst: int
) -> State:
    """`while_loop` for a step that may safely overrun. A GPU asks its host at each check."""
    return while_loop(keep_going, lambda now: repeat(burst, lambda _, x: step(x), now), start)


def _typed_loop(loop: Callable[..., State], step: Callable[..., State], start: State) -> State:
    leaves, structure = jax.tree.flatten(start)
    axes = [varying_axes(leaf) for leaf in leaves]

    def typed(state: State) -> State:
        return structure.unflatten(map(vary, structure.flatten_up_to(state), axes))

    def checked_step(*args: Any) -> State:
        state = step(*args)
        _widen(axes, [varying_axes(leaf) for leaf in structure.flatten_up_to(state)])
        return typed(state)

    return _until_typed(lambda: loop(checked_step, typed(start), axes))


def cond(condition: Any, if_true: Callable[[], State], if_false: Callable[[], State]) -> State:
    """`lax.cond`, whose branches may differ over different devices."""
    axes: list[frozenset] = []

    def typed(branch: Callable[[], State]) -> State:
        leaves, structure = jax.tree.flatten(branch())
        found = [varying_axes((leaf, condition)) for leaf in leaves]
        if axes:
            _widen(axes, found)
        else:
            axes.extend(found)
        return structure.unflatten(map(vary, leaves, axes))

    return _until_typed(
        lambda: lax.cond(condition, lambda: typed(if_true), lambda: typed(if_false))
    )


def eager_cond(
    condition: Any, if_true: Callable[[], State], if_false: Callable[[], State]
) -> State:
    """`cond`, but outside a transform it compiles only the branch that it takes."""
    if is_traced(condition):
        return cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def eager_while(
    keep_going: Callable[[State], Any], step: Callable[[State], State], state: State
) -> State:
    """`while_loop`, but outside a transform it is Python's."""
    while not is_traced(going := keep_going(state)):
        if not going:
            return state
        state = step(state)
    return while_loop(keep_going, step, state)


def is_transformed() -> bool:
    """Whether `jit`, `grad` or another transform is under way, whatever the arguments at hand."""
    with jax.core.eval_context():
        untransformed = get_opaque_trace_state()
    return get_opaque_trace_state() != untransformed


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _widen(axes: list[frozenset], found: list[frozenset]) -> None:
    if any(new - old for new, old in zip(found, axes, strict=True)):
        axes[:] = [new | old for new, old in zip(found, axes, strict=True)]
        raise _Widened


def _until_typed(trace: Callable[[], State]) -> State:
    while True:  # Ends, since each retry adds a mesh axis to a leaf.
        try:
            return trace()
        except _Widened:
            continue


def fold_range(count: Any, step: Callable[[Array, State], State], start: State) -> State:
    """`step(index, state)` for each index below `count`, which may be traced."""

    def counted(state: tuple[Any, State]) -> tuple[Any, State]:
        return state[0] + np.int32(1), step(*state)

    return while_loop(lambda state: state[0] < count, counted, (np.int32(0), start))[1]
