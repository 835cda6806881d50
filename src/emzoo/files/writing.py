"""Write outputs whole or not at all, never over an input, and with the input's cells as they were."""

import codecs
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.compute

from ..errors import DataError
from .cells import TEXT, is_number, matches, plain_numbers, stored_numbers
from .excel import EXACT_DIGITS, write_sheet
from .kinds import are_sections, is_numeric
from .table import Table, folded, unused_name

FilePath = str | os.PathLike[str]
SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
BLOCK_ROWS = 2**16
FORMULA = re.compile(r"\s*[-+=@].*\S|[\t\r]", re.DOTALL)
# Digits that would not survive as a number: a leading zero or plus, or more than Excel keeps.
CODE = rf"0\d.*|\+\d+|-?\d{{{EXACT_DIGITS + 1},}}"


def check_output(path: FilePath, inputs: Iterable[FilePath] = ()) -> Path:
    """The real location of an output. Call it before long work, to refuse early what cannot be written.

    >>> check_output("data.csv", inputs=["./data.csv"])  # doctest: +SKIP
    Traceback (most recent call last):
    DataError: Writing data.csv would change the input ./data.csv. Choose another output.
    """
    target = Path(os.path.realpath(Path(path).expanduser()))
    # The folders above count too, since a Parquet input can be a folder.
    existing = [place for place in (target, *target.parents) if os.path.exists(place)]
    for source in inputs:
        location = Path(source).expanduser()
        if location.exists() and any(map(location.samefile, existing)):
            raise DataError(f"Writing {path} would change the input {source}. Choose another output.")
    if target in existing and not target.is_file():
        raise DataError(f"Cannot write {path}: it is not a regular file.")
    if not os.path.isdir(target.parent):
        raise DataError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise DataError(f"Cannot write {path}: the folder {target.parent} is read-only.")
    return target


def check_suffix(path: FilePath) -> str:
    """The suffix of an output table, which chooses its format.

    >>> check_suffix("labelled.XLSX")
    '.xlsx'
    """
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise DataError(f"Cannot write {path}: the name must end in one of {', '.join(SUFFIXES)}.")
    return suffix


@contextmanager
def atomic_write(path: FilePath, *, inputs: Iterable[FilePath] = ()) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block ends well and vanishes if it does not.

    >>> with atomic_write("report.html", inputs=["people.csv"]) as draft:  # doctest: +SKIP
    ...     draft.write_text("<p>Done</p>")
    """
    target = check_output(path, inputs)
    # Beside the target, for an atomic rename; with its suffix, for writers that choose a format by it.
    draft = target.with_name(f".emzoo-{secrets.token_hex(8)}{Path(path).suffix}")
    try:
        draft.touch(exist_ok=False)
        if target.exists():
            shutil.copymode(target, draft)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        if os.path.exists(draft):
            draft.unlink()


def write_table(
    path: FilePath,
    table: Table | pd.DataFrame,
    added: pd.DataFrame,
    *,
    inputs: Iterable[FilePath] = (),
    labels: Collection[str] = (),
) -> None:
    """Write a table with `added` columns, whose index gives positions in it; other rows get empty cells.

    The suffix chooses the format. The table's own file counts among the `inputs`.
    The columns in `labels` stay text, even if they look like numbers.

    >>> added = pd.DataFrame({"component": [1, 0]}, index=choice.frame.index)  # doctest: +SKIP
    >>> write_table("labelled.xlsx", table, added)  # doctest: +SKIP
    """
    if isinstance(table, pd.DataFrame):
        table = Table.from_frame(table)
    suffix = check_suffix(path)
    added = _aligned(added, table)
    headings = [*table.headings, *added.columns]
    with atomic_write(path, inputs=[*inputs, table.path] if table.path else inputs) as draft:
        if suffix == ".parquet":
            columns = {name: _parquet_column(table, name, folded(labels)) for name in table.cells}
            pd.DataFrame(columns).join(added).to_parquet(draft, index=False)
        elif suffix == ".xlsx":
            columns = {name: _excel_column(table, name, folded(labels)) for name in table.cells}
            write_sheet(draft, [headings, *_rows(pd.DataFrame(columns).join(added))])
        else:
            separator = "\t" if suffix == ".tsv" else _csv_separator(table)
            _write_text(draft, headings, table.cells.join(added), separator, table.decimal)


def _aligned(added: pd.DataFrame, table: Table) -> pd.DataFrame:
    """The added columns under unused names, with a row for each of the table's."""
    names = list(table.cells)
    for name in added.columns:
        names.append(unused_name(str(name), names))
    added = added.set_axis(names[table.cells.shape[1] :], axis=1)
    # Nullable types, so that the missing cells do not turn component 1 into 1.0.
    nullable = dict.fromkeys(added.select_dtypes("integer"), "Int64")
    return added.astype(nullable).reindex(table.cells.index)


def _rows(frame: pd.DataFrame) -> list[list[Any]]:
    return frame.astype(object).where(frame.notna(), None).to_numpy().tolist()


def _csv_separator(table: Table) -> str:
    """Semicolons stay, so that the output opens in the spreadsheet that saved the input."""
    return ";" if table.separator == ";" or (table.decimal == "," and table.separator != ",") else ","


def _write_text(path: Path, headings: list[str], cells: pd.DataFrame, separator: str, decimal: str) -> None:
    """As the `csv` module writes, but a column of a block at a time."""
    words = [pd.Series(headings, dtype=TEXT), *(x for _, x in cells.items() if x.dtype.kind not in "iuf")]
    with path.open("wb") as file:
        # Excel needs the byte-order mark to recognise UTF-8.
        if any(not _is_ascii(_as_written(x, decimal)) for x in words):
            file.write(codecs.BOM_UTF8)
        file.write(separator.join(_as_fields(words[0], separator, decimal)).encode() + b"\r\n")
        for first in range(0, len(cells), BLOCK_ROWS):
            block = cells.iloc[first : first + BLOCK_ROWS]
            fields = [pyarrow.array(_as_fields(x, separator, decimal)) for _, x in block.items()]
            between, end, nothing = pyarrow.array([separator, "\r\n", ""], pyarrow.large_string())
            lines = pyarrow.compute.binary_join_element_wise(*fields, between)
            lines = pyarrow.chunked_array(pyarrow.compute.binary_join_element_wise(lines, nothing, end))
            whole = pyarrow.LargeListArray.from_arrays([0, len(lines)], lines.combine_chunks())
            file.write(pyarrow.compute.binary_join(whole, nothing)[0].as_buffer())


def _is_ascii(text: pd.Series) -> bool:
    return pyarrow.compute.all(pyarrow.compute.string_is_ascii(pyarrow.array(text)), min_count=0).as_py()


def _as_written(cells: pd.Series, decimal: str) -> pd.Series:
    if cells.dtype.kind == "f":
        cells = pd.Series(cells.to_numpy(float, na_value=np.nan), cells.index, copy=False)
        text = pd.Series(pd.array(pyarrow.array(cells).cast(pyarrow.large_string()), TEXT), cells.index)
        if (cells == cells.round()).any():
            text = text.mask(matches(text, r"-?\d+"), text + ".0")
        return text if decimal == "." else text.str.replace(".", decimal)
    if cells.dtype == TEXT or cells.dtype.kind in "iu":
        return cells.astype(TEXT)
    texts = [str(x).replace(".", decimal) if isinstance(x, float) else str(x) for x in cells.astype(object)]
    return pd.Series(texts, cells.index, TEXT).where(cells.notna())


def _as_fields(cells: pd.Series, separator: str, decimal: str) -> pd.Series:
    """Quoted where that is needed, and with an apostrophe before what a spreadsheet would run."""
    text = _as_written(cells, decimal).fillna("")
    are_numbers = cells.dtype.kind in "iuf" or (
        (numbers := plain_numbers(text, decimal)) is not None and np.isfinite(numbers).all()
    )
    if not are_numbers:
        suspects = text[~matches(text, r"(?s:[!-*,.-<>?A-~].*)|-[0-9]+(?:[.,][0-9]+)?|")]
        if formulas := [at for at, x in suspects.items() if FORMULA.match(x) and not is_number(x)]:
            text = text.mask(text.index.isin(formulas), "'" + text)
    if are_numbers and separator != decimal:
        return text
    needs_quotes = text.str.contains(f'["{separator}\r\n]')
    return text.mask(needs_quotes, '"' + text.str.replace('"', '""') + '"') if needs_quotes.any() else text


def _holds_quantities(table: Table, name: str, labels: set[str]) -> bool:
    """Whether a column of a text file holds numbers that lose nothing by being stored as such."""
    text, numbers = table.text[name], table.numbers[name]
    are_names = name.casefold() in labels or matches(text, CODE).any() or are_sections(text, numbers)
    return text.notna().any() and is_numeric(text, numbers) and not are_names


def _excel_column(table: Table, name: str, labels: set[str]) -> pd.Series:
    cells, numbers = table.cells[name], table.numbers[name]
    if cells.dtype == TEXT and _holds_quantities(table, name, labels):
        cells = cells.astype(object).mask(numbers.notna(), numbers)
    return cells.mask(cells.astype(object).map(lambda cell: isinstance(cell, str) and not cell))


def _parquet_column(table: Table, name: str, labels: set[str]) -> pd.Series:
    """Parquet gives a column one type: numbers or dates if every cell is one, and otherwise text."""
    cells, text, numbers = table.cells[name], table.text[name], table.numbers[name]
    if cells.dtype not in (TEXT, object):
        return cells
    may_convert = cells.dtype == TEXT or stored_numbers(cells).count() == text.count()
    if may_convert and numbers.count() == text.count() and _holds_quantities(table, name, labels):
        return numbers.astype("Int64") if matches(text.dropna(), r"-?\d+").all() else numbers
    values = cells.mask(cells == "")
    return values if values.dropna().map(type).nunique() == 1 else values.astype(TEXT)
