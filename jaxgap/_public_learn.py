from jaxgap import datasets
from jaxgap._transport.costs import BilinearCost, DiagonalCost, LinearCost, MahalanobisCost
from jaxgap._transport.pairs import Pairs

__all__ = ["BilinearCost", "DiagonalCost", "LinearCost", "MahalanobisCost", "Pairs", "datasets"]
