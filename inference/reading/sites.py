"""Find a program's parameters, and check the values that a user gives for them."""

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from ...errors import ModelError
from ..core import Site, Space, domain_of, only_link
from ..core.tensors import FLOAT
from ..families.support import of_cells
from .statements import Trace

_PLAINEST = {"positive": constraints.positive, "unit": constraints.unit_interval}


def find_sites(trace: Trace) -> dict[str, Site]:
    """The parameters of a run, laid end to end in the order of the program."""
    sites, offset = {}, 0
    for statement in trace.having("parameter"):
        support = of_cells(statement.support)
        domain, shape = domain_of(support), statement.value.shape
        has_prior = statement.distribution is not None
        support, link = _PLAINEST.get(domain, support), only_link(domain)
        sites[statement.name] = Site(statement.name, shape, offset, support, domain, has_prior, link)
        offset += shape.numel()
    return sites


def without_prior_bounds(site: Site) -> Site:
    """A prior such as Uniform(data.min(), data.max()) must not stop a fit from being applied to new rows."""
    is_bounded = site.has_prior and site.domain == "bounded"
    return dataclasses.replace(site, support=constraints.real) if is_bounded else site


def given_values(sites: dict[str, Site], given: Mapping[str, Any] | None, option: str) -> dict[str, Tensor]:
    """`init` or `fixed` as tensors of each site's shape. Only `fixed` may hold NaN."""
    values = {}
    for name, raw in (given or {}).items():
        if name not in sites:
            guess = "".join(f" Did you mean '{x}'?" for x in difflib.get_close_matches(str(name), sites, 1))
            raise ModelError(
                f"{option} names '{name}', but the parameters are: {', '.join(sites)}.{guess}", site=name
            )
        site = sites[name]
        try:
            value = raw.detach().cpu() if isinstance(raw, Tensor) else torch.tensor(np.array(raw, float))
            value = value.to(FLOAT)
            fits = value.squeeze().shape == torch.empty(site.shape).squeeze().shape
            value = (value.reshape(site.shape) if fits else value.expand(site.shape)).clone()
        except (RuntimeError, TypeError, ValueError) as error:
            raise ModelError(
                f"{option}['{name}'] must be numbers of shape {tuple(site.shape)}: {error}", site=name
            ) from None
        if option == "fixed" or not value.isnan().all():  # as a fit reports a site that it did not estimate
            values[name] = _inside(site, value, option)
    return values


def _inside(site: Site, value: Tensor, option: str) -> Tensor:
    is_free = value.isnan()
    if site.domain == "simplex":
        total, whole = value.nansum(-1, keepdim=True), ~is_free.any(-1, keepdim=True)
        valid = bool((total < 1 + 1e-3).all() and (total > 1 - 1e-3)[whole].all() and not (value < 0).any())
        value = (value / total).where(whole, value)
        # A single free cell is settled by the others.
        value = (1 - total).clamp(min=0).where(is_free & (is_free.sum(-1, keepdim=True) == 1), value)
    elif site.domain == "definite" and is_free.any():
        value = value.mT.where(is_free, value)
        valid = not (value.diagonal(0, -2, -1) <= 0).any() and value.allclose(value.mT, equal_nan=True)
    elif site.support.event_dim:
        valid = bool(is_free.any() or site.support.check(value).all())
    else:
        is_allowed = site.support.check(value) | is_free
        if site.domain == "positive":
            is_allowed |= value == 0
        valid = bool(is_allowed.all())
    if not valid or value.isinf().any() or (is_free.any() and option != "fixed"):
        meaning = {
            "simplex": "probabilities that sum to 1",
            "definite": "symmetric positive-definite matrices",
            "positive": "positive numbers",
            "unit": "numbers from 0 to 1",
            "real": "finite numbers",
        }.get(site.domain, f"values in {site.support}")
        raise ModelError(
            f"{option}['{site.name}'] is outside the site's support. Give {meaning}.", site=site.name
        )
    return value


def pin(sites: dict[str, Site], fixed: dict[str, Tensor]) -> Space:
    """The space with `fixed` pinned, each value stored through its site's link."""
    pinned = torch.full((sum(site.shape.numel() for site in sites.values()),), torch.nan, dtype=FLOAT)
    for name, value in fixed.items():
        sites[name].view(pinned).copy_(sites[name].link.store(value).where(~value.isnan(), torch.nan))
    return Space(sites, pinned)
