"""Open a site that holds a whole Gaussian chain into normal sites for its first step, moves and emissions."""

from dataclasses import replace
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from ....distributions import GaussianChain
from ...core.tensors import broadcast, inverse, unbroadcast
from ...families.support import unwrap
from ..statements import Statement


def hidden_states(site: Statement) -> torch.Size | None:
    """The shape of a `GaussianHMM`'s states, which begin one step before its observations."""
    if site.role != "observed" or type(site.distribution) is not dist.GaussianHMM:
        return None
    return torch.Size((*site.batch_shape, site.value.shape[-2] + 1, site.distribution.hidden_dim))


def _given(joint: Any, x: Tensor | None) -> Any:
    """The law of y given x, from Pyro's Gaussian over both."""
    if hasattr(joint, "matrix"):
        assert x is not None
        mean = (x[..., None] * unbroadcast(joint.matrix, 2)).sum(-2) + joint.loc
        return dist.Normal(mean, joint.scale).to_event(1)
    known = 0 if x is None else x.shape[-1]
    precision, mean = unbroadcast(joint.precision, 2), unbroadcast(joint.info_vec, 1)[..., known:]
    covariance = inverse(precision[..., known:, known:])
    if x is not None:
        mean = mean - (x[..., None] * precision[..., :known, known:]).sum(-2)
    return dist.MultivariateNormal((covariance @ mean[..., None])[..., 0], covariance)


def opened(site: Statement, states: Tensor | None) -> list[Statement]:
    """`states` are those of a `GaussianHMM`. Any other site comes back as it is."""
    chain, _, mask = unwrap(site.distribution, site.mask)
    if states is not None:
        moves, emissions = _given(chain._trans, states[..., :-1, :]), _given(chain._obs, states[..., 1:, :])
        pieces = [
            (_given(chain._init, None), states[..., 0, :]),
            (moves, states[..., 1:, :]),
            (emissions, site.value),
        ]
    elif type(chain) is GaussianChain:
        pieces = chain.pieces(site.value)
    else:
        return [site]
    found = []
    for i, (piece, (distribution, value)) in enumerate(
        zip(("start", "moves", "emissions"), pieces, strict=False)
    ):
        own = mask if mask is None or not i else mask[..., None]
        if value.numel():
            extent = broadcast(value.shape[: value.dim() - distribution.event_dim])
            found.append(
                replace(
                    site,
                    name=f"{site.name} ({piece})",
                    distribution=distribution,
                    value=value,
                    mask=own,
                    extent=extent,
                )
            )
    return found
