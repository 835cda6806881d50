"""The Pyro distributions that have closed-form updates, and how to read each.

To add a family whose log density is counts · natural parameters, add one entry to `FAMILIES`.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from ..tensors import unbroadcast

Arguments = dict[str, Tensor]

EVENT_DIMS = {"probs": 1, "rate": 0, "mean": 1, "value": 1, "covariance": 2}
"""How many trailing axes of each kind of argument belong to one observation."""


class Family(NamedTuple):
    """The kind of factor that a distribution becomes, and how to read its arguments and its value."""

    form: Literal["codes", "counts", "gaussian"]
    arguments: Callable[[Any], Arguments]
    observe: Callable[[Any, Tensor], tuple[Tensor, Tensor | None]]
    """From a distribution and its value to the factor's cells, and the log base measure if it has one."""


def _success(distribution: Any) -> Arguments:
    if "probs" in vars(distribution):
        p = unbroadcast(distribution.probs)
        return {"probs": torch.stack([1 - p, p], -1)}
    logits = unbroadcast(distribution.logits)
    return {"probs": torch.stack([-logits, logits], -1).sigmoid()}


def _choice(distribution: Any) -> Arguments:
    distribution = getattr(distribution, "_categorical", distribution)
    if "probs" in vars(distribution):
        return {"probs": unbroadcast(distribution.probs, 1)}
    return {"probs": unbroadcast(distribution.logits, 1).softmax(-1)}


def _rate(distribution: Any) -> Arguments:
    return {"rate": unbroadcast(distribution.rate)}


def _normal(distribution: Any) -> Arguments:
    scale = unbroadcast(distribution.scale)
    return {"mean": unbroadcast(distribution.loc)[..., None], "covariance": scale.square()[..., None, None]}


def _multivariate_normal(distribution: Any) -> Arguments:
    factor = unbroadcast(distribution.scale_tril, 2)
    return {"mean": unbroadcast(distribution.loc, 1), "covariance": factor @ factor.mT}


def _as_is(distribution: Any, x: Tensor) -> tuple[Tensor, None]:
    return (x if distribution.event_shape else x[..., None]), None


def _multinomial(distribution: Any, counts: Tensor) -> tuple[Tensor, Tensor]:
    return counts, (counts.sum(-1) + 1).lgamma() - (counts + 1).lgamma().sum(-1)


def _binomial(distribution: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    failures = unbroadcast(distribution.total_count) - x
    return _multinomial(distribution, torch.stack([failures, x.expand_as(failures)], -1))


FAMILIES: dict[type, Family] = {
    dist.Bernoulli: Family("codes", _success, _as_is),
    dist.Categorical: Family("codes", _choice, _as_is),
    dist.OneHotCategorical: Family("counts", _choice, _as_is),
    dist.Binomial: Family("counts", _success, _binomial),
    dist.Multinomial: Family("counts", _choice, _multinomial),
    dist.Poisson: Family("counts", _rate, lambda _, x: (torch.stack([x, 1 + 0 * x], -1), -(x + 1).lgamma())),
    dist.Exponential: Family("counts", _rate, lambda _, x: (torch.stack([1 + 0 * x, x], -1), None)),
    dist.Normal: Family("gaussian", _normal, _as_is),
    dist.LogNormal: Family("gaussian", _normal, lambda _, x: (x.log()[..., None], -x.log())),
    dist.MultivariateNormal: Family("gaussian", _multivariate_normal, _as_is),
}


def family_of(distribution: Any) -> Family | None:
    """The exact type decides: a subclass may have another density."""
    return FAMILIES.get(type(distribution))


def n_categories(distribution: Any) -> int:
    """How many unordered values an observation can take; 0 for a number."""
    return distribution.param_shape[-1] if isinstance(distribution, dist.Categorical) else 0
