"""Cheap, deterministic summaries of the data, from which the default priors take their scale."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ...errors import DataError
from .groups import Group, grouped
from .tables import label

ENOUGH_ROWS = 10_000
WIDEST = 1e150
GREATEST_STRENGTH = 0.01
SIZEABLE = 10
"""The rows that a group needs for its variance to count."""


def stride_for(rows: int) -> int:
    """Long data are summarised from evenly spaced rows."""
    return max(1, rows // ENOUGH_ROWS)


def summary_rows(x: Tensor, weights: np.ndarray) -> np.ndarray:
    """Evenly spaced rows among those with a value and a weight, in an order set by their values."""
    counts = weights > 0
    if x.sum().isnan():
        counts = counts & ~np.concatenate([block.isnan().all(1) for block in x.split(2**16)])
    stride = stride_for(int(counts.sum()))
    rows = np.arange(0, len(x), stride) if counts.all() else np.flatnonzero(counts)[::stride]
    along = np.nan_to_num(x.numpy()[rows], nan=np.pi) @ np.sqrt(np.arange(x.shape[1]) + math.e)
    return rows[np.lexsort([weights[rows], along])]


def row_weights(weights: Any, rows: int) -> np.ndarray:
    """Weights of the wrong shape are left for the fit to refuse."""
    return np.broadcast_to(np.asarray(weights if np.shape(weights) == (rows,) else 1, dtype=float), rows)


class Spread(NamedTuple):
    """One number for each column, and the groups that the rows fall into."""

    mean: np.ndarray
    variance: np.ndarray
    within: np.ndarray
    """The least variance within any sizeable group, so that a prior of this scale swamps no group."""
    groups: list[Group]

    @property
    def strength(self) -> float:
        """The rows' worth of a prior on a mean that is centred on the data and reaches every group."""
        return float(min(GREATEST_STRENGTH, (self.within / self.variance).min()))

    def covariance(self) -> np.ndarray:
        """`within`, with the correlations within the groups, shrunk enough to be positive definite."""
        scatter = sum((group.residuals.T * group.weights) @ group.residuals for group in self.groups)
        scale = np.sqrt(np.diagonal(scatter))
        scale = np.sqrt(self.within) / np.where(scale > 0, scale, np.inf)
        rows, d = sum(group.weights.sum() for group in self.groups), len(scale)
        covariance = scatter * np.outer(scale, scale) * min(0.99, rows / (rows + d))
        np.fill_diagonal(covariance, self.within)
        return (covariance + covariance.T) / 2


def spread(x: Tensor, k: int, weights: Any = None, names: Any = None) -> Spread:
    """The weighted summaries of each column, for a model of k components."""
    weights = row_weights(weights, len(x))
    chosen = summary_rows(x, weights)
    rows, own = x.numpy()[chosen], weights[chosen]
    summaries = []
    for number, column in enumerate(rows.T):
        refuse_extreme(column, label(names, number))
        # A sparse column needs every row.
        found = _one_column(column, own) or _one_column(x.numpy()[:, number], weights)
        if found is None:
            raise DataError(
                f"Column {label(names, number)} has no values: every cell is missing. Leave it out."
            )
        summaries.append(found)
    mean, variance, rounding = np.array(summaries).T
    groups = grouped(Group((rows - mean) / np.sqrt(variance), own, rounding / variance), k)
    counts = np.array([group.counts for group in groups])
    is_sizeable = counts >= np.minimum(SIZEABLE, counts.max(0))
    within = np.where(is_sizeable, [group.variances for group in groups], np.inf).min(0)
    return Spread(mean, variance, within * variance, groups)


def refuse_extreme(column: np.ndarray, name: str, least: float = 1 / WIDEST) -> None:
    """Refuse a column whose variance a float cannot hold."""
    width = 2 * float(
        np.fmax.reduce(column / 2, initial=-np.inf) - np.fmin.reduce(column / 2, initial=np.inf)
    )
    if width > WIDEST or 0 < width < least:
        raise DataError.of(
            "Column {name} has a range of {width:.1g}, whose square is too {size} to compute with. Change "
            "its units, so that the range lies between 1e-150 and 1e150.",
            name=name,
            width=width,
            size="large" if width > 1 else "small",
        )


def _one_column(column: np.ndarray, weights: np.ndarray) -> tuple[float, float, float] | None:
    """The mean, the variance, and the variance that rounding to the column's finest step would give."""
    seen = ~np.isnan(column) & (weights > 0)
    column, weights = column[seen], weights[seen]
    values = np.unique(column)
    if len(values) < 2:
        return (values[0], 1.0, 1.0) if len(values) else None
    mean = (column * weights).sum() / weights.sum()
    variance = ((column - mean) ** 2 * weights).sum() / weights.sum()
    return mean, variance, min(variance, np.diff(values).min() ** 2 / 12)
