"""Distributions that draw what a model's density leaves implicit."""

from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor


class OrElse(dist.MaskedDistribution):
    """As `first.mask(mask)`, but where the mask is off it draws from `other`, which is scored apart."""

    def __init__(self, first: Any, mask: Tensor, other: Any) -> None:
        super().__init__(first, mask)
        self.other = other

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "OrElse":
        return OrElse(self.base_dist.expand(batch_shape), self._mask, self.other)

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean.where(self._mask[..., None], self.other.mean)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        first, other = (x.expand(self.batch_shape).sample(sample_shape) for x in (self.base_dist, self.other))
        return first.where(self._mask[..., None], other)


class SwitchingAutoregression(dist.TorchDistribution):
    """For drawing only. Step t is `shocks[state] + past @ ar[state]`, and the first past is `before`.

    `states` is a chain that emits its own state.
    """

    arg_constraints: dict[str, Any] = {}

    def __init__(self, states: Any, shocks: Any, ar: Tensor, before: Tensor) -> None:
        self.states, self.shocks, self.ar, self.before = states, shocks, ar, before
        super().__init__(torch.Size(), states.event_shape + shocks.event_shape, validate_args=False)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        path, past = self.states.sample(), self.before
        x = self.shocks.sample(path.shape)[torch.arange(len(path)), path]
        for step, state in zip(x, path.tolist(), strict=True):
            step += past @ self.ar[state]
            past = torch.cat([step, past])[: len(past)]
        return x
