"""Separation: parameters that can run to infinity while the loss goes on falling.

That takes a direction which lowers the logits of some empty cells, raises none, and leaves the
observed cells alone (Albert and Anderson, 1984; Correia, Guimaraes and Zylkin, 2019). The cells
of a far outlier look the same to within rounding, so the other cells must also be blind to it.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxgap._core.trees import replace
from jaxgap._fit.features import AbstractFeatures
from jaxgap._fit.gram import gram_of
from jaxgap._fit.likelihood import AbstractLikelihood, Cells
from jaxgap._optimize.proximal import ProximalTerm, Vector

# On a decaying exponential a Newton step lowers the logit by 1, less where rounding damps it.
_DEEPEST = 0.1
# How far a direction may at first move the other cells, for each unit that it lowers the deepest.
FIRST_TOLERANCE = 1e-3
# A part of a step that is under this share of the largest is no part of its direction.
_NEGLIGIBLE = 1e-3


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


@eqx.filter_jit
def hidden_without(
    features: AbstractFeatures, drained: Bool[Array, "g *cells"], among: Bool[Array, " p"]
) -> Bool[Array, " p"]:
    """Those of the chosen parameters that only the drained cells can see."""
    gram, _ = gram_of(replace(features.as_given(), cells=features.cells & ~drained))
    return gram.unidentified(among)
