"""Join single groups of points along a new leading axis, padded to the largest."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxgap._core.loops import is_traced
from jaxgap._core.precision import Remainder


def stack_padded(arrays: Sequence[Any], fill: int = 0) -> Array:
    return jnp.asarray(_stacked(arrays, fill))


def _stacked(arrays: Sequence[Any], fill: int = 0) -> Any:
    # On the host, padding compiles nothing for each size of group.
    numpy: Any = jnp if is_traced(arrays) else np
    shape = np.max([array.shape for array in arrays], axis=0)

    def padded(array: Any) -> Any:
        widths = [(0, int(missing)) for missing in shape - array.shape]
        return numpy.pad(numpy.asarray(array), widths, constant_values=fill)

    return numpy.stack([padded(array) for array in arrays])


def stack_marks(
    marks: Sequence[Array | None], shapes: Sequence[tuple[int, ...]], marks_padding: bool = False
) -> Bool[Array, "groups ..."] | None:
    """None stands for all True, and stays None unless it must mark the padding."""
    if all(own is None for own in marks) and not (marks_padding and len(set(shapes)) > 1):
        return None
    pairs = zip(marks, shapes, strict=True)
    return stack_padded([np.ones(shape, bool) if own is None else own for own, shape in pairs])


def stack_sides(groups: Sequence[Any]) -> dict[str, Any]:
    """The fields `x`, `y`, `remainders` and `coordinates`, with the coordinates in one order."""
    fields: dict[str, Any] = {"remainders": (), "coordinates": ()}
    for side, name in enumerate("xy"):
        points = [getattr(group, name) for group in groups]
        if len(dimensions := {own.shape[1] for own in points if len(own)}) > 1:
            raise ValueError(f"The groups' dimensions of `{name}` differ: {sorted(dimensions)}.")
        names = next(filter(None, (group.coordinates[side] for group in groups)), None)
        orders = [
            None if names is None or own is None else names.places_in(own, "Two groups")
            for own in (group.coordinates[side] for group in groups)
        ]
        rests, remainder = [group.remainders[side] for group in groups], None
        if any(rest is not None for rest in rests):
            pairs = zip(points, rests, strict=True)
            parts = [np.zeros(p.shape, p.dtype) if r is None else r.values for p, r in pairs]
            remainder = Remainder(_in_order(parts, orders))
        fields[name] = jnp.asarray(_in_order(points, orders))
        fields["remainders"] += (remainder,)
        fields["coordinates"] += (names,)
    return fields


def _in_order(parts: Sequence[Any], orders: Sequence[np.ndarray | None]) -> Any:
    pairs = zip(parts if is_traced(parts) else map(np.asarray, parts), orders, strict=True)
    return _stacked([part if order is None else part[:, order] for part, order in pairs])
