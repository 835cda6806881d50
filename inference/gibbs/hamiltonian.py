"""A step of Hamiltonian Monte Carlo, for sites that have no conjugate draw or that it moves slowly."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core import Coordinates, Expected
from ..problem import Problem
from ..updates.gradient import value_and_gradient
from ..updates.lbfgs import Basis

ACCEPTANCE = 0.8
PATH = 1.6
"""In standard deviations. A quarter of an orbit, which takes a normal to an independent draw."""
MOST_LEAPS = 12


@dataclass
class Hamiltonian:
    """It moves the `coordinates`, along a `basis` in which the posterior has about unit spread."""

    problem: Problem
    coordinates: Coordinates
    basis: Basis
    step_size: float = 0.5
    adapts: bool = True

    def __call__(self, vectors: Tensor, given: Expected | None) -> Tensor:
        """On the posterior given these latents; with None, on the marginal one."""
        origin = self.coordinates.locate(vectors)

        def log_density(v: Tensor) -> tuple[Tensor, Tensor]:
            u = origin + self.basis(v)
            value, gradient = value_and_gradient(
                self.problem, self.coordinates, given, vectors, u, is_density=True
            )
            return value, self.basis.along(gradient)

        v, momentum = torch.zeros_like(origin), torch.randn_like(origin)
        step = self.step_size * (0.5 + torch.rand_like(origin[:, :1]))  # so that no orbit closes
        value, gradient = log_density(v)
        before = value - momentum.square().sum(1) / 2
        for _ in range(min(MOST_LEAPS, math.ceil(PATH / self.step_size))):
            momentum = momentum + step / 2 * gradient
            v = v + step * momentum
            value, gradient = log_density(v)
            momentum = momentum + step / 2 * gradient
        acceptance = (value - momentum.square().sum(1) / 2 - before).exp().nan_to_num(0, 0).clamp(max=1)
        if self.adapts:
            self.step_size = min(PATH, self.step_size * math.exp(float(acceptance.mean()) - ACCEPTANCE))
        moved = self.coordinates.vector(origin + self.basis(v), vectors)
        return moved.where((torch.rand_like(acceptance) < acceptance)[:, None], vectors)
