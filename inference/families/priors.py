"""Conjugate priors, as pseudo-statistics that add to the data's. So MAP-EM needs no updates of its own.

A normal prior on a mean is not here: it is a Gaussian factor like any other.
"""

from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from ...distributions import InverseWishart
from ..arguments.lookup import Lookup
from ..core import Factor, Point, Site, Space
from ..core.tensors import FLOAT, whitener


def pseudo_statistics(prior: Any, site: Site) -> tuple[Any, Any] | None:
    """What a prior adds to the two sums of `Expected.sums`; None unless it is conjugate."""
    if isinstance(prior, dist.Exponential):
        prior = dist.Gamma(torch.ones_like(prior.rate), prior.rate)
    match prior, site.link.kind, site.link.name:
        case dist.Dirichlet(), "simplex", "identity":
            return prior.concentration - 1, 0.0
        case dist.Beta(), "probability", "identity":
            return prior.concentration1 - 1, prior.concentration0 - 1
        case dist.Uniform(), "probability", "identity":
            return 0.0, 0.0
        case dist.Gamma(), "rate", "identity":
            return prior.concentration - 1, prior.rate
        case dist.InverseGamma(), "rate", "inverse":
            return prior.concentration + 1, prior.rate
        case dist.InverseGamma(), "covariance", "identity":
            return 2 * prior.rate, 2 * prior.concentration + 2
        case dist.Gamma(), "covariance", "inverse":
            return 2 * prior.rate, 2 * prior.concentration - 2
        case InverseWishart(), "covariance", "identity":
            return prior.scale, prior.df[..., None, None] + site.side + 1
        case torch.distributions.Wishart(), "covariance", "inverse":
            return prior.precision_matrix, prior.df[..., None, None] - site.side - 1
    return None


@dataclass
class ConjugatePriors(Factor):
    """All of them as one factor: counts · log θ - exposure · rate - (count log |Σ| + tr S Σ⁻¹) / 2."""

    sums: Tensor  # [2, cell + 1]
    counted: Lookup  # each probability, complement and rate that has a count
    counts: Tensor
    exposures: Tensor  # [cell], 0 but for a rate
    matrices: list[Site]

    @classmethod
    def of(cls, space: Space, sums: Tensor, constant: float = 0.0) -> "ConjugatePriors":
        is_counted = torch.stack([space.is_probability | space.is_a["rate"], space.is_a["probability"]])
        second, cells = (is_counted & (sums[:, :-1] != 0)).nonzero().T
        counted = Lookup(cells, 1 - 2 * second.to(FLOAT), second.to(FLOAT))
        matrices = [site for site in space.having("covariance") if site.view(sums).any()]
        nothing, exposures = sums.new_zeros(1, 1, 1, 1), sums[1, :-1] * space.is_a["rate"]
        factor = Factor("conjugate priors", nothing, None, 1, False, {}, sums.new_full((1, 1), constant))
        own: Any = {"sums": sums, "counts": sums[second, cells], "exposures": exposures}
        return cls(**vars(factor), **own, counted=counted, matrices=matrices)

    def log_density(self, point: Point) -> Tensor:
        total = self.counted.log(point) @ self.counts - point.value @ self.exposures
        for site in self.matrices:
            scatter, count = site.matrices(self.sums)
            whiten, log_det = whitener(site.matrices(point.value))
            if point.uncertainty is not None:
                log_det = log_det + site.matrices(point.uncertainty.log_gap[:, 0])[..., 0, 0]
            trace = ((whiten @ scatter) * whiten).sum((-2, -1))
            total = total - (count[:, 0, 0] * log_det + trace).sum(1) / 2
        return total[:, None, None] + self.log_base

    def statistics(self, point: Point, weights: Tensor) -> Tensor:
        return weights  # of its one row; the statistics proper are `sums`

    def expected_log_density(self, point: Point, statistics: Tensor) -> Tensor:
        return self.log_density(point)[:, 0, 0]

    def credit(self, argument: str, statistics: Tensor, parameters: Tensor, sums: Tensor) -> None:
        sums += self.sums
