"""`minimize`: the minimisation loop for a loss of the caller's own."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxgap._core.inputs import as_floats, is_traced
from jaxgap._core.status import Check, Status, nan_unless_ok, raise_on_failure, status_of
from jaxgap._core.ties import computes_a_gap
from jaxgap._core.trees import as_data, as_parameters
from jaxgap._optimize.annealed import Annealed
from jaxgap._optimize.bfgs import BFGS, MOST_PARAMETERS
from jaxgap._optimize.descent import Descent, Minimization, count_items, descend, recorded
from jaxgap._optimize.solver import Solver

_DEFAULT_ADAM = optax.adam(1e-2)

_COLLAPSED = (
    "The parameters collapsed to zero, where every decision ties and the gap says nothing. Set "
    "their scale: pass `project` (`reference_projection` makes one), or give the gap a `margin`."
)


class Minimum(eqx.Module):
    """What `minimize` found.

    Attributes:
        params: The best parameters seen, even after a failure; with a key or minibatches, the last.
        loss: Their loss, or NaN after a failure. With a key or minibatches, a mean of recent steps.
        status: A `Status` code.
        history: The loss after each step. Under `jit` and `vmap`, NaN pads it to `max_steps`.
        steps: How often the loss was evaluated.
        state: The carried state that goes with `params`.

    Examples:
        >>> found = jg.minimize(lambda x: jnp.abs(x - 3) + 1, 0.0)
        >>> round(float(found.params), 3), round(float(found.loss), 3), int(found.status)
        (3.0, 1.0, 0)
    """

    params: PyTree
    loss: Float[Array, ""]
    status: Int[Array, ""]
    history: Float[Array, " steps"]
    steps: Int[Array, ""]
    state: Any


def minimize(
    loss: Callable[..., Any],
    params: PyTree,
    data: PyTree = None,
    *,
    key: PRNGKeyArray | None = None,
    state: PyTree = None,
    project: Callable[[PyTree], PyTree] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    tolerance: float | None = None,
    max_steps: int = 10_000,
    progress: bool = True,
    throw: bool = True,
) -> Minimum:
    """Minimise a loss, smooth or with kinks, in one compiled loop that stops by itself.

    The default method is BFGS adapted to kinks, with nothing to tune. With a key, minibatches or
    more than 2,048 parameters it is Adam. For a loss that is not convex the minimum is local.

    Args:
        loss: `loss(params)`, a scalar. It also gets `data` as a second argument, and `key` and
            `state` as keywords, if they are given. With a state it returns `(value, next_state)`.
        params: The start: any pytree. Its float arrays are learned, and the rest is left alone.
        data: A pytree of arrays. Unlike arrays in a closure, new values compile nothing.
        key: A JAX random key, from which each step gets a fresh one.
        state: What the loss carries from step to step, such as duals for a warm start.
        project: A function that takes parameters to the nearest feasible ones, such as those of
            `optax.projections`. JAX must be able to differentiate it.
        optimizer: Any optax optimiser. Its steps are scaled down whenever progress stops.
        batch_size: Show the loss this many items of the data's leading axis a step.
        tolerance: The relative decrease of the loss that still counts as progress.
        max_steps: The most evaluations of the loss.
        progress: Show a bar once a run outside `jit` has taken two seconds.
        throw: Raise on failure, rather than report it in `status`. A gap loss whose parameters
            collapse to zero is a failure.

    Examples:
        >>> def loss(centre, points):
        ...     return jnp.abs(points - centre).mean()
        >>> round(float(jg.minimize(loss, 0.0, [1, 2, 30]).params), 3)
        2.0
    """
    learned, rest = eqx.partition(as_parameters(params), eqx.is_inexact_array)
    if optax.tree.size(learned) == 0:
        raise ValueError("`params` holds no floats to learn.")
    data, state = as_data("data", data), jax.tree.map(jnp.asarray, as_data("state", state))
    problem = Minimization(
        _Loss(loss, rest, takes_key=key is not None),
        data,
        None if project is None else _Projection(project, rest),
        *minibatches(data, batch_size, key),
    )
    learned = learned if problem.project is None else eqx.filter_jit(problem.project)(learned)
    solver = choose_solver(problem, learned, optimizer, tolerance)
    run, checks = descend(problem, solver, learned, state, max_steps, progress)
    value, shrunk = _conclude(run, learned, noisy=problem.key is not None)
    if (is_traced(shrunk) or shrunk) and _is_gap(problem, learned, state):
        collapsed = shrunk & _scales_with_parameters(problem, learned, state)
        checks.insert(1, Check(collapsed, Status.DEGENERATE, _COLLAPSED))
    status = status_of(checks)
    params = eqx.combine(run.params, rest)
    value = nan_unless_ok(value, status)
    found = Minimum(params, value, status, recorded(run.history, run.steps), run.steps, run.state)
    return raise_on_failure(found, checks) if throw else found


def minibatches(data: PyTree, batch_size: int | None, key: Any) -> tuple[int | None, Any]:
    """The batch size and key of a `Minimization`. A batch of all the data is no minibatch."""
    if batch_size is None:
        return None, key
    if batch_size != int(batch_size) or batch_size < 1:
        raise ValueError(f"`batch_size` must be a positive integer, not {batch_size!r}.")
    if batch_size >= count_items(data):
        return None, key
    return int(batch_size), jax.random.key(0) if key is None else key


def choose_solver(
    problem: Minimization,
    params: PyTree,
    optimizer: optax.GradientTransformation | None,
    tolerance: float | None,
    negligible: float = 0.0,
    **for_bfgs: Any,
) -> Solver:
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(f"`optimizer` must be like `optax.adam(0.01)`, not {optimizer!r}.")
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"`tolerance` must be zero or more, not {tolerance}.")
    noisy = problem.key is not None
    if optimizer is None and not noisy and optax.tree.size(params) <= MOST_PARAMETERS:
        single = any(leaf.dtype.itemsize < 8 for leaf in jax.tree.leaves(params))
        default = 1e-6 if single else 1e-9
        return BFGS(default if tolerance is None else tolerance, negligible, **for_bfgs)
    window = 100
    if problem.batch_size is not None:
        # Whole epochs see the same data, so their mean losses can be compared.
        epoch = -(-count_items(problem.data) // problem.batch_size)
        window = min(-(-window // epoch) * epoch, 500)
    return Annealed(
        optimizer or _DEFAULT_ADAM,
        1e-4 if tolerance is None else tolerance,
        negligible,
        noisy,
        window,
        grow=optimizer is None,
    )


class _Loss(eqx.Module):
    """The caller's loss, with the signature that the loop wants."""

    loss: Callable[..., Any]
    rest: PyTree
    takes_key: bool

    def __call__(self, params: PyTree, data: PyTree, key: Any, state: Any) -> tuple[Array, Any]:
        keywords = {"key": key} if self.takes_key else {}
        keywords |= {} if state is None else {"state": state}
        value = self.loss(eqx.combine(params, self.rest), *[data] * (data is not None), **keywords)
        if (state is not None) != (isinstance(value, tuple) and len(value) == 2):
            raise TypeError("`loss` must return a scalar, or `(value, state)` if given a `state`.")
        value, state = (value, None) if state is None else value
        value = as_floats("loss", value)
        if value.shape != ():
            raise ValueError(f"`loss` must return a scalar, not shape {value.shape}: take a mean.")
        return value, state


class _Projection(eqx.Module):
    project: Callable[[PyTree], PyTree]
    rest: PyTree

    def __call__(self, params: PyTree) -> PyTree:
        return eqx.filter(self.project(eqx.combine(params, self.rest)), eqx.is_inexact_array)


@eqx.filter_jit
def _conclude(run: Descent, start: PyTree, noisy: bool) -> tuple[Array, Array]:
    """The loss to report, and whether the parameters shrank to next to nothing."""
    age = run.steps - jnp.arange(len(run.history))
    value = jnp.mean(run.history, where=(age > 0) & (age <= 100)) if noisy else run.value
    return value, optax.tree.norm(run.params) <= 1e-3 * optax.tree.norm(start)


def _first_loss(problem: Minimization, params: PyTree, state: Any) -> Array:
    def head(leaf: Any) -> Any:
        return leaf[: problem.batch_size] if eqx.is_array(leaf) and problem.batch_size else leaf

    return problem.loss(params, jax.tree.map(head, problem.data), problem.key, state)[0]


def _is_gap(problem: Minimization, params: PyTree, state: Any) -> bool:
    """Zero is a fair minimum of other losses, such as a norm."""
    return computes_a_gap(lambda: _first_loss(problem, params, state))


@eqx.filter_jit
def _scales_with_parameters(problem: Minimization, params: PyTree, state: Any) -> Array:
    """Whether nothing sets the scale: the loss is zero at zero, and zero is feasible."""
    zero = optax.tree.zeros_like(params)
    nearest = zero if problem.project is None else problem.project(zero)
    return (optax.tree.norm(nearest) == 0) & (_first_loss(problem, zero, state) == 0)
