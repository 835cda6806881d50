"""How large each component is and where it lies, from the statistics of one E-step."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import Expected, Part
from ..core.tensors import ratio
from ..problem import Problem


class Components(NamedTuple):
    """One number for each value of a latent."""

    counts: Tensor
    means: Tensor
    """What components are sorted by: their mean of the first observed column."""


def _sums_of(part: Part, name: str, expected: Expected) -> Tensor:
    """[3, value]: the counts, and the two sums of the mean. They come from the first observed factor that
    depends on the latent, or else the first that does.
    """
    latents = part.latents
    touching = [number for number in range(len(part.factors)) if name in latents.state_axes(number)]
    number = next((number for number in touching if part.factors[number].is_observed), touching[0])
    entries = [x for x in expected.entries.values() if x.factor.name == part.factors[number].name]
    sums = [torch.cat([x.counts, *x.factor.first_column(x.statistics, x.weights, x.counts)]) for x in entries]
    by_state = torch.stack(sums).sum(0)  # partitions may each bring an entry
    axes = latents.state_axes(number)
    by_axis = by_state.view(3, *(latents.sites[each].size for each in axes))
    own = len(axes) - axes[::-1].index(name)  # its last axis: in a chain, the state moved to
    return by_axis.movedim(own, 1).reshape(3, latents.sites[name].size, -1).sum(2)


def _sums(vector: Tensor, problem: Problem) -> dict[str, Tensor]:
    expected = problem.expect_at(vector)
    return {name: _sums_of(part, name, expected) for part in problem.data for name in part.latents.sites}


def _components(counts: Tensor, top: Tensor, bottom: Tensor) -> Components:
    means = ratio(top, bottom)
    # Means can tie, as at a probability of 0 or 1. The larger component then comes first.
    return Components(counts, means - 1e-5 * (means.max() - means.min() + 1e-200) * counts / counts.sum())


def describe_components(problem: Problem, vector: Tensor) -> dict[str, Components]:
    """For every latent, from one pass over the rows."""
    sums = partial(_sums, vector)
    found = list(problem.each(sums)) if problem.lacks_responsibilities else [sums(problem)]
    return {name: _components(*torch.stack([each[name] for each in found]).sum(0)) for name in found[0]}
