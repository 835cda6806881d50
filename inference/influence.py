"""How much each unit moves a statistic of the responsibilities, through the estimates that it is taken at."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .core import Point, Values
from .diagnostics.information import SCORE_STEP, UNIDENTIFIED, Information
from .queries import read_at
from .task import Task


def influence(task: Task, params: Values, latent: str, statistic: Callable[[Tensor], Tensor]) -> Tensor:
    """[unit, cell], per unit of weight: the statistic's Jacobian, the inverse information and the score.

    `statistic` takes the responsibilities [state, unit] to a vector. Along directions that are one standard
    error long, the information is the identity.
    """
    task = task.given(params)
    problem, vector = read_at(partial(task.problem_from, task.traced(priors=False)), params)
    found = Information(problem.compact(), vector)
    sound = found.shares >= UNIDENTIFIED
    directions = found.frame[:, found.kept] @ found.directions[:, sound] / found.shares[sound].sqrt()
    u, total = found.coordinates.locate(vector[None]), vector.new_zeros(1, 1)
    for step in SCORE_STEP * directions.T:
        answers = problem.answers(Point(found.coordinates.vector(torch.cat([u + step, u - step]))))
        above, below = map(statistic, answers.marginals[latent])
        total = total + torch.outer(answers.log_marginal[0] - answers.log_marginal[1], above - below)
    return total / (2 * SCORE_STEP) ** 2
