"""Choose among the members of a climb: a sound fit before a flawed one, and then the higher objective."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..problem import Problem
from .climb import Climb
from .soundness import Grade, grades, twins
from .units import jitter

SAME_OPTIMUM = 1e-3
"""Objectives this close are taken to be one optimum."""


def grade(climb: Climb) -> Tensor:
    """Each member's `Grade`, duplicates apart."""
    batches = zip(climb.batches(climb.state), climb.batches(climb.converged), strict=True)
    found = [grades(climb.method.problem, climb.method.e_step(state), settled) for state, settled in batches]
    return torch.cat(found).where(climb.alive, Grade.COLLAPSED)


def ranked(climb: Climb, grade: Tensor) -> Tensor:
    """The members by grade, and within a grade by objective."""
    order = climb.objective.argsort(descending=True, stable=True)
    return order[grade[order].argsort(stable=True)]


def keep_best(climb: Climb, count: int) -> Climb:
    """The climb of at most so many members."""
    return climb if len(climb) <= count else climb.keep(ranked(climb, grade(climb))[:count])


@dataclass
class Outcome:
    """The winner of a search, and what the other starts showed."""

    climb: Climb  # the winner alone
    grade: Grade
    starts: int = 1
    support: int = 1
    """How many runs ended at the winner's optimum, as far as the finalists show."""
    runner_up: float = -math.inf
    on_sample: float = -math.inf
    """The objective at the same optimum of the sample, if the search was on one."""

    @classmethod
    def unopposed(cls, climb: Climb) -> Self:
        """The outcome of a climb from one start."""
        return cls(climb, Grade(int(grade(climb))))

    @property
    def objective(self) -> float:
        return float(self.climb.objective)

    @property
    def vector(self) -> Tensor:
        return self.climb.vectors[0]

    def beats(self, other: "Outcome") -> bool:
        """Whether it is sounder, or as sound and at a higher optimum."""
        if self.grade != other.grade:
            return self.grade < other.grade
        return self.objective - other.objective > SAME_OPTIMUM


def _with_duplicates(climb: Climb, found: Tensor, sample: Problem, pooled: Tensor) -> Tensor:
    """Mark the members with identical components, unless they beat a sound member with distinct ones."""
    pairs = twins(sample, torch.cat([jitter(sample, pooled)[None], climb.vectors]))
    # Components that are alike even at a generic point are the model's own doing, and no fault of the fit.
    has_twins = (pairs[1:] & ~pairs[0]).flatten(1).any(1)
    best_distinct = climb.objective.where((found == Grade.SOUND) & ~has_twins, -math.inf).max()
    wins_anyway = (climb.objective > best_distinct + SAME_OPTIMUM) & best_distinct.isfinite()
    return found.maximum(torch.where(has_twins & ~wins_anyway, Grade.DUPLICATE, Grade.SOUND))


def judge(climb: Climb, starts: int, sample: Problem, pooled: Tensor) -> Outcome:
    """The best of the finalists. `pooled` is any valid vector in the units of the `sample`."""
    found = grade(climb)
    if not sample.has_priors:
        found = _with_duplicates(climb, found, sample, pooled)
    winner = ranked(climb, found)[:1]
    gaps = climb.objective[winner] - climb.objective
    support = int((gaps.abs() <= SAME_OPTIMUM).sum())
    runner_up = float(climb.objective.where(gaps > SAME_OPTIMUM, -math.inf).max())
    return Outcome(climb.keep(winner), Grade(int(found[winner])), starts, support, runner_up)
