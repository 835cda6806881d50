"""What an E-step is asked, and what it finds."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .factor import Factor
from .latents import Mode, Potentials
from .point import Point
from .tensors import map_tensors


class Rule(NamedTuple):
    """How an E-step weighs the latents' values. By default, as the textbook does."""

    mode: Mode = "mean"
    guesses: Potentials | None = None
    blind: bool = False
    """Whether the guesses stand in for the model, which then only rules out what is impossible."""


class Entry(NamedTuple):
    """What an E-step found for one factor."""

    factor: Factor
    statistics: Any
    counts: Tensor  # [batch, state]
    weights: Tensor | None  # the responsibilities, only for a factor that needs its rows

    def plus(self, other: "Entry") -> "Entry":
        """Over both sets of rows."""
        statistics = None if self.statistics is None else self.statistics + other.statistics
        return Entry(self.factor, statistics, self.counts + other.counts, None)

    def map(self, function: Any, *others: "Entry") -> "Entry":
        """With the function applied to every tensor that was found."""
        return Entry(self.factor, *map_tensors(function, self[1:], *(other[1:] for other in others)))


@dataclass(frozen=True)
class Expected:
    """The expected sufficient statistics, for a batch of starts."""

    log_likelihood: Tensor
    log_prior: Tensor
    entries: dict[str, Entry]
    point: Point
    rule: Rule

    @property
    def objective(self) -> Tensor:
        return self.log_likelihood + self.log_prior

    def sums(self, argument: str, parameters: Tensor) -> Tensor:
        """[batch, 2, cell + 1]: two sums for each cell behind an argument of this name, priors included.

        probs        counts of the cell, counts of one minus it
        rate         events, exposure
        covariance   scatter about the means in `parameters`, count
        """
        sums = parameters.new_zeros(len(parameters), 2, parameters.shape[1] + 1)
        for factor, statistics, _, _ in self.entries.values():
            factor.credit(argument, statistics, parameters, sums)
        return sums

    def take(self, starts: Tensor) -> "Expected":
        """What it found for these starts alone."""
        entries = {name: entry.map(lambda x: x[starts]) for name, entry in self.entries.items()}
        log_likelihood, log_prior = self.log_likelihood[starts], self.log_prior[starts]
        return Expected(log_likelihood, log_prior, entries, self.point.take(starts), self.rule)
