"""Rows of cells from and to an Excel workbook."""

import datetime
import math
import re
import warnings
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

from ..errors import DataError

MAX_ROWS, MAX_COLUMNS, MAX_CHARACTERS = 1_048_576, 16_384, 32_767
EXACT_DIGITS = 15


def read_sheet(path: Path, sheet: str | int | None) -> list[list[Any]]:
    """The rows of the sheet with that name or number (from 1), or else of the only one with data.

    >>> read_sheet(Path("people.xlsx"), "2024")  # doctest: +SKIP
    [['height', 'weight'], [182, 77.5]]
    """
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about styles and the like
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            for page in book.worksheets:
                page.reset_dimensions()  # some programs record a wrong size, which would cut rows off
            rows = [[_shown(cell) for cell in row] for row in _choose_sheet(book.worksheets, sheet).rows]
    except (DataError, OSError):
        raise
    except Exception as error:  # a damaged workbook fails in zip, XML or openpyxl code, each in its own way
        raise DataError(f"This is not a readable Excel workbook ({error}).") from error
    width = max(map(len, rows), default=0)
    return [row + [""] * (width - len(row)) for row in rows]


def _choose_sheet(pages: list[Any], wanted: str | int | None) -> Any:
    titles = ", ".join(repr(page.title) for page in pages)
    if wanted is None:
        filled = [page for page in pages if any(cell is not None for row in page.values for cell in row)]
        if len(filled) > 1:
            raise DataError(f"Several sheets hold data. Choose one of {titles} with --sheet.")
        return (filled or pages)[0]
    by_number = {str(number): page for number, page in enumerate(pages, start=1)}
    by_title = {page.title.strip().casefold(): page for page in pages}
    page = (by_number | by_title).get(str(wanted).strip().casefold())
    if page is None:
        raise DataError(f"There is no sheet {wanted!r}. Choose one of {titles} with --sheet.")
    return page


def _shown(cell: Any) -> Any:
    """A cell's value, with the leading zeros that a format such as 00000 gives an ID."""
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))
    return "" if cell.value is None else cell.value


def write_sheet(path: Path, rows: Sequence[Sequence[Any]]) -> None:
    """Write rows as a workbook in which text is always text, never a formula. None is an empty cell.

    >>> write_sheet(Path("out.xlsx"), [["note"], ["=1+1"]])  # doctest: +SKIP
    """
    # Refuse before starting: openpyxl would write a workbook that Excel cannot open, or cut text short.
    if len(rows) > MAX_ROWS or len(rows[0]) > MAX_COLUMNS:
        raise DataError("The table is larger than an Excel sheet. Write .csv or .parquet instead.")
    if any(isinstance(value, str) and len(value) > MAX_CHARACTERS for row in rows for value in row):
        raise DataError("A text is longer than an Excel cell can hold. Write .csv or .parquet instead.")
    book = openpyxl.Workbook(write_only=True)
    page = book.create_sheet("data")
    for row in rows:
        page.append([value if _fits_excel(value) else _text_cell(page, str(value)) for value in row])
    book.save(path)


def _fits_excel(value: Any) -> bool:
    if isinstance(value, int):
        return abs(value) < 10**EXACT_DIGITS
    if isinstance(value, Decimal):
        return len(value.normalize().as_tuple().digits) <= EXACT_DIGITS
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return getattr(value, "tzinfo", None) is None
    return value is None


def _text_cell(page: Any, text: str) -> Any:
    cell = WriteOnlyCell(page, ILLEGAL_CHARACTERS_RE.sub(lambda found: f"_x{ord(found[0]):04X}_", text))
    cell.data_type = "s"
    return cell
