from jaxgap import datasets
from jaxgap._learning.minimize import Minimum, minimize
from jaxgap._losses.gap import make_gap_loss, make_optimal_value
from jaxgap._losses.host import host_solver
from jaxgap._transport.costs import BilinearCost, DiagonalCost, LinearCost, MahalanobisCost
from jaxgap._transport.pairs import Pairs

__all__ = [
    "BilinearCost",
    "DiagonalCost",
    "LinearCost",
    "MahalanobisCost",
    "Minimum",
    "Pairs",
    "datasets",
    "host_solver",
    "make_gap_loss",
    "make_optimal_value",
    "minimize",
]
