"""Separation: parameters that can run to infinity while the loss goes on falling.

That takes a direction which lowers the logits of some empty cells, raises none, and leaves the
observed cells alone (Albert and Anderson, 1984; Correia, Guimaraes and Zylkin, 2019). The cells
of a far outlier look the same to within rounding, so the other cells must also be blind to it.

In a table such cells are dropped, as ppmlhdfe does. The other cells then fix some parameters, and
say nothing of the rest.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxgap._core.batching import map_problems
from jaxgap._core.trees import replace
from jaxgap._fit.features import AbstractFeatures
from jaxgap._fit.gram import Gram, gram_of
from jaxgap._fit.likelihood import AbstractLikelihood, Cells
from jaxgap._optimize.proximal import ProximalTerm, Vector

# On a decaying exponential a Newton step lowers the logit by 1, less where rounding damps it.
_DEEPEST = 0.1
# How far a direction may at first move the other cells, for each unit that it lowers the deepest.
FIRST_TOLERANCE = 1e-3
# A part of a step that is under this share of the largest is no part of its direction.
_NEGLIGIBLE = 1e-3
# A drained cell is dropped at once if the step lowers it by this share of the deepest's fall.
_SURELY = 0.02


class Kept(NamedTuple):
    """What separation has left."""

    cells: Bool[Array, "g *cells"]
    # The parameters that have no estimate.
    lost: Bool[Array, " p"]
    # It holds just enough of those still.
    term: ProximalTerm


def drained_cells(
    likelihood: AbstractLikelihood,
    term: ProximalTerm,
    step: Vector,
    change: Cells,
    tolerance: Array,
) -> Bool[Array, "g *cells"]:
    """The cells that this step lowers, if it is such a direction and nothing would stop it."""
    layout, cells = likelihood.layout, likelihood.cells
    change = jnp.where(cells & jnp.isfinite(change), change, -jnp.inf)
    live = change > -jnp.inf
    change = jnp.where(live, jax.vmap(type(layout).below_best)(layout, change), 0)
    tie = tolerance * jnp.minimum(-change.min(), 1)
    harmless = jnp.where(likelihood.seen > 0, jnp.abs(change), change).max() <= tie
    held = (
        (term.l1 > 0) | (term.ridge > 0) | jnp.isfinite(jnp.where(step > 0, term.upper, term.lower))
    )
    unchecked = jnp.abs(jnp.where(held, step, 0)).max() <= _NEGLIGIBLE * jnp.abs(step).max()
    return harmless & unchecked & (change.min() < -_DEEPEST) & (change < -2 * tie)


def surely_drained(drained: Bool[Array, "g *cells"], change: Cells) -> Bool[Array, "g *cells"]:
    """A cell that a step barely moves may only seem separated. If it is, a later step shows it."""
    deepest = jnp.where(drained, change, jnp.inf).min()
    return drained & (change <= jnp.maximum(_SURELY * deepest, deepest))


def fillable(likelihood: AbstractLikelihood, cells: Array) -> Bool[Array, "g *cells"]:
    layout = likelihood.layout
    return map_problems(type(layout).fillable, (layout, cells, likelihood.seen), 1)


def gram_on(features: AbstractFeatures, cells: Bool[Array, "g *cells"]) -> Gram:
    return gram_of(replace(features.as_given(), cells=cells))[0]


def kept_by(gram: Gram, cells: Array, term: ProximalTerm, point: Vector, among: Array) -> Kept:
    """Give up on those of the chosen parameters that the `gram` of these cells leaves open."""
    held = gram.redundant(among)
    lower, upper = (jnp.where(held, point, end) for end in (term.lower, term.upper))
    return Kept(cells, gram.unidentified(among), replace(term, lower=lower, upper=upper))
