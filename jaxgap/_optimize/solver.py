"""The seam between the one minimisation loop and the methods that steer it."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
from jaxtyping import Array, Bool, Float, PyTree


class Trial(NamedTuple):
    """One evaluation of the loss, at the `point` that the solver asked for.

    Solvers see no constraints. Outside the feasible set, the value and the gradient are those of
    the loss at the nearest feasible point plus a pull towards it, which has the same minima.
    """

    point: PyTree
    value: Float[Array, ""]
    gradient: PyTree
    # The loss itself, without the pull, and whether its gradient is exactly zero.
    loss: Float[Array, ""]
    flat: Bool[Array, ""]
    state: Any
    # The value at any other point, for a line search.
    value_at: Callable[[PyTree], Array]


class Advice(NamedTuple):
    """A solver's answer to a trial. The loop returns the last trial that it was told to `keep`."""

    memory: Any
    ask: PyTree
    keep: Bool[Array, ""]
    converged: Bool[Array, ""]


class Solver(eqx.Module):
    """A method of minimisation. The loop evaluates the loss once a step, where the solver asks."""

    @abc.abstractmethod
    def init(self, params: PyTree) -> Any:
        """The memory before the first trial, which is at `params` and is always kept."""

    @abc.abstractmethod
    def advise(self, memory: Any, trial: Trial) -> Advice:
        """Learn from a trial. Only the first is sure to have a finite value and gradient."""
