"""The spread and the equal-tailed intervals of draws: a posterior's own, and those of the other kinds."""

import numpy as np
import torch
from torch import Tensor

from ...errors import ModelError
from .estimate import Estimate


def equal_tails(draws: Tensor, level: float) -> Tensor:
    """From [draw, quantity]."""
    return torch.from_numpy(np.quantile(draws.numpy(), [(1 - level) / 2, (1 + level) / 2], 0).T)


def spread(draws: Tensor) -> Tensor:
    """A cell that never changes has exactly 0."""
    return (draws - draws[0]).std(0)


def _draws(estimate: Estimate) -> Tensor:
    if estimate.draws is None:
        raise ModelError.of(
            "'{method}' has no posterior. Leave out {option:by}, or fit with {option:method='vb'} or 'nuts'.",
            method=estimate.method,
        )
    return estimate.flat(estimate.draws, axes=2).flatten(0, 1)


def errors(estimate: Estimate) -> Tensor:
    return spread(_draws(estimate))


def intervals(estimate: Estimate, level: float) -> Tensor:
    return equal_tails(_draws(estimate), level)
