"""`fit`: learn a cost from observed transport."""

from typing import Any

import equinox as eqx
import jax
import optax
from jaxtyping import PRNGKeyArray

from jaxgap._learning.chart import Linear
from jaxgap._learning.exact_fit import exact_fit
from jaxgap._learning.normalization import Normalization
from jaxgap._learning.result import Fit
from jaxgap._losses.transport_gap import as_weights
from jaxgap._status import raise_on_failure
from jaxgap._transport.costs import CostModel, as_callable
from jaxgap._transport.observation import Observation, check_observation
from jaxgap._trees import as_data, as_parameters


def fit(
    cost: CostModel,
    observed: Observation,
    epsilon: Any = 0.0,
    *,
    weights: Any = None,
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

    Args:
        cost: The model to fit.
        observed: `Pairs`, `Coupling` or `Flows`.
        epsilon: The weight of entropy. Zero minimises the exact gap.
        weights: The weight of each observation. The default is its mass, so that every observed
            pair weighs the same.
        normalization: What sets the scale of a built-in model. `"chance"` makes the observed
            pairing cheaper than a random one by 1 on average, unless a fixed `base` sets the scale
            already. `"trace"` keeps the trace (or sum) that `cost` has, and an index such as `1` or
            `(0, 0)` keeps that entry.
        bounds: `(lower, upper)` on a built-in model's parameters: numbers, arrays or None. For
            `MahalanobisCost` they are numbers, and bound the eigenvalues.
        ambiguity: An ambiguity set over the observations. The fit then minimises the gap under
            their worst reweighting.
        optimizer: Any optax optimiser, in place of the default of `minimize`. For a built-in model
            it steps in standardised coordinates, in which the parameters have length about 1.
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
    cost, weights = as_parameters(as_callable("cost", cost)), as_weights(weights, observed)
    if epsilon != 0:
        raise NotImplementedError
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
    if isinstance(bounds, list):
        bounds = tuple(bounds)
    found, checks = exact_fit(
        cost,
        observed,
        weights,
        normalization=normalization,
        bounds=as_data("bounds", bounds),
        ambiguity=ambiguity,
        optimizer=optimizer,
        batch_size=batch_size,
        key=key,
        max_steps=max_steps,
        progress=progress,
    )
    return raise_on_failure(found, checks) if throw else found
