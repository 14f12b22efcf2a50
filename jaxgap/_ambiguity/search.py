"""The one scalar search: where a monotone function changes sign, to the last bit if need be."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgap._loops import while_loop
from jaxgap._trees import select

# Guesses get this many steps to themselves. From then on every other step is a bisection.
_TRUSTED_STEPS = 12


class End(NamedTuple):
    """A point, and whatever the probe found there."""

    point: Float[Array, ""]
    found: Any = None


class Bracket(NamedTuple):
    """Two ends with the root between them. `rose` tells whether the last probe became `low`."""

    low: End
    high: End
    rose: Bool[Array, ""] | bool = True

    @property
    def latest(self) -> End:
        return select(jnp.asarray(self.rose), self.low, self.high)


def search(
    probe: Callable[[Array, Bracket], tuple[End, Array]],
    propose: Callable[[Bracket], tuple[Array, Array]],
    start: Bracket,
) -> Bracket:
    """Narrow a bracket until `propose` is content, or until no float lies between its ends.

    `probe(point, bracket)` gives a new end, and whether it is below the root. `propose(bracket)`
    gives the next point, and whether the search is over. A guess that is NaN or outside the bracket
    is replaced by a bisection of the floats' bits, which bounds the steps whatever the scale.
    """
    dtype = start.low.point.dtype
    most_steps = _TRUSTED_STEPS + 2 * jnp.finfo(dtype).bits

    def plan(bracket: Bracket, steps: Array) -> tuple[Bracket, Array, Array, Array]:
        guess, settled = propose(bracket)
        low, high, wanted = _rank(bracket.low.point), _rank(bracket.high.point), _rank(guess)
        trusted = (low <= wanted) & (wanted <= high) & ((steps < _TRUSTED_STEPS) | (steps & 1 == 1))
        middle = (low >> 1) + (high >> 1)
        rank = jnp.clip(jnp.where(trusted, wanted, middle), low + 1, high - 1)
        return (
            bracket,
            _unrank(rank, dtype),
            ~settled & (low + 1 < high) & (steps < most_steps),
            steps,
        )

    def step(state: tuple[Bracket, Array, Array, Array]) -> tuple[Bracket, Array, Array, Array]:
        bracket, point, _, steps = state
        end, below = probe(point, bracket)
        low, high = select(below, (end, bracket.high), (bracket.low, end))
        return plan(Bracket(low, high, below), steps + 1)

    return while_loop(lambda state: state[2], step, plan(start, jnp.int32(0)))[0]


def float_below(point: Float[Array, ""]) -> Float[Array, ""]:
    return _unrank(_rank(point) - 1, point.dtype)


def _rank(point: Float[Array, ""]) -> Int[Array, ""]:
    """Number the floats in order, with both zeros at 0 and NaN beyond the infinities."""
    bits = lax.bitcast_convert_type(point, jnp.dtype(f"int{jnp.finfo(point.dtype).bits}"))
    return jnp.where(bits < 0, jnp.iinfo(bits.dtype).min - bits, bits)


def _unrank(rank: Int[Array, ""], dtype: Any) -> Float[Array, ""]:
    bits = jnp.where(rank < 0, jnp.iinfo(rank.dtype).min - rank, rank)
    return lax.bitcast_convert_type(bits, dtype)
