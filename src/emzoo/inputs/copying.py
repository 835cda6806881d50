"""A fit's own copy of its arguments, which later changes to the caller's cannot reach.

It is made when the fit ends, so that it takes the room of the engine's working memory and adds no peak.
"""

import copy
import numbers
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..inference.task import Task
from ..models.support.formats import PANDAS, is_dask
from .arguments import Arguments, as_argument, is_list_of_tables
from .binding import Binding
from .partitions import Source

LARGE = 2**21
"""From so many cells on, a copy is made to take as little room as it can."""
_COPIES_ON_WRITE = int(pd.__version__.split(".")[0]) >= 3


def detached(binding: Binding, task: Task, data: Arguments) -> tuple[Binding, Task, Arguments]:
    """All three on the copy, which the fits that share `data` also share."""
    args = binding.data_among(task.args) if binding.settings else task.args
    is_shared = any(not torch.is_tensor(x) or _overlaps(x, data) for x in args)
    if data.copy is None:
        data.copy = Arguments([_copied(x, may_narrow=not is_shared) for x in data], data.keywords)
    mine = data.copy
    settings = {
        i: as_argument(mine[i]) if torch.is_tensor(x) else mine[i] for i, x in binding.settings.items()
    }
    binding = replace(binding, settings=settings)
    if isinstance(task.partitions, Source):
        task = replace(task, partitions=task.partitions.encoded(binding.encode, task.partitions.encoders[1]))
    elif is_shared:
        return binding, replace(task, args=binding.encode(*mine)), mine
    return binding, replace(task, args=tuple(settings.get(i, x) for i, x in enumerate(task.args))), mine


def _arrays_in(data: Any) -> Iterator[np.ndarray]:
    if isinstance(data, np.ndarray):
        yield data
    elif isinstance(data, Tensor) and data.is_cpu:
        yield data.new_empty(0, dtype=torch.uint8).set_(data.untyped_storage()).numpy()
    elif isinstance(data, PANDAS):
        columns = [data] if data.ndim == 1 else (column for _, column in data.items())
        yield from (np.asarray(x) for x in columns if x.dtype.kind in "biuf")
    elif isinstance(data, Arguments) or is_list_of_tables(data):
        for each in data:
            yield from _arrays_in(each)
    elif isinstance(data, dict):
        yield from _arrays_in(Arguments(data.values()))


def _overlaps(x: Tensor, data: Arguments) -> bool:
    return any(np.may_share_memory(own, given) for own in _arrays_in(x) for given in _arrays_in(data))


def _copied(data: Any, may_narrow: bool) -> Any:
    if is_dask(data) or isinstance(data, np.memmap) or callable(data):
        return data
    if isinstance(data, PANDAS):  # pandas 3 makes the copy when the caller first writes
        return data.copy(deep=data.size < LARGE or not _COPIES_ON_WRITE)
    if isinstance(data, Tensor):
        with torch.inference_mode(False):
            return data.detach().to("cpu", copy=True)
    if isinstance(data, np.ndarray):
        return _narrowest(data) if may_narrow and data.size >= LARGE else data.copy("K")
    if is_list_of_tables(data):
        return type(data)(_copied(x, may_narrow) for x in data)
    if isinstance(data, list) and data and isinstance(data[0], numbers.Number):
        return data.copy()
    try:
        return copy.deepcopy(data)
    except (TypeError, RuntimeError, copy.Error):  # it holds a lock, a file or a graph of gradients
        return data


def _narrowest(array: np.ndarray) -> np.ndarray:
    """A copy in the smallest type that holds every value, as answers and counts allow."""
    blocks = np.array_split(array, 64)
    for dtype in {"i": ["int8", "int16", "int32"], "f": ["float32"]}.get(array.dtype.kind, []):
        with np.errstate(over="ignore"):
            if all(np.array_equal(x.astype(dtype), x, equal_nan=True) for x in blocks):
                return array.astype(min(np.dtype(dtype), array.dtype))
    return array.copy("K")
