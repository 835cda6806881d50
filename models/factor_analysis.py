"""Factor analysis and probabilistic PCA.

    factors ~ Normal(0, I)        x | factors ~ Normal(mean + loadings @ factors, diag(noise_variances))

Rubin and Thayer (1982); with one noise variance for all columns, Tipping and Bishop (1999).
"""

from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
from torch import Tensor

from ..errors import ModelError
from .support.factors import LinearFactors, factor_names


@dataclass(frozen=True, repr=False)
class FactorAnalysis(LinearFactors):
    """Columns that vary together through k factors. With `noise="spherical"` it is probabilistic PCA.

    >>> FactorAnalysis(2, noise="spherical")
    FactorAnalysis(k=2, noise='spherical')
    """

    name = "factor-analysis"

    k: int
    noise: str = "diag"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.noise not in ("diag", "spherical"):
            raise ModelError(f"There is no noise type '{self.noise}'. Choose diag or spherical.")

    @property
    def is_spherical(self) -> bool:
        return self.noise == "spherical"

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        return self.learn_rows(data[0], self.k, 1, sample_weight)

    def axes(self) -> dict[str, dict[str, Any]]:
        columns = self.column_axis
        loadings = columns | {"factor": factor_names(self.k)}
        return {"mean": columns, "loadings": loadings, "noise_variances": columns}

    def program(self, x: Tensor) -> None:
        d = x.shape[1]
        mean, loadings = self.sample_means("mean", d), self.sample_loadings(d, self.k)
        noise = self.sample_noise(d)
        with pyro.plate("rows", len(x)):
            factors = pyro.sample("factors", dist.Normal(x.new_zeros(self.k), 1.0).to_event(1))
            pyro.sample("x", dist.Normal(mean + factors @ loadings.T, noise.sqrt()).to_event(1), obs=x)
