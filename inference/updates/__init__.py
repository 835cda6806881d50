"""The kinds of `Update`, which together are the M-step."""

from collections import defaultdict

from ..core import Update
from ..problem import Problem
from .conjugate import Conjugate
from .covariances import Covariances
from .means import Means
from .newton import Newton
from .probabilities import Probabilities, Simplices
from .quasi_newton import QuasiNewton
from .rates import Rates

CONJUGATES: dict[str, type[Conjugate]] = {
    "covariance": Covariances,
    "simplex": Simplices,
    "probability": Probabilities,
    "rate": Rates,
}
"""The update of each kind of parameter but the means."""


def plan_conjugates(problem: Problem) -> list[Conjugate]:
    """One update for all the sites of a kind and a size of matrix."""
    alike = defaultdict(list)
    for site in problem.structure.closed_form:
        alike[site.link.kind, site.side].append(site)
    return [CONJUGATES[kind](problem, sites) for (kind, _), sites in alike.items() if kind in CONJUGATES]


def plan_updates(problem: Problem) -> list[Update]:
    """The coefficients come first, since a scatter is taken about them."""
    numerical = [QuasiNewton(problem)] if problem.structure.gradient else []
    newton = [problem.planned(Newton)] if problem.structure.newton else []
    return [problem.planned(Means), *newton, *plan_conjugates(problem), *numerical]
