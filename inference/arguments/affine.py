"""A mean that is affine in real parameters: `means[z]`, `intercepts[z] + X @ slopes`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..core import Argument, Point


@dataclass
class Affine(Argument):
    """Regression coefficients [state, context, 1 + design column, cell] = matrix · θ[cells] + offset."""

    cells: Tensor  # [state, context, slot]
    matrix: Tensor  # [state, context, 1 + design column, cell, slot]
    offset: Tensor

    def __call__(self, point: Point) -> Tensor:
        if self.is_identity:
            return point.cells[:, self.cells].unsqueeze(3) + self.offset
        moves = self.matrix.flatten(2, 3) @ point.cells.T[self.cells]
        return moves.movedim(3, 0).unflatten(3, self.matrix.shape[2:4]) + self.offset

    @cached_property
    def is_identity(self) -> bool:
        """Whether each mean is some parameters plus a constant."""
        *_, columns, cells, slots = self.matrix.shape
        return (
            columns == 1 and cells == slots and bool((self.matrix == torch.eye(slots).to(self.matrix)).all())
        )

    def sources(self, size: int) -> np.ndarray:
        return np.where((cells := self.cells.numpy()) < size, cells, 2 * size)

    def minus(self, other: "Affine", size: int) -> "Affine":
        if (other.cells == size).all():
            return Affine(self.cells, self.matrix, self.offset - other.offset)
        cells, matrix = torch.cat([self.cells, other.cells], -1), torch.cat([self.matrix, -other.matrix], -1)
        return Affine(cells, matrix, self.offset - other.offset)
