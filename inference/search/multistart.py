"""Multi-start: many starts as one batch, cut by successive halving; then split-merge moves from the best."""

import dataclasses
import math
from typing import NamedTuple

from torch import Tensor

from ..core import Algorithm
from ..problem import Problem
from .boundary import beyond_the_sample
from .degeneracy import Grade
from .iteration import advance
from .judging import SAME_OPTIMUM, Outcome, grade, judge, keep_best, ranked
from .runs import Limits, Runs
from .starts import Starts, default_starts, has_components


class Round(NamedTuple):
    """So many steps, after which so many runs go on."""

    steps: int
    kept: int


ROUNDS = ((12, 0.375), (18, 0.125), (30, 0.0))
"""The E-steps of each round, and the share of the starts that goes on from it; at least the finalists do."""
GRADIENT_ROUNDS = [Round(20, 8), Round(25, 3), Round(65, 3)]
"""In their place, with a numerical M-step."""
FINALISTS = 6
FINAL_STEPS = 90

# A search on a sample has more finalists and stops sooner, since all the rows then referee.
SAMPLE_FINALISTS = 10
SAMPLE_FINAL_STEPS = 15
SAMPLE_TOL = 1e-4
MOST_REFEREED, MOST_REFEREED_SLOWLY = 8, 3
"""How many finalists meet all the rows: with the linear pass, and with only the reference pass."""
REFEREE_ROUNDS = (Round(3, 3), Round(9, 2))
REFEREE_FINAL_STEPS = 30
HOPELESS_LAG = 20
"""After the last round on all the rows, a run so many nats behind is dropped."""

FEWEST_MOVES = 12
ENOUGH_SUPPORT = 3
"""With two components, an optimum that so many starts reach needs no moves."""


class Search:
    """Races starts on `sample`, which may be all the rows, and ends at an optimum of the algorithm's own."""

    def __init__(self, algorithm: Algorithm[Problem], sample: Problem, limits: Limits, seed: int) -> None:
        self.algorithm, self.sample, self.limits = algorithm, sample, limits
        self.on_sample = dataclasses.replace(algorithm, problem=sample)
        self.is_sampled = sample is not algorithm.problem
        self.starts = Starts(self.on_sample, seed)

    def run(self, starts: int | None) -> Outcome:
        """Search from so many starts; by default, from as many as are cheap and then from moves."""
        count, may_merge = starts or default_starts(self.sample), self.algorithm.is_bayesian
        if self.sample.structure.gradient:
            # If the rows collapse even when pooled, so will every start, but only after many slow steps.
            pooled = Runs(self.on_sample, self.on_sample.state_at(self.starts.pooled[None]), self.limits)
            pooled.now.converged[:] = True
            if grade(pooled) == Grade.COLLAPSED:
                return Outcome(pooled, Grade.COLLAPSED)
        best = self._race(self.starts.fresh(count))
        if count > 1 and has_components(self.sample) and len(best.run.times) < self.limits.max_iter:
            if may_merge:
                best = self._improve(best, FEWEST_MOVES, merging=True)
            if starts is None and self._is_in_doubt(best):
                best = self._improve(best, max(FEWEST_MOVES, count // 4), merging=False)
                if may_merge:
                    best = self._improve(best, FEWEST_MOVES, merging=True)
        if count > 1 and best.run.by_gradient and any(x.has_continuous_latents for x in self.sample.factors):
            # A race stops at a small promised gain, and with so much information missing that can be early.
            best.run.now.converged[:] = False
        if not best.run.now.running.any():
            return best
        finished = self._judge(advance(best.run, FINAL_STEPS), count)
        if finished.grade != Grade.COLLAPSED and finished.run.now.running.any():
            finished = self._judge(advance(finished.run), count)
        return dataclasses.replace(best, run=finished.run, grade=finished.grade)

    def _is_in_doubt(self, best: Outcome) -> bool:
        states = math.prod(latent.size for latent in self.sample.latents.values())
        return states > 2 or self.is_sampled or best.support < ENOUGH_SUPPORT

    def _judge(self, runs: Runs, starts: int) -> Outcome:
        return judge(runs, starts, self.sample)

    def _improve(self, best: Outcome, count: int, merging: bool) -> Outcome:
        """Race moves from the best optimum for as long as one leads to a better."""
        for _ in range(2 * max(latent.size for latent in self.sample.latents.values())):
            if best.grade == Grade.COLLAPSED:
                break
            found = self._race(self.starts.moved_from(best.run, count, merging), rival=best)
            if found.beats(best):
                best = dataclasses.replace(found, starts=best.starts, runner_up=best.objective)
                continue
            if abs(found.objective - best.objective) <= SAME_OPTIMUM:
                best = dataclasses.replace(best, support=best.support + found.support)
            break
        return best

    def _rounds(self, count: int) -> list[Round]:
        if count == 1:
            return []
        if self.sample.structure.gradient:
            return GRADIENT_ROUNDS
        finalists = SAMPLE_FINALISTS if self.is_sampled else FINALISTS
        return [Round(steps, max(finalists, round(share * count))) for steps, share in ROUNDS]

    def _race(self, states: Tensor, rival: Outcome | None = None) -> Outcome:
        """The best of these starts. On a sample, `rival` comes back if none of them can beat it."""
        limits, count = self.limits, len(states)
        if self.is_sampled:
            limits = dataclasses.replace(limits, tol=max(limits.tol, SAMPLE_TOL), max_iter=Limits.max_iter)
        runs = Runs(self.on_sample, states, limits)
        for steps, kept in self._rounds(count):
            runs = keep_best(advance(runs, steps), kept)
        if self.is_sampled:
            return self._referee(advance(runs, SAMPLE_FINAL_STEPS), count, rival)
        if not self.sample.structure.gradient:
            advance(runs, FINAL_STEPS)
        return self._judge(runs, count)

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
