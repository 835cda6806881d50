"""Read a table from CSV, TSV, Excel or Parquet. Where a file can be read in two ways, say so and stop."""

import re
from dataclasses import replace
from os import PathLike
from pathlib import Path

import pandas as pd
import pyarrow
import pyarrow.parquet

from ..errors import DataError
from .cells import TEXT, decimal_mark, is_number
from .delimited import read_delimited
from .excel import read_sheet
from .layout import extent, find_start, has_header, sample
from .table import Table, column_names


def read_table(
    path: str | PathLike[str],
    *,
    encoding: str | None = None,
    skip_rows: int = 0,
    separator: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    sheet: str | int | None = None,
) -> Table:
    """Read a file, or a folder of Parquet files. An option left out is worked out from the content.

    An ambiguous file raises a `DataError` that names the option which settles it.

    >>> read_table("people.csv").numbers["weight"].tolist()  # doctest: +SKIP
    [77.5, 58.0]
    """
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    try:
        if decimal not in (None, ".", ","):
            raise DataError(f"--decimal must be a point or a comma, not {decimal!r}.")
        if skip_rows < 0:
            raise DataError("--skip-rows cannot be negative.")
        path.stat()  # so that a missing file gets the same message in every format
        if suffix in (".xls", ".xlsb", ".ods", ".numbers"):
            raise DataError(f"{suffix} files cannot be read. Save the sheet as .xlsx or .csv.")
        if suffix in (".parquet", ".pq") or path.is_dir():
            _refuse("Parquet", encoding=encoding, separator=separator, header=header, sheet=sheet)
            _refuse("Parquet", skip_rows=skip_rows or None)
            table = _read_parquet(path)
        elif suffix in (".xlsx", ".xlsm"):
            _refuse("Excel", encoding=encoding, separator=separator)
            table = _lay_out(read_sheet(path, sheet)[skip_rows:], skip_rows, header)
        else:
            _refuse("text", sheet=sheet)
            table = _read_text(path, encoding, skip_rows, separator, decimal, header)
        if table.cells.empty:
            raise DataError("There are no rows of data.")
        numbered = table.cells.set_axis(table.cells.index + table.first_row)
        return replace(
            table, path=path.absolute(), decimal=decimal or decimal_mark(numbered, table.separator)
        )
    except OSError as error:
        raise DataError(f"{path}: {error.strerror or error}.") from error
    except DataError as error:
        raise DataError(f"{path}: {error}") from error.__cause__


def _refuse(kind: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise DataError(f"--{name.replace('_', '-')} does not apply to {kind} files.")


def _read_parquet(path: Path) -> Table:
    try:
        stored = pyarrow.parquet.read_table(path)
    except pyarrow.ArrowException as error:
        raise DataError(f"This is not a readable Parquet file or folder ({error}).") from error
    # Arrow's own types keep large integers exact beside missing cells.
    return Table.from_frame(stored.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True))


def _read_text(
    path: Path,
    encoding: str | None,
    skip_rows: int,
    separator: str | None,
    decimal: str | None,
    header: bool | None,
) -> Table:
    rows, found = read_delimited(path, encoding, skip_rows, separator, decimal)
    if separator is None and found == ",":
        _check_commas_separate(rows, header)
    table = _lay_out(rows, skip_rows, header)
    return replace(table, cells=table.cells.astype(TEXT), separator=found)


def _check_commas_separate(rows: list[list[str]], header: bool | None) -> None:
    """Stop where the commas that split the rows could just as well be decimal commas."""
    filled = sample(rows)
    if len(filled) < 2:
        return
    top, *below = [",".join(row).strip() for row in filled[find_start(filled) :]]
    for rival in ";\t":
        if all(rival in line for line in (top, *below)):
            raise DataError(f"Both ',' and {rival!r} may separate the cells. Pass --separator.")
    # "weight, kg" is one name; "height,weight" is two.
    has_two_names = re.search(r",\S", top) and (header or not is_number(top))
    if has_two_names or not all(re.fullmatch(r"-?\d+(,\d+)?|NA", line) for line in below):
        return
    if example := next((line for line in below if "," in line), None):
        raise DataError(
            f"{example!r} may be two columns or one number. Pass --separator , for two columns, --decimal , "
            "if the comma starts the decimals, or --separator tab --decimal . if it groups the thousands."
        )


def _lay_out(rows: list[list], skipped: int, header: bool | None) -> Table:
    """The table among the rows that follow the first `skipped` of a file."""
    extents = [extent(row) for row in rows]
    if not any(extents):
        raise DataError("There are no rows of data" + (f" after --skip-rows {skipped}." if skipped else "."))
    start = find_start(rows) if header is not False else next(at for at, size in enumerate(extents) if size)
    end = max(position for position, size in enumerate(extents) if size) + 1
    rows, first_row, width = rows[start:end], skipped + start + 1, max(extents[start:end])
    _check_widths(rows, first_row, header)
    notes = [f"The rows above row {first_row} were skipped as a title."] if any(extents[:start]) else []
    if header is None:
        header = has_header(rows, first_row)
        if not header:
            notes.append(f"Row {first_row} was read as data. If it holds names, pass --header.")
    rows = [row if len(row) == width else (row + [""] * width)[:width] for row in rows]
    headings = [str(cell) for cell in rows.pop(0)] if header else column_names([""] * width)
    cells = pd.DataFrame(rows, columns=column_names(headings), dtype=object)
    return Table(cells, tuple(headings), first_row + header, notes=tuple(notes))


def _check_widths(rows: list[list], first_row: int, header: bool | None) -> None:
    """Stop at a title that was not skipped, and at a row whose cells may have slipped into other columns."""
    top = rows[0]
    if header is None and extent(top) == 1 and _is_title(rows):
        below = next(position for position, row in enumerate(rows) if extent(row) > 1)
        raise DataError(
            f"Row {first_row} ({top[0]}) is narrower than the table. If it is a title, pass --skip-rows "
            f"{first_row + below - 1}; if not, pass --header or --no-header."
        )
    needed = extent(top)
    for number, row in enumerate(rows, start=first_row):
        if len(row) != len(top) and extent(row) and (len(row) < needed or extent(row) > len(top)):
            raise DataError(
                f"Row {number} has {len(row)} cell(s), but row {first_row} has {len(top)}. Correct the row, "
                "or pass --separator, --decimal or (for a title above the table) --skip-rows."
            )


def _is_title(rows: list[list]) -> bool:
    below = sample(rows)[1:]
    return not is_number(rows[0][0]) and 2 * sum(extent(row) > 1 for row in below) > len(below)
