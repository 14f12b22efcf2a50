"""A weighted sum of any features."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxgap._core.inputs import as_floats
from jaxgap._core.labels import Aligner, Labels, names_of
from jaxgap._core.trees import as_callable, replace
from jaxgap._costs.base import AbstractLinearCost, CostLike, pair_cost
from jaxgap._costs.wrapped import as_cost


class LinearCost(AbstractLinearCost):
    r"""A weighted sum of features: $c_0(x, y) + \theta \cdot \psi(x, y)$.

    Attributes:
        theta: One weight a feature. `fit` changes nothing else.
        features: $\psi$, a function from one pair of points to a vector like `theta`. Leave it out
            for `Flows`, which carry their features as a table.
        base: $c_0$, a fixed cost model or function. It sets the unit of `theta`.
        names: The features' names, from here, a labelled `theta` or the `Flows` of a `fit`. A
            table's are then matched with `theta` by name.

    Examples:
        >>> cost = jg.LinearCost([1, 10], features=lambda x, y: jnp.abs(x - y))
        >>> float(cost([0, 0], [1, 2]))
        21.0
    """

    theta: Float[Array, " p"]
    features: Callable[[Array, Array], Any] | None
    base: CostLike | None
    names: tuple[str, ...] = eqx.field(static=True)

    parameter: ClassVar = "theta"

    def __init__(
        self,
        theta: Any,
        features: Callable[[Array, Array], Any] | None = None,
        base: CostLike | None = None,
        *,
        names: Sequence[str] = (),
    ) -> None:
        align = Aligner()
        align("names", Labels(names) if len(names) else None, "features")
        self.theta = as_floats("theta", align("theta", theta, "features"))
        self.names = tuple(map(str, names_of(align.labels("features")) or ()))
        self.features = (
            None if features is None else as_callable("features", features, "a pair of points")
        )
        self.base = None if base is None else as_cost("base", base).unwrapped()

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
        return (
            learned if self.base is None else learned + pair_cost(as_cost("base", self.base), x, y)
        )

    def __check_init__(self) -> None:
        if self.names and (len(set(self.names)),) != self.theta.shape[-1:]:
            raise ValueError(
                f"`theta` has shape {self.theta.shape}, and needs a distinct name for each entry, "
                f"not {self.names}."
            )

    def parameter_names(self) -> tuple[str, ...]:
        return self.names or super().parameter_names()

    def labels(self, axis: Literal["features", "x", "y"]) -> Labels | None:
        if axis == "features":
            return Labels(self.names) if self.names else None
        of_base = None if self.base is None else as_cost("base", self.base).labels(axis)
        return super().labels(axis) or of_base

    def labelled(self, labels: dict[str, Labels]) -> Self:
        learns = not self.names and "features" in labels
        cost = super().labelled(labels)
        return replace(cost, names=labels["features"].values) if learns else cost

    def feature_weights(self) -> Float[Array, " p"] | None:
        return self.theta if self.features is None and self.base is None else None
