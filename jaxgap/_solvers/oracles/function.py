"""Any function as an oracle."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxgap._core.broadcast import broadcast
from jaxgap._core.double_word import DoubleWord
from jaxgap._core.host import host_solver
from jaxgap._core.status import Check, Status
from jaxgap._core.trees import as_callable
from jaxgap._solvers.oracles.base import AbstractOracle, Decision

_NOT_FINITE = "The oracle returned NaN or infinity. Is its problem infeasible or unbounded?"
# What a function raises on a traced array if it needs the numbers themselves.
_NEEDS_VALUES = (
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
)


class Oracle(AbstractOracle):
    """A solver of your own, called like the built-in oracles.

    The losses and `Decisions` wrap a bare function themselves. Do it by hand to say that the solver
    cannot take negative costs.

    Args:
        solve: From one vector of costs to a decision of least cost, in the same shape. A function
            that reads its argument through NumPy, or writes to it, is run by `host_solver`.
        non_negative: Never hand it a negative cost. Its decisions must then lie between 0 and 1.

    Examples:
        >>> cheapest = jg.Oracle(lambda costs: jax.nn.one_hot(costs.argmin(), 3))
        >>> cheapest([[3, 1, 2], [0, 5, 5]]).tolist()
        [[0.0, 1.0, 0.0], [1.0, 0.0, 0.0]]
    """

    arrays: tuple[Array, ...]
    # The function's pytree without those arrays, and how many axes they came with.
    others: tuple[Any, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)
    own_ranks: tuple[int, ...] = eqx.field(static=True)
    non_negative: bool = eqx.field(static=True)

    def __init__(self, solve: Callable[[Array], Any], *, non_negative: bool = False) -> None:
        leaves, self.structure = jax.tree.flatten(as_callable("oracle", solve, "a vector of costs"))
        self.arrays = tuple(jnp.asarray(leaf) for leaf in leaves if eqx.is_array(leaf))
        self.others = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
        self.own_ranks = tuple(array.ndim for array in self.arrays)
        self.non_negative = bool(non_negative)

    def ranks(self) -> tuple[int, ...]:
        return self.own_ranks

    def needs_non_negative(self) -> bool:
        return self.non_negative

    def minimise(self, costs: DoubleWord) -> tuple[Decision, list[Check]]:
        # Costs that are refused anyway might make the function raise, or never end.
        is_valid = costs.high >= 0 if self.non_negative else costs.high > -jnp.inf
        safe = costs.where(is_valid, 0)
        decision = broadcast(self._solve_one, [1, *self.own_ranks], safe, *self.arrays)
        return decision, [Check(~jnp.isfinite(decision).all(-1), Status.INFEASIBLE, _NOT_FINITE)]

    def _solve_one(self, words: DoubleWord, *arrays: Array) -> Array:
        others, structure, costs = self.others, self.structure, words.high

        def solve(costs: Any, *arrays: Any) -> Any:
            own = iter(arrays)
            return structure.unflatten(next(own) if x is None else x for x in others)(costs)

        def on_host(high: np.ndarray, low: np.ndarray | None, *arrays: Any) -> Any:
            return solve(high if low is None else high + low, *arrays)

        try:
            decision = jnp.asarray(solve(costs, *arrays))
        except (TypeError, IndexError) as error:
            # Writing to a JAX array raises no error of its own kind.
            if not isinstance(error, _NEEDS_VALUES) and "immutable" not in str(error):
                raise
            like = np.zeros(costs.shape, costs.dtype)
            decision = host_solver(on_host, like)(costs, words.low, *arrays)
        if decision.shape != costs.shape:
            raise ValueError(
                f"The oracle returned shape {decision.shape} for costs of shape {costs.shape}. It "
                "must give an amount for each cost, such as 0 or 1, and not indices."
            )
        return decision


def as_oracle(oracle: Any) -> AbstractOracle:
    return oracle if isinstance(oracle, AbstractOracle) else Oracle(oracle)
