"""A family in its exponential form, log p = natural · T(row) + bias, which is what the fast passes take."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .point import Point

PRESENT, VALUE, PRODUCT, EQUALS = range(4)


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """T(x). With v = (x - centre) / scale, and 0 where x is NaN, feature f is by its `kind`:

    PRESENT  1 where x[first] is not NaN
    VALUE    v[first]
    PRODUCT  v[first] * v[second]
    EQUALS   1 where x[first] == second
    """

    centre: np.ndarray
    scale: np.ndarray
    kind: np.ndarray
    first: np.ndarray
    second: np.ndarray


class Features:
    """One factor's share of a `FeatureMap`. As it stands, it serves a factor whose statistics are ΣT."""

    needs_patterns = False
    """Whether each pattern of missing cells has natural parameters of its own."""

    def __init__(self, factor: Any, cells: Tensor, kind: Tensor, first: Tensor, second: Tensor) -> None:
        self.factor, self.columns = factor, cells.transpose(0, 1).flatten(1)
        self.centre, self.scale = torch.zeros_like(self.columns[0]), torch.ones_like(self.columns[0])
        self.kind, self.first, self.second = kind, first, second

    def natural(self, point: Point) -> tuple[Tensor, Tensor | float, Any]:
        """The natural parameters [batch, state, feature], the bias, and what `statistics` will need again."""
        table = self.factor.natural(point)
        return table.flatten(2), 0.0, table.shape[2:]

    def statistics(self, kept: Any, counts: Tensor, sums: Tensor) -> tuple[Any, Tensor | bool]:
        """The factor's own statistics, and for which starts too many digits were lost."""
        return sums.unflatten(2, kept), False
