"""Second derivatives by differencing a gradient, and the change of variables that makes them the identity."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..coordinates import Coordinates
from ..problem import Expected, Problem
from ..tensors import FLOAT, outer

MOST_COORDINATES = 1500
BATCH_CELLS = 2**23


def batch_limit(problem: Problem) -> int:
    """How many parameter vectors may go through the data at once."""
    return max(1, BATCH_CELLS // max(problem.cost, 8 * problem.space.size))


def information(
    problem: Problem,
    coordinates: Coordinates,
    vector: Tensor,
    expected: Expected | None,
    steps: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Minus the Hessian of the expected log joint, or without `expected` of the objective; and the steps used."""
    u = coordinates.locate(vector[None])[0]

    def gradient(points: Tensor) -> Tensor:
        anchor = expected and expected.take(torch.zeros(len(points), dtype=torch.long))
        return problem.slope(coordinates, points, anchor, vector)[1]

    def differences(steps: Tensor) -> Tensor:
        up, down = u + torch.diag(steps), u - torch.diag(steps)
        slopes = torch.cat([gradient(points) for points in torch.cat([up, down]).split(batch_limit(problem))])
        return (slopes[len(u) :] - slopes[: len(u)]) / (up - down).diagonal()[:, None]

    matrix, steps = (
        (differences(steps), steps) if steps is not None else _adapt(differences, u, coordinates.has_units)
    )
    return (matrix + matrix.T).nan_to_num(0, 0, 0) / 2, steps


def _adapt(differences: Callable[[Tensor], Tensor], u: Tensor, has_units: Tensor) -> tuple[Tensor, Tensor]:
    """Find steps of about a thousandth of a standard error, in units that are not known beforehand."""
    steps = torch.where(has_units & (u != 0), 1e-5 * u.abs(), 1e-4)
    for attempt in range(6):
        matrix = differences(steps)
        curvature = matrix.diagonal().abs()
        ideal = torch.minimum(1e-3 * curvature.rsqrt(), 1e4 * steps).where(curvature.isfinite(), steps / 1e4)
        ideal = ideal.maximum(1e-13 * u.abs()).where(has_units, ideal.clamp(1e-7, 1e-3))
        if attempt == 5 or ((ideal / steps).log10().abs() < 1.5).all():
            break
        steps = ideal
    return matrix, steps


class Basis(NamedTuple):
    """Directions of about one standard error each: a matrix of columns, or the scales of the axes."""

    directions: Tensor

    def __call__(self, v: Tensor) -> Tensor:
        return v @ self.directions.T if self.directions.dim() == 2 else v * self.directions

    def newton(self, gradient: Tensor) -> Tensor:
        return self(gradient @ self.directions if self.directions.dim() == 2 else gradient * self.directions)


def whiten(matrix: Tensor, has_units: Tensor) -> Basis:
    """A basis for an information matrix, even an indefinite one. No logarithm moves by much more than 1."""
    diagonal = matrix.diagonal().abs()
    floor = (~has_units | (diagonal == 0)).to(FLOAT)
    scale = (diagonal + floor).rsqrt()
    values, vectors = torch.linalg.eigh(matrix * outer(scale, scale))
    definite = (vectors * values.abs()) @ vectors.T + torch.diag(floor * scale**2)
    values, vectors = torch.linalg.eigh(definite)
    return Basis(scale[:, None] * (vectors * values.clamp(min=1e-10).rsqrt()) @ vectors.T)


def local_basis(
    problem: Problem, coordinates: Coordinates, vector: Tensor, expected: Expected | None
) -> Basis:
    if not 0 < coordinates.size <= MOST_COORDINATES:
        return Basis(torch.ones(coordinates.size, dtype=FLOAT))
    return whiten(information(problem, coordinates, vector, expected)[0], coordinates.has_units)
