"""Exact transport between any weights."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from equinox.internal import unvmap_any
from jaxtyping import Array, ArrayLike, Bool, Float, Int32

from jaxgap._core.batching import map_problems
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.loops import cond, while_loop
from jaxgap._core.numerics import divide, finite, power_of_two
from jaxgap._core.status import Status
from jaxgap._solvers.assignment import simd
from jaxgap._solvers.assignment.match import match
from jaxgap._solvers.assignment.passes import unchecked
from jaxgap._solvers.assignment.problem import INT
from jaxgap._solvers.assignment.solve import DUAL_LIMIT
from jaxgap._solvers.refinement import Pass, Shift, no_shift, refine
from jaxgap._solvers.transport import simplex

# From this size, handing equal weights to the assignment solver repays compiling it too.
ASSIGNMENT_SIZE = 256
# How many of its own roundings a margin may be missed by, where the weights do not balance exactly.
MARGIN_ROUNDINGS = 8
# A rounding of weights in double words, in squares of one word's. Flows gather that much error.
_DOUBLE_WORD_ROUNDINGS = 64
# With this many rows a column, a problem is turned round: the simplex is quick along rows.
_TALL = 2
# The share of the duals' size by which their value may differ from the plan's, in roundings.
_DUALITY_ROUNDINGS = 64
# Prices stay this far below the largest float.
_HEADROOM = 256
# A CPU prepares and checks this many cells of small problems at once.
_BLOCK_CELLS = 2**16


class ExactPlan(NamedTuple):
    """A least-cost plan, with duals whose sums lie under the cost and meet it on the plan."""

    plan: Float[Array, "rows columns"]
    row_duals: Float[Array, " rows"]
    column_duals: Float[Array, " columns"]
    status: Int32[Array, ""]


class _Basis(NamedTuple):
    """The cells that a plan may use. Filler carries nothing."""

    rows: Int32[Array, " cells"]
    columns: Int32[Array, " cells"]
    flow: Float[Array, " cells"]
    status: Int32[Array, ""]


def weight_rounding(a: DoubleWord, b: DoubleWord) -> float:
    """The share by which rounding may have changed these weights."""
    eps = float(max(np.finfo(side.high.dtype).eps for side in (a, b)))
    return eps if a.low is None or b.low is None else _DOUBLE_WORD_ROUNDINGS * eps**2


@partial(jax.jit, static_argnames="rounding")
def exact_plan(
    cost: DoubleWord,
    a: DoubleWord,
    b: DoubleWord,
    detail: ArrayLike = np.inf,
    rounding: float | None = None,
) -> ExactPlan:
    """Solve one problem, without gradients or errors. `detail` is as in `refine`.

    The weights are non-negative, and `b` is scaled to the sum of `a`. Their `rounding` is by
    default their `weight_rounding`. Where a weight is zero the costs may be anything.
    """
    dtype = jnp.result_type(cost.high, a.high, b.high)
    roundings = (
        rounding or weight_rounding(a, b),
        weight_rounding(*(DoubleWord(w.high) for w in (a, b))),
    )
    problem = jax.tree.map(lambda part: jnp.asarray(part, dtype), (cost, a, b, detail))
    together = _BLOCK_CELLS // cost.high.size
    return map_problems(partial(_solve, roundings), problem, 0, together)


def _solve(
    roundings: tuple[float, float], cost: DoubleWord, a: DoubleWord, b: DoubleWord, detail: Array
) -> ExactPlan:
    a, b, shares = _balanced(a, b, *roundings)
    if len(a.high) <= _TALL * len(b.high):
        return _solve_balanced(cost, a, b, shares, detail)
    plan, v, u, status = _solve_balanced(jax.tree.map(jnp.transpose, cost), b, a, shares, detail)
    return ExactPlan(plan.T, u, v, status)


def _balanced(
    a: DoubleWord, b: DoubleWord, rounding: float, eps: float
) -> tuple[DoubleWord, DoubleWord, Float[Array, " 2"]]:
    """Weights with equal sums, and the share that each may leave unmoved: at first, and at most."""
    supply, demand = a.total(), b.total()
    excess = divide(supply.minus(demand), demand.high)
    # Counts that balance exactly have not been rounded, and get an exact plan.
    counts = _are_counts(a, eps) & _are_counts(b, eps) & (excess == 0)
    # They may have been rounded and then widened, if they fit one word or their sums differ.
    is_narrow = (a.remainder == 0).all() & (b.remainder == 0).all()
    first, most = rounding + eps * abs(excess), jnp.where(is_narrow, eps, abs(excess).clip(max=eps))
    shares = MARGIN_ROUNDINGS * jnp.stack([first, jnp.maximum(first, most)])
    sides = DoubleWord(a.high, a.remainder), b.plus(DoubleWord(b.high * excess))
    return *sides, jnp.where(counts, 0, shares)


def _solve_balanced(
    cost: DoubleWord, a: DoubleWord, b: DoubleWord, shares: Array, detail: Array
) -> ExactPlan:
    n, m = cost.high.shape
    unit = power_of_two(a.high.sum() / 2)
    masses = _Masses(jax.tree.map(lambda *sides: _by_node(*sides) / unit, a, b), shares, unit)

    def live() -> DoubleWord:
        return cost.where((a.high > 0)[:, None] & (b.high > 0)[None], np.inf)

    def solve(shift: Shift, is_first: Array) -> Pass:
        shifted = unvmap_any(~is_first) | (cost.low is not None)
        reduced = cond(shifted, lambda: shift.reduced(live()), lambda: live().high)
        by_simplex = partial(_by_simplex, reduced, masses, ~is_first)
        if n != m or n < ASSIGNMENT_SIZE:
            basis, u, v = by_simplex()
        else:
            by_assignment = partial(_by_assignment, reduced, a.high[0], _count_nodes(n, m))
            basis, u, v = cond(_all_equal(a) & _all_equal(b), by_assignment, by_simplex)
        rows, columns, flow, status = basis
        used = jnp.where(flow > 0, cost.high[rows, columns], np.nan)
        prices = jnp.where(flow > 0, jnp.maximum(abs(u[rows]), abs(v[columns])), 0)
        return Pass(basis, u, v, used, prices, jnp.zeros(m, bool), status == Status.OK)

    cells = jnp.zeros(_count_nodes(n, m), INT)
    blank = _Basis(cells, cells, cells.astype(cost.high.dtype), jnp.int32(0))
    # Costs with more digits than one float holds may owe them to an offset.
    start = no_shift(a.high, b.high) if cost.low is None else Shift.to_minima(live())
    basis, duals = refine(solve, blank, start, detail)
    plan = jnp.zeros_like(cost.high).at[basis.rows, basis.columns].add(basis.flow)

    def price_the_empty(u: Array, v: Array) -> tuple[Array, Array]:
        u = _best_duals(cost.high, u, v, a.high > 0, b.high > 0)
        return u, _best_duals(cost.high.T, v, u, b.high > 0, a.high >= 0)

    known = duals.rows.high, duals.columns.high
    has_empty = unvmap_any(~((a.high > 0).all() & (b.high > 0).all()))
    u, v = cond(has_empty, lambda: price_the_empty(*known), lambda: known)
    return ExactPlan(plan, u, v, basis.status)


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


def _are_counts(weights: DoubleWord, eps: float) -> Bool[Array, ""]:
    """Whether the weights are whole, and small enough for their type to tell."""
    largest = 1 / eps if weights.low is None else eps**-1.5
    whole = (weights.high == jnp.round(weights.high)) & (weights.remainder % 1 == 0)
    has_room = (weights.low is not None) & (weights.high.sum() <= eps**-2)
    return whole.all() & (has_room | (weights.high <= 2 * largest).all())


def _by_assignment(cost: Array, weight: Array, cells: int) -> tuple[_Basis, Array, Array]:
    columns, u, v, status = match(DoubleWord(cost), strategy=unchecked)
    parts = jnp.arange(len(cost), dtype=INT), columns, jnp.full_like(u, weight)
    return _Basis(*(jnp.pad(part, (0, cells - len(cost))) for part in parts), status=status), u, v


def _by_simplex(cost: Array, masses: _Masses, safely: Array) -> tuple[_Basis, Array, Array]:
    """A quick start is tried first, and a safe one if that fails a check or costs digits."""
    n, m = cost.shape
    width, info = max(m, simd.LANES), np.finfo(cost.dtype)
    padded = jnp.pad(cost, ((0, 0), (0, width - m)), constant_values=np.inf)
    mass = masses.mass.high

    def attempt(state: tuple) -> tuple:
        safe = state[0] > 0
        allowance = masses.shares[(state[-1] != Status.OK).astype(INT)] * mass
        u = finite((cost - jnp.where(safe, 0, finite(cost).mean(0)[None])).min(1))
        v = finite((cost - u[:, None]).min(0))
        slack = finite(cost - u[:, None] - v[None])
        # Any price will do that rounding does not hide, even with no slack anywhere.
        level = (abs(u).max() + abs(v).max()) / 1024 + 1024 * info.tiny
        least = cond(
            unvmap_any(safe), lambda: jnp.where(slack > 0, slack, np.inf).min(), lambda: level
        )
        price = jnp.where(safe, least / simplex.PRICE_GROWTH, slack.mean())
        price = jnp.where((price > 0) & (price < np.inf), price, level)
        enough, highest = (slack.max() + level) * (n + m), info.max / _HEADROOM
        price, ceiling = jnp.minimum(price, highest), jnp.minimum(enough, highest)
        network = simplex.Network(padded, masses.mass, allowance, _by_node(u, v), price, ceiling)
        tree, status = map_problems(partial(simd.as_one_function, simplex.solve), (network,), 0)
        flow = jnp.where(tree.parent == tree.root, 0, tree.flow.high)
        paid, earned = flow * finite(tree.cost), mass * tree.dual
        size = abs(earned).sum()
        rounding = _DUALITY_ROUNDINGS * info.eps * size + (allowance * abs(tree.dual)).sum()
        proved = abs((paid - earned).sum()) <= rounding + info.tiny
        status = jnp.where((status == Status.OK) & ~proved, Status.NOT_CONVERGED, status)
        overflows = (status == Status.INFEASIBLE) & (ceiling < enough)
        status = jnp.where(overflows, Status.INVALID_INPUT, status)
        # At too high a price, what is only the weights' rounding crosses a huge cost.
        spent = jnp.where(flow > allowance.sum() / 4, abs(paid), 0).sum()
        precise = (status == Status.OK) & (size <= DUAL_LIMIT * spent)
        return state[0] + 1 + precise, tree.parent, flow, tree.dual, status.astype("int32")

    blank: tuple = (safely.astype("int32"), mass.astype(INT), mass, mass, np.int32(0))
    _, parent, flow, dual, status = while_loop(lambda state: state[0] < 2, attempt, blank)
    node = jnp.arange(len(mass), dtype=INT)
    rows, columns = jnp.maximum(node, parent) - width, jnp.minimum(node, parent)
    basis = _Basis(rows.clip(0, n - 1), columns.clip(0, m - 1), flow * masses.unit, status)
    return basis, dual[width:][:n], dual[:m]


def _best_duals(cost: Array, duals: Array, others: Array, kept: Array, priced: Array) -> Array:
    """The rows' duals: as they are if `kept`, or else the most that the `priced` columns allow."""
    slack = jnp.where(priced[None] & (cost > -np.inf), cost - others[None], np.inf)
    return jnp.where(kept, duals, finite(slack.min(1)))
