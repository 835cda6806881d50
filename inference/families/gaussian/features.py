"""The Gaussian in its exponential form, and the way from raw moments back to its own statistics."""

from typing import Any

import torch
from torch import Tensor

from ...core import PRESENT, PRODUCT, VALUE, Features, Point
from ...core.tensors import FLOAT, LOG_2PI, outer, ratio, whitener
from .moments import Moments

FARTHEST = 1e6
"""Raw moments cancel. Up to this squared Mahalanobis distance from the centre, ten digits survive."""


class GaussianFeatures(Features):
    """With u = (1, standardised design and value), the upper triangle of u uᵀ at each position."""

    def __init__(self, factor: Any, pseudo_statistics: Tensor | None) -> None:
        value = factor.value[0]
        cells = value if factor.design is None else torch.cat([factor.design, value], -1)
        (positions, _, width), self.d = cells.shape, value.shape[-1]
        self.needs_patterns = factor.has_missing and width > 1

        # With no cell missing, the constant 1 needs no feature: it is the bias, and its sum is the count.
        self.skip = int(not factor.has_missing)
        rows, columns = torch.triu_indices(width + 1, width + 1)
        self.triangle = torch.zeros(width + 1, width + 1, dtype=torch.long)
        self.triangle[rows, columns] = self.triangle[columns, rows] = torch.arange(len(rows))
        self.cells = (rows * (width + 1) + columns).to(value.device)
        self.halves = torch.where(rows == columns, -0.5, -1.0).to(value)
        kind = torch.where(rows > 0, PRODUCT, torch.where(columns > 0, VALUE, PRESENT))
        pair = torch.stack([rows.where(rows > 0, columns), columns]).sub_(1).clamp_(min=0)
        pair = pair[:, None, self.skip :] + torch.arange(positions)[:, None] * width
        super().__init__(factor, cells, kind[self.skip :].repeat(positions), *pair.flatten(1))

        some = self.columns[:: max(1, len(self.columns) // 4096)]
        self.centre = some.nanmean(0).nan_to_num()
        self.scale = (some - self.centre).square().nanmean(0).sqrt()
        self.scale = self.scale.where(self.scale > 0, 1)
        self.prior_scatter: Tensor | float = 0.0  # digits lost beside it do no harm
        if pseudo_statistics is not None and factor.closed_form("covariance"):
            prior = Point(pseudo_statistics[:1, :-1].to(value.device))
            scatter = factor.covariance(prior)[0].diagonal(0, -2, -1)
            self.prior_scatter = scatter.clamp(min=0) / self.scale.view(positions, width)[:, -self.d :] ** 2

        centre, scale = self.centre.view(positions, width, 1), self.scale.view(positions, width)
        raw = torch.cat([centre, torch.diag_embed(scale)], -1)
        one = torch.eye(1, width + 1, dtype=FLOAT, device=raw.device).expand(positions, 1, -1)
        # The matrices that take u to (1, design), and to the value.
        self.predictors, self.observed = torch.cat([one, raw], 1).tensor_split([-self.d], 1)

    def natural(self, point: Point) -> tuple[Tensor, Tensor | float, Any]:
        d, coefficients = self.d, self.factor.mean(point)
        covariance = self.factor.covariance(point)
        whiten, log_det = whitener(covariance)
        residual = self.observed - coefficients.mT @ self.predictors
        whitened = whiten @ residual
        form = whitened.mT @ whitened
        too_far = (form.diagonal(0, -2, -1).sum(-1) > FARTHEST).flatten(1).any(1)
        natural = self.expanded(form, log_det + d * LOG_2PI, point, covariance)
        bias = natural[..., 0].sum(2) if self.skip else 0.0
        return natural[..., self.skip :].flatten(2), bias, (coefficients, covariance, residual, too_far)

    def expanded(self, form: Tensor, log_norm: Tensor, point: Point, covariance: Tensor) -> Tensor:
        """The coefficients of -(uᵀ form u + log_norm) / 2, with what uncertain parameters add to it."""
        if point.uncertainty is not None:
            penalty = self.factor.penalty(point.uncertainty, covariance)
            form = form + self.predictors.mT @ penalty @ self.predictors
        natural = form.flatten(-2).index_select(-1, self.cells) * self.halves
        natural[..., 0].sub_(log_norm, alpha=0.5)
        return natural

    def statistics(self, kept: Any, counts: Tensor, sums: Tensor) -> tuple[Moments, Tensor]:
        coefficients, covariance, residual, too_far = kept
        sums = sums.unflatten(2, (len(self.observed), -1))
        if self.skip:
            sums = torch.cat([counts[:, :, None, None].expand(*sums.shape[:3], 1), sums], -1)
        count, raw = sums[..., 0], sums[..., self.triangle[1:]]
        mean = ratio(raw[..., 0], count[..., None])
        scatter = raw[..., 1:] - outer(raw[..., 0], mean)
        # A design column may well be constant within a component; only the residual's digits matter.
        left, whole = (x.diagonal(0, -2, -1)[..., -self.d :] for x in (scatter, raw[..., 1:]))
        is_lost = ((left + self.prior_scatter) * FARTHEST < whole) & (count[..., None] > 1e-6)
        cancelled = is_lost.flatten(1).any(1)
        if self.factor.design is None:
            scale = self.scale.view(-1, self.d)
            mean, scatter = residual[..., 0] + scale * mean, scatter * outer(scale, scale)
        else:
            design = self.predictors[:, 1:].expand(*residual.shape[:3], -1, -1)
            shift, slope = torch.cat([design, residual], -2).tensor_split([1], -1)
            mean, scatter = (shift + slope @ mean[..., None])[..., 0], slope @ scatter @ slope.mT
        return Moments(count, mean, scatter, coefficients, covariance), too_far | cancelled
