"""A memory-mapped array, read in blocks."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from .cutting import cut_like
from .source import Source, answer_at, concatenate

BLOCK_BYTES = 2**25
"""A memory-mapped array is read in blocks of this size, as float64. One that fills no two is read whole."""


class MappedSource(Source):
    """The blocks are loaded one at a time, as their answers are asked for."""

    is_steady = True
    """Each pass gets the same rows in the same order, so what was read of them can be kept."""

    def _run(self, function: Callable[..., Any]) -> Iterable[Any]:
        return self._calls(function)

    def per_row(self, function: Callable[..., Any]) -> Any:
        return concatenate(list(self._run(partial(answer_at, function))))


def is_large_map(data: Any) -> bool:
    return isinstance(data, np.memmap) and data.ndim > 0 and data.size * 8 >= 2 * BLOCK_BYTES


def mapped_source(leader: np.ndarray, data: Sequence[Any], weights: Any) -> MappedSource:
    """All the inputs, cut as `leader` is."""
    size = max(1, BLOCK_BYTES // (8 * leader[0].size))
    pieces = [np.asarray(leader[start : start + size]) for start in range(0, len(leader), size)]
    lengths = [len(piece) for piece in pieces]
    inputs = [pieces if x is leader else cut_like(x, lengths) for x in (*data, weights)]
    return MappedSource(list(zip(*inputs, strict=True)), lengths)
