"""Keeping a metric a metric."""

from typing import TypeVar

import jax.numpy as jnp

from jaxgap._core.spectra import clip_eigenvalues
from jaxgap._core.trees import quick_jit
from jaxgap._costs.base import AbstractLinearCost

Metric = TypeVar("Metric", bound=AbstractLinearCost)


def project_metric(cost: Metric) -> Metric:
    """The nearest metric: weights made non-negative, or a matrix positive semidefinite.

    Apply it after each step of a training loop of your own, or pass it to `minimize` as `project`.

    Raises:
        TypeError: If the model has no `cone`.

    Examples:
        >>> jg.project_metric(jg.DiagonalCost([2, -1])).weights.tolist()
        [2.0, 0.0]
    """
    if getattr(cost, "cone", "free") == "free":
        raise TypeError(
            f"`DiagonalCost` and `MahalanobisCost` are metrics, but {type(cost).__name__} is not."
        )
    return _nearest_metric(cost)


@quick_jit
def _nearest_metric(cost: Metric) -> Metric:
    values = cost.parameters
    if cost.cone == "non_negative":
        return cost.with_parameters(jnp.where(values < 0, 0, values))
    zero = jnp.zeros((), values.dtype)
    return cost.with_parameters(clip_eigenvalues((values + values.T) / 2, zero, zero + jnp.inf))
