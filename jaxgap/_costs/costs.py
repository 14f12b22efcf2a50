"""Cost models: pytrees that are called as `cost(x, y)` on one pair of points."""

import sys
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxgap._core.inputs import as_floats
from jaxgap._core.numerics import product

# Any callable pytree: one of the models below, an `eqx.Module`, an ott `CostFn` or a function.
CostModel = Callable[[Array, Array], Any]


class DiagonalCost(eqx.Module):
    r"""A squared distance with a weight for each coordinate: $\frac12 \sum_k w_k (x_k - y_k)^2$.

    Attributes:
        weights: One weight a coordinate. `fit` keeps them non-negative.

    Examples:
        >>> float(jg.DiagonalCost([2, 1])([0, 0], [1, 2]))
        3.0
    """

    weights: Float[Array, " d"]

    def __init__(self, weights: Any) -> None:
        self.weights = as_floats("weights", weights)

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, ""]:
        return _half_square(self, x, y)

    def weigh(self, points: Float[Array, "... d"]) -> Float[Array, "... d"]:
        """The points times the metric."""
        _check_size(self, "weights", points.shape[-1:], points)
        return points * jnp.broadcast_to(self.weights, points.shape)


class MahalanobisCost(eqx.Module):
    r"""A squared distance under a full metric: $\frac12 (x - y)^\top A (x - y)$.

    Attributes:
        matrix: $A$. Only its symmetric part counts. `fit` keeps it positive semidefinite.

    Examples:
        >>> float(jg.MahalanobisCost([[2, 1], [1, 1]])([0, 0], [1, 2]))
        5.0
    """

    matrix: Float[Array, "d d"]

    def __init__(self, matrix: Any) -> None:
        self.matrix = as_floats("matrix", matrix)

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, ""]:
        return _half_square(self, x, y)

    def weigh(self, points: Float[Array, "... d"]) -> Float[Array, "... d"]:
        """The points times the metric."""
        _check_size(self, "matrix", points.shape[-1:] * 2, points)
        return product(points, (self.matrix + self.matrix.T) / 2)


class BilinearCost(eqx.Module):
    r"""Minus an affinity: $-x^\top A y$. The two sides may have different coordinates.

    Attributes:
        matrix: $A$, with a row for each coordinate of `x` and a column for each of `y`.

    Examples:
        >>> float(jg.BilinearCost([[1, 0, 2]])([3], [1, 1, 1]))
        -9.0
    """

    matrix: Float[Array, "d e"]

    def __init__(self, matrix: Any) -> None:
        self.matrix = as_floats("matrix", matrix)

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, ""]:
        left, right = self.factors(as_floats("x", x), as_floats("y", y))
        return product(left, right)

    def factors(self, x: Float[Array, "... d"], y: Float[Array, "... e"]) -> tuple[Array, Array]:
        """Two sets of vectors whose inner products are the costs."""
        _check_size(self, "matrix", x.shape[-1:] + y.shape[-1:], x, y)
        return -product(x, self.matrix), y


class LinearCost(eqx.Module):
    r"""A weighted sum of features: $c_0(x, y) + \theta \cdot \psi(x, y)$.

    Attributes:
        theta: One weight a feature. `fit` changes nothing else.
        features: $\psi$, a function from one pair of points to a vector like `theta`. Leave it out
            for `Flows`, which carry their features as a table.
        base: $c_0$, a fixed cost model or function. It sets the unit of `theta`.
        names: The features' names, which `fit` takes from `Flows`. A table that has them in
            another order is then refused.

    Examples:
        >>> cost = jg.LinearCost([1, 10], features=lambda x, y: jnp.abs(x - y))
        >>> float(cost([0, 0], [1, 2]))
        21.0
    """

    theta: Float[Array, " p"]
    features: Callable[[Array, Array], Any] | None
    base: CostModel | None
    names: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self,
        theta: Any,
        features: Callable[[Array, Array], Any] | None = None,
        base: CostModel | None = None,
        *,
        names: Sequence[str] = (),
    ) -> None:
        self.theta, self.names = as_floats("theta", theta), tuple(names)
        self.features = None if features is None else as_callable("features", features)
        self.base = None if base is None else as_callable("base", base)

    def __call__(self, x: ArrayLike, y: ArrayLike) -> Float[Array, ""]:
        if self.features is None:
            raise ValueError("`LinearCost` needs `features` to price points; only `Flows` do not.")
        x, y = as_floats("x", x), as_floats("y", y)
        features = jnp.atleast_1d(as_floats("features", self.features(x, y)))
        if self.theta.ndim != 1 or features.shape != self.theta.shape:
            raise ValueError(
                f"`theta` has shape {self.theta.shape}, but `features` gives {features.shape} for "
                "one pair of points: they must be vectors of one length."
            )
        learned = jnp.sum(self.theta * features)
        return learned if self.base is None else learned + pair_cost(self.base, x, y)


Metric = DiagonalCost | MahalanobisCost
Quadratic = Metric | BilinearCost


def as_callable(name: str, function: Any) -> Any:
    """A callable that `jax.jit` and `jax.grad` take as an argument, as a bare function is not."""
    if not callable(function) or isinstance(function, type):
        raise TypeError(
            f"`{name}` must be callable on a pair of points, like `DiagonalCost(weights)`, but it "
            f"is a {type(function).__name__}."
        )
    return jax.tree_util.Partial(function) if jax.tree_util.all_leaves([function]) else function


def pair_cost(cost: CostModel, x: Array, y: Array) -> Float[Array, ""]:
    """`cost(x, y)` as a float scalar. A network's output of shape (1,) counts as one."""
    ott = sys.modules.get("ott.geometry.costs")
    from_ott = ott is not None and isinstance(cost, ott.CostFn)
    value = as_floats("cost(x, y)", _ott_cost(cost, x, y) if from_ott else cost(x, y))
    if value.size != 1:
        raise ValueError(f"`cost(x, y)` must be one number a pair, but has shape {value.shape}.")
    return value.reshape(())


def _ott_cost(cost: Any, x: Array, y: Array) -> Array:
    def price(cost: Any, x: Array, y: Array) -> Array:
        # `SqEuclidean` expands its square, which loses digits far from the origin.
        return cost.h(x - y) if type(cost).__name__ == "SqEuclidean" else cost(x, y)

    # Under differentiation ott's norm has the right slope at zero, but the wrong value.
    sloped = price(cost, x, y)
    return price(*jax.lax.stop_gradient((cost, x, y))) + (sloped - jax.lax.stop_gradient(sloped))


def _half_square(metric: Metric, x: ArrayLike, y: ArrayLike) -> Float[Array, ""]:
    x, y = as_floats("x", x), as_floats("y", y)
    check_same_space(metric, x, y)
    terms = (metric.weigh(x - y) * (x - y)).ravel()
    # Written out, a short sum fuses with its neighbours. As a reduction it is slow on jax 0.10.
    return (reduce(jnp.add, terms) if 0 < len(terms) <= 8 else jnp.sum(terms)) / 2


def check_same_space(metric: Metric, x: Array, y: Array) -> None:
    if x.shape[-1:] != y.shape[-1:]:
        raise ValueError(
            f"`{type(metric).__name__}` compares like with like, but `x` has shape {x.shape} and "
            f"`y` has shape {y.shape}. `BilinearCost` takes sides of different dimensions."
        )


def _check_size(cost: Quadratic, field: str, needed: tuple[int, ...], *points: Array) -> None:
    shape = getattr(cost, field).shape
    if shape != needed:
        sizes = " and ".join(str(side.shape[-1:]) for side in points)
        raise ValueError(
            f"`{type(cost).__name__}.{field}` has shape {shape}, but points of shape {sizes} "
            f"need {needed}."
        )
