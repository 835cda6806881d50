"""Cut an input into the same partitions as another."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from ...errors import DataError
from ...models.support.formats import PANDAS, plain
from .source import by_row, concatenate, take_rows


def joined_rows(start: int, length: int, *pieces: Any) -> Any:
    """So many rows from `start` on, of pieces that follow each other."""
    return take_rows(concatenate(pieces) if len(pieces) > 1 else pieces[0], slice(start, start + length))


def recut(
    pieces: list[Any], own: list[int], lengths: list[int], join: Callable[..., Any] = joined_rows
) -> list[Any]:
    """Pieces of the lengths `own`, in pieces of these `lengths`."""
    if sum(own) != sum(lengths):
        raise DataError(
            f"One input has {sum(lengths):,} rows and another {sum(own):,}. Give them the same rows."
        )
    edges, cut = np.cumsum([0, *own]), []
    for length, end in zip(lengths, accumulate(lengths), strict=True):
        start = end - length
        first, last = np.searchsorted(edges, start, "right") - 1, np.searchsorted(edges, end)
        cut.append(join(int(start - edges[first]), length, *pieces[first:last]))
    return cut


def cut_like(data: Any, lengths: list[int], join: Callable[..., Any] = joined_rows) -> list[Any]:
    """An input that is not partitioned itself, in pieces of these lengths."""
    data = np.asarray(data) if isinstance(data, list | tuple) else plain(data)
    if not by_row(data):
        return [data] * len(lengths)
    if isinstance(data, np.ndarray | PANDAS) and not isinstance(data, np.memmap):
        data = data.copy()  # the fit reads its pieces again, when the caller's may have changed
    return recut([data], [len(data)], lengths, join)
