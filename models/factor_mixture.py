"""The mixture of factor analysers.

    z ~ Categorical(weights)        factors ~ Normal(0, I)
    x | z, factors ~ Normal(means[z] + loadings[z] @ factors, diag(noise_variances))

Ghahramani and Hinton (1996).
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import pyro
import pyro.distributions as dist
from torch import Tensor

from .base import ENUMERATE, check_count, sample_weights
from .support.factors import LinearFactors, factor_names
from .support.measurements import refuse_yes_no
from .support.tables import column_names

IF_YES_NO = "Leave it out. If it is a measurement, give prior_scale and a method that uses priors."


@dataclass(frozen=True, repr=False)
class FactorMixture(LinearFactors):
    """Rows from k components, each with its own mean and loadings. They share the noise variances.

    >>> FactorMixture(3, factors=2)
    FactorMixture(k=3, factors=2)
    """

    name = "factor-mixture"

    k: int
    factors: int = 1
    _: KW_ONLY
    concentration: float = 1.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("factors", self.factors)

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        found = self.learn_rows(data[0], self.factors, self.k, sample_weight)
        if self.k > 1 and self.prior_scale is None:
            names = self.names or column_names(data[0])
            refuse_yes_no(self.encode(*data)[0], sample_weight, names, IF_YES_NO)
        return found

    def axes(self) -> dict[str, dict[str, Any]]:
        each = {"component": None} | self.column_axis
        loadings = each | {"factor": factor_names(self.factors)}
        return {"means": each, "loadings": loadings, "noise_variances": self.column_axis}

    def program(self, x: Tensor) -> None:
        k, d = self.k, x.shape[1]
        weights = sample_weights(k, self.concentration)
        means, loadings = self.sample_means("means", k, d), self.sample_loadings(k, d, self.factors)
        noise = self.sample_noise(d)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(weights), infer=ENUMERATE)
            factors = pyro.sample("factors", dist.Normal(x.new_zeros(self.factors), 1.0).to_event(1))
            mean = means[z] + (loadings[z] @ factors[..., None])[..., 0]
            pyro.sample("x", dist.Normal(mean, noise.sqrt()).to_event(1), obs=x)
