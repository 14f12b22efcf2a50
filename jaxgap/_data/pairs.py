"""Observed one-to-one matchings."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxgap._core.inputs import as_mask, as_points, broadcast_batch, is_traced
from jaxgap._core.labels import check_label_order
from jaxgap._core.status import Check, Status
from jaxgap._costs.costs import CostModel
from jaxgap._costs.pricing import check_scale, cost_matrix, guarded_cost_matrix, tidy_cloud
from jaxgap._data.observation import Observation


class Pairs(Observation):
    """Groups in which `x[i]` was matched with `y[i]`. Leading axes hold many groups.

    Attributes:
        x: The points of one side, of shape `(..., n, d)`.
        y: Their partners, of shape `(..., n, e)`.
        mask: True for real pairs, of shape `(..., n)`. The others may hold anything, even NaN.
        allowed: True where `x[i]` could have been matched with `y[j]`, of shape `(..., n, n)`.

    Examples:
        >>> small = jg.Pairs([[0.0], [1.0]], [[0.1], [1.2]])
        >>> large = jg.Pairs([[0.0], [1.0], [2.0]], [[0.0], [2.0], [1.0]])
        >>> jg.Pairs.stack([small, large]).mask.tolist()
        [[True, True, False], [True, True, True]]
    """

    x: Float[Array, "*batch n d"]
    y: Float[Array, "*batch n e"]
    mask: Bool[Array, "*batch n"] | None
    allowed: Bool[Array, "*batch n n"] | None

    def __init__(self, x: Any, y: Any, mask: Any = None, allowed: Any = None) -> None:
        # The rows are free to differ: reordering those of `y` is how a matching is written down.
        check_label_order(x=(x, "rows coordinates"), y=(y, "columns coordinates"))
        self.x, self.y, self.mask, self.allowed = broadcast_batch(
            x=(as_points("x", x), "pairs x_coordinates"),
            y=(as_points("y", y), "pairs y_coordinates"),
            mask=(as_mask("mask", mask), "pairs"),
            allowed=(as_mask("allowed", allowed), "pairs pairs"),
        )
        if self.x.shape[-2] == 0:
            raise ValueError(f"`x` has shape {self.x.shape}: a group needs at least one pair.")

    @classmethod
    def stack(cls, groups: Iterable["Pairs"]) -> "Pairs":
        """Join single groups along a new leading axis, padding them to the largest size."""
        groups = list(groups)
        if not groups or not all(isinstance(g, Pairs) and not g.batch_shape for g in groups):
            raise ValueError("`Pairs.stack` takes one or more `Pairs`, each a single group.")
        dimensions = {(group.x.shape[1], group.y.shape[1]) for group in groups}
        if len(dimensions) > 1:
            raise ValueError(f"The groups' dimensions of (x, y) differ: {sorted(dimensions)}.")
        # On the host, padding compiles nothing for each size of group.
        numpy: Any = jnp if is_traced(groups) else np
        sizes = [len(group.x) for group in groups]

        def join(field: str, axes: int) -> Any:
            arrays = [getattr(group, field) for group in groups]
            padded = []
            for array, size in zip(arrays, sizes, strict=True):
                array = np.ones((size,) * axes, bool) if array is None else numpy.asarray(array)
                widths = [(0, max(sizes) - size)] * axes + [(0, 0)] * (array.ndim - axes)
                padded.append(numpy.pad(array, widths))
            return numpy.stack(padded)

        masked = len(set(sizes)) > 1 or any(group.mask is not None for group in groups)
        restricted = any(group.allowed is not None for group in groups)
        mask = join("mask", 1) if masked else None
        return cls(join("x", 1), join("y", 1), mask, join("allowed", 2) if restricted else None)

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

    def thinned(self, size: int) -> "Pairs":
        if len(self.x) <= size:
            return self
        ranks = jnp.cumsum(self.margins()[0] > 0, dtype="int32")
        steps = jnp.arange(size, dtype="int32")
        wanted = jnp.where(ranks[-1] > size, steps * (ranks[-1] / size), steps).astype("int32")
        kept = jnp.searchsorted(ranks, wanted + 1).clip(max=len(self.x) - 1)
        allowed = None if self.allowed is None else self.allowed[kept[:, None], kept[None]]
        return Pairs(self.x[kept], self.y[kept], wanted < ranks[-1], allowed)

    def clouds(self, cost: CostModel) -> tuple[Float[Array, "n d"], Float[Array, "n e"]]:
        mass, _ = self.margins()
        x, y = self.x.astype(mass.dtype), self.y.astype(mass.dtype)
        return tidy_cloud(cost, x, mass), tidy_cloud(cost, y, mass)

    def costs(self, cost: CostModel) -> Float[Array, "n n"]:
        if self.allowed is None:
            return cost_matrix(cost, *self.clouds(cost))
        return guarded_cost_matrix(cost, *self.clouds(cost), self.open_cells())

    def checks(self) -> list[Check]:
        real = self.margins()[0] > 0
        finite = jnp.isfinite(self.x).all(axis=1) & jnp.isfinite(self.y).all(axis=1)
        faults = {"Pair {pair} holds NaN or infinity: drop it, or leave it out of `mask`.": ~finite}
        if self.allowed is not None:
            message = "Pair {pair} was observed, but `allowed` is False there on the diagonal."
            faults[message] = ~jnp.diagonal(self.allowed)
        checks = [
            Check((real & bad).any(), Status.INVALID_INPUT, text, {"pair": jnp.argmax(real & bad)})
            for text, bad in faults.items()
        ]
        return [*checks, check_scale(self.x, real, self.y, real)]
