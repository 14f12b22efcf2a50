"""Turn the columns of a long table, one pair a row, into dense tables. This runs on the host."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxgap._core.inputs import as_mask, as_numbers
from jaxgap._core.labels import check_label_order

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


class _Layout:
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
            *market, origin, destination = (
                labels[index] for labels, index in zip(self.labels, cells, strict=True)
            )
            source = source(origin, destination, *market)
        values = self.column(name, convert(name, source), len(cells[0]))
        table = np.zeros(self.shape, values.dtype)
        table[cells] = values
        return table


def pivot(
    origin: Any,
    destination: Any,
    market: Any,
    amount: Any,
    features: Any,
    allowed: Any,
    clusters: Any,
    absent: str | None,
) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray, np.ndarray | None]:
    """The features, plan, allowed cells and cluster codes for `Flows.from_table`."""
    if absent not in (None, "zero", "forbidden"):
        raise ValueError(f"`absent` must be 'zero' or 'forbidden', not {absent!r}.")
    named = isinstance(features, Mapping) or hasattr(features, "columns")
    if not named or len(set(features.keys())) != len(features.keys()):
        raise TypeError("`features` must map distinct names to columns, as a dictionary does.")
    sources = {f"features[{name!r}]": features[name] for name in features}
    columns = {"origin": origin, "destination": destination, "market": market, "amount": amount}
    columns |= {"allowed": allowed, "clusters": clusters, **sources}
    check_label_order(**{name: (column, "rows") for name, column in columns.items()})
    layout = _Layout(origin, destination, market)
    if math.prod(layout.shape) * (2 + len(features.keys())) > _MOST_ENTRIES:
        raise ValueError(
            f"The labels span dense tables of shape {layout.shape}, which are too large. If "
            "markets share no members, number the origins and destinations afresh in each."
        )
    repeats = np.zeros(layout.shape, np.int32)
    np.add.at(repeats, layout.rows, 1)
    if repeats.max() > 1:
        raise ValueError(
            f"There are several rows for {layout.describe(repeats > 1)}. Sum them, or pass the "
            "`market` that tells them apart."
        )
    present = repeats > 0
    permitted = _permitted_cells(layout, present, allowed, absent)

    def numbers(name: str, source: Any, needed: np.ndarray) -> np.ndarray:
        table = layout.spread(name, source, as_numbers, permitted)
        if (bad := needed & ~np.isfinite(table)).any():
            raise ValueError(f"`{name}` is NaN or infinite for {layout.describe(bad)}.")
        return table

    plan = numbers("amount", amount, permitted)
    if (bad := permitted & (plan < 0)).any():
        raise ValueError(f"`amount` is negative for {layout.describe(bad)}.")
    for name, source in (sources | {"clusters": clusters}).items():
        if source is not None and not callable(source) and (permitted & ~present).any():
            raise ValueError(
                f"With absent='zero', `{name}` needs a value for "
                f"{layout.describe(permitted & ~present)}, which has no row. Give it as a function "
                "of the labels, or add rows with an amount of zero."
            )
    tables = [numbers(name, source, permitted) for name, source in sources.items()]
    if clusters is not None:
        clusters = layout.spread(
            "clusters", clusters, lambda *named: as_codes(*named)[1], permitted
        )
    return dict(zip(features, tables, strict=True)), plan, permitted, clusters


def _permitted_cells(
    layout: _Layout, present: np.ndarray, allowed: Any, absent: str | None
) -> np.ndarray:
    # An origin or destination with no row at all in a market takes no part in that market.
    permitted = present.max(axis=-1, keepdims=True) & present.max(axis=-2, keepdims=True)
    if allowed is not None:
        unknown = False if callable(allowed) else ~present
        permitted &= layout.spread("allowed", allowed, as_mask, permitted) | unknown
    if absent is None and (permitted & ~present).any():
        raise ValueError(
            f"There is no row for {layout.describe(permitted & ~present)}. Pass absent='zero' if "
            "nothing moved there, or absent='forbidden' if such pairs lie outside the model or "
            "were not recorded: the two give different estimates."
        )
    return permitted if absent == "zero" else permitted & present
