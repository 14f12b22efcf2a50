"""The dual network simplex method for one transport problem, in whole-matrix steps.

The duals stay feasible, and tight on a forest. A pivot takes a tree that cannot balance, or a
subtree whose arc would carry a negative flow, and moves its duals until some cell lets its surplus
out or its shortfall in. From Sinkhorn's duals that takes about one pivot for each node of the
shorter side. Flows and duals are double words, so no pivot's rounding reaches the answer.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.loops import in_bursts, while_loop
from jaxgap._core.numerics import divide, finite
from jaxgap._core.sweep import least_ranked
from jaxgap._solvers.annealing import annealed
from jaxgap._solvers.assignment.problem import INT, NONE
from jaxgap._solvers.refinement import Shift
from jaxgap._solvers.transport.forest import Forest

MAX_PIVOTS_PER_NODE, _SPARE_PIVOTS = 4, 128
PIVOTS_PER_CHECK = 8
# A slack under this many roundings of a double word is a tie.
_TIE = 64


class Side(NamedTuple):
    """The rows' or columns' masses, and how much of each may stay unmoved."""

    mass: DoubleWord
    allowance: Float[Array, " size"]


class Vertex(NamedTuple):
    """Where the method stopped. The caller must check it."""

    rows: Int32[Array, " nodes"]
    columns: Int32[Array, " nodes"]
    flow: Float[Array, " nodes"]
    row_duals: Float[Array, " n"]
    column_duals: Float[Array, " m"]
    # By how much the duals, before rounding, exceed the costs: the sum of each row's mass times
    # its worst cell's excess. It is infinite if any excess is more than rounding.
    excess: Float[Array, ""]


class _State(NamedTuple):
    forest: Forest
    duals: DoubleWord
    pivots_left: Int32[Array, ""]
    excused: Bool[Array, " nodes"]  # faults that no pivot will mend, left to the caller's check


def solve(cost: Float[Array, "n m"], rows: Side, columns: Side) -> Vertex:
    n, m = cost.shape
    if n < m:  # The start places every row, so the longer side goes there.
        found = solve(cost.T, columns, rows)
        return Vertex(found[1], found[0], found.flow, found[4], found[3], found.excess)
    supply, allowance = _joined(columns._replace(mass=columns.mass.negated()), rows)
    node, side = lax.iota(INT, m + n), _sides(cost)
    # Sums of many weights have rounding of their own, which no pivot could mend.
    eps, mass = np.finfo(cost.dtype).eps, abs(supply.high)
    noise = jnp.minimum(eps * mass, _TIE * eps**2 * mass.sum()) / 2
    allowance = jnp.where(allowance > 0, jnp.maximum(allowance, noise), 0)

    def urgency(now: _State) -> Float[Array, " nodes"]:
        """Each arc's fault, weighed by the steepest-edge rule."""
        forest = now.forest
        is_root, surplus = forest.parent < 0, forest.surplus.high
        fault = jnp.where(is_root, abs(surplus), -side * surplus)
        limit = jnp.where(is_root, allowance, jnp.minimum(allowance, allowance[forest.parent]) / 4)
        length = jnp.sqrt((forest.leave - forest.enter + 1).astype(cost.dtype))
        return jnp.where((fault > limit) & ~now.excused, fault / length, 0)

    def unfinished(now: _State) -> Bool[Array, ""]:
        return (urgency(now).max() > 0) & (now.pivots_left > 0)

    def step(now: _State) -> _State:
        following = _pivot(cost, now, urgency(now).argmax().astype(INT))
        return jax.tree.map(partial(jnp.where, unfinished(now)), following, now)

    def descend(state: tuple) -> tuple:
        now = in_bursts(unfinished, step, state[0], PIVOTS_PER_CHECK)
        # A recount may show new faults. It is charged for, so that this too ends.
        pivots_left = now.pivots_left - 4 * PIVOTS_PER_CHECK
        now = now._replace(forest=now.forest.recount(supply), pivots_left=pivots_left)
        return now, unfinished(now)

    chosen, duals = _start(cost, rows.mass.high, columns.mass.high)
    budget = jnp.int32(MAX_PIVOTS_PER_NODE * (n + m) + _SPARE_PIVOTS)
    # What is left of the weights' rounding stays at the heaviest column.
    start = _State(Forest.of_stars(chosen, supply), duals, budget, node == mass[:m].argmax())
    (forest, duals, *_), _ = while_loop(lambda state: state[1], descend, (start, np.True_))
    flow = jnp.where(forest.parent < 0, 0, jnp.maximum(side * forest.surplus.high, 0))
    ends = jnp.maximum(node, forest.parent) - m, jnp.minimum(node, forest.parent)
    # Without the offset that lifts one side's duals and sinks the other's.
    level = divide((supply.high * duals.high).sum(), mass.sum())
    centred = duals.plus(DoubleWord(-side * level)).high
    excess = _excess(cost, duals, centred, rows.mass.high)
    return Vertex(ends[0].clip(0), ends[1].clip(0), flow, centred[m:], centred[:m], excess)


def _joined(columns: Any, rows: Any) -> Any:
    return jax.tree.map(lambda *sides: jnp.concatenate(sides), columns, rows)


def _sides(cost: Array) -> Float[Array, " nodes"]:
    """-1 for a column and 1 for a row."""
    n, m = cost.shape
    return jnp.where(lax.iota(INT, m + n) < m, -1, 1).astype(cost.dtype)


def _slack(cost: Array, duals: DoubleWord) -> Float[Array, "n m"]:
    m = cost.shape[1]
    rows, columns = (jax.tree.map(lambda x, at=at: x[at], duals) for at in (np.s_[m:], np.s_[:m]))
    return Shift(rows, columns).reduced(DoubleWord(cost))


def _by_cell(cost: Array, values: Array) -> Float[Array, "n m"]:
    """The sum of the values at each cell's two nodes."""
    return values[cost.shape[1] :, None] + values[None, : cost.shape[1]]


def _start(cost: Array, a: Array, b: Array) -> tuple[Int32[Array, " n"], DoubleWord]:
    """Each row's best column, under Sinkhorn's duals or the minima, whichever bound is higher."""
    n = len(cost)
    lowered = cost - finite(cost.min(1, keepdims=True))
    minima = finite(lowered.min(0))
    slack = lowered - minima[None]
    move = annealed(lambda add, start: add(start, slack, a), b, n)
    gain = (a * finite((slack - move[None]).min(1))).sum() + (b * move).sum()
    v = minima + jnp.where(gain > 0, move, 0)
    rough = jnp.concatenate([v, finite((cost - v[None]).min(1))])
    slack = _slack(cost, DoubleWord(rough, jnp.zeros_like(rough)))
    least = slack.min(1, keepdims=True)
    chosen = jnp.where(slack > least, 1, _lots(cost, jnp.int32(0))).argmin(1).astype(INT)
    u = DoubleWord(finite(cost[jnp.arange(n), chosen])).plus(DoubleWord(-v[chosen]))
    return jnp.where(least[:, 0] < np.inf, chosen, NONE), _joined(DoubleWord(v, 0 * v), u)


def _lots(cost: Array, draw: Int32[Array, ""]) -> Float[Array, "n m"]:
    """Negative numbers in a fresh order for each draw. Ties broken by lot do not cycle."""
    size = sum(cost.shape)
    keys = lax.iota("uint32", size) + draw.astype("uint32") * np.uint32(size) + 1
    for _ in range(2):
        keys *= np.uint32(0x9E3779B1)
        keys ^= keys >> 15
    return -1 - ((_by_cell(cost, keys) ** 2) >> 8).astype(cost.dtype)


def _pivot(cost: Array, now: _State, cut: Array) -> _State:
    forest, duals, pivots_left, excused = now
    m, eps = cost.shape[1], np.finfo(cost.dtype).eps
    inside, ships = forest.under(cut), forest.surplus.high[cut] > 0
    slack = _slack(cost, duals)
    tied = slack <= _by_cell(cost, _TIE * eps**2 * abs(duals.high))
    crosses = (inside[m:] == ships)[:, None] & (inside[:m] != ships)[None]
    offers = jnp.where(crosses, jnp.where(tied, _lots(cost, pivots_left), slack), np.inf)
    _, best = least_ranked(offers, lax.iota(INT, cost.size).reshape(cost.shape), (0, 1))
    row, column = m + best // m, best % m
    u, v = (jax.tree.map(lambda part, end=end: part[end], duals) for end in (row, column))
    length = DoubleWord(cost[row - m, column]).plus(u.plus(v).negated())
    # With no cell to cross by, there is no plan, or only one that uses the allowances.
    found = crosses[row - m, column] & (length.high < np.inf)
    direction = jnp.where(inside, jnp.where(ships, 1, -1) * _sides(cost), 0)
    following = _State(
        forest.regraft(cut, jnp.where(ships, row, column), jnp.where(ships, column, row)),
        duals.plus(jax.tree.map(lambda part: direction * part, length)),
        pivots_left,
        excused,
    )
    stuck = now._replace(excused=excused.at[cut].set(True))
    following = jax.tree.map(partial(jnp.where, found), following, stuck)
    return following._replace(pivots_left=pivots_left - 1)


def _excess(cost: Array, duals: DoubleWord, centred: Array, a: Array) -> Float[Array, ""]:
    eps, slack = np.finfo(cost.dtype).eps, _slack(cost, duals)
    noise = _by_cell(cost, 2 * _TIE * eps**2 * abs(duals.high))
    is_rounding = slack >= -(noise + _by_cell(cost, eps * abs(centred)))
    worst = jnp.where(slack < -noise, -slack, 0).max(1)
    return jnp.where(is_rounding.all(), (a * worst).sum(), np.inf)
