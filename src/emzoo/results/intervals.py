"""Intervals for the parameters: Wald's, kept within each cell's support, and the posterior's."""

import numbers
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.special import expit, logit, ndtri
from torch import Tensor
from torch.distributions import constraints, transform_to

from ..errors import ModelError
from ..inference.core.tensors import FLOAT, generator, own_autograd
from ..inference.families.support import of_cells
from ..inference.reading.probes import FAILURES
from ..inference.reading.tracing import run
from ..inference.task import Task
from ..inputs.deterministic import derived
from .answers import Arrays
from .fitted import Fitted

PROBES = 24
_MATRICES = tuple(map(type, (constraints.positive_definite, constraints.lower_cholesky)))


def normal_quantile(level: float) -> float:
    """How many standard errors a two-sided interval reaches."""
    if isinstance(level, bool) or not isinstance(level, numbers.Real) or not 0 < level < 1:
        raise ModelError(f"level is {level!r}, but it must lie between 0 and 1, as 0.95 does.")
    return float(ndtri((1 + level) / 2))


def _bounds_of(support: Any, shape: torch.Size) -> np.ndarray:
    support = of_cells(support)
    low, high = getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)
    if isinstance(support, type(constraints.simplex)):
        low, high = 0, 1
    elif isinstance(support, type(constraints.corr_cholesky)):
        low, high = -1, 1
    elif isinstance(support, _MATRICES):
        low = np.where(np.eye(shape[-1]), 0, -np.inf)
    return np.stack([np.broadcast_to(np.asarray(x, float), shape) for x in (low, high)], -1)


def _far_from(x: Tensor, support: Any, source: torch.Generator) -> Tensor:
    """A random value in the support, of the site's own magnitude or beyond."""
    try:
        transform = transform_to(support)
    except NotImplementedError:
        return x
    u = transform.inv(x).nan_to_num(0, 0, 0)
    spread = 3 * (1 + u.abs()) if isinstance(of_cells(support), type(constraints.real)) else 3
    return transform(u + spread * torch.randn(u.shape, generator=source, dtype=FLOAT))


@own_autograd()
def _bounds(fit: Fitted, task: Task) -> Arrays:
    """[..., (low, high)]. What a program derives declares no support, so it is tried at far values."""
    values, source, probes = fit.values, generator(0), []
    sites = run(task.traced(priors=False).runner.program, task.args, values, None).statements
    found = {name: _bounds_of(sites[name].support, x.shape) for name, x in values.items()}
    for _ in range(PROBES if fit.params.keys() - values.keys() else 0):
        with suppress(*FAILURES):
            far = {name: _far_from(x, sites[name].support, source) for name, x in values.items()}
            probes.append(derived(fit.binding, task.args, far))
    for name in fit.params.keys() - values.keys():
        seen = np.stack([fit.params[name], *(probe[name].numpy() for probe in probes)])
        is_positive, is_small = (~x.any(0) & bool(probes) for x in (seen < 0, abs(seen) > 1))
        low = np.where(is_positive, 0, np.where(is_small, -1, -np.inf))
        found[name] = np.stack([low, np.where(is_small, 1, np.inf)], -1)
    return found


def bounds(fit: Fitted) -> Arrays:
    """The limits of each cell's support."""
    return fit._remember("bounds", partial(_bounds, fit))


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


def intervals(fit: Fitted, level: float = 0.95, by: str | None = None) -> Arrays:
    """See `Fit.intervals`."""
    normal_quantile(level)
    if by not in (None, "wald", "posterior"):
        raise ModelError.of(
            "There are no intervals by {by!r}. Use {option:by='wald'} or, after a method that has a "
            "posterior, 'posterior'.",
            by=by,
        )
    if by != "wald" and fit.draws is not None:
        tails = [(1 - level) / 2, (1 + level) / 2]
        return {name: np.moveaxis(np.quantile(x, tails, (0, 1)), 0, -1) for name, x in fit.draws.items()}
    if by == "posterior":
        raise ModelError.of(
            "'{method}' has no posterior. Use {option:by='wald'}, or fit with {option:method='vb'} or "
            "'nuts'.",
            method=fit.method,
        )
    errors, limits = fit.standard_errors(), bounds(fit)
    return {
        name: wald(x, errors[name], level, *np.moveaxis(limits[name], -1, 0))
        for name, x in fit.params.items()
    }
