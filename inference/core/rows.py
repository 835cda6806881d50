"""`Rows`: data that are loaded one partition at a time. The kinds are in `data/`, and in the front."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

Answer = TypeVar("Answer")
Labels = Tensor | dict[str, Tensor] | None
"""A known value, or -1, for each row: of the only latent, or by site."""


class Partition(NamedTuple):
    """The program's arguments for the rows from `first` on, with those rows' weights and labels."""

    args: Sequence[Any]
    weights: Tensor | None = None
    labels: Labels = None
    first: int = 0


class Rows(Protocol):
    """Blocks of an array in memory, of a memory map, or of a Dask collection."""

    @property
    def lengths(self) -> list[int]:
        """How many rows each partition has."""

    def map(self, function: Callable[[Partition], Answer]) -> Iterable[Answer]:
        """Apply a function, which pickles, to every partition that has rows, in order."""


def count_rows(args: Sequence[Any]) -> int:
    """The length of the longest argument."""
    return max((len(x) for x in args if isinstance(x, Tensor) and x.dim()), default=0)


def slice_rows(args: Sequence[Any], rows: Tensor | slice, units: int) -> list[Any]:
    """The program's arguments for some of its rows, taking every tensor of that length to be by row."""
    return [x[rows] if isinstance(x, Tensor) and x.shape[:1] == (units,) else x for x in args]
