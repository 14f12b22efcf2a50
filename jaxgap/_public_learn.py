from jaxgap import datasets
from jaxgap._analysis.stability import Stability, stability
from jaxgap._learning.constraints import project_metric, reference_projection
from jaxgap._learning.fit import fit
from jaxgap._learning.minimize import Minimum, minimize
from jaxgap._learning.predict import predict
from jaxgap._learning.result import Fit
from jaxgap._losses.gap import make_gap_loss, make_optimal_value
from jaxgap._losses.host import host_solver
from jaxgap._losses.transport_gap import GapInfo, relative_gap, transport_gap
from jaxgap._transport.costs import BilinearCost, DiagonalCost, LinearCost, MahalanobisCost
from jaxgap._transport.pairs import Pairs

__all__ = [
    "BilinearCost",
    "DiagonalCost",
    "Fit",
    "GapInfo",
    "LinearCost",
    "MahalanobisCost",
    "Minimum",
    "Pairs",
    "Stability",
    "datasets",
    "fit",
    "host_solver",
    "make_gap_loss",
    "make_optimal_value",
    "minimize",
    "predict",
    "project_metric",
    "reference_projection",
    "relative_gap",
    "stability",
    "transport_gap",
]
