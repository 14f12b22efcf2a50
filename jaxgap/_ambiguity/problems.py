"""What is done for every set, one problem at a time: check, solve, check again, differentiate."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxgap._ambiguity import duality
from jaxgap._ambiguity.digits import Losses, centred, normalised
from jaxgap._ambiguity.duality import held
from jaxgap._ambiguity.results import SaddlePoint, WorstCase, as_checks
from jaxgap._ambiguity.tolerances import check_tolerance, rounding
from jaxgap._core.broadcast import broadcast
from jaxgap._core.envelope import envelope
from jaxgap._core.inputs import USE_FLOAT64
from jaxgap._core.slopes import slope_only
from jaxgap._core.status import Check, Status, nan_unless_ok, status_of
from jaxgap._core.sweep import sweep
from jaxgap._core.trees import quick_jit, replace

if TYPE_CHECKING:
    from jaxgap._ambiguity.base import AmbiguitySet

Result = TypeVar("Result")

_UNCERTIFIED = (
    "The worst case failed its own check. It must be a distribution in the set that spends the "
    "radius if the multiplier is positive. Its masses sum to {mass:.7g}, or NaN if one is "
    "negative. For a set of your own, check `maximize`. Otherwise give the losses and costs in "
    "units nearer to 1, or " + USE_FLOAT64
)


class Distance(NamedTuple):
    """A divergence, and the most that it may be in the set once rounding is allowed for."""

    value: Float[Array, "*batch"]
    limit: Float[Array, "*batch"]


@quick_jit
def worst_cases(
    ball: "AmbiguitySet", loss: Array, *remainders: Array
) -> tuple[WorstCase, list[Check]]:
    """`worst_case` for a float array of the right shape, or for its `as_words`. It never raises."""
    return _each_problem(_worst_case, ball, loss, *remainders)


@quick_jit
def distances(ball: "AmbiguitySet", q: Array, options: dict) -> tuple[Distance, list[Check]]:
    return _each_problem(partial(_distance, **options), ball, q)


def batched_fields(ball: "AmbiguitySet") -> dict[str, tuple[Array, str]]:
    """Each field that may have batch axes, with the names of its other axes."""
    fields = {name: (vars(ball).get(name), axes) for name, axes in ball.core_axes.items()}
    return {name: (array, axes) for name, (array, axes) in fields.items() if array is not None}


def loss_axes(ball: "AmbiguitySet") -> str:
    return ball.core_axes.get("loss", "support")


def axis_sizes(*arrays: tuple[Array, str]) -> dict[str, int]:
    return {
        name: size
        for array, axes in arrays
        for name, size in zip(axes.split()[::-1], array.shape[::-1], strict=False)
    }


def _each_problem(function: Callable[..., Result], ball: "AmbiguitySet", *words: Array) -> Result:
    """`function(set, p, checks, *words)` over the batch. Shared arrays are never copied."""
    fields, dtype = batched_fields(ball), words[0].dtype
    size = axis_sizes(*fields.values(), (words[0], loss_axes(ball)))[ball.core_axes["nominal"]]

    def one_problem(*arrays: Array) -> Result:
        own = dict(zip(fields, arrays[len(words) :], strict=True))
        p, checks = jnp.full(size, 1 / size, dtype), []
        if "nominal" in own:
            p, *checks = normalised("nominal", own["nominal"], dtype)
        own = {name: array.astype(dtype) for name, array in own.items()}
        failures = as_checks(replace(ball, **own).validate())
        # A bad number is swapped for a harmless one, which keeps NaN out of shared gradients.
        valid = status_of(failures) == Status.OK
        own = {name: x if x.ndim else jnp.where(valid, x, 1) for name, x in own.items()}
        if "radius" in own:
            own["radius"] = jnp.minimum(own["radius"], jnp.finfo(dtype).max)
        return function(replace(ball, **own), p, checks + failures, *arrays[: len(words)])

    arrays, axes = zip(*((word, loss_axes(ball)) for word in words), *fields.values(), strict=True)
    return broadcast(one_problem, [len(names.split()) for names in axes], *arrays)


def _worst_case(
    ball: "AmbiguitySet", p: Array, checks: list[Check], loss: Array, *remainders: Array
) -> tuple[WorstCase, list[Check]]:
    losses, finite = centred(loss, remainders, held(ball).reachable(lax.stop_gradient(p)))
    slopes, saddle = envelope(
        lambda saddle: slope_only(ball.lagrangian(p, losses.values, saddle)),
        lambda: _as_saddle(ball.maximize(p, losses.values), losses.values),
        ball.motion,
    )
    value, certificate = _certify(*held((ball, p, losses, saddle)))
    checks = [*checks, finite, *as_checks(saddle.failures), certificate]
    status = status_of(checks)
    value += slopes + _unknown_slopes(ball, p, losses.values, saddle, status == Status.OK)
    if saddle.multiplier is not None:
        dual = saddle.multiplier / losses.lift
    else:
        dual = (jnp.nan if saddle.level is None else saddle.level) / losses.lift + losses.centre
    answer = value / losses.lift + losses.centre, saddle.distribution, dual
    value, distribution, dual = (nan_unless_ok(part, status) for part in answer)
    return WorstCase(value, distribution, dual, status, saddle.plan), checks


def _as_saddle(found: SaddlePoint, loss: Array) -> SaddlePoint:
    if not isinstance(found, SaddlePoint):
        raise TypeError(f"`maximize` must return a `SaddlePoint`, not {type(found).__name__}.")
    parts = {}
    for name, shape in {"distribution": loss.shape, "multiplier": (), "level": ()}.items():
        if (part := getattr(found, name)) is not None:
            parts[name] = part = jnp.asarray(part, loss.dtype)
            if part.shape != shape:
                raise ValueError(f"`maximize` gave a {name} of shape {part.shape}, not {shape}.")
    return found._replace(**parts, failures=as_checks(found.failures))


def _certify(
    ball: "AmbiguitySet", p: Array, losses: Losses, saddle: SaddlePoint
) -> tuple[Float[Array, ""], Check]:
    """The distribution's expected loss, and the check that it is the worst case."""

    def terms(q: Array, loss: Array) -> tuple[Array, Array]:
        return jnp.where(q >= 0, q, jnp.nan), q * loss

    q, tolerance = saddle.distribution, check_tolerance(p.dtype)
    mass, value = sweep("sum sum", terms, q.ravel(), losses.values.ravel())
    bounded = jnp.clip(value, losses.lowest, losses.highest)
    certified = saddle.certified
    if certified is None:
        divergence, scale, _ = _measured(ball, p, q)
        size = jnp.sum(q * jnp.abs(losses.values))
        certified = duality.meets_radius(divergence - ball.radius, scale, saddle.multiplier, size)
    in_range = jnp.abs(value - bounded) <= tolerance * (losses.highest - losses.lowest)
    passed = certified & in_range & (jnp.abs(mass - 1) <= tolerance)
    return bounded, Check(~passed, Status.NOT_CONVERGED, _UNCERTIFIED, {"mass": mass})


def _unknown_slopes(
    ball: "AmbiguitySet", p: Array, loss: Array, saddle: SaddlePoint, solved: Bool[Array, ""]
) -> Float[Array, ""] | float:
    """Zero, which refuses those derivatives that the default Lagrangian would get wrong."""
    if sum("lagrangian" in vars(cls) for cls in type(ball).__mro__) > 1:
        return 0.0

    def arrays(tree: PyTree) -> list[Array]:
        return [p, *filter(eqx.is_inexact_array, jax.tree.leaves(tree))]

    if saddle.multiplier is None:
        return duality.no_slope(arrays(ball))
    others = arrays([field for name, field in vars(ball).items() if name != "radius"])
    ball, p, *point = held((ball, p, loss, saddle.distribution, saddle.multiplier))
    smooth = duality.is_stationary(lambda q: divergence_of(ball, p, q), *point)
    return duality.no_slope_if(solved & ~smooth, others)


def _distance(
    ball: "AmbiguitySet", p: Array, checks: list[Check], q: Array, **options: PyTree
) -> tuple[Distance, list[Check]]:
    q, valid = normalised("q", q, p.dtype)
    value, scale, failures = _measured(ball, p, q, **options)
    checks = [*checks, valid, *failures]
    limit = jnp.minimum(ball.radius + rounding(p.dtype) * scale, jnp.finfo(p.dtype).max)
    return Distance(nan_unless_ok(value, status_of(checks)), limit), checks


def divergence_of(ball: "AmbiguitySet", p: Array, q: Array) -> Float[Array, ""]:
    found = ball.measure(p, q)
    return found[0] if isinstance(found, tuple) else found


def _measured(
    ball: "AmbiguitySet", p: Array, q: Array, **options: PyTree
) -> tuple[Array, Array, list[Check]]:
    """`measure` in its long form."""
    found = ball.measure(p, q, **options)
    if isinstance(found, tuple):
        return found[0], found[1], as_checks(found[2])
    if jnp.shape(found) != ():
        raise ValueError(f"`measure` must give one number, not the shape {jnp.shape(found)}.")
    measure = partial(held(ball).measure, lax.stop_gradient(p), **options)
    return found, duality.sensitivity(measure, q) + lax.stop_gradient(ball.radius), []
