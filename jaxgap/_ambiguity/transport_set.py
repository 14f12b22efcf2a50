"""What the three forms of Wasserstein ball share: the Lagrangian, and the distance by transport."""

import abc
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32
from numpy.typing import ArrayLike

from jaxgap._ambiguity.base import AmbiguitySet, Measurement
from jaxgap._ambiguity.budget import Rows, reached, spend, take
from jaxgap._ambiguity.duality import held
from jaxgap._ambiguity.problems import axis_sizes, batched_fields
from jaxgap._ambiguity.results import Failure, Plan, SaddlePoint
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.numerics import divide, finite
from jaxgap._core.slopes import slope_only
from jaxgap._core.status import Check, Status
from jaxgap._solvers.transport.entropic import as_epsilon
from jaxgap._solvers.transport.transport import solve_transport

BAD_COST = "`cost` holds NaN or -inf. Use +inf to forbid a move."
_STRANDED = "The set is empty: a point with nominal mass has every move forbidden."
_EMPTY = (
    "The set is empty: `radius` is {radius:g}, but even the cheapest moves cost {least:g}, which "
    "is the least feasible radius."
)


# Sums of up to this many masses are accurate however they are ordered.
_FEW_TERMS = 32
# Masses are added as integers with this many bits, which leaves int32 room for a sum of one.
_FIXED_BITS = 30


class TransportSet(AmbiguitySet):
    """The distributions within a transport budget of the nominal."""

    motion: ClassVar = "differentiable"

    def divergence(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, q: ArrayLike, epsilon: ArrayLike = 0.0, *, throw: bool = True
    ) -> Float[Array, "*batch"]:
        r"""The least cost of moving the nominal to the weights or counts `q`; `inf` if forbidden.

        Args:
            q: Weights or counts, shaped like a loss.
            epsilon: One number. If positive, the result is the Sinkhorn divergence
                $T(p, q) - T(p, p) / 2 - T(q, q) / 2$, where $T$ is entropic `transport`. That is
                smooth in `q`, and needs a square cost matrix or points.
            throw: If False, bad input gives NaN instead of raising.

        Raises:
            ValueError: If shapes disagree, or the costs that `epsilon` needs do not exist.
            SolveError: If `q` or a field of the set holds a bad value.
        """
        weight = as_epsilon(epsilon)
        if weight is not None and weight.ndim:
            raise ValueError(f"`epsilon` must be one number, but has shape {weight.shape}.")
        return super().divergence(q, throw=throw, epsilon=weight)

    @abc.abstractmethod
    def _rows(self, loss: Array) -> Rows:
        """How the search reads the costs and the losses."""

    @abc.abstractmethod
    def _moved(self, column: Int32[Array, " n"]) -> Float[Array, " n"]:
        """What each row pays to go to its column, differentiably."""

    @abc.abstractmethod
    def _matrices(self, debiased: bool) -> list[Array]:
        """The cost matrix; if `debiased`, also those within the sources and within the targets."""

    def _budget(self) -> Float[Array, ""]:
        """The radius, in the same terms as the costs of `_rows` and `_moved`."""
        return self.radius

    def reachable(self, p: Array) -> Bool[Array, "..."]:
        columns = axis_sizes(*batched_fields(self).values())["support"]
        return reached(self._rows(jnp.zeros(columns, p.dtype)), p, columns)

    def maximize(self, p: Array, loss: Array) -> SaddlePoint:
        ball, fixed_p, fixed_loss = held((self, p, loss))
        best = held(spend(ball._rows(fixed_loss), fixed_p, ball._budget()))
        columns = jnp.stack([best.dear.column, best.cheap.column], axis=1)
        (dear_loss, cheap_loss), (dear_cost, cheap_cost) = self._outcomes(loss, columns)
        gain, extra = dear_loss - cheap_loss, dear_cost - cheap_cost
        # The two plans stay optimal nearby, the budget spent and their tangents crossed.
        gap = jnp.sum(p * extra)
        unspent = self._budget() - jnp.sum(p * (cheap_cost + best.share * extra))
        share = best.share + slope_only(divide(unspent, gap))
        price = best.price + slope_only(divide(jnp.sum(p * (gain - best.price * extra)), gap))
        plan = Plan(columns, jnp.where(columns[:, 0] == columns[:, 1], 1, share))
        return SaddlePoint(
            _arrivals(p, plan, loss),
            price,
            certified=best.certified,
            failures=emptiness(best.least_radius, best.empty, ball.radius, ball._budget()),
            plan=plan,
        )

    def lagrangian(self, p: Array, loss: Array, saddle: SaddlePoint) -> Array:
        assert saddle.plan is not None and saddle.multiplier is not None
        _, (dear_cost, cheap_cost) = self._outcomes(loss, saddle.plan.columns)
        weight = saddle.plan.weight
        unspent = self._budget() - jnp.sum(p * (weight * dear_cost + (1 - weight) * cheap_cost))
        return jnp.sum(_arrivals(p, saddle.plan, loss) * loss) + saddle.multiplier * unspent

    def _outcomes(self, loss: Array, columns: Int32[Array, "n 2"]) -> tuple[list, list]:
        """Each row's loss and cost under each of two plans."""
        losses = [take(jnp.atleast_2d(loss), column) for column in columns.T]
        return losses, [finite(self._moved(column)) for column in columns.T]

    def measure(self, p: Array, q: Array, epsilon: Array | None = None) -> Measurement:
        cost, *within = self._matrices(epsilon is not None)
        epsilon = None if epsilon is None else epsilon.astype(p.dtype)
        value, reach, checks = transport_cost(cost, p, q, epsilon)
        for matrix, side in zip(within, (p, q), strict=False):
            own, failures = solve_transport(*map(DoubleWord, (matrix, side, side)), epsilon)
            value, checks = value - own.value / 2, checks + failures
        return value, self.radius + reach, checks


def transport_cost(
    cost: Array, p: Array, q: Array, epsilon: Array | None
) -> tuple[Float[Array, ""], Float[Array, ""], list[Check]]:
    """The cost, `inf` if out of reach; its change for a relative one in the masses; any failure."""
    moved, checks = solve_transport(*map(DoubleWord, (cost, p, q)), epsilon)
    out_of_reach = moved.status == Status.INFEASIBLE
    checks = [eqx.tree_at(lambda c: c.failed, c, c.failed & ~out_of_reach) for c in checks]
    # Rounding the masses changes the cost by their duals, and by no more than the dearest move.
    duals = jnp.concatenate([p * moved.row_duals, q * moved.column_duals])
    dearest = jnp.where(moved.plan > 0, jnp.abs(cost), 0).max()
    reach = jnp.fmin(jnp.sum(jnp.abs(duals), where=jnp.concatenate([p, q]) > 0), dearest)
    return jnp.where(out_of_reach, jnp.inf, moved.value), reach, checks


def _arrivals(p: Array, plan: Plan, loss: Array) -> Array:
    """The distribution that a plan leads to, shaped like the loss."""
    masses = p[:, None] * jnp.stack([plan.weight, 1 - plan.weight], axis=1)
    if loss.ndim == 2:
        chosen = plan.columns[:, :, None] == jnp.arange(loss.shape[1])
        return sum(jnp.where(chosen[:, k], masses[:, k, None], 0) for k in range(2))  # pyright: ignore[reportReturnType]

    def add(masses: Array) -> Array:
        return jnp.zeros_like(loss, masses.dtype).at[plan.columns].add(masses)

    # A scatter adds in turn, and so would round a long sum by up to its length. Integers do not.
    rest, exact, unit = lax.stop_gradient(masses), 0, 2.0**-_FIXED_BITS
    worst_error = len(p) if len(p) > _FEW_TERMS else 0
    while worst_error > 1:
        whole = jnp.floor(rest / unit)
        rest = rest - whole * unit
        exact += add(whole.astype(jnp.int32)).astype(p.dtype) * unit
        worst_error, unit = (
            len(p) * len(p) * unit,
            unit * 2.0 ** (len(p).bit_length() - _FIXED_BITS),
        )
    return exact + add(rest) + slope_only(add(masses))


def emptiness(least: Array, empty: Array, radius: Array, budget: Array) -> list[Failure]:
    """How a ball may hold nothing. `least` is as in `Mixture`, and in the terms of `budget`."""
    details = {"radius": radius, "least": least + (radius - budget)}
    return [
        (jnp.isnan(least), Status.INVALID_INPUT, BAD_COST, {}),
        (least == jnp.inf, Status.INFEASIBLE, _STRANDED, {}),
        (empty, Status.INFEASIBLE, _EMPTY, details),
    ]
