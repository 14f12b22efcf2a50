"""Wasserstein balls: over a cost matrix, over points, or over each sample's own candidates."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from jaxgap._ambiguity.base import Measurement, as_nominal
from jaxgap._ambiguity.budget import Rows
from jaxgap._ambiguity.cost_table import CostTableSet, as_table, table_axes
from jaxgap._ambiguity.point_set import PointSet
from jaxgap._ambiguity.tolerances import rounding
from jaxgap._ambiguity.transport_set import BAD_COST
from jaxgap._core.labels import Aligner
from jaxgap._core.numerics import finite
from jaxgap._core.status import Status
from jaxgap._costs.base import CostLike


class WassersteinAmbiguitySet(CostTableSet):
    r"""The distributions that the nominal reaches at a transport cost of at most `radius`.

    The worst case is the maximum of $\sum_{ij} P_{ij} \ell_j$ over plans $P \ge 0$ with row sums
    $p$ and $\sum_{ij} P_{ij} C_{ij} \le \text{radius}$. The radius is in the unit of the cost: for
    a squared distance it bounds the square of the type-2 Wasserstein distance.

    Attributes:
        nominal: Weights or counts $p$, of shape `(..., n)`. None is uniform.
        cost: $C$, of shape `(..., n, m)`, for losses of shape `(..., m)`. `+inf` forbids a move.
        radius: The budget. The set is empty if even the cheapest moves cost more.

    Raises:
        TypeError: If `cost` is a function.
        ValueError: If shapes or labels disagree, or the costs do not fit in a float.

    Examples:
        >>> ball = jg.WassersteinAmbiguitySet([1, 1], [[0, 1, 2], [1, 0, 1]], radius=0.25)
        >>> worst = ball.worst_case([0, 1, 3])
        >>> float(worst.value), worst.distribution.tolist()
        (1.0, [0.5, 0.25, 0.25])
    """

    nominal: Float[Array, "*batch n"] | None
    cost: Float[Array, "*batch n m"]
    radius: Float[Array, "*batch"]

    core_axes: ClassVar = {"nominal": "source", **table_axes("source support")}

    def __init__(self, nominal: ArrayLike | None, cost: ArrayLike, radius: ArrayLike) -> None:
        if callable(cost):
            raise TypeError("`cost` must be a matrix. For a cost model, use `from_points`.")
        align = Aligner()
        nominal, cost = align("nominal", nominal, "rows"), align("cost", cost, "rows columns")
        # The columns of a square table with no labels are the nominal's own points.
        labels = align.labels("columns") or align.labels("rows")
        self.nominal, self._labels = as_nominal(nominal)[0], (labels,)
        self.cost, self.radius, self._cost_rest, self._radius_rest = as_table(cost, radius)

    @staticmethod
    def from_points(
        nominal: ArrayLike | None,
        points: ArrayLike,
        cost: CostLike,
        radius: ArrayLike,
        targets: ArrayLike | None = None,
    ) -> PointSet:
        """The same set with `C[i, j] = cost(points[i], targets[j])`, which is never stored.

        The worst case has gradients in the cost model and the points as well.

        Args:
            nominal: Weights or counts, of shape `(..., n)`. None is uniform.
            points: Where the nominal lies, of shape `(..., n, d)`, or `(n,)` on a line.
            cost: Any cost model, or a function of two points.
            radius: The budget.
            targets: Where mass may go, of shape `(..., m, e)`. The default is `points`.

        Raises:
            TypeError: If `cost` is not callable.
            ValueError: If shapes or labels disagree.

        Examples:
            >>> distance = lambda x, y: jnp.abs(x - y).sum()
            >>> ball = jg.WassersteinAmbiguitySet.from_points(None, [0, 1], distance, 0.25)
            >>> float(ball.worst_case_expectation([0, 1]))
            0.75
        """
        return PointSet(nominal, points, cost, radius, targets)

    @staticmethod
    def from_candidates(
        nominal: ArrayLike | None, cost: ArrayLike, radius: ArrayLike
    ) -> "CandidateSet":
        """The set in which each of `n` samples may move only to `k` candidates of its own.

        Losses and distributions have shape `(..., n, k)`. Make the sample itself a candidate at
        cost 0. A candidate at cost `+inf` is padding, and its loss may be anything.

        Args:
            nominal: Weights or counts, of shape `(..., n)`. None is uniform.
            cost: What each candidate costs, of shape `(..., n, k)`.
            radius: The budget.

        Raises:
            ValueError: If shapes or labels disagree, or the costs do not fit in a float.

        Examples:
            >>> ball = jg.WassersteinAmbiguitySet.from_candidates(None, [[0, 1], [0, 1]], 0.25)
            >>> ball.worst_case([[1, 2], [0, 4]]).distribution.tolist()
            [[0.5, 0.0], [0.25, 0.25]]
        """
        align = Aligner()
        nominal, cost = align("nominal", nominal, "rows"), align("cost", cost, "rows candidates")
        nominal, labels = as_nominal(nominal)[0], (align.labels("rows"),)
        table, budget, cost_rest, radius_rest = as_table(cost, radius)
        return CandidateSet(
            nominal, table, budget, _labels=labels, _cost_rest=cost_rest, _radius_rest=radius_rest
        )

    def _rows(self, loss: Array) -> Rows:
        return Rows(lambda indices: (self._table(indices), loss[None]), len(loss))

    def _matrices(self, debiased: bool) -> list[Array]:
        if debiased and len(set(self.cost.shape)) > 1:
            raise ValueError(
                f"`cost` has shape {self.cost.shape}, but the Sinkhorn divergence also needs the "
                "costs within each side: use a square matrix, or `from_points`."
            )
        return [self.cost] * (3 if debiased else 1)


class CandidateSet(CostTableSet):
    """What `WassersteinAmbiguitySet.from_candidates` makes."""

    nominal: Float[Array, "*batch n"] | None
    cost: Float[Array, "*batch n k"]
    radius: Float[Array, "*batch"]

    core_axes: ClassVar = {
        "nominal": "sample",
        "loss": "sample candidate",
        **table_axes("sample candidate"),
    }

    def reachable(self, p: Array) -> Bool[Array, "n k"]:
        return (self.cost != jnp.inf) & (p > 0)[:, None]

    def _rows(self, loss: Array) -> Rows:
        return Rows(lambda indices: (self._table(indices), loss[indices]), loss.shape[1])

    def _matrices(self, debiased: bool) -> list[Array]:
        if debiased:
            raise ValueError(
                "Candidates have no costs between them, and so no Sinkhorn divergence."
            )
        return [self.cost]

    def measure(self, p: Array, q: Array, epsilon: Array | None = None) -> Measurement:
        """`q` is its own plan, as long as every sample keeps its mass."""
        (cost,) = self._matrices(epsilon is not None)
        kept = jnp.all(
            jnp.abs(q.sum(axis=1) - p)
            <= rounding(p.dtype) * p + jnp.finfo(p.dtype).tiny * cost.shape[1]
        )
        paid = q * jnp.where((q == 0) & ((cost == jnp.inf) | (p == 0)[:, None]), 0, cost)
        failure = ~jnp.all(paid > -jnp.inf), Status.INVALID_INPUT, BAD_COST, {}
        return jnp.where(kept, paid.sum(), jnp.inf), jnp.abs(finite(paid)).sum(), [failure]
