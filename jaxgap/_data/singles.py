"""Choo and Siow's (2006) marriage market, as a table of people by their own and partner's type.

Both axes list the types of both sides. A couple fills two cells, one for each partner, who bear
half its cost each. Someone single is their own partner, at no cost. The entropic plan of that
symmetric table has couples = sqrt(single men * single women) * exp(-cost / (2 epsilon)), and its
loss is Galichon and Salanie's Poisson regression, in which a couple weighs 2.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgap._core.inputs import as_floats, broadcast_batch
from jaxgap._core.labels import Aligner, labels_of
from jaxgap._data.tables import CELLS


def with_singles(flows: Any, singles: Any) -> dict[str, Any]:
    """The fields of these `Flows` that change when `singles` join their couples."""
    if singles is None:
        return {}
    if not isinstance(singles, tuple | list) or len(singles) != 2:
        raise ValueError("`singles` must be (rows, columns): how many of each type are single.")
    align, (n, m) = flows.aligner(), flows.plan.shape[-2:]
    sides = {
        f"singles[{k}]": (as_floats("singles", by_market(align, "singles", own, axis)), axis)
        for k, (own, axis) in enumerate(zip(singles, CELLS.split(), strict=True))
    }
    features, plan, allowed, clusters, *alone = broadcast_batch(
        features=((flows.features, flows.remainder), f"{CELLS} features"),
        plan=(flows.plan, CELLS),
        allowed=(jnp.ones((n, m), bool) if flows.allowed is None else flows.allowed, CELLS),
        clusters=(flows.clusters, CELLS),
        **sides,
    )
    if clusters is None and flows.kind == "amounts":
        # A couple's two cells hold one error.
        clusters = jnp.arange(plan.size, dtype="int32").reshape(plan.shape)

    def halved(table: Array) -> Array:
        return jnp.moveaxis(mirrored(jnp.moveaxis(table, -1, 0) / 2, 0), 0, -1)

    def apart(labels: Array) -> Array:
        own = jnp.arange(labels.size // (n * m) * (n + m), dtype=labels.dtype)
        return mirrored(labels, labels.max() + 1 + own.reshape(*labels.shape[:-2], -1))

    return {
        **dict(zip(("features", "remainder"), jax.tree.map(halved, features), strict=True)),
        "plan": mirrored(plan, jnp.concatenate(alone, axis=-1)),
        "allowed": mirrored(allowed, True),
        "clusters": jax.tree.map(apart, clusters),
        "origins": align.labels("origins"),
        "destinations": align.labels("destinations"),
        "sides": (n, m),
    }


def by_market(align: Aligner, name: str, values: Any, axis: str) -> Any:
    """A number for each origin or destination; in a frame, with a row for each market."""
    return align(name, values, f"markets {axis}" if len(labels_of(values)) == 2 else axis)


def mirrored(couples: Array, singles: Any) -> Array:
    *batch, n, m = couples.shape
    diagonal = jnp.arange(n + m)
    table = jnp.zeros((*batch, n + m, n + m), jnp.result_type(couples, singles))
    table = table.at[..., :n, n:].set(couples).at[..., n:, :n].set(couples.mT)
    return table.at[..., diagonal, diagonal].set(singles)


def copies(table: Float[Array, "k k"]) -> Float[Array, "k k"]:
    return 2 - jnp.eye(len(table), dtype=table.dtype)
