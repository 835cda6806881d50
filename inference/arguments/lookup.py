"""An argument whose every entry is one parameter cell, or a constant: `rates[z]`, `1 - p`, `4 * variance`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..core import Argument, Point


@dataclass
class Lookup(Argument):
    """multiplier · θ[cells] + constant. A constant has the multiplier 0, and one minus a cell has -1."""

    cells: Tensor
    multiplier: Tensor
    constant: Tensor

    def __call__(self, point: Point) -> Tensor:
        return torch.addcmul(self.constant, self.multiplier, point.cells[:, self.cells])

    def log(self, point: Point) -> Tensor:
        logs, spread = super().log(point), point.uncertainty
        return logs if spread is None else logs + spread.log_gap[:, self._is_complement.long(), self.cells]

    def sources(self, size: int) -> np.ndarray:
        cells = self.cells.numpy()
        return np.where(cells < size, cells + size * self._is_complement.numpy(), 2 * size)

    @cached_property
    def _is_complement(self) -> Tensor:
        return self.multiplier < 0

    @cached_property
    def _complements(self) -> Tensor | None:
        return self._is_complement.flatten() if self._is_complement.any() else None

    def add(self, statistic: Tensor, sums: Tensor, which: int = 0) -> None:
        """Add a statistic [batch, state, context, ...] to the first or second sum of the cells behind it."""
        places, second = self.cells.flatten(), which or self._complements
        if second is not None:
            places = places + sums.shape[2] * second
        sums.flatten(1).index_add_(1, places, statistic.expand(-1, *self.cells.shape).flatten(1))


@dataclass
class Product(Lookup):
    """Probabilities that are each a product of lookups along a last axis, as in stick-breaking."""

    def __call__(self, point: Point) -> Tensor:
        return super().__call__(point).prod(-1)

    def log(self, point: Point) -> Tensor:
        return Lookup(self.cells, self.multiplier, self.constant).log(point).sum(-1)

    def add(self, statistic: Tensor, sums: Tensor, which: int = 0) -> None:
        super().add(statistic[..., None], sums, which)
