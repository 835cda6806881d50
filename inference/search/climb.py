"""Iterate a method's step from a batch of starts, with acceleration that never lets the objective fall."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..coordinates import Coordinates
from ..problem import Expected, Problem
from ..space import Point
from ..updates.curvature import local_basis
from ..updates.quasi_newton import QuasiNewton
from .units import Units

STALL_STEPS = 30
STALL_GAIN = 1e-9
QUASI_NEWTON_STEPS = 60


class Method(Protocol):
    """EM or variational Bayes. A state begins with the parameter vector, or the centre of its posterior."""

    problem: Problem
    hard: bool

    def point(self, state: Tensor, /) -> Point: ...
    def e_step(self, state: Tensor, /) -> Expected: ...
    def m_step(self, expected: Expected, /) -> Tensor: ...
    def step(self, state: Tensor, /) -> tuple[Tensor, Tensor]: ...


@dataclass(frozen=True)
class Limits:
    max_iter: int = 5000
    tol: float = 1e-7
    """The estimated distance to the optimum at which to stop, in each parameter's natural unit."""
    accelerate: bool = True
    on_step: Callable[[], None] = lambda: None


class Climb:
    """`objective` is at `state`, and one plain step leads from there to `ahead`."""

    def __init__(self, method: Method, origin: Tensor, limits: Limits) -> None:
        self.method, self.limits = method, limits
        self.origin = self.state = origin
        self.objective, self.ahead = method.step(origin)
        self.objective = self.objective.nan_to_num(-math.inf, -math.inf, -math.inf)
        self.units = Units(method.problem, origin)
        self.converged = torch.zeros(len(origin), dtype=torch.bool)
        self.reach = torch.full((len(origin), 1), 4.0, dtype=origin.dtype)
        self.slowness = torch.ones_like(self.reach)
        self.history: list[Tensor] = []
        self.times: list[float] = []

    def __len__(self) -> int:
        return len(self.state)

    @property
    def alive(self) -> Tensor:
        return self.objective > -math.inf

    @property
    def vectors(self) -> Tensor:
        return self.state[:, : self.method.problem.space.size]

    def keep(self, members: Tensor) -> "Climb":
        kept = copy.copy(self)
        for name in ("origin", "state", "objective", "ahead", "converged", "reach", "slowness"):
            setattr(kept, name, getattr(self, name)[members])
        kept.history, kept.times = [x[members] for x in self.history], list(self.times)
        return kept

    def advance(self, steps: float = math.inf) -> "Climb":
        """Take up to `steps` more E-steps, stopping at the cap or when every live member has converged."""
        steps, moves = min(steps, self.limits.max_iter - len(self.history)), self._moves()
        while steps > 0 and (self.alive & ~self.converged).any():
            next(moves)
            self.history.append(self.objective)
            self.times.append(time.perf_counter())
            self.limits.on_step()
            if self.limits.tol > 0 and len(self.history) > STALL_STEPS:
                gain = self.objective - self.history[-1 - STALL_STEPS]
                self.converged = self.converged | (
                    gain < STALL_GAIN * self.limits.tol / Limits.tol + self._noise
                )
            steps -= 1
        return self

    @property
    def _noise(self) -> Tensor:
        return 2e-15 * self.objective.abs()

    def _moves(self) -> Iterator[None]:
        accelerate = self.limits.accelerate and not self.method.hard
        while True:
            before = self.state
            yield self._plain_step()
            if accelerate and self.method.problem.structure.gradient:
                yield from self._quasi_newton()
            elif accelerate:
                yield from self._extrapolate(before)

    def _accept(self, accepted: Tensor, state: Tensor, objective: Tensor, ahead: Tensor) -> None:
        self.state, self.ahead = (
            state.where(accepted[:, None], self.state),
            ahead.where(accepted[:, None], self.ahead),
        )
        self.objective = objective.where(accepted, self.objective)

    def _lengths(self, *differences: Tensor) -> list[Tensor]:
        """Each difference in natural units, less what rounding alone could cause."""
        units, slack = self.units(self.state), 1e-15 * self.vectors.abs()
        return [
            ((x[:, : units.shape[1]].abs() - slack).clamp(min=0) / units).norm(dim=1, keepdim=True)
            for x in differences
        ]

    def _plain_step(self) -> None:
        before, state = self.state, self.ahead
        objective, ahead = self.method.step(state)
        # Only a collapse, where rounding swamps the densities, can make the objective fall.
        sound = (
            objective.isfinite()
            & (objective >= self.objective - 1e-6 * (1 + self.objective.abs()))
            & self.alive
        )
        self._accept(sound, state, objective, ahead)
        self.objective = self.objective.where(sound, -math.inf)
        self.ahead = self.ahead.where(sound[:, None], math.nan)
        # Steps shrink by a factor λ, so the way still to go is the next step over 1 - λ.
        last, following, bend = self._lengths(state - before, ahead - state, ahead - 2 * state + before)
        self.length = (last / bend).nan_to_num(1, 1e8).clamp(min=1)
        self.slowness = torch.maximum(self.length, self.slowness / 2)
        self.converged = self.converged | (following * self.slowness < self.limits.tol)[:, 0]

    def _extrapolate(self, before: Tensor) -> Iterator[None]:
        """SQUAREM (Varadhan and Roland, 2008): jump along two steps, take one more, and keep it if it is higher."""
        length, floor = self.length.minimum(self.reach), self.objective
        first, bend = self.state - before, self.ahead - 2 * self.state + before
        jump = self._into_support(before + 2 * length * first + length**2 * bend)
        objective, landing = self.method.step(jump)
        is_valid = objective.isfinite() & landing.isfinite().all(1) & self.alive
        self._accept(is_valid & (objective >= floor), jump, objective, landing)
        yield
        landing = landing.where(is_valid[:, None], self.ahead)
        objective, ahead = self.method.step(landing)
        accepted = objective.isfinite() & (objective >= self.objective - self._noise) & self.alive
        self._accept(accepted, landing, objective, ahead)
        grown = self.reach.where(length < self.reach, 4 * self.reach)
        self.reach = grown.where((accepted & is_valid)[:, None], (length / 3).clamp(min=1))
        yield

    def _into_support(self, state: Tensor) -> Tensor:
        """Stop short of a boundary: from an exact 0, EM could never come back."""
        space = self.method.problem.space
        vector, ahead = state[:, : space.size], self.ahead[:, : space.size]
        kinds = space.is_a
        vector = vector.maximum(ahead / 10).where(
            kinds["simplex"] | kinds["probability"] | kinds["rate"], vector
        )
        vector = vector.minimum(1 - (1 - ahead) / 10).where(kinds["probability"], vector)
        return torch.cat([space.pin(vector), state[:, space.size :]], 1)

    def _quasi_newton(self) -> Iterator[None]:
        """Where an M-step takes many gradients, it is cheaper to spend them on the objective itself."""
        problem, state = self.method.problem, self.state
        leader = self.objective.argmax()
        coordinates = Coordinates(problem.space, state[leader], problem.structure.active)
        if not coordinates.size:
            return
        basis = local_basis(problem, coordinates, state[leader], self.method.e_step(state[leader][None]))

        def slope(u: Tensor) -> tuple[Tensor, Tensor]:
            return problem.slope(coordinates, u, None, state)

        optimiser = QuasiNewton(
            slope, coordinates.locate(state), basis, coordinates.has_units, self.limits.tol**2 * 100
        )
        start = self.objective
        for _ in range(QUASI_NEWTON_STEPS):
            if optimiser.done.all():
                break
            optimiser.step()
            moved = coordinates.vector(optimiser.u, state)
            self._accept((optimiser.value > self.objective) & self.alive, moved, optimiser.value, moved)
            yield
        if self.limits.tol > 0:
            self.converged = self.converged | (
                optimiser.done & (self.objective - start < 10 * self.limits.tol)
            )
