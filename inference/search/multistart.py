"""Multi-start: many starts as one batch, cut by successive halving; then split-merge moves from the best.

A pilot of a few starts goes first. If they agree, the problem is an easy one, and no more are drawn.
"""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import Algorithm
from ..problem import Problem
from .boundary import beyond_the_sample
from .degeneracy import Grade
from .iteration import advance
from .judging import SAME_OPTIMUM, Outcome, grade, judge, keep_best, keep_highest, ranked
from .runs import Limits, Runs
from .starts import FEWEST_MOVES, FEWEST_STARTS, Starts, default_moves, default_starts, has_components, work


class Round(NamedTuple):
    """So many steps, after which so many runs go on."""

    steps: int
    kept: int


PILOT_SHARE = 0.25
PILOT_ROUNDS = ((6, 0.5), (12, 0.25))
"""The E-steps of each round, and the share of the starts that goes on from it."""
AGREED = 0.01
"""The pilot agrees if all that are left after its rounds are within so many nats."""
ROUNDS = ((6, 0.5), (6, 0.3), (12, 0.1), (24, 0.0))
"""Likewise, for a whole race. At least the finalists go on."""
GRADIENT_ROUNDS = [Round(20, 8), Round(25, 3), Round(65, 3)]
"""In their place, with a numerical M-step."""
FINALISTS = 6
FINAL_STEPS, PATIENT_STEPS = 90, 60
RACING_TOL = 1e-4
"""Only the winner goes on to the user's own."""

# A search on a sample has more finalists and stops sooner, since all the rows then referee.
SAMPLE_FINALISTS = 10
SAMPLE_FINAL_STEPS = 15
MOST_REFEREED, MOST_REFEREED_SLOWLY = 8, 3
"""How many finalists meet all the rows: with the linear pass, and with only the reference pass."""
REFEREE_ROUNDS = (Round(3, 3), Round(9, 2))
REFEREE_FINAL_STEPS = 30
HOPELESS_LAG = 20
"""After the last round on all the rows, a run so many nats behind is dropped."""

ENOUGH_AGREEING, ENOUGH_SUPPORT = 12, 3
"""An optimum needs no moves if so many of the pilot agree on it; or with two components, so many reach it."""
PATIENCE, REACH = 10, 3.0
"""A move is dropped if so many times its gain of late, and so many nats more, would leave it behind."""
MOST_WORK, MOST_STEPS = 2e10, 100
"""No more moves are tried once the search has taken both so many multiplications and so many steps."""


class Search:
    """Races starts on `sample`, which may be all the rows, and ends at an optimum of the algorithm's own."""

    def __init__(self, algorithm: Algorithm[Problem], sample: Problem, limits: Limits, seed: int) -> None:
        self.algorithm, self.sample, self.limits = algorithm, sample, limits
        self.on_sample = dataclasses.replace(algorithm, problem=sample)
        self.is_sampled = sample is not algorithm.problem
        self.starts = Starts(self.on_sample, seed)
        self.steps = 0
        """Taken on the sample so far, by all the runs together."""

    def run(self, starts: int | None) -> Outcome:
        """Search from so many starts; by default, from as many as the problem needs and then from moves."""
        count, may_merge = starts or default_starts(self.sample), self.algorithm.is_bayesian
        if self.sample.structure.gradient:
            # If the rows collapse even when pooled, so will every start, but only after many slow steps.
            pooled = Runs(self.on_sample, self.on_sample.state_at(self.starts.pooled[None]), self.limits)
            pooled.now.converged[:] = True
            if grade(pooled) == Grade.COLLAPSED:
                return Outcome(pooled, Grade.COLLAPSED)
        best, agreeing = self._from_starts(count, may_stop=starts is None)
        is_spike = best.grade in (Grade.THIN, Grade.COLLAPSED) and not best.run.by_gradient
        if is_spike and count >= FEWEST_STARTS and self._has_budget(best):
            # Halving favours the runs that are on their way to a spike, so give others the time to show it.
            runs = Runs(self.on_sample, self.starts.fresh(max(FEWEST_STARTS, count // 2)), self._racing)
            found = self._finish(keep_best(self._advance(runs, PATIENT_STEPS), FINALISTS), count)
            best = found if found.beats(best) else best
        if count > 1 and has_components(self.sample) and best.run.now.steps < self.limits.max_iter:
            few = min(FEWEST_MOVES, count)
            if may_merge:
                best = self._improve(best, few, merging=True)
            if starts is None and self._is_in_doubt(best, agreeing, count):
                before, best = (
                    best,
                    self._improve(
                        best, few if agreeing else default_moves(self.sample, count), merging=False
                    ),
                )
                if may_merge and best.beats(before):
                    best = self._improve(best, few, merging=True)
        self._in_full(best.run)
        if count > 1 and best.run.by_gradient and any(x.has_continuous_latents for x in self.sample.factors):
            # A race stops at a small promised gain, and with so much information missing that can be early.
            best.run.now.converged[:] = False
        if not best.run.now.running.any():
            return best
        finished = self._judge(advance(best.run, FINAL_STEPS), count)
        if finished.grade != Grade.COLLAPSED and finished.run.now.running.any():
            finished = self._judge(advance(finished.run), count)
        return dataclasses.replace(best, run=finished.run, grade=finished.grade)

    def _from_starts(self, count: int, may_stop: bool) -> tuple[Outcome, int]:
        """The best of up to so many starts; and, if the pilot agreed on it, how many starts that took."""
        is_few = count < 2 * FEWEST_STARTS
        if count == 1 or self.sample.structure.gradient or not (may_stop or is_few):
            return self._race(self.starts.fresh(count)), 0
        size = count if is_few else max(FEWEST_STARTS, int(PILOT_SHARE * count))
        rounds = [Round(steps, max(2, math.ceil(share * size))) for steps, share in PILOT_ROUNDS]
        runs = self._halve(Runs(self.on_sample, self.starts.fresh(size), self._racing), rounds)
        if runs.objective.max() - runs.objective.min() < AGREED * self._row_weight:
            best = self._finish(self._in_full(keep_highest(runs, 1)), size)
            if best.grade == Grade.SOUND:
                return dataclasses.replace(best, support=max(best.support, len(runs))), len(runs)
        if size == count:
            return self._finish(self._halve(runs, self._rounds(count)[len(rounds) :]), count), 0
        return self._race(torch.cat([runs.origin, self.starts.fresh(count - len(runs))])), 0

    def _is_in_doubt(self, best: Outcome, agreeing: int, count: int) -> bool:
        if agreeing:  # where starts are too dear to have many, so are moves
            return count >= FEWEST_STARTS and (self.is_sampled or agreeing < ENOUGH_AGREEING)
        states = math.prod(latent.size for latent in self.sample.latents.values())
        return states > 2 or self.is_sampled or best.support < ENOUGH_SUPPORT

    def _judge(self, runs: Runs, starts: int) -> Outcome:
        return judge(runs, starts, self.sample)

    def _improve(self, best: Outcome, count: int, merging: bool) -> Outcome:
        """Race moves from the best optimum for as long as one leads to a better."""
        for _ in range(2 * max(latent.size for latent in self.sample.latents.values())):
            if best.grade == Grade.COLLAPSED or not self._has_budget(best):
                break
            found = self._race(self.starts.moved_from(best.run, count, merging), rival=best)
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

    @property
    def _racing(self) -> Limits:
        if self.is_sampled:
            return dataclasses.replace(
                self.limits, tol=max(self.limits.tol, RACING_TOL), max_iter=Limits.max_iter
            )
        is_loosened = self.limits.tol > 0 and not self.sample.structure.gradient
        return dataclasses.replace(self.limits, tol=max(self.limits.tol, RACING_TOL * is_loosened))

    def _in_full(self, runs: Runs) -> Runs:
        """Runs on all the rows go on to the user's tolerance."""
        if runs.problem is self.algorithm.problem and runs.limits.tol > self.limits.tol:
            runs.limits, runs.now.converged[:] = self.limits, False
        return runs

    def _rounds(self, count: int) -> list[Round]:
        if self.sample.structure.gradient:
            return GRADIENT_ROUNDS
        finalists = min(SAMPLE_FINALISTS if self.is_sampled else FINALISTS, max(1, count // 3))
        return [Round(steps, max(finalists, round(share * count))) for steps, share in ROUNDS]

    def _advance(self, runs: Runs, steps: int) -> Runs:
        self.steps -= runs.now.steps.sum() - advance(runs, steps).now.steps.sum()
        return runs

    def _halve(self, runs: Runs, rounds: list[Round], rival: Outcome | None = None) -> Runs:
        """Those that are left after the rounds. There may be none, if none can beat the `rival`."""
        for turn, (steps, kept) in enumerate(rounds):
            self._advance(runs, steps)
            if rival and rival.grade == Grade.SOUND:
                gain = runs.objective - torch.from_numpy(runs.objectives[-1 - steps // 2 :][0])
                to_beat = rival.on_sample if self.is_sampled else rival.objective
                is_back = (runs.objective - to_beat).abs() < SAME_OPTIMUM
                rival.support += int(is_back.sum())
                runs = runs.keep(
                    ~is_back & (runs.objective + PATIENCE * gain + REACH * self._row_weight > to_beat)
                )
            # So early, no spike has formed yet.
            runs = keep_best(runs, kept) if turn or runs.by_gradient else keep_highest(runs, kept)
        return runs

    def _race(self, states: Tensor, rival: Outcome | None = None) -> Outcome:
        """The best of these starts. The `rival` may come back, if none of them can beat it."""
        count = len(states)
        runs = Runs(
            self.on_sample, states, self._racing if self.is_sampled or count > 1 or rival else self.limits
        )
        runs = self._halve(runs, self._rounds(count) if count > 1 else [], rival)
        return rival if rival and not len(runs) else self._finish(runs, count, rival)

    def _finish(self, runs: Runs, starts: int, rival: Outcome | None = None) -> Outcome:
        if self.is_sampled:
            return self._referee(self._advance(runs, SAMPLE_FINAL_STEPS), starts, rival)
        return self._judge(
            runs if self.sample.structure.gradient else self._advance(runs, FINAL_STEPS), starts
        )

    @property
    def _row_weight(self) -> float:
        """How many rows each row of the sample stands for: the scale of its noise in the objective."""
        return max(1.0, self.sample.n_observations / sum(part.rows for part in self.sample.data))

    def _contenders(self, runs: Runs, rival: Outcome | None) -> Tensor:
        """One run for each optimum that is not the rival's, and that the sample cannot rule out."""
        order = ranked(runs, grade(runs))
        objective, weight = runs.objective[order], self._row_weight
        if rival is None and not objective[0].isfinite():
            return order[:1]
        known = rival.on_sample if rival else -math.inf
        is_distinct = objective.diff(prepend=objective[:1] + math.inf).abs() > weight / 10
        is_known = (objective - known).abs() < weight / 10
        margin = weight * (10 + self.sample.space.size / 20)
        is_close = objective > max(float(objective[0]), known) - margin
        most = MOST_REFEREED if self.sample.passes[0].is_linear else MOST_REFEREED_SLOWLY
        return order[is_distinct & ~is_known & is_close][:most]

    def _referee(self, runs: Runs, starts: int, rival: Outcome | None) -> Outcome:
        """A sample can flatter a fit, so all the rows choose among those that it cannot tell apart."""
        contenders = self._contenders(runs, rival)
        if rival and not len(contenders):
            return rival
        runs = runs.keep(contenders)
        # A posterior is never on a boundary.
        problem, is_bayesian = self.algorithm.problem, self.algorithm.is_bayesian
        state = runs.state if is_bayesian else beyond_the_sample(problem, runs.state)
        whole = Runs(self.algorithm, state, self.limits)
        whole.origin = runs.origin
        if rival or len(whole) > 1:
            to_beat = rival.objective if rival else -math.inf
            for (steps, kept), lag in zip(REFEREE_ROUNDS, (self._row_weight, HOPELESS_LAG), strict=True):
                lead = max(float(advance(whole, steps).objective.max()), to_beat)
                in_reach = (whole.objective >= lead - lag).nonzero()[:, 0]
                if rival and not len(in_reach):
                    return rival
                whole = keep_best(whole.keep(in_reach), kept)
        outcome = self._judge(advance(whole, REFEREE_FINAL_STEPS), starts)
        is_winner = (runs.origin == outcome.run.origin).all(1)
        on_sample = float(runs.objective.where(is_winner, -math.inf).max())
        return dataclasses.replace(outcome, support=starts, on_sample=on_sample)
