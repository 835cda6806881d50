"""The linear and the generalised linear mixed model, by maximum likelihood (not REML).

    effects[g] ~ Normal(0, random_covariance)        link(E y) = x · coefficients + z · effects[group]

Laird and Ware (1982), Random-effects models for longitudinal data.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import pyro
from torch import Tensor

from .support.random_effects import RandomEffects
from .support.responses import in_family


@dataclass(frozen=True, repr=False)
class MixedModel(RandomEffects):
    """A regression in which each group has its own intercept, or slopes too.

    >>> MixedModel("reaction ~ days", "subject", random="~ days")
    MixedModel(formula='reaction ~ days', group='subject', random='~ days')
    """

    name = "mixed"
    families = ("normal", "poisson", "binomial")

    formula: str
    group: str
    random: str = "~ 1"
    family: str = "normal"
    _: KW_ONLY
    trials: str | int | None = None
    """For the binomial family: a column, or a number. By default 1."""

    def derived(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"sigma": values["variance"].sqrt()} if self.family == "normal" else {}

    def axes(self) -> dict[str, dict[str, Any]]:
        return super().axes() | {"coefficients": {"term": self.design().terms}}

    def program(self, x: Tensor, y: Tensor, offset: Tensor, trials: Tensor, z: Tensor, group: Tensor) -> None:
        coefficients = pyro.sample("coefficients", self.design().prior(self.prior_mean, self.prior_spread))
        law = self.sample_effects_law()
        variance = self.sample_variance() if self.family == "normal" else None
        with pyro.plate("groups", int(group.max()) + 1):
            effects = pyro.sample("effects", law)
        with pyro.plate("rows", len(y)):
            linear = offset + x @ coefficients + (z * effects[group]).sum(-1)
            pyro.sample("y", in_family(self.family, linear, trials, variance), obs=y)
