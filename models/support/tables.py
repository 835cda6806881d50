"""Turn tables into tensors, naming whatever cannot be turned."""

import datetime
import math
import numbers
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...errors import DataError, Message
from .formats import PANDAS, plain
from .ordinal import natural_order

MOST_COLUMNS = 10_000
MOST_CATEGORIES = 1_000


def shared_tensor(array: np.ndarray) -> Tensor:
    """A tensor on the array's own memory. emzoo never writes to data, so a read-only array will do."""
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    if not array.flags.writeable:
        interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array)


def is_numbering(labels: pd.Index) -> bool:
    """Whether the labels are 0, 1, 2 and so on, as pandas gives them where nobody has."""
    return labels.dtype.kind in "iu" and labels.equals(pd.RangeIndex(len(labels)))


def column_names(data: Any) -> tuple[str, ...] | None:
    """The names that came with the data, if any did."""
    if isinstance(data, pd.Series):
        return None if data.name is None else (str(data.name),)
    if not isinstance(data, pd.DataFrame) or is_numbering(data.columns):
        return None
    names = tuple(map(str, data.columns))
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise DataError(f"Two columns are named '{twice}'. Rename one.")
    return names


def by_name(data: Any, names: Sequence[str] | None) -> Any:
    """The columns that a model was fitted to, in that order. Columns without names go by their numbers."""
    data = plain(data)
    if not isinstance(data, PANDAS):
        return data
    if isinstance(data, pd.Series) and names and len(names) > 1 and set(names) <= set(map(str, data.index)):
        data = data.to_frame().T.infer_objects()  # one row of a table
    own = column_names(data)
    numbering = tuple(map(str, range(data.shape[1]))) if data.ndim == 2 else ()
    if names is None and own and set(own) == set(numbering):
        names = numbering
    if own is None and names and set(names) <= set(numbering):
        own = numbering
    if names is None or own is None or own == tuple(names):
        return data
    if absent := [name for name in names if name not in own]:
        fault = f"The data have no column '{absent[0]}'"
        if data.ndim == 1:
            fault += f", only '{own[0]}' (rename it, or pass .to_numpy(), if it is the same thing)"
        raise DataError(f"{fault}. The model was fitted to: {', '.join(names)}.")
    return data.iloc[:, [own.index(name) for name in names]]


def _as_array(data: Any) -> np.ndarray:
    if isinstance(data, Tensor):
        return (data.double() if data.dtype == torch.bfloat16 else data).detach().cpu().numpy()
    if isinstance(data, str):
        raise DataError(
            f"The data are the text '{data}'. Pass a table: see emzoo.datasets.load and pandas.read_csv."
        )
    if isinstance(data, PANDAS):
        dtypes = set(data.dtypes) if data.ndim == 2 else {data.dtype}
        kinds = {dtype.kind for dtype in dtypes}
        if "M" in kinds:
            return data.to_numpy(object)
        # NumPy would make Python objects of nullable numbers, and of booleans beside numbers.
        if kinds <= set("biuf") and (len(kinds) > 1 or not all(isinstance(x, np.dtype) for x in dtypes)):
            if "f" in kinds or data.isna().any(axis=None):
                return data.to_numpy(np.float64, na_value=np.nan)
            return data.to_numpy(np.int64)
    try:
        array = np.asarray(data)
    except ValueError:
        raise DataError("The rows differ in length. Pad the short ones with NaN.") from None
    if array.dtype.kind == "M":
        return array.astype("datetime64[us]").astype(object)
    return np.asarray(data, dtype=object) if array.dtype.kind in "US" else plain(array)


def as_numbers(data: Any, integers: type = np.int64) -> np.ndarray:
    """Integers as `integers` and other numbers as float64, in the shape given."""
    data = plain(data)
    array = _as_array(data)
    if array.dtype.kind in "biuf":
        return array.astype(np.float64 if array.dtype.kind == "f" else integers, copy=False)
    array = np.where(pd.isna(array), np.nan, array)
    for place, value in np.ndenumerate(array):
        if isinstance(value, datetime.timedelta | np.timedelta64):
            array[place] = pd.Timedelta(value).total_seconds()
        elif not (isinstance(value, numbers.Real | np.bool_) or hasattr(value, "as_integer_ratio")):
            raise _not_a_number(data, array, place)
    return array.astype(np.float64)


def _not_a_number(data: Any, array: np.ndarray, place: tuple[int, ...]) -> DataError:
    """Among numbers that were all read as text, the one to name is the stray word."""
    column = np.moveaxis(array, 0, -1)[place[1:]] if place else array[None]
    parsed = pd.to_numeric(pd.Series(column).astype(str), errors="coerce")
    words = pd.notna(column) & pd.isna(parsed).to_numpy()
    row, number = (*place, 0, 0)[:2]  # a scalar has no row, and a vector no column
    if words.any():
        row = int(words.argmax())
    name = label(column_names(data), number)
    if isinstance(column[row], datetime.date | datetime.time | pd.Period):
        return DataError(
            f"Column {name} holds dates or times, such as {column[row]}, which have no zero to measure from. "
            "Subtract a starting time to get durations, make it the index, or leave the column out."
        )
    return DataError.of(
        "Column {name} holds {value!r} in row {row}, which is not a number. Correct it, name it "
        "in {option:missing=} if it marks a missing cell, or leave the column out.",
        name=name,
        value=column[row],
        row=row,
    )


def label(names: Sequence[str] | None, column: int) -> str:
    """A column as a message calls it: by its name in quotes, or by its number."""
    return Message("'{column}'", column=names[column]) if names else Message("{column}", column=column)


def _check_table(shape: tuple[int, ...], width: int | None) -> None:
    if len(shape) != 2:
        raise DataError(f"The data have shape {shape}. Pass a table of rows and columns, or one column.")
    if not shape[0] or not shape[1]:
        raise DataError(f"The data have no {'columns' if shape[0] else 'rows'}. Pass some.")
    if shape[1] > MOST_COLUMNS:
        raise DataError(
            f"The data have {shape[1]:,} columns; the limit is {MOST_COLUMNS:,}. Are they transposed?"
        )
    if width not in (None, shape[1]):
        raise DataError.of(
            "The model takes {width} column(s), but the data have {given}. {advice:Choose the columns "
            "to use}.",
            width=width,
            given=shape[1],
        )


def matrix(data: Any, names: Sequence[str] | None = None, width: int | None = None) -> Tensor:
    """Float64 [row, column], without a copy where none is needed. A 1-D input is one column."""
    data = by_name(data, names)
    x = shared_tensor(as_numbers(data, np.float64))
    x = x[:, None] if x.dim() == 1 else x
    _check_table(tuple(x.shape), width)
    if not math.isfinite(x.sum()) and np.isinf(x.numpy()).any():  # torch would take a copy to test
        row, column = x.isinf().nonzero()[0].tolist()
        raise DataError.of(
            "Column {name} is infinite in row {row}. Correct it, or write NaN if it is missing.",
            name=label(column_names(data), column),
            row=row,
        )
    return x


def frame(data: Any, names: Sequence[str] | None = None, width: int | None = None) -> pd.DataFrame:
    """A table whose cells may be labels of any kind."""
    data = by_name(data, names)
    if not isinstance(data, pd.DataFrame | pd.Series):
        data = _as_array(data)
        _check_table(data.shape if data.ndim != 1 else (len(data), 1), width)
    table = pd.DataFrame(data, copy=False)
    _check_table(table.shape, width)
    return table


def categories_of(column: pd.Series, name: str, most: int = MOST_CATEGORIES) -> tuple[Any, ...]:
    """The labels that occur, in an ordered categorical's order, or else in their natural one."""
    found = column.dropna().unique()
    if not 0 < len(found) <= most:
        advice = (
            Message("Leave it out, or {advice:give it a numeric type}.") if len(found) else "Leave it out."
        )
        raise DataError.of(
            "Column {name} has {count:,} categories; the limits are 1 and {most:,}. {remedy}",
            name=name,
            count=len(found),
            most=most,
            remedy=advice,
        )
    labels = list(dict.fromkeys(map(_plain, found)))
    if any(label in (np.inf, -np.inf) for label in labels):
        raise DataError(f"Column {name} holds an infinite value. Correct it, or write NaN if it is missing.")
    if isinstance(column.dtype, pd.CategoricalDtype) and column.dtype.ordered:
        return tuple(label for label in map(_plain, column.dtype.categories) if label in labels)
    return tuple(natural_order(labels))


def _plain(value: Any) -> Any:
    """A label as JSON can hold it. A missing cell makes a column float, so 1.0 must be the label 1."""
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int | float) else str(value)


def codes_of(column: pd.Series, categories: Sequence[Any], name: str, unseen: int | None = None) -> Tensor:
    """Each label's place among the categories, as float64, NaN if missing; `unseen` for any other."""
    codes, labels = pd.factorize(column)
    # A file that holds a column of mixed labels gives its numbers back as text.
    places = {str(x): i for i, x in enumerate(categories)} | {x: i for i, x in enumerate(categories)}
    found = [places.get(_plain(x), places.get(str(_plain(x)), unseen)) for x in labels]
    if None in found:
        raise DataError(
            f"Column {name} holds {_plain(labels[found.index(None)])!r}, which the model has not seen; it "
            f"knows {', '.join(map(repr, categories[:12]))}. Correct it, write NaN, or refit with that "
            "category."
        )
    return torch.from_numpy(np.array([*found, np.nan], dtype=np.float64)[codes])
