"""`fit` and `fit_path`: learn a cost from observed transport."""

from numbers import Real
from typing import Any

import equinox as eqx
import jax
import optax
from jax import lax
from jaxtyping import PRNGKeyArray, PyTree

from jaxgap._ambiguity.base import AmbiguitySet
from jaxgap._core.status import Check, Status, raise_on_failure
from jaxgap._core.trees import replace
from jaxgap._costs.base import AbstractLinearCost, CostLike
from jaxgap._data.observation import AbstractObservation
from jaxgap._fit.adaptive_fit import fit_adaptive
from jaxgap._fit.decision_fit import fit_decisions
from jaxgap._fit.descent_fit import DescentFit, prepare_descent
from jaxgap._fit.newton_fit import NewtonFit, prepare_newton, suits_newton
from jaxgap._fit.result import Fit
from jaxgap._fit.shrunk_fit import fit_shrunk
from jaxgap._fit.task import Controls, Loss, Normalization, Penalty, Task, run_task
from jaxgap._fit.trimmed_fit import fit_trimmed, has_pairs
from jaxgap._optimize.descent import recorded


def fit(
    cost: CostLike,
    observed: AbstractObservation,
    epsilon: Any = 0.0,
    *,
    weights: Any = None,
    loss: Loss | None = None,
    shrinkage: float | None = None,
    l1: Any = None,
    ridge: Any = None,
    normalization: Normalization = "chance",
    bounds: Any = None,
    ambiguity: AmbiguitySet | None = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    key: PRNGKeyArray | None = None,
    max_steps: int = 10_000,
    progress: bool = True,
    throw: bool = True,
) -> Fit:
    """Learn the cost under which the observations are nearest to optimal.

    For a linear model, such as the built-in ones, the problem is convex, the units of the data do
    not matter, and the fit finds its own start: `cost` gives only the form. Metrics stay positive
    semidefinite. Any other model has all its float arrays learned, from their given values, by the
    `relative_gap`.

    On `Pairs`, a linear model is shrunk towards a statistical estimate as far as cross-validation
    finds best: not at all for optimal matches, and wholly for very noisy ones.

    Standard errors need `epsilon > 0`, which also sets the scale. A linear model is then fitted by
    Newton's method until the fitted means of its features match the observed ones. Features that
    the data cannot tell apart, and estimates that run to infinity, are failures that name them.
    A table instead drops its separated cells, and has NaN for the parameters that go with them.

    Args:
        cost: The model to fit.
        observed: `Pairs`, `Coupling`, `Flows`, `Decisions` or any other observation.
        epsilon: The weight of entropy. Zero minimises the exact gap.
        weights: The weight of each observation. The default is its mass, so that every observed
            pair weighs the same.
        loss: With `epsilon > 0`, `"entropic"` for the entropic gap or `"swap"` for the logistic
            loss on swaps of two pairs. The entropic estimate is too large in small groups, so the
            default is `"swap"` for `Pairs` that have several groups or `allowed`. With `epsilon=0`,
            a `Matching` takes `"hinge"`, the gap with a margin of 1 for each mistake, or `"exact"`.
            `Decisions` take `"perturbed"`, whose noise sets the scale.
        shrinkage: The share of the statistical estimate, from 0 for the gap's bare minimiser to 1.
            The default is chosen by validation, unless `epsilon`, a penalty, `bounds` or
            `ambiguity` already say what to minimise.
        l1: Add `sum(l1 * abs(parameters))` to the loss, which gives exact zeros. It is a number, or
            an array like a linear model's parameters.
        ridge: Likewise, add `sum(ridge * parameters**2) / 2`.
        normalization: What sets the scale of a linear model. `"chance"` makes the observed
            pairing cheaper than a random one by 1 on average, unless a fixed `base` sets the scale
            already. `"trace"` keeps the trace (or sum) that `cost` has, and an index such as `1` or
            `(0, 0)` keeps that entry, also with `epsilon > 0`.
        bounds: `(lower, upper)` on the parameters: numbers, arrays or None. For
            `MahalanobisCost` they are numbers, and bound the eigenvalues.
        ambiguity: An ambiguity set over the observations. The fit then minimises the gap under
            their worst reweighting. `weights` are its nominal, unless it has one.
        optimizer: Any optax optimiser, in place of the default of `minimize`. For a linear model
            it steps in standardised coordinates, in which the parameters have length about 1.
        batch_size: The number of observations that each step solves. The default is all.
        key: A JAX random key for the order of the minibatches, and the noise of `"perturbed"`.
        max_steps: The most steps.
        progress: Show a bar once a fit outside `jit` has taken two seconds.
        throw: Raise on failure, rather than report it in `status`. A cost that does not beat
            chance, or that reaches its gap through ties, is a failure.

    Raises:
        SolveError: If the data are invalid, or have no estimate. It names the cause and the cure.

    Examples:
        >>> x, y = jg.datasets.gaussian_mixtures(jax.random.key(0), (8, 50))
        >>> y = jnp.take_along_axis(y, jg.predict(jg.DiagonalCost([2, 1]), x, y)[..., None], 1)
        >>> found = jg.fit(jg.DiagonalCost([1, 1]), jg.Pairs(x, y), normalization=1)
        >>> print(found.cost.weights.round(1))
        [2. 1.]
    """
    task = Task.of(cost, observed, epsilon, weights, loss, normalization, bounds, ambiguity)
    controls = Controls(optimizer, batch_size, key, max_steps, progress)
    penalty = Penalty.of(l1, ridge, task.cost)
    found, checks = run_task(_fit, task, penalty, _as_share(shrinkage), controls)
    found = replace(found, cost=found.cost.unwrapped())
    found = raise_on_failure(found, checks) if throw else found
    return replace(found, history=recorded(found.history, found.steps))


def _as_share(shrinkage: Any) -> float | None:
    if shrinkage is not None and not (isinstance(shrinkage, Real) and 0 <= float(shrinkage) <= 1):
        raise ValueError(
            f"`shrinkage` must be None or a plain number in [0, 1], not {shrinkage!r}."
        )
    return None if shrinkage is None else float(shrinkage)


def _fit(
    task: Task, penalty: Penalty, shrinkage: float | None, controls: Controls
) -> tuple[Fit, list[Check]]:
    is_bare = penalty.is_absent() and task.bounds is None and task.ambiguity is None
    may_shrink = is_bare and task.is_linear and task.loss == "exact" and shrinkage != 0
    if may_shrink and task.cost.variants and shrinkage is None and task.normalization == "chance":
        return fit_adaptive(task)
    if may_shrink and not task.cost.variants:
        return fit_shrunk(task, shrinkage, controls)
    if shrinkage and not may_shrink:
        raise ValueError(
            "`shrinkage` is for a linear model at epsilon=0, on `Pairs` and with no penalty, "
            "`bounds` or `ambiguity`. Use a `ridge` instead."
        )
    if task.loss == "perturbed":
        return fit_decisions(task, penalty, controls)
    if task.loss == "hinge" and has_pairs(task):
        return fit_trimmed(task, penalty, controls)
    stage = _design(task, penalty, controls)
    return stage.solve(stage.start, penalty, controls)[:2]


def _design(task: Task, penalty: Penalty, controls: Controls) -> NewtonFit | DescentFit:
    """The task made ready for Newton's method where that applies, and otherwise for descent."""
    if task.is_linear and task.cost.variants:
        raise ValueError(
            f"`fit` chooses all of a `{type(task.cost).__name__}`, so give it only `weights`. For "
            "more control, fit a `BilinearCost` to features of your own."
        )
    if not suits_newton(task, penalty):
        return prepare_descent(task, [])
    stage = prepare_newton(
        replace(task, ambiguity=None), "guess" if penalty.is_absent() else "zero"
    )
    if task.ambiguity is None and controls.optimizer is None and controls.batch_size is None:
        return stage
    # Nothing helps where the plain fit has no estimate, and that fit can say why.
    return prepare_descent(task, stage.refusing().solve(stage.start, penalty, Controls())[1])


def fit_path(
    cost: AbstractLinearCost,
    observed: AbstractObservation,
    epsilon: Any = 1.0,
    *,
    l1: Any = None,
    ridge: Any = None,
    weights: Any = None,
    loss: Loss | None = None,
    bounds: Any = None,
    throw: bool = True,
) -> Fit:
    """`fit` at many penalty strengths in one call, each fit starting from the one before.

    Args:
        cost: A linear model.
        observed: As for `fit`.
        epsilon: As for `fit`.
        l1: Strengths along a leading axis, best from strong to weak; or one number for all fits.
        ridge: The same.
        weights: As for `fit`.
        loss: As for `fit`.
        bounds: As for `fit`. Equal bounds fix an entry.
        throw: Raise if any fit fails, rather than report it in `status`.

    Returns:
        A `Fit` whose parameters, losses and statuses have that leading axis.

    Raises:
        SolveError: As `fit` does.

    Examples:
        >>> moves = jg.Flows(1 - np.eye(2), [[40, 10], [10, 40]])
        >>> print(jg.fit_path(jg.LinearCost([0]), moves, l1=[0.5, 0.2, 0.0]).cost.theta.round(2).T)
        [[0.   0.41 1.39]]
    """
    task = Task.of(cost, observed, epsilon, weights, loss, bounds=bounds)
    penalties = Penalty.of(l1, ridge, task.cost, "strengths")
    if not task.is_linear:
        raise ValueError("`fit_path` needs a model that is linear in its parameters.")
    if task.loss == "perturbed":
        raise ValueError("`fit_path` does not take an oracle's decisions: `fit` each strength.")
    lengths = {len(strengths) for strengths in jax.tree.leaves(penalties) if strengths.ndim}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError("Give `l1`, `ridge` or both as lists of strengths, of one length.")
    penalties = jax.tree.map(lambda s: s if s.ndim else s.repeat(*lengths), penalties)
    found, checks = run_task(_fit_path, task, penalties)
    return raise_on_failure(found, checks) if throw else found


@eqx.filter_jit
def _fit_path(task: Task, penalties: Penalty) -> tuple[Fit, list[Check]]:
    controls = Controls()
    stage: Any = _design(task, penalties, controls)

    def fit_next(last: PyTree, penalty: Penalty) -> tuple[PyTree, tuple[Fit, list[Check]]]:
        found, checks, end = stage.solve(last, penalty, controls)
        # Only the parameters differ from fit to fit, and a failed fit is no place to start from.
        following = optax.tree.where(found.status == Status.OK, end, stage.start)
        return following, (replace(found, cost=found.cost.parameters), checks)

    found, checks = lax.scan(fit_next, stage.start, penalties)[1]
    return replace(found, cost=task.cost.with_parameters(found.cost)), checks
