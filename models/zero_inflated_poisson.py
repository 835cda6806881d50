"""The zero-inflated Poisson distribution.

    z ~ Bernoulli(zero_weight)        count = 0 if z = 1, else Poisson(rate)

Lambert (1992), Zero-inflated Poisson regression, with an application to defects in manufacturing.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from .base import ENUMERATE, Model, rate_prior, sample_probability, tensor


@dataclass(frozen=True, repr=False)
class ZeroInflatedPoisson(Model):
    """Counts with more zeros than a Poisson distribution has. Component 1 is the structural zeros.

    >>> ZeroInflatedPoisson()
    ZeroInflatedPoisson()
    """

    name = "zip"
    inputs = ("counts",)

    _: KW_ONLY
    concentration: float = 1.1
    prior_shape: float = 1.1
    prior_rate: float | None = None

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        return rate_prior(self.encode(*data)[0][:, None], sample_weight)

    def program(self, counts: Tensor) -> None:
        zero_weight = sample_probability("zero_weight", self.concentration)
        rate = pyro.sample("rate", dist.Gamma(tensor(self.prior_shape), tensor(self.prior_rate)))
        with pyro.plate("rows", len(counts)):
            z = pyro.sample("z", dist.Bernoulli(zero_weight), infer=ENUMERATE)
            # `where`, not a product with z, so that no gradient flows through the rate of 0.
            pyro.sample("counts", dist.Poisson(torch.where(z == 1, 0, rate)), obs=counts)
