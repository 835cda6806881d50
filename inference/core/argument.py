"""`Argument`: how a distribution's argument follows from the parameters. The kinds are in `arguments/`."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ...distributions import safe_log
from .point import Point, Request


@dataclass
class Argument:
    """Its tensors are [state, position, row, ...] as it is recognised, and [state, context, ...] in a factor.

    A context is a set of cells that share their parameters: usually a position, but in `confusion[rater, z]`
    a rater.
    """

    def __call__(self, point: Point) -> Tensor:
        """[batch, state, context, ...]."""
        raise NotImplementedError

    def log(self, point: Point) -> Tensor:
        """Its logarithm; under variational Bayes, the expectation of that."""
        return safe_log(self(point))

    @property
    def request(self) -> Request | None:
        """What the program must compute for it. Without one, its parameters have a closed-form update."""
        return None

    @property
    def needs_rows(self) -> bool:
        """Whether it has a value for each row, so that no statistics can stand in for the rows."""
        return False

    def sources(self, size: int) -> np.ndarray | None:
        """[state, ...]: the cell behind each entry; `size` more for one minus a cell; 2 `size` for none."""
        return None
