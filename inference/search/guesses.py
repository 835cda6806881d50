"""Guesses at the latents, drawn from the data and independent of its units. One M-step makes each a start."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..families.factor import Factor
from ..families.gaussian import Gaussian
from ..latents.chain import Chain
from ..latents.mixture import Potentials
from ..parts import ALL_BUT_IMPOSSIBLE, Part, Rule
from ..problem import Problem
from ..tensors import FLOAT, normal, uniform
from ..updates.closed import closed_form
from ..updates.numerical import numerical_step

MOST_FEATURES = 256
MOST_TABLES = 8
SMOOTHING_STEPS = 9
TRACE, FAINT_TRACE = 0.03, 1e-20
"""How many rows' worth of all the data a guess leaves in every component."""


def features(part: Part, rows: int, averaged: bool = False) -> Tensor:
    """[row, feature] for a latent with so many rows. With `averaged`, a row's positions become one."""
    found = [torch.zeros(rows, 0, dtype=FLOAT)]
    for factor in part.factors:
        if factor.is_observed and factor.value.shape[2] % rows == 0:
            x = factor.features().nan_to_num(math.nan, math.nan).unflatten(1, (rows, -1))
            x = x.nanmean(2) if x.shape[2] > 1 else x[:, :, 0]
            by_position = not averaged and factor.contexts is None
            found.append(x.transpose(0, 1).flatten(1) if by_position else x.nanmean(0))
    return torch.cat(found, 1)


class Standardiser:
    """Centres and scales by the weighted columns of a table. Missing cells and constant columns land on 0."""

    def __init__(self, x: Tensor, weights: Tensor | None = None) -> None:
        weights = (~x.isnan()).to(FLOAT) * (1 if weights is None else weights[:, None])
        self.mean = (x * weights).nansum(0) / weights.sum(0)
        spread = (((x - self.mean).square() * weights).nansum(0) / weights.sum(0)).sqrt()
        self.spread = spread.where(spread > 1e-14 * self.mean.abs(), math.inf)

    def __call__(self, x: Tensor) -> Tensor:
        return (x - self.mean).div_(self.spread).nan_to_num_(0, 0, 0)


def _gappiness(x: Tensor) -> Tensor:
    """For each column, its variance over what is left of that after the best cut in two: 2.75 if normal."""
    x = (x - x.mean(0)).sort(0).values
    below = torch.arange(1, len(x) + 1, dtype=FLOAT)[:, None]
    between = (x.cumsum(0).square() * len(x) / (below * (len(x) - below).clamp(min=1))).amax(0)
    return 1 / (1 - between / x.square().sum(0).clamp(min=1e-300)).clamp(min=0.05)


def _covariates(args: Sequence[Any], observed: Tensor) -> Tensor:
    """A live factor does not say what it depends on, so take every other column that the program is given."""
    rows = len(observed)
    tables = [x.reshape(rows, -1).to(FLOAT) for x in args if isinstance(x, Tensor) and x.shape[:1] == (rows,)]
    x = torch.cat([observed, *tables], 1)[:, : 1 + MOST_FEATURES]
    x = Standardiser(x)(x)
    is_observed = (x[:, :1] * x).mean(0).abs() > 0.999
    return x[:, x.any(0) & ~is_observed]


class Neighbourhoods:
    """Several notions of which of a latent's rows lie close together."""

    def __init__(self, part: Part, name: str, args: Sequence[Any], random: torch.Generator) -> None:
        self.random = random
        self.size, rows, _ = part.latents.latents[name]
        self.weights = torch.ones(rows, dtype=FLOAT)
        if part.weights is not None:
            self.weights = part.latents.per_row(part.weights, name).clamp(min=1e-12)
        x = self._scaled(features(part, rows))
        values, axes = torch.linalg.eigh((x.T * self.weights) @ x / self.weights.sum())
        whitened = x @ (axes * values.rsqrt())[:, values > 1e-10]
        self.views = [x, whitened]
        gaps = _gappiness(x)
        if x.shape[1] > 3 and gaps.max() > 1.5 * gaps.median():
            self.views.append(x * (gaps / gaps.max()) ** 2)  # a few telling columns among many that are noise
        if any(f.is_observed and f.value.shape[1] > 1 and f.cost > 3 for f in part.factors):
            self.views.append(self._scaled(features(part, rows, averaged=True)))
        self.regressions = [
            self._scaled(f.features()[0])
            for f in part.factors
            if isinstance(f, Gaussian) and f.design is not None and f.value.shape[1:] == (1, rows, 1)
        ]
        if part.is_live and x.shape[1] == 1 and not self.regressions:
            covariates = _covariates(args, x)
            self.regressions = [torch.cat([x, covariates], 1)] if covariates.shape[1] else []
        if isinstance(part.latents, Chain):
            # Regimes that persist show in the running level and spread, even where single steps overlap.
            series = torch.cat([x, x.abs()], 1).T[None]
            smooth = torch.nn.functional.avg_pool1d(
                series, SMOOTHING_STEPS, stride=1, padding=SMOOTHING_STEPS // 2, count_include_pad=False
            )
            self.views = [x, whitened, self._scaled(smooth[0].T)]

    def _scaled(self, x: Tensor) -> Tensor:
        has_weight = self.weights > 1e-12  # a row without any must neither set the scale nor lie far out
        x = Standardiser(x, self.weights * has_weight)(x) * has_weight[:, None]
        if x.shape[1] > MOST_FEATURES:
            x = x @ normal(self.random, x.shape[1], MOST_FEATURES) / MOST_FEATURES**0.5
        return x if x.any() else normal(self.random, len(x), 1)

    def distances(self, view: int, seeds: Tensor) -> Tensor:
        """The squared distance from each of `seeds` to every row."""
        x = self.views[view % len(self.views)]
        lengths = x.square().sum(1)
        return (lengths[seeds, None] + lengths - 2 * x[seeds] @ x.T).clamp(min=0)

    def draw(self, weights: Tensor, count: int = 1) -> Tensor:
        """So many random places along the last axis, by weight; distinct if there are enough."""
        return torch.multinomial(weights + 1e-300, count, weights.shape[-1] < count, generator=self.random)

    def _around_seeds(self, view: int, count: int, spread_out: bool) -> Tensor:
        weights = self.weights.sqrt().expand(count, -1)
        seeds = self.draw(weights, self.size)
        if spread_out:  # k-means++
            nearest = self.distances(view, seeds[:, 0])
            for k in range(1, self.size):  # of a few candidates, the one that brings the rows nearest
                candidates = self.draw(weights * nearest, 1 + int(math.log(self.size)))
                trials = self.distances(view, candidates).minimum(nearest[:, None])
                best = (trials * weights[:, None]).sum(2).argmin(1)
                seeds[:, k], nearest = (
                    candidates[torch.arange(count), best],
                    trials[torch.arange(count), best],
                )
        distances = self.distances(view, seeds)
        width = distances.amin(1).mean(1).clamp(min=1e-14) / self.views[view].shape[1] ** 0.5
        softness = 2 * width * 10 ** (1.3 * uniform(self.random, count) - 1)  # 0.2 to 4 widths
        if len(self.weights) < 2 * self.size:
            distances = distances + uniform(self.random, *distances.shape) * softness[:, None, None]
        return (-distances / softness[:, None, None]).softmax(1)

    def _along_lines(self, count: int) -> Tensor:
        """A regression's components are lines, so each is seeded with a line through a few random rows."""
        table = self.regressions[0]
        y, design = table[:, :1], torch.nn.functional.pad(table[:, 1:], (1, 0), value=1.0)
        seeds = self.draw(self.weights.sqrt().expand(count * self.size, -1), design.shape[1] + 1)
        residuals = (y - design @ (torch.linalg.pinv(design[seeds]) @ y[seeds])).view(count, self.size, -1)
        # Each line gets a width of its own, since a narrow one often runs through a broad one.
        closest = (len(y) * (0.1 + 0.5 * uniform(self.random, count, self.size, 1))).long()
        width = residuals.abs().sort(2).values.gather(2, closest).clamp(min=1e-6)
        return (-width.log() - 2 * (residuals / width).square().log1p()).softmax(1)

    def in_order(self, guesses: Tensor) -> Tensor:
        """Each guess with its components sorted by their mean of the first feature."""
        means = guesses @ self.views[0][:, 0] / guesses.sum(2).clamp(min=1e-300)
        return guesses.take_along_dim(means.argsort(1)[..., None], 1)

    def guesses(self, count: int) -> Tensor:
        """Responsibilities [start, value, row], each soft around random rows."""
        found = []
        if self.regressions and count > 1:
            found.append(self._along_lines(count // 2))
            count -= count // 2
        kinds = [(view, spread_out) for spread_out in (True, False) for view in range(len(self.views))]
        for turn, (view, spread_out) in enumerate(kinds[:count]):
            share = len(range(turn, count, len(kinds)))  # the starts are dealt out among the kinds
            found.append(self._around_seeds(view, share, spread_out))
        return torch.cat(found)


def neighbourhoods(problem: Problem, random: torch.Generator) -> dict[str, Neighbourhoods]:
    """For every latent of the problem."""
    return {
        name: Neighbourhoods(part, name, problem.structure.runner.args, random)
        for part in problem.parts
        for name in part.latents.latents
    }


def blindly(problem: Problem, responsibilities: Potentials, members: Tensor) -> Rule:
    """Every row keeps a trace in every component, so that no start begins on a boundary.

    A trace of a distant row swamps a variance, so with continuous data every other start has next to none.
    """
    is_faint = (members % 2 == 1) & any(factor.is_continuous for factor in problem.structure.factors)
    trace = torch.full((len(members), 1, 1), TRACE, dtype=FLOAT)
    trace[is_faint] = FAINT_TRACE
    guesses = {name: (x[members] + trace / x.shape[2]).log() for name, x in responsibilities.items()}
    return Rule(guesses=guesses, blind=True)


def pooled(problem: Problem) -> Tensor:
    """The fit with every row shared equally among the components: valid parameters in the data's units."""
    has_gaps = any(getattr(factor, "has_gaps", False) for part in problem.parts for factor in part.factors)
    filled = problem.with_parts([_filled(part) for part in problem.parts]) if has_gaps else problem
    vector, rule = _within_reach(problem)[None], Rule(blind=True)
    most_turns = 4 if has_gaps else 2
    if problem.structure.gradient:
        most_turns = 12
    for turn in range(most_turns):
        expected = (problem if turn else filled).expect(problem.space.point(vector), rule)
        before, vector = vector, numerical_step(problem, closed_form(problem, vector, expected), expected)
        if turn and torch.allclose(before, vector, rtol=1e-2, atol=0):
            break
    return vector[0]


def _within_reach(problem: Problem) -> Tensor:
    """The program's initial values, moved toward the data's level and spread if their densities underflow."""
    space, vector = problem.space, problem.structure.typical
    if not problem.structure.gradient or problem.expect_at(vector).objective > ALL_BUT_IMPOSSIBLE:
        return vector
    tables = [f.value for part in problem.data for f in part.factors if f.is_observed]
    tables += [x for x in problem.structure.runner.args if isinstance(x, Tensor) and x.is_floating_point()]
    seen = [
        x for table in tables[:MOST_TABLES] if len(x := table[table.isfinite()].to(FLOAT)) > 1 and x.std() > 0
    ]
    candidates = {
        "real": [each for x in seen for each in (x.mean(), x.min() - x.std(), x.max() + x.std())],
        "positive": [
            each for x in seen for each in (x.std(), 1 / x.std(), 2 * x.abs().max(), x.abs().min() / 2)
        ],
    }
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
    """Gaps are imputed from the parameters, which at first may be nowhere near the data."""

    def with_means(factor: Factor) -> Factor:
        x = factor.value
        if not isinstance(factor, Gaussian) or x.shape[-1] == 1:
            return factor
        return dataclasses.replace(factor, value=x.where(~x.isnan(), x.nanmean(2, keepdim=True)))

    return dataclasses.replace(part, factors=[with_means(factor) for factor in part.factors])
