"""The limits of each reported cell, within which its interval must stay."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints, transform_to

from ..errors import DataError
from ..inference.core.tensors import FLOAT, generator, own_autograd
from ..inference.families.support import of_cells
from ..inference.reading.probes import FAILURES
from ..inference.reading.tracing import run
from ..inference.task import Task
from ..inputs.deterministic import derived
from ..models import Model
from .answers import Arrays
from .records import FitRecord

PROBES = 24
_MATRICES = tuple(map(type, (constraints.positive_definite, constraints.lower_cholesky)))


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
def _bounds(fit: FitRecord, task: Task) -> Arrays:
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


def bounds(fit: FitRecord) -> Arrays:
    """For each of `params`. A file of format 1 lacks them, but a zoo model runs on blank rows too."""
    if fit.task is None and isinstance(fit.model, Model) and "bounds" not in fit.remembered:
        with suppress(DataError):  # unless it needs covariates
            return _bounds(fit, Task(fit.binding.program, fit.model.blank(2)))
    return fit._remember("bounds", partial(_bounds, fit))
