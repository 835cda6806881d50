"""The Gaussian mixture.

    z ~ Categorical(weights)        x | z ~ Normal(means[z], covariances[z])

Li Hang, Statistical Learning Methods, section 9.3; Dempster, Laird and Rubin (1977).
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import pyro
import pyro.distributions as dist
from torch import Tensor

from .base import ENUMERATE, sample_weights
from .support.components import GaussianComponents, normal


@dataclass(frozen=True, repr=False)
class GaussianMixture(GaussianComponents):
    """Rows from k normal components, with one of six covariance types or mclust's 14.

    >>> GaussianMixture(3, covariance="tied")
    GaussianMixture(k=3, covariance='tied')
    """

    name = "gaussian"

    k: int
    covariance: str = "full"
    _: KW_ONLY
    concentration: float = 1.1

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        return self.learn_rows(data[0], self.k, sample_weight)

    def program(self, x: Tensor) -> None:
        weights = sample_weights(self.k, self.concentration)
        means, covariances = self.sample_components(self.k, x.shape[1])
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(weights), infer=ENUMERATE)
            pyro.sample("x", normal(means[z], covariances[z]), obs=x)
