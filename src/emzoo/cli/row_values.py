"""The columns that go beside the data: weights and known labels, one for each row, item or sequence."""

from typing import Any

import numpy as np
import pandas as pd

from ..errors import DataError
from ..models import DawidSkene, Model
from .messages import engine, say, some
from .tables import Rows


def _per_group(values: pd.Series, groups: np.ndarray, rows: Rows, what: str) -> pd.Series:
    """One value for each item or sequence, from rows that agree where they have one."""
    first = values.groupby(groups).transform("first")
    if (differs := values.notna() & (values != first)).any():
        raise DataError(
            f"Column {values.name!r}, row {rows.table.first_row + differs.idxmax()}: the {what} differs from "
            f"that of an earlier row of the same item or sequence. Each has one {what}."
        )
    return values.groupby(groups).first()


def weights_of(rows: Rows, column: str) -> np.ndarray:
    """The column of weights, or an error that names the row as a spreadsheet does."""
    weights = rows.reserved(column)
    if (wrong := (weights < 0) | (weights.isna() & rows.frame.notna().any(axis=1))).any():
        at = wrong.idxmax()
        raise DataError(
            f"Column {weights.name!r}, row {rows.table.first_row + at}: the weight is "
            f"{'missing' if pd.isna(weights[at]) else weights[at]}. A weight is 0 or more."
        )
    return _per_group(weights, rows.units, rows, "weight").fillna(0).to_numpy(float)


def class_names(model: Any) -> list[Any]:
    """The names that a bound model itself has for its components, as a rating model has."""
    axes = model.axes().get("weights", {}) if isinstance(model, Model) else {}
    return list(next(iter(axes.values()), None) or ())


def labels_of(rows: Rows, column: str, model: Any) -> tuple[np.ndarray, list[Any]]:
    """Known components, with -1 for unknown; and the components' names, if the labels are names."""
    values = _per_group(rows.reserved(column), rows.places, rows, "label")
    with engine(rows.numbers):
        names = class_names(model.bind(*rows.data)) if isinstance(model, DawidSkene) else []
    if -1 not in names and "-1" not in names:
        values = values.mask(values.isin([-1, "-1"]))
    found = values.dropna().sort_values().unique().tolist()
    if not names and all(isinstance(each, int | float) and each % 1 == 0 for each in found):
        return values.astype(float).fillna(-1).to_numpy(), []
    names = names or found
    places = {_spelling(each): j for j, each in enumerate(names)}
    if unknown := [each for each in found if _spelling(each) not in places]:
        raise DataError(f"Column {column!r} holds {unknown[0]!r}, which is none of the ratings. Correct it.")
    say(f"Components by label: {some([f'{j} is {each}' for j, each in enumerate(names)])}.")
    return np.array([-1 if pd.isna(each) else places[_spelling(each)] for each in values], float), names


def _spelling(label: Any) -> str:
    """One column may hold a label as a number, and another as text."""
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)
