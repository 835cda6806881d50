"""The Gaussian mixture.

    z ~ Categorical(weights)        x | z ~ Normal(means[z], covariances[z])

With `noise`, component k is uniform on the box that holds the data (Banfield and Raftery, 1993).
Li Hang, Statistical Learning Methods, section 9.3; Dempster, Laird and Rubin (1977).
"""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..errors import DataError, ModelError
from .base import ENUMERATE, tensor
from .support.components import GaussianComponents, normal
from .support.draws import OrElse
from .support.membership import Membership
from .support.spread import row_weights


@dataclass(frozen=True, repr=False)
class GaussianMixture(Membership, GaussianComponents):
    """Rows from k normal components, with one of six covariance types or mclust's 14.

    >>> GaussianMixture(3, covariance="tied")
    GaussianMixture(k=3, covariance='tied')
    """

    name = "gaussian"

    k: int
    covariance: str = "full"
    _: KW_ONLY
    noise: bool = False
    concentration: float = 1.1
    bounds: Any = None
    """The low and the high corner of the noise's box."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.noise, bool):
            raise ModelError(f"noise is {self.noise!r}, but it must be true or false.")
        if self.noise and np.ndim(self.concentration):
            raise ModelError("With noise, concentration must be one number.")

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        found = self.learn_rows(data[0], self.k, sample_weight)
        if not self.noise:
            return found
        # The noise widens the rough groups that scale the prior, unless it has groups of its own.
        found = replace(self, prior_mean=None).learn_rows(data[0], 2 * self.k + 1, sample_weight)
        x = self.encode(*data)[0].numpy()
        counts = (row_weights(sample_weight, len(x)) > 0)[:, None] & ~np.isnan(x)
        own = [x.min(0, where=counts, initial=np.inf), x.max(0, where=counts, initial=-np.inf)]
        bounds = np.array(own if self.bounds is None else self.bounds, float)
        if bounds.shape != (2, x.shape[1]) or not (bounds[0] < bounds[1]).all():
            raise DataError(
                "The noise needs a range in each column. Drop constant ones, or give bounds=[lows, highs]."
            )
        return found | {"bounds": bounds}

    def encode(self, *data: Any) -> tuple[Tensor, ...]:
        (x,) = super().encode(*data)
        return x, *self.covariates_of(data[0], x)

    def blank(self, n: int, *covariates: Any) -> tuple[Tensor, ...]:
        return *super().blank(n), *self.blank_covariates(n, covariates)

    def axes(self) -> dict[str, dict[str, Any]]:
        return super().axes() | self.membership_axes(self.k + self.noise)

    def program(self, x: Tensor, w: Tensor | None = None) -> None:
        classes = self.sample_membership(self.k + self.noise, self.concentration, w)
        means, covariances = self.sample_components(self.k, x.shape[1])
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", classes, infer=ENUMERATE)
            if not self.noise:
                pyro.sample("x", normal(means[z], covariances[z]), obs=x)
                return
            own, (low, high) = z.clamp(max=self.k - 1), tensor(self.bounds)
            noise = dist.Uniform(low, high).to_event(1)
            pyro.sample("x", OrElse(normal(means[own], covariances[own]), z < self.k, noise), obs=x)
            # As in mclust, the noise has the same density at a new row outside its box.
            pyro.sample("noise", noise.mask(z == self.k), obs=((low + high) / 2).where(~x.isnan(), torch.nan))
