"""The zoo: plain Pyro programs, one per file, with no inference code."""

from .base import Model
from .binomial_mixture import BinomialMixture
from .dawid_skene import DawidSkene
from .dirichlet_process import DirichletProcessMixture
from .gaussian_mixture import GaussianMixture
from .hidden_markov import HiddenMarkov
from .latent_class import LatentClass
from .poisson_mixture import PoissonMixture
from .regression_mixture import RegressionMixture
from .student_mixture import StudentMixture
from .three_coin import ThreeCoin
from .zero_inflated_poisson import ZeroInflatedPoisson

__all__ = [
    "ZOO",
    "BinomialMixture",
    "DawidSkene",
    "DirichletProcessMixture",
    "GaussianMixture",
    "HiddenMarkov",
    "LatentClass",
    "Model",
    "PoissonMixture",
    "RegressionMixture",
    "StudentMixture",
    "ThreeCoin",
    "ZeroInflatedPoisson",
]

ZOO: dict[str, type[Model]] = {
    model.name: model for model in map(globals().__getitem__, __all__[1:]) if model is not Model
}
"""Every model above, by its name on the command line."""
