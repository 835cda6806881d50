"""The M-step for variances and covariance matrices: the weighted scatter over the expected count."""

import dataclasses
import math

import torch
from torch import Tensor

from ...distributions import InverseWishart
from ..core import Expected, Site
from ..core.tensors import FLOAT, ratio, unbroadcast, whitener
from ..families.gaussian.factor import gaussians
from ..problem import Problem
from .conjugate import Conjugate


class Covariances(Conjugate):
    """Matrices of one side d, which is 1 for variances. Tied ones have pooled their components' sums.

    The posterior is InverseWishart(ν, Ψ), with centre Ψ / ν and strength ν.
    """

    argument, in_words = "covariance", "weighted scatter over expected count"

    def __init__(self, problem: Problem, sites: list[Site]) -> None:
        super().__init__(problem, sites)
        self.d, self.ridge = sites[0].side, None if problem.ridge is None else problem.ridge[self.cells]
        self.shift = -(self.d + 1) * self.signs()  # from the exponent in the site's density to ν
        self.transposed = self._matrices(torch.arange(len(self.cells))).mT.flatten()

    def estimate(self, scatter: Tensor, count: Tensor) -> Tensor:
        covariance = scatter / count
        return self._symmetric(covariance if self.ridge is None else covariance + self.ridge)

    def _matrices(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:-1], -1, self.d, self.d)

    def _symmetric(self, x: Tensor) -> Tensor:
        """As it would be but for rounding."""
        return x if self.d == 1 else (x + x[:, self.transposed]) / 2

    def _first(self, x: Tensor) -> Tensor:
        """The first cell of each matrix."""
        return x[..., :: self.d**2]

    def has_data(self, estimate: Tensor, count: Tensor, expected: Expected) -> Tensor:
        """Not in a column that a component's rows all lack either: stray traces would collapse it."""
        rows = None
        for factor, _, counts, _ in expected.entries.values():
            if factor.closed_form("covariance") and factor.has_missing:  # type: ignore[attr-defined]
                rows = count.new_zeros(len(count), 2, self.problem.space.size + 1) if rows is None else rows
                factor.closed_form("covariance").add(counts[:, :, None, None, None], rows)
        if rows is None:
            return count > 0
        least = (1e-3 * rows[:, 0, self.cells]).clamp(max=0.05 * self.problem.unit_weight)
        return (count > 0) & (count >= least)

    def has_no_mode(self, scatter: Tensor, count: Tensor) -> Tensor:
        return count < 0

    def posterior(self, scatter: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
        nu = self._first(count + self.shift).repeat_interleave(self.d**2, 1)
        return self._symmetric(scatter / nu), nu

    def _log_det_gap(self, nu: Tensor) -> Tensor:
        half = nu[..., None] / 2
        return (half.log() - (half - torch.arange(self.d, dtype=FLOAT) / 2).digamma()).sum(-1)

    def log_gaps(self, centre: Tensor, strength: Tensor) -> list[Tensor]:
        return [self._log_det_gap(self._first(strength)).repeat_interleave(self.d**2, 1)]

    def entropy(self, centre: Tensor, strength: Tensor) -> Tensor:
        d, nu, shift = self.d, self._first(strength), self._first(self.shift)
        # Torch's own multivariate log gamma would raise outside its domain.
        log_gamma = (nu[..., None] - torch.arange(d, dtype=FLOAT)).div(2).lgamma().sum(-1)
        of_strength = log_gamma + d * (d - 1) * math.log(math.pi) / 4 + nu * d / 2 * (1 - (nu / 2).log())
        log_det = whitener(self._matrices(centre))[1]
        return (of_strength + ((nu - shift) * self._log_det_gap(nu) - shift * log_det) / 2).sum(1)

    def draw(self, centre: Tensor, strength: Tensor) -> Tensor:
        nu, scale = self._first(strength), self._matrices(unbroadcast(strength, 1) * unbroadcast(centre, 1))
        return InverseWishart(nu, scale).sample().flatten(1)

    def mean(self, centre: Tensor, strength: Tensor) -> Tensor:
        lowered = strength + self.shift.clamp(max=0)
        return (centre * strength / lowered).where(lowered > 0, centre)

    def is_proper(self, strength: Tensor) -> Tensor:
        return (strength > self.d - 1).all(1)


def with_ridge(problem: Problem, per_column: Tensor) -> Problem:
    """Each variance gets the mean of the ridges of the columns that it describes."""
    total, count = torch.zeros(2, problem.space.size + 1, dtype=FLOAT)
    for factor in gaussians(problem.factors, "covariance"):
        if factor.is_observed:
            cells = factor.closed_form("covariance").cells.diagonal(0, -2, -1).flatten(1)
            total.index_add_(0, cells.flatten(), per_column.expand(cells.shape).flatten())
            count += cells.flatten().bincount(minlength=len(count))
    return dataclasses.replace(problem, ridge=ratio(total, count))
