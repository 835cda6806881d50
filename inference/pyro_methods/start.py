"""Where Pyro's methods begin: the winning start of our own search, after a few iterations."""

from typing import NamedTuple

from torch import Tensor

from ..algorithms.vb import VariationalBayes, not_conjugate
from ..diagnostics.collapse import check_enough_rows
from ..em import EM
from ..optimise import Optimiser
from ..search.iteration import advance
from ..search.judging import SAME_OPTIMUM, Outcome
from ..search.runs import Limits, Runs
from ..task import Options, Task

MOST_EARLY_ITERATIONS = 300
NEAR_ENOUGH = 0.25
"""Within so many nats of the optimum, a start is taken to be in its basin."""


class Start(NamedTuple):
    """A starting vector, with the search and the iterations of `method` that led to it."""

    optimiser: Optimiser
    vector: Tensor
    outcome: Outcome | None = None
    iterations: int = 0
    method: str = "init"


def _early_point(optimiser: Optimiser, outcome: Outcome) -> tuple[Tensor, int]:
    """The winning start after the few plain iterations that take it clear of lesser optima."""
    best = outcome.objective
    clear = min(NEAR_ENOUGH, (best - outcome.runner_up) / 2)
    run = Runs(optimiser.algorithm, outcome.run.origin, Limits(tol=0, accelerate=False))
    vectors, iterations = run.vectors, 1
    while best - float(run.objective) > clear and iterations < MOST_EARLY_ITERATIONS:
        if best - float(advance(run, 1).objective) < SAME_OPTIMUM:
            break  # that step would hand over the answer itself
        vectors, iterations = run.vectors, iterations + 1
    return optimiser.ordering.sorted_like(outcome.vector, vectors)[0], iterations


def early_start(task: Task, options: Options, priors: bool, bayesian: bool = False) -> Start:
    """A Bayesian method starts from `vb` where it can, since a posterior need not have a mode."""
    check = (lambda _: None) if priors else check_enough_rows
    problem = task.problem(
        priors, options.seed, any_program=bayesian, check=check, whole=True, subsampled=True
    )
    uses_vb = bayesian and not_conjugate(problem.structure) is None
    searching = Options(options.init, options.starts, seed=options.seed, on_step=options.on_step)
    optimiser = Optimiser(task, problem, VariationalBayes if uses_vb else EM, searching)
    if problem.structure.runner.layout.local:
        return Start(optimiser, optimiser.with_init(problem.structure.typical))
    if optimiser.init:
        return Start(optimiser, optimiser.given_start())
    outcome = optimiser.run()
    vector, iterations = _early_point(optimiser, outcome)
    method = "map-em" if priors else "em"
    return Start(optimiser, vector, outcome, iterations, "vb" if uses_vb else method)
