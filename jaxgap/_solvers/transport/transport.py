"""The public `transport`: exact or entropic, between any weights."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, DTypeLike, Float, Int32

from jaxgap._core.broadcast import broadcast
from jaxgap._core.cores import across_cores
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.envelope import envelope
from jaxgap._core.inputs import as_costs, as_numbers
from jaxgap._core.labels import Aligner
from jaxgap._core.numerics import divide, finite
from jaxgap._core.programs import releasing_programs
from jaxgap._core.slopes import slope_only
from jaxgap._core.sparse import Pattern, is_sparse, read_costs
from jaxgap._core.status import Check, Status, nan_unless_ok, raise_on_failure, status_of
from jaxgap._core.trees import replace
from jaxgap._solvers.prices import Prices, Unmatched, check_shapes, read_prices
from jaxgap._solvers.refinement import integer_detail
from jaxgap._solvers.transport.cells import AbstractCells, Entries, Table
from jaxgap._solvers.transport.entropic import (
    as_epsilon,
    check_convergence,
    check_epsilon,
    entropic_value,
)
from jaxgap._solvers.transport.exact import ExactPlan, exact_plan
from jaxgap._solvers.transport.host import on_few_shapes
from jaxgap._solvers.transport.listed import listed_entropic_value
from jaxgap._solvers.transport.partial import (
    bordered_costs,
    bordered_weights,
    check_live_prices,
    refuse_fewest,
    without_border,
)
from jaxgap._solvers.transport.weights import weight_rounding

# Weights are often normalised in float32, whatever the precision that they arrive in.
_SUM_TOLERANCE = 1e-5
_INFEASIBLE = (
    "The forbidden cells (+inf, or absent) leave no plan that moves `a` to `b`: allow more cells, "
    "or pass `unmatched`, a finite price for the mass that is left."
)
_OWED = "Not all the mass that `unmatched` prices at +inf can be moved. Give finite prices."
_UNEQUAL = (
    "`a` sums to {a:.7g} and `b` to {b:.7g}: divide each by its sum, correct them, or pass "
    "`unmatched`, a price for the mass that is left."
)
_OVERFLOWS = "Sums of the costs overflow. Rescale `cost`, and forbid cells with +inf."


class Transport(eqx.Module):
    r"""An optimal plan, with duals $u$ and $v$. A failed problem holds NaN.

    For the exact problem the duals prove the plan optimal: $u_i + v_j \le C_{ij}$ everywhere, with
    equality where mass moves. For the entropic one,
    $P_{ij} = a_i b_j \exp((u_i + v_j - C_{ij}) / \varepsilon) / \sum_{kl} P_{kl}$.

    Attributes:
        value: The least cost, which is $a \cdot u + b \cdot v$.
        plan: The mass moved from each row to each column. For a sparse cost it is a matrix of the
            same kind, or for `Candidates` an array like their costs.
        row_duals: $u$.
        column_duals: $v$.
        status: A `Status` for each problem.

    Examples:
        >>> jg.transport([[1, 3], [4, 1]], [2, 1], [1, 2]).plan.tolist()
        [[1.0, 1.0], [0.0, 1.0]]
    """

    value: Float[Array, "*batch"]
    plan: Any
    row_duals: Float[Array, "*batch n"]
    column_duals: Float[Array, "*batch m"]
    status: Int32[Array, "*batch"]


@releasing_programs
def transport(
    cost: Any,
    a: Any = None,
    b: Any = None,
    epsilon: Any = 0.0,
    *,
    unmatched: Unmatched = None,
    throw: bool = True,
) -> Transport:
    r"""Move the weights `a` onto the weights `b` at the least cost.

    The value is the minimum, over plans $P$ with row sums $a$ and column sums $b$, of

    $$\sum_{ij} P_{ij} \left(C_{ij} + \varepsilon \log \frac{P_{ij} \sum_k a_k}{a_i b_j}\right).$$

    Its gradient is the plan in the cost, and the duals (up to a constant) in the weights. With
    `epsilon > 0` the plan and the duals are differentiable too, and so Hessians are right. With
    `epsilon=0` or a sparse cost, those derivatives raise an error.

    Args:
        cost: Costs of shape `(..., n, m)`. `+inf` forbids a cell. Leading axes are a batch.
            In a SciPy or JAX sparse matrix, or `Candidates`, an absent entry is forbidden.
        a: Non-negative weights or counts, of shape `(..., n)`. The default is uniform,
            with the sum of `b` or else 1.
        b: The same, of shape `(..., m)`, with the same sum as `a` unless `unmatched` is given.
        epsilon: The weight of the entropy, in the unit of the cost. A plain 0 is exact.
        unmatched: The price of each unit of mass that stays where it is: one number, or a tuple
            `(rows, columns)` of numbers or arrays. The plan's sums are then at most `a` and `b`,
            the value includes the prices, and its gradient in them is the mass left.
        throw: If False, a failed problem gets NaN and its own `status` instead of raising.

    Returns:
        The value, plan, duals and status.

    Raises:
        SolveError: On NaN costs, bad weights, or if the forbidden cells leave no plan.

    Examples:
        >>> cost = jnp.array([[0.0, 1.0], [1.0, 0.0]])
        >>> float(jg.transport(cost, [0.75, 0.25], [0.5, 0.5]).value)
        0.25
        >>> jg.transport(cost, [3, 1], [1, 2], unmatched=0.25).plan.tolist()
        [[1.0, 0.0], [0.0, 1.0]]
        >>> print(jg.transport(cost, epsilon=1.0).plan.round(2))
        [[0.37 0.13]
         [0.13 0.37]]
    """
    align = Aligner()
    sparse = read_costs("cost", cost) if is_sparse(cost) else None
    cost = sparse.outline() if sparse else as_numbers("cost", align("cost", cost, "rows columns"))
    a, b = (
        None if side is None else as_numbers(name, align(name, side, axis))
        for name, side, axis in (("a", a, "rows"), ("b", b, "columns"))
    )
    epsilon, prices = as_epsilon(epsilon), read_prices(unmatched, align)
    batch = check_shapes(
        prices,
        cost=(cost, "rows columns"),
        a=(a, "rows"),
        b=(b, "columns"),
        epsilon=(epsilon, ""),
    )
    if 0 in cost.shape[-2:] and (prices is None or sparse):
        raise ValueError(f"`cost` has shape {cost.shape}, but needs at least one row and column.")
    solve = partial(_solve_batch, batch, epsilon, prices)
    if sparse:
        result, checks = solve(sparse.values, a, b, sparse.pattern)
    elif prices is None and not batch:
        result, checks = on_few_shapes(solve, cost, a, b, epsilon is None)
    else:
        result, checks = solve(cost, a, b)
    result = raise_on_failure(result, checks) if throw else result
    return replace(result, plan=sparse.like(result.plan)) if sparse else result


def _solve_batch(
    batch: tuple[int, ...],
    epsilon: Array | None,
    prices: Prices | None,
    cost: Any,
    a: Any,
    b: Any,
    pattern: Pattern | None = None,
) -> tuple[Transport, list[Check]]:
    whole, axes = not jnp.issubdtype(cost.dtype, jnp.floating), 1 if pattern else 2
    detail = integer_detail(sum(pattern.shape if pattern else cost.shape[-2:])) if whole else np.inf
    sides, prices = (as_margin("a", a), as_margin("b", b)), prices and prices.as_words(cost)
    arguments = as_costs("cost", cost), *sides, epsilon, detail, prices, pattern
    cells = math.prod(cost.shape[-axes:])
    return across_cores(solve_transport, batch, cells, (axes, 1, 1, 0, 0, 1, 1), *arguments)


def as_margin(name: str, weights: Any) -> DoubleWord | None:
    return None if weights is None else as_costs(name, weights)


@jax.jit
def solve_transport(
    cost: DoubleWord,
    a: DoubleWord | None,
    b: DoubleWord | None,
    epsilon: Array | None,
    detail: ArrayLike = np.inf,
    prices: Prices | None = None,
    pattern: Pattern | None = None,
) -> tuple[Transport, list[Check]]:
    """`transport` for arrays of the right shapes. It never raises; `epsilon=None` is exact."""
    refuse_fewest(prices)
    a, b = complete_weights(
        a, b, pattern.shape if pattern else cost.high.shape[-2:], cost.high.dtype
    )
    dtype = jnp.result_type(cost.high, a.high, b.high)
    cost, epsilon, prices = jax.tree.map(lambda part: part.astype(dtype), (cost, epsilon, prices))
    problem = cost, a, b, epsilon, jnp.asarray(detail, dtype), prices
    if pattern is None:
        solve = partial(_solve_one, Table(cost.high.shape[-2:]), [])
        return broadcast(solve, [2, 1, 1, 0, 0, 1], *problem)
    return broadcast(_solve_listed, [1, 1, 1, 1, 0, 0, 1], pattern, *problem)


def _solve_listed(pattern: Pattern, cost: DoubleWord, *rest: Any) -> tuple[Transport, list[Check]]:
    checks, inside = [pattern.check(cost.high != jnp.inf)], pattern.among(None, None)
    # One more, so that there is always a cell.
    places = (jnp.pad(jnp.where(inside, x, 0), (0, 1)) for x in (pattern.rows, pattern.columns))
    cost = jax.tree.map(partial(jnp.pad, pad_width=(0, 1)), cost)
    cost = cost.where(jnp.pad(inside, (0, 1)), jnp.inf)
    found, checks = _solve_one(Entries(pattern.shape, *places), checks, cost, *rest)
    return replace(found, plan=found.plan[:-1]), checks


def complete_weights(
    a: DoubleWord | None, b: DoubleWord | None, shape: tuple[int, ...], dtype: DTypeLike
) -> tuple[DoubleWord, DoubleWord]:
    """A missing side is uniform, with the other's sum or else a sum of one."""
    given = b if a is None else a
    total = jnp.ones(1, dtype) if given is None else given.high.sum(axis=-1, keepdims=True)
    evens = [(total / max(size, 1)).repeat(size, axis=-1) for size in shape]
    # Equal weights are exact but for their sum, and so as precise as the other side's.
    is_wide = given is not None and given.low is not None
    even_a, even_b = (DoubleWord(even, jnp.zeros_like(even) if is_wide else None) for even in evens)
    return even_a if a is None else a, even_b if b is None else b


def _solve_one(
    inner: AbstractCells,
    checks: list[Check],
    cost: DoubleWord,
    a: DoubleWord,
    b: DoubleWord,
    epsilon: Array | None,
    detail: Array,
    prices: Prices | None,
) -> tuple[Transport, list[Check]]:
    checks = checks + _check_inputs(inner, cost.high, a.high, b.high, prices)
    checks += [] if epsilon is None else [check_epsilon(epsilon)]
    # A bad problem is swapped for an easy one, which keeps NaN out of its neighbours' gradients.
    valid = status_of(checks) == Status.OK
    given = cost if prices is None else bordered_costs(inner, cost, prices)
    cells = inner if prices is None else inner.with_border()
    entries = cast(Entries, cells) if cost.high.ndim == 1 else None
    cost = given.where(jnp.isfinite(given.high), jnp.inf).where(valid, 0)
    # With no mass, the exact solver reads no cost, and so needs no clean copy of them.
    rounding, filler = weight_rounding(a, b), float(epsilon is not None)
    a, b = a.where(valid, filler), b.where(valid, filler)
    a, b = (a, b) if prices is None else bordered_weights(a, b)
    if epsilon is None:
        answer, failures = _exact(
            cost.high, a.high, b.high, partial(exact_plan, given, a, b, detail, rounding, entries)
        )
    else:
        weights = (side.high.astype(epsilon.dtype) for side in (a, b))
        epsilon = jnp.where(valid, epsilon, 1)
        answer, failures = _entropic(entries, cost, *weights, epsilon=epsilon)
    if prices is not None:  # Only an infinite price can leave the bordered table without a plan.
        answer = without_border(inner, answer, cost.high, a.high, b.high, epsilon)
        failures[0] = Check(failures[0].failed, Status.INFEASIBLE, _OWED)
    checks += [*failures, Check(~jnp.isfinite(answer[0]), Status.INVALID_INPUT, _OVERFLOWS)]
    status = status_of(checks)
    return Transport(*(nan_unless_ok(part, status) for part in answer), status), checks  # pyright: ignore[reportCallIssue]


def _check_inputs(
    cells: AbstractCells, cost: Array, a: Array, b: Array, prices: Prices | None
) -> list[Check]:
    live = cells.between(a > 0, b > 0)
    sums = {"a": a.sum(), "b": b.sum()}
    faults = {
        "`a` must hold finite, non-negative weights.": ~jnp.all((a >= 0) & (a < jnp.inf)),
        "`b` must hold finite, non-negative weights.": ~jnp.all((b >= 0) & (b < jnp.inf)),
        "The weights' sum overflows: give them in a larger unit.": ~(
            sums["a"] + sums["b"] < jnp.inf
        ),
        _UNEQUAL: ~(jnp.abs(sums["a"] - sums["b"]) <= _SUM_TOLERANCE * sums["a"])
        & (prices is None),
        "`cost` holds NaN or -inf. Use +inf to forbid a cell.": jnp.any(live & ~(cost > -jnp.inf)),
    }
    checks = [Check(bad, Status.INVALID_INPUT, message, sums) for message, bad in faults.items()]
    return checks if prices is None else [*checks, check_live_prices(prices, a, b)]


def _exact(
    cost: Array, a: Array, b: Array, solve: Callable[[], ExactPlan]
) -> tuple[tuple, list[Check]]:
    demand = b * divide(a.sum(), b.sum())

    def lagrangian(optimum: ExactPlan) -> Array:
        # The plan meets its margins, so the duals add a slope in the weights and no value.
        return (
            jnp.sum(optimum.plan * jnp.where(optimum.plan > 0, cost, 0))
            + jnp.sum(optimum.row_duals * slope_only(a))
            + jnp.sum(optimum.column_duals * slope_only(demand))
        )

    # The plan moves with the weights, and the duals with the cost.
    value, found = envelope(lagrangian, lambda: jax.tree.map(finite, solve()), "unknown")
    stalled = "The exact solver could not prove its plan optimal at this precision. Use float64."
    return (value, found.plan, found.row_duals, found.column_duals), [
        Check(found.status == Status.INFEASIBLE, Status.INFEASIBLE, _INFEASIBLE),
        Check(found.status == Status.INVALID_INPUT, Status.INVALID_INPUT, _OVERFLOWS),
        Check(found.status != Status.OK, Status.NOT_CONVERGED, stalled),
    ]


def _entropic(
    entries: Entries | None, cost: DoubleWord, a: Array, b: Array, epsilon: Array
) -> tuple[tuple, list[Check]]:
    total = a.sum()
    a, b = divide(a, total), divide(b, b.sum())
    if entries is None:
        value, found = entropic_value(cost, a, b, epsilon)
        plan = found.plan(a, b)
    else:
        value, found = listed_entropic_value(entries, cost, a, b, epsilon)
        plan = found.mass
    return (total * value, total * plan, found.row_duals, found.column_duals), [
        Check(found.infeasible, Status.INFEASIBLE, _INFEASIBLE),
        check_convergence(found.converged),
    ]
