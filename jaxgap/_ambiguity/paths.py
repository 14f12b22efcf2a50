"""Along which path a sample gains most for what it pays, when only the loss's gradient is known.

A cost is a black box, so several paths are tried, each the best for one shape of cost: round,
square or diamond once every coordinate is measured in its own unit, or whatever the cost's own
curvature says. Everything here is for one sample.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxgap._ambiguity.smooth import newton_in_logs
from jaxgap._core.conjugate_gradients import conjugate_gradients
from jaxgap._core.numerics import divide, finite
from jaxgap._core.search import Bracket, End, search

# A length is good enough once its cost is within this share of the one wanted.
_NEAR = 1e-3
# A length lies within this factor of its first guess, even along a coordinate that costs nothing.
_FARTHEST = 2.0**30
# Finding each coordinate's unit takes their number squared, so more than this many share one.
_MOST_UNITS = 1024
_CURVATURE_STEPS = 16

Vector = Float[Array, " d"]
Cost = Callable[[Vector, Vector], Float[Array, ""]]


class Home(NamedTuple):
    """Where a sample lies, and its lower and upper bounds, if any."""

    x: Vector
    bounds: tuple[Vector, ...] | None

    def clip(self, point: Vector) -> Vector:
        return point if self.bounds is None else jnp.clip(point, *self.bounds)


class Path(NamedTuple):
    """Each coordinate waits for its `delay`, and then moves at its `velocity` up to its bound."""

    velocity: Vector
    delay: Vector | None = None

    def at(self, home: Home, length: Array) -> Vector:
        if self.delay is not None:
            length = jnp.sign(length) * jnp.maximum(jnp.abs(length) - self.delay, 0)
        return home.clip(home.x + rounded(length * self.velocity))


def rounded(product: Array) -> Array:
    """Kept from fusing with a sum, so that a point is the same wherever XLA computes it."""
    return jnp.minimum(product, jnp.finfo(product.dtype).max)


def squared_distance(x: Vector, y: Vector) -> Float[Array, ""]:
    return jnp.sum((x - y) ** 2)


def units_of(cost: Cost, x: Vector, spread: Vector, level: Array) -> Vector:
    """How far each coordinate moves, alone, for this cost."""
    if cost is squared_distance:
        return jnp.full_like(x, jnp.sqrt(level))

    def unit(direction: Vector, guess: Array) -> Array:
        return _length(lambda length: cost(x, x + length * direction), level, guess)

    if len(x) > _MOST_UNITS:
        return jnp.full_like(x, unit(jnp.full_like(x, len(x) ** -0.5), spread.mean()))
    return jax.vmap(unit)(jnp.eye(len(x), dtype=x.dtype), spread)


def steepest(
    cost: Cost, units: Vector, home: Home, slope: Vector, point: Vector, level: Array
) -> tuple[Path, Float[Array, ""]]:
    """The path that gains most for the cost `level`, and its length there. `point` is a guess."""
    slope, move = _direction(slope * units), divide(point - home.x, units)
    guess = jnp.sum(move * _direction(move))
    guess = jnp.where(guess > 0, guess, 1)

    def measured(path: Path) -> tuple[Array, Array]:
        length = _length(lambda length: cost(home.x, path.at(home, length)), level, guess)
        return length, jnp.sum(slope * divide(path.at(home, length) - home.x, units))

    if cost is squared_distance:
        path = Path(slope * units)
        return path, guess if home.bounds is None else measured(path)[0]
    start = jnp.where(jnp.any(move != 0), move, slope)
    curved = _by_curvature(lambda move: cost(home.x, home.x + move * units), start, slope)
    directions = jnp.stack([slope, _direction(jnp.sign(slope)), curved, jnp.sign(slope)])
    delays = jnp.zeros_like(directions).at[-1].set(_in_turn(home, units, slope))
    paths = Path(directions * units[None], delays)
    lengths, gains = jax.vmap(measured)(paths)
    best = jnp.argmax(finite(gains))
    return jax.tree.map(lambda each: each[best], (paths, lengths))


def _direction(vector: Vector) -> Vector:
    """Of length one, however small or large, or zero."""
    vector = finite(vector)
    vector = finite(divide(vector, jnp.abs(vector).max()))
    return divide(vector, jnp.sqrt(jnp.sum(vector**2)))


def _length(cost: Callable[[Array], Array], level: Array, guess: Array) -> Float[Array, ""]:
    """Where a growing cost reaches `level`, or stops growing. Two probes suffice for a power."""

    def probe(length: Array, _: Bracket) -> tuple[End, Array]:
        paid, slope = jax.value_and_grad(cost)(length)
        stopped = (slope == 0) & (paid > 0) & (paid < level)
        close = stopped | (jnp.abs(paid - level) <= _NEAR * level)
        following = jnp.where(close, length, newton_in_logs(length, paid, length * slope, level))
        return End(length, (following, close)), paid < level

    def propose(bracket: Bracket) -> tuple[Array, Array]:
        following, close = bracket.latest.found
        return following, close | (bracket.high.point <= (1 + _NEAR) * bracket.low.point)

    start = guess, jnp.asarray(False)
    ends = Bracket(End(guess / _FARTHEST, start), End(guess * _FARTHEST, start))
    return search(probe, propose, ends).latest.point


def _by_curvature(cost: Callable[[Vector], Array], move: Vector, slope: Vector) -> Vector:
    """A Newton step towards the move at which the cost's gradient is parallel to the loss's."""
    paid, rate = jax.value_and_grad(cost)(move)
    # To this power a norm and its square alike are quadratic, and so the step is exact.
    power = lax.stop_gradient(2 * paid / jnp.sum(move * rate))
    rate, curvature = jax.vjp(jax.grad(lambda move: (cost(move) / paid) ** power), move)
    missing = slope * jnp.sum(rate * _direction(rate)) - rate
    step, _ = conjugate_gradients(
        lambda column: curvature(column[:, 0])[0][:, None],
        missing[:, None],
        jnp.ones_like(missing[:, None]),
        _NEAR,
        min(len(move), _CURVATURE_STEPS),
    )
    return _direction(move + step[:, 0])


def _in_turn(home: Home, units: Vector, slope: Vector) -> Vector:
    """The delays by which each coordinate starts once the steeper ones have met their bounds."""
    if home.bounds is None:
        return jnp.where(jnp.arange(len(slope)) == jnp.argmax(jnp.abs(slope)), 0, jnp.inf)
    room = jnp.abs(jnp.where(slope < 0, *home.bounds) - home.x) / units
    order = jnp.argsort(-jnp.abs(slope))
    return jnp.zeros_like(room).at[order[1:]].set(jnp.cumsum(room[order[:-1]]))
