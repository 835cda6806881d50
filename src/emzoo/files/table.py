"""A table as its file holds it, with views of its cells as text and as numbers."""

import unicodedata
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from .cells import as_numbers, as_text


@dataclass(frozen=True, eq=False)
class Table:
    """The rows below a file's header, untouched, so that they can be written back as they were."""

    cells: pd.DataFrame
    """Indexed by position, under distinct trimmed names."""
    headings: tuple[str, ...]
    """The column names exactly as the file has them."""
    first_row: int = 1
    """The number that a spreadsheet shows beside the first row of `cells`."""
    decimal: str = "."
    is_decimal_known: bool = False
    """Whether an option or a number settled `decimal`."""
    separator: str | None = None
    encoding: str | None = None
    """That of a text file which is not UTF-8."""
    path: Path | None = None
    notes: tuple[str, ...] = ()
    """What reading decided that the user should hear of."""

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> "Table":
        """The table of a DataFrame, such as a bundled data set.

        >>> Table.from_frame(pd.DataFrame({" x ": [1, 2]})).numbers["x"].tolist()
        [1.0, 2.0]
        """
        headings = tuple(map(str, frame.columns))
        return cls(frame.set_axis(column_names(headings), axis=1).reset_index(drop=True), headings)

    @cached_property
    def text(self) -> pd.DataFrame:
        """Every cell as trimmed text, or NA where it is missing."""
        return pd.DataFrame({name: as_text(column) for name, column in self.cells.items()})

    @cached_property
    def numbers(self) -> pd.DataFrame:
        """Every cell as a float, or NaN where it is not a finite number."""
        found = {name: as_numbers(self.cells[name], self.decimal, text) for name, text in self.text.items()}
        return pd.DataFrame(found, copy=False)


def without(rows: Any, positions: Collection[int]) -> Any:
    """A table or a column without these rows. pandas would copy it even to drop none."""
    return rows.drop(index=list(positions)) if len(positions) else rows


def column_names(headings: Sequence[str]) -> list[str]:
    """A distinct, trimmed name for each heading.

    >>> column_names(["", " x", "x"])
    ['column_1', 'x', 'x_2']
    """
    names: dict[str, None] = {}
    for place, heading in enumerate(headings, start=1):
        names[unused_name(tidy(heading) or f"column_{place}", names)] = None
    return list(names)


def unused_name(name: str, taken: Container[str]) -> str:
    """`name`, numbered if it is taken.

    >>> unused_name("component", ["component"])
    'component_2'
    """
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


def tidy(text: str) -> str:
    """Text without the differences that nobody sees: spacing, and how accents are stored.

    >>> tidy(" body  mass ")
    'body mass'
    """
    return unicodedata.normalize("NFC", " ".join(text.split()))


def folded(names: Collection[str]) -> set[str]:
    """Column names as they are compared: without regard to case and spacing."""
    return {tidy(name).casefold() for name in names}
