"""A small weighted sample of a large problem, to search on. Unusual rows are over-represented, not lost."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..latents.chain import Chain
from ..latents.mixture import Latent
from ..parts import Part
from ..problem import Problem
from ..reading.probes import FAILURES
from ..tensors import FLOAT, uniform
from .guesses import features, standardise
from .units import jitter

FEWEST_ROWS = 2500
LANDMARKS = 48
WINDOW = 100


def sample_size(part: Part) -> int:
    per_state = sum(factor.cost for factor in part.factors if factor.is_observed and factor.contexts is None)
    return max(FEWEST_ROWS // (3 if part.is_live else 1), part.states * min(1000, max(150, 12 * per_state)))


def _importance(part: Part, random: torch.Generator) -> Tensor:
    """A share for each row: larger in a thinly populated cell of a coarse clustering, or far from all cells."""
    rows = part.rows
    weights = (
        torch.ones(rows, dtype=FLOAT)
        if part.weights is None
        else part.latents.per_row(part.weights, _name(part))
    )

    def features_of(index: slice | Tensor, count: int) -> Tensor:
        return features(dataclasses.replace(part, factors=[f.take(index) for f in part.factors]), count)

    chosen = torch.randint(rows, (FEWEST_ROWS,), generator=random)
    like = features_of(chosen, len(chosen))
    x = standardise(like, like, weights[chosen])
    landmarks, nearest = [], torch.ones(len(x), dtype=FLOAT)
    for turn in range(LANDMARKS):
        landmarks.append(x[torch.multinomial(nearest + 1e-300, 1, generator=random)[0]])
        nearest = (x - landmarks[-1]).square().sum(1).minimum(nearest if turn else nearest * torch.inf)
    centres, distances, cells = (
        torch.stack(landmarks),
        torch.empty_like(weights),
        torch.empty(rows, dtype=torch.long),
    )
    size = max(256, 2**19 // (LANDMARKS + x.shape[1]))
    for start in range(0, rows, size):
        block = slice(start, start + size)
        x = standardise(features_of(block, len(weights[block])), like, weights[chosen])
        closest, cells[block] = torch.addmm(centres.square().sum(1), x, centres.T, alpha=-2).min(1)
        distances[block] = (closest + x.square().sum(1)).clamp(min=1e-9)
    crowds = torch.zeros(LANDMARKS, dtype=FLOAT).index_add_(0, cells, weights)
    shares = [
        weights,
        weights,
        weights / crowds[cells].clamp(min=1e-300),
        weights * distances,
        weights * distances**3,
    ]
    return sum((share / share.sum() for share in shares[1:]), shares[0] / shares[0].sum()) / len(shares)


def _name(part: Part) -> str:
    return next(iter(part.latents.latents))


def _choose(shares: Tensor, count: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Rows, each taken by its own chance, and the inverse chances that keep their sums unbiased."""
    chances = (count * shares).clamp(max=1)
    chosen = (uniform(random, len(shares)) < chances).nonzero()[:, 0]
    return chosen, 1 / chances[chosen]


def _rows(part: Part, random: torch.Generator) -> tuple[Tensor, Tensor]:
    shares = (
        _importance(part, random)
        if part.latents.latents
        else torch.full((part.rows,), 1 / part.rows, dtype=FLOAT)
    )
    rows, weights = _choose(shares, sample_size(part), random)
    return rows, weights if part.weights is None else weights * part.weights[rows]


def _windows(part: Part, chain: Chain, random: torch.Generator) -> Part:
    """Stretches of the sequences, each treated as a sequence of its own."""
    offsets = torch.arange(part.rows) - chain.firsts.repeat_interleave(chain.lengths)
    window = (offsets % WINDOW == 0).cumsum(0) - 1
    shares = torch.zeros(int(window[-1]) + 1, dtype=FLOAT).index_add_(0, window, _importance(part, random))
    lengths = window.bincount()
    chosen, weights = _choose(shares, max(30, sample_size(part) * len(shares) // part.rows), random)
    rows, firsts = torch.isin(window, chosen).nonzero()[:, 0], (lengths.cumsum(0) - lengths)[chosen]
    sequence = torch.searchsorted(chain.firsts, firsts, right=True) - 1
    weights = weights if part.weights is None else weights * part.weights[sequence]
    latents = Chain({chain.name: Latent(part.states, len(rows))}, len(chosen), lengths[chosen])
    factors = [part.factors[0].take(sequence), *(factor.take(rows) for factor in part.factors[1:])]
    return Part(part.role, latents, factors, weights, {name: x[..., rows] for name, x in part.labels.items()})


def slice_rows(args: Sequence[Any], rows: Tensor | slice, units: int) -> list[Any]:
    """The program's arguments for some of its rows, taking every tensor of that length to be by row."""
    return [x[rows] if isinstance(x, Tensor) and x.shape[:1] == (units,) else x for x in args]


def rerun_on(problem: Problem, rows: Tensor, weights: Tensor | None) -> Problem | None:
    """The problem on some of its units, by running the program on those alone; None if rows depend on others."""
    structure, (part, *others) = problem.structure, problem.data
    space, units = structure.space, part.latents.units
    if others or any(latent.rows != units for latent in part.latents.latents.values()):
        return None
    try:
        smaller = structure.reading.on(slice_rows(structure.runner.args, rows, units))
    except (*FAILURES, IndexError):
        return None
    subset = Problem(smaller, [dataclasses.replace(each) for each in smaller.parts], problem.device)
    if [each.latents.units for each in subset.data] != [len(rows)]:
        return None
    subset.data[0].weights, subset.data[0].labels = (
        weights,
        {name: x[..., rows] for name, x in part.labels.items()},
    )
    point = space.point(jitter(problem, structure.typical)[None])
    agrees = torch.allclose(subset.answers(point).log_marginal, problem.answers(point).log_marginal[:, rows])
    return subset if agrees else None


def subsample(problem: Problem, random: torch.Generator) -> Problem:
    """The problem itself, if it is small or cannot be cut."""
    parts = []
    for part in problem.parts:
        if part.role != "data" or part.rows <= 2 * sample_size(part):
            parts.append(part)
        elif part.splits:
            parts.append(part.take(*_rows(part, random)))
        elif isinstance(part.latents, Chain) and not part.is_live:
            parts.append(_windows(part, part.latents, random))
        else:
            return (part.rows == part.latents.units and rerun_on(problem, *_rows(part, random))) or problem
    if all(new is old for new, old in zip(parts, problem.parts, strict=True)):
        return problem
    return dataclasses.replace(problem.with_parts(parts), compiled=any(map(problem.compiles, problem.parts)))
