"""The M-step for Gaussian means: the mean of the rows, weighted by their responsibilities."""

from typing import Any

from torch import Tensor

from ..core import Expected
from ..core.tensors import padded, ratio
from ..families.gaussian.factor import gaussians
from ..families.gaussian.moments import Moments
from ..problem import Problem
from .regression import Regressions


class Means:
    """Means, and the coefficients of regressions, which `regression.py` solves for."""

    in_words = "weighted least squares"

    def __init__(self, problem: Problem) -> None:
        self.movable = problem.space.mask(problem.structure.closed_form) & problem.space.free
        self._plans: dict[tuple[str, ...], Regressions] = {}
        self.own = self._plan({factor.name: factor for factor in gaussians(problem.factors, "mean")})

    def __call__(self, parameters: Tensor, expected: Expected) -> Tensor:
        plan, moments = self.met_by(expected)
        if not plan.n_groups:
            return parameters
        if not plan.is_plain:
            return parameters + plan.least_squares(moments)
        # The statistics are of the residuals from the old mean, so that no digits are lost beside an offset.
        weighted_sum, total_weight = parameters.new_zeros(2, len(parameters), parameters.shape[1] + 1)
        for cells, each in zip(plan.moving, moments, strict=True):
            # A mean that is tied, or has a prior, weighs each of its sources by its precision.
            weight = (each.count / each.covariance[..., 0, 0]).unsqueeze(-1).expand_as(each.mean)
            if cells is not None:
                weighted_sum.index_add_(1, cells, (weight * each.mean).flatten(1))
                total_weight.index_add_(1, cells, weight.flatten(1))
        mean_residual = ratio(weighted_sum, total_weight)
        return parameters + mean_residual[:, :-1]

    def met_by(self, expected: Expected) -> tuple[Regressions, list[Moments]]:
        """The plan for the factors of an E-step, which partitions may add to, and their moments."""
        entries = {key: x for key, x in expected.entries.items() if x.factor.closed_form("mean")}
        plan = self._plan({key: entry.factor for key, entry in entries.items()})
        return plan, [entry.statistics for entry in entries.values()]

    def _plan(self, factors: dict[str, Any]) -> Regressions:
        if tuple(factors) not in self._plans:
            self._plans[tuple(factors)] = Regressions(list(factors.values()), padded(self.movable))
        return self._plans[tuple(factors)]
