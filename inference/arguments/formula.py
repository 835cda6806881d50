"""An argument that the program computes: `softplus(s)`, `volume * shape`, `a * exp(-b * t)`."""

import math
from dataclasses import dataclass

from torch import Tensor

from ..core import Argument, Point, Request


@dataclass
class Formula(Argument):
    """The same for every row, so its factor keeps its sufficient statistics and the fast passes.

    Only the small map from the parameters to the argument is numerical.
    """

    site: str
    name: str
    positions: Tensor  # [state, context]: where each context reads it

    def __call__(self, point: Point) -> Tensor:
        table = point[self.request][:, :, self.positions[0]]  # one row, which a mean has as its intercept
        table = table if self.name == "mean" else table[:, :, :, 0]
        return table.expand(-1, len(self.positions), *table.shape[2:])

    def log(self, point: Point) -> Tensor:
        """Nothing keeps a formula in its range. A start at which it is negative has no likelihood."""
        return super().log(point).where(self(point) >= 0, math.nan)

    @property
    def request(self) -> Request:
        return self.site, self.name


@dataclass
class RowFormula(Argument):
    """A mean [batch, state, position, row, cell] of its own for every row."""

    site: str

    def __call__(self, point: Point) -> Tensor:
        return point[self.request]

    @property
    def request(self) -> Request:
        return self.site, "mean"

    @property
    def needs_rows(self) -> bool:
        return True
