"""Observed one-to-one matchings."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from jaxgap._core.inputs import as_mask, batch_shape, broadcast_batch
from jaxgap._core.labels import Aligner, Labels
from jaxgap._core.loops import fold_range
from jaxgap._core.numerics import divide
from jaxgap._core.precision import Remainder, restored
from jaxgap._core.sparse import is_sparse
from jaxgap._core.status import Check, Status
from jaxgap._core.ties import settle, without_sentinels
from jaxgap._core.trees import replace
from jaxgap._costs.base import AbstractCost, paired_costs
from jaxgap._costs.clouds import check_resolution
from jaxgap._costs.distance import Partners
from jaxgap._data.allowed import axes_of, read_allowed, stack_allowed
from jaxgap._data.observation import Optimum
from jaxgap._data.points import AbstractPoints, read_sides
from jaxgap._data.stacking import stack_marks, stack_sides
from jaxgap._data.swaps import RUN, in_runs_of_rivals
from jaxgap._solvers.layouts.base import Cells
from jaxgap._solvers.transport.cells import AbstractCells, Table

# A CPU prices this many cells of small groups at once, which fills its cache.
_BLOCK_CELLS = 2**16
# A small group is cut into at least so many runs, so that every fold gets some.
_FEWEST_RUNS = 10


class Pairs(AbstractPoints):
    """Groups in which `x[i]` was matched with `y[i]`. Leading axes hold many groups.

    Attributes:
        x: The points of one side, of shape `(..., n, d)`.
        y: Their partners, of shape `(..., n, e)`.
        mask: True for real pairs, of shape `(..., n)`. The others may hold anything, even NaN.
        allowed: True where `x[i]` could have been matched with `y[j]`, of shape `(..., n, n)`.
            It may be sparse, as for `assign`.

    Examples:
        >>> small = jg.Pairs([[0.0], [1.0]], [[0.1], [1.2]])
        >>> large = jg.Pairs([[0.0], [1.0], [2.0]], [[0.0], [2.0], [1.0]])
        >>> jg.Pairs.stack([small, large]).mask.tolist()
        [[True, True, False], [True, True, True]]
    """

    x: Float[Array, "*batch n d"]
    y: Float[Array, "*batch n e"]
    mask: Bool[Array, "*batch n"] | None
    allowed: Any
    remainders: tuple[Remainder | None, Remainder | None] = eqx.field(repr=False)
    coordinates: tuple[Labels | None, Labels | None] = eqx.field(static=True, repr=False)
    # Whether the pairs stand as `in_runs_of_rivals` orders them.
    _has_runs: bool = eqx.field(static=True, repr=False)

    kind: ClassVar = "counts"
    is_matching: ClassVar = True
    motion: ClassVar = "constant"

    def __new__(cls, x: Any = None, y: Any = None, mask: Any = None, allowed: Any = None) -> Self:
        from jaxgap._data.sparse_pairs import SparsePairs

        kind: Any = SparsePairs if cls is Pairs and is_sparse(allowed) else cls
        return super().__new__(kind)

    def __init__(self, x: Any, y: Any, mask: Any = None, allowed: Any = None) -> None:
        # The rows are free to differ: reordering those of `y` is how a matching is written down.
        align = Aligner(lenient="coordinates")
        x, y, self.coordinates = read_sides(x, y, align)
        batch_shape(x=(x, "pairs x_coordinates"), y=(y, "pairs y_coordinates"))
        allowed = read_allowed(align, allowed, (x.points.shape[-2], y.points.shape[-2]))
        x, y, self.mask, self.allowed = broadcast_batch(
            x=(x, "pairs x_coordinates"),
            y=(y, "pairs y_coordinates"),
            mask=(as_mask("mask", align("mask", mask, "rows")), "pairs"),
            allowed=axes_of(allowed, "pairs pairs"),
        )
        self.x, self.y, self.remainders = x.points, y.points, (x.remainder, y.remainder)
        self._has_runs = False
        if self.x.shape[-2] == 0:
            raise ValueError(f"`x` has shape {self.x.shape}: a group needs at least one pair.")

    @classmethod
    def stack(cls, groups: Iterable["Pairs"]) -> "Pairs":
        """Join single groups along a new leading axis, padding them to the largest size."""
        groups = list(groups)
        if not groups or not all(isinstance(g, Pairs) and not g.batch_shape for g in groups):
            raise ValueError("`Pairs.stack` takes one or more `Pairs`, each a single group.")
        sizes = [group.x.shape[:1] for group in groups]
        mask = stack_marks([group.mask for group in groups], sizes, marks_padding=True)
        allowed = stack_allowed([group.allowed for group in groups], [2 * size for size in sizes])
        return replace(groups[0], **stack_sides(groups), mask=mask, allowed=allowed)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes, which hold separate groups."""
        return self.x.shape[:-2]

    def margins(self) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
        real = jnp.ones(len(self.x), bool) if self.mask is None else self.mask
        mass = real.astype(jnp.result_type(self.x, self.y))
        return mass, mass

    def amounts(self) -> Float[Array, "n n"]:
        return jnp.diag(self.margins()[0])

    def partners(self) -> Partners:
        return Partners(*[jnp.arange(len(self.x), dtype="int32")] * 2)

    def checks(self, cost: AbstractCost) -> list[Check]:
        x, y = self.sides(cost)
        finite = x.is_finite() & y.is_finite()
        faults = {"Pair {pair} holds NaN or infinity: drop it, or leave it out of `mask`.": ~finite}
        if self.allowed is not None:
            message = "Pair {pair} was observed, but `allowed` is False there on the diagonal."
            faults[message] = x.real & ~self._is_allowed()
        checks = [
            Check(bad.any(), Status.INVALID_INPUT, text, {"pair": jnp.argmax(bad)})
            for text, bad in faults.items()
        ]
        return [*checks, *check_resolution(cost, x, y)]

    def _is_allowed(self) -> Bool[Array, " n"]:
        return jnp.diagonal(self.allowed)

    def sample(self, size: int) -> "Pairs":
        if self.allowed is not None:
            return self._neighbourhoods(size)
        if len(self.x) <= size:
            return self
        ranks = jnp.cumsum(self.margins()[0] > 0, dtype="int32")
        steps = jnp.arange(size, dtype="int32")
        wanted = jnp.where(ranks[-1] > size, steps * (ranks[-1] / size), steps).astype("int32")
        kept = jnp.searchsorted(ranks, wanted + 1).clip(max=len(self.x) - 1)
        return replace(jax.tree.map(lambda part: part[kept], self), mask=wanted < ranks[-1])

    def _neighbourhoods(self, size: int) -> "Pairs":
        """Rivals stay side by side, since pairs drawn one by one would seldom have any."""
        real = self.margins()[0] > 0
        if self._has_runs:
            kept = jnp.argsort(~real, stable=True)[:size]
        else:
            kept = in_runs_of_rivals(self._cells(), self.open_cells(), real)[:size]
        fields = vars(jax.tree.map(lambda part: part[kept], replace(self, allowed=None)))
        fields |= {"mask": real[kept], "allowed": self._allowed_among(kept), "_has_runs": True}
        return replace(object.__new__(Pairs), **fields)

    def _cells(self) -> AbstractCells:
        return Table((len(self.x), len(self.x)))

    def _allowed_among(self, kept: Array) -> Bool[Array, "kept kept"]:
        return self.allowed[kept[:, None], kept[None]]

    def size(self) -> int:
        return self.x.shape[-2]

    def subset(self, keeps: Callable[[Int32[Array, " n"]], Bool[Array, " n"]]) -> Self:
        real = self.margins()[0] > 0
        ranks = jnp.cumsum(real, dtype="int32") - 1
        run = jnp.clip((ranks[-1] + 1) // _FEWEST_RUNS, 1, RUN) if self._has_runs else 1
        return replace(self, mask=real & keeps(ranks // run))

    def swaps(self, cost: AbstractCost, size: int) -> tuple[Array, Array]:
        sample = self.sample(size)
        return sample.costs(cost), sample.open_cells()

    def batch_size(self) -> int:
        return _BLOCK_CELLS // self.x.shape[-2] ** 2

    def count_cells(self) -> int:
        return self.x.shape[-2] ** 2

    def _matched(self, cost: AbstractCost, init: Array | None) -> Any:
        return self.clouds(cost).matched(cost, self.mask, self.allowed, init)

    def optimum(self, cost: AbstractCost, init: Float[Array, " n"] | None) -> Optimum:
        found = self._matched(cost, init)
        columns = jnp.where(found.columns < 0, self.partners().of_rows, found.columns)
        return Optimum((columns, _cycle_leaders(columns)), found.column_duals, found.status)

    def excess(self, cost: AbstractCost, optimum: Optimum) -> Float[Array, ""]:
        columns, leaders = optimum.decision
        x, y = (side.filled() for side in self.sides(cost))
        # Each cycle of the optimum is a problem of its own, and may have origins of its own.
        origins = jax.vmap(cost.origins, (0, 0, None))(x.points[leaders], y.points[leaders], True)
        x, y = (
            restored(side.points, lax.stop_gradient(origin), side.remainder)
            for side, origin in zip((x, y), origins, strict=True)
        )
        # Pairs that the optimum keeps add nothing, not even rounding.
        moved = columns != jnp.arange(len(x))
        seen, best = (jnp.where(moved, paired_costs(cost, x, side), 0) for side in (y, y[columns]))
        if cost.factors(x, y) is None:
            (seen, best), _ = without_sentinels(jnp.stack([seen, best]))
        size = jnp.sum(jnp.abs(seen) + jnp.abs(best))
        return divide(settle(jnp.sum(seen - best), size), self.mass())

    def saving(self, cost: AbstractCost, chance: Cells | None = None) -> tuple[Array, Array]:
        if self.allowed is not None:
            return super().saving(cost, chance)
        clouds, shares = self.clouds(cost), divide(self.margins()[0], self.mass())
        seen = paired_costs(cost, clouds.x, clouds.y)
        return jnp.sum(shares * clouds.savings(cost, shares)), jnp.sum(shares * jnp.abs(seen))


def _cycle_leaders(columns: Int32[Array, " n"]) -> Int32[Array, " n"]:
    """The first member of each entry's cycle, by pointer doubling."""

    def double(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        leaders, ahead = state
        return jnp.minimum(leaders, leaders[ahead]), ahead[ahead]

    start = jnp.arange(len(columns), dtype=columns.dtype), columns
    return fold_range((len(columns) - 1).bit_length(), double, start)[0]
