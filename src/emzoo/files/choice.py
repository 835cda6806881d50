"""Choose the columns and rows of a table that a fit should see, and say what was left out."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..errors import DataError
from .column import Column
from .kinds import YES_OR_NO, reason_to_leave_out
from .surveys import metadata_columns
from .table import Table, folded, tidy, without
from .totals import may_end_in_total, totals_rows


@dataclass(frozen=True, eq=False)
class Choice:
    """The data for a fit, and an account of the rest."""

    frame: pd.DataFrame
    """Numbers or trimmed text, NaN where missing. The index gives positions in the table."""
    reserved: pd.DataFrame
    """The reserved columns, on the same rows."""
    left_out: dict[str, str]
    """Column name to reason."""
    notes: tuple[str, ...]
    """Sentences for the user about the reading and about rows that were left out."""

    @property
    def used(self) -> list[str]:
        """The names of the columns in `frame`."""
        return list(self.frame.columns)


def choose_columns(
    table: Table | pd.DataFrame,
    requested: Sequence[str] | None,
    *,
    allow_text: bool,
    reserved: Sequence[str] = (),
    allow_empty: bool = False,
    mixed: bool = False,
    measured: Collection[str] = (),
    labels: Collection[str] = (),
    missing: Mapping[str, Sequence[Any]] | None = None,
    steps: bool = False,
    sequence: str | None = None,
) -> Choice:
    """Take the `requested` columns, in that order and spelling, or else all that hold measurements.

    `reserved` names columns with another job, such as row weights.
    `allow_text` reads the columns as categories; with `mixed`, only those that hold no measurements.
    `measured` and `labels` name columns that are such, whatever they hold.
    `missing` maps columns to the codes that mean a missing cell.
    `allow_empty` admits a requested column without a value, which rows to predict may well have.
    With `steps`, a blank row is a missing step, unless it parts two values of the `sequence` column.

    >>> people = pd.DataFrame({"id": [7, 8], "sex": ["M", "F"], "height": [182, 161]})
    >>> choice = choose_columns(people, None, allow_text=False)
    >>> choice.used, choice.left_out["sex"]
    (['height'], "text, such as 'M'")
    """
    if isinstance(table, pd.DataFrame):
        table = Table.from_frame(table)
    set_aside, used = find_columns(table, reserved), find_columns(table, requested or ())
    if both := [name for name in used if name in set_aside]:
        raise DataError(f"Column {both[0]!r} cannot both be fitted and serve as weights or labels.")
    codes = {name: each for given, each in (missing or {}).items() for name in find_columns(table, [given])}
    columns = {name: Column.read(table, name, codes.get(name, ()), name in used) for name in table.cells}
    rows, blank, notes = _observations(table, columns)
    columns = {name: column.on(rows) for name, column in columns.items()}
    if requested:
        left_out = {name: "not requested" for name in columns if name not in used}
    else:
        known = folded([*set_aside, *measured, *labels])
        unknown = [column for name, column in columns.items() if name.casefold() not in known]
        left_out = _unfit_columns(table, unknown, allow_text)
        if len(left_out) + len(set_aside) == len(
            columns
        ):  # with no measurement beside them, they are the data
            left_out = {name: reason for name, reason in left_out.items() if reason != YES_OR_NO}
        used = {name: name for name in columns if name not in left_out and name not in set_aside}
    left_out |= dict.fromkeys(set_aside, "reserved for another use")
    if not used:
        reasons = "; ".join(f"{name!r}: {reason}" for name, reason in left_out.items())
        hint = " If the file has several columns, pass --separator." if len(left_out) == 1 else ""
        raise DataError(f"No column is left to fit ({reasons}). Name the columns with --columns.{hint}")
    empty = [name for name in used if columns[name].text.isna().all()]
    if empty and not allow_empty:
        raise DataError(f"Column {empty[0]!r} is empty.")

    if unobserved := pd.DataFrame({name: columns[name].text.isna() for name in used}).all(axis=1).sum():
        notes.append(f"{unobserved} row(s) have no value in any column used, and count as missing.")

    def clean(name: str) -> pd.Series:
        column, key = columns[name], name.casefold()
        if key in folded(labels):
            return column.as_labels()
        if key in folded(measured) or not (allow_text or name in set_aside):
            values = column.as_measurements()
        elif mixed or name in set_aside:
            values = column.as_either(bool(requested))
        else:
            values = column.as_answers(bool(requested))
        notes.extend(_column_notes(column, values))
        return values

    frame = pd.DataFrame({shown: clean(name) for name, shown in used.items()}, copy=False)
    extra = pd.DataFrame({shown: clean(name) for name, shown in set_aside.items()}, index=rows)
    missing_steps = (
        _missing_steps(blank, rows, extra[tidy(sequence)] if sequence else None) if steps else blank[:0]
    )
    notes += _blank_notes(missing_steps + table.first_row, blank.difference(missing_steps) + table.first_row)
    if len(missing_steps):
        frame, extra = frame.reindex(rows.union(missing_steps)), extra.reindex(rows.union(missing_steps))
    return Choice(frame, extra, left_out, (*table.notes, *notes))


def find_columns(table: Table, wanted: Sequence[str]) -> dict[str, str]:
    """The table's name for each wanted column, mapped to the caller's spelling."""
    names, found, by_folding = list(table.cells), {}, defaultdict(list)
    headings = Counter(map(tidy, table.headings))
    for name in names:
        by_folding[name.casefold()].append(name)
    for spelling in map(tidy, wanted):
        alike = by_folding[spelling.casefold()]
        candidates = [spelling] if spelling in alike else alike
        if not candidates:
            read_as = f" The file was read as {table.encoding}; see --encoding." if table.encoding else ""
            raise DataError(f"There is no column {spelling!r}. The columns are: {', '.join(names)}.{read_as}")
        if len(candidates) > 1 or headings[candidates[0]] > 1:
            raise DataError(f"Several columns are named {spelling!r}. Give them different names.")
        if candidates[0] in found:
            raise DataError(f"Column {spelling!r} is named twice.")
        found[candidates[0]] = spelling
    return found


def _observations(table: Table, columns: dict[str, Column]) -> tuple[pd.Index, pd.Index, list[str]]:
    """The positions of the rows that are neither blank nor totals, those of the blank ones, and notes."""
    unfilled = table.cells[table.text.isna().all(axis=1)]
    blank = pd.Index([at for at, *cells in unfilled.itertuples() if all(map(_is_blank, cells))], dtype=int)
    numbers = pd.DataFrame({name: column.numbers for name, column in columns.items()}, copy=False)
    totals = totals_rows(without(table.text, blank), numbers := without(numbers, blank))
    numbers = without(numbers, totals)
    if (rows := numbers.index).empty:
        raise DataError("There are no rows of data.")
    notes = [f"Row {table.first_row + at} was left out as a totals row: {why}." for at, why in totals.items()]
    if may_end_in_total(numbers):
        notes.append(
            f"Row {table.first_row + rows[-1]} equals the sum of the rows above, perhaps by chance. "
            "It was kept; delete it if it is a total."
        )
    return rows, blank, notes


def _is_blank(cell: object) -> bool:
    return isinstance(cell, str) and not cell.strip()


def _missing_steps(blank: pd.Index, rows: pd.Index, sequences: pd.Series | None) -> pd.Index:
    """The blank rows that lie within a sequence. A file with one after every row is only double-spaced."""
    if len(rows) > 2 and (rows[1:] - rows[:-1] == 2).all():
        return blank[:0]
    if sequences is None:
        return blank[blank < rows[-1]]
    codes = pd.Series(pd.factorize(sequences)[0], index=rows).reindex(rows.union(blank))
    return blank[(codes.ffill() == codes.bfill())[blank]]


def _blank_notes(kept: pd.Index, dropped: pd.Index) -> list[str]:
    fates = (
        (
            kept,
            "count as missing steps",
            "Delete those that are none, or tell sequences apart with --sequence.",
        ),
        (dropped, "were left out", "Write NA to keep a row as missing."),
    )
    return [
        f"{len(rows)} blank row(s) {fate}, the first at row {rows[0]}. {advice}"
        for rows, fate, advice in fates
        if len(rows)
    ]


def _unfit_columns(table: Table, columns: list[Column], allow_text: bool) -> dict[str, str]:
    headings = dict(zip(table.cells, table.headings, strict=True))
    metadata, reasons = metadata_columns(list(table.cells)), {}
    for column in columns:
        # Formulas that failed say nothing of what a column is for.
        failures = column.failures.index
        text, numbers = without(column.text, failures), without(column.numbers, failures)
        if column.name in metadata:
            reasons[column.name] = "a survey tool's own record"
        elif text.count() or failures.empty:
            reason = reason_to_leave_out(headings[column.name], text, numbers, allow_text, bool(column.unit))
            reasons |= {column.name: reason} if reason else {}
    return reasons


def _column_notes(column: Column, values: pd.Series) -> list[str]:
    if pd.api.types.is_numeric_dtype(values):
        return [f"Column {column.name!r} was read {column.unit}."] if column.unit else []
    seen: dict[str, str] = {}
    for label in map(str, values.dropna().unique()):
        if (other := seen.setdefault(label.casefold().rstrip("."), label)) != label:
            return [
                f"Column {column.name!r} has both {other!r} and {label!r}. "
                "They count as different categories."
            ]
    return []
