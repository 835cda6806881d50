"""A regression's design: numbers as they are, and categories as treatment contrasts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...errors import DataError
from .measurements import MOST_CODES, MOST_FRACTIONS
from .tables import categories_of, codes_of, column_names, frame, label, matrix

Levels = Sequence[Sequence[Any] | None]
"""For each column its levels, the reference first; None for a column of numbers."""


def _check_text(column: pd.Series, name: str) -> None:
    """Text is a category, unless it is numbers with a stray word among them, or identifiers."""
    labels = pd.Series(column.dropna().unique())
    numbers = pd.to_numeric(labels.astype(str), errors="coerce")
    most = min(max(MOST_CODES, len(column) / 2), max(2, len(column) - 1))
    if numbers.notna().mean() > 0.5:
        most = min(most, MOST_CODES if (numbers == numbers.round()).all() else MOST_FRACTIONS)
    if len(labels) > most or not all(isinstance(each, str) for each in labels):
        example = labels[numbers.isna().idxmax()]
        raise DataError.of(
            "Column {name} has {count:,} distinct values, with text such as {example!r}. If they are "
            "categories, use astype('category'); if numbers, pandas.to_numeric, or {option:missing=} "
            "for the stray text; if identifiers, leave the column out.",
            name=name,
            count=len(labels),
            example=example,
        )


def levels_in(column: pd.Series, name: str, is_categorical: bool = False) -> tuple[Any, ...] | None:
    """A column's levels with the reference first; None if it holds numbers, and is not said to have any."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.cat.as_ordered()  # its first category is the reference, as in R
    elif not is_categorical:
        if column.dtype.kind not in "OU" or not any(isinstance(x, str) for x in column.dropna().unique()):
            return None  # booleans too: 0 and 1 are their contrast
        _check_text(column, name)
    levels = categories_of(column, name)
    if len(levels) == 1:
        raise DataError(f"Column {name} is {levels[0]!r} in every row, so it has no contrast. Leave it out.")
    return levels


def levels_of(data: Any) -> Levels | None:
    """The levels of each category or text column; None if there is no such column."""
    table = frame(data)
    names = column_names(table)
    levels = [levels_in(column, label(names, j)) for j, (_, column) in enumerate(table.items())]
    return levels if any(levels) else None


def design_names(names: Sequence[str], levels: Levels | None) -> tuple[str, ...]:
    """A name for each column of the design, as `age` and `region[north]`."""
    found: list[str] = []
    for name, own in zip(names, levels or [None] * len(names), strict=True):
        found += [name] if own is None else [f"{name}[{level}]" for level in own[1:]]
    return tuple(found)


def design(table: pd.DataFrame, levels: Levels, is_used: np.ndarray) -> Tensor:
    """[row, design column], with NaN for a missing cell. The labels of rows not used are not looked up."""
    names, blocks = column_names(table), []
    for j, (own, (_, column)) in enumerate(zip(levels, table.items(), strict=True)):
        if own is None:
            blocks.append(matrix(column))
        else:
            codes = codes_of(column.where(is_used), own, label(names, j))[:, None]
            blocks.append((codes == torch.arange(1, len(own))).double().masked_fill_(codes.isnan(), np.nan))
    return torch.cat(blocks, 1)
