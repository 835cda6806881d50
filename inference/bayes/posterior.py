"""The conjugate posteriors of all parameters, as one vector: a centre, a strength and the means' covariance.

    site          posterior             centre             strength
    simplex       Dirichlet(α)          α / Σα             Σα
    probability   Beta(a, b)            a / (a + b)        a + b
    rate          Gamma(a, b)           a / b              a
    covariance    InverseWishart(ν, Ψ)  Ψ / ν              ν
    location      Normal(m, V)          m

A group of locations that always goes with one covariance is *coupled* to it: V scales with that
covariance, as in a normal-inverse-Wishart, and the stored V is the one at the covariance's centre.
"""

import math

import pyro.distributions as dist
import torch
from torch import Tensor

from ...distributions import InverseWishart
from ..problem import Problem
from ..space import Doubt, Point, Site
from ..tensors import FLOAT, LOG_2PI, whitener
from ..updates.closed import planned_locations


def _gap(shape: Tensor) -> Tensor:
    """E log x - log E x, for a gamma variable of this shape."""
    return shape.digamma() - shape.log()


def _pad(x: Tensor) -> Tensor:
    return torch.nn.functional.pad(x, (0, 1))


class Posteriors:
    def __init__(self, problem: Problem) -> None:
        self.space = space = problem.space
        self.locations = planned_locations(problem)
        self.is_a = {kind: cells & space.free for kind, cells in space.is_a.items()}
        self.matrices = [site for site in space.having("covariance") if not space.is_fixed(site.name)]
        # From the exponent in a density to its shape parameter; the sign depends on the site's coordinates.
        self.shift, self.side = torch.ones(2, space.size + 1, dtype=FLOAT)
        for site in space.having("rate", "covariance"):
            sign = 1 if site.link.name == "identity" else -1
            self.shift[site.cells] = sign if site.link.kind == "rate" else -sign * (site.side + 1)
            self.side[site.cells] = site.side
        self.shift, self.side = self.shift[:-1], self.side
        self.is_coupled = self.locations.owner < space.size
        self.coupled_vectors = self.is_coupled * self.locations.sizes / self.side[self.locations.owner]
        self.padding = torch.diag_embed((self.locations.cells == space.size).to(FLOAT))

    def split(self, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        centre, strength, spread = state.tensor_split([self.space.size, 2 * self.space.size], 1)
        return centre, strength, spread.reshape(len(state), *self.padding.shape)

    def _shapes(self, centre: Tensor, strength: Tensor) -> tuple[Tensor, Tensor]:
        """α or a for each cell, and b for a probability."""
        first = strength.where(self.is_a["rate"], strength * centre / self.space.simplex_mass)
        return first, strength * (1 - centre)

    def _log_det_gap(self, strength: Tensor) -> Tensor:
        gap = torch.zeros_like(strength)
        for site in self.matrices:
            half = site.matrices(strength)[..., 0, :] / 2
            terms = half.log() - (half - torch.arange(site.side, dtype=FLOAT) / 2).digamma()
            site.matrices(gap).copy_(terms.sum(-1)[..., None, None])
        return _pad(gap)

    def point(self, state: Tensor) -> Point:
        centre, strength, spread = self.split(state)
        first, second = self._shapes(centre, strength)
        chances = (_gap(first) - _gap(strength)).where(self.is_a["simplex"] | self.is_a["probability"], 0)
        failures = (_gap(second) - _gap(strength)).where(self.is_a["probability"], 0)
        natural = self.space.point(centre).natural + _pad(
            torch.cat([_gap(first).where(self.is_a["rate"], chances), failures], 1)
        )
        covariances = spread.new_zeros(len(state), self.space.size + 1, max(1, spread.shape[-1]))
        covariances[:, self.locations.cells, : spread.shape[-1]] = spread
        return Point(centre, natural, Doubt(self._log_det_gap(strength), covariances, self.locations.slots))

    def entropy(self, state: Tensor) -> Tensor:
        """In the coordinates of the program's own sites, as the priors are."""
        space, (centre, strength, spread) = self.space, self.split(state)
        a, b = self._shapes(centre, strength)

        def dirichlet_term(shape: Tensor) -> Tensor:
            return shape.lgamma() - (shape - 1) * (shape.digamma() - strength.digamma())

        cells = space.simplex_totals(torch.ones(space.size, dtype=FLOAT))
        log_b = (strength / centre).log()
        by_kind = {
            "simplex": dirichlet_term(a)
            + ((cells - 1) * space.simplex_mass.log() - strength.lgamma()) / cells,
            "probability": dirichlet_term(a) + dirichlet_term(b) - strength.lgamma(),
            "rate": a.lgamma() - a * log_b - (a - self.shift) * (a.digamma() - log_b) + a,
        }
        total = sum(terms.where(self.is_a[kind], 0).sum(1) for kind, terms in by_kind.items())  # type: ignore[index]
        gap = self._log_det_gap(strength)
        for site in self.matrices:
            d, (nu, its_gap) = site.side, (site.matrices(x)[..., 0, 0] for x in (strength, gap))
            log_det, shift = whitener(site.matrices(centre))[1], self.shift[site.offset]
            log_gamma = (nu[..., None] / 2 - torch.arange(d, dtype=FLOAT) / 2).lgamma().sum(-1) + d * (
                d - 1
            ) * math.log(math.pi) / 4
            total = total + (
                log_gamma + nu * d / 2 * (1 - (nu / 2).log()) + ((nu - shift) * its_gap - shift * log_det) / 2
            ).sum(1)
        if self.locations.n_groups:
            log_det = whitener(spread + self.padding)[1] + self.coupled_vectors * gap[:, self.locations.owner]
            total = total + (log_det + self.locations.sizes.to(FLOAT) * (LOG_2PI + 1)).sum(1) / 2
        assert isinstance(total, Tensor)
        return total

    def mean(self, state: Tensor) -> Tensor:
        """The vector at which each site has its posterior mean; the centre where no mean exists."""
        centre, strength, _ = self.split(state)
        lowered = strength + self.shift.clamp(max=0)
        factor = (strength / lowered).where(self.is_a["covariance"], lowered / strength)
        return (centre * factor).where((self.is_a["covariance"] | self.is_a["rate"]) & (lowered > 0), centre)

    def draw(self, state: Tensor) -> Tensor:
        """One parameter vector for each state, from torch's global generator."""
        space, (centre, strength, spread) = self.space, self.split(state)
        a, b = (dist.Gamma(x.where(x > 0, 1), 1.0).sample() for x in self._shapes(centre, strength))
        vector = (a * centre / strength).where(self.is_a["rate"], centre)
        vector = space.pin(
            a.where(self.is_a["simplex"], (a / (a + b)).where(self.is_a["probability"], vector))
        )
        for site in self.matrices:
            nu = site.matrices(strength)[..., 0, 0]
            site.matrices(vector).copy_(
                InverseWishart(nu, nu[..., None, None] * site.matrices(centre)).sample()
            )
        noise = torch.linalg.cholesky_ex(spread + self.padding).L @ torch.randn(
            *spread.shape[:-1], 1, dtype=FLOAT
        )
        for site in self.matrices:
            self._rescale(noise, site, centre, vector)
        change = _pad(torch.zeros_like(vector))
        change[:, self.locations.cells] = noise[..., 0]
        return vector + change[:, :-1]

    def _rescale(self, noise: Tensor, site: Site, centre: Tensor, vector: Tensor) -> None:
        """Move the coupled groups' noise from the covariance's centre to its drawn value."""
        owner, d = self.locations.owner, site.side
        groups = ((owner >= site.offset) & (owner < site.cells.stop)).nonzero()[:, 0]
        own = (owner[groups] - site.offset) // d**2
        stretch = (torch.linalg.cholesky_ex(site.matrices(vector)).L @ whitener(site.matrices(centre))[0])[
            :, own
        ]
        if d == 1:
            noise[:, groups] *= stretch
        elif len(groups):
            noise[:, groups, :d] = stretch @ noise[:, groups, :d]
