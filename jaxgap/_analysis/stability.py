"""How firmly the observations hold a fitted cost in place."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgap._core.inputs import is_traced
from jaxgap._core.numerics import divide
from jaxgap._core.status import Check, Status, raise_on_failure, status_of
from jaxgap._costs.costs import DiagonalCost, Metric
from jaxgap._data.observation import Observation, check_observation
from jaxgap._fit.chart import Linear, parameters_of
from jaxgap._fit.exact_fit import Objective, Sample, prepare
from jaxgap._fit.normalization import Frame, Normalization
from jaxgap._fit.result import parameter_names
from jaxgap._losses.transport_gap import as_weights
from jaxgap._optimize.bfgs import BFGS
from jaxgap._optimize.descent import Problem, descend

# Each end of each range is a minimisation of its own.
MOST_PARAMETERS = 64
_MAX_STEPS = 5000
# The exact gap is piecewise linear, so its curvature is measured over this fraction of the cost.
_RADIUS = 0.25

_NOT_FITTED = "Under `cost` the observed pairing is no cheaper than a random one. Fit it first."
_STALLED = "The search for a range did not converge. Raise `tolerance`, or use float64."


class Stability(eqx.Module):
    """What `stability` found. Print it for a summary.

    Attributes:
        parameters: The parameters of the cost that was examined.
        lower: The least value of each parameter, the others being free, that keeps the gap within
            the tolerance. It is infinite where nothing holds the parameter.
        upper: The greatest such value.
        directions: Changes of the parameters along a leading axis, from the least curved to the
            most. Each is as large as the cost itself, and keeps the normalisation.
        curvatures: The second difference of the relative gap along each direction.
        flat: True for a direction along which a quarter step stays within the tolerance.
        every_metric_fits: True if the cost is a `DiagonalCost` and no weights exceed the tolerance.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(30, 2))
        >>> report = jg.stability(jg.DiagonalCost([1, 1]), jg.Pairs(x, x))
        >>> report.flat.tolist(), report.every_metric_fits
        ([True], True)
    """

    parameters: Array
    lower: Array
    upper: Array
    directions: Float[Array, "k ..."]
    curvatures: Float[Array, " k"]
    flat: Bool[Array, " k"]
    every_metric_fits: bool
    names: tuple[str, ...] = eqx.field(static=True)

    def __repr__(self) -> str:
        count, flat = len(self.flat), int(self.flat.sum())
        lines = [f"The data pin down {count - flat} of {count} directions; {flat} stay flat."]
        if self.every_metric_fits:
            lines.append("Every diagonal metric fits these observations.")
        width = max(map(len, self.names))
        lines.append(f"  {'':<{width}} {'value':>11} {'lower':>11} {'upper':>11}")
        columns = (np.ravel(part) for part in (self.parameters, self.lower, self.upper))
        for name, *row in zip(self.names, *columns, strict=True):
            lines.append(f"  {name:<{width}} " + " ".join(f"{entry:>11.4g}" for entry in row))
        ranked = zip(self.directions, self.curvatures, self.flat, strict=True)
        for direction, curvature, is_flat in ranked:
            change = np.array2string(np.ravel(direction), precision=3, threshold=8)
            lines.append(f"  {'flat' if is_flat else 'held'}, curvature {curvature:.2g}: {change}")
        return "\n".join(lines)


def stability(
    cost: Linear,
    observed: Observation,
    tolerance: float = 1e-3,
    *,
    normalization: Normalization = "chance",
    weights: Any = None,
) -> Stability:
    """Which directions around a fitted cost the exact gap pins down, and which it leaves flat.

    Curvature of the gap is what makes a recovered cost stable (Peyré, Poon and Tron, 2026). The
    report describes the loss on these observations, and is no confidence region. Its size depends
    on the data, so call it outside `jit`.

    Args:
        cost: A fitted built-in model with at most 64 parameters.
        observed: The observations that it was fitted to.
        tolerance: How far the gap may rise, as a fraction of what `cost` saves on chance.
        normalization: What keeps the value it has at `cost`, as in `fit`.
        weights: As in `fit`.

    Examples:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 30, 2))
        >>> cost = jg.DiagonalCost([2, 1])
        >>> report = jg.stability(cost, jg.Pairs(x, y[jg.predict(cost, x, y)]))
        >>> bool(report.lower[0] < 2 < report.upper[0]), report.flat.tolist()
        (True, [False])
    """
    check_observation(observed)
    if not isinstance(cost, Linear):
        raise TypeError(f"`cost` must be a built-in cost model, not {type(cost).__name__}.")
    if is_traced((cost, observed, tolerance)):
        raise TypeError("`stability` sizes its report by the data, so call it outside `jit`.")
    if (count := parameters_of(cost).size) > MOST_PARAMETERS:
        raise ValueError(f"`cost` has {count} parameters, and the limit is {MOST_PARAMETERS}.")
    if not 0 < tolerance < np.inf:
        raise ValueError(f"`tolerance` must be positive and finite, not {tolerance}.")
    objective, sample, _, duals, checks = prepare(
        cost, observed, as_weights(weights, observed), normalization, None, None
    )
    raise_on_failure(None, checks)
    assert objective.frame is not None
    site, checks = _locate(objective.frame, sample, duals)
    raise_on_failure(None, checks)
    level = site.slopes(np.asarray(site.centre))[0].item()
    slack = tolerance * float(site.saving)
    directions, curvatures, flat = _curvature(site, level, slack)
    lower, upper = raise_on_failure(*_ranges(site, np.array(level), np.array(slack)))
    every = isinstance(cost, DiagonalCost)
    if every:  # By convexity, every diagonal metric fits if those with a single weight do.
        savings = np.asarray(site.frame.saving_slope) / float(site.frame.unit * site.saving)
        every = bool((site.slopes(np.eye(count))[0] <= (level + slack) * savings).all())
    return Stability(
        parameters=parameters_of(cost),
        lower=lower,
        upper=upper,
        directions=jnp.asarray(directions @ np.asarray(site.chart).T).reshape(-1, *lower.shape),
        curvatures=jnp.asarray(curvatures) / site.saving,
        flat=jnp.asarray(flat),
        every_metric_fits=every,
        names=parameter_names(cost, observed),
    )


class _Site(eqx.Module):
    """The fit's problem, with the normalising plane moved to pass through the given cost."""

    frame: Frame
    sample: Sample
    duals: Array
    # The cost's point, its saving on chance in the unit of the loss, and the chart as a matrix.
    centre: Array
    saving: Float[Array, ""]
    chart: Float[Array, "p p"]

    def loss(self, point: Array, duals: Array) -> tuple[Array, Array]:
        return Objective(self.frame, None, None)(point, self.sample, None, duals)

    def slopes(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The loss and its flattened gradient at each of these points."""
        points = points.reshape(-1, *self.centre.shape).astype(self.centre.dtype)
        values, gradients = zip(*(_slope(self, point) for point in points), strict=True)
        return np.array(values), np.reshape(gradients, (len(points), -1))


@eqx.filter_jit
def _slope(site: _Site, point: Any) -> tuple[Array, Array]:
    return jax.value_and_grad(lambda at: site.loss(at, site.duals)[0])(point)


@eqx.filter_jit
def _locate(frame: Frame, sample: Sample, duals: Array) -> tuple[_Site, list[Check]]:
    values = parameters_of(frame.template)
    values = (values + values.T) / 2 if frame.region.spectral else values
    chart = jax.jacfwd(frame.chart)(values).reshape(values.size, -1)
    # Each row is scaled to the same size, since the parameters may have any units.
    sizes = jnp.abs(chart).max(axis=1)
    scaled = divide(chart, sizes[:, None]), divide(values.ravel(), sizes)
    centre = jnp.linalg.lstsq(*scaled)[0].reshape(values.shape)
    frame = eqx.tree_at(lambda f: f.region.level, frame, jnp.sum(frame.region.normal * centre))
    saving = frame.saving(centre) / frame.unit
    site = _Site(frame, sample, duals, centre, saving, chart)
    return site, [Check(~(saving > 0), Status.INVALID_INPUT, _NOT_FITTED)]


def _tangents(site: _Site) -> np.ndarray:
    """Orthonormal rows that span the changes of a point which the data see and the plane allows."""
    region, identity = site.frame.region, np.eye(site.centre.size)
    _, sizes, vectors = np.linalg.svd(np.ravel(site.frame.spread)[:, None] * np.asarray(site.chart))
    barred = [np.ravel(region.normal)[None], vectors[sizes <= 1e-5 * sizes[0]]]
    if region.spectral:
        transposed = identity.reshape(-1, *site.centre.shape).mT.reshape(identity.shape)
        barred.append(identity - transposed)
    # Rows of zeros give the decomposition a singular value for every direction.
    _, sizes, vectors = np.linalg.svd(np.vstack([*barred, 0 * identity]))
    return vectors[sizes < 1e-3]


def _curvature(site: _Site, level: float, slack: float) -> tuple[np.ndarray, np.ndarray, Any]:
    """The principal directions of a secant Hessian, their curvatures, and which are flat."""
    tangents, point = _tangents(site), np.ravel(site.centre)
    if len(tangents) == 0:
        return tangents, np.zeros(0), np.zeros(0, bool)
    size = np.linalg.norm(point) or 1.0

    def both_ways(directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return site.slopes(point + _RADIUS * size * np.stack([directions, -directions]))

    forward, backward = np.split(both_ways(tangents)[1], 2)
    secant = (forward - backward) @ tangents.T
    directions = np.linalg.eigh(secant + secant.T)[1].T @ tangents
    rises = both_ways(directions)[0].reshape(2, -1) - level
    order = np.argsort(rises.sum(axis=0))
    rises = rises[:, order]
    return size * directions[order], rises.sum(axis=0) / _RADIUS**2, (rises <= slack).any(axis=0)


@eqx.filter_jit
def _ranges(site: _Site, level: Any, slack: Any) -> tuple[tuple[Array, Array], list[Check]]:
    """The least and the greatest value of each parameter."""
    frame = site.frame

    def furthest(heading: Array) -> tuple[Array, Array]:
        def loss(point: Array, _data: None, _key: Any, duals: Array) -> tuple[Array, Array]:
            gap, duals = site.loss(point, duals)
            # By convexity, a step shrunk by this factor is within the tolerance.
            excess = jnp.maximum((gap - level) / slack, 1).astype(point.dtype)
            return -jnp.sum(heading * (point - site.centre).ravel()) / excess, duals

        problem = Problem(loss, project=frame.region)
        run, checks = descend(problem, BFGS(1e-4), site.centre, site.duals, _MAX_STEPS)
        return jnp.where(run.runaway, jnp.inf, jnp.maximum(-run.value, 0)), status_of(checks)

    sizes = jnp.abs(site.chart).max(axis=1)
    headings = divide(site.chart, sizes[:, None])
    reaches, status = lax.map(furthest, jnp.vstack([-headings, headings]))
    stalled = Check(
        jnp.any((status != Status.OK) & (status != Status.UNBOUNDED)),
        Status.NOT_CONVERGED,
        _STALLED,
    )

    # The search cannot move what the chart leaves out. Only a metric's sign holds those parameters.
    cost, values = frame.template, parameters_of(frame.template)
    unseen = frame.spread == 0 if isinstance(cost, DiagonalCost) else frame.unidentified
    reaches = jnp.where(unseen.ravel()[None], jnp.inf, reaches.reshape(2, -1) * sizes[None])
    below, above = reaches.reshape(2, *values.shape)
    signed = np.eye(len(values), dtype=bool) if frame.region.spectral else isinstance(cost, Metric)
    return (jnp.maximum(values - below, jnp.where(signed, 0, -jnp.inf)), values + above), [stalled]
