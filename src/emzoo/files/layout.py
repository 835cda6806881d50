"""Where the table lies among a file's rows: below any title, with or without a header."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice, pairwise
from typing import Any

import pandas as pd

from ..errors import DataError
from .cells import as_numbers, is_missing, is_number
from .units import split_unit

Row = Sequence[Any]
SAMPLE_ROWS = 200
YEARS = range(1900, 2100)


def extent(row: Row) -> int:
    """The length of a row without its trailing empty cells.

    >>> extent(["a", "", "b", " ", ""])
    3
    """
    length = len(row)
    while length and not str(row[length - 1]).strip():
        length -= 1
    return length


def sample(rows: Sequence[Row]) -> list[Row]:
    """The first rows that are not blank.

    >>> sample([[""], ["a"]])
    [['a']]
    """
    return list(islice(filter(extent, rows), SAMPLE_ROWS))


def find_start(rows: Sequence[Row]) -> int:
    """The position of the table's first row, past blank rows and what is clearly a title.

    A title is narrower than the table, and is followed by names that stand above numbers.

    >>> find_start([["Survey"], [], ["height", "weight"], ["182", "77"]])
    2
    """
    first = next(position for position, row in enumerate(rows) if extent(row))
    widths = Counter(extent(row) for row in sample(rows))
    usual_width = max(widths, key=lambda width: (widths[width], width))
    wide = next(position for position, row in enumerate(rows) if extent(row) >= usual_width)
    above_numbers = [top for top, below in _columns(sample(rows[wide:])) if _mostly_numbers(below)]
    is_header = any(map(_is_word, above_numbers)) and not any(map(is_number, above_numbers))
    return wide if is_header else first


def has_header(rows: Sequence[Row], row_number: int) -> bool:
    """Whether the first row, which is the file's `row_number`, holds names rather than data.

    >>> has_header([["height"], ["182"]], 1), has_header([["161"], ["182"], ["170"]], 1)
    (True, False)
    """
    columns = _columns(sample(rows))
    numeric = [(top, below) for top, below in columns if _mostly_numbers(below)]
    named = any(_is_word(top) for top, _ in numeric)
    numbered = [(top, below) for top, below in numeric if is_number(top)]
    if numbered:
        verdict = False
        unclear = named or _may_be_labels(numbered)
    elif named:
        verdict, unclear = True, False
    else:
        # With only words to go by: a name does not come again in its own column, but a category does.
        verdict = any(_is_word(top) or (is_number(top) and below) for top, below in columns)
        unclear = any(top in below for top, below in columns)
    if unclear:
        shown = ", ".join(map(str, rows[0][:5]))
        raise DataError(
            f"Row {row_number} ({shown}) may be column names or data. Pass --header or --no-header."
        )
    return verdict


def _may_be_labels(columns: list[tuple[Any, list[Any]]]) -> bool:
    """Whether the numbers atop these columns resemble names, such as 0, 1, 2 or years or wavelengths."""
    numbers = [as_numbers(_with_points([top, *below]), ".").dropna() for top, below in columns]
    if any(len(column) < 2 or column.index[0] != 0 for column in numbers):
        return False
    tops = [column[0] for column in numbers]
    steps = [after - before for before, after in pairwise(tops)]
    if any(step <= 0 for step in steps):
        return False
    counts_up = set(steps) == {1} and tops[0].is_integer()
    are_years = all(top in YEARS for top in tops)
    return counts_up or are_years or all(_stands_out(column[0], column.iloc[1:]) for column in numbers)


def _with_points(cells: list[Any]) -> pd.Series:
    return pd.Series([str(cell).replace(",", ".") for cell in cells])


def _stands_out(top: float, below: pd.Series) -> bool:
    margin = 2 * (below.max() - below.min())
    is_far = margin > 0 and not below.min() - margin <= top <= below.max() + margin
    return len(below) >= 3 and (is_far or (top.is_integer() and (below % 1 != 0).all()))


def _columns(rows: list[Row]) -> list[tuple[Any, list[Any]]]:
    """Each cell of the first row, with the values below it."""
    return [
        _without_unit(
            top, [row[place] for row in rows[1:] if place < len(row) and not is_missing(row[place])]
        )
        for place, top in enumerate(rows[0])
    ]


def _without_unit(top: Any, below: list[Any]) -> tuple[Any, list[Any]]:
    """Amounts count as numbers. A top cell such as 50% is one only above its like."""
    parts = {text: split_unit(text.strip()) for text in {*map(str, below)}}
    units = {part[1] for part in parts.values() if part} - {""}
    if len(units) != 1 or not all(parts.values()):
        return top, below
    own = split_unit(str(top).strip())
    return own[0] if own and own[1] in units else top, [x[0] for cell in below if (x := parts[str(cell)])]


def _mostly_numbers(cells: list[Any]) -> bool:
    return bool(cells) and 2 * sum(map(is_number, cells)) >= len(cells)


def _is_word(cell: Any) -> bool:
    return not (is_missing(cell) or is_number(cell))
