"""The one scalar search: where a monotone function changes sign, to the last bit if need be."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from jaxgap._core.loops import while_loop
from jaxgap._core.numerics import rank, unrank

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
        return optax.tree.where(jnp.asarray(self.rose), self.low, self.high)


def search(
    probe: Callable[[Array, Bracket], tuple[End, Array]],
    propose: Callable[[Bracket], tuple[Array, Array]],
    start: Bracket,
) -> Bracket:
    """Narrow a bracket until `propose` is content, or until no float lies between its ends.

    `probe(point, bracket)` gives a new end, and whether it is below the root. `propose(bracket)`
    gives the next point, and whether the search is over. A guess that is NaN or outside the bracket
    is replaced by a bisection of the floats' bits, which bounds the steps whatever the scale.

    A probe that cannot tell the side may give the low end's point again, with a better `found`.
    """
    most_steps = _TRUSTED_STEPS + 3 * jnp.finfo(start.low.point.dtype).bits

    def plan(bracket: Bracket, steps: Array) -> tuple[Bracket, Array, Array, Array]:
        guess, settled = propose(bracket)
        low, high, wanted = rank(bracket.low.point), rank(bracket.high.point), rank(guess)
        trusted = (low <= wanted) & (wanted <= high) & ((steps < _TRUSTED_STEPS) | (steps & 1 == 1))
        middle = (low >> 1) + (high >> 1)
        chosen = jnp.clip(jnp.where(trusted, wanted, middle), low + 1, high - 1)
        return bracket, unrank(chosen), ~settled & (low + 1 < high) & (steps < most_steps), steps

    def step(state: tuple[Bracket, Array, Array, Array]) -> tuple[Bracket, Array, Array, Array]:
        bracket, point, _, steps = state
        end, below = probe(point, bracket)
        low, high = optax.tree.where(below, (end, bracket.high), (bracket.low, end))
        return plan(Bracket(low, high, below), steps + 1)

    return while_loop(lambda state: state[2], step, plan(start, jnp.int32(0)))[0]


def float_below(point: Float[Array, ""]) -> Float[Array, ""]:
    return unrank(rank(point) - 1)
