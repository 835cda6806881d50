"""How large each component is and where it lies, from the statistics of one E-step."""

from typing import NamedTuple

import torch
from torch import Tensor

from .parts import Part
from .problem import Expected, Problem
from .tensors import ratio


class Census(NamedTuple):
    """One number for each value of a latent."""

    counts: Tensor
    levels: Tensor
    """What components are sorted by: their mean of the first observed column."""


def _of_latent(part: Part, name: str, expected: Expected) -> Census:
    latents = part.latents
    touching = [number for number in range(len(part.factors)) if name in latents.state_axes(number)]
    number = min(touching, key=lambda number: not part.factors[number].is_observed)
    entries = [e for e in expected.entries.values() if e.factor.name == part.factors[number].name]
    by_state = torch.stack(
        [torch.cat([e.counts, *e.factor.level(e.statistics, e.weights, e.counts)]) for e in entries]
    )
    axes = latents.state_axes(number)
    by_axis = by_state.sum(0).view(3, *(latents.latents[each].size for each in axes))
    own = len(axes) - axes[::-1].index(name)
    counts, top, bottom = by_axis.movedim(own, 1).reshape(3, latents.latents[name].size, -1).sum(2)
    means = ratio(top, bottom)
    # Means can tie, as at a probability of 0 or 1. The larger component then comes first.
    return Census(counts, means - 1e-5 * (means.max() - means.min() + 1e-200) * counts / counts.sum())


def take_census(problem: Problem, vector: Tensor) -> dict[str, Census]:
    expected = problem.expect(problem.space.point(vector[None]))
    return {name: _of_latent(part, name, expected) for part in problem.data for name in part.latents.latents}
