"""Losses that train predicted costs for the decisions that they lead to.

Each is a gap: by how much one decision is dearer than the oracle's, under some costs.
"""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.envelope import envelope
from jaxgap._core.inputs import as_costs, as_floats
from jaxgap._core.labels import Aligner
from jaxgap._core.programs import releasing_programs
from jaxgap._core.status import Check, Status, nan_unless_ok, raise_on_failure, status_of
from jaxgap._core.trees import replace
from jaxgap._solvers.oracles.base import AbstractOracle, Decision, Shape, aligned, spread_to
from jaxgap._solvers.oracles.digits import excess
from jaxgap._solvers.oracles.function import as_oracle

Losses = tuple[Float[Array, "*batch"], list[Check]]

_NOT_FINITE = (
    "The loss is not finite: the decision that should win holds NaN, or makes a choice whose "
    "predicted cost is +inf; or sums of the costs overflow."
)
_NEGATIVE = (
    "A decision beats the oracle's by {lead:.3g}. Either `observed` is infeasible, or the oracle "
    "does not find the least cost: to maximise, negate the values."
)
_BAD_SIZE = "`{}` must be finite and not negative."


def spo_plus_loss(
    oracle: Callable[[Array], Any], predicted: Any, costs: Any, *, throw: bool = True
) -> Float[Array, "*batch"]:
    r"""The SPO+ loss (Elmachtoub and Grigas, 2022), for when the true costs are known.

    It is the gap of the true optimum $z^*(c)$ under the costs $2 \hat c - c$. It is convex in the
    prediction $\hat c$, at least its `regret`, and zero at $\hat c = c$.

    Args:
        oracle: `ShortestPath`, `TopK`, `Knapsack`, `AssignmentOracle`, `TransportOracle`, or any
            function from one vector of costs to the decision of least cost.
        predicted: The predicted costs, of any sign. Leading axes are a batch.
        costs: The true costs. `+inf` forbids a choice, whatever is predicted.
        throw: Raise on bad values. Otherwise a failed problem's loss is NaN.

    Returns:
        One loss a problem.

    Raises:
        SolveError: If a cost is NaN, or the oracle fails on the true costs.

    Examples:
        >>> jax.grad(jg.spo_plus_loss, 1)(jg.TopK(1), jnp.zeros(3), [1, 2, 4]).tolist()
        [2.0, 0.0, -2.0]
    """
    return _deliver(_spo_plus, throw, *_with_costs(oracle, predicted, costs))


def regret(
    oracle: Callable[[Array], Any], predicted: Any, costs: Any, *, throw: bool = True
) -> Float[Array, "*batch"]:
    """How much more the decision made on `predicted` truly costs than the best decision does.

    It is the figure to judge by. Its gradient in `predicted` is zero, so train on another loss.
    The arguments are those of `spo_plus_loss`. An oracle that takes no negative costs decides on
    `maximum(predicted, 0)`.

    Raises:
        SolveError: If a cost is NaN, or the oracle fails on the true costs.

    Examples:
        >>> float(jg.regret(jg.TopK(1), [3, 2, 1], [1, 2, 4]))
        3.0
    """
    return _deliver(_regret, throw, *_with_costs(oracle, predicted, costs))


def perturbed_loss(
    oracle: Callable[[Array], Any],
    predicted: Any,
    observed: Any,
    key: PRNGKeyArray,
    *,
    sigma: Any = 1.0,
    samples: int = 10,
    throw: bool = True,
) -> Float[Array, "*batch"]:
    r"""The perturbed Fenchel-Young loss (Berthet and others, 2020), from decisions alone.

    It is the mean gap of the observed decision under $\hat c + \sigma \xi$, for Gaussian noise
    $\xi$. It is convex in $\hat c$, and its gradient is the observation less the mean decision.

    Args:
        oracle: As for `spo_plus_loss`.
        predicted: The predicted costs, of any sign. Leading axes are a batch.
        observed: The decisions that were made, in the form that the oracle gives them.
        key: A JAX random key. Each problem gets its own noise.
        sigma: The size of the noise, which sets the scale of what is learned: a number, or an array
            that broadcasts against `predicted`, such as the lengths of roads.
        samples: How many draws to average. They come in opposite pairs, and each takes a solve.
        throw: Raise on bad values. Otherwise a failed problem's loss is NaN.

    Returns:
        One loss a problem.

    Raises:
        SolveError: If a cost is NaN, or an observation is infeasible.

    Examples:
        >>> slope = jax.grad(jg.perturbed_loss, 1)
        >>> slope(jg.TopK(1), jnp.zeros(2), [1, 0], jax.random.key(0)).tolist()
        [0.5, -0.5]
    """
    if not isinstance(samples, Integral) or samples < 1:
        raise ValueError(f"`samples` must be a positive Python integer, not {samples!r}.")
    arguments = _with_observed(oracle, predicted, observed, "sigma", sigma)
    return _deliver(_perturbed, throw, *arguments, key, int(samples))


def margin_loss(
    oracle: Callable[[Array], Any],
    predicted: Any,
    observed: Any,
    *,
    margin: Any = 1.0,
    throw: bool = True,
) -> Float[Array, "*batch"]:
    """The structured hinge loss (Taskar and others, 2005), from decisions alone and in one solve.

    It is convex, and zero when the observed decision beats every other by `margin` for each entry
    in which they differ. Among plans, that is for each unit by which a cell's amount falls, or
    rises in a cell that was empty.

    Args:
        oracle: As for `spo_plus_loss`.
        predicted: The predicted costs, of any sign. Leading axes are a batch.
        observed: The decisions that were made, in the form that the oracle gives them.
        margin: It sets the scale of what is learned: a number, or an array that broadcasts against
            `predicted`. Zero gives the plain gap.
        throw: Raise on bad values. Otherwise a failed problem's loss is NaN.

    Returns:
        One loss a problem.

    Raises:
        SolveError: If a cost is NaN, or an observation is infeasible.

    Examples:
        >>> jg.margin_loss(jg.TopK(1), [[0, 0], [0, 2]], [1, 0]).tolist()
        [2.0, 0.0]
    """
    return _deliver(_margin, throw, *_with_observed(oracle, predicted, observed, "margin", margin))


def _with_costs(oracle: Any, predicted: Any, costs: Any) -> tuple:
    oracle, align = as_oracle(oracle), Aligner()
    predicted = as_costs("predicted", aligned(align, "predicted", predicted))
    costs = as_costs("costs", aligned(align, "costs", costs))
    oracle.shape_for(predicted=predicted.high, costs=costs.high)
    return oracle, predicted, costs


def _with_observed(oracle: Any, predicted: Any, observed: Any, name: str, value: Any) -> tuple:
    oracle, align = as_oracle(oracle), Aligner()
    predicted = as_costs("predicted", aligned(align, "predicted", predicted))
    observed = as_floats("observed", aligned(align, "observed", observed))
    value = as_floats(name, aligned(align, name, value))
    shape = oracle.shape_for(predicted=predicted.high, observed=observed)
    pairs = zip(value.shape[::-1], shape[::-1], strict=False)
    if value.ndim > len(shape) or any(own not in (1, full) for own, full in pairs):
        raise ValueError(f"`{name}` has shape {value.shape}, which does not broadcast to {shape}.")
    return oracle, predicted, observed, value


@releasing_programs
def _deliver(core: Callable[..., Losses], throw: bool, *arguments: Any) -> Array:
    losses, checks = core(*arguments)
    return raise_on_failure(losses, checks) if throw else losses


@jax.jit
def _spo_plus(oracle: AbstractOracle, predicted: DoubleWord, costs: DoubleWord) -> Losses:
    predicted, costs, checks = _lined_up(oracle, predicted, costs)
    doubled = jax.tree.map(lambda part: 2 * part, predicted)
    moved = _plus(doubled, costs.negated()).where(costs.high != jnp.inf, jnp.inf)

    def gap(found: Decision) -> Array:
        return excess(moved, found[0], oracle.with_negatives(moved, found[1]), oracle.cell_axes)

    gaps, failures = _solved(oracle, _stack(costs, oracle.clipped(moved)), gap)
    return _checked(gaps, checks + failures)


@jax.jit
def _regret(oracle: AbstractOracle, predicted: DoubleWord, costs: DoubleWord) -> Losses:
    predicted, costs, checks = _lined_up(oracle, predicted, costs)
    offered = oracle.clipped(predicted).where(costs.high != jnp.inf, jnp.inf)
    gaps, failures = _solved(
        oracle,
        _stack(costs, offered),
        lambda found: excess(costs, found[1], found[0], oracle.cell_axes, roundings=0),
    )
    return _checked(gaps, checks + failures)


@jax.jit(static_argnums=5)
def _perturbed(
    oracle: AbstractOracle,
    predicted: DoubleWord,
    observed: Decision,
    sigma: Array,
    key: PRNGKeyArray,
    samples: int,
) -> Losses:
    shape = oracle.shape_for(predicted=predicted.high, observed=observed)
    noise = opposite_draws(key, samples, shape, predicted.high.dtype)
    checks = _check_inputs(oracle, predicted, observed, "sigma", sigma)
    gaps, failures = shifted_gaps(oracle, predicted, observed, noise * _like(noise, sigma))
    return _checked(gaps, checks + failures)


@jax.jit
def _margin(
    oracle: AbstractOracle, predicted: DoubleWord, observed: Decision, margin: Array
) -> Losses:
    shape = oracle.shape_for(predicted=predicted.high, observed=observed)
    signs = jnp.where(jnp.broadcast_to(observed > 0, shape), 1, -1).astype(predicted.high.dtype)
    checks = _check_inputs(oracle, predicted, observed, "margin", margin)
    gaps, failures = shifted_gaps(oracle, predicted, observed, (signs * _like(signs, margin))[None])
    return _checked(gaps, checks + failures)


def opposite_draws(key: PRNGKeyArray, samples: int, shape: Shape, dtype: Any) -> Array:
    """Standard normal arrays along a first axis, in pairs that cancel."""
    half = jax.random.normal(key, (-(-samples // 2), *shape), dtype)
    return jnp.concatenate([half, -half])[:samples]


def shifted_gaps(
    oracle: AbstractOracle,
    predicted: DoubleWord,
    observed: Decision,
    shifts: Float[Array, "samples *batch cells"],
) -> Losses:
    """The observation's mean gap under `predicted` plus each shift. It never raises."""
    costs = _plus(spread_to(shifts.shape, predicted), DoubleWord(shifts))
    observed = _like(shifts, observed)

    def mean_gap(found: Decision) -> Array:
        gaps = excess(costs, observed, oracle.with_negatives(costs, found), oracle.cell_axes)
        # One draw under which the observation beats the oracle is enough to report.
        return jnp.where(gaps.min(0) < 0, gaps.min(0), gaps.mean(0))

    gaps, checks = _solved(oracle, oracle.clipped(costs), mean_gap)
    return gaps, checks


def _solved(
    oracle: AbstractOracle, costs: DoubleWord, value: Callable[[Decision], Array]
) -> Losses:
    """`value` of the decisions for several costs a problem, which lie along a first axis."""
    oracle = oracle.held_still()
    gaps, (_, checks) = envelope(
        lambda found: value(found[0]), lambda: oracle.solve(costs), "constant"
    )
    return gaps, [_at_first_failure(check, costs.high.shape[: -oracle.ndim]) for check in checks]


def _at_first_failure(check: Check, shape: Shape) -> Check:
    first = jnp.argmax(jnp.broadcast_to(check.failed, shape), axis=0, keepdims=True)
    return jax.tree.map(
        lambda x: jnp.take_along_axis(jnp.broadcast_to(x, shape), first, 0)[0], check
    )


def _lined_up(
    oracle: AbstractOracle, predicted: DoubleWord, costs: DoubleWord
) -> tuple[DoubleWord, DoubleWord, list[Check]]:
    shape = oracle.shape_for(predicted=predicted.high, costs=costs.high)
    dtype = jnp.result_type(predicted.high, costs.high)
    pair = jax.tree.map(lambda part: part.astype(dtype), (predicted, costs))
    predicted, costs = (spread_to(shape, words) for words in pair)
    return predicted, costs, [oracle.check_costs("predicted", predicted.high)]


def _check_inputs(
    oracle: AbstractOracle, predicted: DoubleWord, observed: Decision, name: str, value: Array
) -> list[Check]:
    shape = oracle.shape_for(predicted=predicted.high, observed=observed)
    is_valid = jnp.broadcast_to((value >= 0) & (value < jnp.inf), shape).all(oracle.cell_axes)
    own = oracle.shape_for(observed=observed)
    return [
        oracle.check_costs("predicted", predicted.high),
        Check(~is_valid, Status.INVALID_INPUT, _BAD_SIZE.format(name)),
        *oracle.spread(own[: -oracle.ndim]).check_feasible(jnp.broadcast_to(observed, own)),
    ]


def _checked(gaps: Array, checks: list[Check]) -> Losses:
    checks = [
        *checks,
        Check(~jnp.isfinite(gaps), Status.INVALID_INPUT, _NOT_FINITE),
        Check(gaps < 0, Status.INFEASIBLE, _NEGATIVE, {"lead": -gaps}),
    ]
    checks = [replace(one, failed=jnp.broadcast_to(one.failed, gaps.shape)) for one in checks]
    return nan_unless_ok(gaps, status_of(checks)), checks


def _like(array: Array, values: Array) -> Array:
    return jnp.broadcast_to(values.astype(array.dtype), array.shape)


def _plus(first: DoubleWord, second: DoubleWord) -> DoubleWord:
    """In two words if either has them. The sum may be infinite."""
    plain = first.high + second.high
    if first.low is None and second.low is None:
        return DoubleWord(plain)
    is_finite = jnp.isfinite(plain)
    total = first.where(is_finite, 0).plus(second.where(is_finite, 0))
    return DoubleWord(jnp.where(is_finite, total.high, plain), total.low)


def _stack(first: DoubleWord, second: DoubleWord) -> DoubleWord:
    is_wide = first.low is not None or second.low is not None
    low = jnp.stack([first.remainder, second.remainder]) if is_wide else None
    return DoubleWord(jnp.stack([first.high, second.high]), low)
