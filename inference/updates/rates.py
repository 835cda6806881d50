"""The M-step for Poisson and exponential rates: expected events over expected exposure."""

import torch
from torch import Tensor

from ..core import Site
from ..problem import Problem
from .conjugate import Conjugate, gamma_log_gap


class Rates(Conjugate):
    """The posterior is Gamma(a, b), with centre a / b and strength a."""

    argument, in_words = "rate", "expected events over expected exposure"

    def __init__(self, problem: Problem, sites: list[Site]) -> None:
        super().__init__(problem, sites)
        self.shift = self.signs()  # from the exponent in the site's density to the shape

    def estimate(self, events: Tensor, exposure: Tensor) -> Tensor:
        return events / exposure

    def posterior(self, events: Tensor, exposure: Tensor) -> tuple[Tensor, Tensor]:
        return (events + self.shift) / exposure, events + self.shift

    def log_gaps(self, centre: Tensor, strength: Tensor) -> list[Tensor]:
        return [gamma_log_gap(strength)]

    def entropy(self, centre: Tensor, strength: Tensor) -> Tensor:
        a, log_b = strength, (strength / centre).log()
        return (a.lgamma() - a * log_b - (a - self.shift) * (a.digamma() - log_b) + a).sum(1)

    def draw(self, centre: Tensor, strength: Tensor) -> Tensor:
        return torch.distributions.Gamma(strength, strength / centre).sample()

    def mean(self, centre: Tensor, strength: Tensor) -> Tensor:
        lowered = strength + self.shift.clamp(max=0)
        return (centre * lowered / strength).where(lowered > 0, centre)
