"""Any other distribution. The program gives its density, and its parameters take the numerical M-step."""

import math
from dataclasses import dataclass

from torch import Tensor

from ..core import Degeneracy, Factor, Point, Request, Yardstick
from ..core.tensors import one_hot, ratio
from .gaussian.degeneracy import ROWS_PER_DIMENSION, THIN

NATS_PER_COLUMN = 2
"""Each further column spreads the log densities of sound rows by up to about so much."""


@dataclass
class Generic(Factor):
    """It has no sufficient statistics. If no free parameter feeds it, `log_base` is its whole density."""

    is_constant: bool
    has_density: bool
    n_categories: int

    def log_density(self, point: Point) -> Tensor:
        return self.log_base.expand(len(point), -1, -1) if self.is_constant else point[self.name, None]

    def statistics(self, point: Point, weights: Tensor) -> None:
        return None

    @property
    def requests(self) -> list[Request]:
        return [] if self.is_constant else [(self.name, None)]

    @property
    def needs_rows(self) -> bool:
        return not self.is_constant

    @property
    def is_continuous(self) -> bool:
        return self.has_density

    def embedding(self) -> Tensor:
        return one_hot(super().embedding(), self.n_categories) if self.n_categories else super().embedding()

    def degeneracy(
        self, point: Point, statistics: None, weights: Tensor | None, yardstick: Yardstick
    ) -> Degeneracy | None:
        """With no variance to look at, judge a component by the height of its peak and the rows under it."""
        if weights is None or not self.has_density:
            return None
        weights, columns = weights / yardstick.unit_weight, self.cost
        logs, share = self.log_density(point).expand(weights.shape), ratio(weights, weights.sum(1, True))
        own = logs.where(share > 0.5, -math.inf)
        peak, summit = own.max(2, keepdim=True)
        height = peak[..., 0] - (logs.where(share > 0, 0) * share).sum(1).nanmedian(1, True).values
        near = own > peak - 3 - columns
        rows = self.embedding().transpose(0, 1).flatten(1).nan_to_num()
        others = (near & (rows.sum(1) != rows.sum(1)[summit])).sum(2)
        # A pole, as in a gamma density of shape below 1, is as high as a spike but belongs to many rows.
        few = weights.sum(2) < ROWS_PER_DIMENSION * (columns + 1)
        is_on_ties = (weights * near).sum(2) > 2.5
        # A true spike has no top, so an ascent on it never settles.
        excess = height - NATS_PER_COLUMN * (columns - 1)
        is_spike = (few | is_on_ties) & (others < columns) & (excess > 4 + 4 * yardstick.converged[:, None])
        # The two heights are those of a thin normal component, and of one with a millionth the spread.
        is_thin = few & (height > 1 + columns / 2 - math.log(THIN) / 2)
        # If every component collapses alike, none stands out; but it then pins the data to many digits.
        sizes = rows.abs().amax(0)
        digits = (peak[..., 0] + sizes.where(sizes > 0, 1).log().sum()) / columns / math.log(10)
        is_lost = ((few | is_on_ties) & (digits > 12)) | (is_on_ties & (others == 0) & (digits > 5))
        return Degeneracy(is_thin, collapsed=is_spike | is_lost | (few & (height > 14 * columns)))
