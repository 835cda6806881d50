"""Memory-mapped arrays and Dask collections, as partitions that are loaded one at a time."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from ..errors import DataError, ModelError
from ..inference.core.rows import Partition
from ..inference.data.independence import has_independent_rows
from ..models.support.formats import PANDAS, has_index, is_dask, is_table, plain, positional
from ..models.support.spread import stride_for
from ..models.support.tables import MOST_CATEGORIES, is_numbering

if TYPE_CHECKING:
    from . import Binding

BLOCK_BYTES = 2**25
"""A memory-mapped array is read in blocks of this size, as float64. One that fills no two is read whole."""
NO_WEIGHT = "Every sample_weight is 0, so there are no rows to fit. Give some rows a weight."
HEAD_ROWS = 200
"""On so many rows, a model is tested for treating them independently."""


class Sample(NamedTuple):
    """Some rows of every input, with their weights and their numbers."""

    data: list[Any]
    weights: np.ndarray
    numbers: np.ndarray


@contextmanager
def renumbered(number: Callable[[int], Any]) -> Iterator[None]:
    """Let an error about some of the rows name its row as the whole data would."""
    try:
        yield
    except DataError as error:
        message = re.sub(
            r"(^Row |in row |of row )(\d+)", lambda m: f"{m[1]}{number(int(m[2]))}", str(error), count=1
        )
        if message.startswith("The index of"):
            message += " Partitions are paired one by one, so put the rows of each input in the same order."
        raise DataError(message) from None


def _by_row(data: Any) -> bool:
    return is_table(data) and np.ndim(data) > 0


def _rows(data: Any, index: Any) -> Any:
    return data.iloc[index] if isinstance(data, pd.DataFrame | pd.Series) else np.asarray(data)[index]


def _concatenate(pieces: Sequence[Any]) -> Any:
    return pd.concat(pieces) if isinstance(pieces[0], pd.DataFrame | pd.Series) else np.concatenate(pieces)


def _first_of_each_label(table: Any) -> np.ndarray:
    """The rows in which some column shows a label for the first time, up to one label past the limit."""
    found = np.zeros(len(table), dtype=bool)
    for _, column in pd.DataFrame(table).items():
        head = column.iloc[: 4 * MOST_CATEGORIES]  # enough to show that a column holds measurements
        firsts = ~(head if head.nunique() > MOST_CATEGORIES else column).duplicated().to_numpy()
        found[: len(firsts)] |= firsts & (firsts.cumsum() <= MOST_CATEGORIES + 1)
    return found


def _sample(stride: int, every_label: bool, skips_weightless: bool, offset: int, *chunks: Any) -> Sample:
    """Evenly spaced rows of one partition. Rows with labels not yet among them are added at no weight."""
    *data, weights = chunks
    size = len(next(filter(_by_row, data)))
    weights = np.ones(size) if weights is None else np.asarray(weights, dtype=float)
    numbers = offset + np.arange(size)
    is_spaced = ((weights > 0).cumsum() - 1 if skips_weightless else numbers) % stride == 0
    is_spaced &= weights > 0 if skips_weightless else True
    chosen = is_spaced | (_first_of_each_label(data[0]) if every_label else False)
    return Sample(
        [_rows(x, chosen) if _by_row(x) else x for x in data], (weights * is_spaced)[chosen], numbers[chosen]
    )


def _with_look(take: Callable[..., Sample], look: Callable[..., Any], offset: int, *chunks: Any) -> Any:
    with renumbered(lambda row: offset + row):
        return look(*chunks), take(offset, *chunks)


def _answer(function: Callable[..., Any], offset: int, *chunks: Any) -> Any:
    """A table's rows that have no index of their own are numbered as the whole data's."""
    with renumbered(lambda row: offset + row):
        found = function(*chunks[:-1])
    if isinstance(found, pd.DataFrame) and not any(map(has_index, chunks)):
        found.index += offset
    return found


def _head(offset: int, *chunks: Any) -> list[Any]:
    return [_rows(x, slice(HEAD_ROWS)) if _by_row(x) else x for x in chunks[:-1]]


def _encoded(function: Callable[[Partition], Any], encode: Any, weigh: Any, offset: int, *chunks: Any) -> Any:
    with renumbered(lambda row: offset + row):
        return function(Partition(encode(*chunks[:-1]), weigh(*chunks), first=offset))


@dataclass
class Source:
    """Partitioned data. With `is_lazy` the pieces are Dask's delayed values, and Dask runs the work."""

    chunks: list[tuple[Any, ...]]  # per partition: each input's piece, then the weights
    lengths: list[int]
    is_lazy: bool
    frames: Sequence[Any] = ()
    """The inputs themselves, if they are Dask frames whose rows come in another order in every run."""
    encoders: tuple[Any, ...] = ()

    def _calls(self, function: Callable[..., Any]) -> Iterable[Any]:
        """The function of each partition's first row number and pieces: its value, or its promise."""
        if self.is_lazy:
            import dask

            function = dask.delayed(function, pure=False)
        offsets = accumulate(self.lengths, initial=0)
        return (function(offset, *chunk) for offset, chunk in zip(offsets, self.chunks, strict=False))

    def _run(self, function: Callable[..., Any]) -> Iterable[Any]:
        if not self.is_lazy:
            return self._calls(function)
        import dask

        return dask.compute(*self._calls(function))

    def sample(self, every_label: bool, look: Callable[..., Any]) -> tuple[Sample, Sequence[Any]]:
        """The rows that the priors are taken from; and, from the same pass, `look` at each partition."""
        for skips_weightless in False, True:  # the second only if the stride meets no row that has weight
            take = partial(_sample, stride_for(sum(self.lengths)), every_label, skips_weightless)
            seen, samples = zip(*self._run(partial(_with_look, take, look)), strict=True)
            pieces, weights, numbers = zip(*samples, strict=True)
            if any(each.any() for each in weights):
                data = [_concatenate(x) if _by_row(x[0]) else x[0] for x in zip(*pieces, strict=True)]
                return Sample(data, np.concatenate(weights), np.concatenate(numbers)), seen
        raise DataError(NO_WEIGHT)

    def suits(self, binding: "Binding", values: Any = None) -> bool:
        """Whether the model's rows are independent. If not, a memory map can still be read whole."""
        (head,) = dataclasses.replace(self, chunks=self.chunks[:1])._run(_head)
        if binding.unit_ids(*head) is None and has_independent_rows(
            binding.program, binding.encode(*head), values
        ):
            return True
        if self.is_lazy:
            raise ModelError(
                "Only a model with independent rows can take Dask data. Call .compute() on them first."
            )
        return False

    def encoded(self, encode: Any, weigh: Any) -> "Source":
        """The same data, with the functions that turn a partition into arguments and weights."""
        return dataclasses.replace(self, encoders=(encode, weigh))

    def map(self, function: Callable[[Partition], Any]) -> Iterable[Any]:
        """The function's answer for every encoded partition, in order."""
        return self._run(partial(_encoded, function, *self.encoders))

    def per_row(self, function: Callable[..., Any]) -> Any:
        """A function of the data, as an array or a table with a row for each of theirs; lazy for Dask."""
        calls = list(self._calls(partial(_answer, function)))
        if not self.is_lazy:
            return _concatenate(calls)
        import dask.array
        import dask.dataframe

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
    import dask

    is_array = hasattr(data, "map_blocks")
    if is_array and data.ndim > 1:
        data = data.rechunk(dict.fromkeys(range(1, data.ndim), -1))
    # Optimised one by one, two columns of a frame would each get a shuffle of their own.
    pieces = data.to_delayed(optimize_graph=not _is_shuffled(data))
    pieces = list(pieces.flatten() if is_array else pieces)
    if is_array and not np.isnan(data.shape[0]):
        return pieces, list(data.chunks[0])
    return pieces, list(dask.compute(*map(dask.delayed(len), pieces)))


def _stretch(start: int, length: int, by_position: bool, *pieces: Any) -> Any:
    rows = _rows(_concatenate(pieces) if len(pieces) > 1 else pieces[0], slice(start, start + length))
    return positional(rows) if by_position and has_index(rows) else rows


def _restarts(pieces: list[Any]) -> bool:
    """Whether each partition numbers its rows from 0, as from files, so that the index pairs nothing."""
    import dask

    return (
        len(pieces) > 1
        and dask.delayed(lambda x: has_index(x) and is_numbering(x.index))(pieces[1]).compute()
    )


def _cut_like(data: Any, lengths: list[int], by_position: bool) -> list[Any]:
    """An input in pieces of these lengths, however it is partitioned itself."""
    data = np.asarray(data) if isinstance(data, list | tuple) else plain(data)
    if not is_dask(data) and not _by_row(data):
        return [data] * len(lengths)
    if isinstance(data, np.ndarray | PANDAS) and not isinstance(data, np.memmap):
        data = data.copy()  # the fit reads its pieces again, when the caller's may have changed
    pieces, own = _pieces(data) if is_dask(data) else ([data], [len(data)])
    if sum(own) != sum(lengths):
        raise DataError(
            f"One input has {sum(lengths):,} rows and another {sum(own):,}. Give them the same rows."
        )
    stretch, edges, cut = _stretch, np.cumsum([0, *own]), []
    if is_dask(data):
        from dask import delayed

        stretch = delayed(_stretch)
    for length, end in zip(lengths, accumulate(lengths), strict=True):
        start = end - length
        first, last = np.searchsorted(edges, start, "right") - 1, np.searchsorted(edges, end)
        cut.append(
            stretch(int(start - edges[first]), length, by_position and own != lengths, *pieces[first:last])
        )
    return cut


def _is_large_map(data: Any) -> bool:
    return isinstance(data, np.memmap) and data.ndim > 0 and data.size * 8 >= 2 * BLOCK_BYTES


def _blocks(mapped: np.ndarray) -> tuple[list[Any], list[int]]:
    """A memory-mapped array's blocks, and their lengths."""
    size = max(1, BLOCK_BYTES // (8 * mapped[0].size))
    pieces = [np.asarray(mapped[start : start + size]) for start in range(0, len(mapped), size)]
    return pieces, [len(piece) for piece in pieces]


def partitioned(data: Sequence[Any], weights: Any = None, may_map: bool = True) -> Source | None:
    """The inputs cut as the first Dask collection or large memory map is. None if there is neither."""
    leader = next(filter(is_dask, data), None)
    if leader is None and may_map:
        leader = next(filter(_is_large_map, data), None)
    if leader is None:
        return None
    by_row = [x for x in (*data, weights) if is_dask(x) or np.ndim(x)]
    is_shuffled = any(map(_is_shuffled, by_row))
    are_frames = all(is_dask(x) and hasattr(x, "map_partitions") for x in by_row)
    if is_shuffled and len(by_row) > 1 and not are_frames:
        raise DataError(
            "A shuffled Dask frame gives its rows in another order each time, so they cannot be paired with "
            "an array's. Pass every input as columns of that frame, or call .persist() on it first."
        )
    pieces, lengths = _pieces(leader) if is_dask(leader) else _blocks(leader)
    pieces = [piece for piece, length in zip(pieces, lengths, strict=True) if length]
    lengths = [length for length in lengths if length]
    if not lengths:
        raise DataError("The data have no rows. Pass some.")
    by_position = is_dask(leader) and len(by_row) > 1 and _restarts(pieces)
    inputs = [pieces if x is leader else _cut_like(x, lengths, by_position) for x in (*data, weights)]
    return Source(
        list(zip(*inputs, strict=True)), lengths, is_dask(leader), data if is_shuffled and are_frames else ()
    )
