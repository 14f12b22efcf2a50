"""Labels of any type as integer codes. This runs on the host."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgap._core.inputs import is_traced
from jaxgap._core.labels import Aligner

# Integers that span at most this many times their number are counted rather than sorted.
_MOST_SPAN = 4

# The distinct labels in sorted order, and the position of each value among them.
Coded = tuple[np.ndarray, np.ndarray]


def as_array(values: Any) -> np.ndarray:
    # NumPy would turn a list that mixes strings with numbers or NaN into strings.
    return np.asarray(values, object if isinstance(values, list | tuple) else None)


def as_codes(name: str, values: Any, where: Callable[[np.ndarray], str] = lambda _: "") -> Coded:
    """`where` describes the marked values, for an error."""
    values = as_array(values)
    if values.dtype == "datetime64[ns]":  # As Python objects, these would be plain integers.
        values = values.astype("datetime64[us]")
    if values.dtype == object:
        # Hashing first is ten times quicker than sorting Python objects.
        items = values.ravel().tolist()
        labels = _in_order(name, set(items), lambda: where(np.array([*map(_is_missing, items)])))
        position = {label: code for code, label in enumerate(labels)}
        codes = np.fromiter(map(position.__getitem__, items), np.int32, len(items))
    else:
        labels, codes = unique(values.ravel())
        if labels.dtype.kind in "UT" or (labels != labels).any():
            _in_order(name, list(labels.astype(object)), lambda: where(values != values))
    return labels, codes.reshape(values.shape)


def unique(values: np.ndarray) -> Coded:
    if values.dtype.kind == "i" and values.size:
        least = int(values.min())
        if int(values.max()) - least <= _MOST_SPAN * values.size:
            shifted = np.subtract(values, least, dtype=np.int64)
            present = np.bincount(shifted) > 0
            return np.flatnonzero(present) + least, (present.cumsum(dtype=np.int32) - 1)[shifted]
    labels, codes = np.unique(values, return_inverse=True)
    return labels, codes.astype(np.int32)


def crossed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A code for each combination of two codes that occurs."""
    return unique(first * np.int64(second.max() + 1) + second)[1]


def _is_missing(label: Any) -> bool:
    # Compared with itself, pandas's NA gives itself.
    return label is None or not np.isscalar(same := label == label) or not same


def _in_order(name: str, labels: Any, where: Callable[[], str]) -> np.ndarray:
    if any(type(label) not in (str, int) and _is_missing(label) for label in labels):
        raise ValueError(
            f"`{name}` has a missing label{where()}. (Unless it is given keep_default_na=False, "
            "pandas reads the text NA as missing.)"
        )
    check_spelling(f"`{name}` has", labels)
    try:
        return np.fromiter(sorted(labels), object)
    except TypeError:
        examples = " and ".join(sorted({type(x): repr(x) for x in labels}.values()))
        raise ValueError(f"`{name}` has labels of several types, such as {examples}.") from None


def check_spelling(owner: str, labels: Iterable) -> None:
    """One country under two names would be fitted as two, and `origin != destination` be wrong."""
    first: dict[str, Any] = {}
    for label in labels:
        text = " ".join(str(label).casefold().split())
        other = first.setdefault(text if type(label) is str else text.removesuffix(".0"), label)
        if other != label:
            raise ValueError(
                f"{owner} the labels {' and '.join(sorted(map(repr, (other, label))))}, which "
                "differ only in type, case or spaces. Give them one type and spelling, or, if they "
                "do name different things, labels that differ more."
            )


def as_clusters(align: Aligner, clusters: Any, axes: str, ndim: int) -> Any:
    """Integer labels for cells with `ndim` axes: one array, or a tuple for several ways."""

    def coded(labels: Any) -> jax.Array:
        labels = align("clusters", labels, axes)
        is_ready = isinstance(labels, jax.Array) and is_traced(labels)
        return labels if is_ready else jnp.asarray(as_codes("clusters", labels)[1])

    if isinstance(clusters, Mapping):
        clusters = list(clusters.values())
    elif not (isinstance(clusters, list | tuple) and clusters and np.ndim(clusters[0]) >= ndim):
        return None if clusters is None else coded(clusters)
    return tuple(jnp.broadcast_arrays(*map(coded, clusters))) or None
