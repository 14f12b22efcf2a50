"""The one minimisation loop: bounded, compiled, and steered by a `Solver`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxgap._core.inputs import is_traced
from jaxgap._core.loops import while_loop
from jaxgap._core.status import Check, Status
from jaxgap._core.trees import refuse_derivatives
from jaxgap._optimize.solver import Solver, Trial
from jaxgap._optimize.stretches import check_max_steps, run_in_stretches

_BAD_START = (
    "The loss or its gradient is not finite at the starting parameters. Look for NaN in them and "
    "in the data."
)
_RUNAWAY = "The loss falls without end as the parameters grow. Constrain or penalise them."
_DIVERGED = (
    "The parameters stopped being finite after {steps} steps. Lower the optimiser's step size, or "
    "keep them where the loss is defined."
)
_OUT_OF_STEPS = (
    "The minimiser had not converged after {steps} steps, at a loss of {loss:.6g}. Raise "
    "`max_steps`, or pass `throw=False` to take the best parameters so far."
)
_NO_DERIVATIVE = (
    "What `minimize` and `fit` find has no derivative. For that of the least loss, use them as the "
    "`argmin` of `make_optimal_value`; for a constant, `stop_gradient` what goes into them."
)


class Minimization(eqx.Module):
    """What to minimise: `loss(params, data, key, state)` returns the value and the next state.

    `params` holds only float arrays, and should start feasible. The loss and the projection may be
    pytrees, which compile once for all values of their arrays.
    """

    loss: Callable[[PyTree, PyTree, PRNGKeyArray | None, Any], tuple[Array, Any]]
    data: PyTree = None
    project: Callable[[PyTree], PyTree] | None = None
    # Each step sees this many items of the data's leading axis. It needs a key.
    batch_size: int | None = None
    key: PRNGKeyArray | None = None


class Descent(NamedTuple):
    """The loop's carry. `params`, `value` and `state` belong to the last trial that was kept."""

    params: PyTree
    value: Float[Array, ""]
    state: Any
    history: Float[Array, " max_steps"]
    steps: Int[Array, ""]
    converged: Bool[Array, ""]
    # Whether the loop cannot go on, and if so whether the parameters ran to infinity.
    broken: Bool[Array, ""]
    runaway: Bool[Array, ""]
    ask: PyTree
    latest_state: Any
    memory: Any
    # The order in which this epoch visits the data.
    order: Int[Array, " items"] | None
    # The slope of the pull towards the feasible set, which the first gradient sets.
    pull: Float[Array, ""]
    budget: Int[Array, ""]
    finished: Bool[Array, ""]


def descend(
    problem: Minimization,
    solver: Solver,
    params: PyTree,
    state: Any,
    max_steps: int,
    progress: bool = False,
    budget: ArrayLike | None = None,
) -> tuple[Descent, list[Check]]:
    """Run the solver to the end. Never raises on values, and works under `jit` and `vmap`.

    A `budget` of steps ends it sooner, and unlike `max_steps` compiles nothing new.
    """
    max_steps = check_max_steps(max_steps)
    budget = np.array(max_steps, np.int32) if budget is None else budget
    run = _begin(problem, solver, params, state, max_steps, budget)
    run = run_in_stretches(partial(_advance, problem, solver, params), run, max_steps, progress)
    return refuse_derivatives((run, _checks(run)), _NO_DERIVATIVE)


def recorded(history: Float[Array, " max_steps"], steps: Int[Array, ""]) -> Float[Array, " steps"]:
    """The history, without its NaN padding unless the number of steps is traced."""
    return history if is_traced(steps) else jax.device_put(np.asarray(history)[: int(steps)])


def count_items(data: PyTree) -> int:
    """The length of the leading axis, from which minibatches are drawn."""
    shapes = [leaf.shape for leaf in jax.tree.leaves(data) if eqx.is_array(leaf)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0] == ():
        raise ValueError(f"To be split, data need one leading axis, not the shapes {shapes}.")
    return shapes[0][0]


@eqx.filter_jit
def _begin(
    problem: Minimization, solver: Solver, params: PyTree, state: Any, max_steps: int, budget: Any
) -> Descent:
    history = jnp.full(max_steps, jnp.nan, optax.tree.norm(params).dtype)
    order = None if problem.batch_size is None else jnp.arange(count_items(problem.data))
    no = jnp.array(False)
    run = Descent(
        params=params,
        value=history[0],
        state=state,
        history=history,
        steps=jnp.int32(0),
        converged=no,
        broken=no,
        runaway=no,
        ask=params,
        latest_state=state,
        memory=solver.init(params),
        order=order,
        pull=jnp.zeros_like(history[0]),
        budget=budget,
        finished=no,
    )
    return jax.tree.map(_strongly_typed, run)


@eqx.filter_jit
def _advance(
    problem: Minimization, solver: Solver, start: PyTree, run: Descent, until: ArrayLike
) -> Descent:
    horizon = (1 + optax.tree.norm(start)) * jnp.finfo(run.value.dtype).max ** 0.3

    def going(run: Descent) -> Array:
        return (run.steps < until) & ~run.finished

    def step(run: Descent) -> Descent:
        data, key, order = _draw(problem, run.steps, run.order)
        trial, params, pull = _evaluate(problem, run, data, key)
        advice = solver.advise(run.memory, trial)
        first, value = run.steps == 0, trial.loss.astype(run.value.dtype)
        bad_start = first & ~(jnp.isfinite(value) & _everywhere(jnp.isfinite, trial.gradient))
        kept = (params, jnp.where(bad_start, jnp.nan, value), trial.state)
        keep = first | (advice.keep & jnp.isfinite(value))
        params, value, state = optax.tree.where(keep, kept, (run.params, run.value, run.state))
        runaway = ~first & ((optax.tree.norm(params) > horizon) | (trial.value == -jnp.inf))
        converged = advice.converged & ~bad_start & ~runaway
        broken = bad_start | runaway | ~(converged | _everywhere(jnp.isfinite, advice.ask))
        following = Descent(
            params=params,
            value=value,
            state=state,
            history=run.history.at[run.steps].set(value),
            steps=run.steps + 1,
            converged=converged,
            broken=broken,
            runaway=runaway,
            ask=advice.ask,
            latest_state=trial.state,
            memory=advice.memory,
            order=order,
            pull=pull,
            budget=run.budget,
            finished=converged | broken | (run.steps + 1 >= run.budget),
        )
        return jax.tree.map(_strongly_typed, following)

    return while_loop(going, step, run)


@eqx.filter_jit
def _checks(run: Descent) -> list[Check]:
    details = {"steps": run.steps, "loss": run.value}
    # Overshooting to infinity raises the loss, and is the optimiser's fault, not the problem's.
    unbounded = run.runaway & (run.value <= run.history[0])
    return [
        Check(jnp.isnan(run.value), Status.INVALID_INPUT, _BAD_START),
        Check(unbounded, Status.UNBOUNDED, _RUNAWAY),
        Check(run.broken, Status.NOT_CONVERGED, _DIVERGED, details),
        Check(~run.converged, Status.NOT_CONVERGED, _OUT_OF_STEPS, details),
    ]


def _evaluate(
    problem: Minimization, run: Descent, data: PyTree, key: Any
) -> tuple[Trial, PyTree, Array]:
    """The solver's trial, the feasible parameters that it stands for, and the pull's slope."""

    def loss(params: PyTree) -> tuple[Array, Any]:
        return problem.loss(params, data, key, run.latest_state)

    project = problem.project
    params, pullback = (run.ask, None) if project is None else jax.vjp(project, run.ask)
    (value, state), gradient = jax.value_and_grad(loss, has_aux=True)(params)
    flat = _everywhere(lambda leaf: leaf == 0, gradient)
    if project is None or pullback is None:
        return (
            Trial(run.ask, value, gradient, value, flat, state, lambda p: loss(p)[0]),
            params,
            run.pull,
        )
    steepness = optax.tree.norm(gradient) / (3 * optax.tree.size(gradient) ** 0.5)
    strength = jnp.where(run.pull > 0, run.pull, steepness)

    def pull_towards(params: PyTree, point: PyTree) -> tuple[Array, PyTree]:
        """A pull that faded near the boundary would let a solver settle there by mistake."""
        excess = optax.tree.sub(point, params)
        rounding = 16 * jnp.finfo(strength.dtype).eps * optax.tree.norm(point)
        pull = jax.tree.map(
            lambda e: (strength * jnp.sign(e) * (jnp.abs(e) > rounding)).astype(e.dtype), excess
        )
        return jnp.asarray(optax.tree.vdot(pull, excess)), pull

    def value_at(point: PyTree) -> Array:
        params = project(point)
        return loss(params)[0] + pull_towards(params, point)[0]

    penalty, pull = pull_towards(params, run.ask)
    slope = optax.tree.add(pullback(optax.tree.sub(gradient, pull))[0], pull)
    # Exactly on a bound, as at a start of zeros, a projection's derivative may be zero.
    slope = jax.tree.map(lambda s, g: jnp.where(s == 0, g, s), slope, gradient)
    return Trial(run.ask, value + penalty, slope, value, flat, state, value_at), params, strength


def _draw(
    problem: Minimization, step: Array, order: Array | None
) -> tuple[PyTree, Any, Array | None]:
    """This step's data and key, and the epoch's order. An epoch visits every item."""
    if problem.key is None:
        return problem.data, None, order
    key, shuffle_key = jax.random.split(jax.random.fold_in(problem.key, step))
    if order is None or problem.batch_size is None:
        return problem.data, key, order
    size, count = problem.batch_size, len(order)
    position = step % -(-count // size)
    order = lax.cond(position == 0, jax.random.permutation, lambda _, old: old, shuffle_key, order)
    items = jnp.asarray(order)[(position * size + jnp.arange(size)) % count]

    def take(leaf: Any) -> Any:
        if not eqx.is_array(leaf):
            return leaf
        # On an explicit mesh, JAX wants to be told where the items go: to every device.
        mesh = jax.typeof(leaf).sharding.mesh
        placed = NamedSharding(mesh, PartitionSpec()) if mesh.explicit_axes else None
        return leaf.at[items].get(out_sharding=placed)

    return jax.tree.map(take, problem.data), key, order


def _everywhere(holds: Callable[[Array], Array], tree: PyTree) -> Bool[Array, ""]:
    return jnp.stack([holds(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _strongly_typed(leaf: Any) -> Array:
    """A carry whose type is weak in one stretch and strong in the next would compile twice."""
    leaf = jnp.asarray(leaf)
    return jnp.asarray(leaf, leaf.dtype) if leaf.weak_type else leaf
