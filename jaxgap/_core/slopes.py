"""Terms that are zero at an optimum, and count only for their derivatives."""

import jax
import jax.numpy as jnp
from jaxtyping import Array


@jax.custom_jvp
def slope_only(values: Array) -> Array:
    """Exactly zero, with the derivatives of `values`, which are computed only for those."""
    # The compiler drops the select, without which `vmap` batches this and its rule differently.
    return jnp.where(False, values, 0)


@slope_only.defjvp
def _keep_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return slope_only(*primals), *tangents
