"""Independent rows, each with one joint latent state. Also the interface that the other structures share."""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Latent(NamedTuple):
    """A discrete site, or the steps of a `pyro.markov` loop taken together."""

    size: int
    rows: int
    steps: tuple[str, ...] = ()


class Posterior(NamedTuple):
    """What summing out the latents gives."""

    log_marginal: Tensor  # [batch, unit]
    weights: list[Tensor]  # per factor, [batch, state, row]
    marginals: dict[str, Tensor]  # per latent, [batch, value, row]


Potentials = dict[str, Tensor]
"""Extra log weights [batch or 1, value, row] on a latent: known labels, or a start's guesses."""


@dataclass
class Latents:
    """How the latents of a part hang together, and so how they are summed out."""

    latents: dict[str, Latent]
    units: int
    """How many independent pieces the data have: rows, groups or sequences."""

    def unit_sizes(self, has_value: dict[int, Tensor]) -> Tensor | int:
        """How many observations each unit counts for in an information criterion."""
        return 1

    def units_with(self, rows: Tensor, factor: int) -> Tensor:
        """Which units own any of these marked rows of a factor."""
        return rows

    def log_marginal(self, logs: list[Tensor], potentials: Potentials) -> Tensor:
        """[batch, unit], differentiable in the factors' log densities."""
        raise NotImplementedError

    def posterior(
        self, logs: list[Tensor], potentials: Potentials, unit_weights: Tensor | None, hard: bool
    ) -> Posterior:
        """The E-step. With `hard`, all weight goes to the most probable joint assignment."""
        raise NotImplementedError

    def state_axes(self, factor: int) -> list[str]:
        """The latents behind a factor's state axis, slowest first."""
        return list(self.latents)

    def shown(self, latent: str) -> Tensor:
        """Which of a latent's rows are the user's own."""
        return torch.ones(self.latents[latent].rows, dtype=torch.bool)

    def per_row(self, per_unit: Tensor, latent: str) -> Tensor:
        """Repeat a value per unit for each of a latent's rows."""
        return per_unit.repeat_interleave(self.latents[latent].rows // self.units)


@dataclass
class Mixture(Latents):
    """Every row is a unit, and all of its latents together are one state."""

    @property
    def states(self) -> int:
        return math.prod(latent.size for latent in self.latents.values())

    def resized(self, units: int) -> Self:
        latents = {name: latent._replace(rows=units) for name, latent in self.latents.items()}
        return dataclasses.replace(self, latents=latents, units=units)

    def state_values(self) -> dict[str, Tensor]:
        """The value of each latent in each joint state."""
        sizes = [latent.size for latent in self.latents.values()]
        values = torch.unravel_index(torch.arange(self.states), sizes) if sizes else ()
        return dict(zip(self.latents, values, strict=True))

    def _joint(self, logs: list[Tensor], potentials: Potentials) -> Tensor:
        extra = [potential[:, self.state_values()[name]] for name, potential in potentials.items()]
        first, *rest = sorted(logs + extra, key=torch.numel)
        return sum(rest, first).expand(-1, self.states, self.units)

    def log_marginal(self, logs: list[Tensor], potentials: Potentials) -> Tensor:
        return self._joint(logs, potentials).logsumexp(1)

    def posterior(
        self, logs: list[Tensor], potentials: Potentials, unit_weights: Tensor | None, hard: bool
    ) -> Posterior:
        log_marginal, weights = normalise(self._joint(logs, potentials), hard)
        if unit_weights is not None:
            weights = weights * unit_weights
        marginals = dict.fromkeys(self.latents, weights)
        if len(self.latents) > 1:
            joint = weights.unflatten(1, [latent.size for latent in self.latents.values()])
            marginals = {n: joint.movedim(i, 1).flatten(2, -2).sum(2) for i, n in enumerate(self.latents, 1)}
        return Posterior(log_marginal, [weights] * len(logs), marginals)


def normalise(joint: Tensor, hard: bool) -> tuple[Tensor, Tensor]:
    """Each row's log marginal and responsibilities, from its log joint [batch, state, row]."""
    if hard:
        peak, state = joint.max(1, keepdim=True)
        return peak[:, 0], joint.new_zeros(joint.shape).scatter_(1, state, 1.0)
    peak = joint.amax(1, keepdim=True)
    # Flushing keeps exp and everything after it clear of denormal numbers, which are slow.
    weights = torch.threshold_((joint - peak).clamp_(min=-500).exp_(), 1e-200, 0.0)
    total = weights.sum(1, keepdim=True)
    return (peak + total.log())[:, 0], weights.div_(total)
