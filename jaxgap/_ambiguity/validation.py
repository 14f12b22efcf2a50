"""Choose a radius by how the decisions that it leads to fare on data they have not seen."""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int32, PyTree
from numpy.typing import ArrayLike

from jaxgap._core.inputs import as_floats, as_frame, as_numbers
from jaxgap._core.labels import Aligner
from jaxgap._core.precision import CONSTANT, in_float64
from jaxgap._core.status import Check, Status, nan_unless_ok, raise_on_failure, status_of
from jaxgap._core.trees import as_callable, is_table
from jaxgap._optimize.descent import count_items

# Float32 will do while it rounds each column by less than this share of its standard deviation.
_MOST_ROUNDING = 1e-3

_NO_SCORE = "No radius has a finite held-out loss: `train` or `loss` gave NaN or infinity for each."


class RadiusChoice(eqx.Module):
    """What `choose_radius` found.

    Attributes:
        radius: The radius of least held-out loss. Of several such, the first.
        params: What `train` gives at that radius on all of `data`.
        losses: The mean held-out loss at each radius. One that is NaN is passed over.
        errors: The standard error, over the folds, of each radius's loss less the chosen one's. It
            is NaN with `held_out`, which is one fold.
        status: A `Status` code.

    Examples:
        >>> shrunk = lambda radius, x: x.mean() / (1 + radius)
        >>> error = lambda centre, x: (x - centre) ** 2
        >>> jg.choose_radius(shrunk, error, [0, 1], [3, 5], held_out=[2]).losses.tolist()
        [4.0, 0.0]
    """

    radius: Float[Array, ""]
    params: PyTree
    losses: Float[Array, " radii"]
    errors: Float[Array, " radii"]
    status: Int32[Array, ""]


def choose_radius(
    train: Callable[[Array, PyTree], PyTree],
    loss: Callable[[PyTree, PyTree], ArrayLike],
    radii: ArrayLike,
    data: PyTree,
    *,
    folds: int = 5,
    shuffle: bool = True,
    held_out: PyTree = None,
    throw: bool = True,
) -> RadiusChoice:
    """Cross-validate a sweep of radii in one compiled loop, and train again at the best.

    It knows nothing of the set, so it serves any, and a CVaR's tail or a spectrum's parameter too.

    Args:
        train: `train(radius, data)`, a JAX function that returns the decision or the parameters.
        loss: `loss(params, data)` judges them: one number, or one a sample, to be averaged.
        radii: The radii to try.
        data: A pytree of arrays, with the samples along their first axis. Data frames are matched
            by their labels, and reach `train` and `loss` as arrays.
        folds: How many equal parts are held out in turn. Any remainder is always trained on.
        shuffle: Whether the parts are drawn at random, the same each time, or are runs of
            neighbouring samples, as suits a time series.
        held_out: Data to judge on in place of folds, such as a sample from after a shift.
        throw: If False, finding no finite loss sets `status` instead of raising.

    Raises:
        TypeError: If `train` or `loss` is not callable.
        ValueError: If `radii` is not a vector, `folds` does not suit the data, or labels disagree.
        SolveError: If no radius has a finite held-out loss.

    Examples:
        >>> def order(radius, demand):
        ...     return jg.KLAmbiguitySet(None, radius).worst_case_expectation(demand)
        >>> def missed(order, demand):
        ...     return jnp.abs(order - demand)
        >>> found = jg.choose_radius(order, missed, [0, 0.1, 1], [0, 1, 2, 5], held_out=[3, 3])
        >>> round(float(found.radius), 2), round(float(found.params), 2)
        (0.1, 2.87)
    """
    train = as_callable("train", train, "a radius and the data")
    loss = as_callable("loss", loss, "the parameters and the data")
    radii, align = as_floats("radii", radii), Aligner()
    data, held_out = _read("data", data, align), _read("held_out", held_out, align)
    if radii.ndim != 1 or not radii.size:
        raise ValueError(f"`radii` must be a vector of radii, but has shape {radii.shape}.")
    splits = _splits(count_items(data), folds, shuffle) if held_out is None else None
    blurred = any(map(_is_blurred, jax.tree.leaves((data, held_out))))
    sweep = partial(in_float64, _sweep) if blurred else _sweep
    found, checks = sweep(train, loss, radii, data, held_out, splits)
    return raise_on_failure(found, checks) if throw else found


def _read(name: str, tree: PyTree, align: Aligner) -> PyTree:
    """Unrounded arrays. Frames share their rows within a tree, and their columns between trees."""

    def read(path: tuple, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array) or not (is_table(leaf) or isinstance(leaf, float)):
            return leaf
        if as_frame(leaf) is not None:
            place = "".join(jax.tree_util.keystr(path).split())
            leaf = align(name + place, leaf, f"{name}-samples columns{place}")
        return as_numbers(name, leaf)

    return jax.tree.map_with_path(
        read, tree, is_leaf=lambda node: is_table(node) or isinstance(node, eqx.Module)
    )


def _is_blurred(leaf: Any) -> bool:
    """Whether float32 would lose the differences between these samples, as between timestamps."""
    if not isinstance(leaf, np.ndarray) or leaf.itemsize <= 4 or not leaf.ndim or not leaf.size:
        return False
    with np.errstate(all="ignore"):
        lost, spread = np.abs(leaf - leaf.astype(np.float32)).max(axis=0), leaf.std(axis=0)
        return bool(np.any((lost > _MOST_ROUNDING * spread) & (spread > CONSTANT * abs(leaf[0]))))


def _splits(count: int, folds: int, shuffle: bool) -> tuple[np.ndarray, np.ndarray]:
    """The samples that each fold trains on, and those that it holds out, in their own order."""
    if not isinstance(folds, Integral) or not 2 <= folds <= count:
        raise ValueError(f"`folds` must be an integer from 2 to the {count} samples, not {folds}.")
    order = np.random.default_rng(0).permutation(count) if shuffle else np.arange(count)
    out = np.argsort(order) // (count // folds) == np.arange(folds)[:, None]
    return np.nonzero(~out)[1].reshape(folds, -1), np.nonzero(out)[1].reshape(folds, -1)


@eqx.filter_jit
def _sweep(
    train: Callable,
    loss: Callable,
    radii: Array,
    data: PyTree,
    held_out: PyTree,
    splits: PyTree,
) -> tuple[RadiusChoice, list[Check]]:
    def judge(training: PyTree, testing: PyTree) -> Float[Array, " radii"]:
        def one(radius: Array) -> Array:
            return as_floats("loss", loss(train(radius, training), testing)).mean()

        return lax.map(one, radii)

    def rows(indices: Array) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[indices] if eqx.is_array(leaf) else leaf, data)

    if splits is None:
        each = judge(data, held_out)[None]
    else:
        each = lax.map(lambda split: judge(*map(rows, split)), splits)
    losses = each.mean(axis=0)
    best = jnp.argmin(jnp.where(jnp.isnan(losses), jnp.inf, losses))
    errors = jnp.std(each - each[:, best, None], axis=0, ddof=1) / len(each) ** 0.5
    checks = [Check(~jnp.isfinite(losses[best]), Status.INVALID_INPUT, _NO_SCORE)]
    status = status_of(checks)
    radius = nan_unless_ok(radii[best], status)
    return RadiusChoice(radius, train(radii[best], data), losses, errors, status), checks
