"""Choose among runs: a sound fit before a degenerate one, and then the higher objective."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..algorithms.pooled import pooled
from ..problem import Problem
from ..updates.units import jitter
from .degeneracy import Grade, duplicates, grades
from .runs import Runs

SAME_OPTIMUM = 1e-3
"""Objectives this close are taken to be one optimum."""
STEPS_AHEAD = 8
"""A run's promise is its objective after so many more gains like its last."""
VANISHED = 1e-16
"""A variance under this share of its start is lost in rounding."""


def grade(runs: Runs) -> Tensor:
    """Each run's `Grade`, duplicates apart. On a spike, rounding alone can make the objective fall."""
    batches = zip(runs.state.split(runs.batch_limit), runs.converged.split(runs.batch_limit), strict=True)
    found = torch.cat([grades(runs.problem, runs.algorithm.e_step(x), settled) for x, settled in batches])
    space, is_spike = runs.problem.space, found > Grade.SOUND
    variances = space.mask([site for site in space.having("covariance") if site.side == 1])
    shares = (runs.vectors / runs.origin[:, : space.size]).where(variances, 1)
    is_spike = torch.from_numpy(runs.now.decreased) & (is_spike | (shares < VANISHED).any(1))
    if runs.by_gradient and not runs.problem.integrals:  # on rows that are exactly 0, rounding never stops it
        is_spike |= (shares < VANISHED**6).any(1)
    return found.masked_fill(runs.objective.isinf() | is_spike, Grade.COLLAPSED)


def ranked(runs: Runs, grade: Tensor) -> Tensor:
    """The runs by grade, and within a grade by objective."""
    order = runs.objective.argsort(descending=True, stable=True)
    return order[grade[order].argsort(stable=True)]


def are_new(heights: Tensor, known: float, margin: float) -> Tensor:
    """Whether each lies more than the margin from the one before, and from a known one."""
    is_repeat = heights.diff(prepend=heights.new_full((1,), math.inf)).abs() <= margin
    return ~(is_repeat | ((heights - known).abs() < margin))


def keep_highest(runs: Runs, count: int) -> Runs:
    return runs.keep(runs.objective.argsort(descending=True, stable=True)[:count])


def keep_promising(runs: Runs, count: int) -> Runs:
    return runs if len(runs) <= count else runs.keep(_by_promise(runs)[:count])


def keep_best(runs: Runs, count: int) -> Runs:
    """By grade, and then by promise. Grading takes an E-step, so it goes no further down than it must."""
    if len(runs) <= count:
        return runs
    order = _by_promise(runs)
    found = grade(runs.keep(order[: 4 + count + count // 2]))
    if len(found) < len(runs) and (found == Grade.SOUND).sum() < count:
        found = grade(runs)[order]
    return runs.keep(order[found.argsort(stable=True)[:count]])


def _by_promise(runs: Runs) -> Tensor:
    """The best optimum is often slow to show, so a run ranks by its height or its promise: the better."""
    now = runs.now
    with np.errstate(invalid="ignore"):  # a run that has failed is at minus infinity
        gain = np.where(now.running & (not runs.by_gradient), now.objective - runs.objectives[-2:][0], 0)
    heights = np.stack([now.objective, now.objective + STEPS_AHEAD * gain])
    ranks = np.argsort(-heights, kind="stable").argsort()
    return torch.from_numpy(np.lexsort([ranks[0], ranks.min(0)]))


@dataclass
class Outcome:
    """The winner of a search, and what the other starts showed."""

    run: Runs  # the winner alone
    grade: Grade
    starts: int = 1
    support: int = 1
    """How many runs ended at the winner's optimum, as far as the finalists show."""
    runner_up: float = -math.inf
    on_sample: float = -math.inf
    """The objective at the same optimum of the sample, if the search was on one."""

    @classmethod
    def unopposed(cls, run: Runs) -> Self:
        return cls(run, Grade(int(grade(run))))

    @property
    def objective(self) -> float:
        return float(self.run.objective)

    @property
    def vector(self) -> Tensor:
        return self.run.vectors[0]

    def beats(self, other: "Outcome") -> bool:
        """Whether it is sounder, or as sound and at a higher optimum."""
        if self.grade != other.grade:
            return self.grade < other.grade
        return self.objective - other.objective > SAME_OPTIMUM


def _always_alike(sample: Problem) -> Tensor:
    """Components that are alike even at a generic point are the model's own doing, and no fault of a fit."""
    return duplicates(sample, jitter(sample, sample.planned(pooled))[None])


def _with_duplicates(runs: Runs, found: Tensor, sample: Problem) -> Tensor:
    """Mark the runs with identical components, unless they beat a sound run with distinct ones."""
    if not (pairs := duplicates(sample, runs.vectors)).any():
        return found
    has_pair = (pairs & ~sample.planned(_always_alike)).flatten(1).any(1)
    best_distinct = runs.objective.where((found == Grade.SOUND) & ~has_pair, -math.inf).max()
    wins_anyway = (runs.objective > best_distinct + SAME_OPTIMUM) & best_distinct.isfinite()
    return found.maximum(torch.where(has_pair & ~wins_anyway, Grade.DUPLICATE, Grade.SOUND))


def judge(runs: Runs, starts: int, sample: Problem) -> Outcome:
    """The best of the finalists."""
    found = grade(runs) if sample.has_priors else _with_duplicates(runs, grade(runs), sample)
    winner = ranked(runs, found)[:1]
    behind = runs.objective[winner] - runs.objective
    runner_up = float(runs.objective.where(behind > SAME_OPTIMUM, -math.inf).max())
    support = int((behind.abs() <= SAME_OPTIMUM).sum())
    return Outcome(runs.keep(winner), Grade(int(found[winner])), starts, support, runner_up)
