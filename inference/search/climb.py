"""Iterate a method's step from a batch of starts, with acceleration that never lets the objective fall."""

import copy
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..coordinates import Coordinates
from ..em import EM
from ..problem import Expected, Problem
from ..space import Point
from ..tensors import merge_members
from ..updates.curvature import local_basis
from ..updates.quasi_newton import QuasiNewton
from .boundary import into_support, lift, pull_back, trapped
from .units import Units

STALL_STEPS = 30
"""A member that gains next to nothing in so many steps has converged, however far it still moves."""
FIRST_REACH = 4.0
"""The longest jump that SQUAREM may try at first, in plain steps."""
QUASI_NEWTON_STEPS = 60
SLOW = 30
"""Past this many plain steps per e-fold of the distance, a small model does better by quasi-Newton."""
MOST_QUASI_NEWTON_CELLS = 200
MOST_PULLED_BACK = 3
"""Pulling back takes a batch of trials for each member, so it waits until only so many are left."""

_PER_MEMBER = ("origin", "state", "objective", "ahead", "converged", "reach", "slowness", "spent")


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
    """When a climb stops, and whether it may leave the textbook iteration."""

    max_iter: int = 5000
    tol: float = 1e-7
    """The estimated distance to the optimum at which to stop, in each parameter's natural unit."""
    accelerate: bool = True
    on_step: Callable[[], None] = lambda: None


class Course(NamedTuple):
    """The objective after each step of one fit, and how the fit ended."""

    history: list[float]
    times: list[float]
    """`time.perf_counter()` at each entry of the history."""
    converged: bool


class Climb:
    """`objective` is at `state`, and one plain step leads from there to `ahead`."""

    def __init__(self, method: Method, origin: Tensor, limits: Limits) -> None:
        self.method, self.limits = method, limits
        self.origin = self.state = origin
        if self._by_gradient and method.problem.is_streamed:
            # Over partitions a numerical M-step takes many passes, and L-BFGS is about to do better.
            self.objective, self.ahead = method.e_step(origin).objective, origin
        else:
            self.objective, self.ahead = self._step_all(origin)
        self.objective = self.objective.nan_to_num(-math.inf, -math.inf, -math.inf)
        self.units = Units(method.problem, origin)
        self.converged = torch.zeros(len(origin), dtype=torch.bool)
        self.reach = torch.full((len(origin), 1), FIRST_REACH, dtype=origin.dtype)
        self.slowness = torch.ones_like(self.reach)  # plain steps per e-fold of the distance, of late
        self.spent = torch.zeros(len(origin), dtype=torch.long)  # steps until each converged
        self.history: list[Tensor] = []
        self.times: list[float] = []

    def __len__(self) -> int:
        return len(self.state)

    @property
    def alive(self) -> Tensor:
        """Which members still have a likelihood."""
        return self.objective > -math.inf

    @property
    def vectors(self) -> Tensor:
        """Each member's parameters, or the centre of its posterior."""
        return self.state[:, : self.method.problem.space.size]

    def keep(self, members: Tensor) -> "Climb":
        """A climb of these members alone, to go on from where they are."""
        kept = copy.copy(self)
        for name in _PER_MEMBER:
            setattr(kept, name, getattr(self, name)[members])
        kept.history, kept.times = [x[members] for x in self.history], list(self.times)
        return kept

    def advance(self, steps: float = math.inf) -> "Climb":
        """Take up to `steps` more E-steps, stopping at the cap or when every live member has converged."""
        steps = min(steps, self.limits.max_iter - len(self.history))
        # Both generators are endless, and yield after each E-step.
        moves = self._moves_by_gradient() if self._by_gradient else self._moves()
        with self.method.problem.busy():
            while steps > 0 and (self.alive & ~self.converged).any():
                self.spent = self.spent + ~self.converged
                next(moves)
                self._record()
                steps -= 1
        return self

    def batches(self, per_member: Tensor) -> tuple[Tensor, ...]:
        """A step holds many copies of the parameters, so the members of a large model go a few at a time."""
        return per_member.split(self.method.problem.batch_limit_for(0))

    def _step_all(self, state: Tensor) -> tuple[Tensor, Tensor]:
        objectives, aheads = zip(*map(self.method.step, self.batches(state)), strict=True)
        return torch.cat(objectives), torch.cat(aheads)

    def _step(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The method's step from `state`, for the members that are not at rest."""
        moving = self._moving
        if moving.all() or not moving.any():
            return self._step_all(state)
        members = moving.nonzero()[:, 0]
        return merge_members((self.objective, self.ahead), members, self._step_all(state[members]))

    def _record(self) -> None:
        self.history.append(self.objective)
        self.times.append(time.perf_counter())
        self.limits.on_step()
        if self.limits.tol > 0 and len(self.history) > STALL_STEPS and not self._by_gradient:
            gain = (self.objective - self.history[-1 - STALL_STEPS]).abs()
            self.converged = self.converged | (gain < self.limits.tol / 100 + self._noise)

    def course(self) -> Course:
        """Of the only member, without the steps that it took while waiting for others."""
        spent = max(1, int(self.spent))
        history = [float(x) for x in [*self.history[: spent - 1], self.objective]]
        return Course(history, self.times[:spent], bool(self.converged) and spent < self.limits.max_iter)

    @property
    def _accelerates(self) -> bool:
        return self.limits.accelerate and not self.method.hard

    @property
    def _by_gradient(self) -> bool:
        return self._accelerates and bool(self.method.problem.structure.gradient)

    @property
    def _moving(self) -> Tensor:
        """A member that has converged rests while the others go on. By gradient, it may yet set out again."""
        return self.alive if self._by_gradient else self.alive & ~self.converged

    @property
    def _noise(self) -> Tensor:
        """The most that rounding alone moves the objective."""
        return 2e-15 * self.objective.abs()

    def _moves(self) -> Iterator[None]:
        """A plain step and a jump by turns. Now and then, look for slow progress and trapped cells."""
        for turn in itertools.count():
            before = self.state
            self._plain_step()
            yield
            if not self._accelerates:
                continue
            if turn % 8 == 3 and self._suits_quasi_newton():
                yield from self._quasi_newton()
                continue
            yield from self._extrapolate(before)
            if turn % 4 == 2:
                yield from self._revive()

    def _suits_quasi_newton(self) -> bool:
        problem = self.method.problem
        is_small_em = isinstance(self.method, EM) and problem.space.size <= MOST_QUASI_NEWTON_CELLS
        if not is_small_em or len(self) != 1 or problem.ridge is not None:
            return False
        return bool(self.slowness > SLOW) and not self._trapped().any()

    def _moves_by_gradient(self) -> Iterator[None]:
        """An M-step takes many gradients, so between M-steps they are spent on the objective itself."""
        while True:
            start = self.objective
            yield from self._revive()
            yield from self._quasi_newton()
            if len(self) <= MOST_PULLED_BACK:
                self.state = torch.stack([pull_back(self.method.problem, vector) for vector in self.state])
            self.ahead = self.state
            self._plain_step()
            if self.limits.tol > 0:
                self.converged = self.alive & (self.objective - start < 10 * self.limits.tol)
            yield

    def _trapped(self) -> Tensor:
        space = self.method.problem.space
        return trapped(space, self.vectors, self.ahead[:, : space.size])

    def _revive(self) -> Iterator[None]:
        """A probability that fell too far grows back by only a factor a step, so lift it at once."""
        cells = self._trapped()
        if cells.any():
            lifted = lift(self.method.problem.space, self.vectors, cells)
            state = torch.cat([lifted, self.state[:, lifted.shape[1] :]], 1)
            objective, ahead = self._step(state)
            self._accept(objective > self.objective, state, objective, ahead)
            yield

    def _accept(self, accepted: Tensor, state: Tensor, objective: Tensor, ahead: Tensor) -> None:
        accepted = accepted & self._moving
        self.state = state.where(accepted[:, None], self.state)
        self.ahead = ahead.where(accepted[:, None], self.ahead)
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
        objective, ahead = self._step(state)
        # Only a ridge, or a collapse in which rounding swamps the densities, can make the objective fall.
        slack = 1e-6 * (1 + self.objective.abs()) if self.method.problem.ridge is None else math.inf
        sound = objective.isfinite() & (objective >= self.objective - slack) & self.alive
        self._accept(sound, state, objective, ahead)
        self.objective = self.objective.where(sound, -math.inf)
        self.ahead = self.ahead.where(sound[:, None], math.nan)
        if self.limits.tol or self.limits.accelerate:
            self._measure_progress(before, state, ahead)

    def _measure_progress(self, before: Tensor, state: Tensor, ahead: Tensor) -> None:
        """Steps shrink by a factor λ, so the way still to go is the next step over 1 - λ."""
        last, following, bend = self._lengths(state - before, ahead - state, ahead - 2 * state + before)
        self.steps_to_go = (last / bend).nan_to_num(nan=1, posinf=1e8).clamp(min=1)  # 1 / (1 - λ)
        self.slowness = torch.maximum(self.steps_to_go, self.slowness / 2)
        is_near = (following * self.slowness < self.limits.tol)[:, 0]
        if is_near.any():
            self.converged = self.converged | (is_near & ~self._trapped().any(1))

    def _extrapolate(self, before: Tensor) -> Iterator[None]:
        """SQUAREM (Varadhan and Roland, 2008): jump along two steps, take a third, and keep it if higher."""
        length = self.steps_to_go.minimum(self.reach)
        first, bend = self.state - before, self.ahead - 2 * self.state + before
        jump = before + 2 * length * first + length**2 * bend
        jump = into_support(self.method.problem.space, jump, self.ahead)
        objective, landing = self._step(jump)
        is_valid = objective.isfinite() & landing.isfinite().all(1) & self.alive
        self._accept(is_valid & (objective >= self.objective), jump, objective, landing)
        yield
        landing = landing.where(is_valid[:, None], self.ahead)
        objective, ahead = self._step(landing)
        accepted = objective.isfinite() & (objective >= self.objective - self._noise) & self.alive
        self._accept(accepted, landing, objective, ahead)
        # A jump that took its whole reach and gained may go further next time. One that failed is cut.
        grown = self.reach.where(length < self.reach, 4 * self.reach)
        self.reach = grown.where((accepted & is_valid)[:, None], (length / 3).clamp(min=1))
        yield

    def _quasi_newton(self) -> Iterator[None]:
        """L-BFGS on the objective. Preconditioned by the complete information, it sets out like EM."""
        problem, leader = self.method.problem, self.objective.argmax()
        state = self.ahead.where(self.ahead.isfinite().all(1, keepdim=True), self.state)
        coordinates = Coordinates(problem.space, state[leader], problem.structure.active)
        if not coordinates.size:
            return
        basis = local_basis(problem, coordinates, state[leader], self.method.e_step(state[leader][None]))

        def slope(u: Tensor) -> tuple[Tensor, Tensor]:
            return problem.slope(coordinates, u, rest=state)

        least_gain = 100 * self.limits.tol**2 if len(self) == 1 else 1e-6
        optimiser = QuasiNewton(slope, coordinates.locate(state), basis, coordinates.has_units, least_gain)
        for _ in range(QUASI_NEWTON_STEPS):
            moved = coordinates.vector(optimiser.u, state)
            # The next plain step starts again from here.
            self._accept(optimiser.value > self.objective, moved, optimiser.value, moved)
            yield
            if optimiser.done.all():
                break
            optimiser.step()
