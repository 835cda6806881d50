"""The one test of whether a program treats its rows independently: run it on some of them alone."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import Point, Values, count_rows, slice_rows
from ..core.tensors import FLOAT, own_autograd
from ..labelling import make_problem
from ..problem import Problem
from ..reading.checks import bounds
from ..reading.latent_sites import Integration
from ..reading.probes import FAILURES
from ..reading.traced import Reading, traced
from ..reading.tracing import Program
from ..updates.units import jitter


def generic_point(problem: Problem) -> Point:
    return Point(jitter(problem, problem.structure.typical)[None])


def fingerprint(problem: Problem, point: Point, units: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
    """What no choice of rows may change: these units' densities; and those of all else, with the bounds."""
    (part,) = problem.data
    if part.splits:
        logs = problem.with_parts([part.take(units)]).answers(point).log_marginal[0]
    else:
        logs = problem.answers(point).log_marginal[0, units]
    ends = [x for site in problem.space.sites.values() for x in bounds(site)]
    limits = [torch.tensor(x, dtype=FLOAT).flatten() for x in ends]
    return logs, torch.cat([problem.without_data.expect(point).objective, *limits])


def agree(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return all(torch.allclose(x, y, 1e-7, equal_nan=True) for x, y in zip(first, second, strict=True))


def _alone(
    problem: Problem, units: Tensor, read: Callable[[Sequence[Any]], tuple[Problem, Point]]
) -> Problem | None:
    """What `read` makes of some units' arguments; None if, at its point, that changes their densities."""
    part = problem.data[0]
    try:
        alone, point = read(slice_rows(problem.structure.runner.args, units, part.latents.units))
    except (*FAILURES, IndexError):
        return None
    if [each.latents.units for each in alone.data] != [len(units)]:
        return None
    alone.data[0].labels = {name: x[..., units] for name, x in part.labels.items()}
    before = fingerprint(problem, problem.planned(generic_point), units)
    return alone if agree(fingerprint(alone, point)[:1], before[:1]) else None


def rerun_on(problem: Problem, units: Tensor, weights: Tensor | None = None) -> Problem | None:
    """The problem from running the program on some units alone; None if that changes their densities."""
    part, *others = problem.data
    if others or any(x.shape[2] != part.latents.units for x in part.labels.values()):
        return None
    smaller = _alone(
        problem, units, lambda args: (traced_like(problem, args), problem.planned(generic_point))
    )
    if smaller and weights is not None:
        smaller.data[0].weights = weights
    return smaller


def stand_alone(problem: Problem, groups: Sequence[Tensor]) -> bool:
    """Whether each group of units has the same densities when the program is run on it alone."""
    values = problem.space.restore(problem.planned(generic_point).value[0])

    def read(args: Sequence[Any]) -> tuple[Problem, Point]:
        """With every parameter given, nothing is probed."""
        found = traced(
            problem.structure.runner.program, args, values, how=Integration(parameters=values)
        ).read()
        return make_problem(found), Point(found.typical[None])

    return all(_alone(problem, units, read) for units in groups)


def traced_like(problem: Problem, args: Sequence[Any]) -> Problem:
    """The same program on other arguments, with every site stored as it is here."""
    return dataclasses.replace(make_problem(Reading.of(problem.structure).on(args)), device=problem.device)


@own_autograd()
def has_independent_rows(program: Program, args: Sequence[Any], values: Values | None) -> bool:
    """Whether the arguments' rows are the units, and half of them have the same densities on their own."""
    found, rows = traced(program, args, values, how=Integration(parameters=values)), count_rows(args)
    problem = make_problem(found.unread() if found.runner.layout.local else found.read())
    is_flat = len(problem.data) == 1 and problem.data[0].latents.has_independent_rows
    half = torch.arange(rows // 2, rows)
    return is_flat and problem.data[0].latents.units == rows and stand_alone(problem, [half])
