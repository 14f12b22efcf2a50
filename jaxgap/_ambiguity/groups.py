"""The worst case over groups, when each step sees only a minibatch.

The set weighs running means of the groups' losses. The gradient is that of the batch's losses,
each divided by how often its group is drawn, which makes it unbiased for those weights.
"""

import operator
from contextlib import suppress
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int32
from numpy.typing import ArrayLike

from jaxgap._ambiguity.base import AmbiguitySet
from jaxgap._ambiguity.problems import axis_sizes, batched_fields, loss_axes, worst_cases
from jaxgap._core.double_word import DoubleWord, two_sum
from jaxgap._core.inputs import as_double_word, as_floats, as_numbers, refuse_underflow
from jaxgap._core.labels import Aligner, Labels
from jaxgap._core.numerics import divide, finite
from jaxgap._core.slopes import slope_only
from jaxgap._core.status import Check, Status, nan_unless_ok, raise_on_failure, status_of
from jaxgap._core.trees import quick_jit, replace

# How often a group is drawn changes only with the sampler, so it is remembered this much longer.
_SLOWER = 100
# Up to this many samples times groups, masked sums are quicker than a scatter.
_MOST_MASKED = 2**16
_REDUCTIONS = {
    "sum": (0, jnp.sum, jax.ops.segment_sum),
    "min": (np.inf, jnp.min, jax.ops.segment_min),
}

_BAD_LOSSES = "`losses` must be finite, but holds NaN or infinity. Give padding a weight of zero."
_BAD_GROUPS = (
    "`groups` must hold whole numbers from 0 to {last}, one less than the state's count of groups. "
    "Give padding a weight of zero."
)
_NOT_CODES = (
    "`groups` must be an array of codes from 0, not names or categories. Number them once for the "
    "whole data, as `.cat.codes` or `np.unique(names, return_inverse=True)` does."
)
_UNSORTED_NAMES = (
    "The set names its points {labels}, which does not say which has which code in `groups`. Count "
    "the codes themselves, or put the names in the order of the codes and pass `.to_numpy()`."
)
_BAD_WEIGHTS = "`weights` must be finite and not negative."
_BAD_MEMORY = "`memory` is {memory:g}, but must be a number of steps that is at least 1."


class _Tally(NamedTuple):
    """The rows of a `GroupLosses`."""

    means: Float[Array, " k"]
    # What rounding took from the means, whose steps may be smaller than that.
    rests: Float[Array, " k"]
    # Fading counts of samples: those behind each mean, and those of a far longer time.
    recent: Float[Array, " k"]
    drawn: Float[Array, " k"]
    distribution: Float[Array, " k"]
    # These two are the same for every group.
    memory: Float[Array, " k"]
    status: Float[Array, " k"]


class GroupLosses(eqx.Module):
    """What `worst_case_groups` carries from step to step.

    Args:
        count: The number of groups.
        memory: About how many steps the means remember. With 1 they are each group's latest.

    Raises:
        ValueError: If `count` is not a positive integer, or `memory` is not one number.

    Examples:
        >>> jg.GroupLosses(3).means.tolist()
        [0.0, 0.0, 0.0]
    """

    # One array, since each that a jitted step returns takes as long as the set does to solve.
    _table: Float[Array, "rows k"]

    def __init__(self, count: int, memory: ArrayLike = 50) -> None:
        with suppress(TypeError):
            count = operator.index(count)
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"`count` must be the number of groups, not {count!r}.")
        if (memory := as_floats("memory", memory)).ndim:
            raise ValueError(f"`memory` must be one number, but has shape {memory.shape}.")
        none = jnp.zeros(count)
        self._table = jnp.stack(
            _Tally(none, none, none, none, none + 1 / count, none + memory, none)
        )

    @property
    def means(self) -> Float[Array, " k"]:
        """Each group's running mean loss. Until a group is seen, it has the mean of the others."""
        return self._tally().means

    @property
    def distribution(self) -> Float[Array, " k"]:
        """The worst distribution over the groups, at the last step."""
        return self._tally().distribution

    @property
    def status(self) -> Int32[Array, ""]:
        """The `Status` of the last step. One that failed has changed nothing else."""
        return self._tally().status[..., 0].astype(jnp.int32)

    def _tally(self) -> _Tally:
        return _Tally(*jnp.unstack(self._table, axis=-2))


def worst_case_groups(
    ball: AmbiguitySet,
    losses: ArrayLike,
    groups: ArrayLike,
    state: GroupLosses,
    *,
    weights: ArrayLike | None = None,
    throw: bool = True,
) -> tuple[Float[Array, ""], GroupLosses]:
    """The worst case of the groups' mean losses, estimated from one minibatch and a running state.

    A group may be absent from the batch, and batches may be drawn in any proportions: the set's
    nominal alone says what each group should weigh. If every batch holds all the data and `memory`
    is 1, the value and its derivatives are exactly those of the set on the groups' means.

    Args:
        ball: Any ambiguity set, with one point for each group.
        losses: A loss for each sample, in any shape.
        groups: Each sample's group, in the same shape: a code from 0, not a name.
        state: `GroupLosses(count)` at first, and then what the last step returned.
        weights: A weight for each sample within its group. One of weight zero is padding.
        throw: If False, a failed step gives NaN and leaves the state as it was, but for `status`.

    Returns:
        The worst case of the running means, whose gradient comes from this batch; and the next
        state. `minimize` takes such a pair.

    Raises:
        TypeError: If `ball` is not a set, or `state` is not a `GroupLosses`.
        ValueError: If shapes disagree, or the set's labels cannot be matched to the codes.
        SolveError: If a loss is not finite, a group is out of range, or the set fails.

    Examples:
        >>> ball, state = jg.CVaRAmbiguitySet(None, tail=0.5), jg.GroupLosses(2)
        >>> value, state = jg.worst_case_groups(ball, [1, 3, 7], [0, 0, 1], state)
        >>> value, state = jg.worst_case_groups(ball, [2, 2, 2], [0, 0, 0], state)
        >>> float(value), state.means.tolist()
        (7.0, [2.0, 7.0])
    """
    if not isinstance(ball, AmbiguitySet):
        raise TypeError(f"`ball` must be an ambiguity set, not {type(ball).__name__}.")
    if not isinstance(state, GroupLosses):
        raise TypeError(f"`state` must be a `GroupLosses(count)`, not {type(state).__name__}.")
    align = Aligner()
    words = as_double_word("losses", align("losses", losses, "samples"))
    groups = _as_codes(align("groups", groups, "samples"))
    if weights is not None:
        weights = as_numbers("weights", align("weights", weights, "samples"))
        # They count against those of other steps, so they cannot be rescaled.
        refuse_underflow("weights", weights)
        weights = as_floats("weights", weights)
    for name, array in {"groups": groups, "weights": weights}.items():
        if array is not None and array.shape != words.high.shape:
            raise ValueError(
                f"`losses` has shape {words.high.shape} and `{name}` has shape {array.shape}, but "
                "each needs one entry for each sample."
            )
    if state._table.ndim != 2:
        raise ValueError("`state` is a batch of states: use `vmap`.")
    order = _order_of(ball, state._table.shape[-1])
    result, checks = _step(replace(ball, _labels=(None,)), order, words, groups, weights, state)
    return raise_on_failure(result, checks) if throw else result


def _as_codes(groups: ArrayLike) -> Array | np.ndarray:
    try:
        codes = as_numbers("groups", groups)
    except (TypeError, ValueError) as error:
        raise type(error)(_NOT_CODES) from error
    # A wide integer would wrap round into the range.
    return codes.astype(float) if isinstance(codes, np.ndarray) else codes


def _order_of(ball: AmbiguitySet, count: int) -> np.ndarray | None:
    """The group at each of the set's points, if it names them as `value_counts` does."""
    fields = batched_fields(ball)
    if any(array.ndim > len(axes.split()) for array, axes in fields.values()):
        raise ValueError("`ball` is a batch of sets, and each needs its own state: use `vmap`.")
    if loss_axes(ball) != "support" or axis_sizes(*fields.values()).get("support", count) != count:
        raise ValueError(f"`ball` must have one point for each of the state's {count} groups.")
    if (labels := ball._labels[0]) is None:
        return None
    if set(labels) == set(range(count)):
        return labels.places_in(Labels(range(count)), "The set and the groups")
    with suppress(TypeError):
        if list(labels) == sorted(labels):  # pyright: ignore[reportArgumentType]
            return None
    raise ValueError(_UNSORTED_NAMES.format(labels=labels))


@quick_jit
def _step(
    ball: AmbiguitySet,
    order: Array | None,
    losses: DoubleWord,
    groups: Array,
    weights: Array | None,
    state: GroupLosses,
) -> tuple[tuple[Array, GroupLosses], list[Check]]:
    old = lax.stop_gradient(state)._tally()
    count, dtype = len(old.means), old.means.dtype
    weights = jnp.ones_like(losses.high) if weights is None else weights
    values, rests, weights = (
        part.ravel().astype(dtype) for part in (losses.high, losses.remainder, weights)
    )
    real, ids = weights != 0, groups.ravel().astype(jnp.int32)
    known = (ids.astype(groups.dtype) == groups.ravel()) & (ids >= 0) & (ids < count)
    failures = [
        (jnp.any(~((weights >= 0) & (weights < jnp.inf))), _BAD_WEIGHTS, {}),
        (jnp.any(real & ~known), _BAD_GROUPS.format(last=count - 1), {}),
        (jnp.any(real & ~jnp.isfinite(values)), _BAD_LOSSES, {}),
        (~(old.memory[0] >= 1), _BAD_MEMORY, {"memory": old.memory[0]}),
    ]
    checks = [Check(failed, Status.INVALID_INPUT, *words) for failed, *words in failures]

    # Measured from each group's lowest, large losses keep their differences.
    lowest = finite(
        _by_group("min", lax.stop_gradient(jnp.where(real, values, jnp.inf)), ids, count)
    )
    present = _by_group("sum", weights, ids, count)
    above = jnp.where(real, finite((values - lowest[ids]) + rests), 0)
    above = _by_group("sum", weights * above, ids, count)
    new = _updated(old, *lax.stop_gradient((present, lowest, divide(above, present))))
    # What a batch like this one is expected to hold of each group.
    expected = divide(new.drawn * lax.stop_gradient(present.sum()), new.drawn.sum())
    excess = above + present * ((lowest - new.means) - new.rests)
    slopes = divide(excess, expected + slope_only(present))
    origin = jnp.clip(0, new.means.min(), new.means.max())
    means = _filled((new.means - origin) + new.rests + slope_only(slopes), new.drawn > 0)

    worst, own_checks = worst_cases(ball, means if order is None else means[order])
    q = worst.distribution if order is None else worst.distribution[jnp.argsort(order)]
    status = status_of(checks := checks + own_checks)
    new = optax.tree.where(status == Status.OK, new._replace(distribution=q), old)
    table = jnp.stack(new._replace(status=jnp.full(count, status, dtype)))
    value = nan_unless_ok(worst.value + origin, status).astype(losses.high.dtype)
    return (value, replace(state, _table=lax.stop_gradient(table))), checks


def _by_group(kind: str, terms: Array, ids: Int32[Array, " n"], count: int) -> Float[Array, " k"]:
    """Each group's `"sum"` or `"min"`."""
    blank, reduce, scatter = _REDUCTIONS[kind]
    if len(ids) * count > _MOST_MASKED:
        return scatter(terms, ids, count)
    members = ids[None] == jnp.arange(count, dtype=ids.dtype)[:, None]
    return reduce(jnp.where(members, terms[None], blank), axis=1, initial=blank)


def _updated(old: _Tally, present: Array, lowest: Array, above: Array) -> _Tally:
    """After a batch with this weight of each group, whose mean loss lies `above` its `lowest`."""
    faded = old.recent * (1 - 1 / old.memory)
    recent, drawn = faded + present, old.drawn * (1 - 1 / (_SLOWER * old.memory)) + present
    rise = (lowest - old.means) + (above - old.rests)
    # From the side that weighs more, so that one which counts for little takes no digits.
    fresh = present > faded
    means, rests = two_sum(
        jnp.where(fresh, lowest, old.means),
        jnp.where(fresh, above, old.rests)
        + rise * divide(jnp.where(fresh, -faded, present), recent),
    )
    return old._replace(means=_filled(means, drawn > 0), rests=rests, recent=recent, drawn=drawn)


def _filled(means: Float[Array, " k"], seen: Bool[Array, " k"]) -> Float[Array, " k"]:
    typical = divide(jnp.where(seen, means, 0).sum(), seen.sum().astype(means.dtype))
    return jnp.where(seen, means, typical)
