"""The compiled pass over normal vectors with missing cells.

Among the rows that lack the same cells, the log density is linear in the usual features, and so are the
features' expectations given what was seen. So the kernel takes each pattern of gaps as a run of rows with
coefficients of its own, and its sums are then completed.
"""

from collections.abc import Iterator
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..families.gaussian import Gaussian
from ..parts import Part, Rule
from ..space import Point
from ..tensors import FLOAT, LOG_2PI, distinct, fingerprints, map_tensors, outer, whitener
from .features import GaussianFeatures, has_one_table
from .linear import LinearPass, Totals
from .threads import kernel_threads

SORTED_CELLS = 2**21
"""Rows are put in order in stretches of so many numbers, so that the data are never copied whole."""
PATTERN_CELLS = 2**17
"""How many numbers the matrices of the patterns that are in hand may hold."""
FEWEST_ROWS_PER_PATTERN = 2
"""With fewer on average, the reference pass is quicker."""
WORK_PER_PATTERN_CELL = 500


class Runs(NamedTuple):
    """Some rows, in order of their patterns."""

    rows: Tensor
    bounds: Tensor  # where each pattern's rows begin, and where the last end
    seen: Tensor  # [pattern, cell]

    @classmethod
    def of(cls, values: Tensor, first_row: int) -> "Runs":
        seen = ~values.isnan()
        firsts, codes = distinct(fingerprints(seen.T))
        bounds = torch.cat([codes.new_zeros(1), codes.bincount().cumsum(0)])
        return cls(first_row + codes.int().argsort(stable=True), bounds, seen[firsts])

    def split(self, patterns: int) -> Iterator["Runs"]:
        for first in range(0, len(self.seen), patterns):
            bounds, seen = self.bounds[first : first + patterns + 1], self.seen[first : first + patterns]
            yield Runs(self.rows[bounds[0] : bounds[-1]], bounds - bounds[0], seen)


class GappedPass(LinearPass):
    """A mixture with one normal vector or response in each row. Patterns take the position axis."""

    @classmethod
    def over(cls, part: Part, compiled: bool, prior_tally: Tensor | None) -> "GappedPass | None":
        varying = [factor for factor in part.factors if factor.row_tensors()]
        if not (compiled and part.splits and len(varying) == 1):
            return None
        (factor,) = varying
        if not isinstance(factor, Gaussian) or not has_one_table(factor):
            return None
        if not factor.has_gaps or factor.value.shape[1] > 1:
            return None
        found = cls(part, [GaussianFeatures(factor, prior_tally)], compiled)
        return found if found._patterns * FEWEST_ROWS_PER_PATTERN <= part.rows else None

    @property
    def _vector(self) -> GaussianFeatures:
        assert isinstance(self.features[0], GaussianFeatures)
        return self.features[0]

    @cached_property
    def stored(self) -> None:
        return None

    @cached_property
    def _stretches(self) -> list[Runs]:
        values, size = self.columns[:, -self._vector.d :], max(1, SORTED_CELLS // self.columns.shape[1])
        return [Runs.of(rows, i * size) for i, rows in enumerate(values.split(size))]

    @property
    def _patterns(self) -> int:
        return sum(len(runs.seen) for runs in self._stretches)

    @property
    def work(self) -> float:
        return super().work + WORK_PER_PATTERN_CELL * self._patterns * self.part.states * self._vector.d**2

    def _totals(self, point: Point, rule: Rule) -> tuple[Totals, tuple[Any, ...]]:
        *_, kept = self._vector.natural(point)
        _, covariance, residual, _ = kept
        bias = sum((x[..., 0] for x in self._constant_logs(point)), point.value.new_zeros(len(point), 1))
        patterns = max(1, PATTERN_CELLS // (residual[..., 0, :].numel() * residual.shape[-1]))
        found = (
            self._sum_runs(runs, point, covariance, residual, bias, rule.hard)
            for stretch in self._stretches
            for runs in stretch.split(patterns)
        )
        total, counts, sums = reduce(partial(map_tensors, torch.add), found)
        return Totals(total, [counts[..., None]] * len(self.constant), counts, sums), (kept,)

    def _sum_runs(
        self, runs: Runs, point: Point, covariance: Tensor, residual: Tensor, bias: Tensor, hard: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The log likelihood, the counts, and the sums of the expected features."""
        vector, d, kept = self._vector, self._vector.d, outer(runs.seen, runs.seen)
        whiten, log_det = whitener(covariance.where(kept, torch.eye(d, dtype=FLOAT)))
        whiten, has_cells = whiten * kept, runs.seen.any(1, keepdim=True)
        whitened, log_norm = whiten @ residual, log_det + runs.seen.sum(1, dtype=FLOAT) * LOG_2PI
        natural = vector.expanded(whitened.mT @ whitened, log_norm, point, covariance) * has_cells
        total, counts, sums = self._run_kernel(runs, natural, bias, hard)
        sums = sums * has_cells  # a row with no cells says nothing of this factor

        # The kernel put 0 in each gap. Its conditional mean is linear in u, and its covariance constant.
        regress, gaps, width = whiten @ covariance, ~runs.seen / vector.scale[-d:], residual.shape[-1]
        fill = (regress.mT @ whitened - residual) * gaps[..., None]
        completion = torch.nn.functional.pad(fill, (0, 0, width - d, 0)) + torch.eye(width, dtype=FLOAT)
        moments = (completion @ sums[..., vector.triangle] @ completion.mT).sum(2)
        conditional = (covariance - regress.mT @ regress) * outer(gaps, gaps)
        moments[..., -d:, -d:] += (conditional * sums[..., 0, None, None]).sum(2)
        return total.sum(1), counts.sum(2), moments.flatten(-2)[..., vector.cells]

    def _run_kernel(self, runs: Runs, natural: Tensor, bias: Tensor, hard: bool) -> tuple[Tensor, ...]:
        """The kernel's sums for each pattern. The first feature, which is 1, goes through the bias."""
        from .kernels import mixture_sums

        bias, natural[..., 0] = bias[..., None] + natural[..., 0], 0
        coefficients, biases = (x.movedim(2, 0).flatten(0, 1).numpy() for x in (natural, bias))
        rows = self.columns.index_select(0, runs.rows).numpy()
        weights = None if self.part.weights is None else self.part.weights[runs.rows].numpy()
        threads, bounds = kernel_threads(), runs.bounds.numpy()
        found = mixture_sums(rows, self.recipe, coefficients, biases, weights, hard, threads, bounds)
        total, counts, sums = (torch.from_numpy(x).unflatten(0, (len(runs.seen), -1)) for x in found)
        sums[..., 0] = counts
        return total.T, counts.movedim(0, 2), sums.movedim(0, 2)
