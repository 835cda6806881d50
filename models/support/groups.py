"""A rough, deterministic grouping of rows: keep cutting one group in two, where that tightens it most."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

MOST_CUT_COLUMNS = 100
PRINCIPAL_AXES = 2


@dataclass
class Group:
    """Standardised rows, NaN where missing; their weights; and each column's variance from rounding alone."""

    rows: np.ndarray
    weights: np.ndarray
    rounding: np.ndarray

    @cached_property
    def counts(self) -> np.ndarray:
        """For each column, the weight of the rows that have it."""
        return self.weights @ ~np.isnan(self.rows)

    @cached_property
    def residuals(self) -> np.ndarray:
        is_seen = self.rows == self.rows
        means = self.weights @ np.where(is_seen, self.rows, 0) / self.counts.clip(min=1e-300)
        return np.where(is_seen, self.rows - means, 0)

    @cached_property
    def variances(self) -> np.ndarray:
        return np.maximum(self.weights @ self.residuals**2 / self.counts.clip(min=1e-300), self.rounding)

    @cached_property
    def best_cut(self) -> tuple[float, np.ndarray, float]:
        """The gain in log likelihood, each row's place along the best direction, and where to cut."""
        if len(self.rows) < 2:
            return -np.inf, self.rows[:, 0], 0.0
        x = self.residuals[:, :MOST_CUT_COLUMNS] / np.sqrt(self.variances[:MOST_CUT_COLUMNS])
        directions, floors = self.rows.T[:MOST_CUT_COLUMNS], self.rounding[:MOST_CUT_COLUMNS]
        if x.shape[1] > 1:
            axes = np.linalg.eigh((x.T * self.weights) @ x)[1][:, -PRINCIPAL_AXES:]
            directions = np.vstack([directions, (x @ axes).T.round(9)])  # so that equal rows stay equal
            floors = np.append(floors, [1e-3] * PRINCIPAL_AXES)
        gains, edges = _cuts(np.ascontiguousarray(directions), self.weights, floors)
        return gains.max(), directions[gains.argmax()], edges[gains.argmax()]

    def halves(self) -> list["Group"]:
        """Rows that lack the column of the cut fall in neither."""
        _, places, edge = self.best_cut
        return [
            Group(self.rows[side], self.weights[side], self.rounding)
            for side in (places <= edge, places > edge)
        ]


def _cuts(places: np.ndarray, weights: np.ndarray, floors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cut that takes most from each direction's sum of squares: its gain, and the last value below it."""
    values = np.sort(places, 1)
    weights = weights[places.argsort(1)] if np.ptp(weights) else weights[None]
    if np.isnan(values[:, -1]).any():
        weights = weights * (values == values)
    is_gap, below = values[:, 1:] > values[:, :-1], weights.cumsum(1)
    count, above = below[:, -1], weights[:, ::-1].cumsum(1)[:, -2::-1]
    with np.errstate(all="ignore"):  # a direction may have one value, or none
        centred = np.where(weights > 0, values, 0)
        centred -= ((weights * centred).sum(1) / count)[:, None]
        total = np.einsum("ij,ij->i", weighted := weights * centred, centred)
        between = np.where(is_gap, weighted.cumsum(1)[:, :-1] ** 2 * (1 / below[:, :-1] + 1 / above), -1)
        left = np.max([total - between.max(1), floors * count, 1e-15 * total], 0)
        gains = np.where(is_gap.any(1), count / 2 * np.log(total / left), -np.inf)
    return gains, values[np.arange(len(values)), between.argmax(1)]


def grouped(whole: Group, k: int) -> list[Group]:
    """At most k groups."""
    groups = [whole]
    while len(groups) < k:
        loosest = int(np.argmax([group.best_cut[0] for group in groups]))
        if groups[loosest].best_cut[0] == -np.inf:
            break
        groups += groups.pop(loosest).halves()
    return groups
