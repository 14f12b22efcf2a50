"""Projections onto bounds and a normalising plane."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxgap._core.inputs import as_floats
from jaxgap._core.numerics import divide
from jaxgap._core.search import Bracket, End, search
from jaxgap._core.spectra import clip_eigenvalues
from jaxgap._core.status import Check, Status, raise_on_failure
from jaxgap._core.trees import as_data, as_parameters

_NO_CONTRAST = (
    "No parameters within the bounds make the observations cheaper than the references by 1. "
    "Choose references that differ from the observations, or widen the bounds."
)


class Region(eqx.Module):
    """Bounds, cut by the plane `sum(normal * point) == level`. Calling it projects a point.

    With `spectral` the point is a symmetric matrix, and the bounds are on its eigenvalues. The
    normal has length one, or is zero for no plane.
    """

    lower: Array
    upper: Array
    normal: Array
    level: Float[Array, ""]
    spectral: bool = eqx.field(static=True, default=False)

    def clip(self, point: Array) -> Array:
        """The nearest point within the bounds."""
        if self.spectral:
            return clip_eigenvalues((point + point.T) / 2, self.lower, self.upper)
        return jnp.where(
            point < self.lower, self.lower, jnp.where(point > self.upper, self.upper, point)
        )

    def miss(self, point: Array) -> Float[Array, ""]:
        """The signed distance from the plane."""
        return jnp.sum(self.normal * point) - self.level

    def meets_plane(self, point: Array) -> Array:
        """False for a projected point only when the region is empty."""
        size = jnp.sum(jnp.abs(self.normal * point)) + jnp.abs(self.level)
        return jnp.abs(self.miss(point)) <= 1e-3 * size

    def __call__(self, point: Array) -> Array:
        # The projection is the clipped point, after a shift along the normal that meets the plane.
        shift, tangent = lax.stop_gradient(self)._find_shift(lax.stop_gradient(point))
        clipped = self.clip(point + shift * self.normal)
        # A Newton step of length zero gives the shift its derivative.
        miss = self.miss(clipped)
        slope = jnp.sum(self.normal * tangent)
        return clipped - divide(miss - lax.stop_gradient(miss), slope) * tangent

    def _find_shift(self, point: Array) -> tuple[Array, Array]:
        """The shift, and how the clipped point moves with it. One step, unless a bound is met."""
        eps = jnp.finfo(point.dtype).eps

        def probe(shift: Array, _: Bracket) -> tuple[End, Array]:
            clipped, tangent = jax.jvp(self.clip, (point + shift * self.normal,), (self.normal,))
            miss = self.miss(clipped)
            close = ~(jnp.abs(miss) > 8 * eps * jnp.sum(jnp.abs(self.normal * clipped)))
            # Newton's step; or, where the bounds hold the point still, a stride that doubles.
            stride = jnp.sign(miss) * (jnp.abs(miss) + jnp.abs(shift))
            slope = jnp.sum(self.normal * tangent)
            guess = shift - jnp.where(slope > 0, miss / slope, stride)
            return End(shift, (guess, close, tangent)), miss < 0

        # Beyond this, rounding could pass an empty region off as one that meets the plane.
        limit = (jnp.linalg.norm(point) + jnp.abs(self.level)) / eps ** (
            0.6 if self.spectral else 2
        )
        start = (-self.miss(point), jnp.array(False), self.normal)
        ends = Bracket(End(-limit, start), End(limit, start))
        end = search(probe, lambda bracket: bracket.latest.found[:2], ends).latest
        return end.point, end.found[2]


def plane(normal: Array, level: ArrayLike) -> tuple[Array, Array]:
    """The same plane with a normal of length one, or zeros if there is none."""
    length = jnp.linalg.norm(normal)
    return divide(normal, length), divide(jnp.asarray(level, normal.dtype), length)


def as_bounds(bounds: Any, like: Array, lower: float = -jnp.inf) -> tuple[Array, Array]:
    """`(lower, upper)` as arrays shaped `like`, from a pair of numbers, arrays or None."""
    if bounds is not None and (not hasattr(bounds, "__len__") or len(bounds) != 2):
        raise ValueError(f"`bounds` must be a pair (lower, upper), not {bounds!r}.")
    ends = []
    for end, default in zip(
        (None, None) if bounds is None else bounds, (lower, jnp.inf), strict=True
    ):
        end = as_floats("bounds", default if end is None else end)
        if end.shape not in ((), like.shape):
            raise ValueError(f"`bounds` has shape {end.shape}, but needs () or {like.shape}.")
        ends.append(jnp.broadcast_to(end.astype(like.dtype), like.shape))
    return jnp.maximum(ends[0], lower), ends[1]


def check_bounds(lower: Array, upper: Array) -> Check:
    message = (
        "`bounds` is empty or NaN: a lower end lies above its upper end (or zero, for a metric)."
    )
    return Check(~(lower <= upper).all(), Status.INVALID_INPUT, message)


def reference_projection(
    objective: Callable[..., Any],
    params: PyTree,
    observed: PyTree,
    references: PyTree,
    *args: Any,
    bounds: Any = None,
) -> Callable[[PyTree], PyTree]:
    """A `project` for `minimize` that sets the scale of a gap loss from reference decisions.

    It holds `mean(objective(references) - objective(observed)) == 1`. The objective must be affine
    in the parameters, and the problem then stays convex.

    Args:
        objective: `objective(params, z, *args)`, as for `make_gap_loss`.
        params: Parameters of the right shape.
        observed: The observed decisions, along a leading axis.
        references: For each, a feasible decision that is worse on the whole, such as a random one.
        args: The objective's further arguments, with the same leading axis.
        bounds: `(lower, upper)` for the flattened parameters: numbers, vectors or None.

    Examples:
        >>> project = jg.reference_projection(jnp.dot, [0, 0], [[1, 0]], [[0, 1]], bounds=(0, None))
        >>> project(jnp.array([0.0, 3.0])).round(3).tolist()
        [1.0, 2.0]
    """
    learned, rest = eqx.partition(as_parameters(params), eqx.is_inexact_array)
    flat, unravel = ravel_pytree(learned)
    observed, references, args = as_data("observed", (observed, references, args))

    def saving(flat: Array) -> Array:
        cost_of = eqx.filter_vmap(
            lambda z, *own: objective(eqx.combine(unravel(flat), rest), z, *own)
        )
        return jnp.mean(cost_of(references, *args) - cost_of(observed, *args))

    @jax.jit
    def build(flat: Array) -> tuple[Region, list[Check]]:
        fixed, normal = jax.value_and_grad(saving)(jnp.zeros_like(flat))
        region = Region(*as_bounds(bounds, flat), *plane(normal, 1 - fixed))
        feasible = region.meets_plane(region(flat)) & (region.normal != 0).any()
        empty = Check(~feasible, Status.INFEASIBLE, _NO_CONTRAST)
        return region, [check_bounds(region.lower, region.upper), empty]

    return jax.tree_util.Partial(_project_flattened, raise_on_failure(*build(flat)))


@eqx.filter_jit
def _project_flattened(region: Region, params: PyTree) -> PyTree:
    learned, rest = eqx.partition(params, eqx.is_inexact_array)
    flat, unravel = ravel_pytree(learned)
    return eqx.combine(unravel(region(flat)), rest)
