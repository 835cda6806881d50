"""What every kind of partitioned data shares: a sample of the rows, and their numbers in the whole."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...errors import DataError, Message
from ...inference.core.rows import Partition
from ...inference.data.independence import has_independent_rows
from ...models.support.formats import has_index, is_table
from ...models.support.spread import stride_for
from ...models.support.tables import MOST_CATEGORIES
from ..alignment import PairingError
from ..binding import Binding

NO_WEIGHT = Message(
    "Every {option:sample_weight} is 0, so there are no rows to fit. Give some rows a weight."
)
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
        if isinstance(error, PairingError):
            advice = "Partitions are paired one by one, so put the rows of each input in the same order."
            raise PairingError(f"{error} {advice}") from None
        raise error.saying(error.message.renumbered(number)) from None


def by_row(data: Any) -> bool:
    return is_table(data) and np.ndim(data) > 0


def take_rows(data: Any, index: Any) -> Any:
    return data.iloc[index] if isinstance(data, pd.DataFrame | pd.Series) else np.asarray(data)[index]


def concatenate(pieces: Sequence[Any]) -> Any:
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
    size = len(next(filter(by_row, data)))
    weights = np.ones(size) if weights is None else np.asarray(weights, dtype=float)
    numbers = offset + np.arange(size)
    is_spaced = ((weights > 0).cumsum() - 1 if skips_weightless else numbers) % stride == 0
    is_spaced &= weights > 0 if skips_weightless else True
    chosen = is_spaced | (_first_of_each_label(data[0]) if every_label else False)
    return Sample(
        [take_rows(x, chosen) if by_row(x) else x for x in data],
        (weights * is_spaced)[chosen],
        numbers[chosen],
    )


def _with_look(take: Callable[..., Sample], look: Callable[..., Any], offset: int, *chunks: Any) -> Any:
    with renumbered(lambda row: offset + row):
        return look(*chunks), take(offset, *chunks)


def answer_at(function: Callable[..., Any], offset: int, *chunks: Any) -> Any:
    """A table's rows that have no index of their own are numbered as the whole data's."""
    with renumbered(lambda row: offset + row):
        found = function(*chunks[:-1])
    if isinstance(found, pd.DataFrame) and not any(map(has_index, chunks)):
        found.index += offset
    return found


def _head(offset: int, *chunks: Any) -> list[Any]:
    return [take_rows(x, slice(HEAD_ROWS)) if by_row(x) else x for x in chunks[:-1]]


def _encoded(function: Callable[[Partition], Any], encode: Any, weigh: Any, offset: int, *chunks: Any) -> Any:
    with renumbered(lambda row: offset + row):
        return function(Partition(encode(*chunks[:-1]), weigh(*chunks), first=offset))


@dataclass
class Source(ABC):
    """Data in partitions. A kind says how a function is run on each, and how the answers are joined."""

    chunks: list[tuple[Any, ...]]  # per partition: each input's piece, then the weights
    lengths: list[int]
    encoders: tuple[Any, ...] = ()

    def _calls(self, function: Callable[..., Any]) -> Iterable[Any]:
        """The function of each partition's first row number and pieces."""
        offsets = accumulate(self.lengths, initial=0)
        return (function(offset, *chunk) for offset, chunk in zip(offsets, self.chunks, strict=False))

    @abstractmethod
    def _run(self, function: Callable[..., Any]) -> Iterable[Any]:
        """The values of `_calls`, in order."""

    @abstractmethod
    def per_row(self, function: Callable[..., Any]) -> Any:
        """A function of the data, as an array or a table with a row for each of theirs."""

    def sample(self, every_label: bool, look: Callable[..., Any]) -> tuple[Sample, Sequence[Any]]:
        """The rows that the priors are taken from; and, from the same pass, `look` at each partition."""
        for skips_weightless in False, True:  # the second only if the stride meets no row that has weight
            take = partial(_sample, stride_for(sum(self.lengths)), every_label, skips_weightless)
            seen, samples = zip(*self._run(partial(_with_look, take, look)), strict=True)
            pieces, weights, numbers = zip(*samples, strict=True)
            if any(each.any() for each in weights):
                data = [concatenate(x) if by_row(x[0]) else x[0] for x in zip(*pieces, strict=True)]
                return Sample(data, np.concatenate(weights), np.concatenate(numbers)), seen
        raise DataError(NO_WEIGHT)

    def suits(self, binding: Binding, values: Any = None) -> bool:
        """Whether the model's rows are independent. If not, the data must be read whole."""
        (head,) = dataclasses.replace(self, chunks=self.chunks[:1])._run(_head)
        return binding.unit_ids(*head) is None and has_independent_rows(
            binding.program, binding.encode(*head), values
        )

    def encoded(self, encode: Any, weigh: Any) -> "Source":
        """The same data, with the functions that turn a partition into arguments and weights."""
        return dataclasses.replace(self, encoders=(encode, weigh))

    def map(self, function: Callable[[Partition], Any]) -> Iterable[Any]:
        """The function's answer for every encoded partition, in order."""
        return self._run(partial(_encoded, function, *self.encoders))
