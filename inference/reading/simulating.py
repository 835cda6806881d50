"""Draw new observations from a program, and run it on them."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ...errors import ModelError
from ..core import count_rows
from ..core.tensors import broadcast
from .adapting import Adapted
from .tracing import Program, Substitute, isolated


class _Forward(Substitute):
    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__(values)
        self.drawn: dict[str, Tensor] = {}
        self.factors: dict[str, Tensor] = {}

    def _pyro_sample(self, msg: Any) -> None:
        is_given = msg["name"] in self.values or msg["infer"].get("_deterministic")
        if not msg["is_observed"] or site_is_subsample(msg) or is_given:
            msg["value"] = self.values.get(msg["name"], msg["value"])
            return
        distribution, given = msg["fn"], torch.as_tensor(msg["value"])
        if not given.numel():
            self.factors[msg["name"]] = distribution.log_prob(given).sum()
            return
        if isinstance(distribution, dist.DiscreteHMM) and distribution.duration is None:
            steps = given.shape[-len(distribution.event_shape)]
            pieces = (
                distribution.initial_logits,
                distribution.transition_logits,
                distribution.observation_dist,
            )
            distribution = dist.DiscreteHMM(*pieces, duration=steps).expand(distribution.batch_shape)
        shape = broadcast(distribution.batch_shape, given.shape[: given.dim() - distribution.event_dim])
        msg["value"] = self.drawn[msg["name"]] = distribution.expand(shape).sample()


def simulate(
    program: Program, args: Sequence[Any], values: Mapping[str, Tensor], seed: int
) -> dict[str, Tensor]:
    """New values for the observed sites, drawn with fresh latents at these parameter values."""

    def forward(args: Sequence[Any], seed: int) -> _Forward:
        with isolated(seed), pyro.get_param_store().scope(), _Forward(values) as handler:
            Adapted(program)(*args)
        return handler

    found = forward(args, seed)
    if found.factors:  # a penalty on the parameters is the same for other rows, and changes no draw
        rows = count_rows(args)
        doubled = [torch.cat([x, x]) if isinstance(x, Tensor) and x.shape[:1] == (rows,) else x for x in args]
        try:
            other = forward(doubled, seed + 1).factors
        except (RuntimeError, ValueError, IndexError, AssertionError):
            other = forward(args, seed + 1).factors
        for name, total in found.factors.items():
            if not (name in other and total.isfinite() and total == other[name]):
                raise ModelError(
                    f"The pyro.factor '{name}' changes the law of the rows, so none can be drawn. "
                    "Write it into a distribution that has a sample method.",
                    site=name,
                )
    return found.drawn


class _Replace(Messenger):
    def __init__(self, observations: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.observations = observations

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.observations:
            old, new = msg["value"], self.observations[msg["name"]]
            msg["value"] = old.where(old.isnan(), new.to(old.dtype))


def observing(program: Program, observations: Mapping[str, Tensor]) -> Program:
    """The program with other observations at the same sites. What was missing stays missing."""

    def replaced(*args: Any) -> None:
        with _Replace(observations):
            program(*args)

    return replaced
