"""A sampler's potential, which is minus the log posterior, and its gradient, for a batch of points."""

import math

import torch
from torch import Tensor

from ..core.tensors import FLOAT
from ..problem import Problem
from ..reading.probes import FAILURES
from .wrapped import Wrapped

STEP = 1e-3
"""In standard deviations. Leapfrog steps along an inexact gradient still sample the exact posterior."""
MOST_DIFFERENCED = 300_000
"""Up to this many numbers in a pass, extra points cost less than autograd's way back does."""
CELL_COST = 50
"""What a parameter costs in a pass, in the units of `Problem.cost`."""


def _cost_of_a_point(problem: Problem) -> float:
    """What one more point adds to a pass. For an integral or the program's own formula, that is unknown."""
    is_by_tables = not problem.integrals and not any(factor.requests for factor in problem.factors)
    return problem.cost + CELL_COST * problem.space.size if is_by_tables else math.inf


def _by_differences(model: Wrapped, v: Tensor) -> tuple[Tensor, Tensor]:
    steps = STEP * torch.eye(v.shape[1] + 1, dtype=FLOAT)[:, 1:]
    with torch.inference_mode():
        vectors, log_jacobian = model.unpack((v[:, None] + steps).flatten(0, 1))
        energies = -(model.compact.objectives(vectors) + log_jacobian).view(len(v), -1)
    return energies[:, 0], (energies[:, 1:] - energies[:, :1]) / STEP


def _by_autograd(model: Wrapped, v: Tensor) -> tuple[Tensor, Tensor]:
    leaf = v.clone().requires_grad_()
    energies = -model.log_density(leaf)
    return energies.detach(), torch.autograd.grad(energies.sum(), leaf)[0]


def potential(model: Wrapped, v: Tensor) -> tuple[Tensor, Tensor]:
    """At standardised points [batch, size]. A step too far gives NaN, which to Pyro is a divergence."""
    if len(v) <= model.batch_limit:
        is_small = v.numel() * model.compact.planned(_cost_of_a_point) <= MOST_DIFFERENCED
        try:
            return (_by_differences if is_small else _by_autograd)(model, v)
        except FAILURES:  # such as a covariance that is no longer positive definite
            if len(v) == 1:
                return torch.full((1,), math.nan, dtype=FLOAT), torch.zeros_like(v)
    energies, gradients = zip(*(potential(model, half) for half in v.chunk(2)), strict=True)
    return torch.cat(energies), torch.cat(gradients)
