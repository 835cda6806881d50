"""How a Pyro distribution is read into a factor."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import Factor
from ..core.tensors import unbroadcast

Arguments = dict[str, Tensor]

EVENT_DIMS = {"probs": 1, "rate": 0, "df": 0, "mean": 1, "value": 1, "covariance": 2}
"""How many trailing axes of each kind of argument belong to one observation."""


class Family(NamedTuple):
    """A row of `FAMILIES`."""

    factor: type[Factor]
    arguments: Callable[[Any], Arguments]
    """From a distribution to its arguments, named as in `EVENT_DIMS`."""
    observe: Callable[[Any, Tensor], tuple[Tensor, Tensor | None]]
    """From a distribution and a value to the factor's cells [..., cell], and the log base measure or None."""
    log_prob: Callable[[Arguments, Tensor], Tensor] | None = None
    """From those two to the log density, in place of torch's, which rounds a probability of 0 up."""
    takes_codes: bool = False
    """Whether the value is the number of one of the `probs`."""


def as_is(distribution: Any, x: Tensor) -> tuple[Tensor, None]:
    """The value itself, with no base measure."""
    return (x if distribution.event_shape else x[..., None]), None


def failure_and_success(distribution: Any) -> Arguments:
    """probs = (1 - p, p), whether the distribution was given probs or logits."""
    if "probs" in vars(distribution):
        p = unbroadcast(distribution.probs)
        return {"probs": torch.stack([1 - p, p], -1)}
    logits = unbroadcast(distribution.logits)
    return {"probs": torch.stack([-logits, logits], -1).sigmoid()}


def simplex(distribution: Any) -> Arguments:
    """probs over the categories, likewise."""
    distribution = getattr(distribution, "_categorical", distribution)
    if "probs" in vars(distribution):
        return {"probs": unbroadcast(distribution.probs, 1)}
    return {"probs": unbroadcast(distribution.logits, 1).softmax(-1)}


def is_normal(arguments: Arguments) -> bool:
    return "covariance" in arguments and "df" not in arguments
