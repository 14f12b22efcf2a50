"""Run on a CPU the program that a GPU would get, and count what it would wait for.

A GPU waits for its host at every check of a `while` and at every `cond`, for tens of microseconds.
A loop of fixed length needs no answer, and work sent to the host needs one. This follows the plain
XLA path, since it cannot run a kernel.
"""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# These hold a program of their own, which is no sequence of steps.
OPAQUE = ("reduce", "scatter", "sort", "custom_linear_solve")
WAIT, STEP, HOST_CALL = np.eye(3, dtype="int32")


class Counts(NamedTuple):
    waits: int
    steps: int  # turns of any loop; a loop that holds another counts for its own turns too
    host_calls: int


@contextmanager
def traced_for(platform):
    """Traces are cached without regard to the default back end, so none may cross this border."""
    jax.clear_caches()
    try:
        with mock.patch("jax.default_backend", lambda: platform):
            yield
    finally:
        jax.clear_caches()


def counted(function):
    """`function` of arrays, made to return its `Counts` too. Call it within `traced_for`."""

    @jax.jit
    def run(*args):
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        outputs, count = _run(program, jax.tree.leaves(args), 0 * WAIT)
        return jax.tree.structure(shapes).unflatten(outputs), count

    def call(*args):
        result, count = run(*args)
        return result, Counts(*count.tolist())

    return call


def _run(program, args, count):
    jaxpr = getattr(program, "jaxpr", program)
    values = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))
    values.update(zip(jaxpr.invars, args, strict=True))

    def read(variables):
        return [v.val if hasattr(v, "val") else values[v] for v in variables]

    for equation in jaxpr.eqns:
        outputs, count = _step(equation, read(equation.invars), count)
        values.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars), count


def _step(equation, args, count):
    primitive, params = equation.primitive, equation.params
    if primitive.name == "while":
        return _while(params, args, count)
    if primitive.name == "scan":
        return _scan(equation, args, count)
    if primitive.name == "cond":
        if platforms := params.get("branches_platforms"):
            chosen = next(k for k, names in enumerate(platforms) if "cpu" not in (names or ()))
            # `pytest --as-accelerator` has swapped the branches.
            chosen = 1 - chosen if hasattr(lax.platform_dependent, "swapped") else chosen
            return _run(params["branches"][chosen], args[1:], count)
        branches = [lambda x, n, b=b: _run(b, x, n) for b in params["branches"]]
        return lax.switch(args[0], branches, args[1:], count + WAIT)
    inner = [p for p in params.values() if hasattr(p, "eqns")]
    if primitive.name == "compute_on":
        return _run(inner[0], args, count)[0], count + WAIT + HOST_CALL
    if primitive.name.endswith("callback"):
        count = count + WAIT + HOST_CALL
    if inner and not primitive.name.startswith(OPAQUE):
        return _run(inner[0], args, count)
    outputs = primitive.bind(*args, **primitive.get_bind_params(params))
    return outputs if primitive.multiple_results else [outputs], count


def _while(params, args, count):
    test, body = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def goes_on(state):
        return _run(params["cond_jaxpr"], [*args[:test], *state], 0 * WAIT)[0][0]

    def advance(carry):
        old, count = carry
        new, count = _run(params["body_jaxpr"], [*args[test:body], *old], count + WAIT + STEP)
        live = goes_on(old)
        if live.ndim:  # Under vmap, finished problems stand still.
            masks = (lax.expand_dims(live, range(live.ndim, jnp.ndim(x))) for x in new)
            new = list(map(jnp.where, masks, new, old))
        return new, count

    start = [jnp.asarray(x) for x in args[body:]], count + WAIT
    return lax.while_loop(lambda carry: goes_on(carry[0]).any(), advance, start)


def _scan(equation, args, count):
    params, body = equation.params, equation.params["jaxpr"]
    inner = getattr(body, "jaxpr", body)
    sliced = sum(
        a.aval.ndim != b.aval.ndim for a, b in zip(equation.invars, inner.invars, strict=True)
    )
    carried = sum(
        a.aval.ndim == b.aval.ndim for a, b in zip(equation.outvars, inner.outvars, strict=True)
    )
    fixed = len(args) - sliced - carried

    def advance(carry, slices):
        outputs, count = _run(body, [*args[:fixed], *carry[0], *slices], carry[1] + STEP)
        return (outputs[:carried], count), outputs[carried:]

    start = list(args[fixed : fixed + carried]), count
    (state, count), stacked = lax.scan(
        advance, start, args[fixed + carried :], params["length"], params["reverse"]
    )
    return [*state, *stacked], count
