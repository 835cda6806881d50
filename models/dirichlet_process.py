"""The Dirichlet-process mixture of Gaussians, by truncated stick-breaking.

    sticks[j] ~ Beta(1, concentration)        weights[j] = sticks[j] ∏_{i<j} (1 - sticks[i])

The last component takes what is left. Under `vb` and `svi` the components that the data do not
need fade out. Blei and Jordan (2006), Variational inference for Dirichlet process mixtures.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..errors import ModelError
from .base import ENUMERATE, sample_each, tensor
from .support.components import GaussianComponents, normal


@dataclass(frozen=True, repr=False)
class DirichletProcessMixture(GaussianComponents):
    """A Gaussian mixture that uses as many of its components as the data call for.

    >>> DirichletProcessMixture(10)
    DirichletProcessMixture(max_components=10)
    """

    name = "dirichlet-process"

    max_components: int
    covariance: str = "full"
    _: KW_ONLY
    concentration: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_components < 2:
            raise ModelError.of(
                "{option:max_components} must be at least 2. For one component, use "
                "{advice:GaussianMixture(1)}."
            )

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        # The cap says nothing of how many groups there are, so the prior's scale must not shrink with it.
        return self.learn_rows(data[0], min(3, self.max_components), sample_weight)

    def derived(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        sticks, one = values["sticks"], torch.ones_like(values["sticks"][..., :1])
        weights = torch.cat([sticks, one], -1) * torch.cat([one, 1 - sticks], -1).cumprod(-1)
        return {"weights": weights} | (super().derived(values) if "means" in values else {})

    def program(self, x: Tensor) -> None:
        sticks = sample_each(
            "sticks", dist.Beta(tensor(1.0), tensor(self.concentration)), self.max_components - 1
        )
        weights = self.derived({"sticks": sticks})["weights"]
        means, covariances = self.sample_components(self.max_components, x.shape[1])
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Categorical(weights), infer=ENUMERATE)
            pyro.sample("x", normal(means[z], covariances[z]), obs=x)
