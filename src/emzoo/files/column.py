"""One column, read as numbers or as labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import Any, Self

import pandas as pd

from ..errors import DataError
from .cells import NUMBER, TEXT, as_numbers, decimal_mark, matches, stored_numbers
from .excel import Uncalculated
from .kinds import FEW_CATEGORIES, OPEN_ENDED, RANGE, is_duration, is_measured, is_numeric, truth_values
from .table import Table, tidy
from .units import CURRENCY, as_seconds, split_units

EXCEL_ERROR = r"#(?:DIV/0!|VALUE!|REF!|NUM!|NAME\?|NULL!|SPILL!|CALC!)|#{4,}"
# The one way in which a program writes each number. 007 and 1.10 are names.
PLAIN_NUMBER = r"-?(?:0|[1-9]\d{0,14})(?:[.,]\d*[1-9]|[.,]0)?"


@dataclass(frozen=True, eq=False)
class Column:
    """A column's cells as text and as numbers, both NA where a cell is missing."""

    table: Table
    name: str
    text: pd.Series
    numbers: pd.Series
    unit: str = ""
    """How the cells were turned into numbers, where that needs saying."""
    clash: tuple[int, ...] = ()
    """The positions of two cells whose units differ."""
    ambiguity: str = ""
    """Why the numbers may be misread. Like a clash, it matters only if the column is used."""

    @classmethod
    def read(cls, table: Table, name: str, missing: Sequence[Any] = (), by_request: bool = False) -> Self:
        """The column, without the cells that hold one of the `missing` codes."""
        text, numbers = table.text[name], table.numbers[name]
        if missing:
            codes = pd.Series([str(code).strip() for code in missing], dtype=TEXT)
            is_code = text.isin(codes) | numbers.isin(as_numbers(codes, ".").dropna())
            text, numbers = text.mask(is_code), numbers.mask(is_code)
        column = cls(table, name, text, numbers)
        if column.words.empty:
            is_stored_duration = numbers.count() and isinstance(
                table.cells[name][numbers.idxmax()], timedelta
            )
            return replace(column, unit="in seconds") if is_stored_duration else column
        measured = column._with_units()
        if measured.clash or not measured.words.empty:
            lengths = as_seconds(column.words)
            is_whole_reading = len(lengths) > len(column.words) - len(measured.words) - bool(measured.clash)
            if is_whole_reading and (by_request or is_duration(name, column.words[lengths.index], lengths)):
                return column._with_durations(lengths)
        return measured

    def _with_units(self) -> Self:
        parts = split_units(self.words)
        try:
            mark, ambiguity = self._decimal_mark(parts["number"]), ""
        except DataError as error:
            mark, ambiguity = ".", str(error)
        amounts = as_numbers(parts["number"], mark).dropna()
        units = parts["unit"][amounts.index]
        firsts = units[units != ""].drop_duplicates()
        if len(amounts) < len(self.words) / 2 and not self.numbers.count():
            return self
        if firsts.empty:
            return replace(self, numbers=self.numbers.fillna(amounts), ambiguity=ambiguity)
        unit = firsts.iloc[0]
        # A bare 5 among prices is a price. Among percentages or thousands it may be either.
        bare = [] if re.fullmatch(CURRENCY, unit) else self.numbers.index[self.numbers.abs() > 0][:1]
        others = [*firsts.index[1:], *bare]
        return replace(
            self,
            numbers=self.numbers.fillna(amounts / 100 if unit == "%" else amounts),
            unit="as fractions: 50% is 0.5" if unit == "%" else f"in {unit}",
            clash=(firsts.index[0], others[0]) if others else (),
            ambiguity=ambiguity,
        )

    def _decimal_mark(self, amounts: pd.Series) -> str:
        """The table's plain numbers settle it, if it has any; otherwise the amounts themselves."""
        table, signs = self.table, "$£¥￥₹₩" + "€" * (self.table.separator == ",")
        # No price that starts with these signs has three digits after a decimal comma.
        is_grouped = matches(self.words, rf"[-(]*(?:US)?[{signs}].*,\d{{3}}\)?").any()
        known = "." if is_grouped else table.decimal if table.is_decimal_known else None
        if known and matches(amounts, NUMBER[known]).all():
            return known
        numbered = amounts.set_axis(amounts.index + table.first_row).to_frame(self.name)
        return decimal_mark(numbered, table.separator) or "."

    def _with_durations(self, lengths: pd.Series) -> Self:
        is_short = matches(self.text[lengths.index], r"\d+:\d\d").all()
        bare = self.numbers.index[self.numbers.abs() > 0]
        return replace(
            self,
            numbers=self.numbers.fillna(lengths),
            unit="in seconds" + ", taking 1:30 for 90" * int(is_short),
            clash=(lengths.index[0], bare[0]) if len(bare) else (),
        )

    def on(self, rows: pd.Index) -> Self:
        """The column on some of its rows."""
        if len(rows) == len(self.text):
            return self
        clash = self.clash if all(position in rows for position in self.clash) else ()
        return replace(self, text=self.text[rows], numbers=self.numbers[rows], clash=clash)

    @cached_property
    def words(self) -> pd.Series:
        """The cells that are neither missing nor numbers."""
        return self.text[self.numbers.isna()].dropna()

    @property
    def failures(self) -> pd.Series:
        """The cells in which a spreadsheet's formula gave no value."""
        if self.words.empty:
            return self.words
        words = self.words[matches(self.words, f"{EXCEL_ERROR}|=(?s:.*)")]
        cells = self.table.cells.loc[words.index, self.name]
        return words.loc[[at for at, x in cells.items() if isinstance(x, Uncalculated) or "=" not in x]]

    def as_measurements(self) -> pd.Series:
        """The numbers, or an error that names the first cell which is none."""
        self._check_formulas()
        if self.ambiguity:
            raise DataError(self.ambiguity)
        if self.clash:
            first, second = (
                f"{self.text[at]!r} (row {self.table.first_row + at})" for at in sorted(self.clash)
            )
            raise DataError(
                f"Column {self.name!r} mixes units or currencies: {first} and {second}. "
                "Convert it to one, or choose other --columns."
            )
        if self.words.empty:
            return _integers_if_whole(self.numbers)
        if (truths := truth_values(self.text)) is not None:
            return _integers_if_whole(truths)
        raise self._stray_word(self.words)

    def as_labels(self) -> pd.Series:
        """Labels that differ wherever the cells do. They are numbers only if that loses nothing."""
        self._check_formulas()
        text, cells = self.text, self.table.cells[self.name]
        if isinstance(cells.dtype, pd.CategoricalDtype):
            return cells[text.index].where(text.notna())
        if matches(text.dropna(), r"-?[1-9]\d{0,14}|0").all():
            return _integers_if_whole(self.numbers)
        if not (self.numbers % 1 > 0).any():  # missing cells make pandas write 1 as 1.0
            text = text.str.replace(rf"^(-?\d+)[{self.table.decimal}]0+$", r"\1", regex=True)
        is_stored = stored_numbers(cells[text.index]).abs() < 2**53
        is_plain = (matches(text, PLAIN_NUMBER) | is_stored | text.isna()).all()
        if is_plain and self.words.empty and self.numbers.nunique() == text.nunique():
            return _integers_if_whole(self.numbers)
        return text.astype(object).map({label: tidy(label) for label in text.dropna().unique()})

    def as_answers(self, by_request: bool) -> pd.Series:
        """Labels. A word among numbers may be a slip or a missing cell, unless it is such as 5+."""
        words = self.words
        strays = words[~matches(words, f"{OPEN_ENDED}|{RANGE}")]
        is_scale = self.text.nunique() <= FEW_CATEGORIES and not (self.numbers % 1 > 0).any()
        is_scale = is_scale and not matches(strays, r"[-–.?*_]+").any()  # the usual marks of a missing cell
        is_slip = len(strays) and is_numeric(self.text, self.table.numbers[self.name][self.text.index])
        if is_slip and not (is_scale and by_request):
            self._check_formulas()
            raise self._stray_word(strays, " If it is a category, name the column in --columns." * is_scale)
        # The model asks what a measurement is meant as, but only if it arrives as one.
        is_measurement = words.empty and self.numbers.nunique() == self.text.nunique() > FEW_CATEGORIES
        return self.as_measurements() if is_measurement and (self.numbers % 1 > 0).any() else self.as_labels()

    def as_either(self, by_request: bool) -> pd.Series:
        """Measurements where the cells are meant as such, and otherwise labels."""
        words, is_whole = self.words, not (self.numbers % 1 > 0).any()
        is_code = words.empty and is_whole and matches(self.text, r"0\d+|\d{16,}").any()
        if is_code or isinstance(self.table.cells[self.name].dtype, pd.CategoricalDtype):
            return self.as_labels()
        is_scale = len(words) and is_whole and self.text.nunique() <= FEW_CATEGORIES
        if is_scale or not is_measured(self.text, self.numbers):
            return self.as_answers(by_request)
        return self.as_measurements()

    def _place(self, words: pd.Series) -> str:
        return f"Column {self.name!r}, row {self.table.first_row + words.index[0]}: {words.iloc[0]!r}"

    def _check_formulas(self) -> None:
        if (failures := self.failures).empty:
            return
        if failures.iloc[0].startswith("="):
            raise DataError(
                f"{self._place(failures)} is a formula whose value was never calculated{_others(failures)}. "
                "Recalculate the workbook in a spreadsheet program and save it, or choose other --columns."
            )
        raise DataError(
            f"{self._place(failures)} is a formula's error{_others(failures)}. "
            f"Correct it, or pass --missing {failures.iloc[0]!r}."
        )

    def _stray_word(self, words: pd.Series, hint: str = "") -> DataError:
        row = self.table.first_row + words.index[0]
        if self.table.path and self.numbers.notna().any() and self.numbers.loc[: words.index[0]].isna().all():
            hint += f" If row {row} holds the column names, pass --skip-rows {row - 1}; "
            hint += "if it is more of the header, --header-rows."
        return DataError(
            f"{self._place(words)} is not a finite number{_others(words)}. Correct it, "
            f"pass --missing {words.iloc[0]!r} if it marks a missing cell, or choose other --columns.{hint}"
        )


def _others(words: pd.Series) -> str:
    return f" ({len(words) - 1} more in this column)" if len(words) > 1 else ""


def _integers_if_whole(numbers: pd.Series) -> pd.Series:
    x = numbers.to_numpy()
    return numbers.astype("int64") if ((x.round() == x) & (abs(x) < 2**53)).all() else numbers
