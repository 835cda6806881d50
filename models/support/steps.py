"""The steps of sequences that come as the rows of a long table, in any order."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...errors import DataError
from .ratings import items_of


class Steps(NamedTuple):
    """Where the steps are, with the sequences end to end."""

    rows: Any
    """Each step's row."""
    lengths: np.ndarray

    @property
    def places(self) -> np.ndarray:
        """Each step's number within its sequence."""
        return np.arange(len(self.rows)) - (self.lengths.cumsum() - self.lengths).repeat(self.lengths)

    def after(self, lags: int) -> np.ndarray:
        """Which steps have so many before them, by their positions."""
        if self.lengths.min() <= lags:
            raise DataError.of(
                "The sequence that starts at row {row} has no more steps than {option:lags}. Leave it out.",
                row=int(self.rows[self.places == 0][self.lengths.argmin()]),
            )
        return np.flatnonzero(self.places >= lags)


def ids_of(column: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """As `items_of`, for a column that every row must have."""
    places, ids = items_of(column)
    if (places < 0).any():
        raise DataError.of(
            "Row {row} lacks its '{column}'. Fill it in, or drop the row.",
            row=int(places.argmin()),
            column=column.name,
        )
    return places, ids


def _ranks(time: pd.Series) -> np.ndarray:
    """Text is put in order only if it can mean one thing."""
    places, ids = ids_of(time)
    if isinstance(time.dtype, pd.CategoricalDtype) and time.dtype.ordered:
        return time.cat.codes.to_numpy()
    if not any(isinstance(each, str) for each in ids):
        return places
    dates: Any = pd.to_datetime(ids.astype(str), format="ISO8601", errors="coerce", utc=True)
    if not dates.isna().any():
        return pd.factorize(dates, sort=True)[0][places]
    if ids.astype(str).str.fullmatch(r"\d{4}[-_ ]?([QH]\d|[MW]\d\d)").all():  # as 1954Q3
        return places
    raise DataError.of(
        "The time '{column}' holds text such as {example!r}, whose order is not certain. Give numbers, dates "
        "as 2024-01-31, or an ordered category.",
        column=time.name,
        example=ids[dates.isna()][0],
    )


def steps_of(sequences: np.ndarray, time: pd.Series | None) -> Steps:
    """From each row's sequence, numbered from 0, and its time. Without times, the rows' order holds."""
    if time is None:
        return Steps(np.argsort(sequences, kind="stable"), np.bincount(sequences))
    ranks = _ranks(time)
    rows = np.lexsort([ranks, sequences])
    if (repeats := (np.diff(ranks[rows]) == 0) & (np.diff(sequences[rows]) == 0)).any():
        row = int(rows[repeats.argmax() + 1])
        raise DataError.of(
            "Row {row} repeats the time {value} of '{column}' within its sequence. Give each time one row, "
            "or tell the sequences apart with {option:sequence=}.",
            row=row,
            value=time.iloc[row],
            column=time.name,
        )
    return Steps(rows, np.bincount(sequences))
