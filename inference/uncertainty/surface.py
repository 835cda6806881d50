"""The surface that a profile walks on: the log likelihood or log posterior, and its competing tops."""

import math
from functools import cached_property

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from ..core import Coordinates, Expected, Point
from ..core.tensors import FLOAT, generator
from ..data.sample import subsample
from ..diagnostics.information import RUNGS
from ..diagnostics.separation import find_separation
from ..em import EM
from ..order.rotation import Rotations
from ..problem import Problem
from ..search.degeneracy import Grade, grades
from ..search.iteration import advance
from ..search.judging import grade
from ..search.runs import Limits, Runs
from ..search.starts import Starts, has_components
from ..updates.curvature import gradient_limit, local_basis
from ..updates.gradient import value_and_gradient
from ..updates.lbfgs import LBFGS, Basis

STARTS, EM_STEPS, MOST_RIVALS = 24, 30, 3
CLIMBING_STEPS, LEAST_GAIN = 40, 1e-4
SAME_TOP = 0.02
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
        return (self.problem.expect(Point(vectors)).objective + self.is_density * log_jacobian).nan_to_num(
            -math.inf
        )

    def climbable(self, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The heights, their gradients, and the `occupancy`."""
        with torch.enable_grad():
            leaf = u.detach().requires_grad_()
            vectors, log_jacobian = self.coordinates.unpack(leaf)
            extra = (
                torch.autograd.grad(log_jacobian.sum() + 0 * leaf.sum(), leaf)[0] if self.is_density else 0
            )
        expected = self.problem.expect(Point(vectors.detach()))
        _, gradient = value_and_gradient(self.problem, self.coordinates, expected, self.vector, u)
        return (
            expected.objective + self.is_density * log_jacobian.detach(),
            gradient + extra,
            occupancy(expected),
        )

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

    def climbed(self, u: Tensor, basis: Basis, sound: bool = False) -> tuple[Tensor, Tensor]:
        """The vectors at the tops that these points lead to, and their heights."""
        search = LBFGS(lambda u: self.climbable(u)[:2], u, LEAST_GAIN, basis, self.coordinates.has_units)
        vectors = self.coordinates.vector(search.run(CLIMBING_STEPS).u)
        kept = self.are_sound(vectors) if sound else slice(None)
        return vectors[kept], search.value[kept]

    def tops(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """As `climbed`, from vectors."""
        u = torch.stack([self.inside(x) for x in vectors])
        return self.climbed(u, self.basis(u[0]))

    def rivals(self, reach: float) -> Tensor:
        """Other sound optima within `reach` nats of the estimate, with their components labelled like its."""
        problem, none = self.problem, self.vector[None][:0]
        is_long = problem.is_streamed or subsample(problem, generator(0)) is not problem
        if is_long or problem.variational or not has_components(problem):
            return none
        starts, here = Starts(EM(problem), seed=0), problem.expect_at(self.vector).objective
        runs = advance(Runs(EM(problem), starts.fresh(STARTS), Limits(tol=1e-3)), EM_STEPS)
        gains = (runs.objective - here).where(grade(runs) == Grade.SOUND, -math.inf)
        order = gains.argsort(descending=True)
        is_new = (gains[order].diff(prepend=torch.tensor([math.inf], dtype=FLOAT)).abs() > SAME_TOP) & (
            gains[order].abs() > SAME_TOP
        )
        found = runs.vectors[order[is_new & (gains[order].abs() < reach)][:MOST_RIVALS]]
        if not len(found):
            return none
        guesses = {}
        for name, x in problem.answers(Point(torch.cat([self.vector[None], found]))).marginals.items():
            orders = [linear_sum_assignment((x[0] @ own.T).numpy(), maximize=True)[1] for own in x[1:]]
            guesses[name] = torch.stack([own[order] for own, order in zip(x[1:], orders, strict=True)])
        found = starts.from_guesses(guesses, starts.pooled)
        found = advance(Runs(EM(problem), found, Limits(tol=1e-2)), EM_STEPS // 2).vectors
        found = found[self.are_sound(found)]
        return problem.planned(Rotations).aligned(found, self.vector) if len(found) else none

    def are_sound(self, vectors: Tensor) -> Tensor:
        expected = self.problem.expect(Point(vectors))
        return grades(self.problem, expected, expected.objective.isfinite()) == Grade.SOUND
