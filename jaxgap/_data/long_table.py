"""Read and check the columns of a long table, one pair a row. This runs on the host."""

import math
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, Literal

import narwhals as nw
import numpy as np

from jaxgap._core.inputs import as_frame, as_mask, as_numbers, is_categorical
from jaxgap._core.labels import Aligner, Labels
from jaxgap._data.codes import Coded, as_array, as_codes, check_spelling, crossed, unique

# Dense tables of this many numbers take 2 GB on the host.
MOST_ENTRIES = 2**28

Absent = Literal["zero", "forbidden"]

_SAY_WHY = (
    "Pass absent='zero' if nothing moved there, or absent='forbidden' if such pairs lie outside "
    "the model or were not recorded: the two give different estimates."
)


class Rows:
    """The rows of a long table, and after them any pairs without a row where nothing moved.

    A source is a column, or a function of the labels. What it holds for a row that is not
    `allowed` is never checked.
    """

    def __init__(self, origin: Any, destination: Any, market: Any) -> None:
        self._align = Aligner()
        columns = {"origin": origin, "destination": destination, "market": market}
        columns = {k: self._align(k, own, "rows") for k, own in columns.items() if own is not None}
        self.given = np.size(_as_column(columns["origin"]))
        if self.given == 0:
            raise ValueError("The table has no rows.")

        def where(marks: np.ndarray) -> str:
            return f" in {self._row(int(marks.argmax()))}"

        axes = [name for name in ("market", "origin", "destination") if name in columns]
        coded = [as_codes(k, _sized(k, columns[k], self.given), where) for k in axes]
        self.labels, self.places = [own for own, _ in coded], [codes for _, codes in coded]
        if any(own.dtype.kind in "OUT" for own in self.labels[-2:]):
            both = [*self.labels[-2].tolist(), *self.labels[-1].tolist()]
            check_spelling("`origin` and `destination` have", both)
        self.shape = tuple(map(len, self.labels))
        self.allowed = np.ones(self.given, bool)

    def axes(self) -> dict[str, Labels | None]:
        *markets, origins, destinations = (Labels(own.tolist()) for own in self.labels)
        return {"markets": (*markets, None)[0], "origins": origins, "destinations": destinations}

    def index(self) -> Labels | None:
        """That of the allowed rows, if all came from a data frame that has one."""
        index = self._align.labels("rows")
        return (
            None if index is None or len(self.allowed) > self.given else index.where(self.allowed)
        )

    def sides(self) -> list[np.ndarray]:
        """A code for each origin within each market, and for each destination."""
        return [reduce(crossed, [*self.places[:-2], side]) for side in self.places[-2:]]

    def _row(self, position: int) -> str:
        index = self._align.labels("rows")
        return f"row {position if index is None else index.values[position]!r}"

    def describe(self, marks: np.ndarray) -> str:
        """The first marked row, and how many more there are."""
        first, count = int(marks.argmax()), int(marks.sum())
        *market, origin, destination = (
            repr(labels[place[first : first + 1]].tolist()[0])
            for labels, place in zip(self.labels, self.places, strict=True)
        )
        pair = f"{origin} to {destination}{''.join(f' in {label}' for label in market)}"
        row = f", at {self._row(first)}" if first < self.given else ""
        return pair + row + f" (and {count - 1} more)" * (count > 1)

    def refuse(self, fault: str, marks: np.ndarray, cure: str = "") -> None:
        if (bad := marks & self.allowed).any():
            raise ValueError(f"{fault} for {self.describe(bad)}. {cure}".strip())

    def settle(self, allowed: Any, absent: Absent | None, repeats: bool, width: int) -> bool:
        """Decide which pairs are in the model, and say whether any has several rows."""
        if absent not in (None, "zero", "forbidden"):
            raise ValueError(f"`absent` must be 'zero' or 'forbidden', not {absent!r}.")
        keys = np.ravel_multi_index(self.places, self.shape)
        ordered = np.sort(keys)
        again = ordered[1:][ordered[1:] == ordered[:-1]]
        if len(again) and not repeats:
            first, second = np.flatnonzero(keys == keys[np.isin(keys, again).argmax()])[:2]
            raise ValueError(
                f"There are several rows for {self.describe(np.arange(self.given) == first)} and "
                f"{self._row(int(second))}; {len(again)} in all repeat an earlier one. Look for a "
                "bad merge, or pass the `market` that tells them apart. If each is an observation "
                "of its own, pass repeats=True."
            )
        if absent != "forbidden":
            self._add_absent_pairs(self.given - len(again), width)
        is_added = np.arange(len(self.allowed)) >= self.given
        if allowed is not None:
            marks = self.column("allowed", allowed, as_mask, needed=False)
            self.allowed = marks | (is_added & (not callable(allowed)))
        if absent is None:
            self.refuse("There is no row", is_added, _SAY_WHY)
        if not self.allowed.any():
            raise ValueError("`allowed` is False for every row.")
        return len(again) > 0

    def _add_absent_pairs(self, pairs: int, width: int) -> None:
        # An origin or destination with no row at all in a market takes no part in that market.
        market = self.places[0] if len(self.places) == 3 else np.zeros(self.given, np.int64)
        origins, destinations = (
            np.bincount(unique(market * np.int64(count) + side)[0] // count)
            for side, count in zip(self.places[-2:], self.shape[-2:], strict=True)
        )
        if (missing := int(origins @ destinations) - pairs) == 0:
            return
        if math.prod(self.shape) * width > MOST_ENTRIES:
            raise ValueError(
                f"There is no row for {missing:,} pairs, which are too many to fill in with zeros. "
                "Pass absent='forbidden' to leave them out of the model, and give a row to each "
                "pair that could have had a flow."
            )
        present = np.zeros(self.shape, bool)
        present[*self.places] = True
        added = np.nonzero(
            present.any(-1, keepdims=True) & present.any(-2, keepdims=True) & ~present
        )
        self.places = [np.concatenate(both) for both in zip(self.places, added, strict=True)]
        self.allowed = np.ones(self.given + missing, bool)

    def column(
        self, name: str, source: Any, convert: Callable | None = None, needed: bool = True
    ) -> np.ndarray:
        """A value for each row. Unless it is `needed`, a pair without a row gets zero."""
        if isinstance(source, str):
            raise TypeError(f"`{name}` must be the column itself, not its name {source!r}.")
        convert = convert or (lambda _, values: values)
        filled: Any = self.allowed if callable(source) else slice(self.given)
        if callable(source):
            *market, origin, destination = (
                own[place[filled]] for own, place in zip(self.labels, self.places, strict=True)
            )
            values = _sized(name, convert(name, source(origin, destination, *market)), len(origin))
        else:
            values = _sized(name, convert(name, self._align(name, source, "rows")), self.given)
        if len(values) == len(self.allowed):
            return values
        if needed and not callable(source):
            self.refuse(
                f"With absent='zero', `{name}` needs a value",
                np.arange(len(self.allowed)) >= self.given,
                "That pair has no row: give a function of the labels, or add rows of zero.",
            )
        whole = np.zeros(len(self.allowed), values.dtype)
        whole[filled] = values
        return whole

    def numbers(self, name: str, source: Any, needed: bool = True) -> np.ndarray:
        return self._finite(name, self.column(name, source, _as_numbers_or_text, needed))

    def _finite(self, name: str, values: np.ndarray) -> np.ndarray:
        if values.dtype == object:
            values, given = np.array([*map(_as_float, values)], float), values
            if (bad := self.allowed & np.isnan(values)).any():
                self.refuse(f"`{name}` must be a number, but is {given[bad.argmax()]!r}", bad)
        self.refuse(f"`{name}` is NaN or infinite", ~np.isfinite(values))
        return values

    def sizes(self, name: str, source: Any, needed: bool = True) -> np.ndarray:
        values = self.numbers(name, source, needed)
        self.refuse(f"`{name}` is negative", values < 0)
        return values

    def codes(self, name: str, source: Any) -> Coded:
        """Of the allowed rows. A tuple of sources stands for their combinations."""
        if isinstance(source, tuple) and _are_sources(source):
            parts = [self.codes(name, part) for part in source]
            codes = reduce(crossed, [own for _, own in parts])
            some = np.zeros(codes.max() + 1, int)
            some[codes] = np.arange(len(codes))
            labels = zip(*(labels[own[some]].tolist() for labels, own in parts), strict=True)
            return np.fromiter(labels, object), codes
        return self._coded(name, self.column(name, source))

    def _coded(self, name: str, values: np.ndarray) -> Coded:
        return as_codes(
            name, values[self.allowed], lambda at: f" for {self.describe(self.spread(at))}"
        )

    def groupings(self, name: str, sources: Any) -> dict[str, Coded]:
        """One source of labels, a list of them, or a dictionary or frame that names them."""
        if sources is None or (isinstance(sources, list | tuple) and not sources):
            return {}
        named = _named(sources)
        if named is None:
            several = isinstance(sources, list | tuple) and _are_sources(sources)
            named = (
                {f"{name}[{k}]": own for k, own in enumerate(sources)}
                if several
                else {name: sources}
            )
        return {str(key): self.codes(str(key), source) for key, source in named.items()}

    def spread(self, values: np.ndarray) -> np.ndarray:
        """What the allowed rows hold, with zero for the others."""
        whole = np.zeros(len(self.allowed), values.dtype)
        whole[self.allowed] = values
        return whole

    def features(self, sources: Mapping[Any, Any]) -> dict[Any, np.ndarray]:
        """With a dummy for each category but the first in place of categories or words."""
        columns = {}
        for key, source in sources.items():
            name = f"features[{key!r}]"
            is_declared = (order := _categories(source)) is not None
            values = self.column(name, source, None if is_declared else _as_numbers_or_text)
            if not is_declared and not _are_words(values, self.allowed):
                columns[key] = self._finite(name, values)
                continue
            labels, codes = self._coded(name, values)
            present = {label: code for code, label in enumerate(labels.tolist())}
            for label in [label for label in order or present if label in present][1:]:
                columns[f"{key}[{label}]"] = self.spread(codes == present[label])
        if not columns:
            raise ValueError("`features` is empty, or has only one category: give at least one.")
        return columns

    def table(self, values: np.ndarray) -> np.ndarray:
        """The dense table, whose axes are market, origin and destination."""
        table = np.zeros(self.shape, values.dtype)
        table[*self.places] = values
        return table


def _categories(source: Any) -> list | None:
    """Those declared, in their order; an empty list for codes; and None for anything else."""
    series: Any = as_frame(source)
    if is_categorical(getattr(series, "dtype", nw.Unknown())):
        return series.drop_nulls().unique().sort().to_list()
    # pandas also has categories that are no series, as `cut` makes of an array.
    if series is None and hasattr(source, "categories"):
        return list(source.categories)
    # Text such as "01" is a code, and no number.
    values = as_array(source).ravel()
    return [] if values.dtype.kind in "OU" and any(map(_is_code, values.tolist())) else None


def _is_code(value: Any) -> bool:
    return isinstance(value, str) and len(value) > 1 and value[0] == "0" and value.isdigit()


def named_sources(features: Any) -> dict[Any, Any]:
    if (named := _named(features)) is None:
        raise TypeError("`features` must map distinct names to columns, as a dictionary does.")
    return named


def _named(sources: Any) -> dict[Any, Any] | None:
    if isinstance(sources, Mapping):
        return dict(sources)
    frame: Any = as_frame(sources)
    return (
        {c.name: c.to_native() for c in frame.iter_columns()} if hasattr(frame, "columns") else None
    )


def _are_sources(items: list | tuple) -> bool:
    """Not labels, which may be tuples too."""
    first = items[0]
    return (
        _are_sources(first) if isinstance(first, tuple) else callable(first) or np.ndim(first) > 0
    )


def _as_column(values: Any) -> np.ndarray:
    has_tuples = isinstance(values, list) and values and isinstance(values[0], tuple)
    return np.fromiter(values, object) if has_tuples else as_array(values)


def _sized(name: str, values: Any, length: int) -> np.ndarray:
    if (values := _as_column(values)).shape != (length,):
        raise ValueError(f"`{name}` has shape {values.shape}, but needs {(length,)}.")
    return values


def _as_numbers_or_text(name: str, values: Any) -> np.ndarray:
    try:
        return np.asarray(as_numbers(name, values))
    except (TypeError, ValueError):
        if not any(isinstance(value, str) for value in np.ravel(as_array(values))):
            raise
        return as_array(values).astype(object)


def _as_float(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def _are_words(values: np.ndarray, among: np.ndarray) -> bool:
    """A column of numbers with a misprint in it is no column of categories."""
    if values.dtype != object:
        return False
    texts = (str(value).replace(",", "").strip(" %$") for value in set(values[among].tolist()))
    return all(math.isnan(_as_float(text)) for text in texts)
