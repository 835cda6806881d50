"""Dask collections. Their pieces are delayed values, and Dask runs the work."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
import numpy as np
import pandas as pd

from ...errors import DataError, ModelError
from ...models.support.formats import has_index, is_dask, positional
from ...models.support.tables import is_numbering
from ..binding import Binding
from .cutting import cut_like, joined_rows, recut
from .source import Source, answer_at


@dataclass
class DaskSource(Source):
    """Its answers for each row are lazy too."""

    frames: Sequence[Any] = ()
    """The inputs themselves, if they are frames whose rows come in another order in every run."""

    def _calls(self, function: Callable[..., Any]) -> Iterable[Any]:
        return super()._calls(dask.delayed(function, pure=False))

    def _run(self, function: Callable[..., Any]) -> Iterable[Any]:
        return dask.compute(*self._calls(function))

    def suits(self, binding: Binding, values: Any = None) -> bool:
        if not super().suits(binding, values):
            raise ModelError(
                "Only a model with independent rows can take Dask data. Call .compute() on them first."
            )
        return True

    def per_row(self, function: Callable[..., Any]) -> Any:
        import dask.array
        import dask.dataframe

        calls = list(self._calls(partial(answer_at, function)))
        like = calls[0][:1].compute()
        if self.frames:  # only the frames' own graph and index keep each result with its row
            meta = _indexed(like[:0], self.frames[0]._meta.index)
            each = partial(_with_index, function, meta)
            return dask.dataframe.map_partitions(each, *self.frames, meta=meta, align_dataframes=False)
        if isinstance(like, pd.DataFrame):
            return dask.dataframe.from_delayed(calls, like[:0], verify_meta=False)
        blocks = zip(calls, self.lengths, strict=True)
        return dask.array.concatenate(
            [dask.array.from_delayed(x, (n, *like.shape[1:]), like.dtype) for x, n in blocks]
        )


def _indexed(found: Any, index: pd.Index) -> Any:
    return (pd.Series(found) if found.ndim == 1 else pd.DataFrame(found)).set_axis(index)


def _with_index(function: Callable[..., Any], empty: Any, *tables: Any) -> Any:
    return _indexed(function(*tables), tables[0].index) if len(tables[0]) else empty


def _is_shuffled(data: Any) -> bool:
    """Whether these rows come from a shuffle on disk or between workers, which keeps no order."""
    if not is_dask(data):
        return False
    names = {key[0] if isinstance(key, tuple) else key for key in data.__dask_graph__()}
    return any(re.match("diskshuffle|shuffle-barrier", str(name)) for name in names)


def _pieces(data: Any) -> tuple[list[Any], list[int]]:
    """A Dask collection's partitions, and their lengths."""
    is_array = hasattr(data, "map_blocks")
    if is_array and data.ndim > 1:
        data = data.rechunk(dict.fromkeys(range(1, data.ndim), -1))
    # Optimised one by one, two columns of a frame would each get a shuffle of their own.
    pieces = data.to_delayed(optimize_graph=not _is_shuffled(data))
    pieces = list(pieces.flatten() if is_array else pieces)
    if is_array and not np.isnan(data.shape[0]):
        return pieces, list(data.chunks[0])
    return pieces, list(dask.compute(*map(dask.delayed(len), pieces)))


def _restarts(pieces: list[Any]) -> bool:
    """Whether each partition numbers its rows from 0, as from files, so that the index pairs nothing."""
    return (
        len(pieces) > 1
        and dask.delayed(lambda x: has_index(x) and is_numbering(x.index))(pieces[1]).compute()
    )


def _by_position(start: int, length: int, *pieces: Any) -> Any:
    rows = joined_rows(start, length, *pieces)
    return positional(rows) if has_index(rows) else rows


def _cut_like(data: Any, lengths: list[int], by_position: bool) -> list[Any]:
    """An input in pieces of these lengths, however it is partitioned itself."""
    if not is_dask(data):
        return cut_like(data, lengths, _by_position if by_position else joined_rows)
    pieces, own = _pieces(data)
    join = _by_position if by_position and own != lengths else joined_rows
    return recut(pieces, own, lengths, dask.delayed(join))


def dask_source(leader: Any, data: Sequence[Any], weights: Any) -> DaskSource:
    """All the inputs, cut as `leader` is."""
    tables = [x for x in (*data, weights) if is_dask(x) or np.ndim(x)]
    is_shuffled = any(map(_is_shuffled, tables))
    are_frames = all(is_dask(x) and hasattr(x, "map_partitions") for x in tables)
    if is_shuffled and len(tables) > 1 and not are_frames:
        raise DataError(
            "A shuffled Dask frame gives its rows in another order each time, so they cannot be paired with "
            "an array's. Pass every input as columns of that frame, or call .persist() on it first."
        )
    pieces, lengths = _pieces(leader)
    pieces = [piece for piece, length in zip(pieces, lengths, strict=True) if length]
    lengths = [length for length in lengths if length]
    if not lengths:
        raise DataError("The data have no rows. Pass some.")
    by_position = len(tables) > 1 and _restarts(pieces)
    inputs = [pieces if x is leader else _cut_like(x, lengths, by_position) for x in (*data, weights)]
    frames = data if is_shuffled and are_frames else ()
    return DaskSource(list(zip(*inputs, strict=True)), lengths, frames=frames)
