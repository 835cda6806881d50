"""The search: many starts as one batch, the promising ones continued, then moves from the best."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..coordinates import Coordinates
from ..latents.chain import Chain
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
GRADIENT_ROUNDS = ((20, 8), (25, 3), (65, 3))
"""With a numerical M-step: the gradient steps of each round, and how many starts go on."""
FINALISTS = 6
FINAL_STEPS = 90
SAME_OPTIMUM = 1e-3
MOST_STARTS = 256
WORK = 7e7
"""About how many multiplications all the starts together may take in one step."""
MOST_RESPONSIBILITIES = 1e6
WORK_PER_CELL = 500
SAMPLE_TOL = 1e-4


def _work(problem: Problem) -> float:
    """Of one step for one start."""
    work = float(WORK_PER_CELL * problem.space.size)
    for part, shortcut in zip(problem.parts, problem.shortcuts, strict=True):
        work += part.rows * part.states * (20 + sum(shortcut.sizes)) if shortcut else 30 * part.cost
        if isinstance(part.latents, Chain) and not (shortcut and problem.compiles(part)):
            work += 40 * part.rows * part.states**2 * min(part.states, 5)
    return work


def default_starts(problem: Problem) -> int:
    if all(latent.size == 1 for latent in problem.latents.values()):
        return 8 if problem.structure.gradient else 1
    if problem.structure.gradient:
        return int(min(32, max(8, WORK / 10 / _work(problem))))
    in_memory = MOST_RESPONSIBILITIES / sum(part.rows * part.states for part in problem.parts)
    return int(min(MOST_STARTS, max(24, min(in_memory, WORK / _work(problem)))))


def grade(climb: Climb) -> Tensor:
    found = grades(climb.method.problem, climb.method.e_step(climb.state), climb.converged)
    return found.where(climb.alive, Grade.COLLAPSED)


def ranked(climb: Climb, grade: Tensor) -> Tensor:
    """The members by grade, and within a grade by objective."""
    order = climb.objective.argsort(descending=True, stable=True)
    return order[grade[order].argsort(stable=True)]


def _cut(climb: Climb, count: int) -> Climb:
    return climb if len(climb) <= count else climb.keep(ranked(climb, grade(climb))[:count])


@dataclass
class Outcome:
    climb: Climb  # the winner alone
    grade: Grade
    starts: int = 1
    support: int = 1
    """How many runs ended at the winner's optimum, as far as the finalists show."""
    runner_up: float = -math.inf
    on_sample: float = -math.inf
    """The objective at the same optimum of the sample, if the search was on one."""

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

    def from_guesses(self, guesses: Potentials, anchor: Tensor) -> Tensor:
        count, states = len(next(iter(guesses.values()))), []
        for members in torch.arange(count).split(batch_limit(self.sample)):
            point = self.sample.space.point(anchor.expand(len(members), -1))
            rule = blindly(self.sample, guesses, members)
            states.append(self.on_sample.m_step(self.sample.expect(point, rule)))
        return torch.cat(states)

    def _starts(self, count: int) -> Tensor:
        if any(latent.size > 1 for latent in self.sample.latents.values()):
            return self.from_guesses(
                {name: near.guesses(count) for name, near in self.near.items()}, self.base
            )
        vectors, space = self.base.repeat(count, 1), self.sample.space
        if self.sample.structure.gradient and count > 1:
            # With no latent to guess, scatter the parameters by about the spread of a single row.
            coordinates = Coordinates(space, self.base, self.sample.structure.gradient)
            basis = local_basis(self.sample, coordinates, self.base, None)
            noise = basis(normal(self.random, count - 1, coordinates.size)) * self.sample.n_observations**0.5
            noise = noise.where(coordinates.has_units, noise.clamp(-1, 1))
            vectors[1:] = coordinates.vector(coordinates.locate(vectors[1:]) + noise)
        return self.on_sample.m_step(self.sample.expect(space.point(vectors)))

    def _race(self, states: Tensor, rival: Outcome | None = None) -> Outcome:
        limits, count = self.limits, len(states)
        if self.is_sampled:
            limits = dataclasses.replace(limits, tol=max(limits.tol, SAMPLE_TOL), max_iter=Limits.max_iter)
        climb, is_gradient = Climb(self.on_sample, states, limits), bool(self.sample.structure.gradient)
        rounds = [
            (steps, max(FINALISTS + 4 * self.is_sampled, round(share * count))) for steps, share in ROUNDS
        ]
        for steps, kept in (GRADIENT_ROUNDS if is_gradient else rounds) if count > 1 else ():
            climb = _cut(climb.advance(steps), kept)
        if self.is_sampled:
            return self._referee(climb.advance(15), count, rival)
        return self.judge(climb.advance(0 if is_gradient else FINAL_STEPS), count)

    def _referee(self, climb: Climb, starts: int, rival: Outcome | None) -> Outcome:
        """A sample can flatter a fit, so all the rows choose among those that it cannot tell apart."""
        weight = max(1.0, self.sample.n_observations / sum(part.rows for part in self.sample.data))
        order = ranked(climb, grade(climb))
        objective, known = climb.objective[order], rival.on_sample if rival else -math.inf
        is_new = (objective.diff(prepend=objective[:1] + math.inf).abs() > weight / 10) & ~(
            (objective - known).abs() < weight / 10
        )
        is_close = objective > max(float(objective[0]), known) - weight * (10 + self.sample.space.size / 20)
        chosen = order[(is_new & is_close) if rival or objective[0].isfinite() else slice(1)]
        if rival and not len(chosen):
            return rival
        climb = climb.keep(chosen[: 8 if self.sample.shortcuts[0] else 3])
        whole = Climb(self.method, climb.state, self.limits)
        whole.origin = climb.origin
        for steps, count, lag in ((3, 3, weight), (9, 2, 20)) if rival or len(whole) > 1 else ():
            best = max(
                float(whole.advance(steps).objective.max()),
                float(rival.climb.objective) if rival else -math.inf,
            )
            in_reach = (whole.objective >= best - lag).nonzero()[:, 0]
            if rival and not len(in_reach):
                return rival
            whole = _cut(whole.keep(in_reach), count)
        outcome = self.judge(whole.advance(30), starts)
        is_winner = (climb.origin == outcome.climb.origin).all(1)
        return dataclasses.replace(
            outcome, support=starts, on_sample=float(climb.objective.where(is_winner, -math.inf).max())
        )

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
        return self.from_guesses(guesses, best.climb.vectors[0])

    def _improve(self, best: Outcome, count: int, merging: bool) -> Outcome:
        for _ in range(2 * max(latent.size for latent in self.sample.latents.values())):
            if best.grade == Grade.COLLAPSED:
                break
            found = self._race(self._moves(best, count, merging), best)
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
            if starts is None and (math.prod(sizes) > 2 or self.is_sampled or best.support < 3):
                best = self._improve(best, max(12, count // 4), merging=False)
                best = self._improve(best, 12, merging=True) if may_merge else best
        if not best.climb.converged.all():
            last = self.judge(best.climb.advance(), count)
            best = dataclasses.replace(best, climb=last.climb, grade=last.grade)
        return best
