"""Result codes, and the errors that `throw=True` makes of them."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Int32

from jaxgap._core.batching import per_device
from jaxgap._core.inputs import is_traced

Result = TypeVar("Result")


class Status(enum.IntEnum):
    """How a problem ended. A result's `status` is an integer array of these, one a problem.

    Attributes:
        OK: Solved.
        INVALID_INPUT: An argument holds a value that makes no sense, such as NaN.
        INFEASIBLE: Nothing meets the constraints.
        NOT_CONVERGED: The step limit came before the answer.
        DEGENERATE: The minimum explains nothing, as when a cost collapses to zero or to ties.
        UNBOUNDED: The estimate runs to infinity.
        NOT_IDENTIFIED: The data cannot tell some parameters apart.

    Examples:
        >>> status = jg.assign([[1.0, np.nan], [2.0, 3.0]], throw=False).status
        >>> jg.Status(int(status)).name
        'INVALID_INPUT'
    """

    OK = 0
    INVALID_INPUT = 1
    INFEASIBLE = 2
    NOT_CONVERGED = 3
    DEGENERATE = 4
    UNBOUNDED = 5
    NOT_IDENTIFIED = 6


class SolveError(ValueError):
    """A problem failed under `throw=True`. Under `jit`, JAX wraps the message in its own error.

    Attributes:
        status: The code that `throw=False` would have returned.

    Examples:
        >>> try:
        ...     jg.assign([[1, np.inf], [2, np.inf]])
        ... except jg.SolveError as error:
        ...     print(error.status.name)
        INFEASIBLE
    """

    def __init__(self, message: str, status: Status = Status.INVALID_INPUT) -> None:
        super().__init__(message)
        self.status = status


class Check(eqx.Module):
    """One way to fail. `message` gives the cause and the cure, and is formatted with `details`.

    Each detail broadcasts against `failed`. `{culprits}` lists the `labels` that `culprits` marks.
    """

    failed: Bool[Array, "*batch"]
    status: Status = eqx.field(static=True)
    message: str = eqx.field(static=True)
    details: dict[str, Any] = eqx.field(default_factory=dict)
    labels: tuple[str, ...] = eqx.field(static=True, default=())
    culprits: Bool[Array, "*batch labels"] | None = None


def status_of(checks: Sequence[Check]) -> Int32[Array, "*batch"]:
    """The code of each problem's first failed check."""
    status = jnp.int32(Status.OK)
    for check in reversed(checks):
        status = jnp.where(check.failed, np.int32(check.status), status)
    return status


def nan_unless_ok(value: Array, status: Int32[Array, "*batch"]) -> Array:
    """NaN for failed problems. `value` may have trailing axes that `status` lacks."""
    ok = (status == Status.OK).reshape(status.shape + (1,) * (value.ndim - status.ndim))
    return jnp.where(ok, value, jnp.nan)


def list_marked(labels: Sequence[str], marks: Any) -> str:
    """The marked labels, cut short if they are many."""
    names = list(itertools.compress(labels, np.ravel(marks)))
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def raise_on_failure(result: Result, checks: Sequence[Check]) -> Result:
    """Raise for the first failed check, or hand `result` back.

    Call it outside the jitted core, so that an eager call gets a plain `SolveError` and compiles
    no callback. Use what it returns: a traced check runs only if something depends on it.
    """
    if not is_traced(checks):
        if any(any_on_host(check.failed) for check in checks):
            _raise_first(_first_failures(_spread(checks)))
        return result
    raised = _raise_when_run(tuple(checks))

    def tie(leaf: Any) -> Any:
        # A select also ties the check to the gradient, which does not depend on the value.
        return jnp.where(raised, jnp.zeros_like(leaf), leaf) if eqx.is_array(leaf) else leaf

    return jax.tree.map(tie, result)


def any_on_host(failed: Any) -> bool:
    on_other_hosts = not getattr(failed, "is_fully_addressable", True)
    return bool(failed.any() if on_other_hosts else np.asarray(failed).any())


class _Failure(eqx.Module):
    """A check at its first failed problem."""

    first: Check
    place: Int32[Array, ""]
    count: Int32[Array, ""]
    shape: tuple[int, ...] = eqx.field(static=True)


def _spread(checks: Sequence[Check]) -> tuple[Check, ...]:
    """Give every detail the batch's shape."""

    def spread(check: Check) -> Check:
        shape = jnp.shape(check.failed)
        details = {name: jnp.broadcast_to(x, shape) for name, x in check.details.items()}
        culprits = check.culprits
        if culprits is not None:
            culprits = jnp.broadcast_to(culprits, (*shape, len(check.labels)))
        return dataclasses.replace(check, details=details, culprits=culprits)

    return tuple(map(spread, checks))


@jax.jit
def _first_failures(checks: tuple[Check, ...]) -> list[_Failure]:
    """By reductions alone, so that a sharded batch is not gathered."""

    def summarise(check: Check) -> _Failure:
        shape, size = check.failed.shape, check.failed.size
        places = jnp.arange(size, dtype="int32").reshape(shape)
        place = jnp.where(check.failed, places, size).min(initial=size)

        def pick(x: Array) -> Array:
            here = (places == place).reshape(shape + (1,) * (x.ndim - len(shape)))
            return jnp.where(here, x, 0).sum(range(len(shape))).astype(x.dtype)

        return _Failure(jax.tree.map(pick, check), place, check.failed.sum(dtype="int32"), shape)

    return [summarise(check) for check in checks]


def _raise_first(failures: list[_Failure]) -> NoReturn:
    failure = next(failure for failure in jax.device_get(failures) if failure.count)
    check, size = failure.first, math.prod(failure.shape)
    details: dict[str, Any] = {
        name: np.asarray(detail)[()] for name, detail in check.details.items()
    }
    if check.culprits is not None:
        details["culprits"] = list_marked(check.labels, check.culprits)
    message = check.message.format(**details) if details else check.message
    if size > 1:
        first = [int(i) for i in np.unravel_index(failure.place, failure.shape)]
        message += f" ({failure.count} of {size} problems; the first is {first}.)"
    raise SolveError(message, check.status)


@jax.jit
def _raise_when_run(checks: tuple[Check, ...]) -> Bool[Array, ""]:
    return _raise_on_host(lax.stop_gradient(_spread(checks)))


@jax.custom_batching.custom_vmap
def _raise_on_host(checks: tuple[Check, ...]) -> Bool[Array, ""]:
    # Checks of one shape are joined first, so that a sharded batch needs one exchange for them.
    joined: dict[tuple, Array] = {}
    for check in checks:
        joined[check.failed.shape] = joined.get(check.failed.shape, False) | check.failed
    failed = jnp.stack([flags.any() for flags in joined.values()]).any()

    def call_back(failures: list[_Failure]) -> Array:
        # A pure callback has no effect token, which would slow every call of the caller's `jit`.
        return jax.pure_callback(_raise_first, jax.ShapeDtypeStruct((), bool), failures)

    def report() -> Array:
        mesh, whole = jax.typeof(failed).sharding.mesh, PartitionSpec()
        if mesh.size <= 1 or mesh.manual_axes:
            return failed & call_back(_first_failures(checks))
        # Every device raises: one that did not would wait for the others for ever.
        return failed & per_device(call_back, mesh, whole, whole, _first_failures(checks))

    return lax.cond(failed, report, lambda: failed)


@_raise_on_host.def_vmap
def _raise_for_whole_batch(size: int, batched: Any, checks: Any) -> tuple[Array, bool]:
    """A batched `cond` would run both branches, and so call the host every time."""
    checks = jax.tree.map(
        lambda leaf, mapped: leaf if mapped else lax.broadcast(leaf, (size,)), checks, batched[0]
    )
    return _raise_on_host(checks), False
