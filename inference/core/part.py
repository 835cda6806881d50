"""A part of a model: factors over latents, independent of the other parts."""

import dataclasses
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from ...distributions import IMPOSSIBLE
from .expected import Rule
from .factor import Factor
from .integral import Integral
from .latents import Index, Latents, Posterior, Potentials
from .point import Point
from .tensors import FLOAT, take_rows

ALL_BUT_IMPOSSIBLE = IMPOSSIBLE / 1e10
"""A log density below this holds an impossible event, even if under a small weight."""


def only_impossible(logs: Tensor) -> Tensor:
    """0 wherever the event can happen."""
    return (logs <= ALL_BUT_IMPOSSIBLE).to(FLOAT) * IMPOSSIBLE


@dataclass
class Part:
    """Only the units of a "data" part count as observations. A "prior" part is no part of the likelihood."""

    role: str
    latents: Latents
    factors: list[Factor]
    weights: Tensor | None = None  # per unit
    labels: Potentials = field(default_factory=dict)
    numbers: Tensor | None = None  # where only some units are here: each one's place in the data
    has_value: dict[int, Tensor] = field(default_factory=dict)
    """As read, if some rows are blank: for each observed factor, the rows that are not."""

    @cached_property
    def needs_rows(self) -> bool:
        return any(factor.needs_rows for factor in self.factors)

    @property
    def splits(self) -> bool:
        """Whether any set of rows can be taken on its own."""
        return self.latents.has_independent_rows and all(factor.splits for factor in self.factors)

    @property
    def integral(self) -> Integral | None:
        """The continuous latents, if it has any."""
        return self.factors[-1] if isinstance(self.factors[-1], Integral) else None

    @property
    def states(self) -> int:
        return self.latents.states

    @property
    def rows(self) -> int:
        return self.latents.rows

    @property
    def cost(self) -> int:
        """Roughly how many numbers one start takes in a pass."""
        return self.states * sum(factor.cost * factor.value.shape[2] for factor in self.factors)

    @property
    def unit_weights(self) -> Tensor:
        return torch.ones(1, dtype=FLOAT).expand(self.latents.units) if self.weights is None else self.weights

    @property
    def n_observations(self) -> float:
        """The n of BIC: the weighted count of units, or of observed steps for a chain."""
        return float((self.unit_weights * self.latents.unit_sizes(self.has_value)).sum())

    def logs(self, point: Point) -> list[Tensor]:
        """Each factor's log density [batch, state, row or 1]."""
        return [factor.log_density(point) for factor in self.factors]

    def infer(self, logs: list[Tensor], rule: Rule, rows: slice = slice(None)) -> Posterior:
        """The latents' posterior under the labels and the rule. `rows` are this block's, in the guesses."""
        potentials = dict(self.labels)
        for name, guess in (rule.guesses or {}).items():
            if name in self.latents.sites:
                potentials[name] = take_rows(guess, rows, 2) + potentials.get(name, 0)
        if rule.blind:
            logs = list(map(only_impossible, logs))
        return self.latents.infer(logs, potentials, self.weights, rule.mode)

    def total(self, log_marginal: Tensor) -> Tensor:
        """The weighted sum over units."""
        return log_marginal.sum(1) if self.weights is None else (log_marginal * self.weights).sum(1)

    def rearranged(
        self, latents: Latents, units: Index, rows: Index, weights: Tensor | None = None
    ) -> "Part":
        """The part under other latents, which have these of its units and rows."""
        if weights is None and self.weights is not None:
            weights = self.weights[units]
        factors = [x.take(units if i < latents.unit_factors else rows) for i, x in enumerate(self.factors)]
        labels = {name: take_rows(x, rows, 2) for name, x in self.labels.items()}
        return Part(self.role, latents, factors, weights, labels)

    def take(self, units: Index, weights: Tensor | None = None) -> "Part":
        """The part over some of its units, with their own weights unless others are given."""
        latents, rows = self.latents.take(units)
        return self.rearranged(latents, units, rows, weights)

    def select(self, units: Tensor, weights: Tensor | None = None) -> "Part":
        """As `take`, but the units keep their numbers."""
        numbers = units if self.numbers is None else self.numbers[units]
        return dataclasses.replace(self.take(units, weights), numbers=numbers)

    def labelled_rows(self) -> dict[str, Tensor]:
        """For each latent that has labels, the rows that do."""
        return {name: x[0].amin(0) < 0 for name, x in self.labels.items()}
