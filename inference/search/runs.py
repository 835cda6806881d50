"""A batch of runs of one algorithm, side by side: where each is, and how it has ended."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, from_numpy

from ..core import Algorithm
from ..problem import Problem
from ..updates.units import Units
from .boundary import into_support

FIRST_REACH = 4.0
"""The longest jump that SQUAREM may try at first, in plain steps."""
ROUNDING = 1e-8
"""A fall of less than this share of the objective, or this much a row, is no decrease."""
LAST_DIGITS = 2e-14


@dataclass(frozen=True)
class Limits:
    """When a run stops, and whether it may leave the textbook iteration."""

    max_iter: int = 5000
    tol: float = 1e-7
    """The estimated distance to the optimum at which to stop, in each parameter's natural unit."""
    accelerate: bool = True
    on_step: Callable[[], None] = lambda: None
    until: Callable[[list[Tensor]], Tensor | bool] | None = None
    """A further rule for convergence, from the objective before and after a step."""
    keep_path: bool = False


class History(NamedTuple):
    """The objective after each step of one fit, and how the fit ended."""

    objectives: list[float]
    times: list[float]
    """`time.perf_counter()` at each of them."""
    converged: bool
    decreased: bool = False
    path: Sequence[Tensor] = ()
    """The parameter vector after each step, if that was asked for."""


@dataclass
class Progress:
    """Where each run is. A step updates these many times, which is four times quicker in NumPy.

    `objective` is at `state`, and one plain step leads from there to `following`.
    """

    state: np.ndarray
    following: np.ndarray
    objective: np.ndarray
    converged: np.ndarray
    decreased: np.ndarray
    steps: np.ndarray
    reach: np.ndarray
    slowness: np.ndarray
    """Plain steps per e-fold of the distance, of late."""

    @property
    def alive(self) -> np.ndarray:
        return self.objective > -math.inf

    @property
    def running(self) -> np.ndarray:
        return self.alive & ~(self.converged | self.decreased)


class Runs:
    """A run goes on until it converges, its objective decreases, or it has none and so is dead."""

    def __init__(self, algorithm: Algorithm[Problem], origin: Tensor, limits: Limits) -> None:
        self.algorithm, self.limits, self.origin, surface = algorithm, limits, origin, algorithm.surface()
        self.problem, self.is_accelerated = surface or algorithm.problem, limits.accelerate and bool(surface)
        self.by_gradient = self.is_accelerated and bool(self.problem.structure.gradient)
        self.batch_limit = self.problem.batch_limit(meets_rows=False)
        """A step holds many copies of the parameters, so the runs of a large model go a few at a time."""
        state, count = origin.numpy(), len(origin)
        if self.by_gradient and self.problem.is_streamed:
            # A numerical M-step takes many passes, and L-BFGS on the objective is about to do better.
            objective, following = algorithm.e_step(origin).objective.numpy(), state
        else:
            objective, following = self._step_all(state)
        objective, (converged, decreased) = (
            np.where(np.isfinite(objective), objective, -math.inf),
            np.zeros((2, count), bool),
        )
        steps, ones = np.zeros(count, int), np.ones((count, 1))
        self.now = Progress(
            state, following, objective, converged, decreased, steps, FIRST_REACH * ones, ones
        )
        self.units = self.problem.planned(Units).near(origin)
        self.objectives = [objective]
        """At the origin, and after each step."""
        self.stepped: list[np.ndarray] = []
        self.times: list[float] = []
        self.path: list[Tensor] = []

    def __len__(self) -> int:
        return len(self.now.state)

    @property
    def state(self) -> Tensor:
        return from_numpy(self.now.state)

    @property
    def objective(self) -> Tensor:
        return from_numpy(self.now.objective)

    @property
    def converged(self) -> Tensor:
        return from_numpy(self.now.converged)

    @property
    def vectors(self) -> Tensor:
        """Each run's parameters, or the centre of its posterior."""
        return from_numpy(self.now.state[:, : self.problem.space.size])

    def begin_step(self) -> bool:
        """Settle which runs are `moving`, and say whether any is running. A run that has converged rests
        while the others go on. By gradient, it may yet set out again.
        """
        running = self.now.running
        self.moving = self.now.alive & ~self.now.decreased if self.by_gradient else running
        return bool(np.count_nonzero(running))

    def keep(self, runs: Tensor) -> "Runs":
        """These runs alone, to go on from where they are."""
        kept, places = copy.copy(self), runs.numpy()
        kept.origin = from_numpy(self.origin.numpy()[places])
        kept.now = Progress(*(x[places] for x in vars(self.now).values()))
        kept.objectives, kept.times = [x[places] for x in self.objectives], list(self.times)
        kept.stepped, kept.path = [x[places] for x in self.stepped], [x[runs] for x in self.path]
        return kept

    def _step_all(self, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if len(state) <= self.batch_limit:
            objective, following = self.algorithm.step(from_numpy(state))
            return objective.numpy(), following.numpy()
        objectives, states = zip(
            *map(self.algorithm.step, from_numpy(state).split(self.batch_limit)), strict=True
        )
        return torch.cat(objectives).numpy(), torch.cat(states).numpy()

    def step_from(self, state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The algorithm's step from `state`, for the runs that are not at rest."""
        runs = self.moving.nonzero()[0]
        if len(runs) == len(state):
            return self._step_all(state)
        objective, following = self.now.objective.copy(), self.now.following.copy()
        objective[runs], following[runs] = self._step_all(state.take(runs, 0))
        return objective, following

    def in_support(self, jump: np.ndarray) -> np.ndarray:
        return into_support(self.problem.space, jump, self.now.following)

    def accept(
        self, accepted: np.ndarray, state: np.ndarray, objective: np.ndarray, following: np.ndarray
    ) -> None:
        """Move these runs to `state`."""
        now, accepted = self.now, accepted & self.moving
        if np.count_nonzero(accepted) == len(accepted):
            now.state, now.following, now.objective = state, following, objective
            return
        now.state = np.where(accepted[:, None], state, now.state)
        now.following = np.where(accepted[:, None], following, now.following)
        now.objective = np.where(accepted, objective, now.objective)

    def try_jump(self, jump: np.ndarray) -> bool:
        """Move the only run there, unless its objective falls by more than the last digits."""
        (objective, following), before = self.step_from(jump), self.now.objective
        gains = (objective >= before - LAST_DIGITS * abs(before)) & np.isfinite(objective + following.sum(1))
        self.accept(gains, jump, objective, following)
        return bool(gains)

    def accept_step(self, state: np.ndarray, objective: np.ndarray, following: np.ndarray) -> None:
        """Move to where the algorithm's own step led. Unlike a jump it is not turned down for a fall, which
        only a wrong M-step or a collapse can cause: the run ends there, and its history shows it.
        """
        now, moving, is_finite, error = self.now, self.moving, np.isfinite(objective), self.problem.error
        slack = ROUNDING * (abs(now.objective) + self.problem.n_observations) + 10 * error
        has_fallen = moving & is_finite & (objective < now.objective - slack) & (self.problem.ridge is None)
        # A step may outrun the nodes of a quadrature. The run then rests, to go on once there are more.
        rests = has_fallen & (error > 0)
        self.accept(is_finite & ~rests, state, objective, following)
        now.converged, now.decreased = now.converged | rests, now.decreased | (has_fallen & ~rests)
        now.objective = np.where(moving & ~is_finite, -math.inf, now.objective)

    def record(self, stepped: np.ndarray) -> None:
        self.now.steps = self.now.steps + stepped
        self.stepped.append(stepped)
        self.objectives.append(self.now.objective)
        self.times.append(time.perf_counter())
        if self.limits.keep_path:
            self.path.append(self.vectors)
        self.limits.on_step()

    def history(self) -> History:
        """Of the only run, without the steps at which it was waiting for others."""
        own, decreased = [i for i, x in enumerate(self.stepped) if x.item()], self.now.decreased.item()
        objectives = [x.item() for x in [*(self.objectives[1 + i] for i in own[:-1]), self.now.objective]]
        converged = self.now.converged.item() and len(objectives) < self.limits.max_iter and not decreased
        path = [*(self.path[i][0] for i in own[:-1]), self.vectors[0]] if self.limits.keep_path else []
        return History(objectives, [self.times[i] for i in own], converged, decreased, path)
