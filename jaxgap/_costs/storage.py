"""`save` and `load`: a cost model in a file, with no pickle.

The file is a NumPy `.npz` archive. Its entry `header` is JSON that gives the format's version and
describes the model, whose arrays are the other entries.
"""

import json
import os
import zipfile
import zlib
from contextlib import AbstractContextManager, nullcontext
from typing import IO, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxgap._core.labels import Labels
from jaxgap._costs.base import AbstractCost, CostLike
from jaxgap._costs.bilinear import BilinearCost
from jaxgap._costs.diagonal import DiagonalCost
from jaxgap._costs.gated import GatedCost
from jaxgap._costs.kernel import FeatureMap, KernelCost
from jaxgap._costs.linear import LinearCost
from jaxgap._costs.mahalanobis import MahalanobisCost

File = str | os.PathLike | IO[bytes]

VERSION = 1
_FORMAT = "jaxgap cost"
# Each model's fields that its constructor takes, in order. The names are part of the format.
_MODELS: dict[str, tuple[type, tuple[str, ...]]] = {
    "DiagonalCost": (DiagonalCost, ("weights",)),
    "MahalanobisCost": (MahalanobisCost, ("matrix",)),
    "BilinearCost": (BilinearCost, ("matrix",)),
    "LinearCost": (LinearCost, ("theta", "features", "base")),
    "KernelCost": (KernelCost, ("matrix", "of_x", "of_y")),
    "FeatureMap": (FeatureMap, ("origin", "reach", "scale", "landmarks", "mixing")),
    "GatedCost": (GatedCost, ("cost", "gate")),
}
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, ValueError, NotImplementedError)


def save(file: File, cost: CostLike) -> None:
    """Write a cost model, with its names, to a path or a binary file.

    Of your own functions and modules only the arrays are stored. `load` takes the rest from you.

    Raises:
        TypeError: If `cost` is not a cost model.

    Examples:
        >>> import io
        >>> jg.save(file := io.BytesIO(), jg.LinearCost([2, 1], names=["km", "border"]))
        >>> jg.load(io.BytesIO(file.getvalue())).names
        ('km', 'border')
    """
    if not callable(cost) or isinstance(cost, type):
        raise TypeError(f"`cost` must be a cost model, such as a fit's `.cost`, not {type(cost)}.")
    arrays: dict[str, Any] = {}
    header = {"format": _FORMAT, "version": VERSION, "cost": _describe(cost, arrays)}
    with _opened(file, "wb") as stream:
        np.savez(stream, header=json.dumps(header), **arrays)


def load(file: File, like: CostLike | None = None, **functions: Any) -> Any:
    """Read a cost model that `save` wrote.

    Args:
        file: A path or a binary file.
        like: For a model of your own, one of the same form, without any `GatedCost` round it. It
            gets the stored arrays.
        functions: Your own parts of a `LinearCost`: `features=` and `base=`, or `base_features=`
            for those of its base.

    Raises:
        ValueError: If the file is damaged or from a newer release, or does not suit what you gave.

    Examples:
        >>> import io
        >>> jg.save(file := io.BytesIO(), jg.LinearCost([2], jnp.subtract))
        >>> float(jg.load(io.BytesIO(file.getvalue()), features=jnp.subtract)([5], [1]))
        8.0
    """
    with _opened(file, "rb") as stream:
        try:
            with np.lib.npyio.NpzFile(stream) as archive:
                arrays = dict(archive)
            header = json.loads(arrays.pop("header").item())
            version = {_FORMAT: header["version"]}[header["format"]]
        except (*_DAMAGE, OSError, RuntimeError, TypeError) as error:
            raise ValueError(
                f"The file is damaged, or was not written by `save`: {error!r}"
            ) from None
    if version != VERSION:
        raise ValueError(
            f"The file has format version {version}, and this jaxgap reads only up to {VERSION}. "
            "Upgrade jaxgap."
        )
    given = functions | ({} if like is None else {"like": like})
    try:
        cost = _build(header["cost"], arrays, given, "")
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"The file is damaged: {error!r}") from None
    if unused := sorted(set(given) - {"like"}):
        raise ValueError(f"The stored model has no part of your own for {unused}.")
    return cost


def _opened(file: File, mode: str) -> AbstractContextManager[IO[bytes]]:
    return open(file, mode) if isinstance(file, str | os.PathLike) else nullcontext(file)


def _describe(part: Any, arrays: dict[str, Any]) -> Any:
    def stored(array: Any) -> str:
        arrays[key := f"array{len(arrays)}"] = _as_numpy(array)
        return key

    if part is None:
        return None
    if eqx.is_array(part):
        return {"array": stored(part)}
    for name, (model, fields) in _MODELS.items():
        if type(part) is model:
            return {
                "model": name,
                "fields": [_describe(getattr(part, field), arrays) for field in fields],
                "labels": _labels(part),
            }
    leaves = [stored(leaf) for leaf in jax.tree.leaves(part) if _is_stored(leaf)]
    return {"own": leaves, "labels": _labels(part)}


def _labels(cost: Any) -> dict[str, list]:
    if not isinstance(cost, AbstractCost):
        return {}
    labels = {axis: cost.labels(axis) for axis in ("features", "x", "y")}
    return {axis: list(names) for axis, names in labels.items() if names}


def _is_stored(leaf: Any) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, float)


def _as_numpy(array: Any) -> np.ndarray:
    """In a dtype that NumPy itself can read back."""
    if jnp.issubdtype(jnp.result_type(array), jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(array))
    array = np.asarray(array)
    return array.astype("float32") if array.dtype.kind == "V" else array


def _build(
    description: Any, arrays: dict[str, np.ndarray], given: dict[str, Any], path: str
) -> Any:
    if description is None:
        return None
    if "array" in description:
        return arrays[description["array"]]
    labels = {axis: Labels(names) for axis, names in description.get("labels", {}).items()}
    if "own" in description:
        part = _filled(path or "like", given, [arrays[key] for key in description["own"]])
    else:
        model, fields = _MODELS[description["model"]]
        # A wrapped model's own parts go by the names that they would have without the wrapper.
        paths = (path if field == "cost" else f"{path}_{field}".lstrip("_") for field in fields)
        parts = zip(description["fields"], paths, strict=True)
        part = model(*(_build(one, arrays, given, own) for one, own in parts))
    return part.labelled(labels) if isinstance(part, AbstractCost) else part


def _filled(name: str, given: dict[str, Any], stored: list[np.ndarray]) -> Any:
    """The caller's own part, holding the stored arrays."""
    if name not in given:
        raise ValueError(
            f"The stored model holds a function or module of your own: pass `{name}=`."
        )
    leaves, structure = jax.tree.flatten(given.pop(name))
    places = [place for place, leaf in enumerate(leaves) if _is_stored(leaf)]
    shapes = [_as_numpy(leaves[place]).shape for place in places]
    if shapes != (expected := [array.shape for array in stored]):
        raise ValueError(
            f"`{name}` has arrays of shapes {shapes}, but the stored ones are {expected}."
        )
    for place, array in zip(places, stored, strict=True):
        leaf = leaves[place]
        if jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key):
            leaves[place] = jax.random.wrap_key_data(
                jnp.asarray(array), impl=jax.random.key_impl(leaf)
            )
        else:
            leaves[place] = jnp.asarray(array, getattr(leaf, "dtype", None))
    return structure.unflatten(leaves)
