"""The M-step for mixing weights, transitions and other probabilities: expected counts over their total."""

import numpy as np
import torch
from torch import Tensor

from ..core import Site
from ..problem import Problem
from .conjugate import Conjugate, gamma_log_gap


def _dirichlet_term(alpha: Tensor, total: Tensor) -> Tensor:
    """One outcome's share of a Dirichlet's entropy."""
    return alpha.lgamma() - (alpha - 1) * (alpha.digamma() - total.digamma())


class Simplices(Conjugate):
    """Probabilities that sum to 1. The posterior is Dirichlet(α), with centre α / Σα and strength Σα."""

    argument, in_words = "probs", "expected counts over their total"

    def __init__(self, problem: Problem, sites: list[Site]) -> None:
        super().__init__(problem, sites)
        self.simplex = problem.space.simplex_rows[self.cells].unique(return_inverse=True)[1]
        self.firsts = self.simplex.diff(prepend=torch.tensor([-1])).nonzero()[:, 0]
        self.left = problem.space.simplex_mass[self.cells]  # 1, less any fixed cells of the same simplex

    def estimate(self, counts: Tensor, _: Tensor) -> Tensor:
        weights = counts / self._total(counts)
        return weights * self.left

    def _total(self, counts: Tensor) -> Tensor:
        """For each cell, the sum over its simplex."""
        if isinstance(counts, np.ndarray):
            return np.add.reduceat(counts, self.firsts, 1)[:, self.simplex]
        return torch.zeros_like(counts).index_add_(1, self.simplex, counts).index_select(1, self.simplex)

    def posterior(self, counts: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        return self.estimate(counts + 1, _), self._total(counts + 1)

    def log_gaps(self, centre: Tensor, strength: Tensor) -> list[Tensor]:
        return [gamma_log_gap(strength * centre / self.left) - gamma_log_gap(strength)]

    def entropy(self, centre: Tensor, strength: Tensor) -> Tensor:
        outcomes = self._total(torch.ones_like(centre))
        shared = (outcomes - 1) * self.left.log() - strength.lgamma()
        return (_dirichlet_term(strength * centre / self.left, strength) + shared / outcomes).sum(1)

    def draw(self, centre: Tensor, strength: Tensor) -> Tensor:
        return self.estimate(torch.distributions.Gamma(strength * centre / self.left, 1.0).sample(), strength)


class Probabilities(Conjugate):
    """Each on its own. The posterior is Beta(a, b), with centre a / (a + b) and strength a + b."""

    argument, in_words = "probs", "expected successes over expected trials"

    def estimate(self, successes: Tensor, failures: Tensor) -> Tensor:
        return successes / (successes + failures)

    def posterior(self, successes: Tensor, failures: Tensor) -> tuple[Tensor, Tensor]:
        return self.estimate(successes + 1, failures + 1), successes + failures + 2

    def log_gaps(self, centre: Tensor, strength: Tensor) -> list[Tensor]:
        return [gamma_log_gap(strength * x) - gamma_log_gap(strength) for x in (centre, 1 - centre)]

    def entropy(self, centre: Tensor, strength: Tensor) -> Tensor:
        a, b = strength * centre, strength * (1 - centre)
        return (_dirichlet_term(a, strength) + _dirichlet_term(b, strength) - strength.lgamma()).sum(1)

    def draw(self, centre: Tensor, strength: Tensor) -> Tensor:
        return torch.distributions.Beta(strength * centre, strength * (1 - centre)).sample()
