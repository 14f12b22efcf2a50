"""What observed decisions say of a linear model before any fit: its units, and how to perturb it.

No sums are known to be kept here, so each feature is measured by how far the observed decisions
differ in it from random ones.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgap._core.numerics import contract, divide, reciprocal
from jaxgap._core.status import Check, Status
from jaxgap._fit.coordinates import LinearCoordinates
from jaxgap._fit.design import Design
from jaxgap._fit.gram import Gram
from jaxgap._fit.task import Task
from jaxgap._fit.whitening import Whitening, inverse_root
from jaxgap._optimize.constraints import Region, check_bounds

# A difference under this many roundings of its terms is none.
_ROUNDINGS = 4
# Random decisions may miss a direction that matters, so none is left out of the search.
_RIDGE = 1e-3
# Where costs must not be negative, they start at this many times their noise.
_CLEAR_OF_NOISE = 3.0

_BLIND = (
    "The data cannot see any parameter: no other decision that was tried differs from the observed "
    "one in the total of any feature. Give features that vary among the choices."
)


class DecisionDesign(NamedTuple):
    coordinates: LinearCoordinates
    start: Float[Array, " p"]
    # A first guess at how large each cell's cost is, with a mean of one.
    sizes: Float[Array, "g *cells"]
    checks: list[Check]


def design_for_decisions(task: Task, rivals: Float[Array, "g k *cells"]) -> DecisionDesign:
    """For a pooled task, from random decisions for each observation."""
    cost, observed, weights = task.cost, task.observed, jnp.asarray(task.weights)
    seen, slopes = jax.vmap(lambda one: (one.amounts(), one.slopes(cost)))(observed)
    slopes = slopes.reshape(*slopes.shape[:2], -1).astype(weights.dtype)
    # In these units no square overflows.
    typical = divide(jnp.abs(slopes).sum((0, 2)), (slopes != 0).sum((0, 2), weights.dtype))
    slopes = slopes * reciprocal(typical)[None, :, None]
    changes = (rivals - seen[:, None]).reshape(*rivals.shape[:2], -1).astype(weights.dtype)
    differences = contract("gkc,gpc->gkp", changes, slopes)
    rounding = jnp.finfo(weights.dtype).eps * contract("gkc,gpc->gkp", abs(changes), abs(slopes))
    differences = jnp.where(jnp.abs(differences) > _ROUNDINGS * rounding, differences, 0)
    shares = divide(weights, jnp.sum(weights[:, None, None] * changes**2))
    gram = Gram(contract("g,gkp,gkq->pq", shares, differences, differences))
    spread, is_still = jnp.sqrt(jnp.diagonal(gram.matrix)), gram.additive()
    root = inverse_root(gram.matrix + jnp.diag(is_still.astype(spread.dtype)), _RIDGE)
    # Bounds survive only a rescaling.
    is_free = task.bounds is None and cost.cone == "free"
    scale = reciprocal(typical * jnp.where(is_still, 1, spread))
    whitening, (lower, upper) = Whitening(scale, root if is_free else None), task.limits()
    low, high = (end / jnp.where(scale > 0, scale, 1) for end in (lower, upper))
    zeros = jnp.zeros_like(scale)
    region = Region(low, high, zeros, zeros[0])
    design = Design(whitening, spread * typical, gram.unidentified(), gram, zeros[0], zeros)
    coordinates = LinearCoordinates(
        zeros[0] + 1, cost, design, whitening, region, jnp.array(True), lower, upper
    )
    checks = [check_bounds(lower, upper), Check(is_still.all(), Status.NOT_IDENTIFIED, _BLIND)]
    if not observed.option("oracle").needs_non_negative():
        return DecisionDesign(coordinates, region(zeros), jnp.ones_like(seen), checks)
    sizes = jnp.abs(slopes).sum(1).reshape(seen.shape)
    guess = divide(_CLEAR_OF_NOISE * jnp.sign(slopes.sum((0, 2))), typical * sizes.mean())
    start = region(whitening.point_of(guess))
    return DecisionDesign(coordinates, start, divide(sizes, sizes.mean()), checks)
