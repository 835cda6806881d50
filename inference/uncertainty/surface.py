"""The surface that a profile walks on: the log likelihood or log posterior."""

import math
from functools import cached_property

import torch
from torch import Tensor

from ..core import Coordinates, Expected, Point
from ..diagnostics.information import RUNGS
from ..diagnostics.separation import find_separation
from ..problem import Problem
from ..search.degeneracy import Grade, grades
from ..updates.curvature import gradient_limit, local_basis
from ..updates.gradient import value_and_gradient
from ..updates.lbfgs import LBFGS, Basis

CLIMBING_STEPS, LEAST_GAIN = 40, 1e-4
LIFT = 0.01
"""A parameter on a boundary feels no gradient, so it is moved inside until that costs about so many nats."""


class Angles(Coordinates):
    """Each probability's odds are tan² of its coordinate, so that 0 and 1 are ordinary points."""

    @cached_property
    def is_angle(self) -> Tensor:
        sites = [self.space.sites[name] for name in self.charts]
        marks = [
            torch.full((n,), x.link.kind in ("probability", "simplex"))
            for x, n in zip(sites, self.sizes, strict=True)
        ]
        return torch.cat([torch.zeros(0, dtype=torch.bool), *marks])

    def unpack(self, u: Tensor, rest: Tensor | None = None) -> tuple[Tensor, Tensor]:
        log_odds = u.where(self.is_angle, 1).tan().square().clamp(1e-30, 1e15).log()
        return super().unpack(log_odds.where(self.is_angle, u), rest)

    def locate(self, vector: Tensor) -> Tensor:
        u = super().locate(vector)
        return (u / 2).exp().atan().where(self.is_angle, u)


def occupancy(expected: Expected) -> Tensor:
    """[batch]: the expected rows of the emptiest component."""
    counts = [x.counts.amin(1) for x in expected.entries.values() if x.factor.is_observed]
    return torch.stack([torch.full_like(expected.objective, math.inf), *counts]).amin(0)


class Surface:
    """With `is_density`, the posterior density of the logs and logits, which has no top on a boundary."""

    def __init__(self, problem: Problem, vector: Tensor, is_density: bool = False) -> None:
        self.problem, self.vector, self.is_density = problem, vector, is_density
        self.coordinates = Angles(problem.space, vector, problem.structure.active)
        self.batch = gradient_limit(problem)

    def heights(self, u: Tensor) -> Tensor:
        vectors, log_jacobian = self.coordinates.unpack(u)
        heights = self.problem.expect(Point(vectors)).objective + self.is_density * log_jacobian
        return heights.nan_to_num(-math.inf)

    def climbable(self, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The heights, their gradients, and the `occupancy`."""
        vectors, log_jacobian = self.coordinates.unpack(u)
        expected = self.problem.expect(Point(vectors))
        _, gradient = value_and_gradient(
            self.problem, self.coordinates, expected, self.vector, u, self.is_density
        )
        return expected.objective + self.is_density * log_jacobian, gradient, occupancy(expected)

    def _are_free(self, u: Tensor, moves: Tensor) -> Tensor:
        heights = torch.cat([self.heights(x) for x in torch.cat([u[None], u + moves]).split(self.batch)])
        return (heights[1:] - heights[0]).abs() < LIFT

    def _while_free(self, u: Tensor, *ways: Tensor) -> Tensor:
        """The last point that costs nothing, along the first of these rows of moves that comes to cost."""
        for moves in ways:
            if (count := int(self._are_free(u, moves).cumprod(0).sum())) < len(moves):
                return u + moves[count - 1] if count else u
        return u

    def inside(self, vector: Tensor) -> Tensor:
        """The vector's coordinates, brought in from any boundary or infinity."""
        problem, coordinates = self.problem, self.coordinates
        u, home = coordinates.locate(torch.stack([vector, problem.structure.typical]))
        margin = math.sqrt(LIFT / max(1, problem.n_observations))
        u = u.clamp(margin, math.pi / 2 - margin).where(coordinates.is_angle, u)
        if (excess := find_separation(problem, vector).excess).any():
            way = coordinates.locate(torch.stack([vector, vector - excess])).diff(dim=0)
            u = self._while_free(u, RUNGS[:, None] / len(RUNGS) * way)
        logs = torch.diag((home - u).sign())[~coordinates.has_units & ~coordinates.is_angle]
        for inward in logs[self._are_free(u, logs) & logs.any(1)]:
            skipped = (inward @ (home - u) - len(RUNGS) / 2).clamp(min=0)
            u = self._while_free(u, (skipped + RUNGS[:, None]) * inward, -RUNGS[:, None] * inward)
        return u

    def basis(self, u: Tensor) -> Basis:
        """Directions of one standard error each, at one point."""
        return local_basis(self.problem, self.coordinates, self.coordinates.vector(u[None])[0], None)

    def climbed(self, u: Tensor, basis: Basis) -> tuple[Tensor, Tensor]:
        """The vectors at the tops that these points lead to, and their heights."""
        search = LBFGS(lambda u: self.climbable(u)[:2], u, LEAST_GAIN, basis, self.coordinates.has_units)
        return self.coordinates.vector(search.run(CLIMBING_STEPS).u), search.value

    def tops(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """As `climbed`, from vectors."""
        u = torch.stack([self.inside(x) for x in vectors])
        return self.climbed(u, self.basis(u[0]))

    def are_sound(self, vectors: Tensor) -> Tensor:
        expected = self.problem.expect(Point(vectors))
        return grades(self.problem, expected, expected.objective.isfinite()) == Grade.SOUND
