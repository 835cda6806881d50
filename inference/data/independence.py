"""The one test of whether a program treats its rows independently: run it on some of them alone."""

import dataclasses
from collections.abc import Sequence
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


def rerun_on(problem: Problem, units: Tensor, weights: Tensor | None = None) -> Problem | None:
    """The problem from running the program on some units alone; None if that changes their densities."""
    (part, *others), structure = problem.data, problem.structure
    if others or any(x.shape[2] != part.latents.units for x in part.labels.values()):
        return None
    try:
        smaller = traced_like(problem, slice_rows(structure.runner.args, units, part.latents.units))
    except (*FAILURES, IndexError):
        return None
    if [each.latents.units for each in smaller.data] != [len(units)]:
        return None
    smaller.data[0].labels = {name: x[..., units] for name, x in part.labels.items()}
    smaller.data[0].weights = smaller.data[0].weights if weights is None else weights
    point = problem.planned(generic_point)
    return smaller if agree(fingerprint(smaller, point)[:1], fingerprint(problem, point, units)[:1]) else None


def stand_alone(problem: Problem, groups: Sequence[Tensor]) -> bool:
    """Whether each group of units has the same densities when the program is run on it alone."""
    runner, point, units = (
        problem.structure.runner,
        problem.planned(generic_point),
        problem.data[0].latents.units,
    )
    values = problem.space.restore(point.value[0])
    for own in groups:
        try:  # with every parameter given, nothing is probed
            args = slice_rows(runner.args, own, units)
            alone = make_problem(
                traced(runner.program, args, values, how=Integration(parameters=values)).read()
            )
        except (*FAILURES, IndexError):
            return False
        if [part.latents.units for part in alone.data] != [len(own)]:
            return False
        alone.data[0].labels = {name: x[..., own] for name, x in problem.data[0].labels.items()}
        if not agree(
            fingerprint(alone, Point(alone.structure.typical[None]))[:1], fingerprint(problem, point, own)[:1]
        ):
            return False
    return True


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
