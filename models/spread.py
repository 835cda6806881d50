"""Cheap, deterministic summaries of the data, from which the default priors take their scale."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..errors import DataError
from .tables import label

ENOUGH_ROWS = 10_000
GREATEST_STRENGTH = 0.01


def stride_for(rows: int) -> int:
    """Long data are summarised from evenly spaced rows."""
    return max(1, rows // ENOUGH_ROWS)


def row_weights(weights: Any, rows: int) -> np.ndarray:
    """Weights of the wrong shape are left for the fit to refuse."""
    return np.ones(rows) if np.shape(weights) != (rows,) else np.asarray(weights, dtype=float)


class Spread(NamedTuple):
    """One number for each column."""

    mean: np.ndarray
    variance: np.ndarray
    within: np.ndarray
    """The variance left in each column once it is cut into k stretches."""

    @property
    def strength(self) -> float:
        """The rows' worth of a prior on a mean that is centred on the data and reaches every group."""
        return float(min(GREATEST_STRENGTH, (self.within / self.variance).min()))


def spread(x: Tensor, k: int, weights: Any = None, names: Any = None) -> Spread:
    """The weighted summaries of each column, for a model of k components."""
    weights, found = row_weights(weights, len(x)), []
    for number, column in enumerate(x.numpy().T):
        rows = slice(None, None, stride_for(len(x)))
        if not (weights[rows] * ~np.isnan(column[rows])).any():  # a sparse column needs every row
            rows = slice(None)
        seen = ~np.isnan(column[rows]) & (weights[rows] > 0)
        if not seen.any():
            raise DataError(
                f"Column {label(names, number)} has no values: every cell is missing. Leave it out."
            )
        values, places = np.unique(column[rows][seen], return_inverse=True)
        found.append(_one_column(values, np.bincount(places, weights[rows][seen]), k))
    return Spread(*np.array(found).T)


def _one_column(values: np.ndarray, weights: np.ndarray, k: int) -> tuple[float, float, float]:
    if len(values) == 1:
        return values[0], 1.0, 1.0
    weights = weights / weights.sum()
    stretches = [_Stretch(values, weights)]
    mean, variance = stretches[0].mean, stretches[0].squares
    for _ in range(min(k, len(values)) - 1):
        widest = max(stretches, key=lambda stretch: stretch.gain)
        stretches.remove(widest)
        stretches += widest.halves()
    rounding = np.diff(values).min() ** 2 / 12
    return mean, variance, max(sum(stretch.squares for stretch in stretches), min(rounding, variance))


class _Stretch:
    """Sorted values, and the cut that takes most from their sum of squares."""

    def __init__(self, values: np.ndarray, weights: np.ndarray) -> None:
        self.values, self.weights = values, weights
        self.mean = float(np.average(values, weights=weights))
        self.squares = float((weights * (values - self.mean) ** 2).sum())
        left, right = weights.cumsum()[:-1], weights[::-1].cumsum()[-2::-1]
        gains = (weights * (values - self.mean)).cumsum()[:-1] ** 2 * (1 / left + 1 / right)
        self.gain, self.cut = -1.0, 0  # a single value is never cut
        if len(gains):
            self.gain, self.cut = float(gains.max()), int(gains.argmax()) + 1

    def halves(self) -> list["_Stretch"]:
        return [
            _Stretch(self.values[side], self.weights[side])
            for side in (slice(self.cut), slice(self.cut, None))
        ]
