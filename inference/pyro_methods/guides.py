"""Pyro's normal autoguides, and the bound under which one covers a posterior that is not normal."""

import math
from functools import partial
from typing import Any

from pyro.infer import RenyiELBO
from pyro.infer.autoguide import AutoDiagonalNormal, AutoLowRankMultivariateNormal, AutoMultivariateNormal

from .wrapped import DENSITY, SITE

MOST_FULL_RANK = 16
ALPHA = 0.2


class LowRankNormal(AutoLowRankMultivariateNormal):
    """It sets out round, since the curvature has whitened the posterior already."""

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        self.scale = self.scale.detach() * 2**0.5
        self.cov_factor.data /= self.latent_dim**0.5


GUIDES: dict[str, Any] = {
    "mean-field": AutoDiagonalNormal,
    "full-rank": AutoMultivariateNormal,
    "low-rank": partial(LowRankNormal, rank=5),
}


def default_guide(size: int) -> str:
    """For so many parameters. Either way they begin with the correlations of the curvature."""
    return "full-rank" if size <= MOST_FULL_RANK else "low-rank"


class CoveringBound(RenyiELBO):
    """Rényi's bound of order `ALPHA` (Li and Turner, 2016), for vectorised particles.

    The ELBO is that of order 1. It draws a guide into the core of a skewed posterior, so that its intervals
    are too narrow. The plain gradient of a lower order is mostly noise, so this takes the doubly
    reparameterised one (Daudel, Benton, Shi and Doucet, 2023), which is 0 where the guide is exact.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(ALPHA, **options)

    def loss_and_grads(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> float:
        ((of_model, of_guide),) = self._get_traces(model, guide, args, kwargs)
        v = of_model.nodes[SITE]["value"]
        (drawn,) = (site for site in of_guide.nodes.values() if site.get("infer", {}).get("is_auxiliary"))
        log_ratios = (of_model.nodes[DENSITY]["log_prob"] - drawn["fn"].log_prob(v)).reshape(-1)
        tempered = (1 - ALPHA) * log_ratios.detach()
        weights = tempered.softmax(0)
        shares = (ALPHA + (1 - ALPHA) * weights).view(*v.shape[:-1], 1)
        v.register_hook(lambda gradient: shares * gradient)
        # The second term cancels what reaches the guide's parameters other than by way of the particles.
        (-weights @ (log_ratios + drawn["fn"].log_prob(v.detach()).reshape(-1))).backward()
        return -(float(tempered.logsumexp(0)) - math.log(len(weights))) / (1 - ALPHA)
