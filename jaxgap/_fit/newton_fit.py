"""Fit a linear cost under a smooth loss by Newton's method."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxgap._core.loops import cond, eager_cond, eager_while
from jaxgap._core.status import Check, Status, nan_unless_ok
from jaxgap._core.trees import replace
from jaxgap._data.observation import Variance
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
from jaxgap._fit.sample import Sample
from jaxgap._fit.separation import Kept, fillable, gram_on, kept_by, surely_drained
from jaxgap._fit.task import Controls, Penalty, Task
from jaxgap._fit.variance import MOST_PARAMETERS, estimate_variance, sampling_is_known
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
# A search is resumed at most this often, after cells that it drained have been dropped or cleared.
_MOST_RESUMED = 32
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
    # The open cells, of which the margins may have emptied some.
    cells: Bool[Array, "g *cells"]
    batch_shape: tuple[int, ...] = eqx.field(static=True)
    # Whether separated cells are dropped. Otherwise they are a failure.
    drops: bool = eqx.field(static=True)
    variance: Variance | None = eqx.field(static=True)

    def solve(
        self, start: Iterate, penalty: Penalty, controls: Controls
    ) -> tuple[Fit, list[Check], Iterate]:
        """The fit, its checks, and where a similar fit might start. Never raises on values."""
        max_steps = check_max_steps(controls.max_steps)
        begin = partial(_begin, self, start, penalty, max_steps)
        begun, may_lose = begin(False)
        if self.drops:
            begun = eager_cond(may_lose, lambda: begin(True)[0], lambda: begun)
        term, first, checks = begun

        def search(now: _Search) -> _Search:
            regression, held = self.regression.on(now.kept.cells), now.kept.term
            steps = partial(advance, regression, held)
            run = run_in_stretches(steps, now.run, max_steps, controls.progress)
            run, suspect = _with_flat_cells(regression, held, run)
            now = now._replace(run=run, searches=now.searches + 1)
            return eager_cond(suspect, lambda: _examine(self, term, now), lambda: now)

        def goes_on(now: _Search) -> Array:
            return _goes_on(now.run.finished, now.run.steps, now.searches, max_steps)

        last = eager_while(goes_on, search, first)
        found, checks = _conclude(self, term, last, checks, penalty.is_absent())
        end = last.run._replace(history=start.history)
        # Under another penalty, the cells that were dropped may count.
        return found, checks, eager_cond(last.searches > 1, lambda: start, lambda: end)

    def refusing(self) -> "NewtonFit":
        """The same, with separation a failure."""
        return replace(self, drops=False)


class _Search(NamedTuple):
    run: Iterate
    kept: Kept
    runaways: Bool[Array, " p"]
    searches: Array


def _goes_on(finished: Array, steps: Array, searches: Array, max_steps: int) -> Array:
    return ~finished & (steps < max_steps) & (searches <= _MOST_RESUMED)


@eqx.filter_jit
def prepare_newton(task: Task, start: str) -> NewtonFit:
    """`start` is `"zero"`; `"guess"`, which suits no penalty; or `"given"`, the task's own cost."""
    batch_shape, (task, checks) = task.observed.batch_shape, task.pooled()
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
    opened = likelihood.cells
    may_starve = observed.option("allowed") is not None or likelihood.layout.may_starve
    if may_starve and not likelihood.is_pairwise:
        likelihood = replace(likelihood, cells=fillable(likelihood, opened))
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
    # Within bounds, a parameter cannot be held still for another to stand in for it.
    drops = cost.cone == "free" and task.bounds is None
    drops = drops and design.gram is not None and observed.is_table
    problem = task, epsilon, design, regression, first, lower / units, upper / units
    return NewtonFit(*problem, checks, opened, batch_shape, drops, observed.option("variance"))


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
    stage: NewtonFit, start: Iterate, penalty: Penalty, max_steps: int, looks_closer: bool
) -> tuple[tuple[ProximalTerm, _Search, list[Check]], Array]:
    """Also whether to look closer: at which features went with the cells that the margins empty."""
    cost, units, epsilon = stage.task.cost, stage.regression.units, stage.epsilon
    l1, ridge = (slopes_to_vector(cost, part) / epsilon for part in penalty.like(cost.parameters))
    triangle_units = units if cost.cone == "semidefinite" else None
    term = ProximalTerm(stage.lower, stage.upper, l1 * units, ridge * units * units, triangle_units)
    unpenalised, cells, gram = (
        term.unpenalised(),
        stage.regression.features.cells,
        stage.design.gram,
    )
    kept = Kept(cells, jnp.zeros_like(unpenalised), term)
    if looks_closer and gram is not None:
        was_sound = ~gram_on(stage.regression.features, stage.cells).unidentified(unpenalised).any()
        kept = kept_by(gram, cells, term, start.point, unpenalised & was_sound)
    unidentified = stage.design.identification_checks(cost, unpenalised & ~kept.lost)
    checks = [*stage.obstacles, *penalty.checks(), *unidentified]
    run = start.restarted(pooled_status(checks) != Status.OK, max_steps)
    first = _Search(run, kept, jnp.zeros_like(unpenalised), jnp.int32(0))
    return (term, first, checks), (pooled_status(unidentified) != Status.OK) & (
        cells != stage.cells
    ).any()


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
def _examine(stage: NewtonFit, term: ProximalTerm, now: _Search) -> _Search:
    """Find what runs away, and drop its cells. If nothing does, go on and look closer."""
    regression, run, kept = stage.regression, now.run, now.kept
    if stage.design.gram is None:
        pace = jnp.abs(run.point - regression.origin) * jnp.sqrt(regression.squares)
        runaways = ~(pace < _PACE * pace.max())
    else:
        gram = gram_on(regression.features, kept.cells & ~run.drained)
        runaways = gram.unidentified(kept.term.unpenalised())
    following = run._replace(
        drained=jnp.zeros_like(run.drained),
        tolerance=run.tolerance / 10,
        converged=run.converged & ~runaways.any(),
        finished=run.converged | runaways.any(),
    )
    # A singular Hessian proves no separation, only that the estimate cannot be trusted.
    judged = now._replace(run=following, runaways=runaways & ~run.converged)

    def drop() -> _Search:
        cells = kept.cells & ~surely_drained(run.drained, run.change)
        cells = fillable(regression.likelihood, cells)
        gram = gram_on(regression.features, cells)
        fresh = run.restarted(jnp.array(False), len(run.history))._replace(
            logits=jnp.where(cells, run.logits, -jnp.inf), steps=run.steps, history=run.history
        )
        return now._replace(
            run=fresh, kept=kept_by(gram, cells, term, run.point, term.unpenalised())
        )

    return cond(judged.runaways.any(), drop, lambda: judged) if stage.drops else judged


@eqx.filter_jit
def _conclude(
    stage: NewtonFit, term: ProximalTerm, last: _Search, checks: list[Check], bare: bool
) -> tuple[Fit, list[Check]]:
    task, design, run, (cells, lost, held) = stage.task, stage.design, last.run, last.kept
    cost, observed, regression = task.cost, task.observed, stage.regression.on(cells)
    runaways = last.runaways | (lost & jnp.all(lost | ~term.free()))
    unfinished, details = (
        ~run.converged | ~jnp.isfinite(run.value),
        {"steps": run.steps, "residual": run.residual},
    )
    checks = [
        *checks,
        Check(runaways.any(), Status.UNBOUNDED, _SEPARATED, {}, vector_names(cost), runaways),
        Check(unfinished, Status.NOT_CONVERGED, _UNFINISHED, details),
    ]
    if not bare:
        # Among these, an L1 penalty could share out weight in more than one way.
        pressing = (run.point != 0) | (jnp.abs(run.gradient) >= 0.999 * term.l1)
        checks += design.identification_checks(cost, held.free() & (term.ridge == 0) & pressing)
    status, sampling, covariance = pooled_status(checks), None, None
    if bare and sampling_is_known(observed) and len(run.point) <= MOST_PARAMETERS:
        effects = run.effects if regression.is_dense else None
        sampling, failures = estimate_variance(
            regression, run.logits, effects, observed, held.free(), stage.variance
        )
        sampling = jax.tree.map(
            partial(nan_unless_ok, status=pooled_status(checks + failures)), sampling
        )
        covariance = jnp.where(lost[:, None] | lost[None], jnp.nan, sampling.covariance)
        entries = from_vector(cost, jnp.arange(len(lost))).ravel()
        covariance = covariance[entries[:, None], entries[None]]

    def as_model(vector: Vector) -> Any:
        return cost.with_parameters(from_vector(cost, jnp.where(lost, jnp.nan, vector)))

    # Only an unfinished search leaves numbers that mean anything.
    meaningful = (status == Status.OK) | (status == Status.NOT_CONVERGED)
    estimate = jnp.where(meaningful, run.point * regression.units, jnp.nan)
    unidentified, sample = design.unidentified, None
    if design.gram is not None and task.normalization != "chance":
        unidentified = from_vector(cost, design.gram.unidentified(term.free()))
    if observed.is_table:
        spread = None if sampling is None else sampling.covariance
        model = cost.with_parameters(from_vector(cost, estimate))
        sample = Sample.of(observed, stage.batch_shape, cells, model, spread)
    found = Fit(
        cost=as_model(estimate),
        loss=nan_unless_ok(stage.epsilon * run.value, status),
        status=status,
        history=stage.epsilon * run.history,
        steps=run.steps,
        standard_errors=None if sampling is None else as_model(sampling.errors),
        unidentified=unidentified & ~from_vector(cost, lost),
        names=cost.parameter_names(),
        loss_name=task.loss,
        suboptimality=nan_unless_ok(stage.epsilon * run.residual**2, status),
        epsilon=stage.epsilon,
        covariance=covariance,
        degrees_of_freedom=None if sampling is None else sampling.freedom,
        separated=from_vector(cost, lost),
        sample=sample,
    )
    return found, checks
