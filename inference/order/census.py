"""How large each component is and where it lies, from the statistics of one E-step."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..parts import Part
from ..problem import Expected, Problem
from ..tensors import ratio


class Census(NamedTuple):
    """One number for each value of a latent."""

    counts: Tensor
    levels: Tensor
    """What components are sorted by: their mean of the first observed column."""


def _sums_of(part: Part, name: str, expected: Expected) -> Tensor:
    """[3, value]: the counts, and the two sums of the level. They come from the first observed factor that
    depends on the latent, or else the first that does.
    """
    latents = part.latents
    touching = [number for number in range(len(part.factors)) if name in latents.state_axes(number)]
    number = next((number for number in touching if part.factors[number].is_observed), touching[0])
    by_state = torch.stack(
        [
            torch.cat([counts, *factor.level(statistics, weights, counts)])
            for factor, statistics, counts, weights in expected.entries.values()
            if factor.name == part.factors[number].name  # partitions may each bring an entry
        ]
    ).sum(0)
    axes = latents.state_axes(number)
    by_axis = by_state.view(3, *(latents.latents[each].size for each in axes))
    own = len(axes) - axes[::-1].index(name)  # its last axis: in a chain, the state moved to
    return by_axis.movedim(own, 1).reshape(3, latents.latents[name].size, -1).sum(2)


def _sums(vector: Tensor, problem: Problem) -> dict[str, Tensor]:
    expected = problem.expect_at(vector)
    return {name: _sums_of(part, name, expected) for part in problem.data for name in part.latents.latents}


def _census(counts: Tensor, top: Tensor, bottom: Tensor) -> Census:
    means = ratio(top, bottom)
    # Means can tie, as at a probability of 0 or 1. The larger component then comes first.
    return Census(counts, means - 1e-5 * (means.max() - means.min() + 1e-200) * counts / counts.sum())


def take_census(problem: Problem, vector: Tensor) -> dict[str, Census]:
    """The census of every latent, for one pass over the rows."""
    sums = partial(_sums, vector)
    found = list(problem.each(sums)) if problem.lacks_responsibilities else [sums(problem)]
    return {name: _census(*torch.stack([each[name] for each in found]).sum(0)) for name in found[0]}
