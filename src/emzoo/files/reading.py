"""Read a table from CSV, TSV, Excel or Parquet. Where a file can be read in two ways, say so and stop."""

import re
from dataclasses import replace
from os import PathLike
from pathlib import Path

import pandas as pd

from ..errors import DataError
from .cells import TEXT, decimal_mark, is_number
from .delimited import Lines, read_text
from .excel import read_sheet
from .layout import extent, find_start, has_header, sample
from .surveys import count_header_rows, has_subheadings
from .table import Table, column_names

HEAD_ROWS = 1_000
"""So many rows of a text file settle its layout, if all the others are like the last of them."""


def read_table(
    path: str | PathLike[str],
    *,
    encoding: str | None = None,
    skip_rows: int = 0,
    separator: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    header_rows: int | None = None,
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
        if header_rows is not None and (header_rows < 1 or header is False):
            raise DataError("--header-rows must be 1 or more. For none, pass --no-header alone.")
        path.stat()  # so that a missing file gets the same message in every format
        if suffix in (".xls", ".xlsb", ".ods", ".numbers"):
            raise DataError(f"{suffix} files cannot be read. Save the sheet as .xlsx or .csv.")
        if suffix in (".parquet", ".pq") or path.is_dir():
            _refuse("Parquet", encoding=encoding, separator=separator, header=header, sheet=sheet)
            _refuse("Parquet", skip_rows=skip_rows or None, header_rows=header_rows)
            from .parquet import read_parquet  # slow to import

            table = Table.from_frame(read_parquet(path))
        elif suffix in (".xlsx", ".xlsm"):
            _refuse("Excel", encoding=encoding, separator=separator)
            table = _lay_out(read_sheet(path, sheet)[skip_rows:], skip_rows, header, header_rows)
        else:
            _refuse("text", sheet=sheet)
            text, encoding = read_text(path, encoding)
            lines = Lines(text, skip_rows, separator, decimal)
            table = _lay_out_text(lines, header, header_rows, is_separator_given=separator is not None)
            cells = table.cells.astype(TEXT)
            table = replace(table, cells=cells, separator=lines.separator, encoding=encoding)
        if table.cells.empty:
            raise DataError("There are no rows of data.")
        numbered = table.cells.set_axis(table.cells.index + table.first_row)
        mark = decimal or decimal_mark(numbered, table.separator)
        return replace(table, path=path.absolute(), decimal=mark or ".", is_decimal_known=mark is not None)
    except OSError as error:
        raise DataError(f"{path}: {error.strerror or error}.") from error
    except DataError as error:
        raise DataError(f"{path}: {error}") from error.__cause__


def _refuse(kind: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise DataError(f"--{name.replace('_', '-')} does not apply to {kind} files.")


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


def _lay_out_text(
    lines: Lines, header: bool | None, header_rows: int | None, is_separator_given: bool
) -> Table:
    head = lines.rows(HEAD_ROWS)
    table = _in_bulk(lines, head, header, header_rows) if lines.has_more else None
    rows = lines.rows() if lines.has_more and table is None else head
    if lines.separator == "," and not is_separator_given:
        _check_commas_separate(rows, header)
    return table or _lay_out(rows, lines.skipped, header, header_rows)


def _in_bulk(
    lines: Lines, head: list[list[str]], header: bool | None, header_rows: int | None
) -> Table | None:
    """The table, if the rows after the `head` only add to it. Otherwise each of them has to be looked at."""
    try:
        table = _lay_out(head, lines.skipped, header, header_rows)
    except DataError:
        return None
    names = table.cells.columns
    if len(head[-1]) < len(names) or (columns := lines.rest(len(head[-1]))) is None:
        return None
    rest = columns.to_pandas(types_mapper=lambda _: TEXT)
    if any(rest[name].str.strip().ne("").any() for name in rest.columns[len(names) :]):
        return None
    end = next((at + 1 for at in reversed(range(len(rest))) if extent([x[at].as_py() for x in columns])), 0)
    cells = [table.cells.astype(TEXT), rest.iloc[:end, : len(names)].set_axis(names, axis=1)]
    return replace(table, cells=pd.concat(cells, ignore_index=True))


def _lay_out(rows: list[list], skipped: int, header: bool | None, header_rows: int | None) -> Table:
    """The table among the rows that follow the first `skipped` of a file."""
    extents = [extent(row) for row in rows]
    if not any(extents):
        raise DataError("There are no rows of data" + (f" after --skip-rows {skipped}." if skipped else "."))
    start = next(position for position, size in enumerate(extents) if size)
    if header_rows or (header is not False and has_subheadings(rows[start:])):
        header = True
    elif header is not False:
        start = find_start(rows)
    end = max(position for position, size in enumerate(extents) if size) + 1
    rows, first_row, width = rows[start:end], skipped + start + 1, max(extents[start:end])
    _check_widths(rows, first_row, header)
    notes = [f"The rows above row {first_row} were skipped as a title."] if any(extents[:start]) else []
    if header is not False:
        header_rows = header_rows or count_header_rows(rows, first_row)
    if header is False or (header is None and header_rows == 1 and not has_header(rows, first_row)):
        header_rows = 0
        notes += [f"Row {first_row} was read as data. If it holds names, pass --header."] * (header is None)
    rows = [row if len(row) == width else (row + [""] * width)[:width] for row in rows]
    above, rows = rows[:header_rows], rows[header_rows:]
    if len(above) > 1:
        last = first_row + len(above) - 1
        notes.append(f"Rows {first_row} to {last} were read as the header. If not, pass --header-rows.")
    # A question that spans several columns is written once, and its parts are named in the next row.
    headings = [str(next((x for x in cells if x != ""), "")) for cells in zip(*above, strict=True)]
    headings = headings or column_names([""] * width)
    cells = pd.DataFrame(rows, columns=column_names(headings), dtype=object)
    return Table(cells, tuple(headings), first_row + len(above), notes=tuple(notes))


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
