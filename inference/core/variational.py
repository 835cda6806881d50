"""`Variational`: latents that no sum can remove, so that q is found by coordinate ascent on a bound.

Its *beliefs* [batch, number] are the numbers that describe q. The kinds are `latents/mean_field.py` and
`latents/admixture.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .expected import Entry, Rule
from .latents import Latents
from .part import Part
from .point import Point

MOST_SWEEPS = 1000
SETTLED = 1e-9
"""A sweep that moves no belief by more than this has reached the optimum."""


class Swept(NamedTuple):
    """Where an ascent ended."""

    bounds: Tensor  # [batch, unit]
    beliefs: Tensor
    entries: Callable[[], list[Entry]]


@dataclass
class Anchor:
    """Where an ascent begins, and how long it may go on, when the point brings no beliefs."""

    beliefs: Tensor | None = None
    sweeps: int = MOST_SWEEPS


@dataclass(kw_only=True)
class Variational(Latents):
    """The bound has many tops, and the parameters alone do not say which is meant. The anchor does."""

    axes: list[list[str]]  # for each factor, the latents behind its states
    sizes: Tensor  # how many observations each unit counts for
    anchor: Anchor = field(default_factory=Anchor)
    obstacle: str = ""
    """What the exact reading met with."""

    has_shared_states = False

    def ascend(self, part: Part, point: Point, rule: Rule, beliefs: Tensor | None, sweeps: int) -> Swept:
        """Raise the bound by at most so many sweeps. Under a blind rule, q is the guesses."""
        raise NotImplementedError

    def search(self, part: Part, point: Point) -> Tensor:
        """The best beliefs that can be found at one point."""
        return self.ascend(part, point, Rule(), self.anchor.beliefs, MOST_SWEEPS).beliefs

    def marginals(self, beliefs: Tensor) -> dict[str, Tensor]:
        """For each latent, [batch, value, row]."""
        raise NotImplementedError

    def relabelled(self, beliefs: Tensor, latent: str, order: Tensor) -> Tensor:
        """The beliefs in which value i of the latent is the old value order[i]."""
        raise NotImplementedError

    def embedding(self, part: Part, latent: str) -> Tensor | None:
        """[row, number]: coordinates to draw starts from, if the observations themselves will not do."""
        return None

    def state_axes(self, factor: int) -> list[str]:
        return self.axes[factor]

    def unit_sizes(self, has_value: dict[int, Tensor]) -> Tensor:
        return self.sizes

    def units_with(self, rows: Tensor, factor: int) -> Tensor:
        return torch.ones(self.units, dtype=torch.bool)  # blank rows were left out as it was read
