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
        means = self.weights @ np.nan_to_num(self.rows) / self.counts.clip(min=1e-300)
        return np.nan_to_num(self.rows - means)

    @property
    def variances(self) -> np.ndarray:
        return np.maximum(self.weights @ self.residuals**2 / self.counts.clip(min=1e-300), self.rounding)

    @cached_property
    def best_cut(self) -> tuple[float, np.ndarray, float]:
        """The gain in log likelihood, each row's place along the best direction, and where to cut."""
        x = self.residuals[:, :MOST_CUT_COLUMNS] / np.sqrt(self.variances[:MOST_CUT_COLUMNS])
        directions = list(self.rows.T[:MOST_CUT_COLUMNS])
        floors = list(self.rounding[:MOST_CUT_COLUMNS])
        if x.shape[1] > 1:
            axes = np.linalg.eigh((x.T * self.weights) @ x)[1][:, -PRINCIPAL_AXES:]
            directions += list((x @ axes).T.round(9))  # so that equal rows stay equal
            floors += [1e-3] * PRINCIPAL_AXES
        cuts = [_cut(places, self.weights, floor) for places, floor in zip(directions, floors, strict=True)]
        best = int(np.argmax([gain for gain, _ in cuts]))
        return cuts[best][0], directions[best], cuts[best][1]

    def halves(self) -> list["Group"]:
        """Rows that lack the column of the cut fall in neither."""
        _, places, edge = self.best_cut
        return [
            Group(self.rows[side], self.weights[side], self.rounding)
            for side in (places <= edge, places > edge)
        ]


def _cut(places: np.ndarray, weights: np.ndarray, floor: float) -> tuple[float, float]:
    """The cut that takes most from a direction's sum of squares: its gain, and the last value below it."""
    seen = ~np.isnan(places)
    values, codes = np.unique(places[seen], return_inverse=True)
    if len(values) < 2:
        return -np.inf, 0.0
    weights = np.bincount(codes, weights[seen])
    centred = values - np.average(values, weights=weights)
    below, above = weights.cumsum()[:-1], weights[::-1].cumsum()[-2::-1]
    between = (weights * centred).cumsum()[:-1] ** 2 * (1 / below + 1 / above)
    total = weights @ centred**2
    left = max(total - between.max(), floor * weights.sum(), 1e-15 * total)
    return weights.sum() / 2 * np.log(total / left), values[between.argmax()]


def grouped(whole: Group, k: int) -> list[Group]:
    """At most k groups."""
    groups = [whole]
    while len(groups) < k:
        loosest = int(np.argmax([group.best_cut[0] for group in groups]))
        if groups[loosest].best_cut[0] == -np.inf:
            break
        groups += groups.pop(loosest).halves()
    return groups
