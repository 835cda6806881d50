"""Real parameters on their way to infinity: some do better beyond it, and some have no finite estimate."""

import torch
from torch import Tensor

from ..core import Coordinates
from ..core.tensors import FLOAT, outer
from ..problem import Problem
from ..updates.curvature import MOST_COORDINATES, Curvature

FAR = 6.0
"""From its typical value."""
MOST_TRIED = 100
LANDINGS = torch.tensor([1.0, 3.0, 9.0], dtype=FLOAT)
NO_LOSS = 0.05


class FarOut:
    """The real coordinates, of the numerical M-step beside an integral, that lie far from home."""

    def __init__(self, problem: Problem, vector: Tensor) -> None:
        self.problem, self.vector = problem, vector
        self.coordinates = coordinates = Coordinates(problem.space, vector, problem.structure.gradient)
        self.u, self.home = coordinates.locate(torch.stack([vector, problem.structure.typical]))
        is_far = coordinates.has_units & ((self.u - self.home).abs() > FAR)
        self.axes = is_far.nonzero()[: MOST_TRIED if coordinates.size <= MOST_COORDINATES else 0, 0]

    def information(self) -> Tensor:
        curvature = Curvature(self.problem, self.coordinates, self.vector, rough=True)
        back = curvature.frame.inverse()
        return back.T @ curvature(self.problem.expect_at(self.vector)) @ back

    def gains(self, moves: Tensor) -> Tensor:
        objectives = self.problem.objectives(
            self.coordinates.vector(self.u + torch.cat([0 * moves[:1], moves]))
        )
        return (objectives[1:] - objectives[0]).nan_to_num(-torch.inf)


def through_infinity(problem: Problem, vector: Tensor) -> Tensor:
    """In a (z - b), the sign of a changes only as b passes through infinity. So flip both, and keep a b."""
    has_products = problem.integrals and problem.structure.loadings
    if not has_products or not len((far := FarOut(problem, vector)).axes):
        return vector
    information, u, eye = far.information(), far.u, torch.eye(len(far.u), dtype=FLOAT)
    scale = information.diagonal().abs().rsqrt()
    ties = (information * outer(scale, scale) * (1 - eye)).abs().nan_to_num(
        0, 0, 0
    ) * far.coordinates.has_units
    b, a = far.axes, ties[far.axes].argmax(1)
    factors = -u[b].abs() / LANDINGS[:, None]
    moves = (u[a] * (factors - 1))[..., None] * eye[a] + (u[b] * (1 / factors - 1))[..., None] * eye[b]
    gains, landings = far.gains(moves.flatten(0, 1)).view(factors.shape).max(0)
    moves = moves[landings, torch.arange(len(b))][gains > 0]
    if not len(moves):
        return vector
    moves = torch.cat([moves, moves.sum(0, keepdim=True)])
    return far.coordinates.vector((u + moves[far.gains(moves).argmax()])[None])[0]


def runaways(problem: Problem, vector: Tensor) -> list[str]:
    """The cells that could go as far again, with the others following, for nothing; but not come home."""
    if not problem.integrals or not len((far := FarOut(problem, vector)).axes):
        return []
    information = far.information()
    scale = information.diagonal().abs().rsqrt().nan_to_num(1, 1)
    scaled = information * outer(scale, scale) + 1e-9 * torch.eye(len(scale), dtype=FLOAT)
    following = (torch.linalg.inv_ex(scaled).inverse * outer(scale, scale))[far.axes]
    following, away = following / following[:, far.axes].diagonal()[:, None], far.u - far.home
    # The others follow as the curvature says; or those tied to it grow in proportion; or they stay.
    is_tied, alone = scaled[far.axes].abs() > 1e-3, torch.eye(len(away), dtype=FLOAT)[far.axes]
    moves = torch.stack([following * away[far.axes, None], far.u * is_tied, away * alone])
    onward, ways = far.gains(moves.flatten(0, 1)).view(moves.shape[:2]).max(0)
    moves = moves[ways, torch.arange(len(ways))]
    slack = NO_LOSS * problem.unit_weight + 3 * problem.error
    free = moves[(onward > -slack) & (far.gains(-moves) < -10 * slack)]
    return far.coordinates.names(far.axes[(free.abs() > away.abs() / 2).any(0)[far.axes]])


def outruns_the_nodes(problem: Problem, before: Tensor, after: Tensor) -> bool:
    """Whether the gain between two optima is only the error of a quadrature, which cannot follow a step."""
    problem.refine(after)
    if (error := problem.error) < NO_LOSS * problem.unit_weight / 10:
        return False
    problem.refine(before)
    if float(problem.objectives(torch.stack([before, after])).diff()) < 3 * (error - problem.error):
        return True
    problem.refine(after)
    return False
