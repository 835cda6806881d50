"""Choose the columns and rows of a table that a fit should see, and say what was left out."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from ..errors import DataError
from .cells import matches
from .kinds import FEW_CATEGORIES, is_numeric, reason_to_leave_out
from .table import Table, tidy
from .totals import may_end_in_total, totals_rows

TRUTH_VALUES = {"true": 1, "false": 0}


@dataclass(frozen=True, eq=False)
class Choice:
    """The data for a fit, and an account of the rest."""

    frame: pd.DataFrame
    """Numbers or trimmed text, NaN where missing. The index gives positions in the table."""
    reserved: pd.DataFrame
    """The reserved columns, cleaned likewise, on the same rows."""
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
) -> Choice:
    """Take the `requested` columns, in that order and spelling, or else all that hold measurements.

    `allow_text` admits text as categories. `reserved` names columns with another job, such as row weights.
    `allow_empty` admits a requested column without a value, which rows to predict may well have.

    >>> people = pd.DataFrame({"id": [7, 8], "sex": ["M", "F"], "height": [182, 161]})
    >>> choice = choose_columns(people, None, allow_text=False)
    >>> choice.used, choice.left_out["sex"]
    (['height'], "text, such as 'M'")
    """
    if isinstance(table, pd.DataFrame):
        table = Table.from_frame(table)
    rows, notes = _observations(table)
    set_aside = _find_columns(table, reserved)
    if requested:
        used = _find_columns(table, requested)
        if both := [name for name in used if name in set_aside]:
            raise DataError(f"Column {both[0]!r} cannot both be fitted and serve as weights or labels.")
        left_out = {name: "not requested" for name in table.cells if name not in used}
    else:
        left_out = _unfit_columns(table, rows, allow_text)
        used = {name: name for name in table.cells if name not in left_out and name not in set_aside}
    left_out |= dict.fromkeys(set_aside, "reserved for another use")
    if not used:
        reasons = "; ".join(f"{name!r}: {reason}" for name, reason in left_out.items())
        hint = " If the file has several columns, pass --separator." if len(left_out) == 1 else ""
        raise DataError(f"No column is left to fit ({reasons}). Name the columns with --columns.{hint}")
    empty = [name for name in used if table.text.loc[rows, name].isna().all()]
    if empty and not allow_empty:
        raise DataError(f"Column {empty[0]!r} is empty.")
    frame = {shown: _clean(table, name, rows, allow_text, bool(requested)) for name, shown in used.items()}
    extra = {shown: _clean(table, name, rows, True, False) for name, shown in set_aside.items()}
    if unobserved := table.text.loc[rows, list(used)].isna().all(axis=1).sum():
        notes.append(f"{unobserved} row(s) have no value in any column used, and count as missing.")
    notes += [note for name, column in frame.items() if (note := _spelling_note(name, column))]
    return Choice(pd.DataFrame(frame), pd.DataFrame(extra, index=rows), left_out, (*table.notes, *notes))


def _observations(table: Table) -> tuple[pd.Index, list[str]]:
    """The positions of the rows that are neither blank nor totals, and notes on those that are."""
    unfilled = table.cells[table.text.isna().all(axis=1)]
    blank = [position for position, *cells in unfilled.itertuples() if all(map(_is_blank, cells))]
    rows = table.cells.index.drop(blank)
    totals = totals_rows(table.text.loc[rows], table.numbers.loc[rows])
    rows = rows.drop(list(totals))
    if rows.empty:
        raise DataError("There are no rows of data.")
    notes = [f"Row {table.first_row + at} was left out as a totals row: {why}." for at, why in totals.items()]
    if may_end_in_total(table.numbers.loc[rows]):
        notes.append(
            f"Row {table.first_row + rows[-1]} equals the sum of the rows above, perhaps by chance. "
            "It was kept; delete it if it is a total."
        )
    if blank:
        notes.append(
            f"{len(blank)} blank row(s) were left out, the first at row {table.first_row + blank[0]}. "
            "Write NA to keep a row as missing."
        )
    return rows, notes


def _is_blank(cell: object) -> bool:
    return isinstance(cell, str) and not cell.strip()


def _find_columns(table: Table, wanted: Sequence[str]) -> dict[str, str]:
    """The table's name for each wanted column, mapped to the caller's spelling."""
    names, found = list(table.cells), {}
    headings = [tidy(heading) for heading in table.headings]
    for spelling in map(tidy, wanted):
        alike = [name for name in names if name.casefold() == spelling.casefold()]
        candidates = [spelling] if spelling in alike else alike
        if not candidates:
            raise DataError(f"There is no column {spelling!r}. The columns are: {', '.join(names)}.")
        if len(candidates) > 1 or headings.count(candidates[0]) > 1:
            raise DataError(f"Several columns are named {spelling!r}. Give them different names.")
        if candidates[0] in found:
            raise DataError(f"Column {spelling!r} is named twice.")
        found[candidates[0]] = spelling
    return found


def _unfit_columns(table: Table, rows: pd.Index, allow_text: bool) -> dict[str, str]:
    text, numbers = table.text.loc[rows], table.numbers.loc[rows]
    return {
        name: reason
        for name, heading in zip(table.cells, table.headings, strict=True)
        if (reason := reason_to_leave_out(heading, text[name], numbers[name], allow_text))
    }


def _clean(table: Table, name: str, rows: pd.Index, allow_text: bool, by_request: bool) -> pd.Series:
    text, numbers = table.text.loc[rows, name], table.numbers.loc[rows, name]
    words = text[numbers.isna()].dropna()
    if words.empty:
        if allow_text and (numbers.abs() >= 2**53).any() and matches(text.dropna(), r"\d+").all():
            return _categories(text)  # floats would merge neighbouring identifiers
        return _integers_if_whole(numbers)
    # Answers such as 1, 2, 3, "4+" are categories, but only the user can tell them from a slip.
    is_scale = by_request and text.nunique() <= FEW_CATEGORIES and not (numbers % 1 > 0).any()
    if allow_text and (is_scale or not is_numeric(text, numbers)):
        return _categories(text)
    if numbers.isna().all() and words.str.lower().isin(TRUTH_VALUES).all():
        return _integers_if_whole(text.str.lower().map(TRUTH_VALUES).astype(float))
    raise _stray_word(table, name, words, numbers)


def _integers_if_whole(numbers: pd.Series) -> pd.Series:
    return numbers.astype("int64") if ((numbers % 1 == 0) & (numbers.abs() < 2**53)).all() else numbers


def _categories(text: pd.Series) -> pd.Series:
    return text.astype(object).map({label: tidy(label) for label in text.dropna().unique()})


def _stray_word(table: Table, name: str, words: pd.Series, numbers: pd.Series) -> DataError:
    position = words.index[0]
    row = table.first_row + position
    others = f" ({len(words) - 1} more in this column)" if len(words) > 1 else ""
    remedy = "Correct it, empty the cell to mark it as missing, or choose other --columns."
    if table.path and numbers.notna().any() and numbers.loc[:position].isna().all():
        remedy += f" If row {row} holds the column names, pass --skip-rows {row - 1}."
    return DataError(
        f"Column {name!r}, row {row}: {words.iloc[0]!r} is not a finite number{others}. {remedy}"
    )


def _spelling_note(name: str, column: pd.Series) -> str | None:
    if pd.api.types.is_numeric_dtype(column):
        return None
    seen: dict[str, str] = {}
    for label in column.dropna().unique():
        if (other := seen.setdefault(label.casefold().rstrip("."), label)) != label:
            return f"Column {name!r} has both {other!r} and {label!r}. They count as different categories."
    return None
