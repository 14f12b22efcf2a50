"""Coordinates for a cost that is linear in its parameters, in which the data's units are gone.

Along each coordinate the cost varies about as much, and independently of the others, once
u(x) + v(y) is removed. A direction in which it does not vary at all is left at zero.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from jaxgap._core.batching import map_problems
from jaxgap._core.numerics import divide, log_mass, product
from jaxgap._costs.costs import BilinearCost, DiagonalCost, LinearCost, Quadratic
from jaxgap._data.observation import Observation, chance_plan
from jaxgap._fit.collinearity import Spread, spectrum, unidentified
from jaxgap._solvers.transport.additive import remove_margins

Linear = Quadratic | LinearCost

# A larger group of pairs is sampled to measure its features.
_MOST_ROWS = 1024
# A wider diagonal cost is not searched for collinear coordinates.
_MOST_CORRELATED = 512
# Whitening points fully would magnify their noisiest directions, and the fit would lean on those.
# A coordinate that is seldom far from its mean is trusted least.
_SHRINKAGE = 0.02


def parameters_of(cost: Linear) -> Array:
    """The one array that a fit changes."""
    if isinstance(cost, DiagonalCost):
        return cost.weights
    return cost.theta if isinstance(cost, LinearCost) else cost.matrix


def with_parameters(cost: Linear, values: Array) -> Any:
    return eqx.tree_at(parameters_of, cost, values)


def pool(measure: Callable, observed: Observation, shares: Float[Array, " g"]) -> Any:
    """The weighted mean of `measure(one)` over a leading axis. It has no derivative."""

    def mean(each: Array) -> Array:
        return jnp.sum(jnp.expand_dims(shares, range(1, each.ndim)) * each, axis=0)

    return jax.tree.map(mean, map_problems(measure, (observed,), 1))


class Chart(eqx.Module):
    """The parameters at a point are `scale * (left @ point @ right.T)`; None is the identity."""

    scale: Array
    left: Array | None = None
    right: Array | None = None

    def __call__(self, point: Array) -> Array:
        point = point if self.left is None else product(self.left, point)
        return self.scale * (point if self.right is None else product(point, self.right.T))

    def pull(self, gradient: Array) -> Array:
        """A gradient in the parameters, as one in the coordinates."""
        transposed = (None if side is None else side.T for side in (self.left, self.right))
        return Chart(jnp.ones_like(self.scale), *transposed)(self.scale * gradient)

    def stretched(self, factor: Array) -> "Chart":
        return Chart(self.scale * factor, self.left, self.right)


class Survey(eqx.Module):
    """What the data say of a linear model before any solve."""

    chart: Chart
    # How much the cost varies with each parameter: zero for one that the data cannot see.
    spread: Array
    unidentified: Bool[Array, "..."]
    # How much of a fixed base the features cannot cancel, and the parameters that cancel the rest.
    base_left: Float[Array, ""]
    cancelling: Array

    @property
    def anchored(self) -> Bool[Array, ""]:
        """Whether a fixed base sets the scale."""
        return self.base_left > 0


class _Moments(NamedTuple):
    """Of a centred cloud. For a very wide diagonal cost, `covariance` holds only the diagonal."""

    mean_size: Array
    covariance: Array


def survey(cost: Linear, observed: Observation, shares: Float[Array, " g"], boxed: bool) -> Survey:
    """Measure a batch with one leading axis. A `boxed` chart only rescales, as bounds need."""
    values = parameters_of(cost)

    def pooled(measure: Callable) -> Any:
        return pool(Partial(measure, cost), observed, shares)

    if isinstance(cost, LinearCost):
        return _survey_features(*pooled(_feature_moments), boxed=boxed)
    moments = pooled(_point_moments)
    if isinstance(cost, DiagonalCost):
        found = _survey_diagonal(*moments)
    else:
        measure = _survey_bilinear if isinstance(cost, BilinearCost) else _survey_metric
        found = measure(*moments, boxed=boxed)
    return Survey(*found, jnp.zeros((), values.dtype), jnp.zeros_like(values))


def _point_moments(cost: Quadratic, observed: Observation) -> tuple[_Moments, ...]:
    observed.thinned(1).costs(cost)  # Raises if the model does not suit the data.
    clouds = observed.clouds(cost)
    assert clouds is not None

    def moments(points: Array, mass: Array) -> _Moments:
        weighed = points * divide(mass, mass.sum())[:, None]
        diagonal = isinstance(cost, DiagonalCost) and points.shape[1] > _MOST_CORRELATED
        second = jnp.sum(weighed * points, axis=0) if diagonal else product(weighed.T, points)
        return _Moments(jnp.abs(weighed).sum(axis=0), second)

    return tuple(map(moments, clouds, observed.margins()))


def _survey_diagonal(x: _Moments, y: _Moments) -> tuple[Chart, Array, Array]:
    if x.covariance.ndim == 1:
        spread = jnp.sqrt(x.covariance) * jnp.sqrt(y.covariance)
        return Chart(_inverse(spread)), spread, spread == 0
    spread = _sizes(x.covariance) * _sizes(y.covariance)
    gram = _correlation(x.covariance) * _correlation(y.covariance)
    return Chart(_inverse(spread)), spread, unidentified(Spread(gram))


def _survey_bilinear(x: _Moments, y: _Moments, boxed: bool) -> tuple[Chart, Array, Array]:
    spread = jnp.outer(_sizes(x.covariance), _sizes(y.covariance))
    sides = (
        _whitener(
            side.covariance, _SHRINKAGE * divide(_sizes(side.covariance), side.mean_size) ** 2
        )
        for side in (x, y)
    )
    of_x, of_y = (unidentified(Spread(side.covariance)) for side in (x, y))
    return Chart(_inverse(spread), *(() if boxed else sides)), spread, of_x[:, None] | of_y[None]


def _survey_metric(x: _Moments, y: _Moments, boxed: bool) -> tuple[Chart, Array, Array]:
    sizes_x, sizes_y = _sizes(x.covariance), _sizes(y.covariance)
    spread = (jnp.outer(sizes_x, sizes_y) + jnp.outer(sizes_y, sizes_x)) / 2
    # One change of basis for both sides keeps a metric a metric.
    ratios = divide(sizes_x, sizes_y)
    balance = jnp.exp(divide(log_mass(ratios).sum(), (ratios > 0).sum().astype(ratios.dtype)))
    both = (x.covariance + balance**2 * y.covariance) / 2
    dependent, side = unidentified(Spread(both)), _whitener(both)
    whitened = Chart(balance * _inverse(jnp.outer(_sizes(both), _sizes(both))), side, side)
    left_open = (spread == 0) | dependent[:, None] | dependent[None]
    return Chart(_inverse(spread.max())) if boxed else whitened, spread, left_open


def _feature_moments(cost: LinearCost, observed: Observation) -> tuple[Array, Array]:
    """The Gram matrix of the features and the base less u(x) + v(y), and their raw mean squares."""
    observed = observed.thinned(_MOST_ROWS)

    def costs(theta: Array) -> tuple[Array, Array]:
        table = observed.costs(with_parameters(cost, theta))
        return table, table

    features, base = jax.jacfwd(costs, has_aux=True)(jnp.zeros_like(cost.theta))
    table = jnp.concatenate([features, base[:, :, None]], axis=2)
    table = jnp.where(observed.open_cells()[:, :, None], table, 0)
    plan = chance_plan(observed).astype(table.dtype)
    rest = (remove_margins(table, plan) * jnp.sqrt(plan)[:, :, None]).reshape(plan.size, -1)
    return product(rest.T, rest), jnp.sum(plan[:, :, None] * table**2, axis=(0, 1))


def _survey_features(gram: Array, raw_squares: Array, boxed: bool) -> Survey:
    eps = jnp.finfo(gram.dtype).eps
    real = jnp.diag(gram) > (8 * eps) ** 2 * raw_squares
    gram = jnp.where(real[:, None] & real[None], gram, 0)
    spread, side = _sizes(gram)[:-1], _whitener(gram[:-1, :-1])
    whitened = Chart(_inverse(spread), side)
    base, cancelled = gram[-1, -1], whitened.pull(gram[:-1, -1])
    left = base - jnp.sum(cancelled**2)
    left = jnp.sqrt(jnp.where(left > 256 * eps * base, left, 0))
    chart = Chart(whitened.scale) if boxed else whitened
    return Survey(chart, spread, unidentified(Spread(gram[:-1, :-1])), left, -whitened(cancelled))


def _sizes(covariance: Array) -> Array:
    return jnp.sqrt(jnp.diag(covariance))


def _correlation(covariance: Array) -> Array:
    scale = _inverse(_sizes(covariance))
    return covariance * scale[:, None] * scale[None]


def _whitener(covariance: Array, shrinkage: Array | float = 0.0) -> Array:
    """The inverse square root of the correlation matrix, and zero on its null space."""
    ridge = jnp.diag(jnp.broadcast_to(shrinkage, covariance.shape[:1]))
    values, vectors = spectrum(_correlation(covariance) + ridge)
    return product(vectors * _inverse(jnp.sqrt(values))[None], vectors.T)


def _inverse(values: Array) -> Array:
    return divide(jnp.ones_like(values), values)
