"""From a problem with no exact E-step to the top of its bound."""

from functools import cached_property

from torch import Tensor

from .algorithms.variational import VariationalBayesEM, VariationalEM
from .algorithms.vb import not_conjugate
from .optimise import Optimiser
from .passes.variational import SWEEPS
from .problem import Problem
from .search.judging import Outcome
from .search.multistart import Search
from .search.runs import Limits
from .search.variational import VariationalSearch
from .task import Options, Task

MANY_CELLS, LEAST_GAIN = 5000, 1e-6
"""With so many parameters, most are probabilities near 0, which creep on long after they cease to matter."""


def _has_levelled_off(objectives: list[Tensor]) -> Tensor:
    return objectives[-1] - objectives[-2] < LEAST_GAIN * objectives[-1].abs()


class VariationalOptimiser(Optimiser):
    """It leaves the winner's beliefs as the problem's anchor, so that later questions are about that top."""

    takes_bounds = True

    def __init__(self, task: Task, rows: Problem, options: Options) -> None:
        if options.tol is None and rows.space.size > MANY_CELLS:
            options = options.but(until=_has_levelled_off)
        is_bayesian = rows.has_priors and not not_conjugate(rows.structure, with_points=True)
        kind = VariationalBayesEM if is_bayesian else VariationalEM
        super().__init__(task, rows, kind, options)
        self.problem.anchor(None, SWEEPS)
        self.algorithm: VariationalEM = kind(self.problem, options.accelerate)

    @cached_property
    def sample(self) -> Problem:
        return self.problem

    def _search(self, limits: Limits) -> Search:
        return VariationalSearch(self.algorithm, limits, self.options.seed)

    def _optimum(self) -> Outcome:
        if self.init:
            return self._checked(self._run_from(self.given_start()))
        return self._checked(self._search(self.options.limits).run(self.options.starts))

    def _checked(self, outcome: Outcome) -> Outcome:
        self.problem.anchor(self.algorithm.e_step(outcome.run.state).point.beliefs, SWEEPS)
        return super()._checked(outcome)
