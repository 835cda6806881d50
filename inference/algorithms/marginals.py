"""Each site's marginal under a variational posterior: as a record to save, and as a distribution."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, biject_to, constraints

from ...distributions import InverseWishart, LogCholeskyTransform
from ..core import Site, Space, Values
from .vb import VariationalBayes


class Marginal(NamedTuple):
    """A key of `LAWS`, with arguments in the site's shape; or the domain in which a guide was normal."""

    law: str
    arguments: tuple[Tensor, ...] = ()


LAWS: dict[str, Callable[..., Any]] = {
    "Beta": dist.Beta,
    "Delta": dist.Delta,
    "Dirichlet": dist.Dirichlet,
    "Gamma": dist.Gamma,
    "InverseGamma": dist.InverseGamma,
    "InverseWishart": lambda df, scale: InverseWishart(df[..., 0, 0], scale),
    "Normal": dist.Normal,
    "StudentT": dist.StudentT,
    "Wishart": lambda df, scale: dist.Wishart(df[..., 0, 0], scale),
}
TRANSFORMS = {
    "real": biject_to(constraints.real),
    "positive": biject_to(constraints.positive),
    "unit": biject_to(constraints.unit_interval),
    "simplex": biject_to(constraints.simplex),
    "definite": LogCholeskyTransform(),
}


def _conjugate(site: Site, centre: Tensor, strength: Tensor, variance: Tensor) -> Marginal:
    """A mean's `strength` is its degrees of freedom, or 0 if it is normal."""
    kind, is_inverse = site.link.kind, site.link.name == "inverse"
    if site.link.name not in ("identity", "inverse") or kind == "other":
        return Marginal("draws")
    if kind == "location" and strength.all():
        return Marginal("StudentT", (strength, centre, variance.sqrt()))
    if kind == "location":
        return Marginal("Normal", (centre, variance.sqrt()))
    if kind == "simplex":
        return Marginal("Dirichlet", (strength * centre,))
    if kind == "probability":
        return Marginal("Beta", (strength * centre, strength * (1 - centre)))
    if kind == "rate":
        return Marginal("InverseGamma" if is_inverse else "Gamma", (strength, strength / centre))
    if site.domain != "definite":
        return Marginal("Gamma" if is_inverse else "InverseGamma", (strength / 2, strength * centre / 2))
    if is_inverse:
        return Marginal("Wishart", (strength, (strength * centre).inverse()))
    return Marginal("InverseWishart", (strength, strength * centre))


def as_vectors(vb: VariationalBayes, state: Tensor) -> Tensor:
    """A state as rows that a relabelling, which is affine, can move along with the draws."""
    (centre,), (strength,), roots = vb.split(state)
    plan, size = vb.normal.plan, len(centre)
    # A mean that is coupled to a covariance has Student's law, with that covariance's degrees of freedom.
    nu = torch.cat([strength, strength.new_zeros(1)])[plan.owner]
    df = (nu - vb.normal.sides + 1).where(vb.normal.is_coupled, 0)
    strength = torch.cat([strength, nu.new_zeros(1)]).index_put((plan.cells,), df[:, None])[:size]
    roots = vb.normal.by_cell(roots * (nu / df).where(df > 0, 1).sqrt()[:, None, None])[0, :size].T
    carrier = centre.where(centre != 0, 1)
    return torch.cat([torch.stack([centre, 0 * centre, carrier, carrier * strength]), roots])


def from_vectors(space: Space, vectors: Tensor, points: list[str]) -> dict[str, Marginal]:
    """The marginals that `as_vectors` held. `points` are the sites without a prior."""
    centre, (carrier, carried, *roots) = vectors[0], vectors[2:] - vectors[1]
    strength, variance = carried / carrier, torch.stack(roots).square().sum(0)
    found = {}
    for name, site in space.sites.items():
        if name in points or space.is_fixed(name):
            found[name] = Marginal("Delta", (site.link.restore(site.view(centre)),))
        elif space.free[site.cells].all():
            found[name] = _conjugate(site, *map(site.view, (centre, strength, variance)))
    return found


def of_normal_guide(space: Space) -> dict[str, Marginal]:
    """For a guide that is normal in unconstrained coordinates."""
    sites = [site for site in space.sites.values() if site.has_prior and space.free[site.cells].all()]
    return {
        site.name: Marginal(site.domain)
        for site in sites
        if site.shape[-1:] != (1,) or site.domain != "simplex"
    }


def relabelled(marginals: dict[str, Marginal], before: Values, after: Values) -> dict[str, Marginal]:
    """Each cell's arguments go where its value in one draw went. A site whose values change has no law."""
    moving = {name: x for name, x in marginals.items() if x.arguments}
    found = {name: x for name, x in marginals.items() if name not in moving}
    for name, own in moving.items():
        alike = [other for other, x in moving.items() if x.law == own.law]
        keys, order = torch.cat([before[other].flatten() for other in alike]).sort()
        places = torch.searchsorted(keys, after[name] - 1e-10 * after[name].abs()).clamp(max=len(keys) - 1)
        if torch.allclose(keys[places], after[name], rtol=1e-9, atol=0):
            pools = zip(*([x.flatten() for x in moving[other].arguments] for other in alike), strict=True)
            found[name] = Marginal(own.law, tuple(torch.cat(pool)[order[places]] for pool in pools))
    return found


class TransformedNormal(dist.TransformedDistribution):
    """The normal that the draws have before the transform. Its moments are those of the draws."""

    def __init__(self, draws: Tensor, transform: Any) -> None:
        u, self.draws = transform.inv(draws), draws
        centred = (u - u.mean(0))[..., None]
        if transform.domain.event_dim:
            base: Any = dist.MultivariateNormal(u.mean(0), (centred @ centred.mT).mean(0))
        else:
            base = dist.Normal(u.mean(0), u.std(0))
        super().__init__(base, [transform], validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.draws.mean(0)

    @property
    def variance(self) -> Tensor:
        return self.draws.var(0)


def distribution(marginal: Marginal | None, draws: Tensor) -> Distribution:
    """Where the marginal has no closed form, that of the `draws` [draw, *shape]."""
    if marginal and marginal.law in LAWS:
        return LAWS[marginal.law](*marginal.arguments)
    if marginal and marginal.law in TRANSFORMS:
        return TransformedNormal(draws, TRANSFORMS[marginal.law])
    return dist.Empirical(draws, draws.new_zeros(len(draws)))
