"""How much each unit moves a statistic of the responsibilities, through the estimates that it is taken at."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .core import Point, Values
from .diagnostics.information import SCORE_STEP, Information
from .queries import read_at
from .task import Task


def influence(task: Task, params: Values, latent: str, statistic: Callable[[Tensor], Tensor]) -> Tensor:
    """[unit, cell], per unit of weight: the statistic's Jacobian, the inverse information and the score.

    `statistic` takes the responsibilities [state, unit] to a vector. Along directions that are one standard
    error long, the information is the identity.
    """
    task = task.given(params)
    problem, vector = read_at(partial(task.problem_from, task.traced(priors=False)), params)
    total = vector.new_zeros(1, 1)
    for pair in torch.stack(Information(problem.compact(), vector).nudged().tensor_split(2), 1):
        answers = problem.answers(Point(pair))
        above, below = map(statistic, answers.marginals[latent])
        total = total + torch.outer(answers.log_marginal[0] - answers.log_marginal[1], above - below)
    return total / (2 * SCORE_STEP) ** 2
