"""The M-step for the coefficients of logits and log rates: one Newton step, shortened so that it cannot fall.

If a step moves no row's logits apart by more than m, the curvature along it changes by at most a factor eᵐ.
So the share log(1 + m) / m of Newton's step is sure to gain (Sun and Tran-Dinh, 2019), and needs no rows.
"""

from typing import Any

import torch
from torch import Tensor

from ..core import Expected, Point
from ..core.tensors import inverse
from ..families.linked import Linked
from ..problem import Problem
from .regression import solve

DAMPING = 1e-13
"""Of each row's weight. Below it the curvature is rounding, and a separated coefficient stops growing."""


class Newton:
    """All such cells together. A normal prior or density that they feed adds its quadratic."""

    in_words = "a Newton step on its logits or log rates"

    def __init__(self, problem: Problem) -> None:
        space = problem.space
        self.cells = (
            space.mask([space.sites[name] for name in problem.structure.newton]) & space.free
        ).nonzero()[:, 0]
        self.places = torch.full((space.size + 1,), len(self.cells)).index_copy_(
            0, self.cells, torch.arange(len(self.cells))
        )

    def __call__(self, parameters: Tensor, expected: Expected) -> Tensor:
        gradient, curvature, gram = self.system(parameters, expected)
        step = solve(curvature + DAMPING * gram, gradient).nan_to_num(0, 0, 0)
        change = Point(torch.zeros_like(parameters).index_copy_(1, self.cells, step))
        linked = [entry.factor for entry in expected.entries.values() if isinstance(entry.factor, Linked)]
        farthest = torch.stack(
            [factor.range_of(factor.coefficients(change)) for factor in linked] or [0 * step[:, 0]]
        )
        farthest = farthest.amax(0).clamp(min=1e-12)[:, None]
        return parameters + change.value * (farthest.log1p() / farthest)

    def system(self, parameters: Tensor, expected: Expected) -> tuple[Tensor, Tensor, Tensor]:
        """The gradient, the curvature, and what the curvature would be if no probability were near 0 or 1."""
        size = len(self.cells) + 1
        gradient, matrices = (
            parameters.new_zeros(len(parameters), size),
            parameters.new_zeros(2, len(parameters), size * size),
        )

        def add(affine: Any, states: Any, own: Tensor, curvature: Tensor, gram: Tensor) -> None:
            places, matrix = self.places[affine.cells[states]], affine.matrix[states].flatten(2, 3)
            gradient.index_add_(1, places.flatten(), (own.flatten(-2)[..., None, :] @ matrix).flatten(1))
            both = torch.stack([curvature, gram]).flatten(-4, -3).flatten(-2)
            pairs = places[..., None] * size + places[..., None, :]
            matrices.index_add_(2, pairs.flatten(), (matrix.mT @ both @ matrix).flatten(2))

        for factor, statistics, _, _ in expected.entries.values():
            if isinstance(factor, Linked):
                eye = torch.eye(statistics.gradient.shape[-1], dtype=parameters.dtype)
                add(
                    factor.affine,
                    factor.leaders,
                    statistics.gradient,
                    statistics.curvature,
                    _product(statistics.gram, eye),
                )
            elif (mean := factor.closed_form("mean")) and (self.places[mean.cells] < len(self.cells)).any():
                (gram, cross), precision = statistics.normal_equations(), inverse(statistics.covariance)
                cross = cross - gram @ (mean(Point(parameters)) - statistics.coefficients)
                add(mean, slice(None), cross @ precision, *[_product(gram, precision)] * 2)
        curvature, gram = matrices.unflatten(2, (size, size))[..., :-1, :-1]
        return gradient[:, :-1], curvature, gram


def _product(columns: Tensor, logits: Tensor) -> Tensor:
    """[..., column, logit, column, logit]."""
    return columns[..., :, None, :, None] * logits[..., None, :, None, :]
