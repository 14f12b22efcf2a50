"""What the three forms of Wasserstein ball share: the Lagrangian, and the distance by transport."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jaxgap._ambiguity.base import ROUNDINGS, AmbiguitySet, Distance, Losses, Plan, Solution, held
from jaxgap._ambiguity.budget import Purchase, Rows, spend, take
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.envelope import envelope
from jaxgap._core.numerics import finite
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


class _Saddle(NamedTuple):
    share: Float[Array, ""]
    price: Float[Array, ""]


class TransportSet(AmbiguitySet):
    """The distributions within a transport budget of the nominal."""

    radius: eqx.AbstractVar[Float[Array, "*batch"]]

    _axes: ClassVar = {"nominal": "source", "cost": "source support", "radius": ""}

    def divergence(
        self, q: Any, epsilon: Any = 0.0, *, throw: bool = True
    ) -> Float[Array, "*batch"]:
        r"""The least cost of moving the nominal to the weights or counts `q`; `inf` if forbidden.

        Args:
            q: Weights or counts, shaped like a loss.
            epsilon: One number. If positive, the result is the Sinkhorn divergence
                $T(p, q) - T(p, p) / 2 - T(q, q) / 2$, where $T$ is entropic `transport`. That is
                smooth in `q`, and needs a square cost matrix or points.
            throw: If False, bad input gives NaN instead of raising.
        """
        epsilon = as_epsilon(epsilon)
        if epsilon is not None and epsilon.ndim:
            raise ValueError(f"`epsilon` must be one number, but has shape {epsilon.shape}.")
        return self._distance(q, throw, epsilon=epsilon).value

    @abc.abstractmethod
    def _rows(self, loss: Array) -> Rows:
        """How the search reads the costs and the losses."""

    @abc.abstractmethod
    def _moved(self, column: Int32[Array, " n"]) -> Float[Array, " n"]:
        """What each row pays to go to its column, differentiably."""

    @abc.abstractmethod
    def _matrices(self, debiased: bool) -> list[Array]:
        """The cost matrix; if `debiased`, also those within the sources and within the targets."""

    def _maximise(self, p: Array, losses: Losses) -> Solution:
        ball, fixed_p, fixed_loss = held((self, p, losses.values))
        bought = held(spend(ball._rows(fixed_loss), fixed_p, ball.radius))
        columns = bought.dear.column, bought.cheap.column
        dear_loss, cheap_loss = (take(jnp.atleast_2d(losses.values), column) for column in columns)
        dear_cost, cheap_cost = (finite(self._moved(column)) for column in columns)
        gain, extra = dear_loss - cheap_loss, dear_cost - cheap_cost

        def unspent(share: Array) -> Array:
            return self.radius - jnp.sum(p * (cheap_cost + share * extra))

        def follow() -> _Saddle:
            # The two plans stay optimal nearby, the budget spent and their tangents crossed.
            gap = jnp.sum(p * extra)
            rate = jnp.where(gap > 0, 1 / jnp.where(gap > 0, gap, 1), 0)
            return _Saddle(
                bought.share + rate * slope_only(unspent(bought.share)),
                bought.price + rate * slope_only(jnp.sum(p * (gain - bought.price * extra))),
            )

        def lagrangian(saddle: _Saddle) -> Array:
            expected = jnp.sum(p * (saddle.share * dear_loss + (1 - saddle.share) * cheap_loss))
            return expected + slope_only(saddle.price * unspent(saddle.share))

        value, (share, price) = envelope(lagrangian, follow, "differentiable")
        plan = Plan(jnp.stack(columns, axis=1), jnp.where(columns[0] == columns[1], 1, share))
        masses = p[:, None] * jnp.stack([plan.weight, 1 - plan.weight], axis=1)
        where = (jnp.arange(len(p))[:, None], plan.columns)[-losses.values.ndim :]
        q = jnp.zeros_like(losses.values).at[where].add(masses)
        return Solution(value, q, price, plan, _checks(bought, fixed_p, ball.radius))

    def _measure(self, p: Array, q: Array, epsilon: Array | None = None) -> Distance:
        cost, *within = self._matrices(epsilon is not None)
        epsilon = None if epsilon is None else epsilon.astype(p.dtype)
        moved, checks = solve_transport(*map(DoubleWord, (cost, p, q)), epsilon)
        out_of_reach = moved.status == Status.INFEASIBLE
        checks = [eqx.tree_at(lambda c: c.failed, c, c.failed & ~out_of_reach) for c in checks]
        value = moved.value
        for matrix, side in zip(within, (p, q), strict=False):
            own, failures = solve_transport(*map(DoubleWord, (matrix, side, side)), epsilon)
            value, checks = value - own.value / 2, checks + failures
        # Rounding the masses changes the cost by their duals, and by no more than the dearest move.
        duals = jnp.concatenate([p * moved.row_duals, q * moved.column_duals])
        dearest = jnp.where(moved.plan > 0, jnp.abs(cost), 0).max()
        reach = jnp.fmin(jnp.sum(jnp.abs(duals), where=jnp.concatenate([p, q]) > 0), dearest)
        limit = self.radius + ROUNDINGS * jnp.finfo(p.dtype).eps * (self.radius + reach)
        return Distance(jnp.where(out_of_reach, jnp.inf, value), limit, tuple(checks))


def _checks(bought: Purchase, p: Array, radius: Array) -> tuple[Check, ...]:
    paid = jnp.where(p > 0, p * bought.least_cost, 0)
    least, rounding = paid.sum(), 4 * jnp.finfo(p.dtype).eps * jnp.abs(paid).sum()
    return (
        Check(jnp.any(paid == -jnp.inf), Status.INVALID_INPUT, BAD_COST),
        Check(least == jnp.inf, Status.INFEASIBLE, _STRANDED),
        Check(
            radius < least - rounding, Status.INFEASIBLE, _EMPTY, {"radius": radius, "least": least}
        ),
    )
