"""How large each component is and where it lies, from one pass that keeps no array of rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from .parts import Part
from .problem import Problem
from .tensors import ratio


class Census(NamedTuple):
    """One number for each value of a latent."""

    counts: Tensor
    surest: Tensor  # the highest responsibility
    top: Tensor  # top / bottom is the mean of the first observed column
    bottom: Tensor

    def __add__(self, other: "Census") -> "Census":  # type: ignore[override]
        surest = self.surest.maximum(other.surest)
        return Census(self.counts + other.counts, surest, self.top + other.top, self.bottom + other.bottom)

    @property
    def levels(self) -> Tensor:
        """What components are sorted by. Where means tie, the larger component comes first."""
        means = ratio(self.top, self.bottom)
        return means - 1e-5 * (means.max() - means.min() + 1e-200) * self.counts / self.counts.sum()


def _of_block(part: Part, name: str, responsibilities: Tensor) -> Census:
    rows, weighted = responsibilities.shape[1], responsibilities
    if part.weights is not None:
        weighted = responsibilities * part.latents.per_row(part.weights, name)
    top = bottom = torch.zeros_like(weighted[:, 0])
    for number, factor in enumerate(part.factors):
        if (
            factor.is_observed
            and factor.value.shape[2] % rows == 0
            and name in part.latents.state_axes(number)
        ):
            top, bottom = (weighted @ x.reshape(rows, -1).sum(1) for x in factor.level())
            break
    return Census(weighted.sum(1), responsibilities.where(weighted > 0, 0).amax(1), top, bottom)


def take_census(problem: Problem, vector: Tensor) -> dict[str, Census]:
    found: dict[str, Census] = {}
    for block, posterior in problem.by_block(problem.space.point(vector[None])):
        for name, marginal in posterior.marginals.items():
            census = _of_block(block, name, marginal[0])
            found[name] = found[name] + census if name in found else census
    return {name: Census(*(x.cpu() for x in census)) for name, census in found.items()}
