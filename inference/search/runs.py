"""A batch of runs of one algorithm, side by side: where each is, and how it has ended."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import Algorithm
from ..problem import Problem
from ..updates.units import Units

FIRST_REACH = 4.0
"""The longest jump that SQUAREM may try at first, in plain steps."""
ROUNDING = 1e-8
"""A fall of less than this share of the objective, or this much a row, is no decrease."""

_PER_RUN = (
    "origin",
    "state",
    "following",
    "initial",
    "objective",
    "converged",
    "decreased",
    "reach",
    "slowness",
    "steps",
)


@dataclass(frozen=True)
class Limits:
    """When a run stops, and whether it may leave the textbook iteration."""

    max_iter: int = 5000
    tol: float = 1e-7
    """The estimated distance to the optimum at which to stop, in each parameter's natural unit."""
    accelerate: bool = True
    on_step: Callable[[], None] = lambda: None
    until: Callable[[list[Tensor]], Tensor | bool] = lambda objectives: False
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


class Runs:
    """`objective` is at `state`, and one plain step leads from there to `following`.

    A run goes on until it converges, its objective decreases, or it has no finite objective and so is dead.
    """

    def __init__(self, algorithm: Algorithm[Problem], origin: Tensor, limits: Limits) -> None:
        self.algorithm, self.problem, self.limits = algorithm, algorithm.problem, limits
        self.origin = self.state = origin
        self.is_accelerated = limits.accelerate and algorithm.is_smooth
        self.by_gradient = self.is_accelerated and bool(self.problem.structure.gradient)
        if self.by_gradient and self.problem.is_streamed:
            # A numerical M-step takes many passes, and L-BFGS on the objective is about to do better.
            objective, self.following = algorithm.e_step(origin).objective, origin
        else:
            objective, self.following = self._step_all(origin)
        self.initial = self.objective = objective.nan_to_num(-math.inf, -math.inf, -math.inf)
        self.converged, self.decreased = torch.zeros(2, len(origin), dtype=torch.bool)
        self.units, self.steps = Units(self.problem, origin), torch.zeros(len(origin), dtype=torch.long)
        self.reach = torch.full((len(origin), 1), FIRST_REACH, dtype=origin.dtype)
        self.slowness = torch.ones_like(self.reach)  # plain steps per e-fold of the distance, of late
        self.objectives: list[Tensor] = []
        self.times: list[float] = []
        self.path: list[Tensor] = []

    def __len__(self) -> int:
        return len(self.state)

    @property
    def alive(self) -> Tensor:
        return self.objective > -math.inf

    @property
    def running(self) -> Tensor:
        return self.alive & ~(self.converged | self.decreased)

    @property
    def moving(self) -> Tensor:
        """A run that has converged rests while the others go on. By gradient, it may yet set out again."""
        return self.alive & ~self.decreased if self.by_gradient else self.running

    @property
    def vectors(self) -> Tensor:
        """Each run's parameters, or the centre of its posterior."""
        return self.state[:, : self.problem.space.size]

    def keep(self, runs: Tensor) -> "Runs":
        """These runs alone, to go on from where they are."""
        kept = copy.copy(self)
        vars(kept).update({name: getattr(self, name)[runs] for name in _PER_RUN})
        kept.objectives, kept.times = [x[runs] for x in self.objectives], list(self.times)
        kept.path = [x[runs] for x in self.path]
        return kept

    def batches(self, per_run: Tensor) -> tuple[Tensor, ...]:
        """A step holds many copies of the parameters, so the runs of a large model go a few at a time."""
        return per_run.split(self.problem.batch_limit(meets_rows=False))

    def _step_all(self, state: Tensor) -> tuple[Tensor, Tensor]:
        objectives, states = zip(*map(self.algorithm.step, self.batches(state)), strict=True)
        return torch.cat(objectives), torch.cat(states)

    def step_from(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The algorithm's step from `state`, for the runs that are not at rest."""
        runs = self.moving.nonzero()[:, 0]
        if len(runs) in (0, len(self)):
            return self._step_all(state)
        objective, following = self._step_all(state[runs])
        return self.objective.index_copy(0, runs, objective), self.following.index_copy(0, runs, following)

    def accept(self, accepted: Tensor, state: Tensor, objective: Tensor, following: Tensor) -> None:
        """Move these runs to `state`."""
        accepted = accepted & self.moving
        self.state = state.where(accepted[:, None], self.state)
        self.following = following.where(accepted[:, None], self.following)
        self.objective = objective.where(accepted, self.objective)

    def accept_step(self, state: Tensor, objective: Tensor, following: Tensor) -> None:
        """Move to where the algorithm's own step led. Unlike a jump it is not turned down for a fall, which
        only a wrong M-step or a collapse can cause: the run ends there, and its history shows it.
        """
        moving, is_finite = self.moving, objective.isfinite()
        error = self.problem.error
        slack = ROUNDING * (self.objective.abs() + self.problem.n_observations) + 10 * error
        has_fallen = moving & is_finite & (objective < self.objective - slack) & (self.problem.ridge is None)
        # A step may outrun the nodes of a quadrature. The run then rests, to go on once there are more.
        rests = has_fallen & (error > 0)
        self.accept(is_finite & ~rests, state, objective, following)
        self.converged, has_fallen = self.converged | rests, has_fallen & ~rests
        self.objective = self.objective.masked_fill(moving & ~is_finite, -math.inf)
        self.decreased = self.decreased | has_fallen

    def record(self) -> None:
        self.objectives.append(self.objective)
        self.times.append(time.perf_counter())
        self.path += [self.vectors] * self.limits.keep_path
        self.limits.on_step()

    def history(self) -> History:
        """Of the only run, without the steps that it took while waiting for others."""
        steps, decreased = max(1, int(self.steps)), bool(self.decreased)
        objectives = [float(x) for x in [*self.objectives[: steps - 1], self.objective]]
        converged = bool(self.converged) and steps < self.limits.max_iter and not decreased
        path = [x[0] for x in [*self.path[: steps - 1], self.vectors]] if self.limits.keep_path else []
        return History(objectives, self.times[:steps], converged, decreased, path)
