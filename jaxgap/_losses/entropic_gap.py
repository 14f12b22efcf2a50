"""The entropic gap of an observation: epsilon times its divergence from the model's plan."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgap._core.broadcast import broadcast
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.numerics import divide, log_mass
from jaxgap._core.slopes import slope_only
from jaxgap._core.status import Check, Status, status_of
from jaxgap._costs.costs import CostModel
from jaxgap._data.observation import Observation
from jaxgap._data.tables import check_cells
from jaxgap._losses.exact_gap import Gaps
from jaxgap._solvers.transport.entropic import check_convergence, check_epsilon, entropic_value


def entropic_gaps(cost: CostModel, observed: Observation, epsilon: Float[Array, ""]) -> Gaps:
    """`entropic_gap` over the leading axes."""
    leaves, structure = jax.tree.flatten(observed)
    axes = [leaf.ndim - len(observed.batch_shape) for leaf in leaves]
    return broadcast(
        lambda *one: entropic_gap(cost, structure.unflatten(one), epsilon), axes, *leaves
    )


def entropic_gap(cost: CostModel, observed: Observation, epsilon: Float[Array, ""]) -> Gaps:
    """The Fenchel-Young loss per unit of mass. It never raises."""
    costs, amounts, cells = observed.costs(cost), observed.amounts(), observed.open_cells()
    checks = [*observed.checks(), check_epsilon(epsilon), check_costs(costs, amounts, cells)]
    dtype = jnp.result_type(costs, amounts)
    # A bad observation is swapped for an empty one, which keeps NaN out of a pooled gradient.
    valid = status_of(checks) == Status.OK
    epsilon = jnp.where(valid, epsilon, 1).astype(dtype)
    amounts = jnp.where(valid, amounts, 0).astype(dtype)
    costs = jnp.where(valid & cells, costs, jnp.inf).astype(dtype)

    seen = divide(amounts, amounts.sum())
    a, b = seen.sum(axis=1), seen.sum(axis=0)
    least, found = entropic_value(DoubleWord(costs), a, b, epsilon)
    log_product = log_mass(a)[:, None] + log_mass(b)[None]
    price = jnp.where(seen > 0, costs, 0) + epsilon * (log_mass(seen) - log_product)
    # The same number as the difference of the two objectives, but free of its cancellation.
    gap = epsilon * _divergence(seen, lax.stop_gradient(found.log_density) + log_product)
    gap = lax.stop_gradient(gap) + slope_only(jnp.sum(seen * price) - least)
    return Gaps(
        gap, lax.stop_gradient(found.column_duals), [*checks, check_convergence(found.converged)]
    )


def _divergence(seen: Float[Array, "... n m"], log_plan: Float[Array, "... n m"]) -> Array:
    """KL(seen, plan) for tables of equal mass, as a sum of terms that are never negative."""
    log_ratio = jnp.where(seen > 0, log_plan - log_mass(seen), 0)
    terms = jnp.where(seen > 0, seen * (jnp.expm1(log_ratio) - log_ratio), jnp.exp(log_plan))
    return jnp.maximum(terms, 0).sum(axis=(-2, -1))


def check_costs(
    costs: Float[Array, "n m"], amounts: Float[Array, "n m"], cells: Bool[Array, "n m"]
) -> Check:
    bad = cells & ~jnp.where(amounts > 0, jnp.isfinite(costs), costs > -jnp.inf)
    return check_cells(bad, "The cost is NaN or infinite at cell [{row}, {column}].")
