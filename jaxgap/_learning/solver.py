"""The seam between the one minimisation loop and the methods that steer it."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
from jaxtyping import Array, Bool, Float, PyTree


class Trial(NamedTuple):
    """One evaluation of the loss. `params` is the projection of the point that was `asked` for."""

    params: PyTree
    value: Float[Array, ""]
    gradient: PyTree
    state: Any
    # The loss as a function of the parameters alone, for a line search.
    loss: Callable[[PyTree], Array]
    asked: PyTree
    # Carries a gradient back through the projection. None when there is no projection.
    pullback: Callable[[PyTree], tuple[PyTree]] | None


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
