"""Tell one sequence from several, in each form that they come in."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_list_like

from ...errors import DataError

SHORT, LONG = 5, 20
"""Strings below the first length are often symbols, as codons are; those from the second seldom."""
FILE_NAME = re.compile(r".+\.(csv|tsv|txt|xlsx|parquet|fasta)", re.IGNORECASE)


def _are_spelt(strings: pd.Series, categories: Sequence[Any] | None) -> bool:
    """Whether each string is a sequence of letters, and not one symbol, as a word is."""
    distinct = [each for each in strings.dropna().unique() if each]
    letters = sum(map(len, distinct))
    if letters == len(distinct):
        return False
    if categories is not None:
        return all(len(str(each)) == 1 for each in categories)
    # Symbols recur. Sequences do not, but their letters do, far more than those of a word.
    alphabet, length = len(set("".join(distinct))), letters / len(distinct)
    recurrence = (strings.dropna() != "").sum() / len(distinct)
    is_wordlike = alphabet > 10 or (alphabet > 4 and letters < 2 * sum(len(set(each)) for each in distinct))
    if length >= SHORT and not is_wordlike:
        if recurrence < 2:
            return True
    elif length >= LONG and recurrence < 2:
        if recurrence <= 1.1:
            return True
    elif recurrence > 1.1 or letters < 2.5 * alphabet:
        return False
    raise DataError(
        f"Each string, such as {distinct[0][:20]!r}, could be one symbol or a sequence of letters. For "
        "sequences pass [list(each) for each in strings]; for one sequence of symbols, [list(strings)]."
    )


def _are_steps(lists: Sequence[Any], width: int | None) -> bool:
    """Whether plain lists are the steps of one sequence. `width` is a step's columns, if that is known."""
    lengths = set(map(len, lists))
    if len(lengths) > 1 or not all(isinstance(each, list | tuple) for each in lists) or np.ndim(lists[0]) > 1:
        return False
    (length,) = lengths
    if width is not None:
        return length == width
    # Two steps make no chain, and neither do fewer steps than columns.
    if length <= 2 or len(lists) <= length:
        return 0 < length <= 2
    raise DataError(
        f"These lists could be {len(lists):,} sequences of {length} steps, or one sequence with {length} "
        "columns. For sequences pass a list of arrays, list(numpy.array(data)); for one sequence, "
        "numpy.array(data)."
    )


def _as_list(cell: Any, are_labels: bool) -> list[Any]:
    if pd.isna(cell):
        return []
    return list(cell) if are_labels and isinstance(cell, str) else [cell]


def _of_strings(data: Any, categories: Sequence[Any] | None) -> list[Any]:
    strings = data.iloc[:, 0] if isinstance(data, pd.DataFrame) else pd.Series(data)
    labels = strings.cat.categories if isinstance(strings.dtype, pd.CategoricalDtype) else strings
    is_text = infer_dtype(labels, skipna=True) == "string"
    if not is_text or not _are_spelt(strings, categories):
        return [data]
    if isinstance(data, pd.DataFrame):  # whose rows are steps, wherever results join them
        raise DataError(
            f"A table has one symbol in each row, but column '{strings.name}' holds strings of many. Give "
            "each letter a row, or pass the strings as a list."
        )
    return [_as_list(each, True) for each in strings]


def split(data: Any, width: int | None, are_labels: bool, categories: Sequence[Any] | None) -> list[Any]:
    """The sequences in the data. `width` and `categories` are what is already known of their steps."""
    if isinstance(data, str):
        if not are_labels or FILE_NAME.fullmatch(data):
            return [data]  # refused, as text in place of data
        return [[data] if data in (categories or ()) else list(data)]
    if getattr(data, "ndim", None) == 3:
        return list(data)
    if getattr(data, "ndim", None) == 2 and not isinstance(data, pd.DataFrame):
        if width == 1 and data.shape[1] > 1:
            raise DataError(
                f"A step has 1 column, but the array has {data.shape[1]}. If each row is a sequence, pass "
                "list(array); otherwise choose one column."
            )
        return [data]
    column = data.iloc[:, 0] if isinstance(data, pd.DataFrame) and data.shape[1] == 1 else data
    if not isinstance(column, list | tuple) and getattr(column, "ndim", None) != 1:
        return [data]
    cells = column if str(getattr(column, "dtype", "object")) == "object" else ()
    if not is_list_like(next((each for each in cells if is_list_like(each) or pd.notna(each)), None)):
        return _of_strings(data, categories) if are_labels else [data]
    lists = [each if is_list_like(each) else _as_list(each, are_labels) for each in cells]
    if isinstance(data, list | tuple) and _are_steps(lists, width):
        return [data]
    if len({each.name for each in lists if isinstance(each, pd.Series)}) > 1:  # ids, not a column's name
        return [each.rename(None) if isinstance(each, pd.Series) else each for each in lists]
    return lists
