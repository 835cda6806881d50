"""Where Pyro's methods begin: the winning start of our own search, after a few iterations."""

from typing import NamedTuple

from torch import Tensor

from ..bayes.vb import VariationalBayes, not_conjugate
from ..em import EM
from ..optimise import Optimiser
from ..search.tournament import Outcome
from ..task import Options, Task


class Start(NamedTuple):
    optimiser: Optimiser
    vector: Tensor
    outcome: Outcome | None = None
    iterations: int = 0
    method: str = "init"


def early_start(task: Task, options: Options, priors: bool, bayesian: bool = False) -> Start:
    """A Bayesian method starts from `vb` where it can, since a posterior need not have a mode."""
    found = task.survey(priors)
    problem = task.pose(found, any_sites=bayesian)
    uses_vb = bayesian and not_conjugate(problem.structure) is None
    searching = Options(options.init, options.starts, seed=options.seed, on_step=options.on_step)
    optimiser = Optimiser(task, problem, VariationalBayes if uses_vb else EM, searching)
    if found.runner.layout.local:
        space = problem.space
        return Start(
            optimiser, space.pin(space.store(space.restore(problem.structure.typical) | optimiser.init))
        )
    if optimiser.init:
        return Start(optimiser, optimiser.given_start())
    outcome = optimiser.run()
    vector, iterations = optimiser.early_point(outcome)
    return Start(optimiser, vector, outcome, iterations, "vb" if uses_vb else "map-em" if priors else "em")
