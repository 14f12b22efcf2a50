"""Gap losses, inverse optimal transport and worst-case expectations in JAX."""

from jaxgap import datasets, plot
from jaxgap._ambiguity.base import AbstractAmbiguitySet, AmbiguitySet
from jaxgap._ambiguity.chi_square import ChiSquareAmbiguitySet
from jaxgap._ambiguity.cvar import CVaRAmbiguitySet
from jaxgap._ambiguity.groups import GroupLosses, worst_case_groups
from jaxgap._ambiguity.kl import KLAmbiguitySet
from jaxgap._ambiguity.nearby import NearbyWorstCase, worst_case_nearby
from jaxgap._ambiguity.phi import PhiAmbiguitySet
from jaxgap._ambiguity.results import SaddlePoint, WorstCase
from jaxgap._ambiguity.sinkhorn import SinkhornAmbiguitySet
from jaxgap._ambiguity.spectral import SpectralAmbiguitySet
from jaxgap._ambiguity.total_variation import TotalVariationAmbiguitySet
from jaxgap._ambiguity.validation import RadiusChoice, choose_radius
from jaxgap._ambiguity.wasserstein import WassersteinAmbiguitySet
from jaxgap._analysis.curve import GapCurve, gap_curve
from jaxgap._analysis.stability import Stability, stability
from jaxgap._core.host import host_solver
from jaxgap._core.sparse import Candidates
from jaxgap._core.status import SolveError, Status
from jaxgap._costs.base import AbstractCost, AbstractLinearCost
from jaxgap._costs.bilinear import BilinearCost
from jaxgap._costs.diagonal import DiagonalCost
from jaxgap._costs.gated import GatedCost
from jaxgap._costs.kernel import KernelCost
from jaxgap._costs.linear import LinearCost
from jaxgap._costs.mahalanobis import MahalanobisCost
from jaxgap._costs.metrics import project_metric
from jaxgap._costs.storage import load, save
from jaxgap._data.decisions import Decisions
from jaxgap._data.flow_list import FlowList
from jaxgap._data.flows import Flows
from jaxgap._data.matching import Matching
from jaxgap._data.observation import AbstractObservation
from jaxgap._data.pairs import Pairs
from jaxgap._data.tables import Coupling
from jaxgap._fit.counterfactual import Counterfactual
from jaxgap._fit.fit import fit, fit_path
from jaxgap._fit.held_out import HeldOut
from jaxgap._fit.predict import predict
from jaxgap._fit.result import Fit
from jaxgap._fit.sample import Sample
from jaxgap._fit.standard_errors import standard_errors
from jaxgap._losses.decision import margin_loss, perturbed_loss, regret, spo_plus_loss
from jaxgap._losses.fenchel_young import fenchel_young_loss
from jaxgap._losses.gap import make_gap_loss, make_optimal_value
from jaxgap._losses.regularizers import Regularizer
from jaxgap._losses.transport_gap import GapInfo, relative_gap, transport_gap
from jaxgap._optimize.constraints import reference_projection
from jaxgap._optimize.minimize import Minimum, minimize
from jaxgap._solvers.assignment.assign import assign
from jaxgap._solvers.assignment.result import Assignment
from jaxgap._solvers.assignment.scipy_style import linear_sum_assignment
from jaxgap._solvers.oracles.couplings import AssignmentOracle, TransportOracle
from jaxgap._solvers.oracles.function import Oracle
from jaxgap._solvers.oracles.knapsack import Knapsack
from jaxgap._solvers.oracles.shortest_path import ShortestPath
from jaxgap._solvers.oracles.top_k import TopK
from jaxgap._solvers.transport.transport import Transport, transport

__all__ = [
    "AbstractAmbiguitySet",
    "AbstractCost",
    "AbstractLinearCost",
    "AbstractObservation",
    "AmbiguitySet",
    "Assignment",
    "AssignmentOracle",
    "BilinearCost",
    "CVaRAmbiguitySet",
    "Candidates",
    "ChiSquareAmbiguitySet",
    "Counterfactual",
    "Coupling",
    "Decisions",
    "DiagonalCost",
    "Fit",
    "FlowList",
    "Flows",
    "GapCurve",
    "GapInfo",
    "GatedCost",
    "GroupLosses",
    "HeldOut",
    "KLAmbiguitySet",
    "KernelCost",
    "Knapsack",
    "LinearCost",
    "MahalanobisCost",
    "Matching",
    "Minimum",
    "NearbyWorstCase",
    "Oracle",
    "Pairs",
    "PhiAmbiguitySet",
    "RadiusChoice",
    "Regularizer",
    "SaddlePoint",
    "Sample",
    "ShortestPath",
    "SinkhornAmbiguitySet",
    "SolveError",
    "SpectralAmbiguitySet",
    "Stability",
    "Status",
    "TopK",
    "TotalVariationAmbiguitySet",
    "Transport",
    "TransportOracle",
    "WassersteinAmbiguitySet",
    "WorstCase",
    "assign",
    "choose_radius",
    "datasets",
    "fenchel_young_loss",
    "fit",
    "fit_path",
    "gap_curve",
    "host_solver",
    "linear_sum_assignment",
    "load",
    "make_gap_loss",
    "make_optimal_value",
    "margin_loss",
    "minimize",
    "perturbed_loss",
    "plot",
    "predict",
    "project_metric",
    "reference_projection",
    "regret",
    "relative_gap",
    "save",
    "spo_plus_loss",
    "stability",
    "standard_errors",
    "transport",
    "transport_gap",
    "worst_case_groups",
    "worst_case_nearby",
]
