"""Which parameters the data cannot tell apart."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgap._core.numerics import divide, power_of_two
from jaxgap._core.status import Check, Status
from jaxgap._costs.costs import MahalanobisCost, Quadratic
from jaxgap._data.observation import Observation
from jaxgap._fit.chart import Linear, Survey, parameters_of
from jaxgap._fit.collinearity import Spread, additive, collinear, unidentified
from jaxgap._fit.design import cost_features, from_vector
from jaxgap._fit.features import Cells, Features, Products

# Data rarely hold more than six digits, even in float64.
_RESOLUTION = 1e-6
# Beyond this, the Gram matrix would cost more than an exact fit.
_MOST_SURVEYED = 2048

_ADDITIVE = (
    "Not identified: {culprits}. On the allowed cells such a feature is a term of the origin plus "
    "a term of the destination (to six digits), which the margins absorb. Drop it, or fix it."
)
_COLLINEAR = (
    "Not identified: {culprits}. Once terms of the origin alone and of the destination alone are "
    "removed, these features are collinear at this precision. Drop or fix one, or add a `ridge`. "
    "If far outliers or clusters make them so, use float64."
)


def in_units(features: Features, epsilon: Array) -> tuple[Features, Array]:
    """The logits' features, each of a size near 1 so that its square cannot overflow."""
    units = 1 / power_of_two(features.peaks() / epsilon)
    return features.scaled(-units / epsilon), units


def centred(features: Features) -> Features:
    """The features less their best u_i + v_j, with every cell weighing the same."""
    # A second pass takes out the rounding error of the first, which grows with the part removed.
    # Products are of centred points, and have no large part to lose.
    passes, even = 1 if isinstance(features, Products) else 2, _even_weights(features)
    return lax.fori_loop(0, passes, lambda _, rest: rest.without_margins(even, 1e-4), features)


def spread_of(features: Features) -> Spread:
    even = _even_weights(features)
    gram = features.gram(even)
    return Spread(gram, features.rounding(even) + jnp.full(len(gram), _RESOLUTION**2, gram.dtype))


def _even_weights(features: Features) -> Cells:
    cells = features.cells.astype(jax.eval_shape(features.peaks).dtype)
    return divide(cells, cells.sum())


def check_identified(
    spread: Spread, among: Bool[Array, " p"], names: tuple[str, ...]
) -> list[Check]:
    """Fail, naming them, if the data leave any of the chosen parameters open."""
    faults = {_ADDITIVE: among & additive(spread), _COLLINEAR: collinear(spread, among)}
    return [
        Check(culprits.any(), Status.NOT_IDENTIFIED, message, labels=names, culprits=culprits)
        for message, culprits in faults.items()
    ]


def within_allowed(
    seen: Survey, cost: Linear, observed: Observation, shares: Float[Array, " g"]
) -> Survey:
    """Add what `allowed` hides to an exact fit's survey, which looked only at the points.

    If matches are allowed only within a sex, say, then that coordinate can have no weight.
    """
    size = parameters_of(cost).size
    if observed.allowed is None or not isinstance(cost, Quadratic) or size > _MOST_SURVEYED:
        return seen
    cells = jax.vmap(lambda one: one.open_cells())(observed) & (shares > 0)[:, None, None]
    features, _ = in_units(cost_features(cost, observed, cells), jnp.ones((), shares.dtype))
    spread = spread_of(centred(features))
    hidden, left_open = (
        parameters_of(from_vector(cost, marks))
        for marks in (additive(spread), unidentified(spread))
    )
    if isinstance(cost, MahalanobisCost):
        # Only a whole row and column can go without the matrix ceasing to be a metric.
        hidden = hidden.all(axis=0, keepdims=True) | hidden.all(axis=1, keepdims=True)
    sizes, scale = jnp.where(hidden, 0, seen.spread), seen.chart.scale
    # Under bounds on its eigenvalues, a metric has one scale for all its entries.
    scale = jnp.where(hidden, 0, scale) if scale.ndim else scale
    return eqx.tree_at(
        lambda seen: (seen.chart.scale, seen.spread, seen.unidentified),
        seen,
        (scale, sizes, seen.unidentified | left_open),
    )
