"""The interfaces of cost models."""

import abc
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxgap._core.inputs import as_floats
from jaxgap._core.labels import Labels
from jaxgap._core.numerics import product
from jaxgap._core.trees import replace

if TYPE_CHECKING:
    from typing import ClassVar as AbstractClassVar
else:
    from equinox import AbstractClassVar

# What users may pass for a cost: one of these models, any `eqx.Module`, an ott cost or a function.
CostLike = Callable[[Array, Array], Any]
Cone = Literal["free", "non_negative", "semidefinite"]

# A model is priced this many pairs at a time, which bounds its features and activations.
_BLOCK_PAIRS = 2**16


class AbstractCost(eqx.Module):
    """The cost of a pair of points. A subclass must give `__call__`; the rest makes it faster.

    A function or a module that is called as `cost(x, y)` serves too, without subclassing.

    Attributes:
        symmetric: Whether the products of `factors` stay the same when `x` and `y` change places.

    Examples:
        >>> class Manhattan(jg.AbstractCost):
        ...     def __call__(self, x, y):
        ...         return jnp.abs(x - y).sum()
        >>> jg.predict(Manhattan(), [0, 5], [4, 1]).tolist()
        [1, 0]
    """

    # Those of `x` and of `y`, if the model was built from data frames or fitted to them.
    coordinate_names: tuple[Labels | None, Labels | None] = eqx.field(
        default=(None, None), static=True, kw_only=True, repr=False
    )

    symmetric: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, x: Float[Array, " d"], y: Float[Array, " e"]) -> Float[Array, ""]:
        """The cost of one pair."""

    def pairwise(self, x: Float[Array, "n d"], y: Float[Array, "m e"]) -> Float[Array, "n m"]:
        """The cost of every pair. `x` may be any block of rows."""
        return map_rows(lambda point: cost_row(self, point, y), x, len(y))

    def factors(
        self, x: Float[Array, "n d"], y: Float[Array, "m e"]
    ) -> tuple[Float[Array, "n k"], Float[Array, "m k"]] | None:
        """Two sets of vectors whose inner products are the costs, up to u(x) + v(y).

        With them a matrix is one product, and a large group needs no matrix.
        """
        return None

    def origins(
        self, x: Float[Array, " d"], y: Float[Array, " e"], separately: ArrayLike
    ) -> tuple[Float[Array, " d"], Float[Array, " e"]]:
        """What may be subtracted from clouds that lie near `x` and `y`, to keep their digits.

        That must change no cost, except by u(x) + v(y) if `separately`. A cost that depends only
        on `x - y` can return `y, y`.
        """
        return jnp.zeros_like(x), jnp.zeros_like(y)

    @property
    def is_linear(self) -> bool:
        """Whether it gives what `AbstractLinearCost` does."""
        return False

    def unmatched_price(self) -> Float[Array, ""] | None:
        """What a point pays for having no partner, if the model says. `predict` then uses it."""
        return None

    def feature_weights(self) -> Float[Array, " p"] | None:
        """The weight of each feature of `Flows`, which hold no points to call the model on."""
        return None

    def labels(self, axis: Literal["features", "x", "y"]) -> Labels | None:
        """The names that the model expects of a table's features, or of a side's coordinates."""
        return dict(zip("xy", self.coordinate_names, strict=True)).get(axis)

    def labelled(self, labels: dict[str, Labels]) -> Self:
        """The model, having learned those names from the data that it is fitted to."""
        known = tuple(self.labels(axis) or labels.get(axis) for axis in ("x", "y"))
        return self if known == self.coordinate_names else replace(self, coordinate_names=known)

    def unwrapped(self) -> CostLike:
        """The model as its user gave it."""
        return self


class AbstractLinearCost(AbstractCost):
    """A cost that is linear in one of its fields, plus any fixed part.

    Fitting it is convex, needs no start or scaling, and with `epsilon > 0` takes Newton's method
    and gives standard errors. Its features are its derivatives in that field.

    Attributes:
        parameter: The name of that field. `fit` changes nothing else.
        cone: Where the parameters must stay: `"free"`, `"non_negative"`, or `"semidefinite"` for a
            symmetric matrix.
        variants: If the data decide its `embeddings`, among how many `adapted` forms `fit` chooses.

    Examples:
        >>> class Manhattan(jg.AbstractLinearCost):
        ...     weights: jax.Array
        ...     parameter, cone = "weights", "non_negative"
        ...
        ...     def __call__(self, x, y):
        ...         return self.weights @ jnp.abs(x - y)
        >>> float(Manhattan(jnp.array([1.0, 10.0]))(jnp.zeros(2), jnp.array([1.0, 2.0])))
        21.0
    """

    parameter: AbstractClassVar[str]
    cone: ClassVar[Cone] = "free"
    variants: ClassVar[int] = 0

    @property
    def is_linear(self) -> bool:
        return True

    @property
    def parameters(self) -> Float[Array, "..."]:
        """The field that `parameter` names."""
        return getattr(self, self.parameter)

    def with_parameters(self, values: Array) -> Self:
        """The same model with these values in that field."""
        return eqx.tree_at(lambda cost: cost.parameters, self, values)

    def unused_parameters(self) -> np.ndarray:
        """True for entries that only fill out the parameters' shape. They stay zero."""
        return np.zeros(self.parameters.shape, bool)

    def parameter_names(self) -> tuple[str, ...]:
        """A name for each entry of the flattened parameters, for summaries and errors."""
        return tuple(f"{self.parameter}{list(at)}" for at in np.ndindex(self.parameters.shape))

    def embeddings(
        self, x: Float[Array, "n d"], y: Float[Array, "m e"]
    ) -> tuple[Float[Array, "n k"], Float[Array, "m l"]] | None:
        r"""$\phi(x)$ and $\psi(y)$, if the cost is $-\phi^\top A \psi$ up to u(x) + v(y).

        $A$ is the parameters, or for a vector of them the matrix with that diagonal. This gives
        the model its `factors`, and a fit then never holds a feature for every pair.
        """
        return None

    def factors(
        self, x: Float[Array, "n d"], y: Float[Array, "m e"]
    ) -> tuple[Float[Array, "n k"], Float[Array, "m k"]] | None:
        sides = self.embeddings(x, y)
        return None if sides is None else (-self.weigh(sides[0]), sides[1])

    def adapted(
        self, x: Float[Array, "n d"], y: Float[Array, "n e"], shares: Array, variant: Array
    ) -> Self:
        """One of its `variants` for these weighted pairs, with embeddings that are in one unit."""
        raise NotImplementedError

    def compacted(self) -> Self:
        """Nearly the same `adapted` model, made quick to price once it is fitted."""
        return self

    def weigh(self, points: Float[Array, "... k"]) -> Float[Array, "... l"]:
        """Embedded points times $A$."""
        values = self.parameters
        if values.ndim == 1:
            return points * jnp.broadcast_to(values, points.shape)
        return product(points, (values + values.T) / 2 if self.cone == "semidefinite" else values)


def pair_cost(cost: CostLike, x: Array, y: Array) -> Float[Array, ""]:
    """`cost(x, y)` as a float scalar. A network's output of shape (1,) counts as one."""
    # An accelerator would round the model's own products to ten bits.
    with jax.default_matmul_precision("highest"):
        value = as_floats("cost(x, y)", cost(x, y))
    if value.size != 1:
        raise ValueError(f"`cost(x, y)` must be one number a pair, but has shape {value.shape}.")
    return value.reshape(())


def paired_costs(
    cost: AbstractCost, x: Float[Array, "n d"], y: Float[Array, "n e"]
) -> Float[Array, " n"]:
    """`cost(x[i], y[i])` for every i."""
    return jax.vmap(partial(pair_cost, cost))(x, y)


def cost_row(
    cost: AbstractCost, x: Float[Array, " d"], y: Float[Array, "m e"]
) -> Float[Array, " m"]:
    """The costs from one point, by the model's own formula, so a point is at 0 from itself."""
    return jax.vmap(partial(pair_cost, cost, x))(y)


def guarded_pairwise(
    cost: AbstractCost, x: Float[Array, "n d"], y: Float[Array, "m e"], cells: Bool[Array, "n m"]
) -> Float[Array, "n m"]:
    """`pairwise` on these cells, with a finite gradient whatever the cost is on others.

    A log distance, say, is infinite on a forbidden diagonal.
    """
    safe_row, safe_column = jnp.divmod(jnp.argmax(cells), len(y))

    def row(index: Array) -> Array:
        wanted = cells[index][:, None]
        xs = jnp.where(wanted, x[index][None], x[safe_row][None])
        return paired_costs(cost, xs, jnp.where(wanted, y, y[safe_column][None]))

    return map_rows(row, jnp.arange(len(x)), len(y))


def map_rows(row: Callable[[Array], Array], x: Array, width: int) -> Array:
    rows = max(1, _BLOCK_PAIRS // max(1, width))
    if len(x) <= rows:
        return jax.vmap(row)(x)
    return lax.map(jax.checkpoint(row), x, batch_size=rows)  # pyright: ignore[reportPrivateImportUsage]
