"""Jumps on the marginal posterior, with the latents summed out: Metropolis with several independent tries.

Where groups overlap, the latents and the parameters hold each other in place, and the sweep only creeps. A
jump does not look at the latents. Liu, Liang and Wong (2000), The multiple-try method.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import Coordinates
from ..core.tensors import gumbel
from ..problem import Problem
from .proposal import Proposal

TRIES_AT_ONCE = 4096


class Offers(NamedTuple):
    """Each is the one chosen of its tries."""

    vectors: Tensor
    log_weights: Tensor
    bars: Tensor
    """A chain takes the offer if its own log weight is below this."""


@dataclass
class Jumps:
    """The proposal is over v, where the coordinates are `origin + v @ axes.T`."""

    problem: Problem
    coordinates: Coordinates
    axes: Tensor
    relabellings: Callable[[Tensor], Tensor]
    """From vectors to [relabelling, batch, cell]: all those of equal posterior density, by symmetry."""
    proposal: Proposal
    tries: int

    def __post_init__(self) -> None:
        self.origin, self.inverse = (
            self.coordinates.locate(self.coordinates.anchor[None]),
            self.axes.inverse(),
        )

    def proposed(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """[relabelling, batch, ...]: v, and the proposal's log density at the vector."""
        images = self.relabellings(vectors)
        u = self.coordinates.locate(images.flatten(0, 1))
        v = (u - self.origin) @ self.inverse.T
        logs = self.proposal.log_joint(v).logsumexp(0) - self.coordinates.unpack(u)[1]
        return v.unflatten(0, images.shape[:2]), logs.view(images.shape[:2])

    def log_weights(self, vectors: Tensor) -> Tensor:
        """The posterior over the proposal, which counts under every labelling, since a chain may switch."""
        logs = self.problem.objectives(vectors) - self.proposed(vectors)[1].logsumexp(0)
        return logs.nan_to_num(math.nan, math.nan, math.nan)

    def offers(self, count: int) -> Offers:
        sizes = [len(x) for x in torch.arange(count).split(TRIES_AT_ONCE // self.tries)]
        return Offers(*map(torch.cat, zip(*map(self._offers, sizes), strict=True)))

    def _offers(self, count: int) -> Offers:
        vectors = self.coordinates.vector(self.origin + self.proposal.draw(count * self.tries) @ self.axes.T)
        logs = self.log_weights(vectors).nan_to_num(-math.inf).view(count, -1)
        chosen = torch.arange(count), (logs + gumbel(logs)).argmax(1)
        # Accept with probability total / (total - chosen + own), and solve that for the chain's own weight.
        total = logs.logsumexp(1)
        bars = total + (1 / torch.rand_like(total) - 1 + (logs[chosen] - total).exp()).log()
        return Offers(vectors.unflatten(0, (count, -1))[chosen], logs[chosen], bars)
