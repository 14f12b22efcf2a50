"""How firmly the observations hold a fitted cost in place."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgap._core.loops import is_traced
from jaxgap._core.numerics import divide
from jaxgap._core.status import Check, Status, raise_on_failure, status_of
from jaxgap._costs.base import AbstractLinearCost
from jaxgap._data.observation import AbstractObservation
from jaxgap._fit.coordinates import LinearCoordinates
from jaxgap._fit.descent_fit import DescentFit, prepare_descent
from jaxgap._fit.design import chance_slope
from jaxgap._fit.objective import Objective, Sample
from jaxgap._fit.task import Normalization, Task, run_task
from jaxgap._optimize.bfgs import BFGS
from jaxgap._optimize.descent import Minimization, descend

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
        every_metric_fits: True if the weights must be non-negative, and all such are within
            the tolerance.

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
    cost: AbstractLinearCost,
    observed: AbstractObservation,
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
        cost: A fitted linear model with at most 64 parameters.
        observed: The observations that it was fitted to.
        tolerance: How far the gap may rise, as a fraction of what `cost` saves on chance.
        normalization: What keeps the value it has at `cost`, as in `fit`.
        weights: As in `fit`.

    Raises:
        TypeError: For a model that is not linear, or under `jit`.
        SolveError: If `cost` does not beat chance, or the data are invalid.

    Examples:
        >>> x, y = np.random.default_rng(0).normal(size=(2, 30, 2))
        >>> cost = jg.DiagonalCost([2, 1])
        >>> report = jg.stability(cost, jg.Pairs(x, y[jg.predict(cost, x, y)]))
        >>> bool(report.lower[0] < 2 < report.upper[0]), report.flat.tolist()
        (True, [False])
    """
    task = Task.of(cost, observed, 0, weights, "exact", normalization)
    if not task.is_linear:
        raise TypeError(
            f"`cost` must be linear in its parameters, as {type(cost).__name__} is not."
        )
    if is_traced((cost, observed, tolerance)):
        raise TypeError("`stability` sizes its report by the data, so call it outside `jit`.")
    if (count := cost.parameters.size) > MOST_PARAMETERS:
        raise ValueError(f"`cost` has {count} parameters, and the limit is {MOST_PARAMETERS}.")
    if not 0 < tolerance < np.inf:
        raise ValueError(f"`tolerance` must be positive and finite, not {tolerance}.")
    return run_task(_stability, task, tolerance)


def _stability(task: Task, tolerance: float) -> Stability:
    stage, cost = prepare_descent(task, []), task.cost
    near = raise_on_failure(*_locate(raise_on_failure(stage, stage.obstacles)))
    level = near.slopes(np.asarray(near.centre))[0].item()
    slack = tolerance * float(near.saving)
    directions, curvatures, flat = _curvature(near, level, slack)
    lower, upper = raise_on_failure(*_ranges(near, np.array(level), np.array(slack)))
    every = cost.cone == "non_negative"
    if every:  # By convexity, every diagonal metric fits if those with a single weight do.
        savings = np.ravel(near.saving_slope) / float(near.saving)
        every = bool((near.slopes(np.eye(savings.size))[0] <= (level + slack) * savings).all())
    return Stability(
        parameters=cost.parameters,
        lower=lower,
        upper=upper,
        directions=jnp.asarray(directions @ np.asarray(near.jacobian).T).reshape(-1, *lower.shape),
        curvatures=jnp.asarray(curvatures) / near.saving,
        flat=jnp.asarray(flat),
        every_metric_fits=every,
        names=cost.parameter_names(),
    )


class _Neighbourhood(eqx.Module):
    """The fit's objective, with the normalising plane moved to pass through the given cost."""

    objective: Objective
    sample: Sample
    duals: Array
    # The cost's point; its saving on chance in the unit of the loss, and that saving's slope.
    centre: Array
    saving: Float[Array, ""]
    saving_slope: Array
    # The parameters' derivative in the point.
    jacobian: Float[Array, "p p"]

    @property
    def coordinates(self) -> LinearCoordinates:
        return self.objective.coordinates  # pyright: ignore[reportReturnType]

    def loss(self, point: Array, duals: Array) -> tuple[Array, Array]:
        return self.objective(point, self.sample, None, duals)

    def slopes(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The loss and its flattened gradient at each of these points."""
        points = points.reshape(-1, *self.centre.shape).astype(self.centre.dtype)
        values, gradients = zip(*(_slope(self, point) for point in points), strict=True)
        return np.array(values), np.reshape(gradients, (len(points), -1))


@eqx.filter_jit
def _slope(near: _Neighbourhood, point: Any) -> tuple[Array, Array]:
    return jax.value_and_grad(lambda at: near.loss(at, near.duals)[0])(point)


@eqx.filter_jit
def _locate(stage: DescentFit) -> tuple[_Neighbourhood, list[Check]]:
    coordinates: Any = stage.objective.coordinates
    values = coordinates.template.parameters
    values = (values + values.T) / 2 if coordinates.region.spectral else values
    jacobian = jax.jacfwd(coordinates.whitening)(values).reshape(values.size, -1)
    # Each row is scaled to the same size, since the parameters may have any units.
    sizes = jnp.abs(jacobian).max(axis=1)
    scaled = divide(jacobian, sizes[:, None]), divide(values.ravel(), sizes)
    centre = jnp.linalg.lstsq(*scaled)[0].reshape(values.shape)
    level = jnp.sum(coordinates.region.normal * centre)
    objective = eqx.tree_at(lambda o: o.coordinates.region.level, stage.objective, level)
    at_zero, slope = chance_slope(stage.task)
    slope = coordinates.whitening.pull(slope) / coordinates.unit
    saving = at_zero / coordinates.unit + jnp.sum(slope * centre)
    near = _Neighbourhood(objective, stage.sample, stage.duals, centre, saving, slope, jacobian)
    return near, [Check(~(saving > 0), Status.INVALID_INPUT, _NOT_FITTED)]


def _tangents(near: _Neighbourhood) -> np.ndarray:
    """Orthonormal rows that span the changes of a point which the data see and the plane allows."""
    region, identity = near.coordinates.region, np.eye(near.centre.size)
    _, sizes, vectors = np.linalg.svd(
        np.ravel(near.coordinates.design.spread)[:, None] * np.asarray(near.jacobian)
    )
    barred = [np.ravel(region.normal)[None], vectors[sizes <= 1e-5 * sizes[0]]]
    if region.spectral:
        transposed = identity.reshape(-1, *near.centre.shape).mT.reshape(identity.shape)
        barred.append(identity - transposed)
    # Rows of zeros give the decomposition a singular value for every direction.
    _, sizes, vectors = np.linalg.svd(np.vstack([*barred, 0 * identity]))
    return vectors[sizes < 1e-3]


def _curvature(
    near: _Neighbourhood, level: float, slack: float
) -> tuple[np.ndarray, np.ndarray, Any]:
    """The principal directions of a secant Hessian, their curvatures, and which are flat."""
    tangents, point = _tangents(near), np.ravel(near.centre)
    if len(tangents) == 0:
        return tangents, np.zeros(0), np.zeros(0, bool)
    size = np.linalg.norm(point) or 1.0

    def both_ways(directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return near.slopes(point + _RADIUS * size * np.stack([directions, -directions]))

    forward, backward = np.split(both_ways(tangents)[1], 2)
    secant = (forward - backward) @ tangents.T
    directions = np.linalg.eigh(secant + secant.T)[1].T @ tangents
    rises = both_ways(directions)[0].reshape(2, -1) - level
    order = np.argsort(rises.sum(axis=0))
    rises = rises[:, order]
    return size * directions[order], rises.sum(axis=0) / _RADIUS**2, (rises <= slack).any(axis=0)


@eqx.filter_jit
def _ranges(
    near: _Neighbourhood, level: Any, slack: Any
) -> tuple[tuple[Array, Array], list[Check]]:
    """The least and the greatest value of each parameter."""
    coordinates = near.coordinates

    def furthest(heading: Array) -> tuple[Array, Array]:
        def loss(point: Array, _data: None, _key: Any, duals: Array) -> tuple[Array, Array]:
            gap, duals = near.loss(point, duals)
            # By convexity, a step shrunk by this factor is within the tolerance.
            excess = jnp.maximum((gap - level) / slack, 1).astype(point.dtype)
            return -jnp.sum(heading * (point - near.centre).ravel()) / excess, duals

        problem = Minimization(loss, project=coordinates.region)
        run, checks = descend(problem, BFGS(1e-4), near.centre, near.duals, _MAX_STEPS)
        return jnp.where(run.runaway, jnp.inf, jnp.maximum(-run.value, 0)), status_of(checks)

    sizes = jnp.abs(near.jacobian).max(axis=1)
    headings = divide(near.jacobian, sizes[:, None])
    reaches, status = lax.map(furthest, jnp.vstack([-headings, headings]))
    stalled = Check(
        jnp.any((status != Status.OK) & (status != Status.UNBOUNDED)),
        Status.NOT_CONVERGED,
        _STALLED,
    )

    # The search cannot move what the whitening leaves out. Only a metric's sign holds that.
    design, values = coordinates.design, coordinates.template.parameters
    non_negative = coordinates.template.cone == "non_negative"
    unseen = design.spread == 0 if non_negative else design.unidentified
    reaches = jnp.where(unseen.ravel()[None], jnp.inf, reaches.reshape(2, -1) * sizes[None])
    below, above = reaches.reshape(2, *values.shape)
    signed = np.eye(len(values), dtype=bool) if coordinates.region.spectral else non_negative
    return (jnp.maximum(values - below, jnp.where(signed, 0, -jnp.inf)), values + above), [stalled]
