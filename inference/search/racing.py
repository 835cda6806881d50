"""A race: a batch of runs, cut by successive halving. If it is on a sample, all the rows then referee."""

import dataclasses
import math
from typing import NamedTuple

from torch import Tensor, from_numpy

from ..core import Algorithm
from ..problem import Problem
from .boundary import beyond_the_sample
from .degeneracy import Grade
from .iteration import advance
from .judging import SAME_OPTIMUM, Outcome, are_new, grade, judge, keep_best, keep_promising, ranked
from .runs import Limits, Runs


class Round(NamedTuple):
    """So many steps, after which so many runs go on."""

    steps: int
    kept: int


ROUNDS = ((6, 0.5), (6, 0.2), (12, 0.07), (18, 0.0))
"""The E-steps of each round, and the share of the starts that goes on from it; at least the finalists do."""
GRADIENT_ROUNDS = [Round(20, 8), Round(25, 3), Round(65, 3)]
"""In their place, with a numerical M-step."""
FINALISTS = 6
FINAL_STEPS = 90
RACING_TOL, RACING_ERRORS = 1e-4, 0.02
"""A run stops within this tolerance, or so many standard errors. Only the winner goes on to the user's."""
BEFORE_SPIKES = 12
"""After so few steps too few runs are spikes to crowd out the others, so none is graded."""
PATIENCE, REACH = 10, 3.0
"""A run is dropped if so many times its gain of late, and so many nats more, leave it behind a rival."""

# A search on a sample has more finalists and stops sooner, since all the rows then referee.
SAMPLE_FINALISTS = 10
SAMPLE_FINAL_STEPS = 15
MOST_REFEREED, MOST_REFEREED_SLOWLY = 8, 3
"""How many finalists meet all the rows: with the linear pass, and with only the reference pass."""
REFEREE_ROUNDS = (Round(3, 3), Round(3, 3), Round(3, 3), Round(3, 2))
REFEREE_FINAL_STEPS = 30
HOPELESS_LAG = 20
"""After the last round on all the rows, a run so many nats behind is dropped."""
MET = 0.02
"""Runs on all the rows that come so close in height have met, as optima of a sample often do."""


class Races:
    """Runs race on `sample`, which may be all the rows. The winner is a run of the algorithm's own."""

    def __init__(self, algorithm: Algorithm[Problem], sample: Problem, limits: Limits) -> None:
        self.algorithm, self.sample, self.limits = algorithm, sample, limits
        self.on_sample = dataclasses.replace(algorithm, problem=sample)
        self.is_sampled = sample is not algorithm.problem
        self.steps = 0
        """Taken on the sample so far, by all the runs together."""

    def race(self, states: Tensor, rival: Outcome | None = None) -> Outcome:
        """The best of these starts. The `rival` may come back, if none of them can beat it."""
        runs = self.enter(states)
        if len(runs) > 1:
            runs = self.halve(runs, self.rounds(len(states)), rival)
        elif rival is None:
            self.in_full(runs)
        return rival if rival and not len(runs) else self.finish(runs, len(states), rival)

    def enter(self, states: Tensor) -> Runs:
        tol = max(self.limits.tol, RACING_TOL, RACING_ERRORS / max(100, self.sample.n_observations) ** 0.5)
        loose = dataclasses.replace(self.limits, tol=tol)
        if self.is_sampled:
            return Runs(self.on_sample, states, dataclasses.replace(loose, max_iter=Limits.max_iter))
        is_loose = self.limits.tol > 0 and not self.sample.structure.gradient
        return Runs(self.on_sample, states, loose if is_loose else self.limits)

    def in_full(self, runs: Runs) -> Runs:
        """Runs on all the rows go on to the user's tolerance."""
        if runs.algorithm.problem is self.algorithm.problem and runs.limits.tol > self.limits.tol:
            runs.limits, runs.now.converged[:] = self.limits, False
        return runs

    def rounds(self, count: int) -> list[Round]:
        if self.sample.structure.gradient:
            return GRADIENT_ROUNDS
        finalists = min(SAMPLE_FINALISTS if self.is_sampled else FINALISTS, max(2, count // 3))
        return [Round(steps, max(finalists, round(share * count))) for steps, share in ROUNDS]

    def advance(self, runs: Runs, steps: int) -> Runs:
        before = runs.now.steps
        self.steps += (advance(runs, steps).now.steps - before).sum()
        return runs

    def halve(self, runs: Runs, rounds: list[Round], rival: Outcome | None = None) -> Runs:
        """Those that are left after the rounds. Any that end at the `rival` add to its support, and leave."""
        for steps, kept in rounds:
            self.advance(runs, steps)
            if rival and rival.grade == Grade.SOUND:
                lead = runs.objective - (rival.on_sample if self.is_sampled else rival.objective)
                gain = runs.objective - from_numpy(runs.objectives[-1 - steps // 2 :][0])
                is_back, has_hope = (
                    lead.abs() < SAME_OPTIMUM,
                    lead + PATIENCE * gain > -REACH * self.row_weight,
                )
                rival.support, runs = rival.support + int(is_back.sum()), runs.keep(has_hope & ~is_back)
            runs = (keep_best if len(runs.times) > BEFORE_SPIKES else keep_promising)(runs, kept)
        return runs

    def finish(self, runs: Runs, starts: int, rival: Outcome | None = None) -> Outcome:
        if self.is_sampled:
            return self._referee(self.advance(runs, SAMPLE_FINAL_STEPS), starts, rival)
        return self.judge(runs if self.sample.structure.gradient else self.advance(runs, FINAL_STEPS), starts)

    def judge(self, runs: Runs, starts: int) -> Outcome:
        return judge(runs, starts, self.sample)

    @property
    def row_weight(self) -> float:
        """How many rows each row of the sample stands for: the scale of its noise in the objective."""
        return max(1.0, self.sample.n_observations / sum(part.rows for part in self.sample.data))

    def _contenders(self, runs: Runs, rival: Outcome | None) -> Tensor:
        """One run for each optimum that is not the rival's, and that the sample cannot rule out."""
        order = ranked(runs, grade(runs))
        objective, weight = runs.objective[order], self.row_weight
        if rival is None and not objective[0].isfinite():
            return order[:1]
        known = rival.on_sample if rival else -math.inf
        margin = weight * (10 + self.sample.space.size / 20)
        is_close = objective > max(float(objective[0]), known) - margin
        most = MOST_REFEREED if self.sample.passes[0].is_linear else MOST_REFEREED_SLOWLY
        return order[are_new(objective, known, weight / 10) & is_close][:most]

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
            lags = self.row_weight, *[max(self.row_weight, HOPELESS_LAG)] * 2, HOPELESS_LAG
            for (steps, kept), lag in zip(REFEREE_ROUNDS, lags, strict=True):
                heights, order = advance(whole, steps).objective.sort(descending=True, stable=True)
                is_in_reach = heights >= max(float(heights[0]), to_beat) - lag
                goes_on = order[is_in_reach & are_new(heights, to_beat, MET)]
                if rival and not len(goes_on):
                    return rival
                whole = keep_best(whole.keep(goes_on), kept)
        outcome = self.judge(advance(whole, REFEREE_FINAL_STEPS), starts)
        is_winner = (runs.origin == outcome.run.origin).all(1)
        on_sample = float(runs.objective.where(is_winner, -math.inf).max())
        return dataclasses.replace(outcome, support=starts, on_sample=on_sample)
