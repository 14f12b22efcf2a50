"""Fit a linear cost with `epsilon > 0`, by Newton's method, at one or many penalty strengths."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from jaxgap._core.status import Check, Status, nan_unless_ok
from jaxgap._costs.costs import BilinearCost, MahalanobisCost, Metric
from jaxgap._fit.chart import Linear, parameters_of
from jaxgap._fit.collinearity import unidentified
from jaxgap._fit.design import from_vector, gaussian_estimate, to_vector, vector_names
from jaxgap._fit.identification import check_identified
from jaxgap._fit.likelihood import Model, build_model
from jaxgap._fit.newton import Newton, NewtonLoss, Search, begin_search
from jaxgap._fit.normalization import Normalization, fixed_combination
from jaxgap._fit.quadratic import Restraints, Vector
from jaxgap._fit.result import Fit, parameter_names
from jaxgap._fit.task import Penalties, Task, check_strengths, count_cells, line_up
from jaxgap._fit.variance import estimate_errors, sampling_is_known
from jaxgap._losses.transport_gap import pooled_status
from jaxgap._optimize.constraints import as_bounds, check_bounds
from jaxgap._optimize.descent import Descent, Problem, descend

# Newton's method needs tens of steps at the worst.
_MOST_STEPS = 100
# Up to here steps are cheap, and a search from zero best shows which parameter runs away.
_FEW_CELLS = 2**15

_SEPARATED = (
    "The estimate for {culprits} runs to infinity, because the data are separated: some cost "
    "explains empty cells, or the whole matching, perfectly. Forbid those cells with `allowed`, "
    "add a `ridge`, or fit the exact gap (epsilon=0) if the matching has no noise."
)
_UNFINISHED = (
    "The fit had not converged after {steps} steps, at a moment residual of {residual:.2g}. Unless "
    "`max_steps` cut it short, the data are all but separated or the features all but collinear: "
    "add a `ridge`, or use float64."
)


class _Setting(NamedTuple):
    """All of a fit that the penalties leave alone. The vectors are in the model's units."""

    task: Task
    model: Model
    start: Vector
    origin: Vector
    origin_logits: Array
    lower: Vector
    upper: Vector


def smooth_fit(
    task: Task, penalties: Penalties, max_steps: int, progress: bool
) -> tuple[Fit, list[Check]]:
    """The fit at one strength of the penalties. Never raises on values."""
    setting, objective, search, checks = _prepare(task, penalties)
    steps = min(max_steps, _MOST_STEPS)
    run, _ = descend(Problem(objective), Newton(), search.point, search, steps, progress)
    return _conclude(setting, objective, run, checks, not jax.tree.leaves(penalties))


@eqx.filter_jit
def smooth_path(task: Task, penalties: Penalties) -> tuple[Fit, list[Check]]:
    """One fit for each entry of the penalties' leading axis, each started from the one before."""
    setting, obstacles = _set_up(task, penalised=True)
    cold = begin_search(setting.model, setting.start)

    def fit_next(last: Search, penalties: Penalties) -> tuple[Search, tuple[Fit, list[Check]]]:
        objective, checks = _penalise(setting, penalties)
        search = last.restarted(hopeless=pooled_status(obstacles + checks) != Status.OK)
        run, _ = descend(Problem(objective), Newton(), search.point, search, _MOST_STEPS)
        found, checks = _conclude(setting, objective, run, checks, False, obstacles)
        # Only the parameters differ from fit to fit, and a failed fit is no place to start from.
        found = eqx.tree_at(lambda fit: fit.cost, found, parameters_of(found.cost))
        following = lax.cond(found.status == Status.OK, lambda: run.state, lambda: cold)
        return following, (found, checks)

    _, (found, checks) = lax.scan(fit_next, cold, penalties)
    cost = eqx.tree_at(parameters_of, setting.task.cost, found.cost)
    return eqx.tree_at(lambda fit: fit.cost, found, cost), obstacles + checks


@eqx.filter_jit
def _prepare(task: Task, penalties: Penalties) -> tuple[_Setting, NewtonLoss, Search, list[Check]]:
    setting, obstacles = _set_up(task, penalised=bool(jax.tree.leaves(penalties)))
    objective, checks = _penalise(setting, penalties)
    hopeless = pooled_status(obstacles + checks) != Status.OK
    search = begin_search(setting.model, setting.start).restarted(hopeless)
    return setting, objective, search, obstacles + checks


def _set_up(task: Task, penalised: bool) -> tuple[_Setting, list[Check]]:
    task, checks = line_up(task)
    cost, observed, shares, epsilon, loss, normalization, bounds = task
    lower, upper = _limits(cost, normalization, bounds)
    # The loss is convex, and at zero the plan is spread widest, whatever the features' units.
    origin = start = jnp.clip(jnp.zeros_like(lower), lower, upper)
    plain = loss == "entropic" and not penalised and bounds is None and normalization == "chance"
    if plain and isinstance(cost, BilinearCost) and count_cells(cost, observed) > _FEW_CELLS:
        assert shares is not None
        start = epsilon * gaussian_estimate(cost, observed, shares).ravel()
    model, of_costs = build_model(task._replace(cost=from_vector(cost, start)))
    # A bilinear cost of zero gives every cell the same logit, up to u_i + v_j.
    origin_logits = model.logits if start is origin else jnp.zeros_like(epsilon)
    checks = [check_bounds(lower, upper), *checks, *of_costs]
    start, origin, lower, upper = (vector / model.units for vector in (start, origin, lower, upper))
    return _Setting(task, model, start, origin, origin_logits, lower, upper), checks


def _limits(cost: Linear, normalization: Normalization, bounds: Any) -> tuple[Vector, Vector]:
    values, full_metric = parameters_of(cost), isinstance(cost, MahalanobisCost)
    fixed = fixed_combination(cost, normalization)
    if normalization == "trace":
        raise ValueError("`epsilon > 0` sets the scale already: drop normalization='trace'.")
    if full_metric and (fixed is not None or bounds is not None):
        raise ValueError("With `epsilon > 0`, `MahalanobisCost` takes no bounds or fixed entry.")
    floor = 0 if isinstance(cost, Metric) and not full_metric else -np.inf
    lower, upper = as_bounds(bounds, values, floor)
    if fixed is not None:
        # An entry fixed outside its bounds leaves them crossed, which their check reports.
        lower = jnp.where(fixed > 0, jnp.maximum(lower, values), lower)
        upper = jnp.where(fixed > 0, jnp.minimum(upper, values), upper)
    return to_vector(cost, lower), to_vector(cost, upper)


def _penalise(setting: _Setting, penalties: Penalties) -> tuple[NewtonLoss, list[Check]]:
    """The loss under these penalties, and what rules its fit out."""
    cost, model, units = setting.task.cost, setting.model, setting.model.units
    full_metric, like = isinstance(cost, MahalanobisCost), parameters_of(cost)
    if full_metric and penalties.l1 is not None:
        raise ValueError("`l1` does not go with `MahalanobisCost`: fit a `BilinearCost`.")

    def per_parameter(name: str, strength: Array | None) -> Vector:
        if strength is not None and strength.shape not in ((), like.shape):
            raise ValueError(f"`{name}` has shape {strength.shape}, but needs () or {like.shape}.")
        strength = jnp.zeros_like(like) + (0 if strength is None else strength.astype(like.dtype))
        # An entry above the diagonal also stands for the one below.
        strength = strength + jnp.tril(strength, -1).T if full_metric else strength
        return to_vector(cost, strength) / setting.task.epsilon

    l1, ridge = map(per_parameter, penalties._fields, penalties)
    metric_units = units if full_metric else None
    restraints = Restraints(
        setting.lower, setting.upper, l1 * units, ridge * units * units, metric_units
    )
    unpenalised = restraints.free() & (l1 == 0) & (ridge == 0)
    objective = NewtonLoss(
        model, setting.origin, setting.origin_logits, restraints, setting.task.epsilon
    )
    return objective, [
        *map(check_strengths, jax.tree.leaves(penalties)),
        *check_identified(model.spread, unpenalised, vector_names(cost, setting.task.observed)),
    ]


@eqx.filter_jit
def _conclude(
    setting: _Setting,
    objective: NewtonLoss,
    run: Descent,
    checks: list[Check],
    unpenalised: bool,
    obstacles: list[Check] | None = None,
) -> tuple[Fit, list[Check]]:
    """The fit, and `checks` with those of the search. `obstacles` count only for the status."""
    cost, observed, model = setting.task.cost, setting.task.observed, setting.model
    search, restraints, names = run.state, objective.restraints, vector_names(cost, observed)
    runaways = _runaways(search, restraints, model)
    details = {"steps": run.steps, "residual": search.residual}
    checks = [
        *checks,
        Check(runaways.any(), Status.UNBOUNDED, _SEPARATED, {}, names, runaways),
        Check(
            ~run.converged | ~jnp.isfinite(run.value), Status.NOT_CONVERGED, _UNFINISHED, details
        ),
    ]
    if not unpenalised:
        checks += check_identified(model.spread, _in_play(search, restraints), names)
    status = pooled_status((obstacles or []) + checks)
    # Only an unfinished search leaves numbers that mean anything.
    meaningful = (status == Status.OK) | (status == Status.NOT_CONVERGED)
    errors = None
    if unpenalised and sampling_is_known(observed):
        # The last step was too short to change the features.
        expansion = model.likelihood.expand(search.logits, objective.features(search))
        errors, failures = estimate_errors(model, expansion, observed, restraints.free())
        errors = nan_unless_ok(errors, jnp.maximum(status, pooled_status(failures)))
    open_parameters = from_vector(cost, unidentified(model.spread, restraints.free()))
    found = Fit(
        cost=from_vector(cost, jnp.where(meaningful, search.point * model.units, jnp.nan)),
        loss=nan_unless_ok(run.value, status),
        status=status,
        history=run.history,
        steps=run.steps,
        standard_errors=None if errors is None else from_vector(cost, errors),
        unidentified=parameters_of(open_parameters),
        names=parameter_names(cost, observed),
        loss_name=setting.task.loss,
    )
    return found, checks


def _runaways(search: Search, restraints: Restraints, model: Model) -> Bool[Array, " p"]:
    """The parameters seen to run away, or so far gone already that the loss is flat in them."""
    pace = jnp.abs(search.target - search.point) * jnp.sqrt(jnp.diagonal(model.spread.gram))
    inside = (restraints.lower < search.point) & (search.point < restraints.upper)
    flat = unidentified(search.curvature, inside & (restraints.l1 == 0) & (restraints.ridge == 0))
    return jnp.where(search.separated(), ~(pace < pace.max() / 20), flat)


def _in_play(search: Search, restraints: Restraints) -> Bool[Array, " p"]:
    """The parameters among which an L1 penalty could share out weight in more than one way."""
    pressing = (search.point != 0) | (jnp.abs(search.gradient) >= 0.999 * restraints.l1)
    return restraints.free() & (restraints.ridge == 0) & pressing
