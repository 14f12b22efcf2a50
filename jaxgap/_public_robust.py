from jaxgap import plot
from jaxgap._ambiguity.base import AmbiguitySet, WorstCase
from jaxgap._ambiguity.chi_square import ChiSquareAmbiguitySet
from jaxgap._ambiguity.cvar import CVaRAmbiguitySet
from jaxgap._ambiguity.kl import KLAmbiguitySet
from jaxgap._ambiguity.phi import PhiAmbiguitySet
from jaxgap._ambiguity.total_variation import TotalVariationAmbiguitySet
from jaxgap._ambiguity.wasserstein import WassersteinAmbiguitySet
from jaxgap._analysis.curve import GapCurve, gap_curve
from jaxgap._losses.fenchel_young import fenchel_young_loss
from jaxgap._losses.regularizers import Regularizer

__all__ = [
    "AmbiguitySet",
    "CVaRAmbiguitySet",
    "ChiSquareAmbiguitySet",
    "GapCurve",
    "KLAmbiguitySet",
    "PhiAmbiguitySet",
    "Regularizer",
    "TotalVariationAmbiguitySet",
    "WassersteinAmbiguitySet",
    "WorstCase",
    "fenchel_young_loss",
    "gap_curve",
    "plot",
]
