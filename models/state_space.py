"""The linear-Gaussian state-space model, or dynamic factor model.

    state_1 ~ Normal(0, initial_variance I)        state_t | state_{t-1} ~ Normal(transition @ state_{t-1}, I)
    x_t | state_t ~ Normal(mean + loadings @ state_t, diag(noise_variances))

The state's noise sets its unit. Shumway and Stoffer (1982); Roweis and Ghahramani (1999).
"""

import math
import numbers
from dataclasses import KW_ONLY, dataclass
from typing import Any

import pyro
import pyro.distributions as dist
from torch import Tensor

from ..distributions import GaussianChain
from ..errors import ModelError
from .base import check_count, sample_each, tensor
from .support.factors import LinearFactors
from .support.series import TimeSeries, end_to_end, observe

MOST_STATES = 20


@dataclass(frozen=True, repr=False)
class StateSpace(TimeSeries, LinearFactors):
    """One series [step, column], or a list of them, driven by k hidden states that move linearly.

    >>> StateSpace(2)
    StateSpace(k=2)
    """

    name = "state-space"

    k: int
    _: KW_ONLY
    initial_variance: float = 10.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("k", self.k, MOST_STATES)
        if not (isinstance(value := self.initial_variance, numbers.Real) and 0 < value < math.inf):
            raise ModelError(f"initial_variance is {value!r}, but it must be a finite, positive number.")

    @property
    def width(self) -> int | None:
        return self.n_columns

    def learn(self, *data: Any, sample_weight: Any) -> dict[str, Any]:
        x, lengths, weights, names = self.steps_of(data[0], sample_weight)
        steps = end_to_end(x, lengths)
        return {"names": names} | self.learn_columns(steps, 1, weights.repeat(lengths.numpy()), names)

    def axes(self) -> dict[str, dict[str, Any]]:
        columns, states = self.column_axis, tuple(f"state {j}" for j in range(self.k))
        return {
            "transition": {"next_state": states, "state": states},
            "mean": columns,
            "loadings": columns | {"state": states},
            "noise_variances": columns,
        }

    def program(self, x: Tensor, lengths: Tensor) -> None:
        k, (_, steps, d) = self.k, x.shape
        transition = sample_each("transition", dist.Normal(tensor(0), 1.0), k, k)
        mean, loadings = self.sample_means("mean", d), self.sample_loadings(d, k)
        noise = self.sample_noise(d)
        first = dist.Normal(x.new_zeros(k), math.sqrt(self.initial_variance)).to_event(1)
        step = dist.Normal(x.new_zeros(k), 1.0).to_event(1)
        with pyro.plate("series", len(x)):
            state = pyro.sample("state", GaussianChain(first, transition, step, steps))
            observe(dist.Normal(mean + state @ loadings.T, noise.sqrt()), x, lengths)
