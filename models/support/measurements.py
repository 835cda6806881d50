"""Tell measurements from categories, where taking one for the other would give a wrong answer in silence."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ...errors import DataError
from .spread import row_weights
from .tables import label

FEW_ROWS = 10
"""Among so few rows, a measurement may well take two values only."""
FIRST_ROWS = 1_000
MOST_FRACTIONS, MOST_CODES = 12, 30
"""The distinct numbers that a column may have and still be taken for categories without being told."""


def refuse_categories(data: Any) -> None:
    """The labels of an unordered category column are no measurements, even if they are numbers."""
    columns = pd.DataFrame(data).dtypes.items() if isinstance(data, pd.DataFrame | pd.Series) else ()
    for name, dtype in columns:
        if isinstance(dtype, pd.CategoricalDtype) and not dtype.ordered:
            raise DataError.of(
                "Column '{column}' is a category, not a measurement. Leave it out, or use "
                "{advice:LatentClass with columns=} naming the 'normal' ones.{advice: If its labels are "
                "measurements, use astype(float).}",
                column=name,
            )


def _two_values(column: np.ndarray, weights: np.ndarray) -> np.ndarray | None:
    head = column[:FIRST_ROWS][weights[:FIRST_ROWS] > 0]
    if len(np.unique(head[~np.isnan(head)])) > 2:  # spares a measurement the pass over all its rows
        return None
    seen = ~np.isnan(column) & (weights > 0)
    values = pd.unique(column[seen])
    return np.sort(values) if len(values) == 2 and max(seen.sum(), weights[seen].sum()) > FEW_ROWS else None


def refuse_yes_no(x: Tensor, weights: Any, names: Sequence[str] | None, remedy: str) -> None:
    """Normal components gain without limit by splitting on a two-valued column, whatever the others say."""
    weights = row_weights(weights, len(x))
    for number, column in enumerate(x.numpy().T):
        if (values := _two_values(column, weights)) is not None:
            raise DataError.of(
                "Column {name} has only 2 distinct values, {low:g} and {high:g}: it is a yes/no column, "
                "and normal components would split on it alone. {remedy}",
                name=label(names, number),
                low=values[0],
                high=values[1],
                remedy=remedy,
            )


def refuse_measurements(column: pd.Series, name: str) -> None:
    """Refuse as categories, unless told, a column of measurements or of identifiers."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return
    rows, values = column.count(), pd.Series(column.dropna().unique()).infer_objects()
    is_numeric = pd.api.types.is_any_real_numeric_dtype(values)
    is_mostly_distinct = len(values) > rows / 2
    if is_numeric:
        limit = MOST_FRACTIONS if is_mostly_distinct or (values != values.round()).any() else MOST_CODES
        if len(values) > limit:
            raise DataError.of(
                "Column '{column}' has {count:,} distinct numbers, and past a limit of {limit} they are "
                "not taken for categories. Say what it is with {option:columns={{{column!r}: 'normal'}}}, "
                "or 'poisson' or 'categorical'; or leave it out.",
                column=name,
                count=len(values),
                limit=limit,
            )
    elif is_mostly_distinct and len(values) > MOST_CODES:
        raise DataError.of(
            "Column '{column}' has {count:,} distinct labels in {rows:,} rows, like an identifier; "
            "the limit is half the rows. Leave it out, or give {option:columns={{{column!r}: "
            "'categorical'}}}.",
            column=name,
            count=len(values),
            rows=rows,
        )
