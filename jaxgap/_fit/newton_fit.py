"""Fit a linear cost under a smooth loss by Newton's method."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxgap._core.batching import map_problems
from jaxgap._core.loops import eager_cond, eager_while
from jaxgap._core.status import Check, Status, nan_unless_ok
from jaxgap._core.trees import replace
from jaxgap._fit.design import (
    Design,
    chance_slope,
    design_of,
    gaussian_estimate,
    is_two_sided,
    likelihood_of,
)
from jaxgap._fit.features import features_of
from jaxgap._fit.newton import Iterate, Regression, advance
from jaxgap._fit.result import Fit
from jaxgap._fit.separation import hidden_without
from jaxgap._fit.task import Controls, Penalty, Task
from jaxgap._fit.variance import MOST_PARAMETERS, estimate_errors, sampling_is_known
from jaxgap._fit.vectors import from_vector, slopes_to_vector, to_vector, vector_names
from jaxgap._losses.entropic_gap import check_costs
from jaxgap._losses.transport_gap import pooled_status
from jaxgap._optimize.constraints import check_bounds
from jaxgap._optimize.proximal import ProximalTerm, Vector
from jaxgap._optimize.stretches import check_max_steps, run_in_stretches
from jaxgap._solvers.transport.entropic import check_convergence

# A fit holds about thirty numbers a cell.
MOST_CELLS = 2**27
# Up to here steps are cheap, and a search from zero best shows which parameter runs away.
_FEW_CELLS = 2**15
# A search is resumed at most this often, after cells that it drained have proved to be outliers.
_MOST_RESUMED = 16
# Of very many parameters, those that run away at this share of the fastest's pace are named.
_PACE = 0.05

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


def suits_newton(task: Task, penalty: Penalty) -> bool:
    """It takes bounds on entries with any penalty, or the semidefinite cone with a ridge."""
    if not task.is_linear or task.epsilon is None or task.normalization == "trace":
        return False
    plain = task.bounds is None and task.normalization == "chance" and penalty.l1 is None
    return plain or task.cost.cone != "semidefinite"


class NewtonFit(eqx.Module):
    """A pooled task, designed and ready to be minimised under any penalty."""

    task: Task
    epsilon: Array
    design: Design
    regression: Regression
    start: Iterate
    # In the units of the regression.
    lower: Vector
    upper: Vector
    obstacles: list[Check]

    def solve(
        self, start: Iterate, penalty: Penalty, controls: Controls
    ) -> tuple[Fit, list[Check], Iterate]:
        """The fit, its checks, and where a similar fit might start. Never raises on values."""
        max_steps = check_max_steps(controls.max_steps)
        term, run, checks = _begin(self, start, penalty, max_steps)

        def search(state: tuple) -> tuple:
            steps = partial(advance, self.regression, term)
            run = run_in_stretches(steps, state[0], max_steps, controls.progress)
            run, suspect = _with_flat_cells(self.regression, term, run)
            examined = eager_cond(
                suspect, lambda: _examine(self, term, run), lambda: (run, state[1])
            )
            return *examined, state[2] + 1

        def goes_on(state: tuple) -> Array:
            return _goes_on(state[0].finished, state[0].steps, state[2], max_steps)

        run, runaways, _ = eager_while(goes_on, search, (run, jnp.zeros(len(self.lower), bool), 0))
        found, checks = _conclude(self, term, run, runaways, checks, penalty.is_absent())
        return found, checks, run._replace(history=start.history)


def _goes_on(finished: Array, steps: Array, searches: Array, max_steps: int) -> Array:
    return ~finished & (steps < max_steps) & (searches <= _MOST_RESUMED)


@eqx.filter_jit
def prepare_newton(task: Task, start: str) -> NewtonFit:
    """`start` is `"zero"`; `"guess"`, which suits no penalty; or `"given"`, the task's own cost."""
    task, checks = task.pooled()
    cost, observed, epsilon = task.cost, task.observed, jnp.asarray(task.epsilon)
    amounts, cells = jax.vmap(lambda one: (one.amounts(), one.open_cells()))(observed)
    if cells.size > MOST_CELLS:
        raise ValueError(
            f"With `epsilon > 0` the limit is {MOST_CELLS:,} cells, but here are {cells.size:,}. "
            "Split large groups of pairs into smaller ones, which the swap loss fits without bias."
        )

    def costs_at(vector: Vector) -> Array:
        model = cost.with_parameters(from_vector(cost, vector))
        return jax.vmap(lambda one: one.costs(model))(observed).astype(epsilon.dtype)

    lower, upper = _limits(task)
    # The loss is convex, and at zero the plan is spread widest, whatever the features' units.
    origin = jnp.clip(jnp.zeros_like(lower), lower, upper)
    point = to_vector(cost, cost.parameters) if start == "given" else origin
    costs = costs_at(point)
    likelihood = likelihood_of(task, observed, costs)
    may_starve = observed.option("allowed") is not None or likelihood.layout.may_starve
    if may_starve and not likelihood.is_pairwise:
        problems = likelihood.layout, likelihood.cells, likelihood.seen
        fillable = map_problems(type(likelihood.layout).fillable, problems, 1)
        likelihood = replace(likelihood, cells=fillable)
    design, features = design_of(task, features_of(cost, observed, likelihood))
    assert features is not None
    checks = [check_bounds(lower, upper), *checks, jax.vmap(check_costs)(costs, amounts, cells)]

    guesses = start == "guess" and task.loss == "entropic" and is_two_sided(cost, design)
    guesses = guesses and task.normalization == "chance" and cells.size > _FEW_CELLS
    if guesses:
        estimate = gaussian_estimate(design.whitening.pull(chance_slope(task)[1]))
        point = epsilon * design.whitening(estimate).ravel()
        costs = costs_at(point)
    logits, converged = likelihood.fit(costs, epsilon)
    # A logit is minus a cost over epsilon.
    units, squares = (
        epsilon * features.scale,
        (to_vector(cost, design.spread) * features.scale) ** 2,
    )
    features = replace(
        features, scale=-features.scale, effects=jax.tree.map(jnp.negative, features.effects)
    )
    origin_logits = jnp.zeros_like(epsilon) if guesses else logits
    shares = jnp.asarray(task.weights)
    regression = Regression(
        likelihood, features, shares, units, squares, origin / units, origin_logits
    )
    first = Iterate.at(regression, point / units, logits, is_far=not observed.is_matching)
    checks.append(check_convergence(converged))
    return NewtonFit(task, epsilon, design, regression, first, lower / units, upper / units, checks)


def _limits(task: Task) -> tuple[Vector, Vector]:
    """The bounds on the vector. A fixed entry's are equal."""
    cost, values = task.cost, task.cost.parameters
    if cost.cone == "semidefinite":
        endless = to_vector(
            cost, jnp.where(cost.unused_parameters(), 0, jnp.full_like(values, jnp.inf))
        )
        return -endless, endless
    lower, upper = task.limits()
    if (fixed := task.fixed_combination()) is not None:
        # An entry fixed outside its bounds leaves them crossed, which their check reports.
        lower = jnp.where(fixed > 0, jnp.maximum(lower, values), lower)
        upper = jnp.where(fixed > 0, jnp.minimum(upper, values), upper)
    return lower.ravel(), upper.ravel()


@eqx.filter_jit
def _begin(
    stage: NewtonFit, start: Iterate, penalty: Penalty, max_steps: int
) -> tuple[ProximalTerm, Iterate, list[Check]]:
    cost, units, epsilon = stage.task.cost, stage.regression.units, stage.epsilon
    l1, ridge = (slopes_to_vector(cost, part) / epsilon for part in penalty.like(cost.parameters))
    triangle_units = units if cost.cone == "semidefinite" else None
    term = ProximalTerm(stage.lower, stage.upper, l1 * units, ridge * units * units, triangle_units)
    unpenalised = term.free() & (l1 == 0) & (ridge == 0)
    checks = [
        *stage.obstacles,
        *penalty.checks(),
        *stage.design.identification_checks(cost, unpenalised),
    ]
    return term, start.restarted(pooled_status(checks) != Status.OK, max_steps), checks


@eqx.filter_jit
def _with_flat_cells(
    regression: Regression, term: ProximalTerm, run: Iterate
) -> tuple[Iterate, Array]:
    """A search also ends if cells drain unnoticed until its Hessian is singular. Mark those."""
    if run.curvature is not None:
        inside = (term.lower < run.point) & (run.point < term.upper)
        flat = run.converged & run.curvature.unidentified(inside & term.unpenalised()).any()
        curvatures, likelihood = regression.derivatives(run.logits)[1], regression.likelihood
        faint = curvatures <= jnp.sqrt(jnp.finfo(curvatures.dtype).eps) * curvatures.max()
        empty = likelihood.cells & (likelihood.seen == 0)
        run = run._replace(
            drained=run.drained | (flat & jnp.isfinite(run.residual) & faint & empty)
        )
    return run, run.drained.any()


@eqx.filter_jit
def _examine(
    stage: NewtonFit, term: ProximalTerm, run: Iterate
) -> tuple[Iterate, Bool[Array, " p"]]:
    """The parameters that run away. If there are none, the search goes on and looks closer."""
    regression = stage.regression
    if stage.design.gram is None:
        pace = jnp.abs(run.point - regression.origin) * jnp.sqrt(regression.squares)
        runaways = ~(pace < _PACE * pace.max())
    else:
        runaways = hidden_without(regression.features, run.drained, term.unpenalised())
    following = run._replace(
        drained=jnp.zeros_like(run.drained),
        tolerance=run.tolerance / 10,
        converged=run.converged & ~runaways.any(),
        finished=run.converged | runaways.any(),
    )
    # A singular Hessian proves no separation, only that the estimate cannot be trusted.
    return following, runaways & ~run.converged


@eqx.filter_jit
def _conclude(
    stage: NewtonFit,
    term: ProximalTerm,
    run: Iterate,
    runaways: Array,
    checks: list[Check],
    bare: bool,
) -> tuple[Fit, list[Check]]:
    task, design, regression = stage.task, stage.design, stage.regression
    cost, details = task.cost, {"steps": run.steps, "residual": run.residual}
    unfinished = ~run.converged | ~jnp.isfinite(run.value)
    checks = [
        *checks,
        Check(runaways.any(), Status.UNBOUNDED, _SEPARATED, {}, vector_names(cost), runaways),
        Check(unfinished, Status.NOT_CONVERGED, _UNFINISHED, details),
    ]
    if not bare:
        # Among these, an L1 penalty could share out weight in more than one way.
        pressing = (run.point != 0) | (jnp.abs(run.gradient) >= 0.999 * term.l1)
        checks += design.identification_checks(cost, term.free() & (term.ridge == 0) & pressing)
    status, errors = pooled_status(checks), None
    if bare and sampling_is_known(task.observed) and len(run.point) <= MOST_PARAMETERS:
        # The last step was too short to change the effects.
        effects = run.effects if regression.is_dense else None
        errors, failures = estimate_errors(
            regression, run.logits, effects, task.observed, term.free()
        )
        errors = nan_unless_ok(errors, jnp.maximum(status, pooled_status(failures)))
    # Only an unfinished search leaves numbers that mean anything.
    meaningful = (status == Status.OK) | (status == Status.NOT_CONVERGED)
    estimate = jnp.where(meaningful, run.point * regression.units, jnp.nan)
    unidentified = design.unidentified
    if design.gram is not None and task.normalization != "chance":
        unidentified = from_vector(cost, design.gram.unidentified(term.free()))
    found = Fit(
        cost=cost.with_parameters(from_vector(cost, estimate)),
        loss=nan_unless_ok(stage.epsilon * run.value, status),
        status=status,
        history=stage.epsilon * run.history,
        steps=run.steps,
        standard_errors=None if errors is None else cost.with_parameters(from_vector(cost, errors)),
        unidentified=unidentified,
        names=cost.parameter_names(),
        loss_name=task.loss,
        suboptimality=nan_unless_ok(stage.epsilon * run.residual**2, status),
    )
    return found, checks
