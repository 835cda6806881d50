"""The prior that the models with loadings share, on the scale of each column.

mean ~ Normal(prior_mean, 100 prior_variance)        loadings[j] ~ Normal(0, prior_variance[j])
noise variance ~ InverseGamma(prior_df / 2, prior_scale / 2)
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from ...errors import DataError, Message, ModelError
from ..base import Model, sample_each, sample_variances, tensor
from .components import TooLargeError
from .measurements import refuse_categories
from .spread import spread
from .tables import by_name, column_names, matrix

NOISE_SHARE = 0.01
"""The share of a column's variance on which the prior of its noise is centred."""


def factor_names(k: int) -> tuple[str, ...]:
    """What tables and plots call the factors."""
    return tuple(f"factor {j}" for j in range(k))


@dataclass(frozen=True, repr=False)
class LinearFactors(Model):
    """Columns that are regressions on a few normal latents."""

    _: KW_ONLY
    prior_mean: Any = None
    prior_variance: Any = None
    prior_df: float = 1.0
    prior_scale: Any = None
    n_columns: int | None = None

    @property
    def is_spherical(self) -> bool:
        """Whether all the columns have one noise variance."""
        return False

    def learn_columns(self, x: Tensor, components: int, weights: Any, names: Any) -> dict[str, Any]:
        """The default prior for these rows, once the settings are checked against them."""
        d = x.shape[1]
        for name in "prior_mean", "prior_variance", "prior_scale":
            shapes = [()] if self.is_spherical and name == "prior_scale" else [(), (d,)]
            if (shape := np.shape(getattr(self, name))) not in shapes:
                raise ModelError(f"{name} has shape {shape}. Give it one of: {shapes}.")
        found = spread(x, components, weights, names)
        noise = NOISE_SHARE * (found.within.mean() if self.is_spherical else found.within)
        return {
            "prior_mean": found.mean,
            "prior_variance": found.variance,
            "prior_scale": self.prior_df * noise,
            "n_columns": d,
        }

    def learn_rows(self, data: Any, factors: int, components: int, weights: Any) -> dict[str, Any]:
        """`learn_columns`, from a table of independent rows."""
        x, table = self.encode(data)[0], by_name(data, self.names)
        refuse_categories(table)
        if x.shape[1] == 1:
            raise DataError("Factors explain how columns vary together, but there is only one. Pass more.")
        if factors >= x.shape[1]:
            raise TooLargeError(
                Message(
                    "{factors} factors are too many for {d} columns: they would leave no noise. Use fewer "
                    "factors, or more columns.",
                    factors=factors,
                    d=x.shape[1],
                )
            )
        return self.learn_columns(x, components, weights, column_names(table))

    def encode(self, *data: Any) -> tuple[Tensor, ...]:
        return (matrix(data[0], self.names, self.n_columns),)

    def blank(self, n: int, *covariates: Any) -> tuple[Tensor, ...]:
        return (torch.zeros(n, self.n_columns or 1, dtype=torch.float64),)

    def sample_means(self, name: str, *shape: int) -> Tensor:
        """[..., column]."""
        prior = dist.Normal(tensor(self.prior_mean), 10 * tensor(self.prior_variance).sqrt())
        return sample_each(name, prior, *shape)

    def sample_loadings(self, *shape: int) -> Tensor:
        """[..., column, factor]."""
        scales = tensor(self.prior_variance).sqrt()[..., None]
        return sample_each("loadings", dist.Normal(tensor(0), scales), *shape)

    def sample_noise(self, d: int) -> Tensor:
        """Each column's noise variance, or the one that they share."""
        if self.is_spherical:
            return sample_variances("noise_variance", self.prior_df, self.prior_scale)
        return sample_variances("noise_variances", self.prior_df, self.prior_scale, d)

    @property
    def column_axis(self) -> dict[str, Any]:
        return {"column": self.names or tuple(range(self.n_columns or 0))}
