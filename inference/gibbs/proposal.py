"""A mixture of Student's t that resembles the posterior, from which a chain can jump anywhere at once."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Chi2

from ..core.tensors import FLOAT, whitener
from ..families.student import log_density_at

CORRELATED = 1.5
"""About so many of a chain's draws are worth one independent draw."""
MOST_COMPONENTS = 5
DRAWS_PER_COORDINATE = 20
"""So many draws for each coordinate pay for one more component."""
EM_STEPS = 12
WIDE_SHARE, WIDE = 0.1, 3.0
"""One component has so many times the posterior's covariance, so that no tail is out of reach."""


class Proposal(NamedTuple):
    """Over coordinates of about unit spread."""

    weights: Tensor
    means: Tensor
    scales: Tensor

    @classmethod
    def standard(cls, size: int) -> "Proposal":
        return cls(*(x.to(FLOAT) for x in (torch.ones(1), torch.zeros(1, size), torch.eye(size)[None])))

    @classmethod
    def fitted(cls, v: Tensor) -> "Proposal":
        """By a few steps of EM on draws [draw, coordinate]."""
        count, size = v.shape
        eye, centre = torch.eye(size, dtype=FLOAT), v.mean(0, keepdim=True)
        # Of the way from the identity, only the share that is more than noise (Ledoit and Wolf, 2004).
        change, noise = (v - centre).T @ (v - centre) / count - eye, CORRELATED * size**2 / count
        spread = eye + change * (1 - noise / change.square().sum()).clamp(0, 0.98)
        k = max(1, min(MOST_COMPONENTS, count // (DRAWS_PER_COORDINATE * size)))
        means = v[torch.randperm(count)[:k]] if k > 1 else centre
        found = cls(torch.full((k,), 1 / k, dtype=FLOAT), means, spread.expand(k, -1, -1))
        for _ in range(EM_STEPS if k > 1 else 0):
            responsibilities = found.log_joint(v).softmax(0)
            counts = responsibilities.sum(1, keepdim=True) + 1e-9
            means = responsibilities @ v / counts
            residuals = v - means[:, None]
            scatter = (responsibilities[..., None] * residuals).mT @ residuals
            found = cls(counts[:, 0] / count, means, (scatter + size * spread) / (counts[..., None] + size))
        wide = torch.full((1,), WIDE_SHARE, dtype=FLOAT), centre, WIDE ** min(1, 5 / size) * spread[None]
        return cls(
            *map(torch.cat, zip(found._replace(weights=found.weights * (1 - WIDE_SHARE)), wide, strict=True))
        )

    @property
    def df(self) -> Tensor:
        """In many dimensions, heavier tails would put most tries at the wrong distance."""
        return torch.tensor(4 + self.means.shape[1] / 2, dtype=FLOAT)

    def log_joint(self, v: Tensor) -> Tensor:
        """[component, draw]."""
        whiten, log_det = whitener(self.scales)
        distance = ((v - self.means[:, None]) @ whiten.mT).square().sum(2)
        return self.weights.log()[:, None] + log_density_at(self.df, v.shape[1], log_det[:, None], distance)

    def draw(self, count: int) -> Tensor:
        components = torch.multinomial(self.weights, count, replacement=True)
        noise = (
            torch.randn(count, self.means.shape[1], dtype=FLOAT)
            * (self.df / Chi2(self.df).sample((count, 1))).sqrt()
        )
        each = self.means[:, None] + noise @ torch.linalg.cholesky(self.scales).mT
        return each[components, torch.arange(count)]
