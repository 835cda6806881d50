"""A normal vector of which only some cells were seen (Ghahramani and Jordan, 1994)."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.tensors import outer, whitener


class Marginal(NamedTuple):
    """The normal over the cells that were seen. A residual has 0 in the others."""

    whiten: Tensor  # W with Wᵀ W the precision of those cells
    log_det: Tensor

    @classmethod
    def of(cls, covariance: Tensor, seen: Tensor) -> "Marginal":
        kept, eye = outer(seen, seen), torch.eye(seen.shape[-1], dtype=covariance.dtype, device=seen.device)
        whiten, log_det = whitener(covariance.where(kept, eye))
        return cls(whiten * kept, log_det)

    def conditional(self, covariance: Tensor) -> tuple[Tensor, Tensor]:
        """The matrix that takes a residual to its expectation given those cells, and the covariance left."""
        regression = self.whiten @ covariance
        return regression.mT @ self.whiten, covariance - regression.mT @ regression
