"""The conjugate posteriors of all parameters, as one vector: a centre, a strength and the means' covariance.

    site          posterior             centre             strength
    simplex       Dirichlet(α)          α / Σα             Σα
    probability   Beta(a, b)            a / (a + b)        a + b
    rate          Gamma(a, b)           a / b              a
    covariance    InverseWishart(ν, Ψ)  Ψ / ν              ν
    location      Normal(m, V)          m

A group of locations that always goes with one covariance is *coupled* to it: V scales with that
covariance, as in a normal-inverse-Wishart, and the stored V is the one at the covariance's centre.
V is kept as a square root, which keeps its digits beside a covariate far from 0.
"""

import math

import pyro.distributions as dist
import torch
from torch import Tensor

from ...distributions import InverseWishart
from ..problem import Problem
from ..space import Doubt, Point, Site
from ..tensors import FLOAT, LOG_2PI, padded, whitener
from ..updates.closed import planned_locations


def _gap(shape: Tensor) -> Tensor:
    """E log x - log E x, for a gamma variable of this shape."""
    return shape.digamma() - shape.log()


def _log_multigamma(a: Tensor, d: int) -> Tensor:
    """log Γ_d(a). Unlike torch's own, it does not raise outside its domain."""
    terms = (a[..., None] - torch.arange(d, dtype=FLOAT) / 2).lgamma()
    return terms.sum(-1) + d * (d - 1) * math.log(math.pi) / 4


class Posteriors:
    """What a batch of states means: expectations, entropy, mean and draws."""

    def __init__(self, problem: Problem) -> None:
        self.space = space = problem.space
        self.locations = planned_locations(problem)
        self.is_a = {kind: cells & space.free for kind, cells in space.is_a.items()}
        self.matrices = [site for site in space.having("covariance") if not space.is_fixed(site.name)]
        # From the exponent in a density to its shape parameter; the sign depends on the site's coordinates.
        self.shift, sides = torch.ones(space.size, dtype=FLOAT), torch.ones(space.size + 1, dtype=FLOAT)
        for site in space.having("rate", "covariance"):
            sign = 1 if site.link.name == "identity" else -1
            self.shift[site.cells] = sign if site.link.kind == "rate" else -sign * (site.side + 1)
            sides[site.cells] = site.side
        self.is_coupled = self.locations.owner < space.size
        self.coupled_vectors = self.is_coupled * self.locations.sizes / sides[self.locations.owner]
        self.padding = torch.diag_embed((self.locations.cells == space.size).to(FLOAT))

    def split(self, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The centre [batch, cell], the strength [batch, cell], and V [batch, group, slot, slot]."""
        centre, strength, roots = state.tensor_split([self.space.size, 2 * self.space.size], 1)
        return centre, strength, roots.reshape(len(state), *self.padding.shape)

    def _shapes(self, centre: Tensor, strength: Tensor) -> tuple[Tensor, Tensor]:
        """α or a for each cell, and b for a probability."""
        first = strength.where(self.is_a["rate"], strength * centre / self.space.simplex_mass)
        return first, strength * (1 - centre)

    def _log_det_gap(self, strength: Tensor) -> Tensor:
        """E log det Σ less the centre's, in every cell of each matrix."""
        gap = torch.zeros_like(strength)
        for site in self.matrices:
            half = site.matrices(strength)[..., 0, :] / 2
            terms = half.log() - (half - torch.arange(site.side, dtype=FLOAT) / 2).digamma()
            site.matrices(gap).copy_(terms.sum(-1)[..., None, None])
        return padded(gap)

    def point(self, state: Tensor) -> Point:
        """The expectations that an E-step takes in place of a point."""
        centre, strength, roots = self.split(state)
        first, second = self._shapes(centre, strength)
        chances = (_gap(first) - _gap(strength)).where(self.is_a["simplex"] | self.is_a["probability"], 0)
        failures = (_gap(second) - _gap(strength)).where(self.is_a["probability"], 0)
        gaps = torch.cat([_gap(first).where(self.is_a["rate"], chances), failures], 1)
        natural = self.space.point(centre).natural + padded(gaps)
        by_cell = roots.new_zeros(len(state), self.space.size + 1, max(1, roots.shape[-1]))
        by_cell[:, self.locations.cells, : roots.shape[-1]] = roots
        return Point(centre, natural, Doubt(self._log_det_gap(strength), by_cell))

    def is_proper(self, state: Tensor) -> Tensor:
        """Extrapolation can take a shape out of its range, where the formulas give finite nonsense."""
        strength = self.split(state)[1]
        is_proper = (strength > 0).all(1)
        for site in self.matrices:
            is_proper &= (strength[:, site.cells] > site.side - 1).all(1)
        return is_proper

    def entropy(self, state: Tensor) -> Tensor:
        """In the coordinates of the program's own sites, as the priors are."""
        centre, strength, roots = self.split(state)
        total, gap = self._entropy_of_cells(centre, strength), self._log_det_gap(strength)
        for site in self.matrices:
            total = total + self._entropy_of_matrices(site, centre, strength, gap)
        if self.locations.n_groups:
            log_det = (
                2 * (roots + self.padding).slogdet()[1] + self.coupled_vectors * gap[:, self.locations.owner]
            )
            total = total + (log_det + self.locations.sizes.to(FLOAT) * (LOG_2PI + 1)).sum(1) / 2
        return total

    def _entropy_of_cells(self, centre: Tensor, strength: Tensor) -> Tensor:
        """Of the Dirichlet, beta and gamma posteriors. A simplex's constant is spread over its cells."""
        a, b = self._shapes(centre, strength)

        def dirichlet_term(shape: Tensor) -> Tensor:
            return shape.lgamma() - (shape - 1) * (shape.digamma() - strength.digamma())

        cells = self.space.simplex_totals(torch.ones(self.space.size, dtype=FLOAT))
        constant = (cells - 1) * self.space.simplex_mass.log() - strength.lgamma()
        log_b = (strength / centre).log()
        dirichlet = dirichlet_term(a) + constant / cells
        beta = dirichlet_term(a) + dirichlet_term(b) - strength.lgamma()
        gamma = a.lgamma() - a * log_b - (a - self.shift) * (a.digamma() - log_b) + a
        return (
            dirichlet.where(self.is_a["simplex"], 0).sum(1)
            + beta.where(self.is_a["probability"], 0).sum(1)
            + gamma.where(self.is_a["rate"], 0).sum(1)
        )

    def _entropy_of_matrices(self, site: Site, centre: Tensor, strength: Tensor, gap: Tensor) -> Tensor:
        """Of one site's inverse-Wishart posteriors."""
        d, shift = site.side, self.shift[site.offset]
        nu, gap = site.matrices(strength)[..., 0, 0], site.matrices(gap)[..., 0, 0]
        _, log_det = whitener(site.matrices(centre))
        of_strength = _log_multigamma(nu / 2, d) + nu * d / 2 * (1 - (nu / 2).log())
        return (of_strength + ((nu - shift) * gap - shift * log_det) / 2).sum(1)

    def mean(self, state: Tensor) -> Tensor:
        """The vector at which each site has its posterior mean; the centre where no mean exists."""
        centre, strength, _ = self.split(state)
        lowered = strength + self.shift.clamp(max=0)
        factor = (strength / lowered).where(self.is_a["covariance"], lowered / strength)
        return (centre * factor).where((self.is_a["covariance"] | self.is_a["rate"]) & (lowered > 0), centre)

    def draw(self, state: Tensor) -> Tensor:
        """One parameter vector for each state, from torch's global generator."""
        centre, strength, roots = self.split(state)
        a, b = (dist.Gamma(x.where(x > 0, 1), 1.0).sample() for x in self._shapes(centre, strength))
        vector = (a * centre / strength).where(self.is_a["rate"], centre)
        vector = (a / (a + b)).where(self.is_a["probability"], vector)
        vector = self.space.pin(a.where(self.is_a["simplex"], vector))
        for site in self.matrices:
            nu = site.matrices(strength)[..., 0, 0]
            posterior = InverseWishart(nu, nu[..., None, None] * site.matrices(centre))
            site.matrices(vector).copy_(posterior.sample())
        noise = roots @ torch.randn(*roots.shape[:-1], 1, dtype=FLOAT)
        for site in self.matrices:
            self._rescale(noise, site, centre, vector)
        change = padded(torch.zeros_like(vector))
        change[:, self.locations.cells] = noise[..., 0]
        return vector + change[:, :-1]

    def _rescale(self, noise: Tensor, site: Site, centre: Tensor, vector: Tensor) -> None:
        """Move the coupled groups' noise from the covariance's centre to its drawn value."""
        owner, d = self.locations.owner, site.side
        groups = ((owner >= site.offset) & (owner < site.cells.stop)).nonzero()[:, 0]
        own = (owner[groups] - site.offset) // d**2
        whiten, _ = whitener(site.matrices(centre))
        stretch = (torch.linalg.cholesky_ex(site.matrices(vector)).L @ whiten)[:, own]
        if d == 1:
            noise[:, groups] *= stretch
        elif len(groups):
            noise[:, groups, :d] = stretch @ noise[:, groups, :d]
