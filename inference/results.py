"""Assemble a `Result` from a point estimate or from posterior draws."""

import math

from torch import Tensor

from .coordinates import Coordinates
from .diagnosis import findings
from .diagnosis.examining import from_rows, settle
from .optimise import Optimiser
from .order.census import take_census
from .reading.effects import random_effects
from .search.boundary import with_even_zeros
from .search.climb import Course
from .search.judging import Outcome
from .search.soundness import Grade
from .task import Result

DRAWS = 4000
MOST_DRAWN_CELLS = 2**22


def affordable_draws(cells: int, fewest: int) -> int:
    """How many posterior draws to keep, when each takes so many numbers."""
    return max(fewest, min(DRAWS, MOST_DRAWN_CELLS // cells))


def _result(optimiser: Optimiser, vector: Tensor, course: Course, log_likelihood: float | None) -> Result:
    problem, params = optimiser.problem, optimiser.space.restore(vector)
    if log_likelihood is None:
        log_likelihood = float(problem.expect_at(vector).log_likelihood)
    found = [] if course.converged else [findings.not_converged(len(course.history))]
    return Result(params, log_likelihood, optimiser.n_params, problem.n_observations, course, found)


def point_result(
    optimiser: Optimiser,
    vector: Tensor,
    outcome: Outcome | None,
    course: Course,
    log_likelihood: float | None = None,
) -> Result:
    """The estimate in order, with its findings. A known `log_likelihood` saves a pass."""
    vector, found = settle(optimiser, vector, outcome, course.converged)
    if course.converged and optimiser.problem.data:
        vector = with_even_zeros(optimiser.problem, vector, keeps_exact=bool(optimiser.init))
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
    result.draws, structure = values, optimiser.rows.structure
    if latents := {*structure.runner.layout.local, *random_effects(structure)}:
        # At their posterior means the likelihood is a conditional one, which compares with no other.
        others = [name for name in space.sites if name not in latents]
        result.log_likelihood, result.n_params = math.nan, Coordinates(space, structure.typical, others).size
    result.findings += from_rows(optimiser, mean, take_census(optimiser.problem, mean), Grade.SOUND)
    return result
