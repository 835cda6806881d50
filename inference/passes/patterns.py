"""The compiled pass over normal vectors with missing cells.

Among the rows that lack the same cells, the log density is linear in the usual features, and so are the
features' expectations given what was seen. So the kernel takes each missingness pattern as a run of rows with
coefficients of its own, and its sums are then completed.
"""

from collections.abc import Iterator
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import Features, Part, Point, Rule, Totals
from ..core.tensors import FLOAT, LOG_2PI, distinct, fingerprints, map_tensors, outer
from ..families.gaussian.missing import Marginal
from .linear import LinearPass

SORTED_CELLS = 2**21
"""Rows are put in order in segments of so many numbers, so that the data are never copied whole."""
PATTERN_CELLS = 2**17
"""How many numbers the matrices of the patterns that are in hand may hold."""
FEWEST_ROWS_PER_PATTERN = 2
"""With fewer on average, the reference pass is quicker."""
WORK_PER_PATTERN_CELL = 500


class Sorted(NamedTuple):
    """Some rows, in order of their patterns."""

    rows: Tensor
    bounds: Tensor  # where each pattern's rows begin, and where the last end
    seen: Tensor  # [pattern, cell]

    @classmethod
    def of(cls, values: Tensor, first_row: int) -> "Sorted":
        seen = ~values.isnan()
        firsts, codes = distinct(fingerprints(seen.T))
        bounds = torch.cat([codes.new_zeros(1), codes.bincount().cumsum(0)])
        return cls(first_row + codes.int().argsort(stable=True), bounds, seen[firsts])

    def split(self, patterns: int) -> Iterator["Sorted"]:
        for first in range(0, len(self.seen), patterns):
            bounds, seen = self.bounds[first : first + patterns + 1], self.seen[first : first + patterns]
            yield Sorted(self.rows[bounds[0] : bounds[-1]], bounds - bounds[0], seen)


class PatternPass(LinearPass):
    """A mixture with one normal vector or response in each row. Patterns take the position axis."""

    @classmethod
    def over(cls, part: Part, features: list[Features]) -> "PatternPass | None":
        """None where the reference pass is the only one, or the quicker."""
        is_one_vector = len(features) == features[0].factor.value.shape[1] == 1
        if not (part.latents.compiled and part.splits and is_one_vector):
            return None
        found = cls(part, features)
        return found if found._patterns * FEWEST_ROWS_PER_PATTERN <= part.rows else None

    @property
    def _vector(self) -> Any:
        return self.features[0]

    @cached_property
    def stored(self) -> None:
        return None

    @cached_property
    def _segments(self) -> list[Sorted]:
        values, size = self.columns[:, -self._vector.d :], max(1, SORTED_CELLS // self.columns.shape[1])
        return [Sorted.of(rows, i * size) for i, rows in enumerate(values.split(size))]

    @property
    def _patterns(self) -> int:
        return sum(len(ordered.seen) for ordered in self._segments)

    @property
    def work(self) -> float:
        return super().work + WORK_PER_PATTERN_CELL * self._patterns * self.part.states * self._vector.d**2

    def _totals(self, point: Point, rule: Rule, compiled: bool) -> tuple[Totals, tuple[Any, ...]]:
        *_, kept = self._vector.natural(point)
        _, covariance, residual, _ = kept
        logs = [factor.log_density(point)[..., 0] for factor in self.constant]
        bias = sum(logs, point.value.new_zeros(len(point), 1))
        patterns = max(1, PATTERN_CELLS // (residual[..., 0, :].numel() * residual.shape[-1]))
        found = (
            self._sum_patterns(ordered, point, covariance, residual, bias, rule.mode == "max")
            for segment in self._segments
            for ordered in segment.split(patterns)
        )
        total, counts, sums = reduce(partial(map_tensors, torch.add), found)
        return Totals(total, [counts[..., None]] * len(self.constant), counts, sums), (kept,)

    def _sum_patterns(
        self, ordered: Sorted, point: Point, covariance: Tensor, residual: Tensor, bias: Tensor, hard: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The log likelihood, the counts, and the sums of the expected features."""
        vector, d, has_cells = self._vector, self._vector.d, ordered.seen.any(1, keepdim=True)
        whiten, log_det = marginal = Marginal.of(covariance, ordered.seen)
        whitened, log_norm = whiten @ residual, log_det + ordered.seen.sum(1, dtype=FLOAT) * LOG_2PI
        natural = vector.expanded(whitened.mT @ whitened, log_norm, point, covariance) * has_cells
        total, counts, sums = self._run_kernel(ordered, natural, bias, hard)
        sums = sums * has_cells  # a row with no cells says nothing of this factor

        # The kernel put 0 in each missing cell. Its conditional mean is linear in u; its spread is fixed.
        expectation, unseen = marginal.conditional(covariance)
        missing, width = ~ordered.seen / vector.scale[-d:], residual.shape[-1]
        fill = (expectation @ residual - residual) * missing[..., None]
        completion = torch.nn.functional.pad(fill, (0, 0, width - d, 0)) + torch.eye(width, dtype=FLOAT)
        moments = (completion @ sums[..., vector.triangle] @ completion.mT).sum(2)
        moments[..., -d:, -d:] += (unseen * outer(missing, missing) * sums[..., 0, None, None]).sum(2)
        return total.sum(1), counts.sum(2), moments.flatten(-2)[..., vector.cells]

    def _run_kernel(self, ordered: Sorted, natural: Tensor, bias: Tensor, hard: bool) -> tuple[Tensor, ...]:
        """The kernel's sums for each pattern. The first feature, which is 1, goes through the bias."""
        from ..kernels.sums import mixture_sums
        from ..kernels.threads import kernel_threads

        bias, natural[..., 0] = bias[..., None] + natural[..., 0], 0
        coefficients, biases = (x.movedim(2, 0).flatten(0, 1).numpy() for x in (natural, bias))
        rows = self.columns.index_select(0, ordered.rows).numpy()
        weights = None if self.part.weights is None else self.part.weights[ordered.rows].numpy()
        threads, bounds = kernel_threads(), ordered.bounds.numpy()
        found = mixture_sums(rows, self.feature_map, coefficients, biases, weights, hard, threads, bounds)
        total, counts, sums = (torch.from_numpy(x).unflatten(0, (len(ordered.seen), -1)) for x in found)
        sums[..., 0] = counts
        return total.T, counts.movedim(0, 2), sums.movedim(0, 2)
