"""Fenchel-Young losses: the gap of the forward problem that maximises a regularised score."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxgap._core.broadcast import broadcast
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.envelope import Motion
from jaxgap._core.inputs import as_double_word, as_floats, as_numbers
from jaxgap._core.labels import Aligner
from jaxgap._core.numerics import finite
from jaxgap._core.status import Check, Status, nan_unless_ok, raise_on_failure, status_of
from jaxgap._core.sweep import sweep
from jaxgap._core.ties import win_ties
from jaxgap._losses.gap import make_gap_loss
from jaxgap._losses.regularizers import READY_MADE, Regularizer, Scores
from jaxgap._solvers.prices import (
    Prices,
    Unmatched,
    bordered,
    check_shapes,
    read_prices,
)
from jaxgap._solvers.refinement import Shift
from jaxgap._solvers.transport.cells import Table

# Targets are often normalised in float32, whatever the precision that they arrive in.
_SUM_TOLERANCE = 1e-4

_BAD_SCORES = "`scores` holds NaN or +inf, or -inf where `observed` has mass."
_BAD_PRICES = "`unmatched` holds NaN or +inf, or -inf where `observed` leaves something out."
_INFEASIBLE = {
    1: "`observed` must be a class in range, or non-negative shares that sum to 1.",
    2: "`observed` must be a permutation, or non-negative with rows and columns that sum to 1. "
    "Only those of the longer side may be left out (-1) or sum to less, unless `unmatched` gives "
    "their score. No column may be taken twice.",
}
_ASSIGNMENTS = [name for name, made in READY_MADE.items() if made.axes == 2]
_STALLED = "The solver failed on these scores. Scale them down, or use float64."


def fenchel_young_loss(
    scores: Any,
    observed: Any,
    regularizer: str | Regularizer,
    *,
    unmatched: Unmatched = None,
    throw: bool = True,
) -> Float[Array, "*batch"]:
    r"""The loss $\Omega^*(s) + \Omega(\hat z) - \langle s, \hat z \rangle$ of the scores $s$.

    It is convex in the scores, and zero exactly when they predict the observation $\hat z$. Its
    gradient is the prediction less the observation.

    | `regularizer` | Feasible set | $\Omega$ |
    |---|---|---|
    | `"perceptron"` | simplex | none |
    | `"logistic"` | simplex | $\sum z \log z$ |
    | `"sparsemax"` | simplex | $\frac12 \sum z^2$ |
    | `"assignment"` | doubly stochastic matrices | none |
    | `"entropic_assignment"` | doubly stochastic matrices | $\sum z \log z$ |

    Args:
        scores: Of shape `(..., k)` on the simplex and `(..., n, m)` for assignments, where `-inf`
            rules an entry out. A `Regularizer` of your own takes one problem: `vmap` it over many.
        observed: A point of the feasible set. For a named regulariser it is shaped like `scores`,
            or holds integers and lacks the last axis: a class, or each row's column, with -1 for
            none.
        regularizer: A name from the table, or a `Regularizer`.
        unmatched: For assignments, the score of a row or column that is left out, as in `assign`
            with `maximize=True`. Without it the shorter side is matched in full.
        throw: Raise on bad values. Otherwise a named regulariser gives NaN for them.

    Returns:
        One loss a problem.

    Examples:
        >>> print(jg.fenchel_young_loss([[2, 0], [0, 0]], [0, 1], "sparsemax"))
        [0.   0.25]
        >>> float(jg.fenchel_young_loss([[2, 0], [0, 1]], [0, -1], "assignment", unmatched=0))
        1.0
    """
    align = Aligner()
    scores, observed = (
        align("scores", scores, "rows columns"),
        align("observed", observed, "rows columns"),
    )
    prices = read_prices(unmatched, align)
    if prices is not None and (prices.fewest or regularizer not in _ASSIGNMENTS):
        raise ValueError(f"`unmatched` gives scores, in numbers, and only for {_ASSIGNMENTS}.")
    if isinstance(regularizer, Regularizer):
        if regularizer.energy is None:
            scores, observed = as_floats("scores", scores), as_floats("observed", observed)
        return _gap(regularizer.motion, throw)(scores, observed, regularizer)
    if not isinstance(regularizer, str) or regularizer not in READY_MADE:
        raise ValueError(
            f"`regularizer` must be a `Regularizer` or one of {list(READY_MADE)}, not "
            f"{regularizer!r}."
        )
    scores, observed = as_numbers("scores", scores), as_numbers("observed", observed)
    _check_shapes(scores, observed, READY_MADE[regularizer].axes)
    words = as_double_word("scores", scores)
    is_levelled = words.low is not None and prices is None
    scores = _levelled(words.negated(), READY_MADE[regularizer].axes) if is_levelled else words.high
    if isinstance(observed, np.ndarray) and observed.ndim < scores.ndim:
        observed = observed.astype("int64").clip(-2, scores.shape[-1])  # 32 bits would wrap it.
    if prices is not None:
        check_shapes(prices, scores=(scores, "rows columns"))
        prices = jax.tree.map(partial(as_floats, "unmatched"), prices)
    losses, checks = _named_losses(regularizer, scores, observed, prices)
    return raise_on_failure(losses, checks) if throw else losses


@cache
def _gap(motion: Motion, throw: bool) -> Callable[..., Array]:
    """One gap for all regularisers, which it takes as data so that their arrays get gradients."""

    def objective(scores: PyTree, z: PyTree, regularizer: Regularizer) -> Array:
        return regularizer.value(z) - (regularizer.energy or _inner_product)(scores, z)

    def argmin(scores: PyTree, regularizer: Regularizer) -> PyTree:
        return regularizer.argmax(scores)

    return make_gap_loss(objective, argmin, motion=motion, throw=throw)


def _inner_product(scores: Array, z: Array) -> Array:
    if scores.shape != z.shape:
        raise ValueError(f"`scores` has shape {scores.shape}, but a decision has shape {z.shape}.")
    return jnp.sum(jnp.where((scores == -jnp.inf) & (z == 0), 0, scores) * z)


@jax.jit(static_argnums=1)
def _levelled(costs: DoubleWord, axes: int) -> Array:
    """Scores that are rounded only once the levels of full lines, which no loss sees, are off."""
    if axes == 1 or costs.high.shape[-2] != costs.high.shape[-1]:
        along = -1 if axes == 1 or costs.high.shape[-2] < costs.high.shape[-1] else -2
        return -costs.minus(DoubleWord(finite(costs.high.min(along, keepdims=True))))
    reduced = Shift.to_minima(costs).reduced(costs)
    # The level of a sentinel would swamp the other scores.
    sizes = (
        jnp.log1p(jnp.abs(finite(c))).sum((-2, -1), keepdims=True) for c in (reduced, costs.high)
    )
    return -jnp.where(jnp.less(*sizes), reduced, costs.high)


def _check_shapes(scores: Any, observed: Any, axes: int) -> None:
    if scores.ndim < axes or 0 in scores.shape[-axes:]:
        needed = "(..., classes)" if axes == 1 else "(..., n, m)"
        raise ValueError(f"`scores` has shape {scores.shape}, but needs {needed}, none empty.")
    labels = jnp.issubdtype(observed.dtype, jnp.integer) and observed.shape == scores.shape[:-1]
    if not labels and observed.shape != scores.shape:
        raise ValueError(
            f"`observed` has shape {observed.shape} and `scores` has shape {scores.shape}: it "
            f"needs that shape too, or integers of shape {scores.shape[:-1]}."
        )


@jax.jit(static_argnums=0)
def _named_losses(
    name: str, scores: Array, observed: Array, prices: Prices | None
) -> tuple[Array, list[Check]]:
    if observed.ndim < scores.ndim:
        if READY_MADE[name].conjugate is not None:
            return broadcast(partial(_loss_of_class, name), [1, 0], scores, observed.astype(int))
        labels, count = observed.astype(int), scores.shape[-1]
        in_range = ((labels >= -1) & (labels < count))[..., None]
        observed = jnp.where(in_range, jax.nn.one_hot(labels, count, dtype=scores.dtype), jnp.nan)
    axes, observed = READY_MADE[name].axes, observed.astype(scores.dtype)
    if prices is None and len(set(scores.shape[-axes:])) == 1:
        return broadcast(partial(_named_loss, name), [axes, axes], scores, observed)
    return broadcast(partial(_partial_loss, name), [2, 2, 1], scores, observed, prices)


def _partial_loss(
    name: str, scores: Array, observed: Array, prices: Prices | None
) -> tuple[Array, list[Check]]:
    """The loss of a matching that leaves some out is that of its bordered table."""
    (n, m), seen = scores.shape, Table(observed.shape).with_remainders(observed, 1, 1)
    border = bordered(jnp.zeros_like(scores), 1, 1) > 0
    seen -= lax.stop_gradient(jnp.where(border & (jnp.abs(seen) <= _SUM_TOLERANCE), seen, 0))
    if prices is None:
        table = bordered(scores, 0 if n > m else -jnp.inf, 0 if n < m else -jnp.inf)
    else:
        table = bordered(scores, *prices.sides())
    barred = border & ~_is_usable(table, seen)
    if prices is None:
        return _named_loss(name, table, jnp.where(barred, jnp.nan, seen), True)
    loss, checks = _named_loss(name, table, seen, True)
    return loss, [checks[0], Check(barred.any(), Status.INVALID_INPUT, _BAD_PRICES), *checks[1:]]


def _is_usable(scores: Array, observed: Array) -> Array:
    return jnp.isfinite(scores) | ((scores == -jnp.inf) & (observed == 0))


@jax.custom_jvp
def _slope_if(is_wanted: Array, scores: Array) -> Array:
    """The scores, whose gradient is otherwise zero: NaN must not reach their neighbours'."""
    return scores


_slope_if.defjvps(None, lambda change, _, is_wanted, scores: jnp.where(is_wanted, change, 0))


def _loss_of_class(name: str, scores: Array, label: Array) -> tuple[Array, list[Check]]:
    """A single class has no penalty and no sum to check, which spares most passes."""
    *_, smooth, conjugate = READY_MADE[name]
    assert conjugate is not None
    top = lax.stop_gradient(scores).max()

    def loss_of(scores: Array) -> Array:
        return conjugate(scores - top) - (scores[label] - top)

    # The compiler computes the loss once. It is finite unless a score is bad.
    checks = _checks((label >= 0) & (label < len(scores)), jnp.isfinite(loss_of(scores)), 1)
    status = status_of(checks)
    loss = win_ties(loss_of(_slope_if(status == Status.OK, scores)), jnp.zeros_like(top), smooth)
    return nan_unless_ok(loss, status), checks


def _named_loss(
    name: str, scores: Array, observed: Array, has_border: bool = False
) -> tuple[Array, list[Check]]:
    prepared, observed, checks = _prepared(scores, observed, READY_MADE[name].axes, has_border)
    loss = READY_MADE[name].loss(prepared, observed)
    checks.append(Check(jnp.isnan(loss), Status.NOT_CONVERGED, _STALLED))
    return nan_unless_ok(loss, status_of(checks)), checks


def _prepared(
    scores: Array, observed: Array, axes: int, has_border: bool
) -> tuple[Scores, Array, list[Check]]:
    def terms(scores: Array, observed: Array) -> tuple[Array, Array]:
        usable = _is_usable(scores, observed)
        return jnp.where(observed >= 0, observed, jnp.nan), jnp.where(usable, scores, jnp.inf)

    given, feasible, usable = scores, jnp.bool(True), jnp.bool(True)
    for _ in range(axes):
        mass, top = sweep("sum max", terms, scores, observed)
        feasible &= jnp.all(jnp.abs((mass[:-1] if has_border else mass) - 1) <= _SUM_TOLERANCE)
        usable &= jnp.all(top < jnp.inf)
        scores, observed = (scores - finite(top)[..., None]).T, observed.T
    # A bad problem is swapped for an easy one, which keeps NaN out of its neighbours' gradients.
    given, scores, observed = (
        jnp.where(feasible & usable, x, 0) for x in (given, scores, observed)
    )
    return Scores(given, scores, has_border), observed, _checks(feasible, usable, axes)


def _checks(feasible: Array, usable: Array, axes: int) -> list[Check]:
    return [
        Check(~feasible, Status.INFEASIBLE, _INFEASIBLE[axes]),
        Check(~usable, Status.INVALID_INPUT, _BAD_SCORES),
    ]
