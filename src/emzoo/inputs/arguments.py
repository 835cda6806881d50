"""A call's arguments: which are data and which settings."""

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ..errors import DataError, Message
from ..models.support.formats import is_dask, is_table, plain
from ..models.support.tables import as_numbers, shared_tensor


class Arguments(tuple[Any, ...]):
    """A program's arguments. The last ones were passed by the names in `keywords`."""

    keywords: tuple[str, ...]
    copy: "Arguments | None" = None
    """What the fits of these arguments keep, once one has ended."""

    def __new__(cls, values: Iterable[Any], keywords: Iterable[str] = ()) -> Self:
        arguments = super().__new__(cls, values)
        arguments.keywords = tuple(keywords)
        return arguments


def arguments_of(data: Sequence[Any], keywords: Mapping[str, Any] | None = None) -> Arguments:
    """A call's arguments, with each table as a pandas object or an array: a lazy one is collected once."""
    keywords = keywords or {}
    return Arguments(map(_collected, [*data, *keywords.values()]), keywords)


def _collected(data: Any) -> Any:
    if sparse.issparse(data):  # the model decides whether it is made dense
        return data
    is_foreign = is_list_of_tables(data) and not all(isinstance(x, Tensor | np.ndarray) for x in data)
    return plain(data) if is_table(data) or is_foreign else data


def is_list_of_tables(value: Any) -> bool:
    """Whether this is a list or tuple of arrays or tables, as sequences are."""
    return type(value) in (list, tuple) and len(value) > 0 and all(map(is_table, value))


def _holds_tables(value: Any) -> bool:
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return any(is_table(x) or _holds_tables(x) for x in items if not isinstance(x, numbers.Number))


def _kind_of_list(value: Any) -> str:
    """For a rectangular list of numbers, "i" if they are integers and otherwise "f". Else nothing."""
    if type(value) not in (list, tuple, range) or not len(value):
        return ""
    if isinstance(value[0], Tensor) and value[0].dim():
        return ""
    try:
        cells = as_numbers(value)
    except DataError:  # a few words among numbers are stray ones, or codes
        return "i" if sum(isinstance(x, numbers.Real) for x in value) > 0.8 * len(value) else ""
    return cells.dtype.kind


def _rows_of(table: Any) -> int | None:
    return None if is_dask(table) or not np.ndim(table) else len(table)


def settings_among(data: Sequence[Any], keywords: int) -> dict[int, Any]:
    """By place, the arguments of a function that are not its data, as the function is to get them.

    Data are tables, lists of numbers with one for each row, and containers of tables. The rows are those of
    the positional arguments, or else of the longest that came by keyword.
    """
    data, first_keyword = [plain(x) if is_table(x) else x for x in data], len(data) - keywords
    lists = {i: kind for i, x in enumerate(data) if (kind := _kind_of_list(x))}
    sizes = {i: _rows_of(x) for i, x in enumerate(data) if is_table(x) and (is_dask(x) or np.ndim(x))}
    containers = [i for i, x in enumerate(data) if i not in lists and _holds_tables(x)]
    places = {i for i in (*sizes, *containers) if i < first_keyword} or {
        i for i in lists if i < first_keyword
    }
    sizes |= {i: len(data[i]) for i in lists}
    places = places or set(containers)
    rows = (
        {sizes[i] for i in places if i in sizes}
        if places
        else {max(sizes.values(), key=lambda n: n or np.inf, default=0)}
    )
    places |= {i for i, size in sizes.items() if size in rows or (None in rows and i not in lists)}
    return {
        i: as_argument(x) if is_table(x) or (lists.get(i) == "f" and i < first_keyword) else x
        for i, x in enumerate(data)
        if i not in places
    }


def as_argument(data: Any) -> Any:
    """Tables and lists of numbers become float64, or int64 if they are integers. The rest are kept."""
    if isinstance(data, Tensor):
        data = plain(data.clone() if data.is_inference() else data)
        return data.detach().cpu() if data.requires_grad or data.is_cuda else data
    if not is_table(data) and not _kind_of_list(data):
        is_ragged = is_list_of_tables(data) and not all(map(torch.is_tensor, data))
        return [*map(as_argument, data)] if is_ragged else data
    x = shared_tensor(as_numbers(data))
    return x.bool() if getattr(data, "dtype", None) == np.bool_ else x


def numbers_of(data: Any, name: str) -> Tensor:
    """The data as a float64 tensor. An error says that they were given as `name`."""
    try:
        return shared_tensor(as_numbers(data)).to(torch.float64)
    except DataError as error:
        raise error.saying(Message("In {name}: {cause}", name=name, cause=error.message)) from None


@dataclass(frozen=True)
class ByKeyword:
    """A function that takes its last arguments by name, as one that takes them all by place."""

    function: Callable[..., Any]
    keywords: tuple[str, ...]

    def __call__(self, *args: Any) -> Any:
        first = len(args) - len(self.keywords)
        return self.function(*args[:first], **dict(zip(self.keywords, args[first:], strict=True)))
