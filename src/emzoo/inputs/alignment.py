"""Rows are paired by their index, wherever both sides have one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..errors import DataError
from ..models.support.formats import has_index
from ..models.support.tables import is_numbering


class PairingError(DataError):
    """Two indexes do not say which rows go together."""


def index_of(data: Sequence[Any]) -> pd.Index | None:
    """The index that the rows go by: that of the first input that has one."""
    return next((x.index for x in data if has_index(x)), None)


def paired(data: Sequence[Any], titles: Sequence[str], are_same_rows: bool) -> list[Any]:
    """Every input in the order of the first that has an index.

    Without `are_same_rows`, as for a user's function, tables of another length or with no label in common
    are about other things, and are left alone.
    """
    found = list(data)
    leaders: list[pd.Index] = []
    for i, x in enumerate(data):
        if has_index(x):
            alike = (rows for rows in leaders if are_same_rows or _is_alike(rows, x.index))
            if (rows := next(alike, None)) is None:
                leaders.append(x.index)
            else:
                found[i] = in_order(x, rows, titles[i])
    return found


def _is_alike(rows: pd.Index, other: pd.Index) -> bool:
    return len(rows) == len(other) and (rows.equals(other) or bool(rows.isin(other).any()))


def in_order(
    values: Any, rows: pd.Index | None, title: str, are_ids: bool = False, may_lack: bool = False
) -> Any:
    """`values` with a row for each of `rows`, which are the data's index or, with `are_ids`, its items' ids.

    With `may_lack`, the rows that `values` leave out get NaN.
    """
    if rows is None or not has_index(values) or values.index.equals(rows):
        return values
    own = values.index
    if len(own) == len(rows) and (_only_numbers(own, rows) or (_only_numbers(rows, own) and not are_ids)):
        return values
    whose = "the items' ids" if are_ids else "the data's index"
    remedy = f"Give them the same index, or pass {title} with .to_numpy() to pair the rows by position."
    if not own.is_unique:
        raise PairingError(f"The index of {title} repeats a label and differs from {whose}. {remedy}")
    places = own.get_indexer(rows) if own.nlevels == rows.nlevels else np.full(len(rows), -1)
    lacks = places < 0
    if lacks.all() or (lacks.any() and not may_lack):
        raise PairingError(
            f"The index of {title} lacks {rows[lacks].tolist()[0]!r}, which is among {whose}. {remedy}"
        )
    # Rows that were numbered afresh no longer say where they came from.
    is_reset = is_numbering(rows) and not are_ids and len(own) > (~lacks).sum()
    is_misfit = lacks.any() and (not are_ids or len(own) >= len(rows))
    if is_reset or (is_numbering(own) and (is_misfit or (len(own) == len(rows) and not rows.is_unique))):
        raise PairingError(
            f"The index of {title} differs from {whose}, and one of them only numbers its rows from 0, as "
            f"after reset_index, so the rows cannot be paired safely. {remedy}"
        )
    found = values.iloc[places].set_axis(rows)
    return found.astype(object).mask(pd.Series(lacks, rows), axis=0) if lacks.any() else found


def _only_numbers(index: pd.Index, other: pd.Index) -> bool:
    """Beside dates or names, 0, 1, 2 and so on can only mean positions."""
    return is_numbering(index) and other.inferred_type not in ("integer", "floating", "categorical")


def for_units(values: Any, table: Any, units: np.ndarray, ids: pd.Index, title: str, may_lack: bool) -> Any:
    """A value for each item: from a Series by item id, or from a column of the table of ratings itself."""
    if not has_index(values):
        return values
    if len(values) != len(units) or len(units) == len(ids) or not values.index.isin(table.index).all():
        return in_order(values, ids, title, are_ids=True, may_lack=may_lack)
    by_unit = in_order(values, table.index, title)[units >= 0].groupby(units[units >= 0])
    if (differs := np.ravel(by_unit.nunique() > 1)).any():
        raise DataError(
            f"{title} differs among the rows of item {ids[differs].tolist()[0]!r}. Give one value for each "
            "item, as a Series with the items' ids for its index."
        )
    return by_unit.first().set_axis(ids)
