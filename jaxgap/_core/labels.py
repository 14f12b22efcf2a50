"""Notice pandas values that would be misread, since arrays are read by position."""

from typing import Any


def check_label_order(**arguments: tuple[Any, str]) -> None:
    """Refuse pandas values that hold the same labels in different orders along a named axis.

    They are read by position, where pandas would align them. The axes are named as in
    `batch_shape`, and a Series lies along the first.
    """
    seen: dict[str, list[tuple[str, Any]]] = {}
    for name, (values, axes) in arguments.items():
        names = axes.split()
        for axis, labels in zip(names, getattr(values, "axes", ())[-len(names) :], strict=False):
            for other, theirs in seen.setdefault(axis, []):
                if not labels.equals(theirs) and _same_members(labels, theirs):
                    both = " and ".join(f"`{n}`" if " " not in n else n for n in (name, other))
                    raise ValueError(
                        f"{both} label the {axis} in different orders, but are "
                        "read by position. Align them with `.reindex`, or pass `.to_numpy()`."
                    )
            seen[axis].append((name, labels))


class Labels:
    """The labels of the first `(values, axis)` that has any, as a static field of a pytree.

    All of them count as equal, so that new labels compile nothing.
    """

    def __init__(self, *sources: tuple[Any, int]) -> None:
        self.axes = [values.axes[axis] for values, axis in sources if hasattr(values, "axes")][:1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Labels)

    def __hash__(self) -> int:
        return 0


def _same_members(first: Any, second: Any) -> bool:
    """Flattened, so that pandas can compare labels of any depth, and NaN with NaN."""
    first, second = first.to_flat_index(), second.to_flat_index()
    return len(first) == len(second) and first.isin(second).all() and second.isin(first).all()
