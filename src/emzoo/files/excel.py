"""Rows of cells from and to an Excel workbook."""

import datetime
import math
import re
import warnings
import zipfile
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import DataError

MAX_ROWS, MAX_COLUMNS, MAX_CHARACTERS = 1_048_576, 16_384, 32_767
EXACT_DIGITS = 15
# Beside formulas with true values, so many may all come to 0 by chance.
FEW_ZEROS = 3


class Uncalculated(str):
    """A formula for which the workbook holds no value."""


def read_sheet(path: Path, sheet: str | int | None) -> list[list[Any]]:
    """The rows of the sheet with that name or number (from 1), or else of the only one with data.

    >>> read_sheet(Path("people.xlsx"), "2024")  # doctest: +SKIP
    [['height', 'weight'], [182, 77.5]]
    """
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about styles and the like
            page = _choose_sheet(_pages(file, data_only=False), sheet)
            rows = [[_shown(cell) for cell in row] for row in page.rows]
            if any(isinstance(cell, Uncalculated) for row in rows for cell in row):
                _fill_in_values(rows, file, page.title)
    except (DataError, OSError):
        raise
    except Exception as error:  # a damaged workbook fails in zip, XML or openpyxl code, each in its own way
        raise DataError(f"This is not a readable Excel workbook ({error}).") from error
    width = max(map(len, rows), default=0)
    return [row + [""] * (width - len(row)) for row in rows]


def _pages(file: BinaryIO, data_only: bool) -> list[Any]:
    import openpyxl  # here and below, so that other files do not wait for it

    pages = openpyxl.load_workbook(file, read_only=True, data_only=data_only).worksheets
    for page in pages:
        page.reset_dimensions()  # some programs record a wrong size, which would cut rows off
    return pages


def _fill_in_values(rows: list[list[Any]], file: BinaryIO, title: str) -> None:
    """Replace each formula by its stored value, where it has a true one."""
    page = next(page for page in _pages(file, data_only=True) if page.title == title)
    columns: dict[int, dict[int, Any]] = {}
    for number, (row, stored) in enumerate(zip(rows, page.rows, strict=True)):
        for place, cell in enumerate(stored):
            # An empty result is marked as text; no result is not.
            if isinstance(row[place], Uncalculated) and (cell.value is not None or cell.data_type == "str"):
                columns.setdefault(place, {})[number] = _shown(cell)
    # A program that cannot calculate stores 0, and asks Excel to. openpyxl shows that flag as always set.
    with zipfile.ZipFile(file) as archive:
        books = [archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml")]
    is_put_off = any(re.search(rb"""fullCalcOnLoad=["'](1|true)""", book) for book in books)
    zeros = [place for place, values in columns.items() if all(value == 0 for value in values.values())]
    for place, values in columns.items():
        if not (is_put_off and place in zeros and (len(zeros) == len(columns) or len(values) > FEW_ZEROS)):
            for number, value in values.items():
                rows[number][place] = value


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
    if cell.data_type == "f":
        return Uncalculated(cell.value if isinstance(cell.value, str) else getattr(cell.value, "text", "="))
    if isinstance(cell.value, datetime.time) and re.fullmatch(r"mm?:ss(\.0+)?", cell.number_format):
        return datetime.datetime.combine(datetime.date.min, cell.value) - datetime.datetime.min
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
    import openpyxl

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
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    cell = WriteOnlyCell(page, ILLEGAL_CHARACTERS_RE.sub(lambda found: f"_x{ord(found[0]):04X}_", text))
    cell.data_type = "s"
    return cell
