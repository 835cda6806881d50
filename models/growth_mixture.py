"""The growth mixture: a linear mixed model whose groups fall into classes with their own coefficients.

    z[g] ~ Categorical(weights)        effects[g] ~ Normal(0, random_covariance)
    y ~ Normal(x · coefficients[z[group]] + r · effects[group], variance)

Verbeke and Lesaffre (1996); Muthén and Shedden (1999).
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import pyro
import pyro.distributions as dist
from torch import Tensor

from .base import ENUMERATE, sample_each, sample_weights
from .support.random_effects import RandomEffects


@dataclass(frozen=True, repr=False)
class GrowthMixture(RandomEffects):
    """Groups that each follow one of k trajectories, with random effects about it.

    >>> GrowthMixture(2, "reaction ~ days", "subject")
    GrowthMixture(k=2, formula='reaction ~ days', group='subject')
    """

    name = "growth-mixture"
    family = "normal"

    k: int
    formula: str
    group: str
    random: str = "~ 1"
    _: KW_ONLY
    concentration: float = 1.1

    def derived(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"sigmas": values["variance"].sqrt()[..., None].repeat_interleave(self.k, -1)}

    def axes(self) -> dict[str, dict[str, Any]]:
        return super().axes() | {"coefficients": {"component": None, "term": self.design().terms}}

    def program(self, x: Tensor, y: Tensor, offset: Tensor, _: Tensor, r: Tensor, group: Tensor) -> None:
        weights = sample_weights(self.k, self.concentration)
        prior = self.design().prior(self.prior_mean, self.prior_spread)
        coefficients = sample_each("coefficients", prior, self.k)
        law, variance = self.sample_effects_law(), self.sample_variance()
        with pyro.plate("groups", int(group.max()) + 1):
            z = pyro.sample("z", dist.Categorical(weights), infer=ENUMERATE)
            effects = pyro.sample("effects", law)
        with pyro.plate("rows", len(y)):
            own = coefficients[z.expand(*z.shape[:-1], len(effects))[..., group]]
            mean = offset + (x * own).sum(-1) + (r * effects[group]).sum(-1)
            pyro.sample("y", dist.Normal(mean, variance.sqrt()), obs=y)
