"""The worst case over a Wasserstein ball whose samples may move anywhere."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int32, PyTree
from numpy.typing import ArrayLike

from jaxgap._ambiguity.ascent import ascend
from jaxgap._ambiguity.digits import as_weights, normalised
from jaxgap._ambiguity.duality import radius_term
from jaxgap._ambiguity.paths import Cost, Home, squared_distance
from jaxgap._ambiguity.point_set import move_costs
from jaxgap._core.broadcast import broadcast
from jaxgap._core.envelope import envelope
from jaxgap._core.inputs import USE_FLOAT64, as_floats, as_numbers, working_dtype
from jaxgap._core.labels import Aligner, names_of
from jaxgap._core.precision import as_points, in_float64
from jaxgap._core.programs import releasing_programs
from jaxgap._core.slopes import slope_only
from jaxgap._core.status import Check, Status, nan_unless_ok, raise_on_failure, status_of
from jaxgap._core.trees import as_callable, is_table, quick_jit
from jaxgap._costs.base import AbstractCost, CostLike, pair_cost
from jaxgap._costs.wrapped import CallableCost, as_cost

# A cost that grows as a higher power of a move than this has no slope where the move begins.
_STRAIGHT = 1.01

_BAD_RADIUS = "`radius` is {radius:g}, but must be zero or more."
_BAD_POINTS = "`x` must be finite, but holds NaN or infinity. Give padding a weight of zero."
_OUTSIDE = "`x` must lie within `bounds`, which are `(lower, upper)` and hold no NaN."
_BAD_LOSS = "`loss` must be finite at the samples themselves, but is NaN or infinite at one."
_DEAR_STAY = (
    "Staying put costs {stay:g} on average, and the radius of {radius:g} must cover that. Use a "
    "cost that is zero from a point to itself."
)
_GROWING = (
    "The worst case was still growing at the limit of the search, so it is likely to be infinite, "
    "as when the loss grows faster than the cost, or has a pole. Pass `bounds` within which the "
    "loss is finite, or a cost that grows faster."
)
_UNCERTIFIED = (
    "The worst case failed its own check. Give the loss and the cost in units nearer to 1, or "
    + USE_FLOAT64
)


class NearbyWorstCase(eqx.Module):
    """A distribution in the ball, as two weighted copies of each sample. A failure holds NaN.

    Attributes:
        value: Its expected loss, which is a lower bound on the ball's supremum.
        points: Where the copies lie: like `x`, with an axis of two after that of the samples.
        distribution: Their masses. Few samples, often only one, have mass in both places.
        multiplier: The slope of the value in the radius.
        status: A `Status` for each radius.

    Examples:
        >>> worst = jg.worst_case_nearby(lambda x: x, [0, 1], radius=0.25)
        >>> (worst.distribution * worst.points).sum(axis=1).round(2).tolist()
        [0.25, 0.75]
    """

    value: Float[Array, "*batch"]
    points: PyTree[Float[Array, "..."]]
    distribution: Float[Array, "*batch n 2"]
    multiplier: Float[Array, "*batch"]
    status: Int32[Array, "*batch"]


@releasing_programs
def worst_case_nearby(
    loss: Callable[..., ArrayLike],
    x: PyTree,
    *fixed: PyTree,
    radius: ArrayLike,
    cost: CostLike | None = None,
    bounds: tuple[PyTree, PyTree] | None = None,
    weights: ArrayLike | None = None,
    throw: bool = True,
) -> NearbyWorstCase:
    """The greatest mean loss found by moving the samples, at a mean cost of at most `radius`.

    It follows the loss's gradient to candidates, and spends the budget on them exactly. So the
    value is attained in the ball, and is a lower bound on the supremum: a tight one for linear
    models, and a local one in general. It has a gradient in every argument, and in whatever `loss`
    and `cost` close over. Other derivatives are refused.

    Args:
        loss: `loss(x_i, *fixed_i)`, one number for one sample. A move at which it is NaN or
            infinite is not made. As with `jax.jit`, each new function is compiled.
        x: What moves: an array or a pytree of them, with the samples along the first axis.
        *fixed: What does not, such as labels, with the samples along the first axis.
        radius: The budget, in the unit of the cost. An array of them is a batch.
        cost: Any cost model, or a function of two samples, each flattened to a vector. The default
            is the squared distance, so that `radius` is a type-2 Wasserstein distance squared.
        bounds: `(lower, upper)`. Each is None, or broadcasts against `x`, or is a pytree like it.
            Equal bounds hold a coordinate still.
        weights: Weights or counts, of shape `(n,)`. A sample of weight zero is padding.
        throw: If False, a failed problem gets NaN and its own `status` instead of raising.

    Raises:
        TypeError: If `loss` or `cost` is not callable.
        ValueError: If shapes or labels disagree.
        SolveError: On a bad value; or, as `NOT_CONVERGED`, if the value still grows at the limit
            of the search.

    Examples:
        >>> def error(x, y):
        ...     return (2 * x - y) ** 2
        >>> round(float(jg.worst_case_nearby(error, [0, 1], [1, 1], radius=0.25).value), 3)
        4.0
    """
    loss, align = as_callable("loss", loss, "one sample"), Aligner()
    x = jax.tree.map(_as_real, _read("x", x, align))
    fixed = _read("fixed", fixed, align)
    if weights is not None:
        weights = as_weights("weights", align("weights", weights, "samples"))
    _check_samples(x, fixed, weights)
    model = None if cost is None else _in_order(as_cost("cost", cost), align)
    problem = _Problem(loss, model, x, fixed, _as_bounds(bounds, x, align), weights)
    solve = partial(in_float64, _solve) if any(map(_is_strained, jax.tree.leaves(x))) else _solve
    found, checks = solve(problem, as_floats("radius", radius))
    return raise_on_failure(found, checks) if throw else found


class _Problem(NamedTuple):
    loss: Callable[..., ArrayLike]
    model: AbstractCost | None
    x: PyTree
    fixed: tuple
    bounds: tuple[PyTree, PyTree] | None
    weights: Array | None


def _read(name: str, tree: PyTree, align: Aligner) -> PyTree:
    """Host data stays on the host, unrounded. Only the columns of `x` itself are coordinates."""

    def read(path: tuple, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        columns = name + "".join(jax.tree_util.keystr(path).split()) if path else "coordinates"
        return as_numbers(name, align(name, leaf, f"samples {columns}"))

    return jax.tree.map_with_path(read, tree, is_leaf=is_table)


def _as_real(leaf: Array | np.ndarray) -> Array | np.ndarray:
    wide = isinstance(leaf, np.ndarray) and leaf.dtype.itemsize + (leaf.dtype.kind in "iu") > 4
    return leaf.astype(float, copy=False) if wide else as_floats("x", leaf)


def _is_strained(leaf: Array | np.ndarray) -> bool:
    """Whether float32 would blur these samples, as it does timestamps."""
    return (
        isinstance(leaf, np.ndarray) and as_points("x", leaf.reshape(len(leaf), -1))[1] is not None
    )


def _check_samples(x: PyTree, fixed: tuple, weights: Array | None) -> None:
    shapes = [leaf.shape for leaf in jax.tree.leaves(x)]
    if not shapes or any(not shape or 0 in shape for shape in shapes):
        raise ValueError(f"`x` needs samples along its first axis, but has the shapes {shapes}.")
    count = shapes[0][0]
    for name, tree in {"x": x, "fixed": fixed}.items():
        for leaf in jax.tree.leaves(tree):
            if leaf.shape[:1] != (count,):
                raise ValueError(
                    f"`x` has {count} samples, but an array in `{name}` has shape {leaf.shape}. "
                    "Let `loss` close over whatever the samples share."
                )
    if weights is not None and weights.shape != (count,):
        raise ValueError(f"`x` has {count} samples, but `weights` has shape {weights.shape}.")


def _in_order(model: AbstractCost, align: Aligner) -> AbstractCost:
    """The model, reading a data frame's columns by the names that it was fitted to."""
    expected, names = model.labels("x"), names_of(align.labels("coordinates"))
    if expected is None or names is None:
        return model
    order = expected.places_in(names, "The cost and the coordinates of `x`")
    return model if order is None else CallableCost(jax.tree_util.Partial(_picked, model, order))


def _picked(model: AbstractCost, order: Array, x: Array, y: Array) -> Array:
    return model(x[order], y[order])


def _as_bounds(bounds: Any, x: PyTree, align: Aligner) -> tuple[PyTree, PyTree] | None:
    """Each as a pytree like `x`."""
    if bounds is None:
        return None
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError("`bounds` must be a pair `(lower, upper)`, of which either may be None.")

    def spread(default: float, bound: Any, part: PyTree) -> PyTree:
        axes = "coordinates" if np.ndim(bound) == 1 else "samples coordinates"
        bound = as_numbers("bounds", default if bound is None else align("bounds", bound, axes))
        for leaf in jax.tree.leaves(part):
            sizes = zip(bound.shape[::-1], leaf.shape[::-1], strict=False)
            if bound.ndim > leaf.ndim or any(own not in (1, size) for own, size in sizes):
                raise ValueError(
                    f"`bounds` has shape {bound.shape}, which does not broadcast to the shape "
                    f"{leaf.shape} of `x`."
                )
        return jax.tree.map(lambda _: _as_real(bound), part)

    lower, upper = (
        jax.tree.map(partial(spread, default), end, x, is_leaf=lambda b: b is None or is_table(b))
        for default, end in zip((-np.inf, np.inf), bounds, strict=True)
    )
    return lower, upper


@quick_jit
def _solve(problem: _Problem, radius: Array) -> tuple[NearbyWorstCase, list[Check]]:
    return broadcast(partial(_one_radius, problem), [0], radius)


def _one_radius(problem: _Problem, radius: Array) -> tuple[NearbyWorstCase, list[Check]]:
    p, homes, fixed, unravel, checks = _flattened(problem)
    x, radius = homes.x, jnp.minimum(radius.astype(p.dtype), jnp.finfo(p.dtype).max)
    model = problem.model or CallableCost(squared_distance)

    def losses(points: Float[Array, "n d"]) -> Float[Array, " n"]:
        values = jax.vmap(lambda one, own: problem.loss(unravel(one), *own))(points, fixed)
        if (values := as_floats("loss", values)).size != len(p):
            raise ValueError(f"`loss` must give one number a sample, not {values.shape[1:]}.")
        return values.reshape(len(p)).astype(p.dtype)

    def added_cost(x: Array, y: Array) -> Array:
        return (pair_cost(model, x, y) - pair_cost(model, x, x)).astype(p.dtype)

    def solve() -> tuple:
        stay = jnp.sum(p * jax.vmap(partial(pair_cost, model))(x, x)).astype(p.dtype)
        cost = squared_distance if problem.model is None else added_cost
        budget = jnp.fmax(radius - stay, 0)
        best, growing = ascend(losses, cost, homes, p, budget)
        share = jnp.where(best.moves, best.share, 0)
        # A copy without mass lies with the other, so that its loss and slopes are ordinary.
        first = jnp.where((share > 0)[:, None], best.lead.point, best.cheap.point)
        share = jnp.where(jnp.all(first == best.cheap.point, axis=1), 1, share)
        points = jnp.stack([first, jnp.where((share < 1)[:, None], best.cheap.point, first)])
        sudden = (budget == 0) & (best.price > 0) & _starts_flat(cost, x, best.lead.point)
        failures = [
            Check(~jnp.isfinite(losses(x)).all(), Status.INVALID_INPUT, _BAD_LOSS),
            Check(~(stay <= radius), Status.INVALID_INPUT, _DEAR_STAY, {"stay": stay, **details}),
            Check(growing, Status.NOT_CONVERGED, _GROWING),
            Check(~best.certified, Status.NOT_CONVERGED, _UNCERTIFIED),
        ]
        price = jnp.where(sudden, jnp.inf, best.price)
        return points, jnp.stack([share, 1 - share]), price, failures

    def lagrangian(optimum: tuple) -> Float[Array, ""]:
        points, shares, price, _ = optimum
        points = jax.vmap(partial(_following, homes))(points)
        spent = jnp.sum(p[None] * shares * jax.vmap(partial(move_costs, model, x))(points))
        value = jnp.sum(p[None] * shares * jax.vmap(losses)(points))
        return value + slope_only(radius_term(price, radius, spent))

    details = {"radius": radius}
    value, (points, shares, price, failures) = envelope(lagrangian, solve, "unknown")
    checks = [Check(~(radius >= 0), Status.INVALID_INPUT, _BAD_RADIUS, details), *checks, *failures]
    checks.append(Check(~jnp.isfinite(value), Status.NOT_CONVERGED, _UNCERTIFIED))
    status = status_of(checks)
    value, points, masses, price = (
        nan_unless_ok(part, status) for part in (value, points, p[None] * shares, price)
    )
    points = jax.vmap(jax.vmap(unravel), 1)(points)
    return NearbyWorstCase(value, points, masses.T, price, status), checks


def _flattened(problem: _Problem) -> tuple[Array, Home, tuple, Callable, list[Check]]:
    """The masses; each sample as a vector; what is fixed; how to undo that; and any failures."""
    leaves = jax.tree.leaves(problem.x)
    count, dtype = len(leaves[0]), jnp.result_type(*map(working_dtype, leaves))
    _, unravel = ravel_pytree(jax.tree.map(lambda leaf: leaf[0], problem.x))

    def flat(tree: PyTree) -> Float[Array, "n d"]:
        parts = zip(jax.tree.leaves(tree), leaves, strict=True)
        rows = [jnp.broadcast_to(part, like.shape).reshape(count, -1) for part, like in parts]
        return jnp.concatenate([part.astype(dtype) for part in rows], axis=1)

    homes = Home(flat(problem.x), problem.bounds and tuple(map(flat, problem.bounds)))
    p, fixed, checks = jnp.full(count, 1 / count, dtype), problem.fixed, []
    if problem.weights is not None:
        p, *checks = normalised("weights", problem.weights, dtype)
        # Padding may hold anything, so a real sample stands in for it.
        rows = jnp.where(p > 0, jnp.arange(count), jnp.argmax(p))
        homes, fixed = jax.tree.map(lambda leaf: leaf[rows], (homes, fixed))
    checks.append(Check(~jnp.isfinite(homes.x).all(), Status.INVALID_INPUT, _BAD_POINTS))
    checks.append(Check(jnp.any(homes.clip(homes.x) != homes.x), Status.INVALID_INPUT, _OUTSIDE))
    return p, homes, fixed, unravel, checks


def _following(homes: Home, points: Float[Array, "n d"]) -> Float[Array, "n d"]:
    """The points, moving with their samples, or with the bounds that stopped them."""
    anchors, moved = homes.x, jnp.any(points != homes.x, axis=1, keepdims=True)
    for bound in homes.bounds or ():
        anchors = jnp.where(moved & (points == bound), bound, anchors)
    return points + slope_only(anchors)


def _starts_flat(cost: Cost, x: Array, points: Array) -> Bool[Array, ""]:
    """Whether short moves cost next to nothing, so that the first of a budget buys most."""
    paid, slopes = jax.vmap(jax.value_and_grad(cost, 1))(x, points)
    return jnp.nansum(slopes * (points - x)) > _STRAIGHT * paid.sum()
