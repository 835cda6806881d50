"""The local level: a random walk seen through noise.

    level_1 ~ Normal(initial_mean, initial_variance)
    level_t | level_{t-1} ~ Normal(level_{t-1}, level_variance)        x_t ~ Normal(level_t, noise_variance)

Durbin and Koopman (2001), chapter 2.
"""

import math
import numbers
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ..distributions import GaussianChain
from ..errors import DataError, ModelError
from .base import sample_variances, tensor
from .support.factors import NOISE_SHARE
from .support.series import TimeSeries, observe

DIFFUSE = 10
"""The first level's variance, in variances of the whole series."""


@dataclass(frozen=True, repr=False)
class LocalLevel(TimeSeries):
    """One series of numbers, or a list of them. By default the level starts vaguely, at the first value.

    >>> LocalLevel(initial_mean=1000, initial_variance=1e6)
    LocalLevel(initial_mean=1000, initial_variance=1000000.0)
    """

    name = "local-level"

    initial_mean: float | None = None
    initial_variance: float | None = None
    _: KW_ONLY
    prior_df: float = 1.0
    prior_scale: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, least in {"initial_mean": -math.inf, "initial_variance": 0}.items():
            value = getattr(self, name)
            if value is not None and not (
                isinstance(value, numbers.Real) and least < float(value) < math.inf
            ):
                wanted = "finite" if least else "finite, positive"
                raise ModelError(f"{name} is {value!r}, but it must be a {wanted} number.")

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        x, _, weights, names = self.steps_of(data[0], sample_weight)
        is_seen = ~x[..., 0].isnan().numpy() & (weights > 0)[:, None]
        series = is_seen.nonzero()[0]
        values, weights = x[..., 0].numpy()[is_seen], weights[series]
        is_first = np.diff(series, prepend=-1) > 0
        changes = np.diff(values)[~is_first[1:]]
        if not changes.any():
            raise DataError("No series ever changes its value, so there is no variance to estimate.")
        return {
            "names": names,
            "initial_mean": np.average(values[is_first], weights=weights[is_first]),
            "initial_variance": DIFFUSE * np.cov(values, aweights=weights, ddof=0),
            "prior_scale": self.prior_df * NOISE_SHARE * np.average(changes**2, weights=weights[~is_first]),
        }

    def by_step(self, x: Tensor, lengths: Tensor) -> Tensor:
        return super().by_step(x, lengths)[:, 0]

    def program(self, x: Tensor, lengths: Tensor) -> None:
        level_variance = sample_variances("level_variance", self.prior_df, self.prior_scale)
        noise_variance = sample_variances("noise_variance", self.prior_df, self.prior_scale)
        first = dist.Normal(tensor([self.initial_mean]), tensor(self.initial_variance).sqrt()).to_event(1)
        step = dist.Normal(x.new_zeros(1), level_variance.sqrt()).to_event(1)
        with pyro.plate("series", len(x)):
            level = pyro.sample("level", GaussianChain(first, torch.eye(1, dtype=x.dtype), step, x.shape[1]))
            observe(dist.Normal(level, noise_variance.sqrt()), x, lengths)
