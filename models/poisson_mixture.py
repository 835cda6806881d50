"""A mixture of Poisson distributions.

    z ~ Categorical(weights)        count | z ~ Poisson(rates[z])

Hasselblad (1969), Estimation of finite mixtures of distributions from the exponential family.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import pyro
import pyro.distributions as dist
from torch import Tensor

from .base import ENUMERATE, Model, rate_prior, sample_gamma, sample_weights


@dataclass(frozen=True, repr=False)
class PoissonMixture(Model):
    """Counts from k groups. Each rate has a Gamma(prior_shape, prior_rate) prior.

    >>> PoissonMixture(2)
    PoissonMixture(k=2)
    """

    name = "poisson"
    inputs = ("counts",)

    k: int
    _: KW_ONLY
    concentration: float = 1.1
    prior_shape: float = 1.1
    prior_rate: float | None = None

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        return rate_prior(self.encode(*data)[0][:, None], sample_weight)

    def program(self, counts: Tensor) -> None:
        weights = sample_weights(self.k, self.concentration)
        rates = sample_gamma("rates", self.prior_shape, self.prior_rate, self.k)
        with pyro.plate("rows", len(counts)):
            z = pyro.sample("z", dist.Categorical(weights), infer=ENUMERATE)
            pyro.sample("counts", dist.Poisson(rates[z]), obs=counts)
