"""Multi-start: races of many starts, and then of split-merge moves from the best.

The effort follows the problem. A pilot of a few starts goes first, and if they agree, no more are drawn.
"""

import dataclasses
import math

import torch

from ..core import Algorithm
from ..problem import Problem
from .degeneracy import Grade
from .iteration import advance
from .judging import SAME_OPTIMUM, Outcome, grade, keep_best, keep_highest
from .racing import FINAL_STEPS, FINALISTS, Races
from .runs import Limits, Runs
from .starts import FEWEST_MOVES, FEWEST_STARTS, Starts, default_moves, default_starts, has_components, work

PILOT_SHARE, AGREEING_SHARE, AGREED = 1 / 3, 0.25, 0.01
"""The pilot is this share of the starts. It agrees if this share of it is within so many nats of its best."""
PILOT_WORK = 1.5e6
"""It grows while a step takes under so many multiplications, since a small pilot can miss a rare optimum."""
FIRST_STEPS, PILOT_STEPS, DEAR_PILOT_STEPS = 6, (6, 6), (2, 4, 6, 6)
"""After the first steps a large one is halved. It is looked at after each of the others: sooner where steps
are too dear for many starts."""
ENOUGH_AGREEING, ENOUGH_SUPPORT = 12, 3
"""An optimum needs no moves if so many of the pilot agree on it; or with two components, so many reach it."""
PATIENT_STEPS = 60
MOST_WORK, MOST_STEPS = 2e10, 100
"""No more is tried once the search has taken both so many multiplications and so many steps."""


class Search(Races):
    """Decides which races to run."""

    def __init__(self, algorithm: Algorithm[Problem], sample: Problem, limits: Limits, seed: int) -> None:
        super().__init__(algorithm, sample, limits)
        self.starts = Starts(self.on_sample, seed)

    def run(self, starts: int | None) -> Outcome:
        """Search from so many starts; by default, from as many as the problem needs and then from moves."""
        count = starts or default_starts(self.sample)
        if self.sample.structure.gradient:
            # If the rows collapse even when pooled, so will every start, but only after many slow steps.
            pooled = Runs(self.on_sample, self.on_sample.state_at(self.starts.pooled[None]), self.limits)
            pooled.now.converged[:] = True
            if grade(pooled) == Grade.COLLAPSED:
                return Outcome(pooled, Grade.COLLAPSED)
        best, agreeing = self._from_starts(count, may_stop=starts is None)
        if best.grade in (Grade.THIN, Grade.COLLAPSED) and count >= FEWEST_STARTS:
            best = self._with_patience(best, count)
        if count > 1 and has_components(self.sample) and best.run.now.steps < self.limits.max_iter:
            best = self._merged(best, count)
            if starts is None and self._is_in_doubt(best, agreeing, count):
                moves = FEWEST_MOVES if agreeing else default_moves(self.sample, count)
                moved = self._improve(best, moves, merging=False)
                best = self._merged(moved, count) if moved.beats(best) else moved
        if count > 1 and best.run.by_gradient and any(x.has_continuous_latents for x in self.sample.factors):
            # A race stops at a small promised gain, and with so much information missing that can be early.
            best.run.now.converged[:] = False
        if not self.in_full(best.run).now.running.any():
            return best
        finished = self.judge(advance(best.run, FINAL_STEPS), count)
        if finished.grade != Grade.COLLAPSED and finished.run.now.running.any():
            finished = self.judge(advance(finished.run), count)
        return dataclasses.replace(best, run=finished.run, grade=finished.grade)

    def _from_starts(self, count: int, may_stop: bool) -> tuple[Outcome, int]:
        """The best of up to so many starts; and how many of the pilot agreed on it, or 0."""
        is_few = count < 2 * FEWEST_STARTS
        if count == 1 or self.sample.structure.gradient or not (may_stop or is_few):
            return self.race(self.starts.fresh(count)), 0
        wanted = max(PILOT_SHARE * count, min(count, PILOT_WORK / work(self.sample)))
        size = count if is_few else max(FEWEST_STARTS, int(wanted * self._scale))
        runs, needed = self.enter(self.starts.fresh(size)), max(2, math.ceil(AGREEING_SHARE * size))
        is_dear = may_stop and count < FEWEST_STARTS
        if not is_dear:
            self.advance(runs, FIRST_STEPS)
        if size >= 2 * FEWEST_STARTS:
            runs = keep_highest(runs, size // 2)
        for steps in DEAR_PILOT_STEPS if is_dear else PILOT_STEPS:
            if self._agree(highest := keep_highest(self.advance(runs, steps), needed)):
                break
        else:  # spikes may hide that the others agree
            runs = highest = keep_best(runs, needed)
        if self._agree(highest):
            best = self.finish(self.in_full(keep_highest(highest, 1)), size)
            if best.grade == Grade.SOUND:
                return dataclasses.replace(best, support=max(best.support, needed)), needed
        if is_few:
            return self.finish(self.halve(runs, self.rounds(count)[-1:]), count), 0
        rest = self.starts.fresh(count - int(PILOT_SHARE * count))
        return self.race(torch.cat([highest.origin, rest])), 0

    @property
    def _scale(self) -> float:
        """A Bayesian step is dearer, and mergers follow in any case, so its pilot is smaller."""
        return 0.5 if self.algorithm.is_bayesian else 1.0

    def _agree(self, runs: Runs) -> bool:
        return bool(runs.objective.max() - runs.objective.min() < AGREED * self.row_weight)

    def _with_patience(self, best: Outcome, count: int) -> Outcome:
        """Halving favours the runs that are on their way to a spike. So give others the time to show it."""
        if best.run.by_gradient or not self._has_budget(best):
            return best
        runs = self.advance(self.enter(self.starts.fresh(max(FEWEST_STARTS, count // 2))), PATIENT_STEPS)
        found = self.finish(keep_best(runs, FINALISTS), count)
        return found if found.beats(best) else best

    def _is_in_doubt(self, best: Outcome, agreeing: int, count: int) -> bool:
        if agreeing:  # where starts are too dear to have many, so are moves
            return count >= FEWEST_STARTS and (self.is_sampled or agreeing < ENOUGH_AGREEING * self._scale)
        states = math.prod(latent.size for latent in self.sample.latents.values())
        return states > 2 or self.is_sampled or best.support < ENOUGH_SUPPORT

    def _merged(self, best: Outcome, count: int) -> Outcome:
        """A posterior may gain by leaving a component empty."""
        may_merge = self.algorithm.is_bayesian
        return self._improve(best, min(FEWEST_MOVES, count), merging=True) if may_merge else best

    def _improve(self, best: Outcome, count: int, merging: bool) -> Outcome:
        """Race moves from the best optimum for as long as one leads to a better."""
        for _ in range(2 * max(latent.size for latent in self.sample.latents.values())):
            if best.grade == Grade.COLLAPSED or not self._has_budget(best):
                break
            found = self.race(self.starts.moved_from(best.run, count, merging), rival=best)
            if not found.beats(best):
                is_again = found is not best and abs(found.objective - best.objective) <= SAME_OPTIMUM
                return dataclasses.replace(best, support=best.support + found.support * is_again)
            best = dataclasses.replace(found, starts=best.starts, runner_up=best.objective)
            if best.grade == Grade.THIN:  # a higher spike is no better an answer
                break
        return best

    def _has_budget(self, best: Outcome) -> bool:
        """Beside a spike the steps go to the reference pass, which takes about ten times as long."""
        each = work(self.sample) * (1 if best.grade == Grade.SOUND else 10)
        return self.steps <= max(MOST_STEPS, MOST_WORK / each)
