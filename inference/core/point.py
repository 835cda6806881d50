"""The parameters, as an E-step needs to know them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from .tensors import map_tensors, padded

Request = tuple[str, str | None]
"""What only the program can compute: a factor's name, with one of its arguments or None for its density."""


class Uncertainty(NamedTuple):
    """The spread of a variational posterior about its centre."""

    log_gap: Tensor
    """[batch, 2, cell + 1]: E log θ - log θ, then the same of 1 - θ. A matrix has its determinant's."""
    roots: Tensor
    """[batch, cell + 1, direction]: each mean's row of R, where its group's covariance is R Rᵀ."""


@dataclass(frozen=True)
class Point:
    """A batch of parameter vectors, laid out by `Space`."""

    value: Tensor  # [batch, cell]
    uncertainty: Uncertainty | None = None
    computed: dict[Request, Tensor] | None = None  # filled in by `Problem.computed_at`
    beliefs: Tensor | None = None  # where the E-step is an ascent: the q to set out from, or that it reached
    is_drawn: bool = False  # whether statistics are those of one draw of whatever a factor integrates out

    def __len__(self) -> int:
        return self.value.shape[0]

    def __getitem__(self, request: Request) -> Tensor:
        assert self.computed is not None
        return self.computed[request]

    @cached_property
    def cells(self) -> Tensor:
        """With a 0 after the last cell. A table entry that no parameter feeds points there."""
        return padded(self.value)

    def take(self, starts: Tensor | slice) -> "Point":
        return map_tensors(lambda x: x[starts], self)
