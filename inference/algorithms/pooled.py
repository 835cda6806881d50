"""The fit in which all components are alike: valid parameters in the data's units, to build starts on."""

import dataclasses
import math

import torch
from torch import Tensor

from ..core import ALL_BUT_IMPOSSIBLE, Factor, Part, Point, Rule
from ..core.tensors import FLOAT, has_nan
from ..em import EM
from ..flat import FlatStep
from ..problem import Problem
from .spreads import off_the_plateaus

MOST_TABLES = 8


def pooled(problem: Problem) -> Tensor:
    """EM with every row shared equally among the components."""
    has_missing = any(factor.is_continuous and has_nan(factor.value) for factor in problem.factors)
    filled = problem.with_parts([_filled(part) for part in problem.parts]) if has_missing else problem
    vector, rule = _within_reach(problem), Rule(blind=True)
    most_turns = 4 if has_missing else 1 if problem.planned(FlatStep.of) else 2
    if problem.structure.gradient or problem.structure.newton:
        most_turns = 12
    if problem.structure.gradient and problem.integrals and all(part.states == 1 for part in problem.parts):
        most_turns = 2  # with nothing to pool, these are the fit's own steps, and L-BFGS takes them faster
    for turn in range(most_turns):
        before, em = vector, EM(problem if turn else filled)
        vector = em.state_after(Point(vector[None]), rule)[0]
        if turn and torch.allclose(before, vector, rtol=1e-2, atol=0):
            break
    return off_the_plateaus(problem, vector) if problem.integrals else vector


def _within_reach(problem: Problem) -> Tensor:
    """The program's initial values, moved toward the data's level and spread if their densities underflow."""
    space, vector = problem.space, problem.structure.typical
    if not problem.structure.gradient or problem.expect_at(vector).objective > ALL_BUT_IMPOSSIBLE:
        return vector
    tables = [f.value for part in problem.data for f in part.factors if f.is_observed]
    tables += [x for x in problem.structure.runner.args if isinstance(x, Tensor) and x.is_floating_point()]
    finite = (table[table.isfinite()].to(FLOAT) for table in tables[:MOST_TABLES])
    seen = [x for x in finite if len(x) > 1 and x.std() > 0]
    levels = [each for x in seen for each in (x.mean(), x.min() - x.std(), x.max() + x.std())]
    spreads = [each for x in seen for each in (x.std(), 1 / x.std(), 2 * x.abs().max(), x.abs().min() / 2)]
    candidates = {"real": levels, "positive": spreads}
    candidates["real"] += torch.tensor([0.0, 1e-3, 0.5, 5.0], dtype=FLOAT)
    for name in [*problem.structure.gradient] * 2:
        site = space.sites[name]
        values = candidates.get(site.domain, [])
        trials = vector.repeat(1 + len(values), 1)
        for trial, value in zip(trials[1:], values, strict=True):
            site.view(trial).copy_(site.link.store(value.expand(site.shape)))
        trials = space.pin(trials)
        vector = trials[problem.objectives(trials).nan_to_num(-math.inf).argmax()]
    return vector


def _filled(part: Part) -> Part:
    """Missing cells are imputed from the parameters, which at first may be nowhere near the data."""

    def with_means(factor: Factor) -> Factor:
        x = factor.value
        if not factor.is_continuous or factor.needs_rows or x.shape[-1] == 1:
            return factor
        return dataclasses.replace(factor, value=x.where(~x.isnan(), x.nanmean(2, keepdim=True)))

    return dataclasses.replace(part, factors=[with_means(factor) for factor in part.factors])
