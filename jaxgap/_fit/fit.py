"""`fit` and `fit_path`: learn a cost from observed transport."""

from typing import Any

import equinox as eqx
import jax
import optax
from jaxtyping import PRNGKeyArray

from jaxgap._core.status import raise_on_failure
from jaxgap._core.trees import as_data, as_parameters, refuse_derivatives
from jaxgap._costs.costs import CostModel, as_callable
from jaxgap._data.observation import Observation, check_observation
from jaxgap._data.tables import named_after
from jaxgap._fit.chart import Linear
from jaxgap._fit.exact_fit import exact_fit, prepare
from jaxgap._fit.gradient_fit import gradient_fit
from jaxgap._fit.normalization import Normalization
from jaxgap._fit.pooling import Controls
from jaxgap._fit.result import Fit, without_padding
from jaxgap._fit.smooth_fit import smooth_fit, smooth_path
from jaxgap._fit.task import NO_DERIVATIVE, Loss, as_penalties, as_task
from jaxgap._losses.transport_gap import as_weights
from jaxgap._solvers.transport.entropic import as_one_epsilon


def fit(
    cost: CostModel,
    observed: Observation,
    epsilon: Any = 0.0,
    *,
    weights: Any = None,
    loss: Loss | None = None,
    l1: Any = None,
    ridge: Any = None,
    normalization: Normalization = "chance",
    bounds: Any = None,
    ambiguity: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    key: PRNGKeyArray | None = None,
    max_steps: int = 10_000,
    progress: bool = True,
    throw: bool = True,
) -> Fit:
    """Learn the cost under which the observations are nearest to optimal.

    For the built-in models the problem is convex, the units of the data do not matter, and the fit
    finds its own start: `cost` gives only the form. Metrics stay positive semidefinite. Any other
    model has all its float arrays learned, from their given values, by the `relative_gap`.

    Noisy data need `epsilon > 0`, which also sets the scale. A built-in model is then fitted by
    Newton's method until the fitted means of its features match the observed ones. Features that
    the data cannot tell apart, and estimates that run to infinity, are failures that name them.

    Args:
        cost: The model to fit.
        observed: `Pairs`, `Coupling` or `Flows`.
        epsilon: The weight of entropy. Zero minimises the exact gap.
        weights: The weight of each observation. The default is its mass, so that every observed
            pair weighs the same.
        loss: With `epsilon > 0`, `"entropic"` for the entropic gap or `"swap"` for the logistic
            loss on swaps of two pairs. The entropic estimate is too large in small groups, so the
            default is `"swap"` for `Pairs` that have several groups or `allowed`.
        l1: With `epsilon > 0`, add `sum(l1 * abs(parameters))` to the loss, which gives exact
            zeros. It is a number, or an array like a built-in model's parameters.
        ridge: Likewise, add `sum(ridge * parameters**2) / 2`.
        normalization: What sets the scale of a built-in model. `"chance"` makes the observed
            pairing cheaper than a random one by 1 on average, unless a fixed `base` sets the scale
            already. `"trace"` keeps the trace (or sum) that `cost` has, and an index such as `1` or
            `(0, 0)` keeps that entry, also with `epsilon > 0`.
        bounds: `(lower, upper)` on a built-in model's parameters: numbers, arrays or None. For
            `MahalanobisCost` they are numbers, and bound the eigenvalues.
        ambiguity: An ambiguity set over the observations. The fit then minimises the gap under
            their worst reweighting.
        optimizer: Any optax optimiser, in place of the default of `minimize`. For a built-in model
            it steps in standardised coordinates, in which the parameters have length about 1. With
            `epsilon > 0`, this and `batch_size` are for models of your own.
        batch_size: The number of observations that each step solves. The default is all.
        key: A JAX random key for the order of the minibatches.
        max_steps: The most steps.
        progress: Show a bar once a fit outside `jit` has taken two seconds.
        throw: Raise on failure, rather than report it in `status`. A cost that does not beat
            chance, or that reaches its gap through ties, is a failure.

    Examples:
        >>> x, y = jg.datasets.gaussian_mixtures(jax.random.key(0), (8, 50))
        >>> y = jnp.take_along_axis(y, jg.predict(jg.DiagonalCost([2, 1]), x, y)[..., None], 1)
        >>> found = jg.fit(jg.DiagonalCost([1, 1]), jg.Pairs(x, y), normalization=1)
        >>> print(found.cost.weights.round(1))
        [2. 1.]
    """
    check_observation(observed)
    cost = named_after(as_parameters(as_callable("cost", cost)), observed)
    weights = as_weights(weights, observed)
    epsilon, penalties = as_one_epsilon(epsilon), as_penalties(l1, ridge)
    if epsilon is None and any(option is not None for option in (loss, l1, ridge)):
        raise ValueError("`loss`, `l1` and `ridge` need `epsilon > 0`.")
    if not any(map(eqx.is_inexact_array, jax.tree.leaves(cost))):
        raise ValueError("`cost` holds no float arrays, so there is nothing to fit.")
    if not isinstance(cost, Linear) and (normalization != "chance" or bounds is not None):
        raise ValueError(
            "`normalization` and `bounds` are for the built-in cost models. For one of your own, "
            "`minimize` its `relative_gap` with a `project`."
        )
    if ambiguity is not None and (batch_size is not None or weights is not None):
        raise ValueError(
            "`ambiguity` weighs all observations at once: drop `batch_size`/`weights`."
        )
    bounds = _as_bounds(bounds)
    controls = Controls(optimizer, batch_size, key, max_steps, progress)
    if epsilon is None:
        cost, observed, weights = refuse_derivatives((cost, observed, weights), NO_DERIVATIVE)
        prepared = prepare(cost, observed, weights, normalization, bounds, ambiguity)
        found, checks = exact_fit(prepared, controls)
    else:
        task = as_task(cost, observed, weights, epsilon, loss, normalization, bounds)
        if not isinstance(cost, Linear) or ambiguity is not None:
            found, checks = gradient_fit(task, penalties, ambiguity, controls)
        elif optimizer is None and batch_size is None:
            found, checks = smooth_fit(task, penalties, max_steps, progress)
        else:
            raise ValueError(
                "With `epsilon > 0` a built-in model is fitted by Newton's method: drop "
                "`optimizer` and `batch_size`."
            )
    return without_padding(raise_on_failure(found, checks) if throw else found)


def fit_path(
    cost: Linear,
    observed: Observation,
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
        cost: A built-in model.
        observed: As for `fit`.
        epsilon: As for `fit`, and positive.
        l1: Strengths along a leading axis, best from strong to weak; or one number for all fits.
        ridge: The same.
        weights: As for `fit`.
        loss: As for `fit`.
        bounds: As for `fit`. Equal bounds fix an entry.
        throw: Raise if any fit fails, rather than report it in `status`.

    Returns:
        A `Fit` whose parameters, losses and statuses have that leading axis.

    Examples:
        >>> moves = jg.Flows(1 - np.eye(2), [[40, 10], [10, 40]])
        >>> print(jg.fit_path(jg.LinearCost([0]), moves, l1=[0.5, 0.2, 0.0]).cost.theta.round(2).T)
        [[0.   0.41 1.39]]
    """
    check_observation(observed)
    epsilon, penalties = as_one_epsilon(epsilon), as_penalties(l1, ridge)
    if not isinstance(cost, Linear) or epsilon is None:
        raise ValueError("`fit_path` needs a built-in cost model and `epsilon > 0`.")
    lengths = {len(strengths) for strengths in jax.tree.leaves(penalties) if strengths.ndim}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError("Give `l1`, `ridge` or both as lists of strengths, of one length.")
    penalties = jax.tree.map(lambda s: s if s.ndim else s.repeat(*lengths), penalties)
    cost, weights = named_after(cost, observed), as_weights(weights, observed)
    task = as_task(cost, observed, weights, epsilon, loss, bounds=_as_bounds(bounds))
    found, checks = smooth_path(task, penalties)
    return raise_on_failure(found, checks) if throw else found


def _as_bounds(bounds: Any) -> Any:
    return as_data("bounds", tuple(bounds) if isinstance(bounds, list) else bounds)
