"""The search: many starts as one batch, the promising ones continued, then moves from the best."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..coordinates import Coordinates
from ..latents.chain import Chain
from ..latents.graph import Graph
from ..latents.mixture import Potentials
from ..problem import Problem
from ..tensors import generator, normal
from ..updates.curvature import batch_limit, local_basis
from .climb import Climb, Limits, Method
from .guesses import Neighbourhoods, blindly, neighbourhoods, pooled
from .moves import mergers, relocations
from .soundness import Grade, grades, twins
from .units import jitter

ROUNDS = ((12, 0.375), (18, 0.125), (30, 0.0))
"""The E-steps of each round, and the share of the starts that goes on from it."""
FINALISTS = 6
FINAL_STEPS = 90
SAME_OPTIMUM = 1e-3
MOST_STARTS = 256
WORK = 2.5e7
"""About how many numbers all the starts together may take in one pass."""


def default_starts(problem: Problem) -> int:
    if all(latent.size == 1 for latent in problem.latents.values()):
        return 8 if problem.structure.gradient else 1
    work = 0.0
    for part, shortcut in zip(problem.parts, problem.shortcuts, strict=True):
        is_slow_chain = isinstance(part.latents, Chain) and not (shortcut and problem.compiles(part))
        work += part.cost * (1 if shortcut else 8) + is_slow_chain * 30 * part.rows * part.states**3
    is_slow = problem.structure.gradient or any(isinstance(part.latents, Graph) for part in problem.parts)
    return int(
        min(32 if is_slow else MOST_STARTS, max(8 if is_slow else 24, WORK / work / (10 if is_slow else 1)))
    )


def grade(climb: Climb) -> Tensor:
    found = grades(climb.method.problem, climb.method.e_step(climb.state), climb.converged)
    return found.where(climb.alive, Grade.COLLAPSED)


def ranked(climb: Climb, grade: Tensor) -> Tensor:
    """The members by grade, and within a grade by objective."""
    order = climb.objective.argsort(descending=True, stable=True)
    return order[grade[order].argsort(stable=True)]


def _cut(climb: Climb, count: int) -> Climb:
    return climb if len(climb) <= count else climb.keep(ranked(climb, grade(climb))[:count])


def _different(climb: Climb, count: int) -> Climb:
    """The best members, one for each optimum."""
    order = ranked(climb, grade(climb))
    objective = climb.objective[order]
    is_new = torch.cat(
        [torch.tensor([True]), objective.diff().abs() > SAME_OPTIMUM + 1e-7 * objective[1:].abs()]
    )
    return climb.keep(order[is_new][:count])


@dataclass
class Outcome:
    climb: Climb  # the winner alone
    grade: Grade
    starts: int = 1
    support: int = 1
    """How many runs ended at the winner's optimum, as far as the finalists show."""
    runner_up: float = -math.inf

    def beats(self, other: "Outcome") -> bool:
        gain = float(self.climb.objective - other.climb.objective)
        return self.grade < other.grade or (self.grade == other.grade and gain > SAME_OPTIMUM)


class Search:
    def __init__(self, method: Method, sample: Problem, limits: Limits, seed: int) -> None:
        self.method, self.sample, self.limits, self.random = method, sample, limits, generator(seed)
        self.on_sample: Method = dataclasses.replace(method, problem=sample)  # type: ignore[type-var]
        self.is_sampled = sample is not method.problem

    @cached_property
    def base(self) -> Tensor:
        return pooled(self.sample)

    @cached_property
    def near(self) -> dict[str, Neighbourhoods]:
        return neighbourhoods(self.sample, self.random)

    def _from_guesses(self, guesses: Potentials, anchor: Tensor) -> Tensor:
        count, states = len(next(iter(guesses.values()))), []
        for members in torch.arange(count).split(batch_limit(self.sample)):
            point = self.sample.space.point(anchor.expand(len(members), -1))
            rule = blindly({name: x[members] for name, x in guesses.items()})
            states.append(self.on_sample.m_step(self.sample.expect(point, rule)))
        return torch.cat(states)

    def _starts(self, count: int) -> Tensor:
        if any(latent.size > 1 for latent in self.sample.latents.values()):
            return self._from_guesses(
                {name: near.guesses(count) for name, near in self.near.items()}, self.base
            )
        vectors, space = self.base.repeat(count, 1), self.sample.space
        if self.sample.structure.gradient:
            # With no latent to guess, scatter the parameters by about the spread of a single row.
            coordinates = Coordinates(space, self.base, self.sample.structure.gradient)
            basis = local_basis(self.sample, coordinates, self.base, None)
            noise = basis(normal(self.random, count - 1, coordinates.size)) * self.sample.n_observations**0.5
            noise = noise.where(coordinates.has_units, noise.clamp(-1, 1))
            vectors[1:] = coordinates.vector(coordinates.locate(vectors[1:]) + noise)
        return self.on_sample.m_step(self.sample.expect(space.point(vectors)))

    def _race(self, states: Tensor, rival: Tensor | None = None) -> Outcome:
        """Run the rounds on the sample. All the rows then judge between its best and a rival, if any."""
        climb, count = Climb(self.on_sample, states, self.limits), len(states)
        for steps, share in ROUNDS[: 2 if self.is_sampled else None] if count > 1 else ():
            fewest = FINALISTS * (2 if self.is_sampled else 1)
            climb = _cut(climb.advance(steps), max(fewest, round(share * count)))
        if not self.is_sampled:
            return self.judge(climb.advance(FINAL_STEPS), count)
        climb = _different(climb.advance(30), 12 if all(self.method.problem.shortcuts[:1]) else 4)
        whole = Climb(self.method, climb.state, self.limits)
        whole.origin = climb.origin
        if rival is not None and not (whole.advance(3).objective > rival - 0.01 * rival.abs().sqrt()).any():
            return Outcome(_cut(whole, 1), Grade.COLLAPSED)
        whole = _cut(_cut(whole.advance(3 * (rival is None)), 3).advance(9), 2)
        if len(whole) > 1 and (whole.objective[0] - whole.objective[1]).abs() > 50:
            whole = _cut(whole, 1)
        return dataclasses.replace(self.judge(whole.advance(30), count), support=count)

    def judge(self, climb: Climb, starts: int) -> Outcome:
        found = grade(climb)
        if not self.sample.structure.runner.priors:
            # Components that the model itself makes alike are no fault of the fit.
            is_twin = twins(self.sample, torch.cat([jitter(self.sample, self.base)[None], climb.vectors]))
            is_twin = (is_twin[1:] & ~is_twin[0]).flatten(1).any(1)
            best_distinct = climb.objective.where((found == Grade.SOUND) & ~is_twin, -math.inf).max()
            wins_anyway = (climb.objective > best_distinct + SAME_OPTIMUM) & best_distinct.isfinite()
            found = found.maximum((is_twin & ~wins_anyway) * Grade.DUPLICATE)
        winner = ranked(climb, found)[:1]
        gaps = climb.objective[winner] - climb.objective
        runner_up = float(climb.objective.where(gaps > SAME_OPTIMUM, -math.inf).max())
        return Outcome(
            climb.keep(winner),
            Grade(int(found[winner])),
            starts,
            int((gaps.abs() <= SAME_OPTIMUM).sum()),
            runner_up,
        )

    def _moves(self, best: Outcome, count: int, merging: bool) -> Tensor:
        answers = self.sample.answers(self.on_sample.point(best.climb.state))
        guesses = {name: x.repeat(count + 1, 1, 1) for name, x in answers.marginals.items()}
        movable = [name for name, near in self.near.items() if near.size > 1]
        for turn, name in enumerate(movable):
            current, near = answers.marginals[name][0], self.near[name]
            misfit = (
                -answers.log_marginal[0]
                if answers.log_marginal.shape[1] == current.shape[1]
                else near.views[0].norm(dim=1)
            )
            members = torch.arange(turn, count + 1, len(movable))
            moved = (
                mergers(current, near, count) if merging else relocations(current, misfit, near, len(members))
            )
            guesses[name][members[: len(moved)]] = moved[-len(members) :]
        return self._from_guesses(guesses, best.climb.vectors[0])

    def _improve(self, best: Outcome, count: int, merging: bool) -> Outcome:
        for _ in range(2 * max(latent.size for latent in self.sample.latents.values())):
            if best.grade == Grade.COLLAPSED:
                break
            found = self._race(self._moves(best, count, merging), best.climb.objective)
            if not found.beats(best):
                is_same = abs(float(found.climb.objective - best.climb.objective)) <= SAME_OPTIMUM
                return dataclasses.replace(best, support=best.support + is_same * found.support)
            best = dataclasses.replace(found, starts=best.starts, runner_up=float(best.climb.objective))
        return best

    def run(self, starts: int | None, may_merge: bool = False) -> Outcome:
        count = starts or default_starts(self.sample)
        best = self._race(self._starts(count))
        sizes = [latent.size for latent in self.sample.latents.values()]
        if count > 1 and max(sizes, default=1) > 1 and len(best.climb.history) < self.limits.max_iter:
            if may_merge:
                best = self._improve(best, 12, merging=True)
            if starts is None and (math.prod(sizes) > 2 or self.is_sampled or best.support < FINALISTS):
                best = self._improve(best, max(8, count // 4), merging=False)
                best = self._improve(best, 12, merging=True) if may_merge else best
        if not best.climb.converged.all():
            last = self.judge(best.climb.advance(), count)
            best = dataclasses.replace(best, climb=last.climb, grade=last.grade)
        return best
