"""A mixture of Student's t distributions, whose heavy tails keep outliers from moving the components.

    z ~ Categorical(weights)        x | z ~ t(degrees_of_freedom[z], means[z], covariances[z])

`covariances` are the scale matrices. Peel and McLachlan (2000), Robust mixture modelling using the
t distribution. The Gamma(2, 0.1) prior on the degrees of freedom follows Juárez and Steel (2010).
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from .base import ENUMERATE, sample_gamma, sample_weights
from .support.components import GaussianComponents


@dataclass(frozen=True, repr=False)
class StudentMixture(GaussianComponents):
    """Rows from k heavy-tailed components.

    >>> StudentMixture(2)
    StudentMixture(k=2)
    """

    name = "student"

    k: int
    covariance: str = "full"
    _: KW_ONLY
    concentration: float = 1.1
    prior_shape: float = 2.0
    prior_rate: float = 0.1

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        return self.learn_rows(data[0], self.k, sample_weight)

    def program(self, x: Tensor) -> None:
        weights = sample_weights(self.k, self.concentration)
        means, covariances = self.sample_components(self.k, x.shape[1])
        df = sample_gamma("degrees_of_freedom", self.prior_shape, self.prior_rate, self.k)
        scales = torch.linalg.cholesky(covariances) if self.is_full else torch.diag_embed(covariances.sqrt())
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(weights), infer=ENUMERATE)
            pyro.sample("x", dist.MultivariateStudentT(df[z], means[z], scales[z]), obs=x)
