"""Assignment and transport as oracles."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.inputs import batch_shape
from jaxgap._core.status import Check, Status
from jaxgap._solvers.assignment.match import match
from jaxgap._solvers.oracles.base import SLACK, AbstractOracle, Decision
from jaxgap._solvers.refinement import integer_detail
from jaxgap._solvers.transport.transport import as_margin, complete_weights, solve_transport

# An offset must not hide this share of the range of the costs.
_DETAIL = 2.0**-8

_INFEASIBLE = "The assignment is infeasible: every complete matching uses a forbidden (+inf) pair."
_OVERFLOWS = "Sums of the costs overflow. Rescale them, and forbid pairs with +inf."
_NOT_A_MATCHING = (
    "`observed` must be a matrix of zeros and ones that matches all of the shorter side, and "
    "nothing twice. For each row's column, pass `jax.nn.one_hot(columns, m)`."
)
_NOT_A_PLAN = "`observed` must be non-negative, with the row sums `a` and the column sums `b`."


class AssignmentOracle(AbstractOracle):
    """The matching that [`assign`][jaxgap.assign] finds, as a matrix of zeros and ones.

    Its costs have shape `(..., rows, columns)`. The shorter side is matched in full.

    Examples:
        >>> jg.AssignmentOracle()([[4, 1], [2, 3]]).tolist()
        [[0.0, 1.0], [1.0, 0.0]]
    """

    ndim: ClassVar = 2

    def ranks(self) -> tuple[int, ...]:
        return ()

    def minimise(self, costs: DoubleWord) -> tuple[Decision, list[Check]]:
        found = match(costs, detail=_detail(costs))
        return jax.nn.one_hot(found.columns, costs.high.shape[-1], dtype=costs.high.dtype), [
            Check(found.status == Status.INFEASIBLE, Status.INFEASIBLE, _INFEASIBLE),
            Check(found.status != Status.OK, Status.INVALID_INPUT, _OVERFLOWS),
        ]

    def check_feasible(self, observed: Decision) -> list[Check]:
        feasible = (observed >= -SLACK).all((-2, -1))
        for axis in (-2, -1):
            sums = observed.sum(axis)
            least = float(sums.shape[-1] <= observed.shape[axis])
            feasible &= ((sums >= least - SLACK) & (sums <= 1 + SLACK)).all(-1)
        return [Check(~feasible, Status.INFEASIBLE, _NOT_A_MATCHING)]


class TransportOracle(AbstractOracle):
    """The exact plan that [`transport`][jaxgap.transport] finds, for costs `(..., rows, columns)`.

    Args:
        a: The rows' weights, of shape `(..., rows)`. The default is uniform, as in `transport`.
        b: The columns' weights, with the same sum.

    Examples:
        >>> jg.TransportOracle([2, 1], [1, 2])([[1, 3], [4, 1]]).tolist()
        [[1.0, 1.0], [0.0, 1.0]]
    """

    a: DoubleWord | None
    b: DoubleWord | None

    ndim: ClassVar = 2

    def __init__(self, a: Any = None, b: Any = None) -> None:
        self.a, self.b = as_margin("a", a), as_margin("b", b)
        batch_shape(a=(self.a, "rows"), b=(self.b, "columns"))

    def ranks(self) -> tuple[int, ...]:
        return (1,) * len(jax.tree.leaves(self))

    def sizes(self) -> tuple[int | None, ...]:
        return tuple(None if side is None else side.high.shape[-1] for side in (self.a, self.b))

    def minimise(self, costs: DoubleWord) -> tuple[Decision, list[Check]]:
        found, checks = solve_transport(costs, self.a, self.b, None, _detail(costs))
        return found.plan, checks

    def check_feasible(self, observed: Decision) -> list[Check]:
        sides = complete_weights(self.a, self.b, observed.shape[-2:], observed.dtype)
        slack = SLACK * observed.sum((-2, -1))[..., None]
        feasible = (observed >= -slack[..., None]).all((-2, -1))
        for axis, side in zip((-1, -2), sides, strict=True):
            sums = observed.sum(axis)
            feasible &= (jnp.abs(sums - jnp.broadcast_to(side.high, sums.shape)) <= slack).all(-1)
        return [Check(~feasible, Status.INFEASIBLE, _NOT_A_PLAN)]


def _detail(costs: DoubleWord) -> Float[Array, "*batch"]:
    """The differences that must be resolved, however large the costs are."""
    among = {"axis": (-2, -1), "where": jnp.isfinite(costs.high)}
    top, least = costs.high.max(**among, initial=-jnp.inf), costs.high.min(**among, initial=jnp.inf)
    # Costs in two words may be large integers.
    most = jnp.inf if costs.low is None else integer_detail(max(sum(costs.high.shape[-2:]), 1))
    return (_DETAIL * (top - least)).clip(0, most)
