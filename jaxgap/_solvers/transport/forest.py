"""The basis of the dual simplex method, in a form that a pivot updates with no loop.

Each node keeps the two times at which a walk round the forest passes it (an Euler tour). Then one
comparison tells whether a node lies under another, and turning a tree over rotates its times.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxgap._core.double_word import DoubleWord
from jaxgap._solvers.assignment.problem import INT, NONE


class Forest(NamedTuple):
    """The nodes are the columns, then the rows. An arc goes by its lower node."""

    parent: Int32[Array, " nodes"]  # -1 for a root
    enter: Int32[Array, " nodes"]
    leave: Int32[Array, " nodes"]
    surplus: DoubleWord  # the supply less the demand, of a node and all under it

    @staticmethod
    def of_stars(chosen: Int32[Array, " rows"], supply: DoubleWord) -> "Forest":
        """Each row under its chosen column, or alone if that is -1."""
        node = lax.iota(INT, len(supply.high))
        parent = jnp.pad(chosen, (len(node) - len(chosen), 0), constant_values=NONE)
        top = jnp.where(parent < 0, node, parent)
        place = jnp.zeros_like(top).at[jnp.argsort(top, stable=True)].set(node)
        size = jnp.where(parent < 0, jnp.zeros_like(top).at[top].add(1), 1)
        enter = 2 * place - (parent >= 0)
        return Forest(parent, enter, enter + 2 * size - 1, supply).recount(supply)

    def under(self, node: Array) -> Bool[Array, " nodes"]:
        return (self.enter[node] <= self.enter) & (self.enter < self.leave[node])

    def above(self, node: Array) -> Bool[Array, " nodes"]:
        return (self.enter <= self.enter[node]) & (self.enter[node] < self.leave)

    def recount(self, supply: DoubleWord) -> "Forest":
        """Sum afresh, since a light node keeps the rounding of whatever once passed through it."""
        under = jax.vmap(self.under)(lax.iota(INT, len(self.parent)))
        terms = jax.tree.map(lambda part: part[None], supply).where(under, 0)
        return self._replace(surplus=terms.total())

    def regraft(self, cut: Array, inner: Array, outer: Array) -> "Forest":
        """Cut the arc above `cut`, and hang its tree by the node `inner` from the node `outer`."""
        node, moved = lax.iota(INT, len(self.parent)), self.under(cut)
        first, span = self.enter[cut], self.leave[cut] - self.enter[cut] + 1
        amount = jax.tree.map(lambda part: part[cut], self.surplus)

        def closed_up(time: Array) -> Array:
            return jnp.where(time > first, time - span, time)

        def retimed(time: Array) -> Array:
            turned = (time - self.enter[inner] - 1) % jnp.maximum(span - 2, 1)
            kept = closed_up(time) + jnp.where(closed_up(time) > anchor, span, 0)
            return jnp.where(moved, anchor + 2 + turned, kept)

        anchor = closed_up(self.enter[outer])
        enter, leave = retimed(self.enter), retimed(self.leave)
        # The stem runs from `inner` up to `cut`. Each of its arcs passes to its upper node.
        stem, is_top = moved & self.above(inner), node == inner
        uppers = jnp.where(stem & (node != cut), self.parent, len(node))
        source = node.at[uppers].set(node, mode="drop")
        gains = self.above(outer).astype(INT) - self.above(cut)
        share = jnp.where(stem, 1, gains).astype(amount.high.dtype)
        sign = jnp.where(is_top, 0, jnp.where(stem, -1, 1)).astype(share.dtype)
        surplus = jax.tree.map(lambda part: sign * part[source], self.surplus)
        return Forest(
            jnp.where(is_top, outer, jnp.where(stem, source, self.parent)),
            jnp.where(is_top, anchor + 1, jnp.where(stem, leave[source], enter)),
            jnp.where(is_top, anchor + span, jnp.where(stem, enter[source], leave)),
            surplus.plus(jax.tree.map(lambda part: share * part, amount)),
        )
