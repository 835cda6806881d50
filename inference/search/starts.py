"""Where a search sets out from: how many starts it can afford, and the states that guesses lead to."""

from functools import cached_property

import torch
from torch import Tensor

from ..algorithms.pooled import pooled
from ..core import Algorithm, Coordinates, Point, Potentials
from ..core.tensors import generator, normal
from ..problem import TEXTBOOK, Problem
from ..updates.curvature import MOST_COORDINATES, Curvature, local_basis
from .guesses import Neighbourhoods, blindly, neighbourhoods
from .runs import Runs
from .split_merge import blurrings, mergers, relocations

FEWEST_STARTS, MOST_STARTS = 24, 192
FEWEST_DEAR_STARTS = 4
"""The fewest starts may take so many times the budget, and there are always so many."""
FEWEST_GRADIENT_STARTS, MOST_GRADIENT_STARTS = 8, 32
FEWEST_MOVES, MOST_MOVES = 12, 64
WORK = 7e7
"""About how many multiplications all the starts together may take in one step."""
WORK_PER_CELL = 500
MOST_RESPONSIBILITIES = 1e6
SHAKE = 0.3
NEWTON_STEPS = 5


def work(problem: Problem) -> float:
    """The multiplications of one step for one start, by rough measured costs."""
    return WORK_PER_CELL * problem.space.size + sum(each.work for each in problem.passes)


def has_components(problem: Problem) -> bool:
    """Whether any latent has more than one value."""
    return any(latent.size > 1 for latent in problem.latents.values())


def default_starts(problem: Problem) -> int:
    """As many starts as the budgets of work and memory allow."""
    if not problem.structure.active:
        return 1
    if not has_components(problem):
        return FEWEST_GRADIENT_STARTS if problem.structure.gradient and not problem.integrals else 1
    if problem.structure.gradient:
        affordable = WORK / 10 / work(problem)
        return int(min(MOST_GRADIENT_STARTS, max(FEWEST_GRADIENT_STARTS, affordable)))
    in_memory = MOST_RESPONSIBILITIES / sum(x.latents.memory * x.rows * x.states for x in problem.parts)
    affordable = WORK / work(problem)
    fewest = min(FEWEST_STARTS, FEWEST_DEAR_STARTS * max(1, affordable))
    return int(max(fewest, min(MOST_STARTS, in_memory, affordable)))


def default_moves(problem: Problem, starts: int) -> int:
    """A numerical step costs little more for a batch than for one, if the rows are few."""
    affordable = WORK / 20 / work(problem) if problem.structure.gradient else starts // 3
    return int(max(min(FEWEST_MOVES, starts), min(MOST_MOVES, affordable)))


class Starts:
    """Draws batches of states for an algorithm, on that algorithm's own rows."""

    def __init__(self, algorithm: Algorithm[Problem], seed: int) -> None:
        self.algorithm, self.problem, self.random = algorithm, algorithm.problem, generator(seed)

    @cached_property
    def pooled(self) -> Tensor:
        """The parameters at which all components are alike."""
        return self.problem.planned(pooled)

    @cached_property
    def _near(self) -> dict[str, Neighbourhoods]:
        return neighbourhoods(self.problem, self.random)

    def from_guesses(self, guesses: Potentials, anchor: Tensor) -> Tensor:
        """One M-step from each guess at the responsibilities. `anchor` supplies what no guess settles."""
        count = len(next(iter(guesses.values())))
        states = []
        for runs in torch.arange(count).split(self.problem.batch_limit()):
            point = Point(anchor.expand(count, -1)[runs])
            rule = blindly(self.problem, guesses, runs)
            for _ in range(NEWTON_STEPS if self.problem.structure.newton else 1):
                point = Point(self.algorithm.state_after(point, rule))
            states.append(point.value)
        return torch.cat(states)

    def fresh(self, count: int) -> Tensor:
        """So many starts, drawn from the data alone."""
        problem = self.problem
        if has_components(problem):
            guesses = {name: near.guesses(count) for name, near in self._near.items()}
            if not problem.structure.gradient:
                return self.from_guesses(guesses, self.pooled)
            # A program may keep its components in order by positive increments. Every other start suits that.
            anchors = self.pooled.repeat(count, 1)
            anchors[::2] = self._with_increments_opened()
            # No guess parts the states that a distribution sums out by itself, so the others are shaken.
            anchors[1::2] = self._scattered(anchors[1::2], SHAKE)
            for name, near in self._near.items():
                guesses[name][::2] = near.in_order(guesses[name][::2])
            return self.from_guesses(guesses, anchors)
        vectors = self.pooled.repeat(count, 1)
        if problem.structure.gradient and count > 1:
            vectors[1:] = self._scattered(vectors[1:])
        return self.algorithm.state_after(Point(vectors), TEXTBOOK)

    def _with_increments_opened(self) -> Tensor:
        """Pooling leaves an increment too small to feel a gradient. Set any such by the data's spread."""
        problem = self.problem
        coordinates = Coordinates(problem.space, self.pooled, problem.structure.gradient)
        observed = [f.value for f in problem.factors if f.is_continuous]
        if not observed or not 0 < coordinates.size <= MOST_COORDINATES:
            return self.pooled
        curvature = Curvature(problem, coordinates, self.pooled, rough=True)
        u, spread = curvature.u, observed[0][~observed[0].isnan()].std()
        is_flat = curvature(problem.expect_at(self.pooled)).diagonal().abs() < 0.1
        return coordinates.vector(u.maximum(spread.log()).where(is_flat & ~coordinates.has_units, u)[None])[0]

    def _scattered(self, vectors: Tensor, share: float = 1.0) -> Tensor:
        """Scatter the parameters by about this share of the spread of a single row."""
        problem = self.problem
        coordinates = Coordinates(problem.space, self.pooled, problem.structure.gradient)
        if not len(vectors) or not coordinates.size:
            return vectors
        basis = local_basis(problem, coordinates, self.pooled, None)
        noise = basis(normal(self.random, len(vectors), coordinates.size)) * problem.n_observations**0.5
        noise = noise.where(coordinates.has_units, noise.clamp(-1, 1))
        return coordinates.vector(coordinates.locate(vectors) + share * noise)

    def moved_from(self, optimum: Runs, count: int, merging: bool) -> Tensor:
        """Starts that differ from an optimum by one merger or relocation. The latents take turns."""
        answers = self.problem.answers(self.algorithm.point(optimum.state))
        guesses = {name: x.repeat(count + 1, 1, 1) for name, x in answers.marginals.items()}
        movable = [name for name, near in self._near.items() if near.size > 1]
        for turn, name in enumerate(movable):
            current, near = answers.marginals[name][0], self._near[name]
            runs = torch.arange(turn, count + 1, len(movable))
            if merging:
                moved = mergers(current, near, count)
            else:
                blurred = blurrings(current, near, max(0, len(runs) - FEWEST_MOVES) // 3)
                misfit = _misfit(answers.log_marginal[0], near)
                moved = torch.cat([relocations(current, misfit, near, len(runs) - len(blurred)), blurred])
            guesses[name][runs[: len(moved)]] = moved[-len(runs) :]
        return self.from_guesses(guesses, optimum.vectors[0])


def _misfit(log_marginal: Tensor, near: Neighbourhoods) -> Tensor:
    """How badly each row is explained. Where rows have no density of their own, how outlying it is."""
    rows = near.views[0]
    return -log_marginal if len(log_marginal) == len(rows) else rows.norm(dim=1)
