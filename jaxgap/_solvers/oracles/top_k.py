"""The k cheapest items."""

from functools import partial
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from jaxgap._core.batching import over_batch
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.loops import is_traced
from jaxgap._core.numerics import finite
from jaxgap._core.status import Check, Status
from jaxgap._solvers.oracles.base import SLACK, AbstractOracle, Decision, as_integers, within_unit

_TOO_FEW = "`k` is {k}, but must lie between 0 and the {offered} items of finite cost."
_NOT_K = "`observed` must mark {k} items with ones, but its entries sum to {total:.4g}."


class TopK(AbstractOracle):
    """Chooses exactly the `k` items of least cost. For the highest scores, negate them.

    Among equal costs, the first items win.

    Attributes:
        k: A number, or one for each problem.

    Examples:
        >>> jg.TopK(2)([3.0, -1.0, 4.0, 1.0]).tolist()
        [0.0, 1.0, 0.0, 1.0]
    """

    k: Int32[Array, "*batch"]
    # No `k` exceeds it. A power of two, so that few values of `k` compile anew.
    most: int | None = eqx.field(static=True, repr=False)

    def __init__(self, k: Any) -> None:
        k = as_integers("k", k)
        self.most = None if is_traced(k) else 1 << int(k.max(initial=1) - 1).bit_length()
        self.k = jnp.asarray(k)

    def ranks(self) -> tuple[int, ...]:
        return (0,)

    def minimise(self, costs: DoubleWord) -> tuple[Decision, list[Check]]:
        most = min(self.most or costs.high.shape[-1], costs.high.shape[-1])
        decision = over_batch(partial(_cheapest, most), None, (costs, self.k), self.k.ndim)
        offered = (costs.high < jnp.inf).sum(-1, dtype="int32")
        failed, details = (self.k < 0) | (self.k > offered), {"k": self.k, "offered": offered}
        return decision, [Check(failed, Status.INFEASIBLE, _TOO_FEW, details)]

    def check_feasible(self, observed: Decision) -> list[Check]:
        total, k = observed.sum(-1), self.k.astype(observed.dtype)
        feasible = within_unit(observed) & (jnp.abs(total - k) <= SLACK * (1 + jnp.sqrt(k)))
        return [Check(~feasible, Status.INFEASIBLE, _NOT_K, {"k": self.k, "total": total})]


def _cheapest(most: int, _: None, batch: tuple[DoubleWord, Int32[Array, " count"]]) -> Decision:
    (keys, low), k = batch[0], batch[1][:, None]
    if low is not None and most:
        # Measured from the dearest that is taken, close costs have room for their low digits.
        edge = jnp.take_along_axis(-lax.top_k(-keys, most)[0], (k - 1).clip(0, most - 1), 1)
        keys = (keys - finite(edge)) + low
    # `top_k` tells -0 from 0.
    items = lax.top_k(jnp.where(keys == 0, 0, -keys), most)[1]
    taken = (lax.broadcasted_iota("int32", items.shape, 1) < k).astype(keys.dtype)
    return jnp.put_along_axis(jnp.zeros_like(keys), items, taken, 1, inplace=False)
