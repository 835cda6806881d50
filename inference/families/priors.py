"""Conjugate priors, as pseudo-statistics that add to the data's.

A tally holds two numbers for each parameter cell, laid out like `Point.natural`:

    simplex       count, unused
    probability   successes, failures
    rate          events, exposure
    covariance    scatter, count

A normal prior on a mean is not here: it is a Gaussian factor like any other.
"""

from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from ...distributions import InverseWishart
from ..space import Point, Site, Space
from ..tensors import whitener


def pseudo_statistics(prior: Any, site: Site) -> tuple[Any, Any] | None:
    """What a prior adds to a site's tally, in the site's own coordinates; None unless it is conjugate."""
    kind, link = site.link.kind, site.link.name
    if isinstance(prior, dist.Exponential):
        prior = dist.Gamma(torch.ones_like(prior.rate), prior.rate)
    match prior, kind, link:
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


def log_kernel(space: Space, tally: Tensor, point: Point) -> Tensor:
    """The log density that a tally stands for, up to a constant."""
    size, plain = space.size, ~space.is_a["covariance"]
    total = (tally[..., :-1] * point.natural[:, :-1]).where(plain.repeat(2), 0).sum(-1)
    for site in space.having("covariance"):
        whiten, log_det = whitener(site.matrices(point.value))
        if point.doubt is not None:
            log_det = log_det + site.matrices(point.doubt.log_det_gap)[..., 0, 0]
        trace = ((whiten @ site.matrices(tally)) * whiten).sum((-2, -1))
        total = total - (site.matrices(tally[..., size:])[..., 0, 0] * log_det + trace).sum(-1) / 2
    return total


@dataclass
class Conjugate:
    """All the conjugate priors of a program together."""

    tally: Tensor
    constant: float = 0.0

    def log_density(self, space: Space, point: Point) -> Tensor:
        """[batch], with its normalising constant."""
        return log_kernel(space, self.tally, point) + self.constant
