"""L-BFGS for a batch of independent problems, one gradient evaluation at a time."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..core.tensors import padded

MEMORY = 30
LONGEST_LOG_STEP = 3.0
SUFFICIENT_GAIN = 1e-4
"""Armijo's rule: a step is kept if it gains this share of what the gradient promised."""
SUFFICIENT_CURVATURE = 1e-3
"""A step teaches the curvature only if the slope along it slackens by this share."""


Function = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From coordinates [batch, size] to the value to raise [batch], and its gradient."""


class Basis(NamedTuple):
    """Directions of about one standard error each: a matrix of columns, or the scales of the axes."""

    directions: Tensor

    def __call__(self, v: Tensor) -> Tensor:
        return v @ self.directions.T if self.directions.dim() == 2 else v * self.directions

    def along(self, gradient: Tensor) -> Tensor:
        """A gradient's component along each direction."""
        return gradient @ self.directions if self.directions.dim() == 2 else gradient * self.directions

    def newton(self, gradient: Tensor) -> Tensor:
        """Newton's step, under the curvature that this basis whitens."""
        return self(self.along(gradient))


def _dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(1, keepdim=True)


class LBFGS:
    """Each `step` tries one point per run, and keeps it only if the objective rises."""

    def __init__(
        self,
        function: Function,
        u: Tensor,
        least_gain: float,
        basis: Basis | None = None,
        has_units: Tensor | bool = True,
    ) -> None:
        self.function, self.u, self.least_gain = function, u, least_gain
        self.basis, self.has_units = basis or Basis(torch.ones_like(u[0])), torch.as_tensor(has_units)
        self.value, self.gradient = function(u)
        self.steps = self.changes = u[:, None][:, :0]  # [batch, pair, size]; 0 where a step taught nothing
        self.scale = torch.ones_like(u[:, :1])
        self.move = self._direction()

    @property
    def done(self) -> Tensor:
        """Where the next move promises less than `least_gain`, or less than rounding can show."""
        return ~(_dot(self.gradient, self.move)[:, 0] > self.least_gain + 4e-16 * self.value.abs())

    def _direction(self) -> Tensor:
        """The two-loop recursion over the remembered pairs, as two triangular solves."""
        steps, changes = self.steps, self.changes
        products = (steps @ changes.mT).triu()
        curvatures = products.diagonal(0, 1, 2)
        products = products + torch.diag_embed((curvatures == 0).to(products))
        weights = torch.linalg.solve_triangular(products, steps @ self.gradient[..., None], upper=True)
        direction = self.scale * self.basis.newton(self.gradient - (changes * weights).sum(1))
        rest = curvatures[..., None] * weights - changes @ direction[..., None]
        direction = direction + (steps * torch.linalg.solve_triangular(products.mT, rest, upper=False)).sum(1)
        return self._shortened(direction)

    def _shortened(self, move: Tensor) -> Tensor:
        """The move, cut so that no logarithm or logit changes by much."""
        longest = padded(move.abs().where(~self.has_units, 0)).amax(1, keepdim=True)
        return move * (LONGEST_LOG_STEP / longest).clamp(max=1)

    def step(self) -> None:
        move = self.move.where(~self.done[:, None], 0)
        value, gradient = self.function(self.u + move)
        promised = _dot(self.gradient, move)[:, 0]
        gains = value >= self.value + SUFFICIENT_GAIN * promised
        better = (gains & gradient.isfinite().all(1) & ~self.done)[:, None]
        change = (self.gradient - gradient).where(better, 0)
        curvature = _dot(move, change)
        curved = curvature > SUFFICIENT_CURVATURE * promised[:, None]
        if curved.any():
            self.steps = torch.cat([self.steps[:, 1 - MEMORY :], move.where(curved, 0)[:, None]], 1)
            self.changes = torch.cat([self.changes[:, 1 - MEMORY :], change.where(curved, 0)[:, None]], 1)
        self.scale = (curvature / _dot(change, self.basis.newton(change))).where(curved, self.scale)
        self.u = (self.u + move).where(better, self.u)
        self.value = value.where(better[:, 0], self.value)
        self.gradient = gradient.where(better, self.gradient)
        # Where the slope has not slackened, go on the same way but further.
        onward = self._shortened(3 * move)
        self.move = self._direction().where(curved, onward).where(better, self.move / 4)

    def run(self, most_steps: int) -> Self:
        """Stop when every run is done, or after so many steps."""
        for _ in range(most_steps):
            if self.done.all():
                break
            self.step()
        return self
