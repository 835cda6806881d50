"""Assemble a `Result` from a point estimate or from posterior draws."""

from torch import Tensor

from . import findings
from .examining import settle
from .optimise import Optimiser
from .search.climb import Course
from .search.tournament import Outcome
from .task import Result

DRAWS = 4000


def _result(optimiser: Optimiser, vector: Tensor, course: Course, log_likelihood: float | None) -> Result:
    problem, space = optimiser.problem, optimiser.space
    if log_likelihood is None:
        log_likelihood = float(problem.expect(space.point(vector[None])).log_likelihood)
    found = [] if course.converged else [findings.not_converged(len(course.history))]
    return Result(
        space.restore(vector), log_likelihood, optimiser.n_params, problem.n_observations, course, found
    )


def point_result(
    optimiser: Optimiser,
    vector: Tensor,
    outcome: Outcome | None,
    course: Course,
    log_likelihood: float | None = None,
) -> Result:
    vector, found = settle(optimiser, vector, outcome, course.converged)
    result = _result(optimiser, vector, course, log_likelihood)
    result.findings += found
    return result


def posterior_result(
    optimiser: Optimiser, draws: Tensor, course: Course, mean: Tensor | None = None
) -> Result:
    """`draws` are [chain, draw, cell], already aligned."""
    space = optimiser.space
    values = space.restore(draws)
    if mean is None:
        mean = space.pin(space.store({name: x.mean((0, 1)) for name, x in values.items()}))
    result = _result(optimiser, mean, course, None)
    result.draws = values
    return result
