"""Costs that have factors, priced without losing digits.

Up to u(x) + v(y) such a cost is a squared distance. One matrix product gives that quickly, but
rounds at the size of the whole cloud. Where points crowd, as in clusters far apart, it is summed
from their differences instead.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from equinox.internal import unvmap_any
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._core.loops import cond, while_loop
from jaxgap._core.numerics import divide, product, thin_sum
from jaxgap._costs.base import AbstractCost

_SAMPLED_ROWS = 8
# A distance under this many roundings of the longest is blurred by a product.
_BLURRED = 2048
# Clusters are sought up to this number, and must be this many times smaller than the cloud.
_MOST_CLUSTERS, _TIGHT = 16, 64
# A squared displacement is usual if the mean is within this factor of it.
_USUAL = 64


class Partners(NamedTuple):
    """A column that each row was, or is likely to be, matched with; and a row for each column."""

    of_rows: Int32[Array, " n"]
    of_columns: Int32[Array, " m"]


class SquaredDistance(NamedTuple):
    """The cost `(x[i] - y[j]) @ (weighed_x[i] - weighed_y[j]) / 2`."""

    x: Float[Array, "n k"]
    y: Float[Array, "m k"]
    weighed_x: Float[Array, "n k"]
    weighed_y: Float[Array, "m k"]

    @staticmethod
    def of(cost: AbstractCost, x: Array, y: Array) -> "SquaredDistance | None":
        """The cost up to u(x) + v(y), if it has factors. It is best for centred clouds."""
        if (factors := cost.factors(x, y)) is None:
            return None
        left, right = factors
        if cost.symmetric and (turned := cost.factors(y, x)) is not None:
            return SquaredDistance(turned[1], right, -left, -turned[0])
        left, right = (
            side - lax.stop_gradient(side[central(side)])[None] for side in (-left, right)
        )
        ratio = _balance(*(lax.stop_gradient(jnp.abs(side).mean(0)) for side in (left, right)))[
            None
        ]
        return SquaredDistance(*[left * ratio, right / ratio] * 2)

    def factors(self) -> tuple[Float[Array, "n l"], Float[Array, "m l"]]:
        """Two thin matrices whose product is the matrix of costs."""
        x_norms = thin_sum(self.weighed_x * self.x)[:, None] / 2
        y_norms = thin_sum(self.weighed_y * self.y)[:, None] / 2
        left = jnp.hstack([-self.weighed_x, x_norms, jnp.ones_like(x_norms)])
        return left, jnp.hstack([self.y, jnp.ones_like(y_norms), y_norms])

    def matrix(self, partners: Partners | None = None) -> Float[Array, "n m"]:
        """Every cost. Given `partners`, they may differ from that by another u(x) + v(y)."""
        left, right = self.factors()

        def from_differences() -> Array:
            *shifts, apart = self._shifts(partners)
            sides = [side.T[:, :, None] for side in (self.x, self.weighed_x, *shifts[:2])]
            sides += [side.T[:, None] for side in (self.y, self.weighed_y, shifts[2])]
            part = jax.checkpoint(partial(_shifted_part, apart))  # pyright: ignore[reportPrivateImportUsage]
            first, rest = [side[0] for side in sides], [side[1:] for side in sides]
            return lax.scan(lambda total, one: (total + part(*one), None), part(*first), rest)[0]

        return cond(
            unvmap_any(self._is_crowded()), from_differences, lambda: product(left, right.T)
        )

    def overlaid(self, partners: Partners) -> "SquaredDistance":
        """With `x` moved by its mean displacement, from where a solver starts best.

        Not if outliers or far clusters set that mean, since the move would cost digits.
        """
        plain, weighed = lax.stop_gradient(self._moves(partners))
        squares = jnp.abs(thin_sum(plain * weighed))
        usual = jnp.mean(squares * _USUAL > squares.mean(), dtype=squares.dtype) > 0.75
        x, weighed_x = (
            side + jnp.where(usual, move.mean(0, keepdims=True), 0)
            for side, move in ((self.x, plain), (self.weighed_x, weighed))
        )
        return self._replace(x=x, weighed_x=weighed_x)

    def _moves(self, partners: Partners) -> tuple[Array, Array]:
        rows = partners.of_rows
        return self.y[rows] - self.x, self.weighed_y[rows] - self.weighed_x

    def row_loader(self) -> Callable[[Array], Float[Array, " m"]]:
        """Written out, so that a row of a thin distance is one vectorised pass."""
        terms = list(zip(*(side.T for side in self), strict=True))
        return lambda i: reduce(jnp.add, ((a[i] - b) * (c[i] - d) for a, b, c, d in terms)) / 2

    def nearest_partners(self) -> Partners:
        """A guess, which is made only where `matrix` has a use for it."""

        def nearest() -> Partners:
            left, right = lax.stop_gradient(self).factors()
            rough = product(left, right.T)
            return Partners(rough.argmin(1).astype("int32"), rough.argmin(0).astype("int32"))

        blank = Partners(*(jnp.zeros(len(side), "int32") for side in (self.x, self.y)))
        return cond(unvmap_any(self._is_crowded()), nearest, lambda: blank)

    def has_shifted_clusters(self, partners: Partners) -> Bool[Array, ""]:
        crowded = self._is_crowded()
        return cond(crowded, lambda: (self._shifts(partners)[0] != 0).any(), lambda: crowded)

    def _is_crowded(self) -> Bool[Array, ""]:
        step = -(-len(self.y) // _SAMPLED_ROWS)
        within = SquaredDistance(self.y[::step], self.y, self.weighed_y[::step], self.weighed_y)
        left, right = lax.stop_gradient(within).factors()
        sample = jnp.abs(product(left, right.T))
        blurred = sample < _BLURRED * jnp.finfo(sample.dtype).eps * sample.max()
        # Each sampled point is at zero from itself, and a few close pairs are only chance.
        return 2 * blurred.sum() >= 3 * len(sample)

    def _shifts(self, partners: Partners | None) -> tuple[Array, Array, Array, Array]:
        """What moves each cluster of `x` onto its partners: plain, weighed, and by column.

        They are zero unless the partners' displacements form a few tight clusters, which the
        farthest-point traversal finds (Gonzalez, 1985). Last come the cells between two clusters.
        """
        if partners is None:
            still = jnp.zeros_like(self.x)
            return still, still, jnp.zeros_like(self.y), jnp.zeros((1, 1), bool)
        moves = self._moves(partners)
        plain, weighed = lax.stop_gradient(moves)

        def square(plain: Array, weighed: Array) -> Array:
            return jnp.abs(thin_sum(plain * weighed))

        def add_leader(state: tuple) -> tuple:
            leaders, distances, count = state
            far = jnp.argmax(distances).astype("int32")
            to_far = square(plain - plain[far][None], weighed - weighed[far][None])
            return (
                jnp.where(to_far < distances, far, leaders),
                jnp.minimum(to_far, distances),
                count + 1,
            )

        radius = lax.stop_gradient(square(self.y, self.weighed_y).max()) / _TIGHT**2
        most = min(_MOST_CLUSTERS, len(plain) // 2)
        leaders, distances, _ = while_loop(
            lambda state: (state[1].max() > radius) & (state[2] < most),
            add_leader,
            (jnp.full(len(plain), -1, "int32"), square(plain, weighed), 0),
        )
        led = ((leaders >= 0) & (distances.max() <= radius))[:, None]
        plain, weighed = (jnp.where(led, move[leaders], 0) for move in moves)
        apart = leaders[:, None] != leaders[partners.of_columns][None]
        return plain, weighed, weighed[partners.of_columns], apart


def _shifted_part(apart: Bool[Array, "n m"], *sides: Array) -> Array:
    """One coordinate's part."""
    x, weighed_x, shift, row, y, weighed_y, column = sides
    # Within a cluster the two shifts are one, and their slopes would cancel only roughly.
    between = jnp.where(apart, (row - column) * y, 0)
    return (x + shift - y) * (weighed_x + row - weighed_y) / 2 + between


def _balance(left: Float[Array, " k"], right: Float[Array, " k"]) -> Float[Array, " k"]:
    """What to multiply one side by, and divide the other by, so that their sizes agree.

    Where one side is constant the other is made negligible, since it adds nothing but a slope.
    """
    info, common = jnp.finfo(left.dtype), jnp.sqrt(left) * jnp.sqrt(right)
    common = jnp.where(common > 0, common, jnp.maximum(info.eps * common.max(), info.tiny**0.25))
    return jnp.where(left > 0, divide(common, left), jnp.where(right > 0, right / common, 1))


def central(points: Float[Array, "n d"]) -> Int32[Array, ""]:
    """The point nearest to the mean. Unlike the mean, it lies in a cluster, and is no outlier."""
    apart = jnp.abs(points - points.mean(0, keepdims=True))
    return jnp.argmin(thin_sum(divide(apart, apart.mean(0, keepdims=True))))
