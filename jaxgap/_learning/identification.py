"""Which parameters the data cannot tell apart."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxgap._status import Check, Status

_ADDITIVE = (
    "Not identified: {culprits}. On the allowed cells such a feature is a term of the origin plus "
    "a term of the destination (to six digits), which the margins absorb. Drop it, or fix it."
)
_COLLINEAR = (
    "Not identified: {culprits}. Once terms of the origin alone and of the destination alone are "
    "removed, these features are collinear at this precision. Drop or fix one, or add a `ridge`."
)


class Spread(NamedTuple):
    """A Gram matrix of features less u_i + v_j, and how much of its diagonal may be rounding."""

    gram: Float[Array, "p p"]
    noise: Float[Array, " p"]


def additive(spread: Spread) -> Bool[Array, " p"]:
    """The features of which nothing is left once u_i + v_j is removed."""
    return jnp.diagonal(spread.gram) <= spread.noise


def collinear(spread: Spread, among: Bool[Array, " p"]) -> Bool[Array, " p"]:
    """Those of the chosen features, additive ones apart, that others of them can stand in for."""
    gram, among = spread.gram, among & ~additive(spread)
    rounding = max(30, 2 * len(gram)) * jnp.finfo(gram.dtype).eps
    noise = jnp.sqrt(spread.noise + rounding * jnp.abs(jnp.diagonal(gram)))
    # In these units a combination whose square is below 1 is nothing but rounding.
    scaled = gram / noise[:, None] / noise[None]
    scaled = jnp.where(
        among[:, None] & among[None], scaled, 2 * jnp.eye(len(gram), dtype=gram.dtype)
    )
    values, vectors = jnp.linalg.eigh(scaled)
    return among & (jnp.sum(vectors**2, axis=1, where=(values <= 1)[None]) > 1e-5)


def unidentified(spread: Spread, among: Bool[Array, " p"]) -> Bool[Array, " p"]:
    """Those of the chosen parameters that the data leave open."""
    return (among & additive(spread)) | collinear(spread, among)


def check_identified(
    spread: Spread, among: Bool[Array, " p"], names: tuple[str, ...]
) -> list[Check]:
    """Fail, naming them, if the data leave any of the chosen parameters open."""
    faults = {_ADDITIVE: among & additive(spread), _COLLINEAR: collinear(spread, among)}
    return [
        Check(culprits.any(), Status.NOT_IDENTIFIED, message, labels=names, culprits=culprits)
        for message, culprits in faults.items()
    ]
