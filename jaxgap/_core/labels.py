"""The labels that data frames carry, by which arguments are matched with each other."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import narwhals as nw
import numpy as np

from jaxgap._core.inputs import as_frame

_SHOWN = 4


class Labels:
    """The labels along one axis. They can be a static field of a pytree."""

    def __init__(self, source: Iterable[Hashable], is_default: bool = False) -> None:
        self._source: Any = source if hasattr(source, "equals") else tuple(source)
        # Whether they are only the numbering that pandas gives to what has no labels.
        self.is_default = is_default

    @cached_property
    def values(self) -> tuple[Hashable, ...]:
        values = self._source.tolist() if hasattr(self._source, "tolist") else self._source
        return tuple(None if isinstance(x, float) and x != x else x for x in values)

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.values)

    def __hash__(self) -> int:
        return len(self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Labels) or self.is_default != other.is_default:
            return False
        return self.agree_with(other)

    def __repr__(self) -> str:
        more = ", ..." * (len(self) > _SHOWN)
        return f"({', '.join(map(repr, self.values[:_SHOWN]))}{more})"

    def where(self, marks: np.ndarray) -> "Labels":
        """Of a data frame's index."""
        return self if marks.all() else Labels(self._source[marks])

    def agree_with(self, other: "Labels") -> bool:
        mine, theirs = self._source, other._source
        if hasattr(mine, "equals") and hasattr(theirs, "equals"):
            return mine.equals(theirs)
        return self.values == other.values

    def places_in(self, other: "Labels", both: str, strict: bool = True) -> np.ndarray | None:
        """Where each of these labels stands in `other`, or None if position says as much.

        Labels that have nothing in common name different things, and go by position. So do those
        that only overlap, unless `strict`. `both` names the two owners in an error.
        """
        if self.agree_with(other):
            return None
        mine, theirs = set(self.values), set(other.values)
        unnamed = self.is_default or other.is_default
        if mine != theirs or len(self) != len(other):
            if (
                strict
                and not unnamed
                and not mine & theirs
                and {*map(str, mine)} == {*map(str, theirs)}
            ):
                raise ValueError(f"{both} have labels of different types: {self} and {other}.")
            if strict and not unnamed and mine != theirs and mine & theirs:
                odd = Labels(x for x in (*self.values, *other.values) if x not in mine & theirs)
                raise ValueError(f"{both} have different labels: only one of them has {odd}.")
            return None
        if unnamed or len(mine) < len(self):
            why = "one has only default labels" if unnamed else "some labels repeat"
            raise ValueError(
                f"{both} hold the same labels in different orders, and {why}, so they cannot be "
                "matched by name. Align them, or pass `.to_numpy()` to go by position."
            )
        place = {label: index for index, label in enumerate(other.values)}
        return np.array([place[label] for label in self.values])


def labels_of(values: Any) -> tuple[Labels | None, ...]:
    """The labels of each axis of a data frame or series. Anything else has no axes here."""
    if isinstance(values, Labels):
        return (values,)
    frame = as_frame(values)
    if frame is None:
        return ()
    index = nw.maybe_get_index(frame)
    rows = None if index is None else Labels(index, _counts_up(index))
    if isinstance(frame, nw.Series):
        return (rows,)
    return rows, Labels(frame.columns, _counts_up(frame.columns))


def _counts_up(labels: Any) -> bool:
    ends = len(labels) > 0 and all(type(labels[end]) in (int, np.int64) for end in (0, -1))
    return ends and np.array_equal(labels, np.arange(len(labels)))


class Aligner:
    """Puts the arguments of one call in one order, along axes named as in `batch_shape`.

    The first labels met on an axis set its order. A series lies along the first axis named,
    and a dictionary along the only one.
    """

    def __init__(self, lenient: str = "") -> None:
        self._first: dict[str, tuple[str, Labels]] = {}
        # Axes whose labels may differ in part, as the coordinates of two sides do.
        self._lenient = lenient.split()

    def __call__(self, name: str, values: Any, axes: str) -> Any:
        """`values`, reordered if need be. Bare `Labels` only set an order."""
        names = axes.split()
        found = labels_of(values)
        if isinstance(values, Mapping) and len(names) == 1:
            found, values = (Labels(values),), list(values.values())
        skipped = max(0, len(found) - len(names))
        for position, (axis, labels) in enumerate(
            zip(names, found[skipped:], strict=False), skipped
        ):
            if labels is None:
                continue
            owner, first = self._first.setdefault(axis, (name, labels))
            both = " and ".join(n if " " in n else f"`{n}`" for n in (owner, name))
            order = first.places_in(labels, f"Along the {axis}, {both}", axis not in self._lenient)
            if order is not None and isinstance(values, list):
                values = [values[place] for place in order]
            elif order is not None:
                frame: Any = as_frame(values)
                values = (frame[:, order.tolist()] if position else frame[order]).to_native()
            elif first.is_default and not labels.is_default:
                self._first[axis] = name, labels
        return values

    def labels(self, axis: str) -> Labels | None:
        return self._first[axis][1] if axis in self._first else None


def names_of(labels: Labels | None) -> Labels | None:
    """The labels, if they are names that someone gave."""
    return None if labels is None or labels.is_default else Labels(map(str, labels.values))
