"""A small weighted sample of a large problem, to search on. Unusual rows are over-represented, not lost."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ..core import Part
from ..core.tensors import FLOAT, map_tensors
from ..problem import Problem
from .embedding import Standardiser, embed
from .independence import rerun_on

FEWEST_ROWS = 2500
CELLS = 32
"""The clusters by whose crowding a row is judged to be unusual."""
WINDOW = 100
"""The steps in each window of a sampled chain."""
FEWEST_WINDOWS = 30
FEWEST_GROUPS = 300
BLOCK_ROWS = 2**16


def sample_size(part: Part) -> int:
    """Enough rows for each component to have a dozen for every column, within bounds."""
    columns = sum(factor.cost for factor in part.factors if factor.is_observed and factor.contexts is None)
    fewest = FEWEST_ROWS // 3 if part.needs_rows else FEWEST_ROWS
    return max(fewest, part.states * min(1000, max(150, 12 * columns)))


def _describer(part: Part, rows: int, args: Sequence[Any]) -> Callable[[slice | Tensor], Tensor]:
    """From some of so many rows or groups to their embedding."""
    if rows != part.rows:
        return embed(part, rows).__getitem__
    # A generic factor does not say what it depends on, so take every column that the program is given.
    given = [x for x in args if part.needs_rows and isinstance(x, Tensor) and x.shape[:1] == (rows,)]
    counter = torch.zeros(1).expand(rows)

    def describe(index: slice | Tensor) -> Tensor:
        count = len(counter[index])
        taken = dataclasses.replace(part, factors=[factor.take(index) for factor in part.factors])
        return torch.cat([embed(taken, count), *(x[index].reshape(count, -1) for x in given)], 1)

    return describe


def _cells(
    describe: Callable[..., Tensor], weights: Tensor, random: torch.Generator
) -> tuple[Tensor, Tensor]:
    """A coarse clustering by k-means++ seeds: each row's cell, and its squared distance from the seed."""
    rows = len(weights)
    chosen = torch.randint(rows, (FEWEST_ROWS,), generator=random)
    scaled = Standardiser(describe(chosen), weights[chosen])
    flat = scaled.spread.isinf().nonzero()[:, 0]

    def standardise(x: Tensor) -> Tensor:
        """In a column that seemed constant, any other value lies as far out as one seen once would."""
        z, level = scaled(x), scaled.mean[flat]
        z[:, flat] = ((x[:, flat] - level).abs() > 1e-12 * level.abs()).to(FLOAT) * FEWEST_ROWS**0.5
        return z

    x = standardise(describe(chosen))
    seeds, nearest = [x[0]], (x - x[0]).square().sum(1)
    for _ in range(CELLS - 1):
        seeds.append(x[torch.multinomial(nearest + 1e-300, 1, generator=random)[0]])
        nearest = (x - seeds[-1]).square().sum(1).minimum(nearest)
    centres = torch.stack(seeds).float()
    cells, distances = torch.empty(rows, dtype=torch.uint8), torch.empty(rows, dtype=torch.float32)
    size = max(256, 2**20 // (CELLS + x.shape[1]))
    for block in (slice(start, start + size) for start in range(0, rows, size)):
        x = standardise(describe(block)).float().clamp_(-1e9, 1e9)
        closest, cells[block] = torch.addmm(centres.square().sum(1), x, centres.T, alpha=-2).min(1)
        distances[block] = closest + x.square().sum(1)
    return cells, distances.clamp_(min=1e-9)


def _importance(
    part: Part, weights: Tensor | None, rows: int, args: Sequence[Any], random: torch.Generator
) -> Tensor:
    """Each row's or group's share: larger in a thinly populated cell, far from all, or with a label."""
    weights = torch.ones(1).float().expand(rows) if weights is None else (weights / weights.max()).float()
    labels = part.labels.values() if rows == part.rows else ()
    cells, distances = _cells(_describer(part, rows, args), weights, random)
    distances.div_(distances.max())
    blocks = [slice(start, start + BLOCK_ROWS) for start in range(0, rows, BLOCK_ROWS)]
    crowds = reduce(torch.add, (cells[block].bincount(weights[block], CELLS) for block in blocks))
    rarity = crowds.clamp(min=1e-30).reciprocal().float()

    def leanings(block: slice) -> Tensor:
        """[leaning, row]. Two go by weight alone; and labels may be all that tells components apart."""
        far, allowed = distances[block], [x[0, :, block] == 0 for x in labels]
        each = [*torch.ones(2, len(far), dtype=far.dtype), rarity[cells[block].int()], far, far**3]
        return torch.cat([torch.stack(each), *(x & ~x.all(0) for x in allowed)]) * weights[block]

    totals = reduce(torch.add, (leanings(block).sum(1) for block in blocks))
    scales = totals.reciprocal().where(totals > 1e-30, 0) / (totals > 1e-30).sum()
    for block in blocks:  # in place, since this is as long as the data
        distances[block] = scales @ leanings(block)
    return distances


def _choose(shares: Tensor, count: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Rows, each taken by its own chance, and the inverse chances that keep their sums unbiased."""
    chances = shares.mul_(count).clamp_(max=1)
    chosen = (torch.rand(len(shares), dtype=shares.dtype, generator=random) < chances).nonzero()[:, 0]
    return chosen, 1 / chances[chosen].to(FLOAT)


def choose_units(
    part: Part, count: int, args: Sequence[Any], random: torch.Generator
) -> tuple[Tensor, Tensor]:
    """About so many of a part's units, with weights that make them stand for all."""
    rows, weights = _choose(_importance(part, part.weights, part.latents.units, args, random), count, random)
    return rows, weights if part.weights is None else weights * part.weights[rows]


def _windows(part: Part, random: torch.Generator) -> Part | None:
    """Some windows of the sequences, each treated as a sequence of its own."""
    if part.needs_rows or (cut := part.latents.windows(WINDOW)) is None:
        return None
    part = part.rearranged(*cut, slice(None))
    by_step, windows = map_tensors(part.latents.per_row, part.weights), part.latents.units
    importance = _importance(part, by_step, part.rows, (), random)
    shares = part.latents.per_row(torch.arange(windows)).bincount(importance)
    chosen, weights = _choose(shares, max(FEWEST_WINDOWS, sample_size(part) * windows // part.rows), random)
    return part.take(chosen, weights if part.weights is None else weights * part.weights[chosen])


def subsample(problem: Problem, random: torch.Generator) -> Problem:
    """The problem itself, if it is small or cannot be cut."""
    parts, args = [], problem.structure.runner.args
    for part in problem.parts:
        if part.role != "data" or part.rows <= 2 * sample_size(part):
            parts.append(part)
        elif part.splits:
            parts.append(part.take(*choose_units(part, sample_size(part), args, random)))
        elif windows := _windows(part, random):
            parts.append(windows)
        else:
            count = max(FEWEST_GROUPS, sample_size(part) * part.latents.units // part.rows)
            is_long = part.latents.units > 2 * count
            return (is_long and rerun_on(problem, *choose_units(part, count, args, random))) or problem
    if all(new is old for new, old in zip(parts, problem.parts, strict=True)):
        return problem
    return dataclasses.replace(problem.with_parts(parts), compiled=any(map(problem.compiles, problem.parts)))
