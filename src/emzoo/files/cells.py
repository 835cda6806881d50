"""What a cell holds: nothing, a number or a word."""

import re
from datetime import timedelta
from decimal import Decimal
from numbers import Real

import numpy as np
import pandas as pd
import pyarrow

from ..errors import DataError

TEXT = pd.StringDtype("pyarrow")
# "None" and "Na" are absent on purpose: one is a common answer, the other is sodium.
MISSING = frozenset({"", "NA", "na", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"})

_OTHER_MARK = {".": ",", ",": "."}
_DIGIT_GAPS = " \u00a0\u202f'’"


def _number_pattern(mark: str) -> str:
    lakhs = "[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}|" if mark == "." else ""
    whole = f"(?:[0-9]+|{lakhs}[1-9][0-9]{{0,2}}(?:[{_OTHER_MARK[mark]}{_DIGIT_GAPS}][0-9]{{3}})+)"
    return f"[-+−]?(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"


NUMBER = {mark: _number_pattern(mark) for mark in _OTHER_MARK}
ANY_NUMBER = re.compile(f"(?:{NUMBER['.']}|{NUMBER[',']})")


def is_missing(cell: object) -> bool:
    """Whether a cell is empty or holds a marker such as NA.

    >>> is_missing(" NA "), is_missing("None")
    (True, False)
    """
    return str(cell).strip() in MISSING


def is_number(cell: object) -> bool:
    """Whether a cell is a number with either decimal mark.

    >>> is_number("-1,5"), is_number("5 kg")
    (True, False)
    """
    return ANY_NUMBER.fullmatch(str(cell).strip()) is not None


def matches(text: pd.Series, pattern: str) -> pd.Series:
    """Which cells match a pattern in full. A missing cell does not.

    >>> matches(pd.Series(["a", None], dtype=TEXT), "a|b").tolist()
    [True, False]
    """
    if text.empty:  # as the words among numbers are, in each of thousands of columns
        return pd.Series(False, text.index)
    return text.str.fullmatch(f"(?:{pattern})").fillna(False).astype(bool)


def all_match(text: pd.Series, pattern: str) -> bool:
    """Whether every cell does. The first few usually show that they do not.

    >>> all_match(pd.Series(["1", "a"], dtype=TEXT), "[0-9]")
    False
    """
    return bool(matches(text.iloc[:100], pattern).all() and matches(text, pattern).all())


def as_text(cells: pd.Series) -> pd.Series:
    """Each cell as trimmed text, or NA where it is missing.

    >>> as_text(pd.Series([" a ", "NA", 1.5])).tolist()
    ['a', <NA>, '1.5']
    """
    if isinstance(cells.dtype, pd.CategoricalDtype):
        cells = cells.astype(object)
    if not (pd.api.types.is_string_dtype(cells) or pd.api.types.is_numeric_dtype(cells)):
        cells = cells.astype(object).map(str).where(cells.notna())
    text = cells.astype(TEXT)
    text = text if (trimmed := text.str.strip()).equals(text) else trimmed  # spares a copy
    return text.mask(is_missing) if (is_missing := text.isin(MISSING)).any() else text


def as_numbers(cells: pd.Series, decimal: str, text: pd.Series | None = None) -> pd.Series:
    """Each cell as a float, or NaN where it is not a finite number. `text` is `as_text(cells)`, if at hand.

    >>> as_numbers(pd.Series(["1.234,5", 0.25, "tall"]), decimal=",").tolist()
    [1234.5, 0.25, nan]
    """
    numbers = stored_numbers(cells)
    text = text if text is not None and numbers.isna().all() else as_text(cells[numbers.isna()])
    if (written := plain_numbers(text, decimal)) is None:
        text = text[matches(text, NUMBER[decimal])]
        text = text.str.replace(f"[+{_OTHER_MARK[decimal]}{_DIGIT_GAPS}]", "", regex=True)
        written = _floats(text.str.replace(",", ".").str.replace("−", "-"))
    numbers = written if len(written) == len(numbers) else numbers.fillna(written)
    return numbers.where(np.isfinite(numbers))


def _floats(text: pd.Series) -> pd.Series:
    found = pyarrow.array(text).cast(pyarrow.float64()).to_numpy(zero_copy_only=False)
    return pd.Series(found, text.index, copy=False)


def plain_numbers(text: pd.Series, decimal: str) -> pd.Series | None:
    """The numbers, if every cell is one as programs write them, which needs no pattern.

    >>> plain_numbers(pd.Series(["1,5", "-2e3"], dtype=TEXT), ",").tolist()
    [1.5, -2000.0]
    """
    if decimal == "," and _holds(text, "."):
        return None
    try:
        return _floats(text if decimal == "." else text.str.replace(",", "."))
    except pyarrow.ArrowInvalid:
        return None


def _holds(text: pd.Series, mark: str) -> bool:
    return bool(text.str.contains(mark, regex=False, na=False).any())


def stored_numbers(cells: pd.Series) -> pd.Series:
    """The cells that Excel or Parquet stores as numbers, and which so need no decimal mark; NaN elsewhere.

    >>> stored_numbers(pd.Series([1.5, "1.5"])).tolist()
    [1.5, nan]
    """
    if cells.dtype.kind in "iuf":
        return pd.Series(cells.to_numpy(dtype=float, na_value=np.nan), index=cells.index)
    if cells.dtype.kind == "m":
        return cells.astype("timedelta64[ns]").dt.total_seconds()
    if cells.dtype == TEXT or cells.dtype.kind in "UMb":
        return pd.Series(np.nan, index=cells.index)
    return pd.Series(list(map(_stored_number, cells.tolist())), index=cells.index, dtype=float)


def _stored_number(cell: object) -> float:
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    return float(cell) if isinstance(cell, Real | Decimal) and not isinstance(cell, bool) else np.nan


def decimal_mark(cells: pd.DataFrame, separator: str | None) -> str | None:
    """The decimal mark that a table's numbers prove, if any. `cells` is indexed by the file's row numbers.

    >>> decimal_mark(pd.DataFrame({"x": ["1,234", "1,5"]}), separator=";")
    ','
    """
    examples: dict[str, str] = {}
    for name, column in cells.items():
        if column.dtype.kind in "iufmMb":
            continue
        # Once a mark is proven, only the other can change that.
        marks = [mark for mark in _OTHER_MARK if mark not in examples]
        if column.dtype == TEXT and not any(_holds(column, mark) for mark in marks):
            continue
        text = as_text(column[stored_numbers(column).isna()])
        point, comma = matches(text, NUMBER["."]), matches(text, NUMBER[","])
        if 2 * (point | comma).sum() < text.count():
            continue
        either = point & comma
        readings = {
            ".": point & ~comma,
            ",": comma & ~point,
            "1.234": either & text.str.contains(".", regex=False, na=False),
            "1,234": either & text.str.contains(",", regex=False, na=False),
        }
        for reading, found in readings.items():
            if found.any():
                row = found.idxmax()
                examples.setdefault(reading, f"{text[row]!r} (column {name!r}, row {row})")
    return _settle_mark(examples, separator)


def _settle_mark(examples: dict[str, str], separator: str | None) -> str | None:
    remedy = "Pass --decimal . or --decimal ," + (" --separator ," if separator == "," else "")
    if "." in examples and "," in examples:
        raise DataError(
            f"The numbers mix decimal points, as in {examples['.']}, with decimal commas, "
            f"as in {examples[',']}. Correct the odd ones. {remedy} to have them named."
        )
    if "," in examples:
        return ","
    # Where commas separate the cells, a point does not group thousands.
    unclear = examples.get("1,234") or (separator != "," and examples.get("1.234"))
    if unclear and "." not in examples:
        raise DataError(
            f"The mark in {unclear} may start the decimals or group the thousands. "
            f"{remedy} to name the decimal mark."
        )
    return "." if "." in examples else None
