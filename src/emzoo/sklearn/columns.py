"""What in the columns would let a normal component narrow without end: ties, and exact dependence."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..models.support.spread import stride_for

FEW = 10
COMMON_SHARE = 0.25


@dataclass(frozen=True)
class Columns:
    """Summaries of a table. None of them depends on the columns' units or origins."""

    x: np.ndarray

    @property
    def sample(self) -> np.ndarray:
        return self.x[:: stride_for(len(self.x))]

    @cached_property
    def _values_and_counts(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [np.unique(column, return_counts=True) for column in self.sample.T]

    @cached_property
    def steps(self) -> np.ndarray:
        """The usual distance between neighbouring values in each column; 0 in a constant one."""
        pairs = zip(self._values_and_counts, self.x.T, strict=True)
        return np.array([np.median(np.diff(v)) if len(v) > 1 else np.ptp(whole) for (v, _), whole in pairs])

    @cached_property
    def tie_widths(self) -> np.ndarray:
        """`steps`; or, if wider, the step at which a normal column would have as many ties."""
        shares = np.array([counts.max() - 1 for _, counts in self._values_and_counts]) / len(self.sample)
        return np.maximum(self.steps, np.sqrt(2 * np.pi) * shares * self.sample.std(0) * (self.steps > 0))

    @cached_property
    def stacked_row(self) -> np.ndarray | None:
        """A row of several columns that is repeated far more often than the others."""
        if self.x.shape[1] == 1 or min(counts.max() for _, counts in self._values_and_counts) <= FEW:
            return None
        rows, counts = np.unique(self.sample, axis=0, return_counts=True)
        return rows[counts.argmax()] if counts.max() > FEW * np.median(counts) else None

    @cached_property
    def are_coarse(self) -> bool:
        """Whether a column that varies has few values or one very common value, or a row is stacked."""
        return self.stacked_row is not None or any(
            step > 0
            and counts.max() > FEW
            and (len(counts) <= FEW or counts.max() >= COMMON_SHARE * counts.sum())
            for (_, counts), step in zip(self._values_and_counts, self.steps, strict=True)
        )

    @property
    def varying(self) -> np.ndarray:
        """The numbers of the columns that are not constant."""
        return np.flatnonzero(self.steps)

    @cached_property
    def independent(self) -> np.ndarray:
        """Those that are no affine function of the ones before. With too few rows to tell, all that vary."""
        kept = self.varying
        if len(self.x) <= len(kept) or _is_independent(self.sample[:, kept]).all():
            return kept
        return kept[_is_independent(self.x[:, kept])]  # a sparse column needs every row


def _is_independent(x: np.ndarray) -> np.ndarray:
    centred = x - x.mean(0)
    left_over = np.abs(np.diagonal(np.linalg.qr(centred, mode="r")))
    return left_over > 1e-7 * np.linalg.norm(centred[:, : len(left_over)], axis=0)
