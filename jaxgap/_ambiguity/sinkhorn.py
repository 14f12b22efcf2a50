"""The Sinkhorn ball of Wang, Gao and Xie (2021): a Wasserstein ball whose plans pay for entropy.

At the price `g`, row `i` spreads its mass as `reference * exp(loss / (g epsilon) - cost[i] /
epsilon)`. What that spends grows with the steepness `1 / (g epsilon)`, which is searched for.
"""

from collections.abc import Callable
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from jaxgap._ambiguity.base import Measurement, as_nominal
from jaxgap._ambiguity.budget import better
from jaxgap._ambiguity.cost_table import StoredCosts, as_table, table_axes
from jaxgap._ambiguity.digits import as_weights, normalised, positive_floats
from jaxgap._ambiguity.duality import held, radius_term, with_slopes_of
from jaxgap._ambiguity.results import Failure, SaddlePoint
from jaxgap._ambiguity.smooth import newton_in_logs
from jaxgap._ambiguity.tolerances import check_tolerance, rounding
from jaxgap._ambiguity.transport_set import emptiness, transport_cost
from jaxgap._core.labels import Aligner
from jaxgap._core.loops import cond, vary, varying_axes
from jaxgap._core.numerics import divide, finite, log_mass, product
from jaxgap._core.search import Bracket, End, search
from jaxgap._core.status import Status
from jaxgap._core.sweep import fold, sweep

# Scores are measured from a row's best. Under the first no float has mass; only rounding, or a
# column with no reference mass, passes the second.
_LEAST_SCORE, _MOST_SCORE = -1000, 20
# What a plan spends is known to this many roundings of its terms.
_ROUNDINGS = 4

_BAD_EPSILON = (
    "`epsilon` is {epsilon:g}, but must be positive and finite. For no entropy, use a "
    "`WassersteinAmbiguitySet`."
)


class _Problem(NamedTuple):
    """Costs and the budget are those beyond each row's cheapest move. `inf` forbids a move."""

    p: Float[Array, " n"]
    extra: Float[Array, "n m"]
    reference: Float[Array, "1 m"]
    loss: Float[Array, "1 m"]
    epsilon: Float[Array, ""]
    budget: Float[Array, ""]


class _Trial(NamedTuple):
    """The plan at one steepness. `slope` is that of `spent` in the steepness's logarithm."""

    spent: Float[Array, ""]
    noise: Float[Array, ""]
    slope: Float[Array, ""]
    value: Float[Array, ""]


class _Spread(NamedTuple):
    """Each row's shares and their divergence from the reference; `q / reference`; the price."""

    shares: Float[Array, "n m"]
    divergences: Float[Array, " n"]
    density: Float[Array, " m"]
    price: Float[Array, ""]


class SinkhornAmbiguitySet(StoredCosts):
    r"""The distributions that the nominal reaches at an entropic cost of at most `radius`.

    The worst case is the maximum of $\sum_{ij} P_{ij} \ell_j$ over plans $P$ with row sums $p$ and
    $\sum_{ij} P_{ij} C_{ij} + \varepsilon \, \mathrm{KL}(P \mid p \otimes \nu) \le \text{radius}$.
    Unlike a Wasserstein ball's it is smooth in the loss, and spreads over every allowed move.

    Attributes:
        nominal: Weights or counts $p$, of shape `(..., n)`. None is uniform.
        cost: $C$, of shape `(..., n, m)`, for losses of shape `(..., m)`. `+inf` forbids a move.
        radius: The budget. Even staying put costs entropy, so the set is empty below a least
            radius, which the error gives.
        epsilon: The weight of the entropy, in the unit of the cost.
        reference: Weights or counts $\nu$, of shape `(..., m)`. None is uniform.

    Raises:
        TypeError: If `cost` is a function.
        ValueError: If shapes or labels disagree, or the costs do not fit in a float.

    Examples:
        >>> cost = abs(np.array([[0], [1], [2]]) - [0, 1, 2, 4])
        >>> ball = jg.SinkhornAmbiguitySet([5, 3, 2], cost, radius=1, epsilon=0.2)
        >>> round(float(ball.worst_case_expectation([0, 1, 2, 5])), 4)
        1.8685
    """

    nominal: Float[Array, "*batch n"] | None
    cost: Float[Array, "*batch n m"]
    radius: Float[Array, "*batch"]
    epsilon: Float[Array, "*batch"]
    reference: Float[Array, "*batch m"] | None

    core_axes: ClassVar = {
        "nominal": "source",
        **table_axes("source support"),
        "epsilon": "",
        "reference": "support",
    }
    motion: ClassVar = "differentiable"

    def __init__(
        self,
        nominal: ArrayLike | None,
        cost: ArrayLike,
        radius: ArrayLike,
        epsilon: ArrayLike,
        reference: ArrayLike | None = None,
    ) -> None:
        if callable(cost):
            raise TypeError("`cost` must be a matrix, such as a cost model's `pairwise(x, y)`.")
        align = Aligner()
        nominal, cost = align("nominal", nominal, "rows"), align("cost", cost, "rows columns")
        reference = align("reference", reference, "columns")
        self.nominal = as_nominal(nominal)[0]
        self._labels = (align.labels("columns") or align.labels("rows"),)
        self.cost, self.radius, self._cost_rest, self._radius_rest = as_table(cost, radius)
        self.epsilon = positive_floats("epsilon", epsilon)
        self.reference = None if reference is None else as_weights("reference", reference)

    def validate(self) -> list[Failure]:
        valid = (self.epsilon > 0) & (self.epsilon < jnp.inf)
        failure = ~valid, Status.INVALID_INPUT, _BAD_EPSILON, {"epsilon": self.epsilon}
        return [*super().validate(), failure, self._reference()[1]]

    def _reference(self) -> tuple[Float[Array, " m"], Failure]:
        weights = jnp.ones_like(self.cost[0]) if self.reference is None else self.reference
        return normalised("reference", weights, self.cost.dtype)

    def reachable(self, p: Array) -> Bool[Array, " m"]:
        allowed = (self.cost != jnp.inf) & (p > 0)[:, None]
        return allowed.any(axis=0) & (self._reference()[0] > 0)

    def maximize(self, p: Array, loss: Array) -> SaddlePoint:
        cost, reference = self._table(slice(None)), self._reference()[0][None]
        cheapest = _cheapest(cost, reference)
        floor = finite(cheapest)
        extra = jnp.where(jnp.isfinite(cost), cost - floor[:, None], jnp.inf)
        budget = self._budget() - jnp.sum(p * floor)
        problem = _Problem(p, extra, reference, loss[None], self.epsilon, budget)

        ends, share, least, optimal = _solve(held(problem))
        arguments = problem, ends, share
        spread = with_slopes_of(_follow, arguments, _mixed(*arguments, jnp.zeros_like(budget)))
        least_radius = least + jnp.sum(jnp.where(p > 0, p * cheapest, 0))
        slack = _ROUNDINGS * jnp.finfo(p.dtype).eps * (least + jnp.sum(p * jnp.abs(floor)))
        empty = self._budget() < least_radius - slack
        failures = emptiness(least_radius, empty, self.radius, self._budget())
        spent = _spent(p, extra, self.epsilon, spread)
        allowed = check_tolerance(p.dtype) * (spent + self.epsilon)
        certified = optimal & (spent <= jnp.maximum(budget, least) + allowed)
        q = product(p, spread.shares)
        return SaddlePoint(q, spread.price, None, spread, certified, failures)

    def lagrangian(self, p: Array, loss: Array, saddle: SaddlePoint) -> Array:
        spread = saddle.extra
        unspent = self._budget() - _spent(p, self._table(slice(None)), self.epsilon, spread)
        # Zero, since the plan's mass is one. It carries the slope in the reference.
        surplus = jnp.sum(spread.density * self._reference()[0]) - 1
        priced = radius_term(spread.price, unspent, -self.epsilon * surplus)
        return jnp.sum(product(p, spread.shares) * loss) + priced

    def measure(self, p: Array, q: Array) -> Measurement:
        reference = self._reference()[0]
        moved, reach, checks = transport_cost(self.cost, p, q, self.epsilon)
        terms = self.epsilon * q * (log_mass(q) - log_mass(reference))
        value = jnp.where(jnp.any((q > 0) & (reference == 0)), jnp.inf, moved + terms.sum())
        return value, self.radius + reach + self.epsilon + jnp.abs(terms).sum(), checks


def _cheapest(cost: Array, reference: Array) -> Float[Array, " n"]:
    """Each row's least cost, and NaN if it holds NaN or `-inf`."""

    def terms(cost: Array, reference: Array) -> list[Array]:
        return [jnp.where(reference > 0, jnp.where(jnp.isnan(cost), -jnp.inf, cost), jnp.inf)]

    (least,) = sweep("min", terms, cost, reference)
    return jnp.where(least == -jnp.inf, jnp.nan, least)


def _spent(p: Array, cost: Array, epsilon: Array, spread: _Spread) -> Float[Array, ""]:
    paid = jnp.sum(spread.shares * finite(cost), axis=1)
    return jnp.sum(p * (paid + epsilon * spread.divergences))


def _affinity(extra: Array, log_reference: Array, epsilon: Array) -> Array:
    """A move's score at a steepness of zero."""
    allowed, most = extra < jnp.inf, jnp.finfo(extra.dtype).max / 4
    return jnp.where(allowed, log_reference - jnp.minimum(finite(extra) / epsilon, most), -jnp.inf)


def _modes(problem: _Problem, steepness: Array) -> tuple[Float[Array, "n 1"], Float[Array, "n 1"]]:
    """The affinity and the loss of each row's best move, from which scores round least."""
    scale = 1 / jnp.maximum(steepness, 1)

    def terms(extra: Array, log_reference: Array, loss: Array) -> tuple[Array, ...]:
        affinity = _affinity(extra, log_reference, problem.epsilon)
        return scale * affinity + jnp.minimum(steepness, 1) * loss, affinity, loss

    arrays = problem.extra, jnp.log(problem.reference), problem.loss
    _, affinity, loss = fold(partial(better, keys=2), [-jnp.inf, -jnp.inf, 0], terms, *arrays)
    return finite(affinity)[:, None], loss[:, None]


def _scores(affinity: Array, loss: Array, steepness: Array, *mode: Array) -> Array:
    most = jnp.finfo(loss.dtype).max / 2
    scores = (affinity - mode[0]) + jnp.clip(steepness * (loss - mode[1]), -most, most)
    return jnp.clip(scores, _LEAST_SCORE, _MOST_SCORE)


def _try(problem: _Problem, steepness: Array) -> _Trial:
    """At a steepness of zero, `slope` is the limit of the slope over the steepness squared."""
    p, epsilon, mode = problem.p, problem.epsilon, _modes(problem, steepness)
    unit = jnp.where(steepness > 0, steepness, 1)

    def terms(extra: Array, logs: Array, loss: Array, *mode: Array) -> tuple[Array, ...]:
        scores = _scores(_affinity(extra, logs, epsilon), loss, steepness, *mode)
        mass, lead = jnp.exp(scores), loss - mode[1]
        rise = jnp.where(mass > 0, unit * lead, 0)
        parts = finite(extra), scores - finite(logs), lead, rise * rise
        return mass, *(mass * part for part in parts)

    arrays = problem.extra, jnp.log(problem.reference), problem.loss, *mode
    total, *sums = sweep("sum sum sum sum sum", terms, *arrays)
    paid, logs, lead, square = (divide(each, total) for each in sums)
    size = paid + epsilon * (1 + jnp.abs(logs) + jnp.abs(log_mass(total)))
    rows = (
        paid + epsilon * (logs - log_mass(total)),
        _ROUNDINGS * jnp.finfo(p.dtype).eps * size,
        epsilon * (square - (unit * lead) ** 2),
        mode[1][:, 0] + lead,
    )
    return _Trial(*(jnp.sum(jnp.where(p > 0, p * row, 0)) for row in rows))


def _least(problem: _Problem, rough: _Trial) -> Float[Array, ""]:
    """What the flattest plan spends. Beside a large epsilon only `expm1` keeps its digits."""

    def terms(extra: Array, reference: Array) -> list[Array]:
        return [jnp.where(reference > 0, reference * jnp.expm1(-extra / problem.epsilon), 0)]

    (surplus,) = sweep("sum", terms, problem.extra, problem.reference)
    surplus = jnp.where(problem.p > 0, surplus, 0)
    fine = -problem.epsilon * jnp.sum(problem.p * jnp.log1p(surplus))
    return jnp.where(jnp.abs(fine - rough.spent) <= rough.noise, fine, rough.spent)


def _solve(problem: _Problem) -> tuple[Float[Array, " 2"], Array, Array, Bool[Array, ""]]:
    """Two steepnesses, the steeper plan's share, the least budget, and whether that is optimal.

    Under a small epsilon no float is the right steepness, and only a mixture spends the budget.
    """
    info, zero = jnp.finfo(problem.p.dtype), jnp.zeros_like(problem.budget)
    steepest = zero + _steepest(zero.dtype)
    both = lax.map(partial(_try, problem), jnp.stack([zero, steepest]))
    flat, steep = (_Trial(*(part[end] for part in both)) for end in range(2))
    least = _least(problem, flat)
    room = jnp.maximum(problem.budget - least, 0)
    saturated = steep.spent - least <= room

    def probe(steepness: Array, _: Bracket) -> tuple[End, Array]:
        trial = _try(problem, steepness)
        # Near the flattest plan, quadrature of the slope gives the digits that a difference loses.
        spent, integral = trial.spent - least, steepness**2 * flat.slope / 6 + trial.slope / 3
        fine = jnp.abs(integral - spent) <= trial.noise
        noise = jnp.where(fine, jnp.minimum(trial.noise, rounding(zero.dtype) * room), trial.noise)
        trial = trial._replace(spent=jnp.where(fine, integral, spent), noise=noise)
        return End(steepness, trial), trial.spent < room

    def propose(bracket: Bracket) -> tuple[Array, Array]:
        steepness, trial = bracket.latest
        guess = newton_in_logs(steepness, trial.spent, trial.slope, room)
        guess = jnp.where(steepness > 0, guess, jnp.sqrt(2 * room / flat.slope))
        return guess, saturated | (jnp.abs(trial.spent - room) <= trial.noise)

    start = End(zero, flat._replace(spent=zero, noise=zero))
    bracket = search(
        probe, propose, Bracket(start, End(steepest, steep._replace(spent=steep.spent - least)))
    )
    # A plan that spends the budget needs no partner.
    alone = optax.tree.where(saturated, bracket.high, bracket.latest)
    low, high = optax.tree.where(propose(bracket)[1], (alone, alone), (bracket.low, bracket.high))
    share = jnp.clip(divide(room - low.found.spent, high.found.spent - low.found.spent), 0, 1)
    value = low.found.value + share * (high.found.value - low.found.value)
    # Any steepness bounds the value, by the dual.
    bound = jnp.fmin(
        *(
            trial.value + (room - trial.spent - trial.noise) / point / problem.epsilon
            for point, trial in (low, high)
        )
    )
    size = jnp.abs(value) + jnp.abs(value - flat.value) + info.tiny
    optimal = saturated | (room == 0) | (bound - value <= check_tolerance(zero.dtype) * size)
    return jnp.stack([low.point, high.point]), share, least, optimal


def _steepest(dtype: jnp.dtype) -> float:
    """It stands for a price of zero, and has a reciprocal."""
    return 1 / (4 * float(jnp.finfo(dtype).tiny))


def _mixed(problem: _Problem, ends: Array, share: Array, stretch: Array) -> _Spread:
    """The mixture of the plans at two steepnesses, each of which grows by the share `stretch`."""
    # Inside `shard_map`, a batched branch needs operands that vary as its condition does.
    problem = jax.tree.map(partial(vary, axes=varying_axes(share)), problem)
    p, extra, reference, loss, epsilon, _ = problem
    logs = log_mass(reference)
    affinity = _affinity(extra, logs, epsilon)

    def plan(steepness: Array) -> tuple[Array, ...]:
        mode = _modes(held(problem), steepness)
        # At a price of zero the plan holds still, however close the highest losses are.
        priced = steepness < _steepest(p.dtype)
        moving = jnp.where(priced, loss, lax.stop_gradient(loss))
        scores = _scores(affinity, moving, steepness * jnp.where(priced, 1 + stretch, 1), *mode)
        # A column with no reference mass gets none, but has a slope in it.
        mass = jnp.exp(scores)
        weights = jnp.where(reference > 0, 1, reference)
        total = jnp.sum(mass * weights, axis=1)
        ratios = divide(mass, total[:, None])
        divergences = jnp.sum(ratios * weights * (scores - logs), axis=1) - log_mass(total)
        density = product(p, ratios) / jnp.where(reference > 0, reference, 1)[0]
        return ratios * weights, divergences, density

    low = plan(ends[0])
    high = cond(share > 0, lambda: plan(ends[1]), lambda: low)
    steepness = jnp.where(ends[1] > 0, ends[1], 1) * (1 + stretch)
    price = jnp.where(ends[1] < _steepest(p.dtype), 1 / steepness / epsilon, 0)
    shares, divergences, density = (a + share * (b - a) for a, b in zip(low, high, strict=True))
    return _Spread(shares, divergences, density, jnp.where(ends[1] > 0, price, jnp.inf))


def _follow(problem: _Problem, ends: Array, share: Array) -> _Spread:
    """The plan as the one that spends the budget, by the implicit function theorem."""
    priced = (ends[1] > 0) & (ends[1] < _steepest(ends.dtype))

    def excess(stretch: Array) -> Array:
        spread = _mixed(problem, ends, share, stretch)
        spent = _spent(problem.p, problem.extra, problem.epsilon, spread)
        return jnp.where(priced, spent - problem.budget, stretch)

    def solve(linear: Callable[[Array], Array], target: Array) -> Array:
        return target * divide(jnp.ones_like(target), linear(jnp.ones_like(target)))

    stretch = lax.custom_root(excess, jnp.zeros_like(share), lambda _, root: root, solve)
    return _mixed(problem, ends, share, stretch)
