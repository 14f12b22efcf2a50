from jaxgap._ambiguity.base import AmbiguitySet, WorstCase
from jaxgap._ambiguity.chi_square import ChiSquareAmbiguitySet
from jaxgap._ambiguity.cvar import CVaRAmbiguitySet
from jaxgap._ambiguity.kl import KLAmbiguitySet
from jaxgap._ambiguity.phi import PhiAmbiguitySet
from jaxgap._ambiguity.total_variation import TotalVariationAmbiguitySet
from jaxgap._ambiguity.wasserstein import WassersteinAmbiguitySet

__all__ = [
    "AmbiguitySet",
    "CVaRAmbiguitySet",
    "ChiSquareAmbiguitySet",
    "KLAmbiguitySet",
    "PhiAmbiguitySet",
    "TotalVariationAmbiguitySet",
    "WassersteinAmbiguitySet",
    "WorstCase",
]
