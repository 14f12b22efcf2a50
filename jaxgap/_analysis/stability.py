"""How firmly the observations hold a fitted cost in place."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgap._learning.bfgs import BFGS
from jaxgap._learning.chart import Linear, parameters_of
from jaxgap._learning.descent import Problem, descend
from jaxgap._learning.exact_fit import Objective, Sample, prepare
from jaxgap._learning.normalization import Frame, Normalization, no_better_than_chance
from jaxgap._learning.result import parameter_names
from jaxgap._losses.transport_gap import as_weights
from jaxgap._status import Check, Status, raise_on_failure, status_of
from jaxgap._transport.costs import DiagonalCost, Metric
from jaxgap._transport.observation import Observation, check_observation
from jaxgap._trees import is_traced

# Each end of each range is a minimisation of its own.
MOST_PARAMETERS = 64
_MAX_STEPS = 5000
# The exact gap is piecewise linear, so its curvature is measured over this fraction of the cost.
_RADIUS = 0.25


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
    objective, centre, chart, saving = _centre_on_cost(objective)
    frame = objective.frame

    def slopes_at(points: np.ndarray) -> list[np.ndarray]:
        points = points.reshape(-1, *centre.shape).astype(centre.dtype)
        found = [_probe(objective, sample, duals, point) for point in points]
        return [np.reshape(part, (len(points), -1)) for part in zip(*found, strict=True)]

    [[level]], _ = slopes_at(centre)
    slack = tolerance * saving
    directions, curvatures, flat = _curvature(slopes_at, centre, _tangents(frame, chart), slack)
    ends, stops = _extremes(objective, sample, duals, centre, chart, level, np.asarray(slack))
    raise_on_failure(None, stops)

    values = np.asarray(parameters_of(frame.template))
    # The search cannot move what the chart leaves out. Only a metric's sign holds those parameters.
    unseen = frame.spread == 0 if isinstance(cost, DiagonalCost) else frame.unidentified
    below, above = np.where(np.ravel(unseen), np.inf, ends).reshape(2, *values.shape)
    signed = np.ones(values.shape, bool) if values.ndim == 1 else np.eye(*values.shape, dtype=bool)
    floor = np.where(signed & isinstance(cost, Metric), 0, -np.inf)
    every = isinstance(cost, DiagonalCost)
    if every:  # By convexity, every diagonal metric fits if those with a single weight do.
        allowances = (level + slack) / saving * np.asarray(frame.saving_slope / frame.unit)
        every = (slopes_at(np.eye(count))[0][:, 0] <= allowances).all()
    return Stability(
        *jax.device_put((values, np.maximum(values - below, floor), values + above)),
        *jax.device_put(((directions @ chart.T).reshape(-1, *values.shape), curvatures / saving)),
        jax.device_put(flat),
        bool(every),
        parameter_names(cost, observed),
    )


def _centre_on_cost(objective: Objective) -> tuple[Objective, np.ndarray, np.ndarray, np.ndarray]:
    """Move the plane to the given cost. Also its point, the chart's matrix, and its saving."""
    frame = objective.frame
    values = np.asarray(parameters_of(frame.template))
    basis = np.eye(values.size, dtype=values.dtype).reshape(-1, *values.shape)
    chart = (
        np.asarray(eqx.filter_jit(eqx.filter_vmap(frame.chart))(basis)).reshape(values.size, -1).T
    )
    if frame.region.spectral:
        values = (values + values.T) / 2
    spread = np.ravel(frame.spread).astype(float)
    centre = np.linalg.lstsq(spread[:, None] * chart, spread * values.ravel(), rcond=1e-6)[0]
    centre = centre.reshape(values.shape).astype(values.dtype)
    saving = np.asarray(frame.saving(centre) / frame.unit)
    raise_on_failure(None, [no_better_than_chance(frame.template, ~(saving > 0))])
    level = jnp.asarray(np.vdot(frame.region.normal, centre))
    return eqx.tree_at(lambda o: o.frame.region.level, objective, level), centre, chart, saving


def _tangents(frame: Frame, chart: np.ndarray) -> np.ndarray:
    """Orthonormal rows that span the changes of a point which the data see and the plane allows."""
    identity, normal = np.eye(len(chart)), np.ravel(frame.region.normal)
    barred = [normal[None]]
    if frame.region.spectral:
        size = len(frame.spread)
        barred.append(identity - identity.reshape(-1, size, size).mT.reshape(identity.shape))
    _, sizes, vectors = np.linalg.svd(np.ravel(frame.spread).astype(float)[:, None] * chart)
    barred.append(vectors[sizes <= 1e-5 * sizes[0]])
    _, sizes, vectors = np.linalg.svd(np.vstack([*barred, 0 * identity]))
    return vectors[sizes < 1e-3]


def _curvature(
    slopes_at: Any, centre: np.ndarray, tangents: np.ndarray, slack: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The principal directions of a secant Hessian, their curvatures, and which are flat."""
    if len(tangents) == 0:
        return tangents, np.zeros(0), np.zeros(0, bool)
    point, size = centre.ravel(), np.linalg.norm(centre) or 1.0

    def both_ways(directions: np.ndarray) -> list[np.ndarray]:
        found = slopes_at(point + _RADIUS * size * np.stack([directions, -directions]))
        return [part.reshape(2, len(directions), -1) for part in found]

    _, gradients = both_ways(tangents)
    secant = (gradients[0] - gradients[1]) @ tangents.T
    directions = np.linalg.eigh(secant + secant.T)[1].T @ tangents
    rises = both_ways(directions)[0][:, :, 0] - slopes_at(point)[0][0]
    order = np.argsort(rises.sum(axis=0))
    rises = rises[:, order]
    return size * directions[order], rises.sum(axis=0) / _RADIUS**2, (rises <= slack).any(axis=0)


@eqx.filter_jit
def _probe(objective: Objective, sample: Sample, duals: Array, point: Array) -> tuple[Array, ...]:
    return jax.value_and_grad(lambda at: objective(at, sample, None, duals)[0])(point)


@eqx.filter_jit
def _extremes(
    objective: Objective,
    sample: Sample,
    duals: Array,
    centre: Array,
    chart: Array,
    level: Array,
    slack: Array,
) -> tuple[Float[Array, "2 p"], list[Check]]:
    """How far each parameter can fall, and how far it can rise."""

    def furthest(heading: Array) -> tuple[Array, Array]:
        def loss(point: Array, sample: Sample, key: Any, duals: Array) -> tuple[Array, Array]:
            gap, duals = objective(point, sample, key, duals)
            # By convexity, a step shrunk by this factor is within the tolerance.
            excess = jnp.maximum((gap - level) / slack, 1)
            return -jnp.sum(heading * (point - centre).ravel()) / excess, duals

        problem = Problem(loss, sample, objective.frame.region)
        run, checks = descend(problem, BFGS(1e-4), centre, duals, _MAX_STEPS)
        return jnp.where(run.runaway, jnp.inf, jnp.maximum(-run.value, 0)), status_of(checks)

    lengths = jnp.abs(chart).max(axis=1)
    headings = chart / jnp.where(lengths > 0, lengths, 1)[:, None]
    reaches, status = lax.map(furthest, jnp.vstack([-headings, headings]))
    stalled = (status != Status.OK) & (status != Status.UNBOUNDED)
    message = "The search for a range did not converge. Raise `tolerance`, or use float64."
    return reaches.reshape(2, -1) * lengths, [Check(stalled.any(), Status.NOT_CONVERGED, message)]
