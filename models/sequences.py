"""Tell one sequence from several, in each form that they come in."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..errors import DataError

SHORTEST_SPELT = 5
"""Shorter strings, as codons and credit ratings, are not sequences unless the user says so."""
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
    alphabet, recurrence = len(set("".join(distinct))), strings.count() / len(distinct)
    has_few_letters = alphabet <= 4 or letters >= 2 * sum(len(set(each)) for each in distinct)
    if has_few_letters and letters >= SHORTEST_SPELT * len(distinct):
        if recurrence < 2:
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


def _of_strings(data: Any, categories: Sequence[Any] | None) -> list[Any]:
    strings = data.iloc[:, 0] if isinstance(data, pd.DataFrame) else pd.Series(data)
    is_text = pd.api.types.infer_dtype(strings, skipna=True) == "string"
    if not is_text or not _are_spelt(strings, categories):
        return [data]
    if isinstance(data, pd.DataFrame):  # whose rows are steps, wherever results join them
        raise DataError(
            f"A table has one symbol in each row, but column '{strings.name}' holds strings of many. Give "
            "each letter a row, or pass the strings as a list."
        )
    return [[] if pd.isna(each) else list(each) for each in strings]


def split(data: Any, width: int | None, are_labels: bool, categories: Sequence[Any] | None) -> list[Any]:
    """The sequences in the data. `width` and `categories` are what is already known of their steps."""
    if isinstance(data, str):
        if not are_labels or FILE_NAME.fullmatch(data):
            return [data]  # refused, as text in place of data
        return [[data] if data in (categories or ()) else list(data)]
    if getattr(data, "ndim", None) == 3:
        return list(data)
    is_column = isinstance(data, list | tuple) or getattr(data, "ndim", None) == 1
    cells = data if is_column and str(getattr(data, "dtype", "object")) == "object" else ()
    is_nested = pd.api.types.is_list_like
    if is_nested(next((each for each in cells if is_nested(each) or pd.notna(each)), None)):
        lists = [each if is_nested(each) else [] if pd.isna(each) else [each] for each in cells]
        if isinstance(data, list | tuple) and _are_steps(lists, width):
            return [data]
        if len({each.name for each in lists if isinstance(each, pd.Series)}) > 1:  # ids, not a column's name
            return [each.rename(None) if isinstance(each, pd.Series) else each for each in lists]
        return lists
    is_column = is_column or (isinstance(data, pd.DataFrame) and data.shape[1] == 1)
    return _of_strings(data, categories) if are_labels and is_column else [data]
