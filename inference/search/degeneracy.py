"""Grade an optimum: tell real components from spikes and duplicates."""

import math
from enum import IntEnum

import torch
from torch import Tensor

from ..core import Degeneracy, Expected, Point, Yardstick
from ..core.tensors import take_rows
from ..families.gaussian.degeneracy import is_singular
from ..problem import Problem

DUPLICATE_DISTANCE = 2e-3
"""Two components are identical if their log densities differ by less than this in every row."""
COMPARED_ROWS = 500
ABSURD = 1e15
"""An objective above this, or a numerical parameter past it on the way up, is running off to infinity."""


class Grade(IntEnum):
    """How far a fit can be trusted; lower is better."""

    SOUND = 0
    THIN = 1
    DUPLICATE = 2
    COLLAPSED = 3


def degeneracies(problem: Problem, expected: Expected, converged: Tensor) -> list[Degeneracy]:
    """For each continuous observed factor."""
    if problem.lacks_responsibilities:
        problem, expected = problem.held, problem.held.expect(Point(expected.point.value), expected.rule)
    counts = expected.sums("covariance", expected.point.value)[:, 1]
    yardstick = Yardstick(problem.unit_weight, counts, problem.ridge, converged)
    entries = expected.entries.values()
    found = (x.factor.degeneracy(expected.point, x.statistics, x.weights, yardstick) for x in entries)
    return [each for each in found if each is not None]


def _has_run_off(problem: Problem, expected: Expected) -> Tensor:
    """Gradient steps can reach where no closed form goes: overflow, a singular matrix, a prior's pole."""
    vectors, structure = expected.point.value, problem.structure
    found = (vectors.abs() > 1e150).any(1)
    for site in (problem.space.sites[name] for name in structure.gradient):
        if site.domain == "definite":
            found |= is_singular(site.matrices(vectors)).any(1)
    if structure.poles.any():
        is_negative = (expected.sums("probs", vectors) < 0) & (expected.sums("rate", vectors) < 0)
        found |= (structure.poles & is_negative).any((1, 2))
    return found


def grades(problem: Problem, expected: Expected, converged: Tensor) -> Tensor:
    """Each start's `Grade`, duplicates apart."""
    collapsed = ~(expected.objective.isfinite() & (expected.objective < ABSURD))
    thin = torch.zeros_like(collapsed)
    if problem.structure.gradient:
        collapsed |= _has_run_off(problem, expected)
    for each in degeneracies(problem, expected, converged):
        thin, collapsed = thin | each.thin.any(1), collapsed | each.collapsed.any(1)
    # A prior is the user's own word on how thin is too thin.
    grade = torch.where(thin & (not problem.has_priors), Grade.THIN, Grade.SOUND)
    return grade.masked_fill(collapsed, Grade.COLLAPSED)


def duplicates(problem: Problem, vectors: Tensor) -> Tensor:
    """[batch, value, value]: the pairs of components that give every row the same density."""
    part = next((part for part in problem.data if part.latents.sites), None)
    if len(problem.latents) != 1 or part is None or not part.latents.has_shared_states:
        return torch.zeros(len(vectors), 1, 1, dtype=torch.bool)
    point, some = problem.computed_at(Point(vectors)), slice(None, None, max(1, part.rows // COMPARED_ROWS))
    first, *rest = (
        x.take(some).log_density(point) if x.splits else take_rows(x.log_density(point), some, 2)
        for x in [factor for factor in part.factors if factor.is_observed] or part.factors
    )
    logs = sum(rest, first).expand(-1, part.states, -1).clamp(min=-1e6)
    distances = torch.cdist(logs, logs, math.inf)
    return (distances < DUPLICATE_DISTANCE) & ~torch.eye(part.states, dtype=torch.bool)
