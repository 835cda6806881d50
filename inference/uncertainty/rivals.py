"""The other optima that fit about as well as the estimate's. A profile from one top would miss them."""

import math

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from ..core import Point
from ..core.tensors import generator
from ..data.sample import subsample
from ..em import EM
from ..order.rotation import Rotations
from ..problem import Problem
from ..search.degeneracy import Grade
from ..search.iteration import advance
from ..search.judging import are_new, grade
from ..search.runs import Limits, Runs
from ..search.starts import Starts, has_components
from .surface import Surface

STARTS, EM_STEPS, MOST_RIVALS = 24, 30, 3
SAME_TOP = 0.02
"""Heights this close are taken to be one top."""


def _distinct(gains: Tensor, reach: float) -> Tensor:
    """The places of the highest few that are within reach of 0, and are neither 0 nor one another."""
    gains, order = gains.sort(descending=True)
    return order[are_new(gains, 0.0, SAME_TOP) & (gains.abs() < reach)][:MOST_RIVALS]


def _labelled_like(starts: Starts, vectors: Tensor, reference: Tensor) -> Tensor:
    """By way of the responsibilities, since no swap of cells may do it, as with a reference logit."""
    problem, guesses = starts.problem, {}
    for name, x in problem.answers(Point(torch.cat([reference[None], vectors]))).marginals.items():
        orders = [linear_sum_assignment((x[0] @ own.T).numpy(), maximize=True)[1] for own in x[1:]]
        guesses[name] = torch.stack([own[order] for own, order in zip(x[1:], orders, strict=True)])
    runs = Runs(EM(problem), starts.from_guesses(guesses, starts.pooled), Limits(tol=1e-2))
    return advance(runs, EM_STEPS // 2).vectors


def _can_search(problem: Problem) -> bool:
    """Long data would be searched on a sample, whose noise is more than the reach."""
    if problem.is_streamed or problem.variational or not has_components(problem):
        return False
    return subsample(problem, generator(0)) is problem


def find_rivals(surface: Surface, height: Tensor, reach: float) -> Tensor:
    """The vectors of sound tops within `reach` nats of `height`, labelled like the estimate."""
    problem, vector, none = surface.problem, surface.vector, surface.vector[None][:0]
    if not _can_search(problem):
        return none
    starts = Starts(EM(problem), seed=0)
    runs = advance(Runs(EM(problem), starts.fresh(STARTS), Limits(tol=1e-3)), EM_STEPS)
    gains = (runs.objective - problem.expect_at(vector).objective).where(
        grade(runs) == Grade.SOUND, -math.inf
    )
    if not len(found := runs.vectors[_distinct(gains, reach)]):
        return none
    found = _labelled_like(starts, found, vector)
    if not len(found := found[surface.are_sound(found)]):
        return none
    found, heights = surface.tops(problem.planned(Rotations).aligned(found, vector))
    return found[_distinct(heights - height, reach)]
