"""The variational posterior of the means and coefficients: Normal(centre, V) for each group of them.

A group that always goes with one covariance is *coupled* to it: V scales with that covariance, as in a
normal-inverse-Wishart, and the stored V is the one at the covariance's centre. V is kept as a square root,
which keeps its digits beside a covariate far from 0.
"""

import torch
from torch import Tensor

from ..core import Point, Space
from ..core.tensors import FLOAT, LOG_2PI, ratio, unbroadcast, whitener
from ..families.gaussian.moments import Moments
from ..updates.regression import Regressions, invert


class NormalPosterior:
    """`roots` are [batch, group, slot, slot]."""

    def __init__(self, space: Space, plan: Regressions) -> None:
        self.space, self.plan, self.is_coupled = space, plan, plan.owner < space.size
        sides = torch.ones(space.size + 1, dtype=FLOAT)
        for site in space.having("covariance"):
            sides[site.cells] = site.side
        self.sides = sides[plan.owner]
        self.coupled_vectors = self.is_coupled * plan.sizes / self.sides
        self.used_up = torch.zeros(2, space.size + 1, dtype=FLOAT)
        """What the coupled means take from their covariances' sums: a row each."""
        self.used_up[1].index_add_(0, plan.owner, -self.coupled_vectors)
        self.padding = torch.diag_embed((plan.cells == space.size).to(FLOAT))

    def roots(self, plan: Regressions, moments: list[Moments], centre: Tensor) -> Tensor:
        """From the statistics, at the covariances in `centre`."""
        if not plan.n_groups:
            return centre.new_zeros(len(centre), *self.padding.shape)
        precision, _ = plan.system(moments, [factor.covariance(Point(centre)) for factor in plan.factors])
        return plan.basis @ torch.linalg.cholesky_ex(invert(precision)).L

    def correction(self, plan: Regressions, moments: list[Moments], batch: int) -> Tensor:
        """To the covariances' sums. An uncertain mean adds to the scatter; a coupled one uses up a row."""
        sums = self.used_up.repeat(batch, 1, 1)
        if self.is_coupled.all():
            return sums
        spread = invert(plan.system(moments, [each.covariance for each in moments])[0])
        spread = spread * ~self.is_coupled[:, None, None]
        for factor, design, group, each in zip(plan.factors, plan.designs, plan.groups, moments, strict=True):
            mixed = (each.normal_equations()[0] @ design.flatten(-2)).unflatten(-1, design.shape[-2:])
            covariance = factor.closed_form("covariance")
            scatter = (design @ spread[:, group, None] @ mixed.mT).sum(3)
            covariance.add(ratio(scatter, covariance.multiplier), sums)
        return sums

    def by_cell(self, roots: Tensor) -> Tensor:
        """As `Uncertainty.roots`."""
        found = roots.new_zeros(len(roots), self.space.size + 1, max(1, roots.shape[-1]))
        found[:, self.plan.cells, : roots.shape[-1]] = roots
        return found

    def entropy(self, roots: Tensor, log_det_gaps: Tensor) -> Tensor:
        coupled = self.coupled_vectors * log_det_gaps[:, self.plan.owner]
        log_det = 2 * (roots + self.padding).slogdet()[1] + coupled
        return (log_det + self.plan.sizes.to(FLOAT) * (LOG_2PI + 1)).sum(1) / 2

    def noise(self, roots: Tensor, centre: Tensor, drawn: Tensor) -> Tensor:
        """[batch, cell]: a draw less the centre. A coupled group's scales with its covariance in `drawn`."""
        noise, owner = roots @ torch.randn(*roots.shape[:-1], 1, dtype=FLOAT), self.plan.owner
        for site in self.space.having("covariance"):
            groups = ((owner >= site.offset) & (owner < site.cells.stop)).nonzero()[:, 0]
            scale = (
                torch.linalg.cholesky_ex(site.matrices(drawn)).L
                @ whitener(site.matrices(unbroadcast(centre, 1)))[0]
            )
            scale, d = scale[:, (owner[groups] - site.offset) // site.side**2], site.side
            if d == 1:
                noise[:, groups] *= scale
            elif len(groups):
                noise[:, groups, :d] = scale @ noise[:, groups, :d]
        return self.by_cell(noise)[:, :-1, 0]
