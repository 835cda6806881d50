"""Guesses at the latents, drawn from the data and independent of its units. One M-step makes each a start."""

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core import Part, Potentials, Rule
from ..core.tensors import FLOAT, normal, uniform
from ..data.embedding import Standardiser, embed
from ..problem import Problem
from .k_means import lloyd, mended

MOST_FEATURES, MOST_SORTED_ROWS = 256, 6000
FEW_STARTS = 12
"""Where there are no more than so many, half of them are made with care, by k-means."""
K_MEANS_TRIALS, FEW_CLUSTERS, CLUSTERED_ROWS, CLUSTERED_ROWS_EACH = 4, 4, 2000, 100
SMOOTHING_STEPS = 9
TRACE, FAINT_TRACE = 0.03, 1e-20
"""How many rows' worth of all the data a guess leaves in every component."""


def _bimodality(x: Tensor) -> Tensor:
    """For each column, its variance over what is left of that after the best cut in two: 2.75 if normal."""
    x = x[:: 1 + len(x) // MOST_SORTED_ROWS]
    x = torch.from_numpy(np.sort((x - x.mean(0)).numpy(), 0))
    below = torch.arange(1, len(x) + 1, dtype=FLOAT)[:, None]
    between = (x.cumsum(0).square() * len(x) / (below * (len(x) - below).clamp(min=1))).amax(0)
    return 1 / (1 - between / x.square().sum(0).clamp(min=1e-300)).clamp(min=0.05)


def _covariates(args: Sequence[Any], observed: Tensor) -> Tensor:
    """A generic factor does not say what it depends on, so take the program's every other column."""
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
        self.size, rows, _ = part.latents.sites[name]
        self.weights = torch.ones(rows, dtype=FLOAT)
        if part.weights is not None:
            self.weights = part.latents.per_row(part.weights, name).clamp(min=1e-12)
        x = self._scaled(embed(part, rows))
        values, axes = torch.linalg.eigh((x.T * self.weights) @ x / self.weights.sum())
        whitened = x @ (axes * values.rsqrt())[:, values > 1e-10]
        self.views = [x, whitened]
        bimodality = _bimodality(x)
        if x.shape[1] > 3 and bimodality.max() > 1.5 * bimodality.median():
            self.views.append(x * (bimodality / bimodality.max()) ** 2)  # a few telling columns among noise
        if any(f.is_observed and f.value.shape[1] > 1 and f.cost > 3 for f in part.factors):
            self.views.append(self._scaled(embed(part, rows, averaged=True)))
        regressions = [f for f in part.factors if f.is_regression and f.value.shape[1:3] == (1, rows)]
        self.regressions = [self._scaled(factor.embedding()[0]) for factor in regressions]
        if part.needs_rows and x.shape[1] == 1 and not self.regressions:
            covariates = _covariates(args, x)
            self.regressions = [torch.cat([x, covariates], 1)] if covariates.shape[1] else []
        if part.latents.is_sequence:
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
        return (-2 * x[seeds] @ x.T).add_(lengths).add_(lengths[seeds, None]).clamp_(min=0)

    def draw(self, weights: Tensor, count: int = 1, distinct: bool = False) -> Tensor:
        """So many random places along the last axis, by weight. If asked, distinct where they can be."""
        if distinct:
            return torch.multinomial(
                weights + 1e-300, count, weights.shape[-1] < count, generator=self.random
            )
        ends = (weights + 1e-300).cumsum(-1)
        chosen = torch.searchsorted(ends, uniform(self.random, *ends.shape[:-1], count) * ends[..., -1:])
        return chosen.clamp_(max=ends.shape[-1] - 1)

    def _seeds(self, view: int, count: int, spread_out: bool) -> Tensor:
        """[start, value]: random rows."""
        weights = self.weights.sqrt().expand(count, -1)
        seeds = self.draw(weights, self.size, distinct=not spread_out)
        if spread_out:  # k-means++
            nearest, each = self.distances(view, seeds[:, 0]), torch.arange(count)
            for k in range(1, self.size):  # of a few candidates, the one that brings the rows nearest
                candidates = self.draw(weights * nearest, 1 + int(math.log(self.size)))
                trials = self.distances(view, candidates).clamp_(max=nearest[:, None])
                best = (trials @ weights[0]).argmin(1)
                seeds[:, k], nearest = candidates[each, best], trials[each, best]
        return seeds

    @cached_property
    def _thinned(self) -> tuple["Neighbourhoods", Tensor]:
        """Enough rows to place the centres, and their numbers. A stride could miss groups that take turns."""
        some, rows = copy.copy(self), torch.arange(len(self.weights))
        if len(rows) > (most := max(CLUSTERED_ROWS, CLUSTERED_ROWS_EACH * self.size)):
            rows = torch.randperm(len(rows), generator=self.random)[:most]
        some.views, some.weights = [x[rows] for x in self.views], self.weights[rows]
        return some, rows

    def k_means(self, count: int, trials: int = K_MEANS_TRIALS) -> Tensor:
        """Squared distances [start, value, row] from centres.

        Among few clusters each start has the best of so many trials, and among many it mends a single one.
        """
        some, _ = self._thinned
        x, weights = some.views[0], some.weights
        if self.size > FEW_CLUSTERS:
            seeds = x[some._seeds(0, count, spread_out=True)].numpy()
            centres = np.stack([mended(x, weights, each, self.random) for each in seeds])
        else:
            found = lloyd(x, weights, x[some._seeds(0, count * trials, spread_out=True)].numpy())
            centres = found.centres[found.cost.reshape(count, trials).argmin(1) + trials * np.arange(count)]
        return torch.cdist(torch.from_numpy(centres), self.views[0]).square_()

    def _around(self, view: int, distances: Tensor, is_sharp: bool = False) -> Tensor:
        count = len(distances)
        width = distances.amin(1).mean(1).clamp(min=1e-14) / self.views[view].shape[1] ** 0.5
        softness = (
            2 * width * 10 ** (1.3 * uniform(self.random, count) * (not is_sharp) - 1)
        )  # 0.2 to 4 widths
        if len(self.weights) < 2 * self.size:
            distances = distances + uniform(self.random, *distances.shape) * softness[:, None, None]
        return distances.div_(-softness[:, None, None]).softmax(1)

    def _along_lines(self, count: int) -> Tensor:
        """A regression's components are lines, so each is seeded with a line through a few random rows."""
        table = self.regressions[0]
        y, design = table[:, :1], torch.nn.functional.pad(table[:, 1:], (1, 0), value=1.0)
        seeds = self.draw(
            self.weights.sqrt().expand(count * self.size, -1), design.shape[1] + 1, distinct=True
        )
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
        is_few = count <= FEW_STARTS
        if self.regressions and count > 1:
            found.append(self._along_lines(count // 2))
            count -= count // 2
        if is_few:
            found.append(self._around(0, self.k_means(-(-count // 2)), is_sharp=True))
            count //= 2
        some, rows = self._thinned if is_few else (self, torch.arange(len(self.weights)))
        kinds = [(view, spread_out) for spread_out in (True, False) for view in range(len(self.views))]
        for turn, (view, spread_out) in enumerate(kinds[:count]):
            share = len(range(turn, count, len(kinds)))  # the starts are dealt out among the kinds
            found.append(self._around(view, self.distances(view, rows[some._seeds(view, share, spread_out)])))
        return torch.cat(found)


def neighbourhoods(problem: Problem, random: torch.Generator) -> dict[str, Neighbourhoods]:
    """For every latent of the problem."""
    args = problem.structure.runner.args
    return {n: Neighbourhoods(part, n, args, random) for part in problem.parts for n in part.latents.sites}


def blindly(problem: Problem, responsibilities: Potentials, runs: Tensor) -> Rule:
    """Every row keeps a trace in every component, so that no start begins on a boundary.

    A trace of a distant row swamps a variance, so with continuous data every other start has next to none.
    """
    is_faint = (runs % 2 == 1) & any(factor.is_continuous for factor in problem.factors)
    trace = torch.full((len(runs), 1, 1), TRACE, dtype=FLOAT)
    trace[is_faint] = FAINT_TRACE
    guesses = {name: x[runs].add_(trace / x.shape[2]) for name, x in responsibilities.items()}
    for x in guesses.values():
        np.log(x.numpy(), out=x.numpy())  # five times quicker than torch's
    return Rule(guesses=guesses, blind=True)
