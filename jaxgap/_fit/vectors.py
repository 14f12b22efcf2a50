"""A linear model's parameters as a vector. Of a symmetric matrix, that holds the upper triangle."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgap._core.numerics import symmetric
from jaxgap._costs.base import AbstractLinearCost


def entries(cost: AbstractLinearCost) -> np.ndarray:
    """Which of the flattened parameters make up the vector."""
    kept = np.ones(cost.parameters.shape, bool)
    return np.flatnonzero(np.triu(kept) if cost.cone == "semidefinite" else kept)


def to_vector(cost: AbstractLinearCost, values: Array) -> Array:
    """Of anything shaped like the parameters in its leading axes."""
    flat = values.reshape(cost.parameters.size, *values.shape[cost.parameters.ndim :])
    return flat[entries(cost)] if cost.cone == "semidefinite" else flat


def from_vector(cost: AbstractLinearCost, vector: Array) -> Array:
    return (
        symmetric(vector) if cost.cone == "semidefinite" else vector.reshape(cost.parameters.shape)
    )


def slopes_to_vector(cost: AbstractLinearCost, slopes: Array) -> Array:
    """`to_vector` for derivatives: an entry above the diagonal also stands for the one below."""
    if cost.cone == "semidefinite":
        diagonal = jnp.expand_dims(jnp.eye(len(slopes), dtype=bool), range(2, slopes.ndim))
        slopes = slopes + jnp.where(diagonal, 0, slopes.swapaxes(0, 1))
    return to_vector(cost, slopes)


def vector_names(cost: AbstractLinearCost) -> tuple[str, ...]:
    names = cost.parameter_names()
    return tuple(names[entry] for entry in entries(cost))
