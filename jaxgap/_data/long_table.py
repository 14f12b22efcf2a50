"""Turn the columns of a long table, one pair a row, into dense tables. This runs on the host."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxgap._core.inputs import as_frame, as_mask, as_numbers, is_categorical
from jaxgap._core.labels import Aligner, Labels

# Dense tables of this many numbers take 2 GB on the host.
_MOST_ENTRIES = 2**28


def as_codes(name: str, values: Any) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels in sorted order, and the position of each value among them."""
    # NumPy would turn a list that mixes strings with numbers or NaN into strings.
    values = np.asarray(values, object if isinstance(values, list | tuple) else None)
    if values.dtype != object:
        labels, codes = np.unique(values, return_inverse=True)
        missing = np.any(labels != labels)
    else:
        # Hashing first is ten times quicker than sorting Python objects.
        items = values.ravel().tolist()
        try:
            labels = np.fromiter(sorted(set(items)), object)
            missing = any(label is None or label != label for label in labels)
        except TypeError:
            labels, missing = values[:0], True
        position = {label: code for code, label in enumerate(labels)}
        codes = np.fromiter(() if missing else map(position.__getitem__, items), int)
    if missing:
        raise ValueError(
            f"`{name}` has a missing label, or labels of several types. (Unless it is given "
            "keep_default_na=False, pandas reads the text NA as missing.)"
        )
    return labels, codes.reshape(values.shape)


class _Placement:
    """Where each row lies in the dense table, whose axes are market, origin and destination."""

    def __init__(self, origin: Any, destination: Any, market: Any) -> None:
        columns = {"origin": origin, "destination": destination}
        columns = columns if market is None else {"market": market, **columns}
        coded = {name: as_codes(name, column) for name, column in columns.items()}
        self.length = coded["origin"][1].size
        if self.length == 0:
            raise ValueError("The table has no rows.")
        self.labels = [labels for labels, _ in coded.values()]
        self.rows = tuple(self.column(name, codes) for name, (_, codes) in coded.items())
        self.shape = tuple(map(len, self.labels))

    def column(self, name: str, values: Any, length: int | None = None) -> np.ndarray:
        needed = (self.length if length is None else length,)
        if np.shape(values) != needed:
            raise ValueError(f"`{name}` has shape {np.shape(values)}, but needs {needed}.")
        return np.asarray(values)

    def describe(self, cells: np.ndarray) -> str:
        """The first marked cell, and how many more there are."""
        *market, origin, destination = (
            repr(labels[index : index + 1].tolist()[0])
            for labels, index in zip(self.labels, np.argwhere(cells)[0], strict=True)
        )
        more = f" (and {cells.sum() - 1} more)" if cells.sum() > 1 else ""
        return f"{origin} to {destination}{''.join(f' in {label}' for label in market)}{more}"

    def spread(self, name: str, source: Any, convert: Any, wanted: np.ndarray) -> np.ndarray:
        """A column as a dense table, or a function of the labels evaluated on the wanted cells."""
        cells = np.nonzero(wanted) if callable(source) else self.rows
        if callable(source):
            self._check_comparable(name)
            *market, origin, destination = (
                labels[index] for labels, index in zip(self.labels, cells, strict=True)
            )
            source = source(origin, destination, *market)
        values = self.column(name, convert(name, source), len(cells[0]))
        table = np.zeros(self.shape, values.dtype)
        table[cells] = values
        return table

    def _check_comparable(self, name: str) -> None:
        """A function would find 7 unequal to "7"."""
        origins, destinations = (labels.tolist() for labels in self.labels[-2:])
        if not set(origins) & set(destinations) and {*map(_text, origins)} & {
            *map(_text, destinations)
        }:
            raise ValueError(
                f"`origin` holds labels such as {origins[0]!r} and `destination` such as "
                f"{destinations[0]!r}, which `{name}` could not compare. Give them one type."
            )


def _text(label: Any) -> str:
    return str(label).removesuffix(".0")


class Pivoted(NamedTuple):
    features: dict[str, np.ndarray]
    plan: np.ndarray
    allowed: np.ndarray
    clusters: np.ndarray | None
    origins: Labels
    destinations: Labels
    markets: Labels | None


def _feature_columns(features: Any, align: Aligner) -> dict[str, Any]:
    """The columns or functions by name, with dummies in place of each categorical column."""
    frame = (
        None
        if isinstance(features, Mapping)
        else as_frame(align("features", features, "rows features"))
    )
    if hasattr(frame, "columns"):
        features = {column.name: column for column in frame.iter_columns()}  # pyright: ignore[reportAttributeAccessIssue, reportOptionalMemberAccess]
    elif isinstance(features, Mapping):
        features = {key: align(f"features[{key!r}]", own, "rows") for key, own in features.items()}
    else:
        raise TypeError("`features` must map distinct names to columns, as a dictionary does.")
    columns = {}
    for key, values in features.items():
        column: Any = as_frame(values)
        if column is None or not is_categorical(column.dtype):
            columns[key] = values
            continue
        labels, codes = as_codes(f"features[{key!r}]", column.to_list())
        present = {label: code for code, label in enumerate(labels)}
        # Categories sort in the order in which they were declared.
        ordered = column.unique().sort().to_list()
        columns |= {f"{key}[{label}]": codes == present[label] for label in ordered[1:]}
    return columns


def pivot(
    origin: Any,
    destination: Any,
    market: Any,
    amount: Any,
    features: Any,
    allowed: Any,
    clusters: Any,
    absent: str | None,
) -> Pivoted:
    """The features, plan, allowed cells and cluster codes for `Flows.from_table`."""
    if absent not in (None, "zero", "forbidden"):
        raise ValueError(f"`absent` must be 'zero' or 'forbidden', not {absent!r}.")
    align = Aligner()
    columns = {"origin": origin, "destination": destination, "market": market, "amount": amount}
    columns |= {"allowed": allowed, "clusters": clusters}
    origin, destination, market, amount, allowed, clusters = (
        align(name, column, "rows") for name, column in columns.items()
    )
    features = _feature_columns(features, align)
    sources = {f"features[{name!r}]": source for name, source in features.items()}
    placement = _Placement(origin, destination, market)
    if math.prod(placement.shape) * (2 + len(features)) > _MOST_ENTRIES:
        raise ValueError(
            f"The labels span dense tables of shape {placement.shape}, which are too large. If "
            "markets share no members, number the origins and destinations afresh in each."
        )
    repeats = np.zeros(placement.shape, np.int32)
    np.add.at(repeats, placement.rows, 1)
    if repeats.max() > 1:
        raise ValueError(
            f"There are several rows for {placement.describe(repeats > 1)}. Sum them, or pass the "
            "`market` that tells them apart."
        )
    present = repeats > 0
    permitted = _permitted_cells(placement, present, allowed, absent)

    def numbers(name: str, source: Any, needed: np.ndarray) -> np.ndarray:
        table = placement.spread(name, source, as_numbers, permitted)
        if (bad := needed & ~np.isfinite(table)).any():
            raise ValueError(f"`{name}` is NaN or infinite for {placement.describe(bad)}.")
        return table

    plan = numbers("amount", amount, permitted)
    if (bad := permitted & (plan < 0)).any():
        raise ValueError(f"`amount` is negative for {placement.describe(bad)}.")
    for name, source in (sources | {"clusters": clusters}).items():
        if source is not None and not callable(source) and (permitted & ~present).any():
            raise ValueError(
                f"With absent='zero', `{name}` needs a value for "
                f"{placement.describe(permitted & ~present)}, which has no row. Give it as a "
                "function of the labels, or add rows with an amount of zero."
            )
    tables = [numbers(name, source, permitted) for name, source in sources.items()]
    if clusters is not None:
        clusters = placement.spread(
            "clusters", clusters, lambda *named: as_codes(*named)[1], permitted
        )
    *markets, origins, destinations = (Labels(labels.tolist()) for labels in placement.labels)
    named = dict(zip(features, tables, strict=True))
    return Pivoted(named, plan, permitted, clusters, origins, destinations, *markets or [None])


def _permitted_cells(
    placement: _Placement, present: np.ndarray, allowed: Any, absent: str | None
) -> np.ndarray:
    # An origin or destination with no row at all in a market takes no part in that market.
    permitted = present.max(axis=-1, keepdims=True) & present.max(axis=-2, keepdims=True)
    if allowed is not None:
        unknown = False if callable(allowed) else ~present
        permitted &= placement.spread("allowed", allowed, as_mask, permitted) | unknown
    if absent is None and (permitted & ~present).any():
        raise ValueError(
            f"There is no row for {placement.describe(permitted & ~present)}. Pass absent='zero' "
            "if nothing moved there, or absent='forbidden' if such pairs lie outside the model or "
            "were not recorded: the two give different estimates."
        )
    return permitted if absent == "zero" else permitted & present
