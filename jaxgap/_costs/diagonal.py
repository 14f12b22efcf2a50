"""A metric with a weight for each coordinate."""

from typing import Any, ClassVar

from jaxtyping import Array, Float

from jaxgap._costs.quadratic import AbstractMetric


class DiagonalCost(AbstractMetric):
    r"""A squared distance with a weight for each coordinate: $\frac12 \sum_k w_k (x_k - y_k)^2$.

    Attributes:
        weights: One weight a coordinate. `fit` keeps them non-negative.

    Examples:
        >>> float(jg.DiagonalCost([2, 1])([0, 0], [1, 2]))
        3.0
    """

    weights: Float[Array, " d"]

    parameter: ClassVar = "weights"
    cone: ClassVar = "non_negative"

    def __init__(self, weights: Any) -> None:
        self.weights, self.coordinate_names = self._read(weights, "coordinates")
