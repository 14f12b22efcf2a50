"""A full metric."""

from typing import Any, ClassVar

from jaxtyping import Array, Float

from jaxgap._costs.quadratic import AbstractMetric


class MahalanobisCost(AbstractMetric):
    r"""A squared distance under a full metric: $\frac12 (x - y)^\top A (x - y)$.

    Attributes:
        matrix: $A$. Only its symmetric part counts. `fit` keeps it positive semidefinite.

    Examples:
        >>> float(jg.MahalanobisCost([[2, 1], [1, 1]])([0, 0], [1, 2]))
        5.0
    """

    matrix: Float[Array, "d d"]

    parameter: ClassVar = "matrix"
    cone: ClassVar = "semidefinite"

    def __init__(self, matrix: Any) -> None:
        self.matrix, self.coordinate_names = self._read(matrix, "coordinates coordinates")
