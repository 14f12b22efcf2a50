"""Two clouds of points under a cost model: made safe, centred, priced and matched."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxgap._core.double_word import DoubleWord
from jaxgap._core.inputs import USE_FLOAT64
from jaxgap._core.numerics import finite, least_precise, product
from jaxgap._core.precision import CONSTANT, Remainder, restored
from jaxgap._core.status import Check, Status
from jaxgap._costs.base import AbstractCost, cost_row, guarded_pairwise, map_rows
from jaxgap._costs.distance import Partners, SquaredDistance, central
from jaxgap._solvers.assignment.match import Matched, match
from jaxgap._solvers.assignment.rows import match_rows

# A search reads each row dozens of times. A thin distance is as quick to recompute as to fetch from
# memory, and any other cost is worth storing until its matrix nears a gigabyte.
THIN_FACTORS = 16
MOST_STORED_IF_THIN, MOST_STORED = 4096, 12_000
_SAMPLED_ROWS = 8
# The share of a coordinate's range by which rounding may move it.
_MOST_ROUNDING = 1e-3

_UNDERFLOWS = (
    "The points differ by only {size:.2g}, so their products underflow. Use a smaller unit."
)
_BLURRED = (
    "Some points near {level:.3g} differ by only {width:.3g}, which float32 would blur, and this "
    "cost cannot be centred. Outside `jit`, `grad` and `vmap` jaxgap would compute in float64. "
    f"Inside, subtract a constant from the points, or {USE_FLOAT64}"
)


class Cloud(NamedTuple):
    """One side. Points that are not `real` may hold anything."""

    points: Float[Array, "n d"]
    remainder: Remainder | None
    real: Bool[Array, " n"]

    def filled(self) -> "Cloud":
        """With copies of a real point in place of the others, and no NaN."""
        first = jnp.argmax(self.real)

        def fill(part: Array, blank: int) -> Array:
            # What is not finite fails a check, and must not reach other observations' gradients.
            part = jnp.where(jnp.isfinite(part) & self.real.any(), part, blank)
            return jnp.where(self.real[:, None], part, lax.stop_gradient(part[first])[None])

        remainder = jax.tree.map(lambda part: fill(part, 0), self.remainder)
        return Cloud(fill(self.points, 1), remainder, self.real)

    def widths(self) -> Float[Array, " d"]:
        filled = lax.stop_gradient(self).filled()
        moved = restored(filled.points, filled.points[:1], filled.remainder)
        return jnp.abs(moved - moved[:1]).max(0, initial=0)

    def is_finite(self) -> Bool[Array, " n"]:
        return jnp.isfinite(self.points).all(axis=1) | ~self.real


class Clouds(NamedTuple):
    """Both sides, ready to be priced."""

    x: Float[Array, "n d"]
    y: Float[Array, "m e"]
    # If known. The costs then matter only up to u(x) + v(y).
    partners: Partners | None

    @staticmethod
    def centred(
        cost: AbstractCost,
        x: Cloud,
        y: Cloud,
        partners: Partners | None = None,
        separately: ArrayLike = True,
    ) -> "Clouds":
        """Moved to the `origins` that the cost allows, near a central point and its partner."""
        x, y = x.filled(), y.filled()
        if partners is None:
            row, column = central(x.points), central(y.points)
        else:
            row = central(jnp.hstack([x.points, y.points[partners.of_rows]]))
            column = partners.of_rows[row]

        def moved_once(x: Array, y: Array, rests: tuple) -> list[Array]:
            origins = lax.stop_gradient(cost.origins(x[row], y[column], separately))
            return [
                restored(*each)
                for each in zip((x, y), (o[None] for o in origins), rests, strict=True)
            ]

        moved = moved_once(x.points, y.points, (x.remainder, y.remainder))
        if x.remainder is not None or y.remainder is not None:
            moved = moved_once(moved[0], moved[1], (None, None))  # The remainders have a level too.
        return Clouds(*moved, partners=partners)

    def costs(self, cost: AbstractCost, cells: Bool[Array, "n m"] | None) -> Float[Array, "n m"]:
        """Up to u(x) + v(y). Only `cells` are right, but all have a finite gradient."""
        if (distance := SquaredDistance.of(cost, self.x, self.y)) is not None:
            return distance.matrix(self.partners)
        if cells is None:
            return cost.pairwise(self.x, self.y)
        return guarded_pairwise(cost, self.x, self.y, cells)

    def with_nearest_partners(self, cost: AbstractCost) -> "Clouds":
        distance = SquaredDistance.of(cost, self.x, self.y)
        return self if distance is None else self._replace(partners=distance.nearest_partners())

    def savings(self, cost: AbstractCost, shares: Float[Array, " m"]) -> Float[Array, " n"]:
        """What each row saves by its own column on a random one, without the matrix."""
        if (factors := cost.factors(self.x, self.y)) is not None:
            left, right = factors
            return jnp.sum(left * (product(shares, right)[None] - right), axis=1)

        def of_row(index: Array) -> Array:
            costs = cost.pairwise(self.x[index][None], self.y)[0]
            return jnp.sum((costs - costs[index]) * shares)

        return map_rows(of_row, jnp.arange(len(self.x)), len(self.y))

    def matched(
        self,
        cost: AbstractCost,
        mask: Bool[Array, " n"] | None,
        allowed: Bool[Array, "n n"] | None,
        init: Float[Array, " n"] | None,
    ) -> Matched:
        """Match sides of one size and one mask, with no matrix if that would be large.

        The column duals, given and returned, are measured from about each column's mean cost. So
        they stay good when the cost changes.
        """
        distance = SquaredDistance.of(cost, self.x, self.y)
        if distance is None:
            means = cost.pairwise(self.x[:: -(-len(self.x) // _SAMPLED_ROWS)], self.y).mean(0)
        else:
            distance = distance if self.partners is None else distance.overlaid(self.partners)
            left, right = distance.factors()
            means = jnp.sum(right * left.mean(0)[None], axis=1)
        start = None if init is None else init + finite(means)
        if _is_stored(distance, len(self.x)):
            costs = self.costs(cost, None) if distance is None else distance.matrix(self.partners)
            costs = costs if allowed is None else jnp.where(allowed, costs, jnp.inf)
            found = match(DoubleWord(costs), mask, mask, start)
        else:
            found = match_rows(
                Partial(Clouds._row_loader, self, cost, distance, allowed), mask, start
            )
        return found._replace(column_duals=found.column_duals - finite(means))

    def _row_loader(
        self, cost: AbstractCost, distance: SquaredDistance | None, allowed: Array | None
    ) -> Callable[[Array], Array]:
        if allowed is not None:
            row = self._row_loader(cost, distance, None)
            return lambda i: jnp.where(allowed[i], row(i), jnp.inf)
        if distance is None:
            return lambda i: cost_row(cost, self.x[i], self.y)
        if distance.x.shape[1] < THIN_FACTORS:
            return distance.row_loader()
        left, right = distance.factors()
        return lambda i: product(right, left[i])


def whole_costs(
    cost: AbstractCost, x: Cloud, y: Cloud, cells: Bool[Array, "n m"] | None
) -> Float[Array, "n m"]:
    """`Clouds.costs` with u(x) + v(y) kept, which matters where points may be left unmatched."""
    if not (len(x.points) and len(y.points)):
        return jnp.zeros((len(x.points), len(y.points)), jnp.result_type(x.points, y.points))
    left, right, _ = Clouds.centred(cost, x, y, None, False)
    if cells is None or cost.factors(left, right) is not None:
        return cost.pairwise(left, right)
    return guarded_pairwise(cost, left, right, cells)


def _is_stored(distance: SquaredDistance | None, size: int) -> bool:
    thin = distance is not None and distance.x.shape[1] < THIN_FACTORS
    return size <= (MOST_STORED_IF_THIN if thin else MOST_STORED)


def check_resolution(
    cost: AbstractCost, x: Cloud, y: Cloud, separately: ArrayLike = True
) -> list[Check]:
    """Fail if rounding would make the real points all but tie."""
    if not (len(x.points) and len(y.points)):
        return []
    widths = [cloud.widths() for cloud in (x, y)]
    size = jnp.sqrt(widths[0].max(initial=0)) * jnp.sqrt(widths[1].max(initial=0))
    lost = (size > 0) & (size < least_precise(size.dtype) ** 0.5)
    checks = [Check(lost, Status.INVALID_INPUT, _UNDERFLOWS, {"size": size})]
    for side, (cloud, width) in enumerate(zip((x, y), widths, strict=True)):
        if cloud.remainder is not None:
            clouds = lax.stop_gradient(Clouds.centred(cost, x, y, None, separately))
            moved = (clouds.x, clouds.y)[side]
            rest = jnp.abs(jax.tree.leaves(cloud.filled().remainder)[0]).max(0)
            level = jnp.maximum(jnp.abs(moved).max(0), rest)
            rounded = (rest > 0) & (width > CONSTANT * level)
            blurred = rounded & (level * jnp.finfo(level.dtype).eps / 2 > _MOST_ROUNDING * width)
            details = {"level": level[blurred.argmax()], "width": width[blurred.argmax()]}
            checks.append(Check(blurred.any(), Status.INVALID_INPUT, _BLURRED, details))
    return checks
