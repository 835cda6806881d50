"""Errors from the observed information, and Wald's intervals, kept within each cell's support."""

from typing import Any

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor

from .estimate import Estimate, normal_quantile


def errors(estimate: Estimate) -> Tensor:
    return estimate.flat(estimate.information.standard_errors(estimate.derive))


def wald(x: Any, errors: Any, level: float, low: Any = -np.inf, high: Any = np.inf) -> np.ndarray:
    """[..., (low, high)]: symmetric in the logit between two bounds, and in the logarithm beside one."""
    reach = normal_quantile(level) * np.asarray(errors)[..., None] * [-1, 1]
    x, low, high = (np.asarray(each, float)[..., None] for each in (x, low, high))
    with np.errstate(all="ignore"):
        above, below, width = x - low, high - x, high - low
        return np.select(
            [reach == 0, np.isfinite(width), np.isfinite(low), np.isfinite(high)],
            [
                x,
                low + width * expit(logit(above / width) + reach * width / (above * below)),
                low + above * np.exp(reach / above),
                high - below * np.exp(-reach / below),
            ],
            x + reach,
        )


def intervals(estimate: Estimate, level: float) -> Tensor:
    """From the fit's default errors, whichever kind they are."""
    x, errors = estimate.quantities.numpy(), estimate.errors.numpy()
    return torch.from_numpy(wald(x, errors, level, *estimate.bounds.numpy().T))
