"""What a change in features does to a fitted table whose margins stay as they are.

This is the conditional general equilibrium of Anderson, Larch and Yotov (2018). A parameter moves
the fitted logits by its feature less the effects, which is the derivative of the solve.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgap._core.batching import map_problems
from jaxgap._core.numerics import contract, finite
from jaxgap._core.status import Check, Status
from jaxgap._data.featured import AbstractFeatured
from jaxgap._data.observation import along_one_axis
from jaxgap._fit.frames import as_data_frame, intervals
from jaxgap._fit.reports import by_label, computed, split
from jaxgap._fit.sample import Model
from jaxgap._solvers.layouts.base import AbstractLayout, Cells
from jaxgap._solvers.transport.entropic import check_convergence

_COLUMNS = "before", "after", "after_error", "change", "std_error"

_NO_ESTIMATE = "`changed` changes {culprits}, which separation has left without an estimate."
_OTHER_AMOUNTS = "`changed` must have the same amounts, weights and singles as `observed`."
_NOT_FINITE = "`changed` has a NaN or infinite feature."


class Counterfactual(NamedTuple):
    """What `Fit.counterfactual` found, as data frames with the labels in their first columns.

    Each has a `change` in logarithms, its `std_error`, and its interval from `lower` to `upper`.

    Attributes:
        flows: Each row's fitted amount `before` and `after`, with `after_error` for the latter. A
            row that was dropped stays empty.
        origins: The change in each origin's price index, or outward multilateral resistance.
        destinations: That in each destination's, or its inward resistance.

    Examples:
        >>> moves, abroad = [[40, 10], [10, 40]], 1 - np.eye(2)
        >>> flows = jg.Flows(abroad, moves, kind="counts")
        >>> found = jg.fit(jg.LinearCost([0]), flows, epsilon=1.0)
        >>> found.counterfactual(flows, jg.Flows(0 * abroad, moves)).flows.after.round().tolist()
        [25.0, 25.0, 25.0, 25.0]
    """

    flows: Any
    origins: Any
    destinations: Any


def counterfactual(
    model: Model,
    observed: Any,
    changed: Any,
    elasticity: float,
    reference: Any,
    freedom: Any,
    level: float,
    backend: str,
) -> Counterfactual:
    if not issubclass(type(observed), AbstractFeatured) or type(changed) is not type(observed):
        raise TypeError("`observed` and `changed` must be `Flows` that were built in the same way.")
    if not 0 < elasticity < np.inf:
        raise ValueError(f"`elasticity` is sigma - 1 and must be positive, not {elasticity!r}.")
    (places, labels), (others, other_labels) = (own.rows() for own in (observed, changed))
    keys = [key for key in ("market", "origin", "destination") if key in labels]
    same = (np.array_equal(labels[key], other_labels.get(key, ())) for key in keys)
    if not (np.array_equal(places, others) and all(same)):
        raise ValueError("`changed` must have the same allowed rows as `observed`, in one order.")
    if len(changed.names) != len(observed.names):
        raise ValueError(
            f"`changed` has the features {changed.names}, but the fit has {observed.names}. For a "
            "change that empties or adds a category, give its dummies as numbers in both tables."
        )
    flows, *prices = computed(_changes, model, along_one_axis(changed.unlabelled()))
    flows = {name: flows[name].ravel()[places].astype(float) for name in _COLUMNS}
    flows |= intervals(flows["change"], flows.pop("std_error"), freedom, level)
    sides = list(by_label(model, observed).values())[:2]
    prices = [
        own.reshape(-1, own.shape[-1])[at] / elasticity
        for own, (at, _) in zip(prices, sides, strict=True)
    ]
    if reference is not None:
        prices = _relative_to(reference, prices, [columns for _, columns in sides])
    frames = [labels | flows]
    for own, (_, columns) in zip(prices, sides, strict=True):
        change, slopes = own[:, 0].astype(float), own[:, 1:].astype(float)
        covariance = np.nan if model.covariance is None else np.asarray(model.covariance)
        errors = np.sqrt(np.maximum(np.sum(np.dot(slopes, covariance) * slopes, axis=1), 0))
        frames.append(columns | {"change": change} | intervals(change, errors, freedom, level))
    return Counterfactual(*(as_data_frame(frame, backend) for frame in frames))


def _relative_to(reference: Any, prices: list[np.ndarray], sides: list[dict]) -> list[np.ndarray]:
    markets = [own.get("market", [None] * len(at)) for own, at in zip(sides, prices, strict=True)]
    rows = zip(markets[1], sides[1]["destination"].tolist(), prices[1], strict=True)
    base = {
        market: own for market, label, own in rows if label == reference and np.isfinite(own[0])
    }
    if not set(markets[1]) <= set(base):
        raise ValueError(
            f"`reference` must be a destination with flows in every market, not {reference!r}."
        )
    origins, destinations = (np.array([base[market] for market in own]) for own in markets)
    return [prices[0] + origins, prices[1] - destinations]


@eqx.filter_jit
def _changes(
    model: Model, changed: Any
) -> tuple[tuple[dict[str, Array], Array, Array], list[Check]]:
    """The flows' columns, and each side's change in effects followed by its derivatives."""
    cost, (likelihood, logits, masses, checks) = model.cost, model.fitted()

    def terms(table: Any) -> Array:
        """The offsets, and then the logits' derivative in each parameter at fixed effects."""
        offsets, features = table.records().offsets, table.ordered(cost, table.features)
        offsets = jnp.zeros_like(features[0]) if offsets is None else offsets
        return jnp.moveaxis(jnp.concatenate([offsets[None], -features / model.epsilon]), 0, -1)

    old, new = (jax.vmap(terms)(own.in_full()) for own in (model.observed, changed))
    is_moved = (finite(new - old) != 0).any(range(old.ndim - 1))
    unknown, used = ~model.known & is_moved[1:], model.used[..., None]
    old, moved = jnp.where(used, old, 0)[..., 1:], jnp.where(used, new - old, 0)
    shift = moved[..., 0] + contract("...p,p->...", moved[..., 1:], cost.parameters)
    problems = likelihood.layout, likelihood.seen, logits, finite(shift), old, moved[..., 1:]
    after, slopes, prices, converged = map_problems(_solve, problems, 1)

    def errors(slopes: Array) -> Array:
        if model.covariance is None:
            return jnp.full_like(after, jnp.nan)
        variances = jnp.sum(contract("...p,pq->...q", slopes, model.covariance) * slopes, axis=-1)
        return jnp.sqrt(jnp.maximum(variances, 0))

    unit = masses / model.row_weights()
    flows = {"before": unit * jnp.exp(logits), "after": unit * jnp.exp(after)}
    flows["after_error"] = flows["after"] * errors(slopes[1])
    flows["change"] = jnp.where(model.used, after - logits, jnp.nan)
    flows["std_error"] = jnp.where(model.used, errors(slopes[1] - slopes[0]), jnp.nan)
    seen, kept = (jax.vmap(lambda one: one.amounts())(own) for own in (model.observed, changed))
    return (flows, *prices), [
        *checks,
        Check(~jnp.allclose(seen, kept, atol=0), Status.INVALID_INPUT, _OTHER_AMOUNTS),
        Check(~jnp.isfinite(moved).all(), Status.INVALID_INPUT, _NOT_FINITE),
        Check(unknown.any(), Status.UNBOUNDED, _NO_ESTIMATE, {}, cost.parameter_names(), unknown),
        check_convergence(converged),
    ]


def _solve(
    layout: AbstractLayout, seen: Cells, logits: Cells, shift: Cells, features: Array, moved: Array
) -> tuple[Cells, tuple[Array, Array], tuple[Array, ...], Array]:
    """The new logits; the derivatives of the old and the new; and the changes in the effects."""
    sides, cells = layout.sides(), logits > -jnp.inf
    after, converged = sides.fit(-(logits + shift), seen, jnp.ones((), logits.dtype))
    before_slopes = layout.absorb_each(features, jnp.exp(logits))
    after_slopes = sides.absorb_each(before_slopes + moved, jnp.exp(after))
    rises = (after - logits - shift)[..., None], after_slopes - before_slopes - moved
    prices = split(sides, jnp.concatenate(rises, axis=-1), cells, seen, jnp.nan)
    return after, (before_slopes, after_slopes), prices, converged
