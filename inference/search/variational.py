"""The search where the E-step is an ascent. Its steps are dear, so it has fewer starts, and better ones."""

from functools import cached_property

import torch

from ..algorithms.pooled import pooled
from ..core import Algorithm, Factor, Part, Variational
from ..core.tensors import FLOAT
from ..latents.mixture import Mixture
from ..problem import Problem
from .guesses import Neighbourhoods
from .iteration import advance
from .judging import Outcome, keep_best
from .multistart import Search
from .racing import Round
from .runs import Limits, Runs
from .starts import Starts

FEWEST_STARTS, MOST_STARTS = 2, 32
WORK = 3e7
"""About how many multiplications all the starts together may take in one sweep."""
K_MEANS_TRIALS = 16


class Clusters(Neighbourhoods):
    """For a spectral embedding, whose axes are all on one scale. Half its guesses are the best of k-means."""

    def _scaled(self, x: torch.Tensor) -> torch.Tensor:
        return x - x.mean(0) if x.std(0).any() else super()._scaled(x)

    def guesses(self, count: int) -> torch.Tensor:
        labels = self.k_means(min(count, max(2, count // 2)), max(2, K_MEANS_TRIALS // count)).argmin(
            1, keepdim=True
        )
        found = 0.9 * (labels == torch.arange(self.size)[:, None]).to(FLOAT) + 0.1 / self.size
        return torch.cat([found, super().guesses(count - len(found))]) if count > len(found) else found


class VariationalStarts(Starts):
    """Its guesses come from the latents' own embedding, where they have one."""

    @cached_property
    def _near(self) -> dict[str, Neighbourhoods]:
        part, found, args = self.problem.parts[0], {}, self.problem.structure.runner.args
        assert isinstance(part.latents, Variational)
        for name, latent in part.latents.sites.items():
            if (x := part.latents.embedding(part, name)) is None:
                found[name] = Neighbourhoods(part, name, args, self.random)
                continue
            factor = Factor(name, x[None, None], None, 1, True, {}, x.new_zeros(1, 1))
            weights = None if part.weights is None else part.latents.per_row(part.weights, name)
            rows = Part("data", Mixture({name: latent}, latent.rows), [factor], weights)
            found[name] = Clusters(rows, name, (), self.random)
        return found


class VariationalSearch(Search):
    """It searches on all the rows."""

    def __init__(self, algorithm: Algorithm[Problem], limits: Limits, seed: int) -> None:
        super().__init__(algorithm, algorithm.problem, limits, seed)
        self.starts = VariationalStarts(algorithm, seed)

    def run(self, starts: int | None) -> Outcome:
        self.sample.planned(pooled)  # the first pass plans the work
        affordable = WORK / (1 + self.sample.passes[0].work)
        count = starts or int(min(MOST_STARTS, max(FEWEST_STARTS, affordable)))
        best = self.race(self.starts.fresh(count))
        if starts is None and affordable > 4 * FEWEST_STARTS and self.sample.parts[0].states > 2:
            best = self._improve(best, max(4, count // 4), merging=False)
        return Outcome.unopposed(advance(best.run))

    def race(self, states: torch.Tensor, rival: Outcome | None = None) -> Outcome:
        runs = Runs(self.algorithm, states, self.limits)
        for steps, kept in (Round(3, max(1, len(states) // 4)), Round(12, 1)):
            runs = keep_best(advance(runs, steps), kept)
        return Outcome.unopposed(runs if rival else advance(runs))
