"""The sufficient statistics of a Gaussian. They are kept about their own mean, so that no digits cancel."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...core.tensors import outer, ratio


@dataclass
class Moments:
    """[batch, state, context, ...]: the count, mean and scatter of (design, residual), by responsibility."""

    count: Tensor
    mean: Tensor
    scatter: Tensor
    coefficients: Tensor | None  # those that the residuals are from; None for a mean by row
    covariance: Tensor  # as it was then

    @property
    def rows(self) -> Tensor:
        """What the scatter is divided by."""
        return self.count

    def __add__(self, other: "Moments") -> "Moments":
        count, distance = self.count + other.count, other.mean - self.mean
        share = ratio(other.count, count)[..., None]
        scatter = self.scatter + other.scatter + outer(self.count[..., None] * share * distance, distance)
        return Moments(count, self.mean + share * distance, scatter, self.coefficients, self.covariance)

    def normal_equations(self) -> tuple[Tensor, Tensor]:
        """With u = (1, design) and r the residual: the sums of u uᵀ and of u rᵀ."""
        d = self.covariance.shape[-1]
        mean = torch.nn.functional.pad(self.mean, (1, 0), value=1.0)
        raw = torch.nn.functional.pad(self.scatter, (1, 0, 1, 0)) + outer(self.count[..., None] * mean, mean)
        return raw[..., :-d, :-d], raw[..., :-d, -d:]

    def scatter_about(self, coefficients: Tensor | None) -> Tensor:
        """The sum of r rᵀ for the residuals from other coefficients; with None, from the same."""
        d = self.covariance.shape[-1]
        mean, scatter = self.mean[..., -d:], self.scatter[..., -d:, -d:]
        if coefficients is not None and self.coefficients is not None:
            change = coefficients - self.coefficients
            mean = mean - change[..., 0, :]
            if change.shape[-2] > 1:
                slopes, design = change[..., 1:, :], slice(None, -d)
                mean = mean - (self.mean[..., design, None] * slopes).sum(-2)
                cross = slopes.mT @ self.scatter[..., design, -d:]
                scatter = scatter - cross - cross.mT + slopes.mT @ self.scatter[..., design, design] @ slopes
        return scatter + outer(self.count[..., None] * mean, mean)
