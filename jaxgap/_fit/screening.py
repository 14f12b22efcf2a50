"""The points of partial matchings that a hinge fit should do without."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from jaxgap._core.batching import map_problems
from jaxgap._core.numerics import divide, finite
from jaxgap._core.robust import typical_size
from jaxgap._core.trees import replace
from jaxgap._costs.base import AbstractCost
from jaxgap._fit.task import Task

# In typical deviations from the pairs' median. For a squared Gaussian, that is over four sigmas.
_OUTLYING = 50
# A pair is hopeless once it costs this many margins more than leaving its points out.
_HOPELESS = 3


class LeftOut(NamedTuple):
    """Observed pairs, by their rows; and unmatched points that lie far from all others."""

    pairs: Bool[Array, "*groups n"]
    rows: Bool[Array, "*groups n"]
    columns: Bool[Array, "*groups m"]

    def only_points(self) -> "LeftOut":
        return self._replace(pairs=self.pairs & False)


@eqx.filter_jit
def without(whole: Task, out: LeftOut) -> Task:
    """Of a pooled task. A group's weight falls with its mass."""

    def trim(one: Any, out: LeftOut) -> tuple[Any, Array]:
        cells, pairs = one.observed_pairs()
        partners = cells.any(1, pairs & cells.spread(0, out.pairs))
        kept = one.without_points(out.pairs | out.rows, partners | out.columns)
        return kept, divide(kept.mass(), one.mass())

    kept, shares = jax.vmap(trim)(whole.observed, out)
    weights = jnp.asarray(whole.weights) * shares
    return replace(whole, observed=kept, weights=divide(weights, weights.sum()))


def outlying(whole: Task) -> LeftOut:
    """What lies far out in some feature of a linear model: for a pair, among the pairs."""
    layouts, pairs = jax.vmap(lambda one: one.observed_pairs())(whole.observed)
    cells = jax.vmap(open_pairs)(whole.observed)

    def any_by(side: int, marks: Array) -> Array:
        return jax.vmap(lambda own, marks: own.any(side, marks))(layouts, marks)

    paired, taken = any_by(0, pairs), any_by(1, pairs)
    if not whole.is_linear or not pairs.size:
        return LeftOut(paired & False, paired & False, taken & False)
    values = whole.cost.parameters

    def net_costs(values: Array) -> Array:
        return jax.vmap(Partial(_net_costs, whole.cost.with_parameters(values)))(whole.observed)

    def in_feature(entry: Array) -> LeftOut:
        way = jax.nn.one_hot(entry, values.size, dtype=values.dtype).reshape(values.shape)
        feature = jax.jvp(net_costs, (values,), (way,))[1]
        of_pairs = jax.vmap(lambda own, x: own.total(0, x))(layouts, jnp.where(pairs, feature, 0))
        centre = jnp.nanmedian(jnp.where(paired, of_pairs, jnp.nan))
        is_near = cells & ~_is_far(feature - centre, cells)
        far = (any_by(side, cells) & ~any_by(side, is_near) for side in (0, 1))
        return LeftOut(_is_far(of_pairs - centre, paired), next(far) & ~paired, next(far) & ~taken)

    return jax.tree.map(lambda marks: marks.any(0), lax.map(in_feature, jnp.arange(values.size)))


def _is_far(deviations: Array, real: Array) -> Array:
    sizes = finite(jnp.abs(deviations))
    typical = typical_size(sizes[..., None], real[..., None].astype(sizes.dtype))[..., 0]
    return real & (sizes > _OUTLYING * typical)


def revised(whole: Task, cost: AbstractCost, out: LeftOut) -> LeftOut:
    """The pairs that this cost finds hopeless, and those far points that it would never match."""

    def revise(cost: AbstractCost, one: Any, out: LeftOut, weight: Array) -> LeftOut:
        (cells, pairs), net = one.observed_pairs(), _net_costs(cost, one)
        hopeless, rivals = (weight > 0) & pairs & (net > _HOPELESS), open_pairs(one) & (net < 1)
        rows, columns = (out[1 + side] & ~cells.any(side, rivals) for side in (0, 1))
        return LeftOut(cells.any(0, hopeless), rows, columns)

    return map_problems(Partial(revise, cost), (whole.observed, out, whole.weights), 1)


def open_pairs(one: Any) -> Bool[Array, "*pairs"]:
    return one.observed_pairs()[0].parted(one.open_cells())[0]


def _net_costs(cost: AbstractCost, one: Any) -> Float[Array, "*pairs"]:
    """What each pair costs beyond leaving both of its points out."""
    cells, _ = one.observed_pairs()
    table, rows, columns = cells.parted(one.costs(cost))
    return table - cells.spread(0, rows) - cells.spread(1, columns)
