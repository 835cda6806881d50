"""The zoo: plain Pyro programs, one per file, with no inference code."""

from .base import Model
from .binomial_mixture import BinomialMixture
from .block_model import BlockModel
from .dawid_skene import DawidSkene
from .dirichlet_process import DirichletProcessMixture
from .factor_analysis import FactorAnalysis
from .factor_mixture import FactorMixture
from .gaussian_mixture import GaussianMixture
from .growth_mixture import GrowthMixture
from .hidden_markov import HiddenMarkov
from .item_response import ItemResponse
from .latent_class import LatentClass
from .local_level import LocalLevel
from .mixed_model import MixedModel
from .poisson_mixture import PoissonMixture
from .regression_mixture import RegressionMixture
from .state_space import StateSpace
from .student_mixture import StudentMixture
from .three_coin import ThreeCoin
from .topic_model import TopicModel
from .zero_inflated_poisson import ZeroInflatedPoisson

__all__ = [
    "ZOO",
    "BinomialMixture",
    "BlockModel",
    "DawidSkene",
    "DirichletProcessMixture",
    "FactorAnalysis",
    "FactorMixture",
    "GaussianMixture",
    "GrowthMixture",
    "HiddenMarkov",
    "ItemResponse",
    "LatentClass",
    "LocalLevel",
    "MixedModel",
    "Model",
    "PoissonMixture",
    "RegressionMixture",
    "StateSpace",
    "StudentMixture",
    "ThreeCoin",
    "TopicModel",
    "ZeroInflatedPoisson",
]

ZOO: dict[str, type[Model]] = {
    model.name: model for model in map(globals().__getitem__, __all__[1:]) if model is not Model
}
"""Every model above, by its name on the command line."""
