"""Rows as points, among which similar rows lie close whatever the units of the data."""

import math

import torch
from torch import Tensor

from ..core import Part
from ..core.tensors import FLOAT


def embed(part: Part, rows: int, averaged: bool = False) -> Tensor:
    """[row, number] for a latent with so many rows. With `averaged`, a row's positions become one."""
    found = [torch.zeros(rows, 0, dtype=FLOAT)]
    for factor in part.factors:
        if factor.is_observed and factor.value.shape[2] % rows == 0:
            x = factor.embedding().nan_to_num(math.nan, math.nan).unflatten(1, (rows, -1))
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
