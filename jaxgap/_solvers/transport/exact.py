"""Exact transport between any weights."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from equinox.internal import unvmap_all, unvmap_any
from jaxtyping import Array, ArrayLike, Bool, Float, Int32

from jaxgap._core.batching import finish_on_host, in_turn_on_cpu, map_problems, over_batch
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.loops import cond, while_loop
from jaxgap._core.numerics import finite, power_of_two
from jaxgap._core.platforms import by_platform
from jaxgap._core.status import Status
from jaxgap._solvers.annealing import annealed_for_few
from jaxgap._solvers.assignment import simd
from jaxgap._solvers.assignment.match import match
from jaxgap._solvers.assignment.passes import unchecked
from jaxgap._solvers.assignment.problem import INT
from jaxgap._solvers.assignment.solve import DUAL_LIMIT
from jaxgap._solvers.refinement import Pass, Shift, no_shift, refine
from jaxgap._solvers.transport import dual_simplex, simplex
from jaxgap._solvers.transport.cells import AbstractCells, Entries, Table
from jaxgap._solvers.transport.proof import Account, meets_margin
from jaxgap._solvers.transport.weights import balanced, weight_rounding, word_rounding

# From this size, handing equal weights to the assignment solver repays compiling it too.
ASSIGNMENT_SIZE = 256
# With this many rows a column, a problem is turned round: the simplex is quick along rows.
_TALL = 2
# With this many times as many on one side, those are the rows whichever side they came as. Each is
# then a leaf of the tree, and cheap to hang there if the columns' duals are nearly right.
_LOPSIDED = 16
# Those duals are off by about this share of the mean slack.
_LOPSIDED_PRICE = 0.01
# `DUAL_LIMIT` for duals in double words, whose harm to the plan is measured apart.
_WIDE_DUAL_LIMIT = 2048
# Prices stay this far below the largest float.
_HEADROOM = 256
# A CPU prepares and checks this many cells of small problems at once.
_BLOCK_CELLS = 2**16


class ExactPlan(NamedTuple):
    """A least-cost plan, with duals whose sums lie under the cost and meet it on the plan."""

    plan: Float[Array, "*cells"]
    row_duals: Float[Array, " rows"]
    column_duals: Float[Array, " columns"]
    status: Int32[Array, ""]


class _Basis(NamedTuple):
    """The cells that a plan may use. Filler carries nothing."""

    rows: Int32[Array, " cells"]
    columns: Int32[Array, " cells"]
    # Where they stand among the costs.
    at: tuple[Int32[Array, " cells"], ...]
    flow: Float[Array, " cells"]
    status: Int32[Array, ""]


@partial(jax.jit, static_argnames="rounding")
def exact_plan(
    cost: DoubleWord,
    a: DoubleWord,
    b: DoubleWord,
    detail: ArrayLike = np.inf,
    rounding: float | None = None,
    entries: Entries | None = None,
) -> ExactPlan:
    """Solve one problem, without gradients or errors. `detail` is as in `refine`.

    The weights are non-negative, and `b` is scaled to the sum of `a`. Their `rounding` is by
    default their `weight_rounding`. Where a weight is zero the costs may be anything. With
    `entries` the costs and the plan are a list, which an accelerator hands to its host.
    """
    dtype = jnp.result_type(cost.high, a.high, b.high)
    roundings = rounding or weight_rounding(a, b), word_rounding(a, b)
    problem = jax.tree.map(lambda part: jnp.asarray(part, dtype), (cost, a, b, detail))
    if entries is not None:
        return over_batch(partial(_solve_lists, roundings), None, (entries, *problem), 0)
    together = _BLOCK_CELLS // cost.high.size
    return map_problems(partial(_solve, roundings), problem, 0, together)


def _solve_lists(roundings: tuple[float, float], _: None, problems: tuple) -> ExactPlan:
    def solve(entries: Entries, cost: DoubleWord, a: Any, b: Any, detail: Array) -> ExactPlan:
        a, b, shares = balanced(a, b, *roundings)
        return _solve_balanced(partial(_by_simplex, entries), entries, cost, a, b, shares, detail)

    return in_turn_on_cpu(solve, problems)


def _solve(
    roundings: tuple[float, float], cost: DoubleWord, a: DoubleWord, b: DoubleWord, detail: Array
) -> ExactPlan:
    a, b, shares = balanced(a, b, *roundings)
    n, m = cost.high.shape
    is_turned = m >= _LOPSIDED * n or _TALL * m < n < _LOPSIDED * m
    if not is_turned:
        return _solve_balanced(_by_best_method, Table((n, m)), cost, a, b, shares, detail)
    turned = Table((m, n)), jax.tree.map(jnp.transpose, cost), b, a
    plan, v, u, status = _solve_balanced(_by_best_method, *turned, shares, detail)
    return ExactPlan(plan.T, u, v, status)


def _solve_balanced(
    method: Callable,
    cells: AbstractCells,
    cost: DoubleWord,
    a: DoubleWord,
    b: DoubleWord,
    shares: Array,
    detail: Array,
) -> ExactPlan:
    n, m = cells.shape
    unit = power_of_two(a.high.sum() / 2)
    masses = _Masses(jax.tree.map(lambda *sides: _by_node(*sides) / unit, a, b), shares, unit)

    def live() -> DoubleWord:
        return cost.where(cells.between(a.high > 0, b.high > 0), np.inf)

    def solve(shift: Shift, is_first: Array) -> Pass:
        shifted = unvmap_any(~is_first) | (cost.low is not None)
        reduced = cond(shifted, lambda: cells.reduced(live(), shift), lambda: live().high)
        basis, u, v = method(reduced, masses, ~is_first)
        rows, columns, at, flow, status = basis
        used = jnp.where(flow > 0, cost.high[at], np.nan)
        prices = jnp.where(flow > 0, jnp.maximum(abs(u[rows]), abs(v[columns])), 0)
        return Pass(basis, u, v, used, prices, jnp.zeros(m, bool), status == Status.OK)

    index = jnp.zeros(_count_nodes(n, m), INT)
    flow = index.astype(cost.high.dtype)
    blank = _Basis(index, index, (index,) * cost.high.ndim, flow, jnp.int32(0))
    # Costs with more digits than one float holds may owe them to an offset.
    start = no_shift(a.high, b.high) if cost.low is None else cells.minima(live())
    basis, duals = refine(solve, blank, start, detail)
    plan = jnp.zeros_like(cost.high).at[basis.at].add(basis.flow)

    def most_allowed(side: int, others: Array, priced: Array) -> Array:
        counts = cells.spread(1 - side, priced) & (cost.high > -np.inf)
        slack = jnp.where(counts, cost.high - cells.spread(1 - side, others), np.inf)
        return finite(cells.least(side, slack))

    def price_the_empty(u: Array, v: Array) -> tuple[Array, Array]:
        u = jnp.where(a.high > 0, u, most_allowed(0, v, b.high > 0))
        return u, jnp.where(b.high > 0, v, most_allowed(1, u, a.high >= 0))

    known = duals.rows.high, duals.columns.high
    has_empty = unvmap_any(~((a.high > 0).all() & (b.high > 0).all()))
    u, v = cond(has_empty, lambda: price_the_empty(*known), lambda: known)
    return ExactPlan(plan, u, v, basis.status)


def _by_best_method(cost: Array, masses: "_Masses", safely: Array) -> tuple[_Basis, Array, Array]:
    """For a whole table."""
    n, m = cost.shape
    on_cpu = partial(_by_simplex, Table((n, m)))
    by_simplex = partial(by_platform, on_cpu, _by_dual_simplex, cost, masses, safely)
    if n != m or n < ASSIGNMENT_SIZE:
        return by_simplex()
    mass = jax.tree.map(itemgetter(slice(-2)), masses.mass)
    sides = (jax.tree.map(itemgetter(at), mass) for at in (slice(m), slice(m, None)))
    by_assignment = partial(_by_assignment, cost, mass.high[m] * masses.unit, _count_nodes(n, m))
    # For a whole batch at once, since under `vmap` both branches would run.
    is_even = unvmap_all(jnp.logical_and(*map(_all_equal, sides)))
    return cond(is_even, by_assignment, by_simplex)


def _all_equal(weights: DoubleWord) -> Bool[Array, ""]:
    first = jax.tree.map(lambda part: part[0], weights)
    return (first.high > 0) & (weights.minus(first) == 0).all()


def _count_nodes(n: int, m: int) -> int:
    return max(m, simd.LANES) + n + 2


def _by_node(rows: Array, columns: Array) -> Array:
    padding = _count_nodes(len(rows), len(columns)) - len(rows) - len(columns) - 2
    return jnp.concatenate([jnp.pad(columns, (0, padding)), jnp.pad(rows, (0, 2))])


class _Masses(NamedTuple):
    """The weights by node, in units of a power of two, and the shares that may stay unmoved."""

    mass: DoubleWord
    shares: Float[Array, " 2"]
    unit: Float[Array, ""]


def _by_assignment(cost: Array, weight: Array, cells: int) -> tuple[_Basis, Array, Array]:
    columns, u, v, status = match(DoubleWord(cost), strategy=unchecked)
    parts = jnp.arange(len(cost), dtype=INT), columns, jnp.full_like(u, weight)
    rows, columns, flow = (jnp.pad(part, (0, cells - len(cost))) for part in parts)
    return _Basis(rows, columns, (rows, columns), flow, status), u, v


def _by_simplex(
    cells: AbstractCells, cost: Array, masses: _Masses, safely: Array
) -> tuple[_Basis, Array, Array]:
    """A quick start is tried first, and a safe one if that fails a check or costs digits."""
    (n, m), blocks, info = cells.shape, cells.blocks(cost), np.finfo(cost.dtype)
    mass, width = masses.mass.high, blocks.width
    guess = cells.mean(1, finite(cost))
    is_lopsided = cost.ndim == 2 and n >= _LOPSIDED * m
    if is_lopsided:
        guess = annealed_for_few(cost, mass[width:][:n], mass[:m], guess)

    def attempt(state: tuple) -> tuple:
        safe = state[0] > 0
        allowance = masses.shares[(state[-1] != Status.OK).astype(INT)] * mass
        u = finite(cells.least(0, cost - cells.spread(1, jnp.where(safe, 0, guess))))
        v = finite(cells.least(1, cost - cells.spread(0, u)))
        slack = finite(cost - cells.spread(0, u) - cells.spread(1, v))
        # Any price will do that rounding does not hide, even with no slack anywhere.
        level = (abs(u).max() + abs(v).max()) / 1024 + 1024 * info.tiny
        least = cond(
            unvmap_any(safe), lambda: jnp.where(slack > 0, slack, np.inf).min(), lambda: level
        )
        price = jnp.where(
            safe,
            least / simplex.PRICE_GROWTH,
            slack.mean() * (_LOPSIDED_PRICE if is_lopsided else 1),
        )
        price = jnp.where((price > 0) & (price < np.inf), price, level)
        enough, highest = (slack.max() + level) * (n + m), info.max / _HEADROOM
        price, ceiling = jnp.minimum(price, highest), jnp.minimum(enough, highest)
        network = simplex.Network(blocks, masses.mass, allowance, _by_node(u, v), price, ceiling)
        tree, status = map_problems(partial(simd.as_one_function, simplex.solve), (network,), 0)
        flow = jnp.where(tree.parent == tree.root, 0, tree.flow.high)
        proved, size, spent, _ = Account.of(flow, finite(tree.cost), mass, tree.dual, allowance)
        status = jnp.where((status == Status.OK) & ~proved, Status.NOT_CONVERGED, status)
        overflows = (status == Status.INFEASIBLE) & (ceiling < enough)
        status = jnp.where(overflows, Status.INVALID_INPUT, status)
        # At too high a price, what is only the weights' rounding crosses a huge cost.
        precise = (status == Status.OK) & (size <= DUAL_LIMIT * spent)
        return (
            state[0] + 1 + precise,
            tree.parent,
            tree.cost,
            flow,
            tree.dual,
            status.astype("int32"),
        )

    blank: tuple = (safely.astype("int32"), mass.astype(INT), mass, mass, mass, np.int32(0))
    _, parent, paid, flow, dual, status = while_loop(lambda state: state[0] < 2, attempt, blank)
    node = jnp.arange(len(mass), dtype=INT)
    rows, columns = jnp.maximum(node, parent) - width, jnp.minimum(node, parent)
    rows, columns = rows.clip(0, n - 1), columns.clip(0, m - 1)
    at = cells.locate(rows, columns, paid, cost)
    basis = _Basis(rows, columns, at, flow * masses.unit, status)
    return basis, dual[width:][:n], dual[:m]


def _by_dual_simplex(cost: Array, masses: _Masses, safely: Array) -> tuple[_Basis, Array, Array]:
    """For accelerators. What fails a check, as any problem with no plan does, goes to the CPU."""
    (n, m), mass, eps = cost.shape, masses.mass.high, np.finfo(cost.dtype).eps
    allowance, width = masses.shares[0] * mass, len(mass) - n - 2
    by_node = dual_simplex.Side(masses.mass, allowance)
    sides = [jax.tree.map(itemgetter(at), by_node) for at in (slice(width, -2), slice(m))]
    *cells, u, v, excess = dual_simplex.solve(cost, *sides)
    rows, columns, flow = (jnp.pad(part, (0, len(mass) - n - m)) for part in cells)
    plan = jnp.zeros_like(cost).at[rows, columns].add(flow)
    moved = jax.tree.map(_by_node, DoubleWord(plan).total(), DoubleWord(plan.T).total())
    prices = jnp.where(flow > 0, cost[rows, columns], 0)
    proved, size, spent, is_slight = Account.of(flow, prices, mass, _by_node(u, v), allowance)
    # The weights' rounding must not cross a huge cost. A light node's own mass may.
    is_slight &= 2 * flow < jnp.minimum(mass[width + rows], mass[columns])
    stray = jnp.where(is_slight, abs(flow * prices), 0).sum()
    precise = (excess + stray <= DUAL_LIMIT * eps * spent) & (size <= _WIDE_DUAL_LIMIT * spent)
    done = meets_margin(moved, masses.mass, allowance).all() & proved & precise & (size < np.inf)
    found = _Basis(rows, columns, (rows, columns), flow * masses.unit, jnp.int32(Status.OK)), u, v
    return finish_on_host(partial(_by_simplex, Table((n, m))), (cost, masses, safely), found, done)
