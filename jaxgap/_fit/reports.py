"""A fitted table's predictions and fixed effects, in long form with their labels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxgap._core.batching import map_problems
from jaxgap._core.numerics import divide
from jaxgap._core.precision import in_enough_precision
from jaxgap._core.status import Check, raise_on_failure
from jaxgap._data.observation import layout_of, with_offsets
from jaxgap._fit.frames import as_data_frame
from jaxgap._fit.likelihood import Cells, label_places
from jaxgap._fit.sample import Model
from jaxgap._solvers.layouts.base import AbstractLayout, Effects

_SIDES = ["origin", "destination"]


def computed(function: Callable, *arguments: Any) -> Any:
    return jax.device_get(raise_on_failure(*in_enough_precision(function, *arguments)))


def predictions(model: Model, observed: Any, backend: str) -> Any:
    (places, labels), (seen, fitted) = observed.rows(), computed(_amounts, model)
    columns = {"observed": seen, "fitted": fitted, "dropped": ~np.asarray(model.used)}
    return as_data_frame(labels | {k: own.ravel()[places] for k, own in columns.items()}, backend)


@eqx.filter_jit
def _amounts(model: Model) -> tuple[tuple[Cells, Cells], list[Check]]:
    _, logits, masses, checks = model.fitted()
    seen, weights = jax.vmap(lambda one: one.amounts())(model.observed), model.row_weights()
    return (seen / weights, masses * jnp.exp(logits) / weights), checks


def fixed_effects(model: Model, observed: Any, backend: str) -> dict[str, Any]:
    frames, effects = {}, computed(_effects, model)
    for effect, (name, (places, labels)) in enumerate(by_label(model, observed).items()):
        frames[name] = as_data_frame(labels | {"effect": effects[effect].ravel()[places]}, backend)
    return frames


@eqx.filter_jit
def _effects(model: Model) -> tuple[Effects, list[Check]]:
    likelihood, logits, masses, checks = model.fitted()
    costs = with_offsets(model.in_full().costs(), likelihood.offsets, model.epsilon)
    terms = logits + jnp.log(masses) + costs / model.epsilon

    def of_market(layout: AbstractLayout, terms: Array, cells: Array, seen: Array) -> Effects:
        return tuple(own[:, 0] for own in split(layout, terms[..., None], cells, seen, -jnp.inf))

    return map_problems(
        of_market, (likelihood.layout, terms, model.used, likelihood.seen), 1
    ), checks


def split(
    layout: AbstractLayout, terms: Float[Array, "*cells k"], cells: Array, seen: Array, empty: float
) -> Effects:
    """The effects that sum to each of k tables, with equal means on the two sides.

    A label without mass gets the value `empty`.
    """
    terms = jnp.where(cells[..., None], terms, 0)
    effects = layout.regress_each(terms, cells.astype(terms.dtype))
    parts, masses = layout.components(cells), layout.sums(seen)
    total = partial(jax.ops.segment_sum, num_segments=2 * max(layout.counts[:2]))
    sums = [total(masses[k][:, None] * effects[k], parts[k]) for k in (0, 1)]
    shift = divide(sums[0] - sums[1], 2 * total(masses[0], parts[0])[:, None])
    effects = effects[0] - shift[parts[0]], effects[1] + shift[parts[1]], *effects[2:]
    return tuple(jnp.where(mass[:, None] > 0, effects[k], empty) for k, mass in enumerate(masses))


def by_label(model: Model, observed: Any) -> dict[str, tuple[np.ndarray, dict[str, np.ndarray]]]:
    """For each effect, the places of its labels among those of all markets, and their columns."""
    places, columns = observed.rows()
    names = _SIDES + [name for name in columns if name not in ("market", *_SIDES)]
    found = {}
    for name, codes in zip(names, _label_places(model), strict=True):
        real = np.flatnonzero(columns[name] != np.array(None))
        labels, first = np.unique(np.ravel(codes)[places[real]], return_index=True)
        shown = ["market", name] if name in _SIDES and "market" in columns else [name]
        found[name] = labels, {key: columns[key][real[first]] for key in shown}
    return found


@eqx.filter_jit
def _label_places(model: Model) -> list[Array]:
    return label_places(jax.vmap(layout_of)(model.observed), model.used.shape)
